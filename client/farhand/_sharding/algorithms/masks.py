"""Reading and writing through one mask. Each tile serves its own part, and only counts are read."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from farhand._sharding.algorithms.tiling import (
    beside,
    broadcast_box,
    flat,
    in_line,
    is_cut_along,
    one_copy,
    reshaped,
    zeros,
)
from farhand._sharding.builder import Argument, Builder, Piece, Sharded
from farhand._sharding.layouts import Box
from farhand._sharding.movement import balanced, joined, redistributed
from farhand._sharding.planning import algorithm
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.gathers import GATHER, SCATTER
from farhand_core.ops.searching import NONZERO
from farhand_core.specs import TensorSpec


def settled(x: Sharded) -> Sharded:
    """Returns a tensor whose size values have decided, replicated if it has turned out small."""
    crew = x.plan.crew
    if not x.spec.size:
        return zeros(x.plan, x.spec)  # type: ignore[no-any-return]
    return balanced(x) if crew.is_large(x.spec) else redistributed(x, crew.replicated(x.spec))


@algorithm(NONZERO)
def nonzero(plan: Builder, op: OpDef, x: Sharded) -> Any:
    if not x.spec.size:
        return NotImplemented
    if is_cut_along(x, range(1, x.ndim)):
        xp, (places,) = plan.xp, plan.apply(op, flat(x))
        steps = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
        pairs = zip(steps, x.shape, strict=True)
        return tuple([xp.remainder(xp.floor_divide(places, step), size) for step, size in pairs])
    found = []
    for box, piece in x.tiles():
        rows, *others = plan.run(op, piece)
        found.append([rows + box[0][0], *others])
    plan.measure(*itertools.chain(*found))
    return tuple([settled(in_line(pieces)) for pieces in zip(*found, strict=True)])


class _Selection:
    """The part of a mask that goes with each piece, and where in the selection that part lies."""

    def __init__(self, x: Sharded, mask: Sharded, axis: int) -> None:
        self._axis, self._stop = axis, axis + mask.ndim
        boxes = [box[axis : self._stop] for box, _ in x]
        # Copies of a mask might differ, and all the pieces of one row must see the same.
        mask = one_copy(mask) if len(set(boxes)) < len(boxes) else mask
        self.masks = beside(x, mask, lambda box: box[axis : self._stop])
        self._rows = {box[axis]: self.masks[piece] for box, piece in x}
        self._spans: dict[tuple[int, int], tuple[int, int]] = {}

    def count(self, plan: Builder) -> int:
        counts = [plan.xp.count_nonzero(x, axes=None, keepdims=False) for x in self._rows.values()]
        edges = [0, *itertools.accumulate(map(int, plan.read(*counts)))]
        self._spans = dict(zip(self._rows, itertools.pairwise(edges), strict=True))
        return edges[-1]

    def box(self, box: Box) -> Box:
        span = self._spans.get(box[self._axis], (0, 1))
        return (*box[: self._axis], span, *box[self._stop :])


def _pattern(axis: int) -> tuple[str, ...]:
    return (*["all"] * axis, "index")


def _is_interleaved(x: Sharded, mask: Sharded, axis: int) -> bool:
    """Tells whether what a tile selects may be several runs of the selection."""
    return is_cut_along(x, range(axis + 1, axis + mask.ndim))


def _merged(x: Sharded, mask: Sharded, axis: int) -> Any:
    return reshaped(x, *x.shape[:axis], mask.spec.size, *x.shape[axis + mask.ndim :])


def selected(x: Sharded, mask: Sharded, axis: int) -> Sharded:
    """Returns what a mask selects of the axes from `axis` on."""
    plan = x.plan
    if _is_interleaved(x, mask, axis):
        return selected(_merged(x, mask, axis), flat(mask), axis)
    x = one_copy(x)
    selection = _Selection(x, mask, axis)
    selection.count(plan)
    parts = []
    for box, piece in x:
        part = plan.run(GATHER, piece, selection.masks[piece], pattern=_pattern(axis))
        parts.append((selection.box(box), _sized(part, [b - a for a, b in selection.box(box)])))
    return settled(joined(parts))


def _sized(piece: Piece, shape: Sequence[int]) -> Piece:
    piece.spec = piece.value.spec = TensorSpec(shape, piece.dtype)
    return piece


def written(x: Sharded, value: Argument, mask: Sharded, axis: int, accumulate: bool) -> Sharded:
    """Returns `x` with `value` written where a mask of the axes from `axis` on is true."""
    plan, ndim = x.plan, x.ndim - mask.ndim + 1
    length = 1
    if isinstance(value, Sharded):
        value = reshaped(value, *((1,) * ndim + value.shape)[value.ndim :])
        length = value.shape[axis]
    if length != 1 and _is_interleaved(x, mask, axis):
        merged = written(_merged(x, mask, axis), value, flat(mask), axis, accumulate)
        return reshaped(merged, *x.shape)  # type: ignore[no-any-return]
    selection = _Selection(x, mask, axis)
    if length != 1 and (count := selection.count(plan)) != length:
        raise InvalidArgumentError(f"can't write {length} values where a mask selects {count}")
    values: dict[Piece, Piece] = {}
    if isinstance(value, Sharded):
        shape = value.shape
        values = beside(x, value, lambda box: broadcast_box(shape, selection.box(box)))
    attrs: Any = {"path": (), "pattern": _pattern(axis), "accumulate": accumulate}
    return x.map(
        lambda _, p: plan.run(SCATTER, p, values.get(p, value), selection.masks[p], **attrs)
    )
