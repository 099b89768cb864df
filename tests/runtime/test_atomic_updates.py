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
