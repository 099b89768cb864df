"""Optimiser plugins."""

import contextlib
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import farhand as fh
from farhand.errors import (
    AlreadyExistsError,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
)
from farhand.graphs import OPTIMIZER_API_VERSION, Value
from farhand_core.graphs.optimizer import Optimizer

EXAMPLES = Path(__file__).parents[2] / "examples"


@contextlib.contextmanager
def plugin(optimize=lambda graph: graph, name="mine", **options):
    fh.register_optimizer(name, optimize, **{"api_version": OPTIMIZER_API_VERSION, **options})
    try:
        yield
    finally:
        fh.unregister_optimizer(name)


def sines_to_cosines(graph):
    return graph.with_nodes(n.replace(op="cos") if n.op == "sin" else n for n in graph.nodes)


def test_a_plugin_runs_for_its_own_device_type_and_inside_branches(device):
    def run():
        f = fh.function(lambda x: fh.sin(x) + fh.cond(x == 0, lambda: fh.sin(x), lambda: x))
        return float(f(np.float64(0)))

    with plugin(sines_to_cosines, device_type="GPU"):
        assert run() == 0
    with plugin(sines_to_cosines, device_type="cpu"):
        assert run() == 2
    assert run() == 0


@pytest.mark.parametrize(
    ("setting", "choice", "runs"),
    [("default", True, True), ("on", True, True), ("off", True, False), ("on", False, False)],
)
def test_a_pass_runs_unless_someone_turns_it_off(setting, choice, runs):
    x = np.ones(1)
    with plugin(passes={"algebra": setting}):
        traced = fh.function(lambda x: -(x * 1), passes={"algebra": choice}).trace(x)
        assert ("multiply" not in str(traced.parts(x)[0][1])) == runs


def test_plugins_that_disagree_warn_and_off_wins():
    graph = fh.function(lambda x: -(x * 1)).trace(np.ones(1)).graph
    with (
        plugin(name="eager", passes={"algebra": "on"}),
        plugin(name="wary", passes={"algebra": "off"}, device_type="GPU"),
    ):
        with pytest.warns(UserWarning, match="'eager' wants the pass 'algebra' on, but 'wary'"):
            assert len(Optimizer({"CPU", "GPU"}, {}).simplify(graph).nodes) == 2
        assert len(Optimizer({"CPU"}, {}).simplify(graph).nodes) == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"api_version": (2, 0, 0)}, FailedPreconditionError, "2.0.0 .* this is version 1.0.0"),
        ({"api_version": (0, 9, 0)}, FailedPreconditionError, "major versions must agree"),
        ({"api_version": (1, 99, 0)}, FailedPreconditionError, "can't be newer"),
        ({"api_version": "1.0.0"}, TypeError, "major, minor, patch"),
        ({"optimize": None}, TypeError, "needs a function"),
        ({"device_type": ""}, ValueError, "needs a device type"),
        ({"passes": {"magic": "on"}}, ValueError, "no pass 'magic'"),
        ({"passes": {"fusion": False}}, ValueError, "'on', 'off' or 'default'"),
    ],
)
def test_a_bad_registration_is_refused(options, error, message):
    with pytest.raises(error, match=message), plugin(**options):
        pass
    with pytest.raises(NotFoundError):
        fh.unregister_optimizer("mine")


def test_a_duplicate_is_refused_and_any_patch_level_is_not():
    with plugin(api_version=(1, 0, 7)), pytest.raises(AlreadyExistsError, match="already, 'mine'"):
        fh.register_optimizer("other", sines_to_cosines, api_version=OPTIMIZER_API_VERSION)


def retyped(graph):
    wrong = Value("wrong", fh.TensorSpec((), fh.int8))
    return graph.with_nodes([graph.nodes[0].replace(results=(wrong,)), *graph.nodes])


@pytest.mark.parametrize(
    ("optimize", "message"),
    [
        (lambda g: None, "NoneType, not a Graph"),
        (lambda g: g.with_nodes(g.nodes[1:]), "dangling"),
        (lambda g: g.with_nodes(reversed(g.nodes)), "cyclic or out of order"),
        (lambda g: g.with_nodes(g.nodes * 2), "two values are named"),
        (lambda g: g.with_nodes(n for n in g.nodes if not n.has_effects), "its effects are"),
        (lambda g: g.replace(outputs=()), "its outputs are"),
        (lambda g: g.replace(parameters=g.parameters[::-1]), "its parameters are"),
        (lambda g: g.with_nodes(n.replace(op="nothing") for n in g.nodes), "no op named"),
        (retyped, "sin gives"),
    ],
)
def test_an_invalid_graph_names_the_plugin(optimize, message):
    v = fh.Variable(0.0)
    f = fh.function(lambda x: (v.assign(fh.sin(x)), -x)[1])
    with plugin(optimize), pytest.raises(InvalidArgumentError, match=f"'mine' returned.*{message}"):
        f(np.float64(1))
    assert float(v) == 0
    assert float(f(np.float64(1))) == -1


def test_a_plugin_that_raises_is_named():
    with plugin(lambda graph: 1 / 0), pytest.raises(InternalError, match=r"'mine' failed.*Zero"):
        fh.function(fh.sin)(np.ones(1))


def test_the_example_finds_the_cheapest_order(device):
    def f(a, b, c, v):
        shared = b @ c
        return a @ b @ c @ v, shared @ v, shared

    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape) for shape in [(9, 8), (8, 7), (7, 6), (6, 1)]]
    runpy.run_path(str(EXAMPLES / "matmul_order.py"))["register"]()
    try:
        traced = fh.function(f).trace(*arrays)
        ((_, graph),) = traced.parts(*arrays)
    finally:
        fh.unregister_optimizer("matmul_order")
    shapes = [node.results[0].spec.shape for node in graph.nodes]
    assert shapes == [(8, 6), (7, 1), (8, 1), (9, 1), (8, 1)]
    for actual, expected in zip(traced(*arrays), f(*arrays), strict=True):
        np.testing.assert_allclose(actual.numpy(), expected)


@pytest.mark.parametrize(
    ("target", "expected"),
    [("matmul_order:register", "product: float64[5, 1]"), ("absent:register", "failed to load")],
)
def test_an_entry_point_registers_a_plugin(tmp_path, target, expected):
    package = tmp_path / "ordering-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: ordering\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(f"[farhand.optimizers]\nordering = {target}\n")
    script = (
        "import farhand as fh; a, v = fh.ones((5, 5)), fh.ones((5, 1));"
        "print(fh.function(lambda a, v: a @ a @ v).trace(a, v).parts(a, v)[0][1])"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, EXAMPLES)))}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=60
    )
    assert expected in done.stdout + done.stderr
