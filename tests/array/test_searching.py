import numpy as np
import pytest

import farhand as fh
from tests.oracle import (
    INTEGER_DTYPES,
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


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_positions_of_extremes(name):
    for rng, x in arrays():
        axis = pick(rng, [None, random_axis(rng, x.ndim)])
        check(getattr(fh, name), getattr(np, name), x, axis=axis, keepdims=rng.random() < 0.5)
    check(getattr(fh, name), getattr(np, name), np.array([1, np.nan, 2]))


def test_nonzero_and_its_count():
    for rng, x in arrays():
        check(fh.nonzero, np.nonzero, x)
        axis = pick(rng, [None, random_axes(rng, x.ndim)])
        check(fh.count_nonzero, np.count_nonzero, x, axis=axis, keepdims=rng.random() < 0.5)


def test_where():
    for rng, x in arrays(90):
        condition = random_array(rng, x.shape[1:], pick(rng, [fh.bool, fh.float32]))
        other = pick(rng, [True, 2, 0.5, 1j, np.int8(1), np.ones(x.shape[-1:], np.float32), x])
        check(fh.where, np.where, condition, x, other)
        if x.dtype != fh.bfloat16:  # which NumPy widens here, though not in `0.5 * x`
            check(fh.where, np.where, condition, other, x)
    check(fh.where, np.where, np.array([True, False]), 1, 0.5)


def test_where_refuses_an_int_that_would_wrap_around():
    with pytest.raises(OverflowError):
        fh.where(True, fh.zeros(2, dtype=fh.uint8), -1)


def test_searchsorted():
    for rng, values in arrays():
        x, side = random_array(rng, 6, values.dtype), pick(rng, ["left", "right"])
        check(fh.searchsorted, np.searchsorted, np.sort(x), values, side=side)
        check(fh.searchsorted, np.searchsorted, x, 1, side=side, sorter=np.argsort(x))


def test_bincount():
    for rng, _ in random_cases(30):
        x = rng.integers(6, size=rng.integers(1, 9)).astype(pick(rng, INTEGER_DTYPES))
        weights = pick(rng, [None, random_array(rng, x.shape, fh.float32)])
        check(fh.bincount, np.bincount, x, weights, minlength=int(rng.integers(9)))
    assert_same(fh.bincount([], minlength=2), np.zeros(2, np.int64))
    for bad in np.array([-1]), np.array([0.5]), np.array([[1]]):
        assert check(fh.bincount, np.bincount, bad) is None


def test_sorting():
    for rng, x in arrays(60, min_ndim=1):
        axis = pick(rng, [None, random_axis(rng, x.ndim)])
        check(fh.sort, np.sort, x, axis=axis, stable=rng.random() < 0.5)
        check(fh.argsort, np.argsort, x, axis=axis, stable=True)


def test_a_descending_sort_keeps_ties_in_order():
    x = fh.asarray([1.0, -0.0, np.nan, 1.0, 0.0])
    assert fh.argsort(x, descending=True).tolist() == [2, 0, 3, 1, 4]
    assert str(fh.sort(x, descending=True).tolist()) == "[nan, 1.0, 1.0, -0.0, 0.0]"


def test_unique():
    for _, x in arrays():
        check(fh.unique_all, np.unique_all, x)
        check(fh.unique_inverse, np.unique_inverse, x)
        expected = np.unique_all(x)
        assert_same(fh.unique_values(fh.asarray(x)), expected.values)
        assert_same(fh.unique_counts(fh.asarray(x)), (expected.values, expected.counts))
    assert fh.unique_counts(fh.asarray([np.nan, 1, np.nan])).counts.tolist() == [1, 1, 1]


def test_isin():
    for rng, x in arrays():
        members = pick(rng, [1, random_array(rng, (2, 2), x.dtype), np.arange(3)])
        check(fh.isin, np.isin, x, members, invert=rng.random() < 0.5)


def test_where_with_a_zero_on_a_large_tensor():
    for rng, dtype in random_cases(15):
        x = random_array(rng, (40, 60), dtype).T[::-1]
        if dtype.kind not in "biu":
            x[0, :3] = np.nan, np.inf, -0.0
        for mask in rng.random(x.shape) < 0.5, rng.integers(3, size=40), True:
            for number in 0, 1:
                fill = np.asarray(number, fh.result_type(dtype, number))
                for order in slice(None), slice(None, None, -1):
                    result = fh.where(mask, *[fh.asarray(x.T).T, number][order]).numpy()
                    assert result.tobytes() == np.where(mask, *[x, fill][order]).tobytes()
