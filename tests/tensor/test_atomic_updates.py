"""Which statements are one update of a variable, and which are a read and an assignment."""

import numpy as np
import pytest

import farhand as fh
from tests.support import W0


@pytest.mark.parametrize("ufunc", [np.add, np.multiply, np.maximum, np.remainder, np.less])
def test_a_ufunc_that_writes_to_its_first_operand_is_one_op(session, ufunc):
    expected, other = np.array([5, 6, 7], np.int8), np.array([2, 9, 4])
    v, x = fh.Variable(expected, device=W0), fh.asarray(other, device=W0)
    before = session.stats(W0).ops_executed
    assert ufunc(v, x, out=v) is v
    assert session.stats(W0).ops_executed - before == 1
    assert v.tolist() == ufunc(expected, other, out=expected).tolist()


@pytest.mark.parametrize(
    "line",
    [
        "t = v[0]; t += 1; v[0] = t; v[0] = t",
        "t = v[0]; v[0] = 50; t += 1; v[0] = t",
        "k = [0]; t = v[k]; t += 1; k[0] = 1; v[k] = t",
    ],
)
def test_statements_that_share_a_line_are_not_taken_for_one(line):
    expected = np.array([5, 6, 7])
    v = fh.Variable(expected)
    for each in v, expected:
        exec(line, {"v": each})
    assert v.tolist() == expected.tolist()


@pytest.mark.parametrize(
    "line",
    [
        "p = v[::2]; p[1:] += 1",
        "p = v.T; q = p[1:][0]; q *= 2",
        "q = v[1:]; p = q[0]; q -= 1",
        "p = v[:, 0].ravel(); p *= 2",
        "p = v.T.ravel('K'); p *= 2",
    ],
)
def test_views_of_a_variable_see_and_pass_on_the_writes_that_numpys_do(line):
    expected = {"v": np.arange(6).reshape(3, 2)}
    got = {"v": fh.Variable(expected["v"])}
    for names in got, expected:
        exec(line, names)
    assert [got[name].tolist() for name in "vp"] == [expected[name].tolist() for name in "vp"]


@pytest.mark.parametrize("make", [fh.asarray, fh.Variable])
@pytest.mark.parametrize(
    "line",
    ["x[0] += np.int64(300)", "x[0] *= 200.5", "x[0] = np.int64(300)", "x[0] = 50 * x.sum()"],
)
def test_an_element_that_does_not_fit_is_refused_and_changes_nothing(device, make, line):
    x = make(np.array([1, 2], np.int8), device=device)
    with pytest.raises(OverflowError):
        exec(line, {"x": x, "np": np})
        x.numpy()
    assert x.tolist() == [1, 2]
