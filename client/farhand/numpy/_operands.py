"""Small steps that the functions of this package share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from farhand._array.creation import arange, asarray, full
from farhand._array.manipulation import moveaxis
from farhand._base.conversion import to_int
from farhand._tensor.arguments import as_given, as_tensors, to_axes
from farhand._tensor.fetch import confirmed
from farhand._tensor.tensor import Tensor, apply, meeting_place
from farhand.numpy._routing import LeftToNumPy
from farhand_core.dtypes import DType, as_dtype, float16, int64, is_bfloat16
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops.base.operands import axis_index
from farhand_core.ops.base.promotion import axes_of, inexact
from farhand_core.ops.identities import CHECKED
from farhand_core.ops.ufuncs import COMPLEX
from farhand_core.specs import SCALAR_SPECS


def tensor(x: Any) -> Tensor:
    """Returns an argument as a tensor. Data from this process goes where new tensors do."""
    return x if isinstance(x, Tensor) else asarray(x)


def tensors(*values: Any) -> list[Tensor]:
    """Like `tensor`, but data goes to the tensors among `values`, if there are any."""
    for x in values:
        if isinstance(x, Tensor):
            return as_tensors(*values)
    return list(map(asarray, values))


def placed(x: Any, other: Any) -> Tensor:
    """Like `tensor`, but data goes to `other`, if that is a tensor."""
    return tensors(x, other)[0] if isinstance(other, Tensor) else tensor(x)


def with_scalars(given: Any, parts: Sequence[Tensor]) -> list[Any]:
    """Puts back the Python scalars that `parts` were made of, which adapt to the others' dtype."""
    return [x if type(x) in SCALAR_SPECS else part for x, part in zip(given, parts, strict=True)]


def target(x: Any) -> Tensor:
    """Returns what a function is to write to. Only NumPy can write to one of its arrays."""
    if not isinstance(x, Tensor):
        raise LeftToNumPy
    return x


def integers(x: Any, role: str = "indices", kinds: str = "biu") -> Any:
    """Like `as_given`, but of int64. An empty list counts as one of integers."""
    found = as_given(x)
    if found.dtype.kind not in kinds and (found.size or hasattr(x, "dtype")):
        raise InvalidTypeError(f"{role} must be integers, not {found.dtype}")
    return found.astype(int64, copy=False)


def cast(x: Tensor, dtype: Any) -> Tensor:
    """Returns `x` in `dtype`, unless that is `None`."""
    return x if dtype is None else x.astype(dtype, copy=False)


def floating(x: Tensor) -> Tensor:
    return cast(x, inexact(x.dtype))


def check_cast(name: str, source: DType, dtype: Any, casting: Any) -> None:
    # NumPy doesn't know that bfloat16 is of the same kind as the other floats.
    kinds = [float16 if is_bfloat16(x) else x for x in (source, as_dtype(dtype))]
    if not np.can_cast(kinds[0], kinds[1], casting):
        raise InvalidTypeError(f"{name}: can't cast {source} to {dtype} by the rule {casting!r}")


def from_parts(real: Any, imaginary: Any) -> Tensor:
    return apply(COMPLEX, real, imaginary)


def counting(count: int, beside: Any) -> Tensor:
    """Returns `arange(count)` where an op on `beside` would run."""
    return arange(count, device=meeting_place(beside))


def filled(shape: Any, value: Any, beside: Tensor, dtype: Any = None) -> Tensor:
    """Returns a constant where an op on `beside` would run, and by default of its dtype."""
    dtype = beside.dtype if dtype is None else dtype
    return full(shape, value, dtype, device=meeting_place(beside))


def axis_in(x: Any, axis: Any) -> int:
    return axis_index(to_int(axis, "an axis"), x.ndim)


def flat_or_along(x: Tensor, axis: Any) -> tuple[Tensor, int]:
    """Returns `x` and the axis from the front, or for `None`, the flat `x` and its only axis."""
    return (x.reshape(-1), 0) if axis is None else (x, axis_in(x, axis))


def lined_up(vector: Tensor, axis: int, ndim: int) -> Tensor:
    """Returns a view of `vector` that broadcasts along one of `ndim` axes."""
    return vector[:, *(None,) * (ndim - 1 - axis)]


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    """Is `moveaxis` as a formula's last step, whose result must be no view."""
    return Tensor(moveaxis(x, source, destination).handle)


def axes_first(x: Tensor, axis: Any) -> tuple[Tensor, tuple[int, ...]]:
    """Returns `x` with the axes in `axis` made into one, in front, and which those were."""
    axes = axes_of(x.shape, to_axes(axis))
    rows = moveaxis(x, axes, tuple(range(len(axes))))
    return rows.reshape(math.prod(rows.shape[: len(axes)]), *rows.shape[len(axes) :]), axes


def require(holds: Any, message: str) -> None:
    if not holds:
        raise InvalidArgumentError(message)


def checked(result: Tensor, holds: Any, message: str) -> Tensor:
    """Returns `result` if all of `holds` is true. A device checks its own, also in a trace."""
    if not isinstance(holds, Tensor):
        require(np.all(holds), message)
        return result
    return result._alike(confirmed(apply(CHECKED, result, holds.all(), message=message)))
