import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import farhand as fh

opaque = fh.register_op("opaque_to_accumulators", lambda x: x, lambda xp, x: x * 2)


def test_tangents_follow_the_ops(device):
    x, v, constant = fh.asarray([1.0, 2.0]), fh.Variable(3.0), fh.ones(2)
    with fh.ForwardAccumulator({"x": x, "v": v}, {"v": 10, "x": [1, 0]}) as accumulator:
        y = x * v + constant
        other = constant * 2
    assert_array_equal(accumulator.jvp(y), [13, 20])
    assert accumulator.jvp(v) == 10
    assert accumulator.jvp([other]) == [None]
    assert_array_equal(accumulator.jvp(other, unconnected_gradients="zero"), [0, 0])
    assert accumulator.jvp(y * 2) is None


def test_a_tangent_has_its_tensors_shape_and_dtype():
    x = fh.ones(3, dtype=fh.float32)
    with fh.ForwardAccumulator(x, x) as accumulator:
        y = x + fh.zeros((2, 3))
    assert accumulator.jvp(y).dtype == fh.float64
    assert_array_equal(accumulator.jvp(y), np.ones((2, 3)), strict=True)


def test_writes(device):
    x = fh.asarray([1.0, 2.0, 3.0])
    direction = fh.ones(3)
    with fh.ForwardAccumulator(x, direction) as accumulator:
        x *= x
        x[0] = 7
        x[1:] += x[:2]
    assert_array_equal(accumulator.jvp(x), [0, 4, 10])
    assert_array_equal(direction, [1, 1, 1])


def test_nesting_follows_the_order_of_entry():
    x = fh.asarray(2.0)
    with fh.ForwardAccumulator(x, 1.0) as outer, fh.ForwardAccumulator(x, 1.0) as inner:
        y = x**3
    assert outer.jvp(inner.jvp(y)) == 12
    assert inner.jvp(outer.jvp(y)) is None
    assert inner.jvp(inner.jvp(y)) is None


def test_forward_over_reverse(device):
    v = fh.Variable([1.0, 2.0])
    with fh.ForwardAccumulator(v, [1.0, 0.5]) as accumulator:
        with fh.GradientTape() as tape:
            y = fh.sum(v**3)
        gradient = tape.gradient(y, v)
    assert_allclose(accumulator.jvp(gradient), [6, 6])


def test_an_op_without_a_rule_names_itself_if_it_is_in_the_way():
    x = fh.asarray(1.0)
    with fh.ForwardAccumulator(x, 1.0) as accumulator:
        blocked, clear = opaque(x) + x, x * 5
    assert accumulator.jvp(clear) == 5
    with pytest.raises(NotImplementedError, match="opaque_to_accumulators"):
        accumulator.jvp(blocked, unconnected_gradients="zero")


def test_bad_arguments():
    x = fh.ones(2)
    with pytest.raises(ValueError, match="twice"):
        fh.ForwardAccumulator([x, x], [x, x])
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        fh.ForwardAccumulator(x, fh.ones(3))
    with pytest.raises(TypeError, match="int64"):
        fh.ForwardAccumulator(fh.arange(2), x)
    with pytest.raises(TypeError, match="complex"):
        fh.ForwardAccumulator(x, x * 1j)
    accumulator = fh.ForwardAccumulator(x, x)
    with accumulator, pytest.raises(ValueError, match="already active"), accumulator:
        pass
