import numpy as np
import pytest

import farhand as fh
from farhand._numpy import functions, ufuncs
from tests.oracle import assert_same, check
from tests.support import W0, W1

pytestmark = pytest.mark.usefixtures("device")

CALLS = [
    "all(x)",
    "allclose(x,x+1e-9)",
    "amax(x,0)",
    "amin(x)",
    "any(x,axis=1)",
    "argmax(x)",
    "argmin(x,1)",
    "argsort(x)",
    "around(x,1)",
    "array_equal(x,x.T)",
    "astype(x,int)",
    "atleast_1d(x[0,0])",
    "atleast_2d(v)",
    "atleast_3d(v)",
    "dsplit(x[None],3)",
    "may_share_memory(x,v)",
    "shares_memory(x,x.T)",
    "rollaxis(x,1)",
    "rot90(x)",
    "sum(x,where=x>1)",
    "bincount(i)",
    "broadcast_arrays(x,v)",
    "broadcast_to(v,(2,3))",
    "can_cast(i,float)",
    "clip(x,0,1)",
    "column_stack([v,x])",
    "concatenate([x,np.eye(3)],1)",
    "copy(x)",
    "count_nonzero(x,0)",
    "cumprod(x)",
    "cumsum(x,1)",
    "cumulative_prod(v)",
    "cumulative_sum(x,axis=0)",
    "diag(v,-1)",
    "diag(x)",
    "diagonal(x,1)",
    "diff(x,1,0)",
    "dot(np.eye(3),v)",
    "einsum('ij,j',x,v,optimize=True)",
    "empty_like(x[:0])",
    "expand_dims(v,1)",
    "flip(x,0)",
    "full_like(x,2,int)",
    "hstack([v,1])",
    "hstack([x,x])",
    "imag(x*1j)",
    "isclose(x,x.T)",
    "iscomplexobj(x)",
    "isin(i,[0,1])",
    "isrealobj(x)",
    "matrix_transpose(x)",
    "max(x,keepdims=True)",
    "mean(x,0)",
    "median(x,1)",
    "meshgrid(v,v)",
    "min(x,out=None)",
    "moveaxis(x,0,1)",
    "ndim(x)",
    "nonzero(x)",
    "ones_like(i)",
    "outer(v,i)",
    "pad(x,1,'edge')",
    "prod(x)",
    "ravel(x)",
    "real(x)",
    "repeat(x,2,0)",
    "reshape(x,-1)",
    "result_type(i,1.0)",
    "roll(x,1,0)",
    "round(x)",
    "searchsorted(np.sort(v),1,'right')",
    "shape(x)",
    "size(x,0)",
    "sort(x,None)",
    "squeeze(x[:1])",
    "stack([v,v],1)",
    "std(x,ddof=1)",
    "sum(x,1)",
    "swapaxes(x,0,1)",
    "take(x,i,1)",
    "take_along_axis(v,i,0)",
    "tensordot(x,x,1)",
    "tile(v,2)",
    "trace(x)",
    "transpose(x)",
    "tril(x,-1)",
    "triu(x)",
    "unique(i)",
    "unique(x,return_counts=True)",
    "unique_all(i)",
    "unique_counts(i)",
    "unique_inverse(i)",
    "unique_values(i[:1])",
    "unstack(x)",
    "var(x)",
    "vstack([v,x])",
    "where(x>1)",
    "where(x>1,x,0)",
    "zeros_like(x)",
    "fft.fft(v,4)",
    "append(x,1)",
    "append(x,x,1)",
    "array_split(x,3,-1)",
    "array_split(v,9)",
    "split(x,1)",
    "split(x,[1,-1,9],axis=1)",
    "fliplr(x)",
    "flipud(x)",
    "fft.fft2(x)",
    "fft.ifft2(x,(2,2))",
    "fft.irfft2(x*1j)",
    "fft.rfft2(x)",
    "fft.fftn(x)",
    "fft.fftshift(x,0)",
    "fft.ifft(v)",
    "fft.ifftn(x)",
    "fft.ifftshift(v)",
    "fft.irfft(v*1j)",
    "fft.irfftn(x*1j)",
    "fft.rfft(x,None,0)",
    "fft.rfftn(x)",
    "linalg.cholesky(x@x.T)",
    "linalg.det(x)",
    "linalg.eigh(x+x.T)",
    "linalg.eigvalsh(x+x.T)",
    "linalg.inv(x)",
    "linalg.matrix_norm(x)",
    "linalg.matrix_power(x,2)",
    "linalg.norm(x)",
    "linalg.norm(x,1)",
    "linalg.norm(x,1,0)",
    "linalg.qr(x)",
    "linalg.slogdet(x)",
    "linalg.solve(x,v)",
    "linalg.svd(x,False)",
    "linalg.svdvals(x)",
    "linalg.vector_norm(x)",
    "angle(x-1j,True)",
    "angle(v)",
    "argpartition(v,[0,1,2])",
    "partition(v,(0,-1))",
    "argwhere(x>1)",
    "average(x)",
    "average(x,0,v)",
    "average(i,weights=i)",
    "clip(x,a_min=1,a_max=None)",
    "clip(x,max=2)",
    "corrcoef(x,v)",
    "cov(x,rowvar=False)",
    "cross(x,v)",
    "digitize(x,[1,2,4],True)",
    "dstack([x,x])",
    "dstack([v,i])",
    "flatnonzero(x)",
    "gradient(x)",
    "gradient(i,0.5)",
    "histogram(x,3)",
    "hsplit(x,3)",
    "vsplit(x,[1])",
    "inner(x,v)",
    "interp(x,[1,2,4],v,right=7)",
    "kron(x,v)",
    "nan_to_num(n)",
    "nanmax(n,0)",
    "nanmin(i)",
    "nanmean(n,1)",
    "nanstd(n,1,ddof=1)",
    "nansum(n)",
    "nanvar(n,0)",
    "percentile(x,[10,50],1)",
    "quantile(x,0.3)",
    "ptp(x,0)",
    "trapezoid(x,v,axis=0)",
    "trapezoid(i)",
    "vdot(x*1j,x)",
    "repeat(x,repeats=2)",
    "tile(v,reps=2)",
    "moveaxis(x,source=0,destination=1)",
    "sort(v,stable=True)",
    "fft.hfft(v*1j)",
    "fft.ihfft(v)",
    "linalg.cross(v,x)",
    "linalg.diagonal(x)",
    "linalg.lstsq(x[:,:2],v)",
    "linalg.matmul(x,v)",
    "linalg.matrix_rank(x)",
    "linalg.matrix_transpose(x)",
    "linalg.outer(v,v)",
    "linalg.pinv(x[:2])",
    "linalg.svd(x,compute_uv=False)",
    "linalg.tensordot(x,x)",
    "linalg.trace(x)",
    "linalg.vecdot(x,v)",
    "add.reduce(x)",
    "maximum.reduce(x,axis=None)",
    "add.accumulate(x,1)",
    "subtract.outer(v,x)",
]

