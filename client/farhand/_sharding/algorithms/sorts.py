"""Sample sort. The client sees only how many values each tile has below each splitter.

A matrix with enough lines needs none of this: its labels give each worker whole ones.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from farhand._sharding.algorithms.tiling import (
    end_to_end,
    flat,
    has_lines_for_all,
    in_line,
    is_cut_along,
    permuted,
    reshaped,
    run_of,
    span_on,
)
from farhand._sharding.builder import Builder, Piece, Sharded
from farhand._sharding.combining import reduce, spread
from farhand._sharding.layouts import Layout, whole, with_span
from farhand._sharding.movement import cut, joined, reshard, sliced, waves
from farhand._sharding.planning import algorithm
from farhand_core.dtypes import Array, DType, int32, int64
from farhand_core.ops.base.promotion import Axes, accumulator, axes_of, inexact
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.reductions import MEDIAN
from farhand_core.ops.sorting import ARGSORT, DEAL, SORT
from farhand_core.specs import TensorSpec

_SAMPLES = 1 << 14  # or if that is more, `_SAMPLES_TO_A_TILE` for each tile of the result
_SAMPLES_TO_A_TILE = 256
_GOLDEN = (math.sqrt(5) - 1) / 2


def _needs_samples(x: Sharded, axes: Sequence[int]) -> bool:
    return x.plan.crew.is_large(x.spec) and is_cut_along(x, axes) and not has_lines_for_all(x, axes)


@algorithm(SORT, ARGSORT)
def sort(plan: Builder, op: OpDef, x: Sharded, *, axis: int, **attrs: bool) -> Any:
    axis %= x.ndim
    if not _needs_samples(x, [axis]):
        return NotImplemented
    if x.ndim == 1:
        return _sorted_line(op, x, **attrs)
    parts = []
    for point in np.ndindex(*x.shape[:axis], 1, *x.shape[axis + 1 :]):
        box = with_span(tuple([(at, at + 1) for at in point]), axis, 0, x.shape[axis])
        line = in_line([flat(piece) for _, piece in sliced(x, box).tiles()])
        for (span,), piece in _sorted_line(op, line, **attrs):
            shape = [piece.shape[0] if each == axis else 1 for each in range(x.ndim)]
            parts.append((with_span(box, axis, *span), reshaped(piece, *shape)))
    result = joined(parts)
    return reshard(result, plan.crew.split(result.spec, axis))


def _sorted_line(op: OpDef, x: Sharded, *, descending: bool, stable: bool) -> Any:
    (size,) = x.shape
    if not descending:
        return sample_sort(x, with_order=op is ARGSORT, stable=stable)[-1]
    # Sorting the reverse and reversing that keeps equal elements in their first order.
    x = run_of(x, 0, size - 1, size, -1)
    found = sample_sort(x, with_order=op is ARGSORT, stable=stable, step=-1)[-1]
    found = run_of(found, 0, size - 1, size, -1)
    return size - 1 - found if op is ARGSORT else found


def sample_sort(
    x: Sharded, *, with_order: bool, stable: bool = True, step: int = 1, in_runs: bool = False
) -> list[Sharded]:
    """Returns a vector sorted, and `with_order`, also the position that each value had.

    Args:
        step: -1 gives the least values to the last worker.
        in_runs: Whether each tile is sorted already.
    """
    plan, xp = x.plan, x.plan.xp
    target = plan.crew.split(TensorSpec(x.shape, int64) if with_order else x.spec, 0)
    tiles = x.tiles()
    splitters = spread([_splitters(x, target)], [piece.worker for _, piece in tiles])

    def dealt(piece: Piece) -> tuple[Piece, Piece]:
        """Returns a tile's values by share, or else their order, and where the splitters fall."""
        at = splitters[piece.worker]
        if not with_order and not in_runs:
            return plan.run(DEAL, piece, at)  # type: ignore[no-any-return]
        hand = piece
        if with_order:
            order = xp.argsort(piece, axis=0, descending=False, stable=stable)
            hand, piece = order.astype(_narrowest(piece.shape[0])), xp.take_rows(piece, order)
        sides = [xp.searchsorted(piece, at, side=side) for side in ("left", "right")]
        return hand, xp.stack(*sides, axis=0)

    def sent(tile: int, number: int, worker: int) -> list[Piece]:
        """Values are looked up only as they leave, so that no sorted copy of `x` is kept."""
        ((start, _),), piece = tiles[tile]
        run = cut(hands[tile], (edges[tile][number : number + 2],))
        if not with_order:
            return [plan.move(run, worker)]
        values = plan.move(xp.take_rows(piece, run), worker)
        return [values, plan.move(run.astype(_narrowest(x.shape[0])) + start, worker)]

    def merged(values: Piece, places: Piece | None = None) -> list[Piece]:
        if places is None:
            return [xp.sort(values, axis=0, descending=False, stable=stable)]
        order = xp.argsort(values, axis=0, descending=False, stable=True)  # which merges runs
        return [xp.take_rows(values, order), xp.take_rows(places, order).astype(int64)]

    hands, bounds = zip(*[dealt(piece) for _, piece in tiles], strict=True)
    edges = _edges(np.array(plan.read(*bounds)), target, [piece.shape[0] for _, piece in tiles])
    made: dict[int, list[Piece]] = {}
    for wave in waves((w, (number, w)) for number, (w,) in enumerate(target.owners[::step])):
        arrived = {
            number: [
                sent(tile, number, worker)
                for tile, own in enumerate(edges)
                if own[number] < own[number + 1]
            ]
            for number, worker in wave
        }
        for number, runs in arrived.items():
            if runs:
                made[number] = merged(*map(end_to_end, zip(*runs, strict=True)))
    return [in_line(pieces) for pieces in zip(*map(made.__getitem__, sorted(made)), strict=True)]


