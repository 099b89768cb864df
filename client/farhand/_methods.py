"""The attributes and methods that NumPy's arrays have beyond the Array API."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import farhand
from farhand._conversion import Ints, to_int
from farhand_core.dtypes import as_dtype
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.operands import axis_index
from farhand_core.ops.promotion import Axes
from farhand_core.ops.views import COMPLEX_PART, PERMUTE_DIMS

if TYPE_CHECKING:
    from farhand._tensor import Tensor


class NumPyMethods:
    """A part of `Tensor`. Each method is the `farhand` function of its name, in NumPy's form."""

    __slots__ = ()

    @property
    def T(self: Any) -> Tensor:
        """A view with the axes in reverse order."""
        view: Tensor = self._view(PERMUTE_DIMS, axes=tuple(range(self.ndim - 1, -1, -1)))
        return view

    @property
    def mT(self: Any) -> Tensor:
        """A view with the last two axes swapped."""
        ndim = self.ndim
        if ndim < 2:
            raise InvalidArgumentError(f"mT: needs at least 2 axes, but got the shape {self.shape}")
        view: Tensor = self._view(PERMUTE_DIMS, axes=(*range(ndim - 2), ndim - 1, ndim - 2))
        return view

    @property
    def real(self: Any) -> Tensor:
        """A view of the real parts."""
        part: Tensor = self._view(COMPLEX_PART, imaginary=False) if self.dtype.kind == "c" else self
        return part

    @real.setter
    def real(self: Any, value: Any) -> None:
        _array_to_set(self).real[...] = value

    @property
    def imag(self: Any) -> Tensor:
        """A view of the imaginary parts. Those of a real tensor are read-only zeros."""
        if self.dtype.kind != "c":
            zero = farhand.zeros((), dtype=self.dtype, device=self.device)
            return farhand.broadcast_to(zero, self.shape)
        part: Tensor = self._view(COMPLEX_PART, imaginary=True)
        return part

    @imag.setter
    def imag(self: Any, value: Any) -> None:
        _array_to_set(self).imag[...] = value

    @property
    def itemsize(self: Any) -> int:
        """The bytes that one element takes."""
        return int(self.dtype.itemsize)

    @property
    def nbytes(self: Any) -> int:
        """The bytes that the elements take."""
        return math.prod(map(int, self.shape)) * int(self.dtype.itemsize)

    def astype(self: Any, dtype: Any, *, copy: bool = True) -> Tensor:
        """Returns the values cast to `dtype`."""
        return farhand.astype(self, as_dtype(dtype), copy=copy)

    def fill(self: Any, value: Any) -> None:
        """Sets every element to `value`."""
        self[...] = value

    def reshape(self: Any, *shape: Ints, copy: bool | None = None) -> Tensor:
        """Returns the values in a new shape, given as one tuple or as separate sizes."""
        return farhand.reshape(self, _unpacked(shape), copy=copy)

    def ravel(self: Any) -> Tensor:
        """Returns the values along one axis, as a view where possible."""
        return farhand.reshape(self, -1)

    def flatten(self: Any) -> Tensor:
        """Returns a copy of the values along one axis."""
        return farhand.reshape(self, -1, copy=True)

    def transpose(self: Any, *axes: Ints | None) -> Tensor:
        """Returns a view with the axes in the given order, or else reversed."""
        return farhand.transpose(self, _unpacked(axes) if axes else None)

    def swapaxes(self: Any, axis1: int, axis2: int) -> Tensor:
        """Returns a view with two axes swapped."""
        first, second = (axis_index(to_int(x, "an axis"), self.ndim) for x in (axis1, axis2))
        axes = list(range(self.ndim))
        axes[first], axes[second] = second, first
        return farhand.permute_dims(self, axes)

    def squeeze(self: Any, axis: Axes = None) -> Tensor:
        """Returns a view without the given axes of size 1, or else without any."""
        return farhand.squeeze(self, axis)

    def repeat(self: Any, repeats: Any, axis: int | None = None) -> Tensor:
        """Repeats each element, or each slice along `axis`."""
        return farhand.repeat(self, repeats, axis=axis)

    def take(self: Any, indices: Any, axis: int | None = None) -> Tensor:
        """Returns the slices at `indices` along `axis`, or else the flat tensor's elements."""
        return farhand.take(self, indices, axis=axis)

    def diagonal(self: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        """Returns the diagonal of two axes, as the last axis."""
        matrices = farhand.moveaxis(self, (axis1, axis2), (-2, -1))
        return farhand.linalg.diagonal(matrices, offset=offset)

    def trace(self: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        """Returns the sum along the diagonal of two axes."""
        return farhand.sum(self.diagonal(offset, axis1, axis2), axis=-1)

    def dot(self: Any, other: Any) -> Tensor:
        """Multiplies and sums over the last axis of this tensor and the second-last of `other`."""
        return farhand.dot(self, other)

    def conj(self: Any) -> Tensor:
        """Returns the complex conjugates."""
        return farhand.conj(self)

    conjugate = conj

    def clip(self: Any, min: Any = None, max: Any = None) -> Tensor:
        """Returns the values limited to the range from `min` to `max`."""
        return farhand.clip(self, min, max)

    def round(self: Any, decimals: int = 0) -> Tensor:
        """Rounds to `decimals` places, with halves going to the even neighbour."""
        return farhand.round(self, decimals)

    def sum(self: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        """Returns the sum over `axis`, or else over all axes."""
        return farhand.sum(self, axis=axis, dtype=dtype, keepdims=keepdims)

    def prod(self: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        """Returns the product over `axis`, or else over all axes."""
        return farhand.prod(self, axis=axis, dtype=dtype, keepdims=keepdims)

    def mean(self: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        """Returns the mean over `axis`, or else over all axes."""
        return _cast(farhand.mean(_cast(self, dtype), axis=axis, keepdims=keepdims), dtype)

    def var(
        self: Any, axis: Axes = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
    ) -> Tensor:
        """Returns the variance over `axis`, dividing by the count less `ddof`."""
        return farhand.var(_cast(self, dtype), axis=axis, correction=ddof, keepdims=keepdims)

    def std(
        self: Any, axis: Axes = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
    ) -> Tensor:
        """Returns the standard deviation over `axis`, dividing by the count less `ddof`."""
        return farhand.std(_cast(self, dtype), axis=axis, correction=ddof, keepdims=keepdims)

    def max(self: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """Returns the largest value over `axis`, or else over all axes."""
        return farhand.max(self, axis=axis, keepdims=keepdims)

    def min(self: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """Returns the smallest value over `axis`, or else over all axes."""
        return farhand.min(self, axis=axis, keepdims=keepdims)

    def all(self: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """Tells whether every value over `axis` is true."""
        return farhand.all(self, axis=axis, keepdims=keepdims)

    def any(self: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """Tells whether some value over `axis` is true."""
        return farhand.any(self, axis=axis, keepdims=keepdims)

    def cumsum(self: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
        """Returns the running sum along `axis`, or else of the flat tensor."""
        return farhand.cumsum(self, axis, dtype)

    def cumprod(self: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
        """Returns the running product along `axis`, or else of the flat tensor."""
        return farhand.cumprod(self, axis, dtype)

    def argmax(self: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """Returns the position of the largest value along `axis`, or else in the flat tensor."""
        return farhand.argmax(self, axis=axis, keepdims=keepdims)

    def argmin(self: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """Returns the position of the smallest value along `axis`, or else in the flat tensor."""
        return farhand.argmin(self, axis=axis, keepdims=keepdims)

    def nonzero(self: Any) -> tuple[Tensor, ...]:
        """Returns the positions of the non-zero elements, with one tensor for each axis."""
        return farhand.nonzero(self)

    def searchsorted(self: Any, v: Any, side: Any = "left", sorter: Any = None) -> Tensor:
        """Returns where each of `v` belongs in this sorted tensor."""
        return farhand.searchsorted(self, v, side=side, sorter=sorter)

    def argsort(self: Any, axis: int | None = -1, kind: str | None = None) -> Tensor:
        """Returns the positions that sort along `axis`. The sort is stable for every `kind`."""
        return farhand.argsort(self, axis=axis)

    def sort(self: Any, axis: int = -1, kind: str | None = None) -> None:
        """Sorts in place along `axis`. The sort is stable for every `kind`."""
        self[...] = farhand.sort(self, axis=axis)


def _array_to_set(x: Tensor) -> Tensor:
    if x._is_scalar:
        raise AttributeError("the parts of a scalar can't be set; call farhand.asarray on it first")
    return x


def _unpacked(arguments: tuple[Any, ...]) -> Any:
    return arguments[0] if len(arguments) == 1 else arguments


def _cast(x: Tensor, dtype: Any) -> Tensor:
    return x if dtype is None else farhand.astype(x, dtype, copy=False)
