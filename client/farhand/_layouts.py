"""Where NumPy would put a view's elements in the memory of its root."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from farhand._device import TensorHandle
from farhand_core.dtypes import Array
from farhand_core.ops.views import steps

if TYPE_CHECKING:
    from farhand._tensor import Tensor

_ORIGIN = np.empty(16, np.uint8)


def is_contiguous(x: Tensor) -> bool:
    """Tells whether the elements of `x` are known to lie in order, with no gaps between them."""
    if x._step is None:
        return True
    layout = _layout(x, exact=False)
    return layout is not None and layout.flags.c_contiguous


def overlap(a: Tensor, b: Tensor, test: Any) -> bool:
    """Applies NumPy's `shares_memory` or `may_share_memory` to two tensors."""
    if a._root is not b._root:
        return False
    first, second = _layout(a, exact=True), _layout(b, exact=True)
    return a is b if first is None or second is None else bool(test(first, second))


def _layout(x: Tensor, exact: bool) -> Array | None:
    """Returns an array that is laid out as `x`, but has no memory and so must never be read.

    Unless it is to be `exact`, positions that only a device knows are taken as 0.
    """
    spec = x._root._spec
    if not spec.known:
        return None
    strides = [spec.dtype.itemsize] * spec.ndim
    for axis in range(spec.ndim - 1, 0, -1):
        strides[axis - 1] = strides[axis] * spec.shape[axis]
    dtype = spec.dtype if spec.dtype.kind == "c" else f"u{spec.dtype.itemsize}"
    layout = np.lib.stride_tricks.as_strided(_ORIGIN.view(dtype), spec.shape, strides)
    for op, positions, attrs in steps(*x._step.path()) if x._step else ():
        if not op.aliases:
            return None
        layout = op.kernel(np, layout, *(_position(one, exact) for one in positions), **attrs)
    return layout


def _position(position: int | TensorHandle, exact: bool) -> int:
    if isinstance(position, int):
        return position
    return int(position.device._download([position])()[0]) if exact else 0
