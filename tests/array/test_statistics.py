"""Reductions, cumulative functions and `diff` against NumPy."""

import math

import numpy as np
import pytest

import farhand as fh
from tests.oracle import ALL_DTYPES, assert_same, check, random_array, random_shape

HALVES = (fh.float16, fh.bfloat16)


def tolerance(dtype):
    return {"rtol": 1e-2 if dtype in HALVES else 1e-5, "atol": 1e-6}


def in_single_precision(function):
    """Returns NumPy's `function`, made to add up half-precision numbers in float32."""

    def reference(x, **options):
        if x.dtype not in HALVES:
            return function(x, **options)
        result = np.asarray(function(x.astype(np.float32), **options))
        return result.astype(x.dtype) if result.dtype == np.float32 else result

    return reference


def random_axes(rng, ndim):
    axes = [int(axis - ndim * rng.integers(2)) for axis in rng.permutation(ndim)]
    choices = [None, tuple(axes[: rng.integers(ndim + 1)]), *axes[:1]]
    return choices[rng.integers(len(choices))]


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "max", "min", "var", "std", "all", "any"])
def test_reductions_match_numpy(device, name):
    rng = np.random.default_rng(0)
    reference = in_single_precision(getattr(np, name))
    for dtype in ALL_DTYPES * 4:
        x = random_array(rng, random_shape(rng), dtype)
        options = {"axis": random_axes(rng, x.ndim), "keepdims": bool(rng.integers(2))}
        check(getattr(fh, name), reference, x, **options, **tolerance(dtype))


def test_median_matches_numpy(device):
    rng = np.random.default_rng(0)
    for dtype in [dtype for dtype in ALL_DTYPES if dtype.kind != "c"] * 4:
        x = random_array(rng, random_shape(rng, min_size=1), dtype)
        options = {"axis": random_axes(rng, x.ndim), "keepdims": bool(rng.integers(2))}
        check(fh.median, in_single_precision(np.median), x, **options, **tolerance(dtype))
    assert math.isnan(fh.median(fh.asarray([1, math.nan, 2])))
    assert_same(fh.median(fh.ones((2, 0)), axis=1), np.full(2, np.nan))


@pytest.mark.parametrize("name", ["cumulative_sum", "cumulative_prod"])
def test_cumulative_functions_match_numpy(device, name):
    rng = np.random.default_rng(0)
    reference = in_single_precision(getattr(np, name))
    for dtype in ALL_DTYPES * 3:
        x = random_array(rng, random_shape(rng), dtype)
        axis = int(rng.integers(-x.ndim, x.ndim)) if x.ndim and rng.random() < 0.8 else None
        options = {"axis": axis, "include_initial": bool(rng.integers(2))}
        check(getattr(fh, name), reference, x, **options, **tolerance(dtype))


@pytest.mark.parametrize("name", ["sum", "prod", "cumulative_sum", "cumulative_prod"])
def test_totals_in_a_given_dtype(device, name):
    for x, dtype in [([200, 100], "uint8"), ([1.5, 2.5], "int32"), ([1, 2], "complex64")]:
        check(getattr(fh, name), getattr(np, name), np.array(x), dtype=dtype)
    with pytest.raises(TypeError, match=f"{name}: .* imaginary"):
        getattr(fh, name)(fh.asarray([1j]), dtype=fh.float64)


def test_diff_matches_numpy(device):
    rng = np.random.default_rng(0)
    for dtype in ALL_DTYPES * 3:
        x = random_array(rng, random_shape(rng, min_ndim=1), dtype)
        options = {"axis": int(rng.integers(-x.ndim, x.ndim)), "n": int(rng.integers(1, 4))}
        for end in ("prepend", "append"):
            if rng.random() < 0.4:
                options[end] = x if rng.random() < 0.5 else random_array(rng, (), dtype)
        check(fh.diff, np.diff, x, **options)
    check(fh.diff, np.diff, np.arange(4), prepend=0.5)
    check(fh.diff, np.diff, np.arange(4), n=0)
    check(fh.diff, np.diff, np.arange(4), n=-1)


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_adds_up_in_single_precision(device, dtype):
    ones = fh.ones((4096, 2), dtype=dtype)
    assert fh.sum(ones, axis=0).tolist() == [4096, 4096]
    assert fh.mean(ones * 1000, axis=0).tolist() == [1000, 1000]
    assert fh.cumulative_sum(ones, axis=0)[-1].tolist() == [4096, 4096]


def test_variance_corrections(device):
    x = np.array([1.0, 2.0, 6.0])
    check(fh.var, np.var, x, correction=1.5, rtol=1e-12)
    check(fh.std, np.std, x, ddof=1, rtol=1e-12)
    assert math.isnan(fh.var(x, correction=3))
    with pytest.raises(ValueError, match="give only one"):
        fh.var(x, correction=1, ddof=1)


def test_axes_may_be_any_integers(device):
    x = np.arange(24).reshape(2, 3, 4)
    for axis in ([0, 2], np.array([0, 2]), (np.int8(0), -1)):
        assert_same(fh.sum(fh.asarray(x), axis=axis), x.sum((0, 2)))


def test_errors_name_the_op_and_what_it_got(device):
    x = fh.ones((2, 0))
    with pytest.raises(np.exceptions.AxisError, match="sum: axis 2 is out of"):
        fh.sum(x, axis=2)
    with pytest.raises(ValueError, match=r"mean: the axes \(0, -2\) name one axis twice"):
        fh.mean(x, axis=(0, -2))
    with pytest.raises(TypeError, match="an axis must be an integer"):
        fh.sum(x, axis=1.0)
    with pytest.raises(ValueError, match=r"max: the axes \(1,\) of the shape \(2, 0\) are empty"):
        fh.max(x, axis=1)
    with pytest.raises(TypeError, match="median: needs real numbers"):
        fh.median(fh.asarray([1j]))
