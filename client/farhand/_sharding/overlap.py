"""Ordering the steps of many ops so that workers compute while values are on their way.

A move starts as early as its value exists, which for a weight is long before its use. An op's
*tail*, the additions that end a reduction, is put off while nothing needs it. Both hold memory for
longer, so they use only the room that there is below the plan's peak.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from farhand._sharding import steps
from farhand._sharding.crew import Crew
from farhand._sharding.steps import Move, Run, Step, Value, has_effect, is_view
from farhand_core.dtypes import Array
from farhand_core.ops.variables import READ

# These are numbers of ops.
_MAX_LEAD = 512
_MAX_LAG = 32
_BUNCH = 16  # early moves start at multiples of this, since those in a row share a message
_FLEETING = 8  # a value that lives no longer may be fused away, and so adds nothing to the peak

_SPARE_BYTES = 8 << 10  # always there, for scalars and biases

# What runs at one op's place, in this order.
_TAILS, _SOURCES, _MOVES, _OWN = range(4)


def overlapped(ops: Sequence[Sequence[Step]], results: Collection[Value], crew: Crew) -> list[Step]:
    """Takes the steps of each op in turn, and returns them all in the order to run."""
    schedule = _Schedule(ops, results, crew)
    for tail in _tails(ops):
        schedule.put_off(tail)
    for step in itertools.chain(*ops):
        if type(step) is Move:
            schedule.bring_forward(step)
    return sorted(schedule.turns, key=schedule.turns.__getitem__)


@dataclass
class _Tail:
    """It may run before any op after `start`, up to `need`."""

    steps: list[Step]
    start: int
    need: int


def _tails(ops: Sequence[Sequence[Step]]) -> list[_Tail]:
    """A tail takes along the later ops that only rearrange its results."""
    tails: list[_Tail] = []
    makers: dict[Value, _Tail] = {}
    for place, own in enumerate(ops):
        if any(map(has_effect, own)):
            for tail in tails[-_MAX_LAG:]:
                tail.need = min(tail.need, place)
        awaited = [makers[x] for step in own for x in step.reads if x in makers]
        if awaited and steps.only_rearrange(own) and all(x is awaited[0] for x in awaited):
            tail, late = awaited[0], own
        else:
            for tail in awaited:
                tail.need = min(tail.need, place)
            if not (late := steps.tail(own)):
                continue
            tails.append(tail := _Tail([], place, min(place + _MAX_LAG, len(ops))))
        tail.steps += late
        makers.update({x: tail for step in late for x in step.results})
    return tails


class _Schedule:
    """When each step runs.

    Attributes:
        turns: For each step, the place of the op with which it runs, and when there.
    """

    def __init__(
        self, ops: Sequence[Sequence[Step]], results: Collection[Value], crew: Crew
    ) -> None:
        self.turns = {step: (place, _OWN) for place, own in enumerate(ops) for step in own}
        self._makers = {x: step for step in self.turns for x in step.results}
        # For each op, the first place that has no effect between it and the op.
        ends = [n + 1 if any(map(has_effect, own)) else 0 for n, own in enumerate(ops)]
        self._calm_since = [0, *itertools.accumulate(ends, max)]
        self._room = np.minimum(_room(ops, results, len(crew.workers)), crew.tile_bytes)

    def put_off(self, tail: _Tail) -> None:
        extra = np.zeros(len(self._room))
        for x in {x for step in tail.steps for x in (*step.reads, *step.results)}:
            extra[x.worker] += 0 if is_view(self._makers.get(x)) else x.spec.nbytes
        span = self._room[:, tail.start + 1 : tail.need]
        count = _leading((span >= extra[:, None]).all(0))
        span[:, :count] -= extra[:, None]
        for step in tail.steps:
            self.turns[step] = max(self.turns[step], (tail.start + 1 + count, _TAILS))

    def bring_forward(self, move: Move) -> None:
        (result,), (place, _) = move.results, self.turns[move]
        first, sources = max(place - _MAX_LEAD, 0), []
        maker = self._makers.get(move.reads[0])
        while type(maker) is Run and (is_view(maker) or maker.op is READ):
            if maker.op is READ:
                first = max(first, self._calm_since[self.turns[maker][0]])
            sources.append(maker)
            maker = self._makers.get(maker.reads[0])
        first = max(first, self.turns[maker][0] + 1 if maker else 0)
        room, nbytes = self._room[result.worker], result.spec.nbytes
        start = place - _leading(room[first:place][::-1] >= nbytes)
        if start < place and result.spec.known:
            start = bunched if (bunched := start + -start % _BUNCH) < place else start
            room[start:place] -= nbytes
            self.turns[move] = start, _MOVES
            for step in sources:
                self.turns[step] = min(self.turns[step], (start, _SOURCES))


def _leading(truths: Any) -> int:
    """Returns how many hold before the first that doesn't."""
    return int(np.argmin(np.append(truths, False)))


def _room(ops: Sequence[Sequence[Step]], results: Collection[Value], workers: int) -> Array:
    """Returns, by worker and op, the least by which the plan's values are then below their peak."""
    bases: dict[Value, Value] = {}
    births: dict[Value, int] = collections.defaultdict(int)
    deaths: dict[Value, int] = {}
    for place, step in ((place, step) for place, own in enumerate(ops) for step in own):
        for x in step.results:
            if type(step) is Run and step.op.aliases is True and step.reads:
                bases[x] = bases.get(step.reads[0], step.reads[0])
            else:
                births[x] = place
        deaths.update({bases.get(x, x): place + 1 for x in (*step.reads, *step.results)})
    deaths.update({bases.get(x, x): len(ops) for x in results})
    changes = np.zeros((2, workers, len(ops) + 1))
    for x in [x for x in deaths if x in births or x.holder]:
        kinds = 2 if deaths[x] - births[x] > _FLEETING else 1
        changes[:kinds, x.worker, births[x]] += x.spec.nbytes
        changes[:kinds, x.worker, deaths[x]] -= x.spec.nbytes
    most, least = changes.cumsum(2)
    room: Array = np.maximum(least.max(1, keepdims=True) - most, 0) + _SPARE_BYTES
    return room
