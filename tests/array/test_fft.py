"""`farhand.fft` against NumPy."""

import numpy as np
import pytest

import farhand as fh
from tests.oracle import assert_same, check, random_array, random_shape

DTYPES = [fh.bool, fh.int32, fh.float32, fh.float64, fh.complex64, fh.complex128]
NORMS = ["backward", "ortho", "forward"]


def compare(name, *args, **options):
    check(getattr(fh.fft, name), getattr(np.fft, name), *args, **options, rtol=1e-5, atol=1e-5)


def signals(name, min_ndim):
    rng = np.random.default_rng(0)
    real_only = name.startswith(("rfft", "ihfft"))
    for dtype in [dtype for dtype in DTYPES if dtype.kind != "c" or not real_only] * 5:
        yield rng, random_array(rng, random_shape(rng, min_ndim, 3, min_size=1), dtype)


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_transforms_along_one_axis_match_numpy(device, name):
    for rng, x in signals(name, 1):
        n = int(rng.integers(8)) or None
        compare(name, x, n=n, axis=int(rng.integers(-x.ndim, x.ndim)), norm=rng.choice(NORMS))


@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn", "irfftn"])
def test_transforms_along_several_axes_match_numpy(device, name):
    for rng, x in signals(name, 2):
        axes = rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)].tolist()
        sizes = rng.choice([-1, 1, 2, 5, 6], len(axes)).tolist()
        compare(name, x, s=sizes, axes=axes, norm=rng.choice(NORMS))
        compare(name, x)
        compare(name.replace("n", "2"), x)


def test_half_precision_gives_complex64(device):
    for dtype in (fh.float16, fh.bfloat16):
        assert_same(fh.fft.rfft(fh.ones(2, dtype=dtype)), np.complex64([2, 0]))


def test_an_empty_signal_is_padded_with_zeros(device):
    assert_same(fh.fft.irfft(fh.ones((2, 0), dtype=fh.complex128), n=4), np.zeros((2, 4)))


@pytest.mark.parametrize("name", ["fftfreq", "rfftfreq"])
def test_frequencies_match_numpy(device, name):
    for n in (1, 2, 7, 8):
        compare(name, n, d=0.1)
    assert_same(getattr(fh.fft, name)(np.uint8(200)), getattr(np.fft, name)(200))
    frequencies = getattr(fh.fft, name)(4, dtype=fh.float32)
    assert (frequencies.dtype, frequencies.device) == (fh.float32, device)


@pytest.mark.parametrize("name", ["fftshift", "ifftshift"])
def test_shifts_match_numpy(device, name):
    for axes in (None, 1, (-1, 0)):
        compare(name, np.arange(60).reshape(3, 4, 5), axes=axes)


def test_errors_name_the_function():
    x = fh.ones((2, 3))
    with pytest.raises(ValueError, match=r"fft: a signal has at least one point .* \(0,\)"):
        fh.fft.fft(x, n=0)
    with pytest.raises(ValueError, match="ifft: norm is 'backward', 'ortho' or 'forward', not 'x'"):
        fh.fft.ifft(x, norm="x")
    with pytest.raises(TypeError, match="rfft: needs real numbers, not complex128"):
        fh.fft.rfft(x * 1j)
    with pytest.raises(IndexError, match="irfft: axis 2 is out of"):
        fh.fft.irfft(x, axis=2)
    with pytest.raises(ValueError, match=r"fftn: the sizes \(4,\) don't match the axes \(0, 1\)"):
        fh.fft.fftn(x, s=(4,), axes=(0, 1))
    with pytest.raises(ValueError, match="fftfreq: needs n > 0"):
        fh.fft.fftfreq(0)
