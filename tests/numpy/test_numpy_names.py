"""The functions that `farhand` has from NumPy, beyond the Array API."""

import numpy as np
import pytest

import farhand as fh
from tests.oracle import assert_same, check, pick, random_array, random_axes, random_shape
from tests.support import W0, W1

pytestmark = pytest.mark.usefixtures("device")

DTYPES = [fh.uint8, fh.int64, fh.float32, fh.float64]


def cases(count, dtypes=DTYPES):
    for number in range(count):
        yield np.random.default_rng(number), dtypes[number % len(dtypes)]


def agree(name, *args, **kwargs):
    return check(getattr(fh, name), getattr(np, name), *args, rtol=1e-5, atol=1e-6, **kwargs)


def test_options_go_by_position_where_numpys_do():
    x, order = np.array([[3, 0, 2], [1, 5, 4]]), np.array([[1], [0]])
    for name in "argmax", "argmin", "argsort", "count_nonzero", "cumprod", "cumsum":
        agree(name, x, 1)
    for name in "flip", "sort", "tril", "triu":
        agree(name, x, 1)
    for name in "concat", "concatenate", "stack":
        agree(name, [x, x], 1)
    for name in "repeat", "roll", "take":
        agree(name, x, 2, 1)
    for name in "array", "asarray", "ones_like", "zeros_like":
        agree(name, x, fh.int8)
    agree("take_along_axis", x, order, 1)
    agree("searchsorted", np.arange(3), 1, "right")
    agree("zeros", 2, fh.int8)
    agree("full", 2, 7, fh.int8)
    agree("eye", 2, 3, 1, fh.int8)
    agree("arange", 0, 6, 2, fh.int8)
    agree("where", x)
    agree("power", x, 2)


def test_array_copies_a_tensor():
    x = fh.zeros(2)
    fh.array(x)[0] = 1
    assert x.tolist() == [0, 0]


def test_joining_splitting_and_products():
    for rng, dtype in cases(40, [fh.bool, fh.complex64, *DTYPES]):
        x, y = (random_array(rng, random_shape(rng, max_ndim=3), dtype) for _ in range(2))
        other = pick(rng, [x, x.T, y])
        for name in "hstack", "vstack":
            agree(name, [x, other])
        for name in "dot", "outer":
            agree(name, x, other)
        agree("transpose", x)
        agree("diag", x, int(rng.integers(-2, 3)))
        if x.ndim > 1:
            agree("trace", x, 1)
            agree("split", x, 2, -1)
            agree("array_split", x, pick(rng, [2, [1, 9]]), 1)


def test_diag_spreads_no_nan():
    agree("diag", np.array([np.nan, np.inf]), -1)


def test_quantiles():
    for rng, dtype in cases(40):
        x = random_array(rng, random_shape(rng, min_ndim=1, min_size=1), dtype)
        if x.dtype.kind == "f" and rng.random() < 0.3:
            x.flat[0] = np.nan
        options = {"axis": random_axes(rng, x.ndim) or None, "keepdims": rng.random() < 0.5}
        agree("quantile", x, pick(rng, [0.0, 0.3, 1.0, [0.25, 0.5], [[0.9]]]), **options)
        agree("percentile", x, pick(rng, [50, [5, 100]]), **options)
    assert fh.quantile([1, 2, np.inf, np.inf], [0.0, 1 / 3, 0.9]).tolist() == [1, 2, np.inf]
    beside = fh.quantile([-np.inf, 1, np.inf], [0.1, 0.4, 0.6, 0.9])
    assert beside.tolist() == [-np.inf, -np.inf, np.inf, np.inf]
    check(fh.quantile, np.quantile, np.array([0.1, 0.7, 1e9]), np.linspace(0, 1, 17).tolist())


def test_histogram():
    for rng, dtype in cases(40):
        x = random_array(rng, random_shape(rng), dtype)
        options = pick(rng, [{}, {"density": True}, {"weights": random_array(rng, x.shape, dtype)}])
        bins = pick(rng, [(), (3,), (4, (-1, 2)), ([-1, 0, 0.5, 2],)])
        agree("histogram", x, *bins, **options)
    agree("histogram", np.array([np.nan, 1, np.inf]), 2, (0, 1))
    agree("histogram", np.array([np.nan, 1]))
    agree("histogram", np.ones(2), [2, 1])


def test_cov():
    for rng, dtype in cases(20, [*DTYPES, fh.complex64]):
        x = random_array(rng, random_shape(rng, 1, 2, min_size=2), dtype)
        options = pick(rng, [{}, {"bias": True}, {"ddof": 0}])
        agree("cov", x, pick(rng, [None, x * x]), rng.random() < 0.5, **options)


def test_unique_counts_nans_as_one():
    for x in np.array([[np.nan, 2], [2, np.nan], [np.nan, -1]]), np.array([3, 1, 3]), np.ones(0):
        agree("unique", x)
        agree("unique", x, True, True, True)
        agree("unique", x, return_counts=True)


def test_comparisons():
    x = np.array([1, 1 + 1e-6, 1.1, np.inf, -np.inf, np.nan])
    for a, b in (x[:, None], x), (x.astype(np.float32), 1.1), (np.inf, x), (1, 1.0):
        for equal_nan in False, True:
            agree("isclose", a, b, equal_nan=equal_nan)
    agree("isclose", x.astype(complex), x.astype(complex))
    agree("isclose", np.complex64([0.1j]), 0.1j, 0, 0)
    agree("isclose", np.uint8([0, 9]), np.uint8([1, 0]), 0, 1)
    assert fh.allclose(fh.ones(2), [1, 1 + 1e-9]) is True
    assert fh.array_equal(x, x, equal_nan=True) and not fh.array_equal(x, x)
    assert not fh.array_equal(fh.ones(2), 1)


