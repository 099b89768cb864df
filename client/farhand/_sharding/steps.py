"""What a plan is made of, and the order in which its steps run.

The steps of all workers are in one list, where each comes after those that it needs. No worker
can then wait for another in a circle.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from farhand_core.dtypes import Scalar
from farhand_core.ops.base.registry import Attrs, Effects, OpDef
from farhand_core.ops.copies import COPY
from farhand_core.specs import TensorSpec, spec_of

Word: TypeAlias = tuple[int, int]
"""A word that differs from one run of a plan to the next: that run's `given[first] + second`."""

SITE: Word = 0, 0
"""What is given to a run starts with the calling line. Its operands and then its results follow."""


@dataclass(eq=False, slots=True)
class Value:
    """An array on one worker.

    Attributes:
        id: Set if it exists already, and otherwise once the plan is compiled.
        holder: The handle that keeps it from one stage of a plan to the next.
    """

    worker: int
    spec: TensorSpec
    id: Word | None = None
    holder: object = None


class Number:
    """A Python scalar among an op's operands. Passing it on lets one plan serve all its values."""

    __slots__ = ("_value", "is_read", "spec", "words")

    def __init__(self, value: Scalar, words: Sequence[Any]) -> None:
        self._value = value
        self.spec = spec_of(value)
        self.words = words
        self.is_read = False

    @property
    def value(self) -> Scalar:
        """Reading this makes the plan one for this value alone."""
        self.is_read = True
        return self._value

    def __index__(self) -> int:
        return int(self.value)  # type: ignore[arg-type]


@dataclass(eq=False, slots=True)
class Run:
    worker: int
    op: OpDef
    operands: list[Value | Number | Scalar]
    attrs: Attrs
    results: list[Value]
    donate: bool = False
    site: Word | int = SITE

    @property
    def reads(self) -> list[Value]:
        return [x for x in self.operands if type(x) is Value]


@dataclass(eq=False, slots=True)
class Move:
    """A send and its receive. Neither waits: the first use of the result does."""

    reads: list[Value]
    results: list[Value]
    site: Word | int = SITE


@dataclass(eq=False, slots=True)
class Agreed:
    """Ops that take effect on all their workers, or on none."""

    runs: list[Run]
    site: Word | int = SITE

    @property
    def reads(self) -> list[Value]:
        return [x for run in self.runs for x in run.reads]

    @property
    def results(self) -> list[Value]:
        return [x for run in self.runs for x in run.results]


@dataclass(eq=False, slots=True)
class Replace:
    """Tells a worker what to go back to if an update has failed. `reads` is the new and the old."""

    reads: list[Value]
    results: Sequence[Value] = ()
    site: Word | int = SITE


Step: TypeAlias = Run | Move | Agreed | Replace


def needed(steps: Sequence[Step], wanted: Collection[Value]) -> list[Step]:
    """Drops the steps that lead neither to what is `wanted` nor to an effect."""
    live, kept = set(wanted), []
    for step in reversed(steps):
        if has_effect(step) or not live.isdisjoint(step.results):
            live.update(step.reads)
            kept.append(step)
    return kept[::-1]


def with_early_moves(steps: Sequence[Step], budget: float) -> list[Step]:
    """Starts moves as soon as their values exist, so that they overlap with the work before them.

    What arrives early takes memory early, so that is done for `budget` bytes to each worker.
    """
    makers = {value: step for step in steps for value in step.results}
    spent = collections.Counter[int]()
    followers: dict[Value, list[Step]] = {}
    early: set[Step] = set()
    for move in steps:
        if type(move) is Move:
            (result,) = move.results
            spent[result.worker] += result.spec.nbytes
            step: Step | None = move if spent[result.worker] <= budget else None
            while step is not None and step not in early:
                early.add(step)
                followers.setdefault(step.reads[0], []).append(step)
                step = maker if is_view(maker := makers.get(step.reads[0])) else None
    order: list[Step] = []

    def follow(values: Sequence[Value]) -> None:
        waiting = collections.deque(values)
        while waiting:
            for step in followers.pop(waiting.popleft(), ()):
                order.append(step)
                waiting += step.results

    follow([value for value in followers if value not in makers])
    for step in steps:
        if step not in early:
            order.append(step)
            follow(step.results)
    return order


def tail(steps: Sequence[Step]) -> Sequence[Step]:
    """Returns the steps after an op's last move, if they only finish what it has begun."""
    end = max([n + 1 for n, step in enumerate(steps) if type(step) is Move], default=len(steps))
    made = {x for step in steps for x in step.results}
    is_own = all(x in made for step in steps[end:] for x in step.reads)
    return steps[end:] if is_own and not any(map(has_effect, steps)) else ()


def only_rearrange(steps: Sequence[Step]) -> bool:
    return all(is_view(step) or (type(step) is Run and step.op is COPY) for step in steps)


def has_effect(step: Step) -> bool:
    if type(step) is Run:
        return bool(step.op.effects & Effects.EXTERNAL) or getattr(step.op, "updates", False)
    return type(step) is not Move


def is_view(step: Step | None) -> bool:
    if type(step) is not Run:
        return False
    return step.op.aliases is True and not step.op.effects and len(step.reads) == 1
