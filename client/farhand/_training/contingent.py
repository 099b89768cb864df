"""Gradients of which only a run can tell whether eager code has them, and for which rows."""

from __future__ import annotations

from typing import Any

from farhand._array import creation
from farhand._array.searching import nonzero
from farhand._runtime.device import TensorHandle
from farhand._runtime.examples import differs
from farhand._tensor.sparse import SparseGradient
from farhand._tensor.tensor import Tensor, apply
from farhand_core.dtypes import bool_
from farhand_core.ops.rows import SPREAD_ROWS, TAKE_ROWS


class Contingent(Tensor):
    """A gradient that eager code has only if some branch or loop runs. Otherwise it is zero."""

    __slots__ = ("_condition",)

    def __init__(self, handle: TensorHandle, condition: Tensor) -> None:
        super().__init__(handle)
        self._condition = condition

    def __neg__(self) -> Tensor:
        return only_if(super().__neg__(), self._condition)

    def __mul__(self, other: Any, /) -> Tensor:
        return self._same_condition(super().__mul__(other))

    def __rmul__(self, other: Any, /) -> Tensor:
        return self._same_condition(super().__rmul__(other))

    def __truediv__(self, other: Any, /) -> Tensor:
        return self._same_condition(super().__truediv__(other))

    def _same_condition(self, result: Tensor) -> Tensor:
        return result if result is NotImplemented else only_if(result, self._condition)


def condition_of(gradient: Any) -> Tensor | None:
    """Returns whether eager code would have a gradient, if that is in doubt."""
    return gradient._condition if isinstance(gradient, Contingent | SparseGradient) else None


def only_if(gradient: Tensor, condition: Tensor | None) -> Tensor:
    """Returns a gradient with another condition, or with none."""
    if condition is condition_of(gradient):
        return gradient
    if isinstance(gradient, SparseGradient):
        return gradient._only_if(condition)
    return Tensor(gradient.handle) if condition is None else Contingent(gradient.handle, condition)


def presence(gradient: Tensor | None) -> Tensor:
    """Returns whether eager code would have a gradient."""
    condition = condition_of(gradient)
    return creation.asarray(gradient is not None) if condition is None else condition


def touched_rows(gradient: Tensor | None, count: int) -> Tensor:
    """Returns a mask of the rows that an optimiser would move. Unlike theirs, its size is fixed."""
    if isinstance(gradient, SparseGradient):
        ones = creation.ones_like(gradient.indices, dtype="float32")
        return (apply(SPREAD_ROWS, ones, gradient.indices, count=count) > 0) & presence(gradient)
    return creation.ones(count, dtype=bool_) & presence(gradient)


def of_rows(gradient: Tensor, mask: Tensor) -> Tensor:
    """Returns the sparse gradient of the rows in a mask. Under `vmap` it may have to stay dense."""
    if differs(mask.handle):
        return gradient
    (numbers,) = nonzero(mask)
    return SparseGradient(numbers, apply(TAKE_ROWS, gradient, numbers), gradient.shape)


def sparse_if_absent(gradient: Tensor, condition: Tensor | None) -> Tensor:
    """Returns a term for a sum with a sparse one, which has no rows unless `condition` holds."""
    if condition is None or differs(condition.handle):
        return gradient
    if not isinstance(gradient, SparseGradient):
        return of_rows(gradient, touched_rows(only_if(gradient, condition), gradient.shape[0]))
    kept = creation.ones_like(gradient.indices, dtype=bool_) & condition
    return SparseGradient(gradient.indices[kept], gradient.values[kept], gradient.shape)


def zeros_if_absent(gradient: Tensor) -> Tensor:
    """Returns a gradient without its condition. Where that fails, it is zeros in every row."""
    condition = condition_of(gradient)
    gradient = only_if(gradient, None)
    if condition is None or not isinstance(gradient, SparseGradient):
        return gradient
    return of_rows(gradient, touched_rows(gradient, gradient.shape[0]) | ~condition)
