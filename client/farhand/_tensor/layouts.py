"""Where NumPy would put a view's elements in the memory of its root."""

from __future__ import annotations

import functools
from typing import Any, Protocol

import numpy as np

from farhand._runtime.device import TensorHandle
from farhand_core.dtypes import Array
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.views import Path, steps
from farhand_core.specs import TensorSpec

_ORIGIN = np.empty(16, np.uint8)


class _Arranged(Protocol):
    @property
    def ndim(self) -> int: ...
    @property
    def _lineage(self) -> tuple[TensorSpec, Any]: ...


def is_contiguous(x: _Arranged) -> bool:
    """Tells whether the elements of `x` are known to lie in order, with no gaps between them."""
    root, step = x._lineage
    if step is None:
        return True
    laid_out = layout(root, *step.path())
    return laid_out is not None and laid_out.flags.c_contiguous


def can_reshape(root: TensorSpec, path: Path, positions: list[Any], shape: tuple[int, ...]) -> bool:
    """Tells whether NumPy could give the view at `path` a new shape without copying it."""
    laid_out = layout(root, path, positions)
    try:
        return laid_out is not None and laid_out.reshape(shape, copy=False) is not None
    except ValueError:
        return False


def axes_in_order(x: _Arranged, order: str) -> tuple[int, ...]:
    """Returns the axes of `x`, from the slowest to the fastest, for one of NumPy's orders."""
    if order not in ("C", "F", "A", "K"):
        raise InvalidArgumentError(f"the order is 'C', 'F', 'A' or 'K', not {order!r}")
    axes = tuple(range(x.ndim))
    root, step = x._lineage
    view = layout(root, *step.path()) if order in "AK" and step else None
    if view is None or view.flags.c_contiguous:
        return axes[::-1] if order == "F" else axes
    if order == "A":
        return axes[::-1] if view.flags.f_contiguous else axes
    # An axis that broadcasts keeps its place.
    strided = [axis for axis in axes if view.strides[axis]]
    by_stride = iter(sorted(strided, key=lambda axis: -abs(view.strides[axis])))
    return tuple(next(by_stride) if axis in strided else axis for axis in axes)


def arranged_like(x: _Arranged, values: Array) -> Array:
    """Returns the fetched `values` of `x` with its axes' order in memory.

    Where NumPy would take a view of `x`, it can then take one of these, read-only if they are.
    """
    axes = axes_in_order(x, "K")
    if axes == tuple(range(x.ndim)):
        return values
    return values.transpose(axes).copy().transpose(np.argsort(axes))


def layout(
    root: TensorSpec, path: Path, positions: list[Any], *, exact: bool = False
) -> Array | None:
    """Returns an array that is laid out as the view at `path`. It has no memory to be read.

    Unless it is to be `exact`, positions that only a device knows are taken as 0.
    """
    if not root.known:
        return None
    array = _dense(root)
    for op, operands, attrs in steps(path, positions):
        if not op.aliases:
            return None
        array = op.kernel(np, array, *(_position(one, exact) for one in operands), **attrs)
    return array


def offset(laid_out: Array) -> int:
    """Returns how many bytes into its root the first element of a layout is."""
    return int(laid_out.ctypes.data - _ORIGIN.ctypes.data)


@functools.lru_cache(maxsize=256)
def _dense(spec: TensorSpec) -> Array:
    strides = [spec.dtype.itemsize] * spec.ndim
    for axis in range(spec.ndim - 1, 0, -1):
        strides[axis - 1] = strides[axis] * spec.shape[axis]
    dtype = spec.dtype if spec.dtype.kind == "c" else f"u{spec.dtype.itemsize}"
    return np.lib.stride_tricks.as_strided(_ORIGIN.view(dtype), spec.shape, strides)


def _position(position: int | TensorHandle, exact: bool) -> int:
    if isinstance(position, int):
        return position
    return int(position.device._download([position])()[0]) if exact else 0
