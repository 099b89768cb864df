"""Functions that find, choose and count elements."""

from __future__ import annotations

from typing import Any, Literal, overload

import numpy as np

from farhand._base.conversion import (
    Ints,
    check_storable,
    to_int,
    to_ints,
    to_optional_int,
)
from farhand._tensor.arguments import as_given, optional
from farhand._tensor.tensor import Tensor, apply, apply_many, as_tensor
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops import searching as ops
from farhand_core.ops.base.operands import axis_index
from farhand_core.ops.gathers import TAKE_ALONG_AXIS, check_bounds


def argmax(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Returns the first position of the largest value along `axis`, or else in the flat tensor."""
    return apply(ops.ARGMAX, x, axis=to_optional_int(axis, "an axis"), keepdims=bool(keepdims))


def argmin(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Returns the first position of the smallest value along `axis`, or else in the flat tensor."""
    return apply(ops.ARGMIN, x, axis=to_optional_int(axis, "an axis"), keepdims=bool(keepdims))


def count_nonzero(x: Any, /, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
    """Counts the non-zero elements over `axis`, or else over all axes."""
    axes = None if axis is None else to_ints(axis, "an axis")
    return apply(ops.COUNT_NONZERO, x, axes=axes, keepdims=bool(keepdims))


def nonzero(x: Any, /) -> tuple[Tensor, ...]:
    """Returns the positions of the non-zero elements, one tensor an axis."""
    return apply_many(ops.NONZERO, x)


def searchsorted(
    x1: Any, x2: Any, /, side: Literal["left", "right"] = "left", sorter: Any = None
) -> Tensor:
    """Returns where each of `x2` belongs in `x1`, which is sorted, or which `sorter` sorts."""
    return apply(ops.SEARCHSORTED, x1, x2, *optional(sorter), side=side)


@overload
def where(condition: Any, x1: Any, x2: Any, /) -> Tensor: ...
@overload
def where(condition: Any, /) -> tuple[Tensor, ...]: ...
def where(condition: Any, x1: Any = None, x2: Any = None, /) -> Tensor | tuple[Tensor, ...]:
    """Returns elements of `x1` where `condition` is true, and of `x2` elsewhere.

    With the condition alone, it is `nonzero`.
    """
    if x1 is None and x2 is None:
        return nonzero(condition)
    if x1 is None or x2 is None:
        raise InvalidArgumentError("where: needs the values for both cases, or for neither")
    for scalar, other in (x1, x2), (x2, x1):
        if type(scalar) is int and not 0 <= scalar < 128 and isinstance(other, Tensor):
            check_storable(scalar, other.dtype)
    return apply(ops.WHERE, condition, x1, x2)._as_array()


def take(x: Any, /, indices: Any, axis: int | None = None) -> Tensor:
    """Returns the slices at `indices` along `axis`, or else those elements of the flat tensor."""
    tensor = as_tensor(x).reshape(-1) if axis is None else as_tensor(x)
    axis = axis_index(to_optional_int(axis, "an axis") or 0, tensor.ndim)
    indices = _integers(indices)
    if indices.dtype.kind not in "iu":
        raise InvalidTypeError(f"take: indices must be integers, not {indices.dtype}")
    part = tensor[*(slice(None),) * axis, indices]
    return part.copy() if isinstance(indices, Tensor) and indices.ndim == 0 else part


def take_along_axis(x: Any, /, indices: Any, axis: int | None = -1) -> Tensor:
    """Looks up each vector of `indices` along `axis` in the matching vector of `x`."""
    tensor = as_tensor(x).reshape(-1) if axis is None else as_tensor(x)
    axis = axis_index(to_optional_int(axis, "an axis") or 0, tensor.ndim)
    indices = _integers(indices)
    if isinstance(indices, np.ndarray) and indices.dtype.kind in "iu":
        check_bounds(indices, axis, tensor._spec.shape[axis])
    return apply(TAKE_ALONG_AXIS, tensor, indices, axis=axis)


def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Tensor:
    """Counts how often each integer from 0 up occurs in `x`, or adds up its `weights`.

    The call waits for the largest value, which decides the result's length.
    """
    values, length = _integers(x), to_int(minlength, "minlength")
    if length < 0:
        raise InvalidArgumentError(f"bincount: minlength can't be negative, but is {length}")
    if values.size and values.dtype.kind in "biu":
        least, most = values.min(), values.max()
        if least < 0:
            raise InvalidArgumentError(f"bincount: can't count the negative value {least}")
        length = max(length, int(most) + 1)
    return apply(ops.BINCOUNT, values, *optional(weights), length=length)


def _integers(values: Any) -> Any:
    """Returns a tensor or a NumPy array. An empty list counts as one of integers."""
    found = as_given(values)
    is_typed = isinstance(found, Tensor) or isinstance(values, np.ndarray) or found.size
    return found if is_typed else found.astype(np.int64)
