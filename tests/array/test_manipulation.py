import numpy as np
import pytest

import farhand as fh
from tests.oracle import (
    assert_same,
    check,
    pick,
    random_array,
    random_axes,
    random_axis,
    random_cases,
    random_shape,
)

pytestmark = pytest.mark.usefixtures("device")


def arrays(count=45, **limits):
    for rng, dtype in random_cases(count):
        yield rng, random_array(rng, random_shape(rng, **limits), dtype)


def test_reshape():
    for rng, x in arrays():
        shape = rng.permutation([*x.shape, 1]).tolist()
        shape[0] = pick(rng, [shape[0], -1, 7])
        check(fh.reshape, np.reshape, x, tuple(shape))


def test_transposes():
    for rng, x in arrays():
        check(fh.permute_dims, np.permute_dims, x, tuple(rng.permutation(x.ndim) - x.ndim))
        source = random_axes(rng, x.ndim)
        check(fh.moveaxis, np.moveaxis, x, source, tuple(rng.permutation(x.ndim)[: len(source)]))
        check(lambda x: x.T, lambda x: x.T, x)
        check(lambda x: x.mT, lambda x: x.mT, x)


def test_adding_and_dropping_axes():
    for rng, x in arrays():
        check(fh.expand_dims, np.expand_dims, x, axis=random_axis(rng, x.ndim + 1))
        check(fh.expand_dims, np.expand_dims, x, axis=(0, random_axis(rng, x.ndim + 2)))
        check(fh.squeeze, np.squeeze, x, axis=pick(rng, [None, random_axes(rng, x.ndim)]))


def test_flip_and_roll():
    for rng, x in arrays(min_ndim=1):
        axis = pick(rng, [None, random_axis(rng, x.ndim), (0, -1)])
        check(fh.flip, np.flip, x, axis=axis)
        check(fh.roll, np.roll, x, pick(rng, [1, -7, (2, 3)]), axis=axis)


def test_broadcasting():
    for rng, x in arrays():
        shape = (2, *(pick(rng, [size, size, 3]) for size in x.shape))
        check(fh.broadcast_to, np.broadcast_to, x, shape)
        check(fh.broadcast_arrays, np.broadcast_arrays, x, np.ones(shape))
    assert fh.broadcast_shapes((3, 1), (4,), ()) == (3, 4)
    assert fh.broadcast_shapes((None, 1, None), (1, None, 2)) == (None, None, 2)


def test_joining_and_splitting():
    for rng, x in arrays(60):
        axis = random_axis(rng, x.ndim)
        dtype = pick(rng, [x.dtype, fh.int8, fh.float32, fh.complex64])
        longer = [size + (position == axis) for position, size in enumerate(x.shape)]
        other = random_array(rng, longer, dtype)
        if x.ndim:
            check(fh.concat, np.concat, [x, other, x], axis=axis)
            check(fh.unstack, np.unstack, x, axis=axis)
        check(fh.concat, np.concat, (x, other), axis=None)
        check(fh.stack, np.stack, [x, other], axis=axis)


def test_tile_and_repeat():
    for rng, x in arrays(min_ndim=1):
        check(fh.tile, np.tile, x, tuple(rng.integers(3, size=rng.integers(4)).tolist()))
        axis = random_axis(rng, x.ndim)
        check(fh.repeat, np.repeat, x, int(rng.integers(3)), axis=pick(rng, [axis, None]))
        counts = rng.integers(3, size=x.shape[axis % x.ndim])
        check(fh.repeat, np.repeat, x, counts, axis=axis)
        check(fh.repeat, np.repeat, x, counts.tolist(), axis=axis)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_pad(mode):
    for rng, x in arrays(30, min_ndim=1, max_ndim=3):
        widths = pick(rng, [2, (0, 3), rng.integers(7, size=(x.ndim, 2)).tolist()])
        check(fh.pad, np.pad, x, widths, mode)


def test_pad_with_constants():
    x = np.ones((2, 2), np.float32)
    for values in 7, (1.5, 2), [(1, 2), (3, 4)], np.asarray(0.25):
        check(fh.pad, np.pad, x, (1, 2), constant_values=values)


def test_arrays_and_lists_are_taken_as_tensors():
    assert_same(fh.concat([fh.ones(1), [2], np.array([3])]), np.array([1.0, 2, 3]))
    assert_same(fh.stack([fh.asarray(1), 2.5]), np.array([1, 2.5]))
    assert_same(fh.flip([1, 2]), np.array([2, 1]))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: fh.reshape(x, (4, -1)), ValueError, r"\(2, 3\).*\(4, -1\)"),
        (lambda x: fh.reshape(x, (-2, -3)), ValueError, "negative"),
        (lambda x: fh.reshape(x, (2.0, 3)), TypeError, "integer"),
        (lambda x: fh.permute_dims(x, (0,)), ValueError, "order of the axes"),
        (lambda x: fh.permute_dims(x, (0, 2)), np.exceptions.AxisError, "axis 2"),
        (lambda x: fh.squeeze(x, 0), ValueError, "size 1"),
        (lambda x: fh.concat([]), ValueError, "at least one"),
        (lambda x: fh.concat([x, x.T]), ValueError, r"\(2, 3\) and \(3, 2\)"),
        (lambda x: fh.tile(x, -1), ValueError, "tile"),
        (lambda x: fh.repeat(x, -1), ValueError, "negative"),
        (lambda x: fh.repeat(x, [2**63 - 1] * 2, axis=0), ValueError, "too big"),
        (lambda x: fh.repeat(x, 1.5), TypeError, "integers"),
        (lambda x: fh.pad(x, -1), ValueError, "pad"),
        (lambda x: fh.pad(x, 1.5), TypeError, "integer"),
        (lambda x: fh.pad(x, 1, "mirror"), ValueError, "reflect"),
        (lambda x: fh.pad(x, 1, "edge", constant_values=1), ValueError, "constant_values"),
    ],
)
def test_bad_arguments_raise_at_the_call(call, error, words):
    with pytest.raises(error, match=words):
        call(fh.ones((2, 3)))


def test_a_huge_int_does_not_change_the_dtype_of_a_stack():
    with pytest.raises(OverflowError):
        fh.stack([fh.asarray(1), 2**63]).numpy()


def test_a_kernel_makes_no_more_than_its_shape_rule_announced():
    with pytest.raises(ValueError, match="add up"):
        fh.apply_op("repeat", fh.ones(2), 2**40, axis=0, total=2).numpy()
    with pytest.raises(ValueError, match="past the last"):
        fh.apply_op("bincount", fh.asarray([2**40]), length=2).numpy()
    with pytest.raises(ValueError, match="2 values"):
        fh.apply_op("arange", 0, 2**40, 1, length=2, dtype=fh.int64).numpy()
