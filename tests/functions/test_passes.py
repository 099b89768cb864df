"""What each built-in pass does, and what it must leave alone."""

import tracemalloc

import numpy as np
import pytest

import farhand as fh
from farhand.graphs import PASSES


def optimized(f, *arguments, only):
    traced = fh.function(f, passes={name: name in only for name in PASSES}).trace(*arguments)
    ((_, graph),) = traced.parts(*arguments)
    return graph


def ops(f, *arguments, only):
    return [node.op for node in optimized(f, *arguments, only=only).nodes]


X = np.ones((2, 2))


def test_dead_code_goes_but_updates_stay():
    v = fh.Variable(X)

    def f(x):
        fh.exp(x + v)
        fh.cond(x[0, 0] > 0, lambda: v.assign(1).shape[0], lambda: 0)
        return -x

    assert ops(f, X, only=["dead_code"]) == ["getitem", "greater", "cond", "negative"]


def test_common_subexpressions_merge_but_reads_draws_and_unlike_numbers_do_not():
    v = fh.Variable(X)

    def f(x):
        same = fh.sin(x + 1), fh.sin(x + 1)
        signs = x * 0.0, x * -0.0, x * 0
        draws = fh.random.uniform(), fh.random.uniform()
        return fh.stack([*same, *signs, v, v]), *draws

    found = ops(f, X, only=["common_subexpressions"])
    counted = "sin", "multiply", "random_uniform", "read_variable"
    assert [found.count(op) for op in counted] == [1, 3, 2, 2]


def test_constants_fold_unless_they_are_large_or_fail():
    only = ["constant_folding", "dead_code"]
    assert ops(lambda x: x + fh.exp(fh.arange(2) * 2), X, only=only) == ["constant", "add"]
    assert ops(lambda: fh.ones(1 << 20), only=only) == ["full"]

    def failing():
        return fh.take(fh.ones(2), fh.asarray([7]))

    with pytest.raises(IndexError, match=r"test_passes\.py"):
        fh.function(failing)()


@pytest.mark.parametrize(
    ("f", "dtype", "goes"),
    [
        (lambda x: 1 * x / 1.0, float, True),
        (lambda x: x * np.float64(1), float, True),
        (lambda x: (x - 0) + -0.0, float, True),
        (lambda x: fh.negative(-x) ** 1, float, True),
        (lambda x: fh.stop_gradient(x.T.T), float, True),
        (lambda x: 0 + x, int, True),
        (lambda x: x + 0, float, False),
        (lambda x: x - -0.0, float, False),
        (lambda x: 0 - x, float, False),
        (lambda x: 1 / x, float, False),
        (lambda x: x * 0, float, False),
        (lambda x: x - x, float, False),
        (lambda x: x.T, float, False),
        (lambda x: x * 1, complex, False),
        (lambda x: x * 1.0, int, False),
        (lambda x: x * np.ones((1, 1, 1)), float, False),
    ],
)
def test_algebra_keeps_nan_infinity_and_signed_zeros(f, dtype, goes):
    x = np.array([[1, 0], [2, 3]] if dtype is int else [[np.nan, np.inf], [-0.0, 0.0]], dtype)
    found = ops(lambda x: fh.isnan(f(x)), x, only=["algebra", "dead_code"])
    assert (found == ["isnan"]) == goes
    assert repr(fh.function(f)(x).tolist()) == repr(f(fh.asarray(x)).tolist())


def test_passes_reach_into_loops():
    def f(x):
        return fh.while_loop(lambda y: y[0, 0] < 9, lambda y: (y * 1) + (y * 1), x)

    (loop,) = optimized(f, X, only=PASSES).nodes
    assert [node.op for node in loop.bodies[1].nodes] == ["add"]


def test_fusion_takes_large_chains_and_repeats_no_work():
    def f(x):
        shared = fh.exp(x * 2)
        return fh.sum(shared), fh.tanh(shared + 1) * x

    large = np.ones(1 << 17)
    assert ops(f, large, only=["fusion"]) == ["fused", "sum", "fused"]
    assert "fused" not in ops(f, X, only=["fusion"])


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1_000_003,), (1_000_003,)),
        ((300, 301), (301,)),
        ((300, 1), (1, 301)),
        ((3, 2, 70_001), (2, 1)),
        ((70_001, 2), ()),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "complex128"])
@pytest.mark.sampled
def test_a_fused_chain_gives_the_same_bits(device, left, right, dtype):
    def f(x, y):
        z = x * y + x
        w = fh.real(z) ** 2 // 3
        return (fh.clip(w, 1, 50) > fh.abs(z)) + (z - w) / 4, (x.T + 1) * 2 if x.ndim == 2 else x

    rng = np.random.default_rng(0)
    x, y = (fh.asarray((rng.random(shape) * 9).astype(dtype)) for shape in (left, right))
    traced = fh.function(f)
    for actual, expected in zip(traced(x, y), f(x, y), strict=True):
        assert actual.dtype == expected.dtype
        assert fh.all(actual == expected)
    assert "fused" in str(traced.trace(x, y).parts(x, y)[0][1])


def test_a_failure_in_a_fused_chain_names_its_own_op(device):
    f = fh.function(lambda x: 2 ** (x - 1) + 1)
    with pytest.raises(ValueError, match=r"negative integer powers(.|\n)*in pow\b"):
        f(fh.zeros(1 << 21, dtype=fh.int64)).numpy()


def peak_bytes(f, x, only):
    f = fh.function(f, passes={name: name in only for name in PASSES})
    f(x)
    tracemalloc.start()
    try:
        f(x)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["fusion", "buffer_reuse"])
def test_a_chain_needs_no_more_memory_than_its_result(name):
    def f(x):
        return fh.tanh(x * 2 + 1) - 3

    x = fh.ones(1 << 20)
    assert peak_bytes(f, x, [name]) < 1.2 * x.nbytes < 1.9 * x.nbytes < peak_bytes(f, x, [])


def test_buffer_reuse_spares_what_a_view_or_a_variable_still_holds(device):
    v = fh.Variable(np.zeros(3))

    @fh.function
    def f(x):
        y, z = x + 1, x + 2
        view = y[1:]
        v.assign(z)
        return view, y * 5, z * 5, v + 1, x * 5

    x = fh.zeros(3)
    assert [y.tolist() for y in f(x)] == [[1, 1], [5] * 3, [10] * 3, [3] * 3, [0] * 3]
    assert v.tolist() == [2] * 3
