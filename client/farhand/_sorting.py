"""Functions that sort."""

from __future__ import annotations

from typing import Any

from farhand._conversion import to_int
from farhand._tensor import Tensor, apply
from farhand_core.ops.sorting import ARGSORT, SORT


def sort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """Returns a copy sorted along `axis`. NaN counts as the largest value."""
    axis = to_int(axis, "an axis")
    return apply(SORT, x, axis=axis, descending=bool(descending), stable=bool(stable))


def argsort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """Returns the positions that sort `x` along `axis`. If `stable`, ties keep their order."""
    axis = to_int(axis, "an axis")
    return apply(ARGSORT, x, axis=axis, descending=bool(descending), stable=bool(stable))
