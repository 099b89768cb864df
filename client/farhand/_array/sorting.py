"""Functions that sort."""

from __future__ import annotations

from typing import Any, Literal

from farhand._array.searching import take_along_axis
from farhand._base.conversion import to_int
from farhand._tensor.tensor import Tensor, apply, as_tensor
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.selection import TOP_POSITIONS
from farhand_core.ops.sorting import ARGSORT, SORT


def sort(
    x: Any, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """Returns a copy sorted along `axis`, or with `None`, flat. NaN counts as the largest value."""
    return _along(SORT, x, axis, descending, stable)


def argsort(
    x: Any, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """Returns the positions that sort `x` along `axis`. If `stable`, ties keep their order."""
    x = as_tensor(x)
    return _along(ARGSORT, x[None] if x._spec.shape == () else x, axis, descending, stable)


def top_k(
    x: Any, k: int, /, *, axis: int = -1, mode: Literal["largest", "smallest"] = "largest"
) -> tuple[Tensor, Tensor]:
    """Returns the first `k` values of a stable sort along `axis`, and their positions."""
    if mode not in ("largest", "smallest"):
        raise InvalidArgumentError(f"top_k: mode is 'largest' or 'smallest', not {mode!r}")
    x, axis, largest = Tensor(as_tensor(x).handle), to_int(axis, "an axis"), mode == "largest"
    positions = apply(TOP_POSITIONS, x, k=to_int(k, "k"), axis=axis, largest=largest)
    values = take_along_axis(x, positions, axis)
    order = argsort(values, axis, descending=largest)
    return take_along_axis(values, order, axis), take_along_axis(positions, order, axis)


def _along(op: OpDef, x: Any, axis: int | None, descending: bool, stable: bool) -> Tensor:
    if axis is None:
        x, axis = as_tensor(x).reshape(-1), 0
    axis = to_int(axis, "an axis")
    return apply(op, x, axis=axis, descending=bool(descending), stable=bool(stable))
