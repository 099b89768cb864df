import itertools

import ml_dtypes
import numpy as np
import pytest

import farhand as fh
from tests.oracle import ALL_DTYPES, COMPLEX_DTYPES, FLOAT_DTYPES, INTEGER_DTYPES, check
from tests.support import W1


def test_astype_matches_numpy(device):
    for source, target in itertools.product(ALL_DTYPES, repeat=2):
        x = np.array([0, 1, 2.75]).astype(source)
        if source.kind == "c" and target.kind not in "cb":
            with pytest.raises(TypeError, match="imaginary"):
                fh.astype(fh.asarray(x), target)
        else:
            check(fh.astype, np.astype, x, target)


def test_astype_copies_unless_told_not_to(device):
    x = fh.zeros(2)
    assert fh.astype(x, fh.float64, copy=False) is x
    fh.astype(x, fh.float64)[0] = 1
    fh.astype(x, fh.float64, device=device)[0] = 1
    assert x.tolist() == [0, 0]
    assert "task:1" in str(fh.astype(x, fh.int8, copy=False, device=W1).device)


def test_promotion_is_that_of_numpys_arithmetic():
    for first, second in itertools.product(ALL_DTYPES, repeat=2):
        expected = (np.ones(1, first) * np.ones(1, second)).dtype
        assert fh.result_type(first, fh.ones(1, dtype=second)) == expected
        assert fh.can_cast(first, second) is (expected == second)
    for dtype, scalar in itertools.product(ALL_DTYPES, [True, 1, 1.0, 1j]):
        assert fh.result_type(scalar, dtype) == (np.ones(1, dtype) * scalar).dtype


def test_limits_are_python_numbers():
    for dtype in FLOAT_DTYPES + COMPLEX_DTYPES:
        ours, theirs = fh.finfo(fh.ones(1, dtype=dtype)), ml_dtypes.finfo(dtype)
        assert (ours.bits, ours.dtype) == (theirs.bits, theirs.dtype)
        for name in "eps", "max", "min", "smallest_normal", "tiny":
            assert type(getattr(ours, name)) is float
            assert getattr(ours, name) == getattr(theirs, name)
    for dtype in INTEGER_DTYPES:
        ours, theirs = fh.iinfo(dtype), np.iinfo(dtype)
        assert (ours.bits, ours.min, ours.max) == (theirs.bits, theirs.min, theirs.max)
    with pytest.raises(ValueError, match="iinfo"):
        fh.finfo(fh.int8)
    with pytest.raises(ValueError, match="finfo"):
        fh.iinfo(fh.bfloat16)


def test_isdtype():
    kinds = ["bool", "signed integer", "integral", "real floating", "numeric", ("bool", fh.int8)]
    for dtype, kind in itertools.product(ALL_DTYPES, kinds):
        like = fh.float16 if dtype == fh.bfloat16 else dtype
        assert fh.isdtype(dtype, kind) is np.isdtype(like, kind)
    with pytest.raises(ValueError, match="real floating"):
        fh.isdtype(fh.int8, "float")


def test_the_inspection_namespace(device):
    info = fh.__array_namespace_info__()
    assert info.default_device() == device
    assert device in info.devices()
    assert {fh.zeros(1, device=each).device for each in info.devices()} == set(info.devices())
    assert info.default_dtypes(device=device)["real floating"] == fh.zeros(1).dtype
    assert info.dtypes() == np.__array_namespace_info__().dtypes()
    assert list(info.dtypes(kind="complex floating")) == ["complex64", "complex128"]
    assert info.capabilities()["boolean indexing"]
