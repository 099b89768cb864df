"""Gradients of which only a run can tell whether eager code has them, and for which rows.

A backward pass hands each one on with its condition. The user's code knows nothing of that, so
there the condition follows the ops, by way of `descent`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from farhand._array import creation
from farhand._array.data_types import astype
from farhand._array.searching import argmax, nonzero, where
from farhand._base.trees import map_leaves
from farhand._runtime import composites, descent
from farhand._runtime.descent import OTHER_DATA, OTHER_TERM, Answer
from farhand._runtime.device import TensorHandle
from farhand._runtime.dispatch import dispatch
from farhand._runtime.examples import BatchedHandle, differs
from farhand._runtime.tracing import current_trace
from farhand._tensor.sparse import SparseGradient
from farhand._tensor.tensor import Tensor, apply
from farhand._tensor.variable import Variable
from farhand_core.dtypes import bool_, int8
from farhand_core.ops.identities import CHECKED, IDENTITY
from farhand_core.ops.rows import SPREAD_ROWS, TAKE_ROWS


class Contingent(Tensor):
    """A gradient that eager code has only if some branch or loop runs. Otherwise it is zero."""

    __slots__ = ("_condition",)

    def __init__(self, handle: TensorHandle, condition: Tensor) -> None:
        super().__init__(handle)
        self._condition = condition


class _Requirement(Tensor):
    """The condition of a sum with other data. If it fails, nobody can tell what eager code has."""

    __slots__ = ()


_CONDITIONAL = Contingent, SparseGradient

_UNCLEAR = (
    "a gradient that eager code has as None in this step was added to another array in a trace, "
    "so it is unclear whether its variable should move. To leave it alone, add with "
    "fh.tree_map(f, gradients, others). To move it, pass unconnected_gradients='zero' to the tape"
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


def _values(gradient: Tensor) -> TensorHandle:
    if isinstance(gradient, Variable):  # whose `handle` would be a read
        return gradient._cell
    return (gradient.values if isinstance(gradient, SparseGradient) else gradient).handle


class Origin(NamedTuple):
    """How a traced value stands to the gradients that it was computed from.

    Attributes:
        cell: That of the variable which they are for, if there is one.
        condition: Whether eager code would have any of them, if that is in doubt.
        is_pure: Whether it comes from those alone, as `g / 2` does and `w - g` doesn't.
        is_sum: Whether other data was added to them.
    """

    cell: TensorHandle | None
    condition: Tensor | None
    is_pure: bool = True
    is_sum: bool = False

    @property
    def existence(self) -> Tensor | None:
        if self.condition is None:
            return None
        return (_Requirement if self.is_sum else Tensor)(anywhere(self.condition.handle).handle)

    def given_to(self, value: Tensor) -> Tensor:
        """Returns a traced value with this origin, whatever it was computed from."""
        handle = _values(value)
        condition = None if self.condition is None else anywhere(self.condition.handle).handle
        answers = [Answer(value._spec.shape, self.cell, condition)]
        answers += [OTHER_DATA] * (not self.is_pure) + [OTHER_TERM] * self.is_sum
        if condition is None:  # so it does no harm if other gradients have the same handle
            descent.mark(handle, *descent.answers_of(handle), *answers)
            return value
        descent.mark(handle := dispatch(IDENTITY, [handle], {}, handle.device), *answers)
        if isinstance(value, SparseGradient):
            return SparseGradient(value.indices, Tensor(handle), value.shape)
        return Tensor(handle)


def origin_of(value: Tensor, cell: TensorHandle | None = None) -> Origin | None:
    """`cell` is that of the variable which `value` is to update."""
    handle = _values(value)
    if not (answers := descent.behind(handle, value._spec.shape, cell)):
        return None
    conditions = dict.fromkeys(x.condition for x in answers)
    return Origin(
        answers[0].cell if len({x.cell for x in answers}) == 1 else None,
        None if None in conditions else functools.reduce(operator.or_, map(Tensor, conditions)),
        len(answers) == len(descent.answers_of(handle)),
        OTHER_TERM in descent.answers_of(handle),
    )


def as_answer(gradient: Tensor, source: Tensor) -> Tensor:
    """Returns a gradient as a tape in a trace gives it out."""
    origin = Origin(source._cell if isinstance(source, Variable) else None, condition_of(gradient))
    return only_if(origin.given_to(gradient), origin.condition)


def existence(gradient: Any, cell: TensorHandle) -> Tensor | None:
    """Is `condition_of` for a variable's gradient that has been through the user's code."""
    if current_trace() is None or not isinstance(gradient, Tensor):
        condition = condition_of(gradient)
    else:
        condition = origin.existence if (origin := origin_of(gradient, cell)) else None
    if isinstance(condition, _Requirement):
        return apply(CHECKED, condition, condition, message=_UNCLEAR)
    return condition


def standing_for(gradient: Any, result: Any) -> Any:
    """Returns a nest that was computed from `gradient`, made to exist only if that does."""
    give: Callable[[Tensor], Tensor] | None = None
    if isinstance(gradient, Tensor) and current_trace() is not None:
        if (origin := origin_of(gradient)) and origin.is_pure and origin.condition is not None:
            give = origin.given_to
    elif (condition := condition_of(gradient)) is not None:
        give = functools.partial(only_if, condition=condition)
    return map_leaves(lambda x: give(x) if isinstance(x, Tensor) else x, result) if give else result


def returned(value: Tensor, origin: Origin) -> Tensor | None:
    """Returns a function's result as eager code would have it. That may wait for its condition."""
    if current_trace() is not None:
        return origin.given_to(value)
    if (condition := origin.existence) is None:
        return value
    if not origin.is_pure:  # only an optimiser is sure to mean it as a gradient
        return only_if(value, condition)
    return value if any(composites.split(condition)) else None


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
