"""Which of a tape's answers a traced value was computed from.

Eager code gets `None` for a gradient that only an untaken branch leads to, and computes nothing
from it. Traced code gets zeros, so what it computes from those has to know where it came from.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from farhand._runtime.device import Operand, TensorHandle
from farhand._runtime.examples import BatchedHandle
from farhand_core.dtypes import FLOATING


@dataclasses.dataclass(frozen=True, eq=False)
class Answer:
    """A gradient that a tape gave.

    Attributes:
        cell: That of the variable that it is for, if it is for one.
        condition: Whether eager code has it, if only a run can tell.
    """

    shape: tuple[int, ...] | None
    cell: TensorHandle | None = None
    condition: TensorHandle | None = None


OTHER_DATA = Answer(None)
"""Stands for any array that is no gradient, such as a weight."""

OTHER_TERM = Answer(None)
"""The same in a sum. Without the gradient, eager code may have that term alone, or nothing."""


def _traced(handle: Operand) -> Any:
    while isinstance(handle, BatchedHandle):
        handle = handle.inner
    return handle


def answers_of(handle: Operand) -> dict[Answer, None]:
    return getattr(_traced(handle), "_answers", {})


def mark(handle: TensorHandle, *answers: Answer) -> None:
    """Has a traced value stand for these answers, and no others."""
    if hasattr(traced := _traced(handle), "_answers"):
        traced._answers = dict.fromkeys(answers)


def note(op: str, operands: Sequence[Operand], results: Sequence[TensorHandle]) -> None:
    """Hears of a traced op. A scalar that only scales a gradient, like a norm, leaves no mark."""
    if not any(map(answers_of, operands)):
        return
    numbers = [x for x in operands if isinstance(x, TensorHandle) and x.dtype in FLOATING]
    found: dict[Answer, None] = {OTHER_DATA: None} if len(results) > 1 else {}
    arrays = [x for x in numbers if x.spec.shape != ()]
    if not arrays and op in ("multiply", "divide") and all(map(answers_of, numbers)):
        numbers = sorted(numbers, key=lambda x: len(answers_of(x)))[:1]
    is_sum = op in ("add", "subtract")
    for x in arrays or numbers:
        if answers := answers_of(x):
            found |= answers
        else:
            found[OTHER_TERM if is_sum else OTHER_DATA] = None
    if is_sum and any(map(_is_zeros, numbers)):  # a total, which is there without any term
        found = {Answer(x.shape, x.cell): None for x in found if x.shape is not None}
    for result in results:
        mark(result, *found)


def _is_zeros(handle: TensorHandle) -> bool:
    node = getattr(_traced(handle), "_node", None)
    return node is not None and (node.op, *node.inputs) == ("full", 0)


def behind(
    handle: TensorHandle, shape: tuple[int, ...] | None, cell: TensorHandle | None
) -> list[Answer]:
    """Returns the answers of which one must exist for a value to.

    Of those that it comes from, that is the ones for the variable `cell`, or else of its shape.
    """
    answers = [x for x in answers_of(handle) if x not in (OTHER_DATA, OTHER_TERM)]
    own = [x for x in answers if cell is not None and x.cell is cell]
    return own or [x for x in answers if x.shape == shape]
