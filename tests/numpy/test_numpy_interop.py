import numpy as np
import pytest

import farhand as fh
from tests.oracle import assert_same
from tests.support import W0, W1

pytestmark = pytest.mark.usefixtures("device")


def test_an_array_and_a_tensor_make_a_tensor():
    x = fh.ones(2, device=W1)
    for result in np.ones(2) + x, np.float64(2) * x, np.eye(2) @ x * 2, (np.zeros(2) < x) * 2.0:
        assert result.device == x.device
        assert_same(result, np.full(2, 2.0))


def test_out_is_written():
    x, array = fh.zeros((2, 2)), np.ones(2)
    row = x[0]
    assert np.add(row, 3, out=row) is row
    array += row
    np.add(array, 1, out=x[1], where=[True, False])
    assert np.sum(x, axis=0, out=row) is row
    assert type(array) is np.ndarray and array.tolist() == [4, 4]
    assert x.tolist() == [[8, 3], [5, 0]]
    with pytest.raises(TypeError):
        np.exp(x, out=fh.zeros((2, 2), dtype=fh.int8))


def test_other_functions_run_on_fetched_values():
    x = fh.asarray([1.0, 8.0, np.nan, np.nan])
    for result, expected in [
        (np.apply_along_axis(np.cbrt, 0, x[:2]), [1, 2]),
        (np.where(x > 1, "big", "small"), ["small", "big", "small", "small"]),
        (np.broadcast_arrays(x[:2], None)[0], [1, 8]),
        (x[:2].to_numpy(), [1, 8]),
    ]:
        assert type(result) is np.ndarray
        np.testing.assert_array_equal(result, expected)
    np.testing.assert_allclose(x, x)


def test_no_write_by_numpy_is_lost():
    x = fh.zeros((2, 2))
    np.fill_diagonal(x, 1)
    np.copyto(x[0, 1:], 2)
    np.maximum.at(x, ([1], [0]), 3)
    np.add.at(x[1], [1, 1], 1)
    assert x.tolist() == [[1, 2], [3, 3]]
    with pytest.raises(ValueError, match="read-only"):
        np.lib.stride_tricks.sliding_window_view(x[0], 2)[...] = 0


def test_a_masked_array_is_refused():
    with pytest.raises(TypeError, match="mask"):
        fh.ones(1) + np.ma.masked_array([1], [True])
    with pytest.raises(TypeError, match="mask"):
        fh.ones(1)[np.ma.masked_array([0], [True])]


def test_conversion_to_numpy():
    x = fh.arange(3)
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(x)[0] = 9
    for copy in np.array(x), x.numpy(), np.asarray(x, float), np.from_dlpack(x, copy=True):
        copy[0] = 9
    assert np.array(x, dtype=np.float32).tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="copy"):
        np.asarray(x, copy=False)


def test_dlpack_export():
    x = fh.arange(6).reshape(2, 3).T
    exported = np.from_dlpack(x, device="cpu")
    assert exported.tolist() == x.tolist() and x.__dlpack_device__() == (1, 0)
    assert not exported.flags.writeable
    halves = x.astype(fh.bfloat16)
    try:
        expected = np.from_dlpack(halves.numpy())
    except BufferError:  # only a recent NumPy lets `ml_dtypes` teach it the type
        with pytest.raises((BufferError, RuntimeError), match="dtype"):  # by NumPy's version
            np.from_dlpack(halves)
    else:
        exported = np.from_dlpack(halves)
        assert (exported.dtype, exported.tolist()) == (expected.dtype, expected.tolist())
    for tensor, options in [(x, {"dl_device": (2, 0)}), (x.to_device(W0), {"copy": False})]:
        with pytest.raises(BufferError):
            tensor.__dlpack__(**options)


def test_a_local_tensor_lends_its_memory_read_only():
    x = fh.zeros(2, device="/job:localhost")
    lent = np.from_dlpack(x, copy=False)
    x[0] = 1
    assert not lent.flags.writeable and lent.tolist() == [0, 0]


def test_dlpack_import(device):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    source = np.arange(6.0)[::2]
    x = fh.from_dlpack(Foreign(source), device=W1)
    source[0] = 9
    assert_same(x, np.array([0.0, 2, 4]))
    assert fh.from_dlpack(x, copy=False) is x
    assert fh.from_dlpack(x, device=device).device == device
    with pytest.raises(BufferError):
        fh.from_dlpack(source, copy=False)
