"""Read-only views whose elements may overlap. They take no memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from farhand._array.manipulation import flip
from farhand._base.conversion import to_ints
from farhand._tensor.layouts import layout, offset
from farhand._tensor.tensor import Tensor
from farhand.numpy._operands import axis_in, filled, require, tensor
from farhand.numpy._routing import implements
from farhand_core.ops.identities import IDENTITY
from farhand_core.ops.sliding import WINDOWS

__all__ = ["as_strided", "sliding_window_view"]

_numpys = implements(np.lib.stride_tricks)


@_numpys
def sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Tensor:
    view, sizes = tensor(x), to_ints(window_shape, "a size")
    named = range(view.ndim) if axis is None else to_ints(axis, "an axis")
    axes = [axis_in(view, one) for one in named]
    require(len(axes) == len(sizes), f"a window of shape {sizes} doesn't match the axes {axes}")
    for one, size in zip(axes, sizes, strict=True):
        view = view._view(WINDOWS, axis=one, size=size, step=1)
    return view


@_numpys
def as_strided(
    x: Any, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True
) -> Tensor:
    """NumPy's `as_strided`, but read-only, and it refuses to reach outside the tensor's memory."""
    x = tensor(x)._as_array()
    root = x._root
    own = layout(root._spec, *(x._step.path() if x._step else ((), [])), exact=True)
    require(own is not None and root.dtype == x.dtype, "as_strided: needs a .copy() of this tensor")
    assert own is not None
    sizes = x.shape if shape is None else to_ints(shape, "a size")
    if strides is None:
        strides = own.strides if shape is None or not x.size else _dense_strides(sizes, x.itemsize)
    steps = [stride // x.itemsize for stride in to_ints(strides, "a stride")]
    require(len(steps) == len(sizes), f"as_strided: the strides {strides} don't match {sizes}")
    require(
        not any(stride % x.itemsize for stride in strides),
        "as_strided: a stride must be whole elements",
    )
    if min(sizes, default=1) <= 0:
        return filled(sizes, 0, x)
    reaches = [(size - 1) * step for size, step in zip(sizes, steps, strict=True)]
    low, high = (offset(own) // x.itemsize + sum(end(0, r) for r in reaches) for end in (min, max))
    require(0 <= low <= high < root.size, f"as_strided: reaches outside the {root.size} elements")
    view = root.reshape(-1)[low : high + 1]._view(IDENTITY)
    for size, step in zip(sizes, steps, strict=True):
        view = view._view(WINDOWS, axis=0, size=size, step=abs(step))
    return flip(view[0, ...], [axis for axis, step in enumerate(steps) if step < 0])


def _dense_strides(sizes: tuple[int, ...], itemsize: int) -> list[int]:
    return [itemsize * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