def _narrowest(length: int) -> DType:
    return int32 if length < 1 << 31 else int64


def _splitters(x: Sharded, target: Layout) -> Any:
    """Returns the values that a sample expects at the inner edges of `target`."""
    plan, (size,) = x.plan, x.shape
    wanted = max(_SAMPLES, _SAMPLES_TO_A_TILE * len(target.owners))

    def sample(piece: Piece) -> Any:
        # A stride near the golden section spreads evenly, and falls in step with no short period.
        (length,) = piece.shape
        count = min(length, math.ceil(wanted * length / size))
        strides = itertools.count(round(length * _GOLDEN))
        stride = next(each for each in strides if math.gcd(each, length) == 1)
        steps = span_on(plan, piece.worker, 0, count)
        return plan.xp.take_rows(piece, plan.xp.remainder(steps * stride, length))

    samples = reduce([sample(piece) for _, piece in x.tiles()], lambda *pair: end_to_end(pair))
    samples = plan.run(SORT, samples, axis=0, descending=False, stable=False)
    places = [edge * samples.shape[0] // size for edge in target.cuts[0][1:-1]]
    return end_to_end(
        [cut(samples, ((at, at + 1),)) for at in places] or [cut(samples, whole((0,)))]
    )


def _edges(bounds: Array, target: Layout, lengths: Sequence[int]) -> Any:
    """Returns where each tile is to be cut, given where its ties with each splitter start and stop.

    The ties are split to fill the shares, those of earlier tiles going first. So equal values keep
    their order, and don't pile up on one worker.
    """
    below, ties = bounds[:, 0], bounds[:, 1] - bounds[:, 0]
    room = np.array(target.cuts[0][1:-1], int64) - below.sum(0)
    inner = below + (room - (ties.cumsum(0) - ties)).clip(0, ties)
    return [(0, *own, length) for own, length in zip(inner.tolist(), lengths, strict=True)]


@algorithm(MEDIAN)
def median(
    plan: Builder, op: OpDef, x: Sharded, *, axis: Axes = None, keepdims: bool = False
) -> Any:
    axes = sorted(axes_of(x.shape, axis))
    if not _needs_samples(x, axes):
        return NotImplemented
    xp, length = plan.xp, math.prod([x.shape[each] for each in axes])
    others = [each for each in range(x.ndim) if each not in axes]
    rows = reshaped(permuted(x, [*axes, *others]), length, *[x.shape[each] for each in others])
    rows = xp.sort(rows, axis=0, descending=False, stable=False)
    spec: Any = op.infer(x.spec, axis=axis, keepdims=keepdims)
    low, high, greatest = (
        run_of(rows, 0, at, 1).astype(accumulator(inexact(x.dtype)))
        for at in ((length - 1) // 2, length // 2, length - 1)
    )
    middle = xp.where(xp.isnan(greatest), greatest, low if length % 2 else (low + high) / 2)
    return reshard(reshaped(middle.astype(spec.dtype), *spec.shape), plan.crew.layout_for(spec))
