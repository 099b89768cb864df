"""Programs on which plain CuPy raises or differs."""

import numpy as np

import farhand as fh

DTYPES = [
    "bool",
    "int8",
    "uint16",
    "int64",
    "bfloat16",
    "float16",
    "float32",
    "float64",
    "complex64",
]
EDGES = [0.0, -0.0, 1.0, -1.0, 0.1, -0.3, 7.5, 6e4, np.inf, -np.inf, np.nan, 3.0]


def operand(name):
    dtype = np.dtype(getattr(fh, name))
    values = np.array([0, 1, 2, 3, 5, 100, 7, 1, 0, 9, 127, 4] if dtype.kind in "biu" else EDGES)
    return values.reshape(3, 4).astype(dtype)


def pairs(function):
    return lambda x: function(x.reshape(-1, 1), x.reshape(-1))


def small(x):
    return fh.where(abs(x) < 10, x, x[0, 2]) if x.dtype.kind != "b" else x


def accumulated(x):
    x = small(x)
    np.add.at(x, fh.asarray([0, 0, 2]), x[1].copy())
    return x


def scattered(x):
    return fh.Variable(small(x)).scatter_add([2, 2], small(x)[:2]).read()


PROGRAMS = {
    "where": lambda x: fh.where(x != 0, x, x[0]),
    "tril": fh.tril,
    "triu": lambda x: fh.triu(x, k=1),
    "floor_divide": pairs(fh.floor_divide),
    "remainder": pairs(fh.remainder),
    "by a scalar": lambda x: fh.stack([x // 0.1, x % 0.1, 1.0 // x]),
    "negative power": lambda x: fh.pow(x[:1, 1:2], -fh.ones(1, dtype=fh.int8)),
    "clip from below": lambda x: fh.clip(x, x[1]),
    "clip from above": lambda x: fh.clip(x, None, x[2]),
    "clip past the dtype": lambda x: fh.clip(x, -1000, 100_000),
    "median": lambda x: np.median(x, axis=1),
    "median of all": lambda x: np.median(x[:2, :3], keepdims=True),
    "median of a scalar": lambda x: np.median(x[0, 2]),
    "arange down": lambda x: fh.arange(9, 0, -2, dtype=x.dtype),
    "arange of halves": lambda x: fh.arange(0.5, 5, 1.5, dtype=x.dtype),
    "repeat": lambda x: fh.repeat(x, fh.asarray([2, 0, 1]), axis=0),
    "logical": lambda x: fh.logical_xor(fh.logical_and(x, x[0]), fh.logical_not(x)),
    "add.at": accumulated,
    "scatter_add": scattered,
}


def outcome(program, array):
    """Returns a program's result, or else the class of its error."""
    try:
        return program(fh.asarray(array)).numpy()
    except fh.errors.FarhandError as error:
        return type(error)


def assert_same(actual, expected):
    if isinstance(expected, type) or isinstance(actual, type):
        assert actual is expected
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.astype(complex), expected.astype(complex)
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(*(np.signbit(x.real[numbers]) for x in (actual, expected)))
