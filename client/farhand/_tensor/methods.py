"""The attributes and methods that NumPy's arrays have beyond the Array API."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from farhand._base import late
from farhand._base.conversion import Ints, to_int, to_ints
from farhand._tensor.flat import Flags, Flat
from farhand._tensor.layouts import axes_in_order, is_contiguous, layout
from farhand._tensor.outputs import stored
from farhand._tensor.reducing_methods import ReducingMethods
from farhand_core.dtypes import as_dtype
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops.base.operands import axis_index
from farhand_core.ops.base.promotion import Axes
from farhand_core.ops.base.registry import lookup
from farhand_core.ops.copies import REINTERPRET
from farhand_core.ops.elementwise import IMAG
from farhand_core.ops.views import COMPLEX_PART, PERMUTE_DIMS, WRITABLE

if TYPE_CHECKING:
    from farhand._tensor.tensor import Tensor


class NumPyMethods(ReducingMethods):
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
        is_complex = self.dtype.kind == "c"
        part: Tensor = self._view(COMPLEX_PART, imaginary=True) if is_complex else self._view(IMAG)
        return part

    @imag.setter
    def imag(self: Any, value: Any) -> None:
        if _array_to_set(self).dtype.kind != "c":
            raise InvalidTypeError(f"a tensor of {self.dtype} has no imaginary parts to set")
        self.imag[...] = value

    @property
    def itemsize(self: Any) -> int:
        """The bytes that one element takes."""
        return int(self.dtype.itemsize)

    @property
    def nbytes(self: Any) -> int:
        """The bytes that the elements take."""
        return math.prod(map(int, self.shape)) * int(self.dtype.itemsize)

    @property
    def flags(self: Any) -> Flags:
        """NumPy's flags, for the layout that it would give this tensor."""
        path = self._step.path()[0] if self._step else ()
        writeable = all(lookup(name) in WRITABLE for name, *_ in path)
        is_dense = is_contiguous(self.T if self.ndim > 1 else self)
        return Flags(is_contiguous(self), is_dense, self._step is None, writeable)

    @property
    def strides(self: Any) -> tuple[int, ...]:
        """The bytes from one element to the next along each axis, unless the tensor has gaps."""
        root, step = self._lineage
        view = layout(root, *(step.path() if step else ((), [])))
        # NumPy's `as_strided` would take the strides of a view with gaps to a copy that has none.
        if view is None or not (view.flags.c_contiguous or view.flags.f_contiguous):
            raise AttributeError("a tensor with gaps has no strides; take those of its .copy()")
        return view.strides

    @property
    def flat(self) -> Flat:
        """The elements along one axis, to read and to assign to."""
        return Flat(self)

    @flat.setter
    def flat(self, values: Any) -> None:
        Flat(self)[:] = values

    def view(self: Any, dtype: Any = None) -> Tensor:
        """Returns a view. With another dtype, it has the same bytes and is read-only."""
        is_same = dtype is None or as_dtype(dtype) == self.dtype
        view: Tensor = self[...] if is_same else self._view(REINTERPRET, dtype=as_dtype(dtype))
        return late.xp.Tensor(view.handle) if self._is_scalar else view

    def tobytes(self: Any, order: Any = "C") -> bytes:
        """Waits for the values and returns their bytes."""
        return bytes(self.flatten(order).numpy().tobytes())

    def astype(
        self: Any, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True
    ) -> Tensor:
        """Returns the values cast to `dtype`."""
        if casting != "unsafe" and not np.can_cast(self.dtype, dtype, casting):
            raise InvalidTypeError(f"astype: {self.dtype} to {dtype} breaks the rule {casting!r}")
        return late.xp.astype(self, as_dtype(dtype), copy=copy)

    def fill(self: Any, value: Any) -> None:
        """Sets every element to `value`."""
        self[...] = value

    def reshape(self: Any, *shape: Ints, order: str = "C", copy: bool | None = None) -> Tensor:
        """Returns the values in a new shape, given as one tuple or as separate sizes."""
        if order == "K":
            raise InvalidArgumentError("reshape: the order is 'C', 'F' or 'A', not 'K'")
        if order == "F" or (order != "C" and axes_in_order(self, order)[:1] > (0,)):
            sizes = to_ints(_unpacked(shape), "a size")
            return late.xp.reshape(self.T, sizes[::-1], copy=copy).T
        return late.xp.reshape(self, _unpacked(shape), copy=copy)

    def ravel(self: Any, order: str = "C") -> Tensor:
        """Returns the values along one axis, as a view if they lie in `order` without gaps."""
        x = _in_order(self, order)
        return late.xp.reshape(x if is_contiguous(x) else x.copy(), -1)

    def flatten(self: Any, order: str = "C") -> Tensor:
        """Returns a copy of the values along one axis."""
        return late.xp.reshape(_in_order(self, order), -1, copy=True)

    def transpose(self: Any, *axes: Ints | None) -> Tensor:
        """Returns a view with the axes in the given order, or else reversed."""
        return late.xp.transpose(self, _unpacked(axes) if axes else None)

    def swapaxes(self: Any, axis1: int, axis2: int) -> Tensor:
        """Returns a view with two axes swapped."""
        first, second = (axis_index(to_int(x, "an axis"), self.ndim) for x in (axis1, axis2))
        axes = list(range(self.ndim))
        axes[first], axes[second] = second, first
        return late.xp.permute_dims(self, axes)

    def squeeze(self: Any, axis: Axes = None) -> Tensor:
        """Returns a view without the given axes of size 1, or else without any."""
        return late.xp.squeeze(self, axis)

    def repeat(self: Any, repeats: Any, axis: int | None = None) -> Tensor:
        """Repeats each element, or each slice along `axis`."""
        return late.xp.repeat(self, repeats, axis=axis)

    def take(
        self: Any, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise"
    ) -> Tensor:
        """Returns the slices at `indices` along `axis`, or else the flat tensor's elements."""
        if mode != "raise":
            return late.xp.numpy.take(self, indices, axis, out, mode)
        return stored("take", late.xp.take(self, indices, axis=axis), out)

    def put(self: Any, indices: Any, values: Any, mode: str = "raise") -> None:
        """Writes `values` at flat positions."""
        late.xp.numpy.put(self, indices, values, mode)

    def compress(self: Any, condition: Any, axis: int | None = None, out: Any = None) -> Tensor:
        """Returns the slices along `axis` for which `condition` is true."""
        return late.xp.numpy.compress(condition, self, axis, out)

    def choose(self: Any, choices: Any, out: Any = None, mode: str = "raise") -> Tensor:
        """Returns for each element that of the one of `choices` which it numbers."""
        return late.xp.numpy.choose(self, choices, out, mode)

    def diagonal(self: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        """Returns a read-only view of the diagonal of two axes, as the last axis."""
        matrices = late.xp.moveaxis(self, (axis1, axis2), (-2, -1))
        return late.xp.linalg.diagonal(matrices, offset=offset)

    def trace(
        self: Any,
        offset: int = 0,
        axis1: int = 0,
        axis2: int = 1,
        dtype: Any = None,
        out: Any = None,
    ) -> Tensor:
        """Returns the sum along the diagonal of two axes."""
        total: Tensor = self.diagonal(offset, axis1, axis2).sum(-1, dtype, out)
        return total

    def dot(self: Any, other: Any, out: Any = None) -> Tensor:
        """Multiplies and sums over the last axis of this tensor and the second-last of `other`."""
        return stored("dot", late.xp.dot(self, other), out, "same_kind")

    def conj(self: Any) -> Tensor:
        """Returns the complex conjugates. A real tensor is its own."""
        return late.xp.conj(self) if self.dtype.kind == "c" else self

    conjugate = conj

    def clip(self: Any, min: Any = None, max: Any = None, out: Any = None) -> Tensor:
        """Returns the values limited to the range from `min` to `max`."""
        return stored("clip", late.xp.clip(self, min, max), out, "same_kind", broadcasts=True)

    def round(self: Any, decimals: int = 0, out: Any = None) -> Tensor:
        """Rounds to `decimals` places, with halves going to the even neighbour."""
        return stored("round", late.xp.round(self, decimals), out, "same_kind", broadcasts=True)

    def nonzero(self: Any) -> tuple[Tensor, ...]:
        """Returns the positions of the non-zero elements, with one tensor for each axis."""
        return late.xp.nonzero(self)

    def searchsorted(self: Any, v: Any, side: Any = "left", sorter: Any = None) -> Tensor:
        """Returns where each of `v` belongs in this sorted tensor."""
        return late.xp.searchsorted(self, v, side=side, sorter=sorter)

    def argsort(
        self: Any, axis: int | None = -1, kind: str | None = None, *, stable: Any = None
    ) -> Tensor:
        """Returns the positions that sort along `axis`. The sort is stable for every `kind`."""
        return late.xp.argsort(self, axis=axis)

    def sort(self: Any, axis: int = -1, kind: str | None = None, *, stable: Any = None) -> None:
        """Sorts in place along `axis`. The sort is stable for every `kind`."""
        self[...] = late.xp.sort(self, axis=axis)

    def argpartition(self: Any, kth: Any, axis: int | None = -1) -> Tensor:
        """Returns the positions that sort along `axis`, and so partition it at `kth`."""
        return late.xp.numpy.argpartition(self, kth, axis)

    def partition(self: Any, kth: Any, axis: int = -1) -> None:
        """Sorts in place along `axis`, which partitions it at `kth`."""
        self[...] = late.xp.numpy.partition(self, kth, axis)


def _array_to_set(x: Tensor) -> Tensor:
    if x._is_scalar:
        raise AttributeError("the parts of a scalar can't be set; call farhand.asarray on it first")
    return x


def _in_order(x: Tensor, order: str) -> Tensor:
    return x if order == "C" else late.xp.permute_dims(x, axes_in_order(x, order))


def _unpacked(arguments: tuple[Any, ...]) -> Any:
    return arguments[0] if len(arguments) == 1 else arguments
