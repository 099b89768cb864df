"""Gradients of which only a run can tell whether eager code has them, and for which rows.

A backward pass hands each one on with its condition. None of those reaches the user's code, which
gets a plain gradient or `None`, as in eager code.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from farhand._array import creation
from farhand._array.data_types import astype
from farhand._array.manipulation import stack
from farhand._array.searching import argmax, nonzero, where
from farhand._runtime.device import Operand, TensorHandle
from farhand._runtime.dispatch import dispatch
from farhand._runtime.examples import BatchedHandle, differs
from farhand._runtime.tracing import current_trace
from farhand._tensor.sparse import SparseGradient
from farhand._tensor.tensor import Tensor, apply
from farhand_core.dtypes import bool_, int8
from farhand_core.ops.identities import AFTER, CHECKED
from farhand_core.ops.rows import SPREAD_ROWS, TAKE_ROWS


class Contingent(Tensor):
    """A gradient that eager code has only if some branch or loop runs. Otherwise it is zero."""

    __slots__ = ("_condition",)

    def __init__(self, handle: TensorHandle, condition: Tensor) -> None:
        super().__init__(handle)
        self._condition = condition


_CONDITIONAL = Contingent, SparseGradient

UNFORESEEN = (
    "a branch or loop has made other gradients None than this graph was traced for. Either the "
    "Python code can't be run for this call, or another thread has just changed a variable that "
    "decides it. Pass unconnected_gradients='zero' to the tape, to have zeros for every None"
)


def condition_of(gradient: Any) -> Tensor | None:
    """Returns whether eager code would have a gradient, if that is in doubt."""
    return gradient._condition if isinstance(gradient, _CONDITIONAL) else None


def only_if(gradient: Tensor, condition: Tensor | None) -> Tensor:
    """Returns a gradient with another condition, or with none."""
    if condition is condition_of(gradient):
        return gradient
    if isinstance(gradient, SparseGradient):
        return gradient._only_if(condition)
    return Tensor(gradient.handle) if condition is None else Contingent(gradient.handle, condition)


def anywhere(predicate: TensorHandle) -> Tensor:
    """Returns whether a condition holds for any example of `vmap`."""
    while isinstance(predicate, BatchedHandle):
        predicate = Tensor(predicate.inner).any().handle
    return Tensor(predicate)


def decided(gradients: list[Tensor | None], has_stand_ins: bool) -> list[Tensor | None]:
    """Returns gradients as eager code would have them in this call, which may have to be asked.

    The conditions can't tell that if the tape `has_stand_ins`, which are the zeros of an earlier
    backward pass, or if they differ by example, since eager code then masks where these skip.
    """
    if (trace := current_trace()) is None:
        return gradients
    doubts = {id(x): x for x in map(condition_of, gradients) if x is not None}
    if has_stand_ins or any(differs(x.handle) for x in doubts.values()):
        trace.decide(None)
    if not doubts:
        return gradients
    conditions = stack([anywhere(x.handle) for x in doubts.values()])
    answer = trace.decide(conditions.handle) or [True] * len(doubts)
    is_open = creation.asarray([x is None for x in answer])
    holds = (is_open | (conditions == creation.asarray(list(map(bool, answer))))).all()
    check = apply(CHECKED, holds, holds, message=UNFORESEEN)
    absent = {key for key, x in zip(doubts, answer, strict=True) if x is False}
    return [
        None if g is None or id(condition_of(g)) in absent else _after(g, check) for g in gradients
    ]


def _after(gradient: Tensor, check: Tensor) -> Tensor:
    if isinstance(gradient, SparseGradient):
        return SparseGradient(gradient.indices, _after(gradient.values, check), gradient.shape)
    operands: list[Operand] = [gradient.handle, check.to_device(gradient.device).handle]
    return Tensor(dispatch(AFTER, operands, {}, gradient.device))


def presence(gradient: object) -> Tensor:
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
    """Returns the sparse gradient of the rows in a mask. The others must be zero."""
    if differs(mask.handle):  # all examples have as many numbers, so the first row's is repeated
        numbers = where(mask, creation.arange(len(mask)), argmax(astype(mask, int8)))
        return SparseGradient(numbers, gradient, gradient.shape)
    (numbers,) = nonzero(mask)
    return SparseGradient(numbers, apply(TAKE_ROWS, gradient, numbers), gradient.shape)


def filled(
    gradients: Iterable[Tensor | None], values: Sequence[TensorHandle]
) -> list[TensorHandle]:
    """Returns the gradients of `values`, with zeros for those that have none."""
    return [
        (creation.zeros(x.shape, dtype=x.dtype) if g is None else g).handle
        for g, x in zip(gradients, values, strict=True)
    ]


def packed(
    gradients: Mapping[int, Tensor | None],
    values: Sequence[TensorHandle],
    tables: Mapping[int, int],
) -> list[TensorHandle]:
    """Returns the gradients of `values`, whether each exists, and the touched rows of some.

    `tables` has the number of rows of each of those.
    """
    return [
        *filled(gradients.values(), values),
        *(presence(g).handle for g in gradients.values()),
        *(touched_rows(gradients[i], count).handle for i, count in tables.items()),
    ]


def grouped(handles: Iterable[TensorHandle], *keys: Iterable[int]) -> list[dict[int, Tensor]]:
    """Deals the handles out in order, to a dict for each group of keys."""
    remaining = iter(handles)
    return [{key: Tensor(next(remaining)) for key in group} for group in keys]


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