ARGUMENTS = {
    "x": np.array([[4, 1, 0], [2, 5, 1.25], [0.5, 3, 6]]),
    "v": np.array([1.5, -2, 3]),
    "n": np.array([[np.nan, 1, 2], [np.nan, np.nan, -3]]),
    "i": np.array([2, 0, 2]),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_numpy_functions_stay_on_the_device():
    tensors = {name: fh.asarray(array, device=W1) for name, array in ARGUMENTS.items()}
    for call in CALLS:
        expected = eval(f"np.{call}", globals(), ARGUMENTS) if "can_cast" not in call else True
        actual = eval(f"np.{call}", globals(), tensors)
        if call.startswith(("shape", "allclose", "array_equal")) or not hasattr(
            expected[0] if isinstance(expected, tuple | list) else expected, "flat"
        ):
            assert actual == expected, call
            continue
        assert_same(actual, expected, rtol=1e-9, atol=1e-12)
        for result in actual if isinstance(actual, tuple | list) else [actual]:
            assert result.device == tensors["x"].device, call


def test_every_route_has_a_call_above():
    called = {eval(f"np.{call.split('(')[0]}") for call in CALLS}
    assert functions._ROUTES.keys() - called == {np.fill_diagonal}  # which gives nothing back


def test_ufuncs_stay_on_the_device():
    for ufunc in ufuncs._CALLS:
        for x in np.array([[0.5, 2], [-1, 3]]), np.array([[1, 2], [4, 3]], np.int16):
            check(ufunc, ufunc, *[x] * ufunc.nin, rtol=1e-6)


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
        (np.cbrt(x[:2]), [1, 2]),
        (np.where(x > 1, "big", "small"), ["small", "big", "small", "small"]),
        (np.broadcast_arrays(x[:2], None)[0], [1, 8]),
        (x[:2].to_numpy(), [1, 8]),
        (np.nancumsum(x), [1, 9, 9, 9]),
        (np.unique(x[:2], axis=0), [1, 8]),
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
    for tensor, options in [
        (x, {"dl_device": (2, 0)}),
        (x.astype(fh.bfloat16), {}),
        (x.to_device(W0), {"copy": False}),
    ]:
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
