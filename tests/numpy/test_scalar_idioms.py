"""What programs do with NumPy's scalars, they can do with a tensor that stands for one."""

import numpy
import pandas as pd
import pytest

import farhand.numpy as np

KINDS = "generic number integer signedinteger unsignedinteger inexact floating complexfloating"


def test_an_integer_repeats_a_sequence():
    n = np.array([1, 2]).sum()
    assert [0] * n == [0, 0, 0]
    assert n * (None,) == (None, None, None)
    assert ([1, 2] * np.array(3)).tolist() == [3, 6]
    assert ([1, 2] * (n / 2)).tolist() == [1.5, 3]


@pytest.mark.parametrize("kind", KINDS.split())
def test_an_abstract_type_has_the_members_of_numpys(kind):
    ours, theirs = getattr(np, kind), getattr(numpy, kind)
    for name in "bool", "int8", "uint16", "float32", "complex128":
        expected = numpy.issubdtype(name, theirs)
        x = np.ones(2, name)
        assert isinstance(x[0], ours) == isinstance(x.numpy()[0], ours) == expected
        assert np.issubdtype(x.dtype, ours) == np.issubdtype(getattr(np, name), ours) == expected
        assert not isinstance(x, ours)
    assert np.issubdtype(ours, np.number) == numpy.issubdtype(theirs, numpy.number)


@pytest.mark.parametrize("kind", ["number", "integer", "floating"])
def test_pandas_selects_by_an_abstract_type(kind):
    table = pd.DataFrame({"a": [1], "b": [1.5], "c": ["x"], "d": [True]})
    table = table.assign(e=pd.array([1], "Int64"), f=numpy.float32(1), g=pd.Timedelta(1))
    for side in "include", "exclude":
        ours, theirs = (table.select_dtypes(**{side: getattr(x, kind)}) for x in (np, numpy))
        assert list(ours) == list(theirs)
