"""Walks the op registry, and holds every derivative rule to finite differences."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import farhand as fh
from farhand._runtime.dispatch import execute
from farhand._runtime.scope import Scope, current_scope, entered
from farhand_core.ops.base.registry import OPS

# Taken as this module is imported, before any test registers an op of its own.
BUILT_IN = dict(OPS)

# A variable can't be nudged through an argument. `test_variable_reads` below checks these.
VARIABLE_READS = {"read_variable", "read_variable_rows"}

CASES = {}
for path in sorted((Path(__file__).parents[1] / "gradient_cases").glob("[!_]*.py")):
    for name, cases in importlib.import_module(f"tests.gradient_cases.{path.stem}").CASES.items():
        CASES.setdefault(name, []).extend(cases)

EACH_CASE = [
    pytest.param(name, function, args, id=f"{name}-{number}")
    for name, cases in CASES.items()
    for number, (function, args) in enumerate(cases)
]


def is_differentiable(op):
    return bool(op.jvp or callable(op.vjp) or any(op.vjp or ()))


def ops_run_by(function, *args):
    names = set()

    def spy(op, *rest):
        names.add(op.name)
        return execute(op, *rest)

    outer = current_scope()
    with entered(Scope(outer.name, outer.device, spy)):
        function(*args)
    return names


def test_every_differentiable_op_has_a_case():
    differentiable = {name for name, op in BUILT_IN.items() if is_differentiable(op)}
    covered = {name for name, cases in CASES.items() if cases}
    assert sorted(differentiable - covered - VARIABLE_READS) == []
    assert sorted(CASES.keys() - BUILT_IN.keys()) == []


@pytest.mark.parametrize("name", CASES)
def test_cases_run_the_op_that_they_are_filed_under(name):
    def run_all():
        for function, args in CASES[name]:
            function(*(fh.asarray(x) if isinstance(x, np.ndarray) else x for x in args))

    assert name in ops_run_by(run_all)


@pytest.mark.parametrize(("name", "function", "args"), EACH_CASE)
def test_both_modes_to_second_order(name, function, args):
    fh.check_gradients(function, args, order=2)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "function", "args"), EACH_CASE)
def test_a_mesh_gives_the_gradients_of_one_device(name, function, args, session):
    def gradients(device):
        with fh.device(device):
            tensors = [fh.asarray(x) if isinstance(x, np.ndarray) else x for x in args]
            sources = [x for x in tensors if isinstance(x, fh.Tensor) and x.dtype.kind in "fc"]
            with fh.GradientTape() as tape:
                tape.watch(sources)
                results = function(*tensors)
                results = results if isinstance(results, tuple | list) else [results]
                loss = sum(fh.sum(fh.sin(fh.abs(x * 1.0))) for x in results)
            return [x.numpy() for x in tape.gradient(loss, sources) if x is not None]

    mesh = fh.Mesh(session.devices(), min_shard_bytes=0)
    for got, wanted in zip(gradients(mesh), gradients("/job:localhost"), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(("name", "function", "args"), EACH_CASE)
def test_the_backward_pass_never_waits_on_a_worker(name, function, args, session, monkeypatch):
    def gradients(device, before_backward):
        with fh.device(device):
            tensors = [fh.asarray(x) if isinstance(x, np.ndarray) else x for x in args]
            sources = [x for x in tensors if isinstance(x, fh.Tensor) and x.dtype.kind in "fc"]
            with fh.GradientTape() as tape:
                tape.watch(sources)
                result = function(*(x.copy() if isinstance(x, fh.Tensor) else x for x in tensors))
        with monkeypatch.context() as patch:
            before_backward(patch, type(sources[0].device))
            found = tape.gradient(result, sources, unconnected_gradients="zero")
        assert all(g.device == sources[0].device for g in found)
        return fh.fetch(found)

    def forbid_waits(patch, device_class):
        for method in ("_download", "_describe"):
            patch.setattr(device_class, method, lambda *_: pytest.fail("the backward pass waited"))

    remote = gradients("/job:worker/task:0", forbid_waits)
    for ours, local in zip(remote, gradients("/job:localhost", lambda *_: None), strict=True):
        np.testing.assert_allclose(ours, local, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("read", [lambda x: x, lambda x: fh.nn.embedding(x, [2, 0, 2])])
def test_variable_reads(read, device):
    """Each derivative through a variable equals that through a tensor, checked above."""
    rng = np.random.default_rng(0)
    value, direction = rng.standard_normal((2, 4, 3))

    def loss(x):
        return fh.sum(fh.sin(read(x)) * read(x))

    def derivatives(x):
        def slope(x):
            return fh.jvp(loss, (x,), (direction,))[1]

        return [
            fh.grad(loss)(x),
            slope(x),
            fh.grad(slope)(x),
            fh.jvp(slope, (x,), (direction,))[1],
            fh.jvp(fh.grad(loss), (x,), (direction,))[1],
            fh.grad(lambda x: fh.sum(fh.grad(loss)(x) * direction))(x),
        ]

    expected = fh.fetch(derivatives(fh.asarray(value)))
    for ours, wanted in zip(fh.fetch(derivatives(fh.Variable(value))), expected, strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-12)


def test_hessian_vector_products_agree(device):
    rng = np.random.default_rng(1)
    x, labels = fh.asarray(rng.standard_normal((6, 4))), fh.asarray(rng.integers(3, size=6))
    weights, direction = (
        {"in": fh.asarray(rng.standard_normal((4, 5))), "out": fh.asarray(rng.normal(size=(5, 3)))}
        for _ in range(2)
    )

    def loss(w):
        return fh.nn.cross_entropy(fh.nn.layer_norm(fh.nn.gelu(x @ w["in"])) @ w["out"], labels)

    def slope(w):
        return sum(fh.sum(g * direction[key]) for key, g in fh.grad(loss)(w).items())

    def nearby(step):
        return fh.fetch(fh.grad(loss)({k: w + step * direction[k] for k, w in weights.items()}))

    forward_over_reverse = fh.fetch(fh.jvp(fh.grad(loss), (weights,), (direction,))[1])
    reverse_over_reverse = fh.fetch(fh.grad(slope)(weights))
    ahead, behind = nearby(1e-6), nearby(-1e-6)
    for key, product in forward_over_reverse.items():
        np.testing.assert_allclose(product, reverse_over_reverse[key], atol=1e-10)
        np.testing.assert_allclose(product, (ahead[key] - behind[key]) / 2e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("backward", "order", "modes"),
    [
        (lambda x, g: 2.01 * x * g, 1, ["reverse"]),
        (lambda x, g: 2.01 * x * g, 1, ["forward"]),
        (lambda x, g: 2 * fh.stop_gradient(x) * g, 2, ["reverse"]),
        (lambda x, g: np.nan * g, 1, ["reverse"]),
    ],
)
def test_check_gradients_catches_a_wrong_rule(backward, order, modes):
    square = fh.custom_gradient(lambda x: (x * x, lambda g: backward(x, g)))
    with pytest.raises(AssertionError, match="-over-".join(modes * order)):
        fh.check_gradients(square, (np.arange(3.0),), order=order, modes=modes)


def test_check_gradients_refuses_to_check_nothing():
    with pytest.raises(ValueError, match="no argument"):
        fh.check_gradients(fh.sin, (np.arange(3),))
    with pytest.raises(ValueError, match="no result"):
        fh.check_gradients(fh.argmax, (np.arange(3.0),))
    with pytest.raises(ValueError, match="modes"):
        fh.check_gradients(fh.sin, (1.0,), modes=["backward"])