def test_nan_to_num():
    x = np.array([1, np.inf, -np.inf, np.nan])
    for values in x, x.astype(np.float16), np.array([complex(np.nan, np.inf)]), np.arange(2):
        agree("nan_to_num", values)
        agree("nan_to_num", values, nan=5, posinf=6, neginf=7)
        agree("nan_to_num", values, posinf=np.inf)


def test_lstsq():
    rng = np.random.default_rng(0)
    tall = rng.standard_normal((5, 3))
    for a in tall, tall.T, tall[:, [0, 0, 1]], tall + 1j * tall[::-1], np.eye(3, dtype=int):
        for b in rng.standard_normal(len(a)), rng.standard_normal((len(a), 2)):
            assert_same(fh.linalg.lstsq(fh.asarray(a), b), np.linalg.lstsq(a, b), atol=1e-12)


def test_derivatives_pass_through():
    x = np.random.default_rng(0).standard_normal((4, 3))
    for function in [
        lambda x: fh.quantile(x, [0.2, 0.7], 0),
        lambda x: fh.diag(x[0], 1),
        lambda x: fh.linalg.lstsq(x[:, :2], x[:, 2]).solution,
        fh.cov,
        np.nanstd,
    ]:
        fh.check_gradients(function, (x,))


def test_numpy_data_goes_to_the_tensors_without_a_copy(session, monkeypatch):
    x, data = fh.ones(2, device=W1), np.ones(2)
    monkeypatch.setattr(session, "copy_policy", "explicit")
    for result in [
        fh.dot(data, x),
        fh.vstack([data, x]),
        fh.isclose(x, 1),
        fh.cov(x, data),
        fh.quantile(x, [0.5]),
        *fh.histogram(x, weights=data),
        fh.diag(x),
    ]:
        assert result.device == x.device


def test_a_missing_name_leads_to_numpys():
    with pytest.raises(AttributeError, match=r"use farhand\.numpy\.kron"):
        fh.kron  # noqa: B018
    with pytest.raises(AttributeError, match=r"'nothing'$"):
        fh.nothing  # noqa: B018


def test_a_size_that_differs_between_components_is_named():
    both = fh.ParallelDevice([W0, W1])
    x = both.pack([np.arange(2), np.arange(3)])
    for function in fh.unstack, fh.diag, fh.cov, fh.random.choice, lambda x: fh.ones(x.shape):
        with pytest.raises(TypeError, match="differs between the components"):
            function(x)
    with pytest.raises(TypeError, match="number of axes"):
        both.pack([np.ones(2), np.ones((2, 2))])[0] = 1
    shuffled = both.unpack(fh.random.permutation(x))
    assert [sorted(part.tolist()) for part in shuffled] == [[0, 1], [0, 1, 2]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fh.quantile(x, 50), ValueError, "from 0 to 1"),
        (lambda x: fh.percentile(x[:0], 50), ValueError, "empty"),
        (lambda x: fh.histogram(x, 0), ValueError, "positive"),
        (lambda x: fh.histogram(x, 2.5), TypeError, "integer"),
        (lambda x: fh.histogram(x, weights=[1]), ValueError, "don't match"),
        (lambda x: fh.cov(x[None, None]), ValueError, "vectors or matrices"),
        (lambda x: fh.where(x, 1), ValueError, "both cases"),
        (lambda x: fh.linalg.lstsq(x[None], x), fh.linalg.LinAlgError, "as many rows"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(fh.ones(3))


def test_interp_beside_infinities():
    x = np.array([-1, 0.5, 1.5, 2.5, np.nan])
    check(np.interp, np.interp, x, [0, 1, 2, 3], np.array([np.inf, np.inf, -np.inf, 0]))
    check(np.interp, np.interp, x, [-np.inf, 0, np.inf], [1, 1, 2])


def test_digitize_needs_no_values_for_bins_from_this_process():
    assert fh.function(lambda x: np.digitize(x, [0, 2]))(fh.arange(-1, 3)).tolist() == [0, 1, 1, 2]


@pytest.mark.parametrize("axis", range(-3, 3))
def test_average_weighs_along_any_axis(axis):
    x, weights = np.arange(27.0).reshape(3, 3, 3), np.array([1.0, 2, 5])
    for keepdims in False, True:
        check(np.average, np.average, x, axis, weights, keepdims=keepdims, rtol=1e-12)


def test_trapezoid_takes_the_axis_of_points_of_another_rank_as_numpy_does():
    y = np.arange(8.0).reshape(2, 1, 2, 2)
    np.testing.assert_allclose(
        np.trapezoid(fh.asarray(y), y[0], axis=2), np.trapezoid(y, y[0], axis=2)
    )


def test_what_tensors_cant_hold_is_left_to_numpy():
    x = fh.arange(2)
    assert np.where(x > 0, x, None).tolist() == [None, 1]
    assert np.where(x > 0, None, None).tolist() == [None, None]
    assert np.full_like(x, "a", dtype=object).tolist() == ["a", "a"]
    assert np.histogram(x, 1, weights=x * 1j)[0].tolist() == [1j]
