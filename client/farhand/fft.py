"""Discrete Fourier transforms.

`n`, or `s` for several axes, is the length of the signal: the operand is cut to fit it, or padded
with zeros. `norm` says which direction divides by the length: "backward", "forward", or "ortho"
for its square root in both. Half and single precision give complex64, and the rest complex128.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from farhand._array.creation import arange
from farhand._array.data_types import astype
from farhand._array.manipulation import roll
from farhand._base.conversion import to_int, to_ints, to_optional_int
from farhand._runtime.scope import DeviceLike
from farhand._tensor.arguments import AxesLike, TensorLike, to_axes, to_float
from farhand._tensor.tensor import Tensor, apply, as_tensor
from farhand_core.dtypes import as_dtype, float64
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops import fourier
from farhand_core.ops.base.operands import axis_index
from farhand_core.ops.base.promotion import axes_of, is_integral
from farhand_core.ops.base.registry import OpDef

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]

_Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None
_Size: TypeAlias = int | None
_Sizes: TypeAlias = Sequence[int] | None


def fft(x: TensorLike, /, n: _Size = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
    """Returns the transform along one axis."""
    return _along_one(fourier.FFT, x, n, axis, norm)


def ifft(x: TensorLike, /, n: _Size = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
    """Returns the inverse of `fft`."""
    return _along_one(fourier.IFFT, x, n, axis, norm)


def rfft(x: TensorLike, /, n: _Size = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
    """Returns the transform of a real signal, at its `n // 2 + 1` frequencies from 0 up."""
    return _along_one(fourier.RFFT, x, n, axis, norm)


def irfft(x: TensorLike, /, n: _Size = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
    """Returns the inverse of `rfft`. Without `n`, the signal's length is taken to be even."""
    return _along_one(fourier.IRFFT, x, n, axis, norm)


def hfft(x: TensorLike, /, n: _Size = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
    """Returns the real transform of a Hermitian signal, of which `x` is the first half."""
    return _along_one(fourier.HFFT, x, n, axis, norm)


def ihfft(x: TensorLike, /, n: _Size = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
    """Returns the inverse of `hfft`."""
    return _along_one(fourier.IHFFT, x, n, axis, norm)


def fftn(
    x: TensorLike, /, s: _Sizes = None, axes: AxesLike = None, norm: _Norm = "backward"
) -> Tensor:
    """Returns the transform along `axes`: by default the last `len(s)`, or else all."""
    return _along_several(fourier.FFTN, x, s, axes, norm)


def ifftn(
    x: TensorLike, /, s: _Sizes = None, axes: AxesLike = None, norm: _Norm = "backward"
) -> Tensor:
    """Returns the inverse of `fftn`."""
    return _along_several(fourier.IFFTN, x, s, axes, norm)


def rfftn(
    x: TensorLike, /, s: _Sizes = None, axes: AxesLike = None, norm: _Norm = "backward"
) -> Tensor:
    """Returns `fftn` of a real signal, with the last of `axes` halved as by `rfft`."""
    return _along_several(fourier.RFFTN, x, s, axes, norm)


def irfftn(
    x: TensorLike, /, s: _Sizes = None, axes: AxesLike = None, norm: _Norm = "backward"
) -> Tensor:
    """Returns the inverse of `rfftn`. Without `s`, the last length is taken to be even."""
    return _along_several(fourier.IRFFTN, x, s, axes, norm)


def fft2(
    x: TensorLike, /, s: _Sizes = None, axes: AxesLike = (-2, -1), norm: _Norm = "backward"
) -> Tensor:
    """Returns `fftn` along the last two axes."""
    return fftn(x, s, axes, norm)


def ifft2(
    x: TensorLike, /, s: _Sizes = None, axes: AxesLike = (-2, -1), norm: _Norm = "backward"
) -> Tensor:
    """Returns `ifftn` along the last two axes."""
    return ifftn(x, s, axes, norm)


def rfft2(
    x: TensorLike, /, s: _Sizes = None, axes: AxesLike = (-2, -1), norm: _Norm = "backward"
) -> Tensor:
    """Returns `rfftn` along the last two axes."""
    return rfftn(x, s, axes, norm)


def irfft2(
    x: TensorLike, /, s: _Sizes = None, axes: AxesLike = (-2, -1), norm: _Norm = "backward"
) -> Tensor:
    """Returns `irfftn` along the last two axes."""
    return irfftn(x, s, axes, norm)


def fftfreq(
    n: int, /, d: float = 1.0, *, dtype: Any = None, device: DeviceLike | None = None
) -> Tensor:
    """Returns the frequency of each result of `fft`, for `n` samples that lie `d` apart."""
    n = to_int(n, "n")
    step = _frequency_step("fftfreq", n, d, dtype)
    cycles = arange(n // 2, n // 2 + n, device=device) % n - n // 2
    return astype(cycles * step, float64 if dtype is None else dtype, copy=False)


def rfftfreq(
    n: int, /, d: float = 1.0, *, dtype: Any = None, device: DeviceLike | None = None
) -> Tensor:
    """Returns the frequency of each result of `rfft`, for `n` samples that lie `d` apart."""
    n = to_int(n, "n")
    step = _frequency_step("rfftfreq", n, d, dtype)
    cycles = arange(n // 2 + 1, device=device)
    return astype(cycles * step, float64 if dtype is None else dtype, copy=False)


def fftshift(x: TensorLike, /, axes: AxesLike = None) -> Tensor:
    """Moves frequency 0 to the middle of `axes`, or of all axes."""
    return _rolled_halfway(as_tensor(x), axes, 1)


def ifftshift(x: TensorLike, /, axes: AxesLike = None) -> Tensor:
    """Returns the inverse of `fftshift`, from which it differs for odd lengths."""
    return _rolled_halfway(as_tensor(x), axes, -1)


def _along_one(op: OpDef, x: TensorLike, n: _Size, axis: int, norm: _Norm) -> Tensor:
    sizes, axes = (to_optional_int(n, "n"),), (to_int(axis, "the axis"),)
    return apply(op, x, axes=axes, sizes=sizes, norm=str(norm or "backward"))


def _along_several(op: OpDef, x: TensorLike, s: _Sizes, axes: AxesLike, norm: _Norm) -> Tensor:
    x = as_tensor(x)
    given = None if s is None else to_ints(s, "a size")
    if axes is None:
        axes = range(-(x.ndim if given is None else len(given)), 0)
    axes = to_ints(axes, "an axis")
    sizes: list[int | None] = [None] * len(axes) if given is None else list(given)
    # A size of -1 is the operand's own, even for the axis that a real transform halves.
    for index, (size, axis) in enumerate(zip(sizes, axes, strict=False)):
        if size == -1:
            sizes[index] = x.shape[axis_index(axis, x.ndim)]
    return apply(op, x, axes=axes, sizes=tuple(sizes), norm=str(norm or "backward"))


def _frequency_step(function: str, n: int, d: float, dtype: Any) -> float:
    if n < 1 or to_float(d, "d") == 0:
        raise InvalidArgumentError(f"{function}: needs n > 0 and d != 0, but got n={n} and d={d}")
    if dtype is not None and is_integral(as_dtype(dtype)):
        raise InvalidTypeError(f"{function}: frequencies are floats, not {as_dtype(dtype)}")
    return 1 / (n * float(d))


def _rolled_halfway(x: Tensor, axes: AxesLike, direction: int) -> Tensor:
    axes = axes_of(x._spec.shape, to_axes(axes))
    if not axes:
        return Tensor(x.handle)
    return roll(x, tuple(direction * (x.shape[axis] // 2) for axis in axes), axis=axes)
