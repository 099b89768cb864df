"""Programs whose outcome depends on what is a scalar, a view or a copy, and on NumPy's options."""

import operator

import numpy as np
import pytest
import scipy.ndimage

import farhand as fh
from tests.oracle import assert_same, check

pytestmark = pytest.mark.usefixtures("device")


def test_adding_to_a_scalar_changes_no_other_name():
    dt = fh.asarray([0.5, 2.0]).min()
    t, times = dt, []
    for _ in range(3):
        times.append(t)
        t += dt
    as_vector = t.reshape(1)
    as_vector += 1
    assert [float(time) for time in (dt, *times, t)] == [0.5, 0.5, 1, 1.5, 2]


def test_a_0d_array_is_updated_in_place():
    total = fh.ones(2).sum()
    arrays = [fh.zeros(()), fh.asarray(0.0), fh.zeros(()).copy(), fh.asarray(total - 2)]
    for array in [*arrays, fh.asarray(total)]:
        array += 1
    assert [float(x) for x in (*arrays, total)] == [1, 1, 1, 1, 2]


def test_a_trace_does_not_drop_the_update_of_a_0d_argument():
    with pytest.raises(ValueError, match="can't write to its arguments"):
        fh.function(lambda x: operator.iadd(x, 1))(fh.zeros(()))


@pytest.mark.filterwarnings("ignore:you are shuffling")
@pytest.mark.parametrize("source", [np.random.RandomState, np.random.default_rng])
@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[1:], lambda x: x.T, lambda x: x[:, 0]])
def test_numpys_shuffle_moves_rows_as_it_does_an_arrays(source, part):
    rows = np.arange(24.0).reshape(6, 4)
    x = fh.asarray(rows)
    source(0).shuffle(part(x))
    source(0).shuffle(part(rows))
    assert_same(x, rows)
    assert source(1).permutation(part(x)).tolist() == source(1).permutation(part(rows)).tolist()


@pytest.mark.filterwarnings("ignore:you are shuffling")
def test_numpys_shuffle_keeps_the_rows_of_a_variable():
    rows = np.arange(12.0).reshape(6, 2)
    v = fh.Variable(rows)
    np.random.default_rng(0).shuffle(v)
    np.random.default_rng(0).shuffle(rows)
    assert_same(v, rows)


def test_a_library_that_writes_to_its_argument_is_refused():
    x, y = fh.asarray([1.0, 2, 3]), fh.zeros(3)
    with pytest.raises((ValueError, RuntimeError), match=r"read-only|writeable"):
        scipy.ndimage.shift(x, 1, output=y, order=0)


def test_ravel_copies_a_column():
    x = fh.zeros((3, 2))
    column, row = x[:, 0].ravel(), x[0].ravel()
    column += 1
    row += 2
    assert x.tolist() == [[2, 2], [0, 0], [0, 0]]


@pytest.mark.parametrize("ufunc", [np.add, np.multiply])
def test_out_widens_the_accumulator(ufunc):
    x = np.float32([1e30, 1e20, -1e30] if ufunc is np.multiply else [1e8, 1, -1e8])
    for method, out in (ufunc.reduce, np.zeros(())), (ufunc.accumulate, np.zeros(3)):
        check(method, method, x, 0, None, out, rtol=1e-12)


def test_out_may_be_an_array_or_overlap_the_operand():
    x, array = fh.arange(6.0).reshape(3, 2), np.zeros(2)
    assert x.sum(0, out=array) is array and array.tolist() == [6, 9]
    x[1:].sum(axis=0, out=x[0])
    assert np.sum(np.ones((2, 2)), 0, None, x[1]).tolist() == [2, 2]
    assert x.tolist() == [[6, 8], [2, 2], [4, 5]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"out": np.zeros((1, 2))}, ValueError, "can't be stored"),
        ({"out": [0, 0]}, TypeError, "a tensor or an array"),
        ({"where": np.ones(2)}, TypeError, "mask of bools"),
        ({"where": np.ones((3, 2, 2), bool)}, ValueError, "doesn't broadcast"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        fh.ones((2, 2)).sum(0, **options)


def test_derivatives_pass_through_the_options():
    x = np.random.default_rng(0).standard_normal((3, 2))
    mask = np.array([True, True, False])[:, None]
    for function in [
        lambda x: x.std(0, where=mask),
        lambda x: x.max(0, initial=0.1, where=mask),
        lambda x: x.prod(1, out=fh.zeros(3), initial=2),
    ]:
        fh.check_gradients(function, (x,))


@pytest.mark.parametrize("weights", [[[1.0, -1], [1, 1]], [[1, 1], [0, 0]]])
def test_average_refuses_weights_that_sum_to_zero(weights):
    def average(x, weights):
        return np.average(x, 1, weights)

    x, weights = fh.ones((2, 2)), fh.asarray(weights)
    with pytest.raises(ZeroDivisionError):
        average(x, weights)
    with pytest.raises(ZeroDivisionError):
        fh.function(average)(x, weights).numpy()
