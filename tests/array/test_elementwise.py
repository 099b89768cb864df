"""Elementwise functions against NumPy, and against the standard where the two differ."""

import itertools
import math

import numpy as np
import pytest

import farhand as fh
from farhand._array import elementwise
from tests.oracle import ALL_DTYPES, FLOAT_DTYPES, assert_same, check, random_array, random_shape

SCALARS = [True, 3, -2, 0.5, 1.5j]

FUNCTIONS = {
    name: function
    for name, function in vars(elementwise).items()
    if getattr(function, "__module__", None) == elementwise.__name__ and name != "clip"
}
BINARY = [name for name, function in FUNCTIONS.items() if function.__code__.co_varnames[0] == "x1"]
UNARY = [name for name in FUNCTIONS if name not in BINARY]


@pytest.mark.parametrize("name", UNARY)
def test_unary_functions_match_numpy(device, name):
    rng = np.random.default_rng(0)
    for dtype in ALL_DTYPES:
        check(FUNCTIONS[name], getattr(np, name), random_array(rng, random_shape(rng), dtype))


@pytest.mark.parametrize("name", BINARY)
def test_binary_functions_match_numpy(device, name):
    rng = np.random.default_rng(0)
    for dtype in ALL_DTYPES:
        shape = random_shape(rng)
        other_shape = tuple(rng.choice([size, 1]) for size in shape[rng.integers(3) :])
        x = random_array(rng, shape, dtype)
        for other in (
            random_array(rng, other_shape, rng.choice([dtype, rng.choice(ALL_DTYPES)])),
            SCALARS[rng.integers(len(SCALARS))],
        ):
            operands = (x, other) if rng.random() < 0.5 else (other, x)
            check(FUNCTIONS[name], getattr(np, name), *operands)


@pytest.mark.parametrize("name", BINARY)
def test_every_pair_of_dtypes_promotes_as_in_numpy(name):
    arrays = [np.ones(2, dtype) for dtype in ALL_DTYPES]
    for x, y in itertools.product([*arrays, True, 3, 0.5, 1.5j], repeat=2):
        check(FUNCTIONS[name], getattr(np, name), x, y)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_python_scalars_do_not_widen_floats(device, dtype):
    x = fh.ones(2, dtype=dtype)
    results = [x + 1, 0.1 * x, x / 1000, x**0.5, x // 0.3, fh.maximum(x, 0.1), fh.clip(x, 0.1, 9)]
    assert {result.numpy().dtype for result in results} == {dtype}


def test_clip_matches_numpy(device):
    rng = np.random.default_rng(0)
    for dtype in (dtype for dtype in ALL_DTYPES if dtype.kind != "c"):
        x, low, high = (random_array(rng, shape, dtype) for shape in [(4, 3), (3,), (4, 1)])
        for bounds in [(low, high), (low, None), (None, high)]:
            check(fh.clip, lambda x, *bounds: np.clip(x, *bounds).astype(x.dtype), x, *bounds)
        assert_same(fh.clip(fh.asarray(x)), x)


def test_clip_promotes_with_its_bounds(device):
    small = np.array([-100, 5, 100], np.int8)
    check(fh.clip, np.clip, small, -1000, 1000)
    check(fh.clip, np.clip, small, np.array(300), None)
    check(fh.clip, np.clip, small, 0.5, 7.5)
    single = np.array([-1, 2, np.nan], np.float32)
    assert_same(fh.clip(fh.asarray(single), fh.zeros(3), 1), np.float64([0, 1, np.nan]))


@pytest.mark.parametrize("decimals", [-1, 2])
def test_round_to_decimals(device, decimals):
    for x in (np.array([15.555, -24.125]), np.array([15, -24], np.int16), np.array(1.234j)):
        check(fh.round, np.round, x, decimals)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_floor_division_of_infinities_follows_the_standard(device, dtype):
    x = fh.asarray([math.inf, -math.inf, 1, -1, 7], dtype=dtype)
    y = fh.asarray([2, 2, -math.inf, -math.inf, -2], dtype=dtype)
    quotient = (x // y).numpy().astype(float)
    assert quotient.tolist() == [math.inf, -math.inf, 0, 0, -4]
    assert np.signbit(quotient[2:4]).tolist() == [True, False]


@pytest.mark.parametrize("half", [0.5, np.array(0.5), np.array([0.5])])
def test_a_power_of_one_half_is_not_a_square_root(device, half):
    result = (fh.asarray([-math.inf, -0.0, 4.0]) ** half).numpy()
    assert result.tolist() == [math.inf, 0, 2]
    assert not np.signbit(result).any()


def test_complex_expm1_keeps_infinities(device):
    x = fh.asarray([complex(math.inf, 0), complex(-math.inf, math.inf), 1000, 1e-20])
    assert fh.expm1(x).numpy().tolist() == [math.inf, -1, math.inf, 1e-20]
    assert not fh.signbit(fh.real(fh.expm1(fh.asarray(complex(-0.0, 0)))))


def test_complex_tanh_of_infinity_keeps_the_sign_of_the_imaginary_part(device):
    result = fh.tanh(fh.asarray([complex(math.inf, 2), complex(-math.inf, -2)])).numpy()
    assert result.tolist() == [1, -1]
    assert np.signbit(result.imag).tolist() == [False, True]


def test_real_and_imag_are_views(device):
    x = fh.asarray([1 + 2j])
    part = fh.real(x)
    part += 1
    assert (x.tolist(), part.tolist(), fh.imag(part).tolist()) == ([2 + 2j], [2], [0])


def test_errors_name_the_op_and_what_it_got(device):
    with pytest.raises(ValueError, match=r"add: the shapes \(2, 3\) and \(4,\) don't broadcast"):
        fh.add(fh.ones((2, 3)), fh.ones(4))
    with pytest.raises(TypeError, match="bitwise_and: not defined for float32 and Python int"):
        fh.bitwise_and(fh.ones(2, dtype=fh.float32), 1)
    with pytest.raises(TypeError, match="clip: needs real numbers, not complex128"):
        fh.clip(fh.asarray(1j), 0, 1)
    with pytest.raises(ValueError, match="exp: takes 1 operand, not 2"):
        fh.apply_op("exp", fh.ones(2), fh.ones(2))


def test_a_python_int_that_does_not_fit_is_refused(device):
    x = fh.ones(2, dtype=fh.int8)
    with pytest.raises(OverflowError, match="1000"):
        (x + 1000).numpy()
    assert (x < 1000).tolist() == [True, True]


def test_an_update_that_fails_halfway_has_written_nothing():
    x = fh.asarray([2, 3, 4])
    with pytest.raises(ValueError, match="negative integer powers"):
        x **= fh.asarray([2, 2, -1])
    assert x.tolist() == [2, 3, 4]
