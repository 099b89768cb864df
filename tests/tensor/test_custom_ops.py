import importlib
import sys
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import farhand as fh
from farhand_core.ops.base.registry import OPS
from farhand_core.plugins import load_plugins
from tests.support import W0

PLUGIN = """
import farhand as fh

power = fh.register_op(
    "plugin_power",
    lambda x, *, exponent: x,
    lambda xp, x, *, exponent: xp.power(x, exponent),
    vjp=lambda xp, g, out, x, *, exponent: g * exponent * x ** (exponent - 1),
)


def look_up(xp, x):
    return {}["absent"]


faulty = fh.register_op("plugin_faulty", lambda x: x, look_up)
"""


@pytest.fixture(autouse=True)
def _forget_new_ops():
    known = set(OPS)
    yield
    for name in set(OPS) - known:
        del OPS[name]
    sys.modules.pop("power_plugin", None)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A folder with a plugin in it, from which this process and its workers import."""
    (tmp_path / "power_plugin.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return tmp_path


def install(folder, module):
    (record := folder / "power-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: power\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(f"[farhand.plugins]\npower = {module}\n")


@pytest.mark.parametrize("route", ["flag", "entry point"])
def test_a_worker_runs_a_plugin_and_shows_where_it_fails(folder, route):
    if route == "entry point":
        install(folder, "power_plugin")
    plugin = importlib.import_module("power_plugin")
    power = plugin.power
    plugins = ["power_plugin"] if route == "flag" else []
    with fh.LocalCluster(1, plugins=plugins) as cluster, fh.connect(cluster), fh.device(W0):
        cubes = power(fh.asarray([1.0, 2.0]), exponent=3)
        assert "worker" in str(cubes.device)
        assert_array_equal(cubes, [1, 8])
        fh.check_gradients(lambda x: power(x, exponent=3), (np.array([1.0, 2.0]),))
        traceback = r"(?s)On the worker.*power_plugin.py.*in look_up.*KeyError: 'absent'"
        with pytest.raises(fh.errors.InternalError, match=traceback):
            plugin.faulty(cubes).numpy()
        assert cubes.sum() == 9


def test_an_op_that_the_worker_lacks(session):
    double = fh.register_op("only_here", lambda x: x, lambda xp, x: 2 * x)
    assert double(fh.asarray(2)) == 4
    x = fh.asarray(2, device=W0)
    with pytest.raises(fh.errors.NotFoundError, match=r"'only_here'.*--plugin"):
        double(x).numpy()
    assert x + 1 == 3


@pytest.mark.parametrize(
    ("source", "message"),
    [(None, "ModuleNotFoundError"), ("1 / 0", "ZeroDivisionError"), ("raise SystemExit", "Exit")],
)
def test_a_plugin_that_fails(folder, source, message):
    if source:
        (folder / "broken.py").write_text(source)
    with pytest.raises(fh.errors.FarhandError, match=f"'broken' failed to load.*{message}"):
        load_plugins(["broken"])
    install(folder, "broken")
    with pytest.raises(fh.errors.FarhandError, match=f"entry point broken.*{message}"):
        load_plugins([])


def test_a_cluster_with_a_missing_plugin_says_so():
    with pytest.raises(fh.errors.FarhandError, match="'no_such_plugin' failed to load"):
        fh.LocalCluster(1, plugins=["no_such_plugin"])


def test_several_operands_and_results_with_forward_mode_derived():
    polar = fh.register_op(
        "from_polar",
        lambda r, angle: [fh.TensorSpec(np.broadcast_shapes(r.shape, angle.shape), r.dtype)] * 2,
        lambda xp, r, angle: (r * xp.cos(angle), r * xp.sin(angle)),
        vjp=[
            lambda xp, g, out, r, angle: g[0] * xp.cos(angle) + g[1] * xp.sin(angle),
            lambda xp, g, out, r, angle: g[1] * out[0] - g[0] * out[1],
        ],
    )
    args = np.array([[1.0], [2.0]]), np.array([0.1, 0.2, 0.3])
    fh.check_gradients(polar, args)
    fh.check_gradients(lambda *args: polar(*args)[1], args)


def test_a_forward_rule_alone():
    twice = fh.register_op(
        "twice", lambda x: x, lambda xp, x: 2 * x, jvp=lambda xp, tangents, out, x: 2 * tangents[0]
    )
    assert fh.jvp(twice, (1.0,), (3.0,)) == (2, 6)
    with pytest.raises(NotImplementedError, match="twice"):
        fh.grad(twice)(1.0)


def test_reads_limits_what_a_tape_keeps():
    def rule(xp, g, out, x):
        assert x == fh.TensorSpec((), fh.float64)
        g *= out
        return g

    exp = fh.register_op(
        "own_exp", lambda x: x, lambda xp, x: xp.exp(x), vjp=rule, reads=["result"]
    )
    x = fh.asarray(0.0)
    with fh.GradientTape() as tape:
        tape.watch(x)
        shifted = x + 1
        y = x + exp(shifted)
    handle = weakref.ref(shifted.handle)
    del shifted
    assert handle() is None
    assert_allclose(tape.gradient(y, x), 1 + np.e)


def test_a_shape_that_depends_on_the_values():
    positive = fh.register_op(
        "positive_only", lambda x: fh.TensorSpec((None,), x.dtype), lambda xp, x: x[x > 0]
    )
    assert positive(fh.asarray([1, -1, 2])).shape == (2,)


@pytest.mark.parametrize(
    ("shape_rule", "kernel", "error", "message"),
    [
        (lambda x: x.shape, lambda xp, x: x, TypeError, "TensorSpec"),
        (lambda x: x, lambda xp, x: x[:1], RuntimeError, "promised"),
        (lambda x: x, lambda xp, x: xp.negative(x, out=x), ValueError, "read-only"),
        (lambda x: x, lambda xp, x: 1 / 0, RuntimeError, "ZeroDivisionError"),
    ],
)
def test_a_faulty_op_is_named_and_harms_nothing(shape_rule, kernel, error, message):
    x = fh.ones(2)
    with pytest.raises(error, match=f"faulty.*{message}"):
        fh.register_op("faulty", shape_rule, kernel)(x)
    assert_array_equal(x, [1, 1])


def test_bad_registrations():
    with pytest.raises(ValueError, match="already registered"):
        fh.register_op("add", abs, abs)
    with pytest.raises(TypeError, match="name"):
        fh.register_op("", abs, abs)
    with pytest.raises(TypeError, match="function"):
        fh.register_op("new", abs, None)
    with pytest.raises(ValueError, match="reads"):
        fh.register_op("new", abs, abs, vjp=abs, reads=[1])
