"""Ordering the steps of many ops so that workers compute while values are on their way.

An op's *tail* is what follows its last move, such as the addition that ends a gradient's
reduction. It is put off while the ops after it don't need it, unless that would raise a worker's
peak memory. One tail waits at a time.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

from farhand._sharding.steps import Move, Run, Step, Value, has_effect, is_view
from farhand_core.ops.copies import COPY

_Bytes = collections.Counter[int]  # by worker


def overlapped(ops: Sequence[Sequence[Step]], results: Collection[Value]) -> list[Step]:
    """Takes the steps of each op in turn, and returns them all in the order to run."""
    highs = _most_in_use(ops, results)
    peak = _Bytes()
    for high in highs:
        peak |= high
    order: list[Step] = []
    held: list[Step] = []
    awaited: set[Value] = set()
    extra = _Bytes()
    for steps, high in zip(ops, highs, strict=True):
        is_dependent = any(x in awaited for step in steps for x in step.reads)
        if is_dependent and all(map(_only_rearranges, steps)):
            held += steps
            awaited.update(x for step in steps for x in step.results)
            continue
        is_fixed = any(map(has_effect, steps))
        if is_dependent or is_fixed or (high + extra) - peak:
            order += held
            held, awaited, extra = [], set(), _Bytes()
        end = max([n + 1 for n, step in enumerate(steps) if type(step) is Move], default=0)
        if is_fixed or not end:
            order += steps
            continue
        order += *steps[:end], *held
        held = list(steps[end:])
        awaited = {x for step in held for x in step.results}
        extra = _Bytes()
        for value in {x for step in held for x in step.reads} - awaited:
            extra[value.worker] += value.spec.nbytes
    return order + held


def _only_rearranges(step: Step) -> bool:
    return is_view(step) or (type(step) is Run and step.op is COPY)


def _most_in_use(ops: Sequence[Sequence[Step]], results: Collection[Value]) -> list[_Bytes]:
    """Returns the most that the plan's values take during each op, if none is put off."""
    bases: dict[Value, Value] = {}
    last_uses: dict[Value, Step | None] = {}
    for step in (step for steps in ops for step in steps):
        for value in step.results:
            is_shared = type(step) is Run and step.op.aliases is True and step.reads
            bases[value] = bases.get(step.reads[0], step.reads[0]) if is_shared else value
        last_uses.update({bases.get(x, x): step for x in (*step.reads, *step.results)})
    last_uses.update({bases.get(x, x): None for x in results})
    live, highs = _Bytes(), []
    for steps in ops:
        high = live.copy()
        for step in steps:
            for value in step.results:
                if bases[value] is value:
                    live[value.worker] += value.spec.nbytes
                    high[value.worker] = max(high[value.worker], live[value.worker])
            for value in {bases.get(x, x) for x in (*step.reads, *step.results)}:
                if value in bases and last_uses[value] is step:
                    live[value.worker] -= value.spec.nbytes
        highs.append(high)
    return highs
