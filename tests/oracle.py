"""Holds what Farhand computes to what NumPy does."""

import warnings

import numpy as np
import pytest

import farhand as fh
from farhand_core.dtypes import BUILTIN, load_bfloat16

ALL_DTYPES = [*BUILTIN.values(), load_bfloat16()]
INTEGER_DTYPES = [dtype for dtype in ALL_DTYPES if dtype.kind in "iu"]
FLOAT_DTYPES = [fh.bfloat16, fh.float16, fh.float32, fh.float64]
COMPLEX_DTYPES = [fh.complex64, fh.complex128]

_BUILT_IN_ERRORS = (np.linalg.LinAlgError, IndexError, OverflowError, TypeError, ValueError)


def random_array(rng, shape, dtype=fh.float64):
    """Returns small values, among which ties and zeros are likely."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    values = rng.integers(0 if dtype.kind == "u" else -9, 10, shape)
    if dtype.kind == "c":
        values = values + 1j * rng.integers(-9, 10, shape)
    return np.asarray(values if dtype.kind in "iu" else values / 4).astype(dtype)


def random_shape(rng, min_ndim=0, max_ndim=4, min_size=0):
    """Returns a small shape, in which sizes of 0 are rare and sizes of 1 are common."""
    sizes = [size for size in (0, 1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 5) if size >= min_size]
    return tuple(rng.choice(sizes, rng.integers(min_ndim, max_ndim + 1)).tolist())


def assert_same(actual, expected, *, rtol=0.0, atol=0.0):
    """Compares a tensor with an array, or a tuple of the one with a tuple of the other.

    The shape and dtype must be right both as inferred and as fetched. Without a tolerance, the
    values must be equal. NaN equals NaN.
    """
    if isinstance(expected, tuple | list):
        assert isinstance(actual, tuple | list)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, rtol=rtol, atol=atol)
        return
    assert isinstance(actual, fh.Tensor), f"got a {type(actual).__name__}"
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    fetched = actual.numpy()
    assert (fetched.shape, fetched.dtype) == (expected.shape, expected.dtype)
    if expected.dtype == fh.bfloat16:
        fetched, expected = fetched.astype(np.float32), expected.astype(np.float32)
    if (rtol or atol) and expected.dtype.kind in "fc":
        np.testing.assert_allclose(fetched, expected, rtol=rtol, atol=atol)
    else:
        np.testing.assert_array_equal(fetched, expected)


def check(function, reference, /, *args, rtol=0.0, atol=0.0, **kwargs):
    """Calls `reference` on the arguments, and `function` on the same with arrays made tensors.

    If NumPy raises, Farhand must raise the same built-in type, at the call or at the read.
    Returns Farhand's result, or `None` after an error.
    """
    our_args = _as_tensors(args)
    our_kwargs = {name: _as_tensors(value) for name, value in kwargs.items()}
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            expected = reference(*args, **kwargs)
    except _BUILT_IN_ERRORS as error:
        with pytest.raises(next(kind for kind in _BUILT_IN_ERRORS if isinstance(error, kind))):
            fh.fetch(function(*our_args, **our_kwargs))
        return None
    actual = function(*our_args, **our_kwargs)
    assert_same(actual, expected, rtol=rtol, atol=atol)
    return actual


def _as_tensors(value):
    if type(value) in (tuple, list):
        return type(value)(map(_as_tensors, value))
    return fh.asarray(value) if isinstance(value, np.ndarray) else value


def random_cases(count, seed=0):
    """Yields `count` generators, each with a dtype. Every dtype has its turn."""
    for number in range(count):
        yield np.random.default_rng([seed, number]), ALL_DTYPES[number % len(ALL_DTYPES)]


def random_axis(rng, ndim):
    """Returns an axis, counted from either end. One in ten is out of range."""
    if ndim == 0 or rng.random() < 0.1:
        return pick(rng, [ndim + 1, -ndim - 2])
    return int(rng.integers(-ndim, ndim))


def random_axes(rng, ndim):
    """Returns some distinct axes, counted from either end."""
    axes = rng.permutation(ndim)[: rng.integers(ndim + 1)]
    return tuple(int(axis) - ndim * int(rng.integers(2)) for axis in axes)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]
