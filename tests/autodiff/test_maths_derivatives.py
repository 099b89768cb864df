"""What finite differences can't check: derivatives at kinks and singular points, and their cost."""

import math

import numpy as np
import pytest

import farhand as fh
from tests.oracle import FLOAT_DTYPES, assert_same
from tests.support import W0

AWKWARD_POINTS = {
    "abs at 0": (fh.abs, [0.0], [0]),
    "maximum of a tie": (lambda x: fh.maximum(x, 1), [0.0, 1, 2], [0, 0.5, 1]),
    "max of a tie": (fh.max, [3.0, 1, 3], [0.5, 0, 0.5]),
    "median of a tie": (fh.median, [1.0, 2, 2, 9, 0], [0, 0.5, 0.5, 0, 0]),
    "clip at its bounds": (lambda x: fh.clip(x, 0, 1), [-1.0, 0, 1, 2], [0, 1, 1, 0]),
    "x ** 0 at 0": (lambda x: x**0, [0.0], [0]),
    "0 ** y": (lambda y: 0.0**y + fh.zeros(1) ** y, [2.0], [0]),
    "hypot at 0": (lambda x: fh.hypot(x, 0), [0.0], [0]),
    "norm at 0": (fh.linalg.vector_norm, [0.0, 0], [0, 0]),
    "std of a constant": (fh.std, [2.0, 2], [0, 0]),
    "floor": (lambda x: fh.floor(x) + x, [0.5], [1]),
    "expm1 far below 0": (fh.expm1, [-50.0], [math.exp(-50)]),
    "det of a singular matrix": (fh.linalg.det, [[1.0, 2], [2, 4]], [[4, -2], [-2, 1]]),
    "equal eigenvalues": (lambda a: fh.linalg.eigh(a).eigenvalues, np.eye(2), np.eye(2)),
    "equal singular values": (lambda a: fh.linalg.svd(a).S, np.eye(3, 2), np.eye(3, 2)),
}


@pytest.mark.parametrize("name", AWKWARD_POINTS)
def test_both_modes_agree_at_awkward_points(device, name):
    function, point, expected = AWKWARD_POINTS[name]
    x, expected = fh.asarray(point), np.asarray(expected, float)
    assert_same(fh.grad(lambda x: fh.sum(function(x)))(x), expected, rtol=1e-12)
    direction = np.arange(1.0, x.size + 1).reshape(x.shape)
    _, tangent = fh.jvp(lambda x: fh.sum(function(x)), (x,), (fh.asarray(direction),))
    assert_same(tangent, np.sum(expected * direction), rtol=1e-12)


def test_eigenvectors_of_equal_eigenvalues_have_no_finite_derivative():
    gradient = fh.grad(lambda a: fh.linalg.eigh(a).eigenvectors[0, 1])(fh.eye(2))
    assert not fh.all(fh.isfinite(gradient))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_gradients_keep_their_dtype_and_device(session, dtype):
    def loss(x):
        y = 2.0**x + fh.atan2(x, 2) + fh.tanh(x @ x) + fh.cumulative_prod(x, axis=0)
        return fh.mean(y) + fh.max(y) + fh.einsum("ii", y) + fh.var(y) + fh.prod(x)

    point = [[0.5, 0.25], [0.125, 0.75]]
    x = fh.asarray(point, dtype=dtype, device=W0)
    session.copy_policy = "explicit"
    gradient = fh.grad(loss)(x)
    assert (gradient.dtype, gradient.device) == (dtype, x.device)
    expected = fh.grad(loss)(fh.asarray(point)).numpy()
    np.testing.assert_allclose(gradient.numpy().astype(float), expected, rtol=0.05)


def test_a_dense_layer_costs_one_op_for_each_gradient(session):
    with fh.device(W0):
        x, w, b = fh.ones((4, 3)), fh.ones((3, 2)), fh.ones(2)
        with fh.GradientTape() as tape:
            tape.watch([x, w, b])
            loss = fh.mean(fh.tanh(x @ w + b))
        seed = fh.ones(())
    before = session.stats(W0).ops_executed
    tape.gradient(loss, [x, w, b], seed)
    assert session.stats(W0).ops_executed - before == len(["mean", "tanh", "x", "w", "b"])
