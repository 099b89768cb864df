"""Ops that join, shift and extend tensors along a split axis. Only the edges of shards move."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from farhand._sharding.algorithms.slabs import between
from farhand._sharding.algorithms.tiling import flat, is_cut_along, reshaped, run_of, zeros
from farhand._sharding.builder import Argument, Builder, Sharded
from farhand._sharding.layouts import Box, Layout, Owners, corner_of, shape_of, whole, with_span
from farhand._sharding.movement import joined, redistributed, reshard
from farhand._sharding.planning import algorithm
from farhand_core.ops import manipulation as ops
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.cumulative import DIFF
from farhand_core.ops.views import BROADCAST_TO, RESHAPE
from farhand_core.specs import spec_of


@algorithm(ops.CONCAT)
def concat(plan: Builder, op: OpDef, *parts: Sharded, axis: int) -> Any:
    """Each part stays where it is. One that is replicated joins its neighbour's shard."""
    spec: Any = op.infer(*map(spec_of, parts), axis=axis)
    axis %= spec.ndim
    leader = max(parts, key=lambda x: x.spec.size).layout
    if not spec.size or (leader.cut_axes and axis not in leader.cut_axes):
        return NotImplemented
    x = _end_to_end([part.astype(spec.dtype) for part in parts], axis)
    cuts = [*leader.cuts[:axis], x.layout.cuts[axis], *leader.cuts[axis + 1 :]]
    layout = _without_replicas(x.layout.with_cuts(cuts), axis, plan.crew.workers)
    if plan.crew.is_large(spec) and plan.crew.is_lopsided(spec, layout):
        return redistributed(x, plan.crew.layout_for(spec))
    return reshard(x, layout.coarsened(plan.crew.tile_size(spec)))


def _end_to_end(parts: Sequence[Sharded], axis: int) -> Sharded:
    pieces, start = [], 0
    for part in parts:
        pieces += [(with_span(b, axis, *(start + edge for edge in b[axis])), p) for b, p in part]
        start += part.shape[axis]
    return joined(pieces)


def _without_replicas(layout: Layout, axis: int, everyone: Owners) -> Layout:
    """Gives each replicated tile to the owners of the nearest along `axis` that is not."""

    def owners(box: Box) -> Owners:
        if (own := layout.owners_at(corner_of(box))) != everyone:
            return own
        line = [
            layout.tiles[n] for n in layout.meeting(with_span(box, axis, 0, layout.shape[axis]))
        ]
        placed = [tile for tile in line if tile.owners != everyone]
        start, stop = box[axis]

        def distance(tile: Any) -> int:
            return max(tile.box[axis][0] - stop, start - tile.box[axis][1])  # type: ignore[no-any-return]

        return min(placed, key=distance).owners if placed else own

    return Layout.of(layout.cuts, owners)


@algorithm(ops.ROLL)
def roll(plan: Builder, op: OpDef, x: Sharded, *shifts: Any, axes: Any) -> Any:
    if not x.spec.size:
        return x
    if axes is None:
        return reshaped(plan.apply(op, flat(x), *shifts, axes=(0,)), *x.shape)
    if not is_cut_along(x, [axis % x.ndim for axis in axes]):
        return NotImplemented
    rolled = x
    for axis, shift in zip(axes, shifts, strict=True):
        axis %= x.ndim
        size = x.shape[axis]
        if edge := -operator.index(shift) % size:
            rolled = _end_to_end(
                [between(rolled, axis, edge, size), between(rolled, axis, 0, edge)], axis
            )
    return reshard(rolled, x.layout)


@algorithm(DIFF)
def diff(plan: Builder, op: OpDef, x: Sharded, *, axis: int, n: int) -> Any:
    axis %= x.ndim
    if axis not in x.layout.cut_axes:
        return NotImplemented
    if n >= x.shape[axis] or not x.spec.size:
        return zeros(plan, op.infer(x.spec, axis=axis, n=n))
    for size in range(x.shape[axis], x.shape[axis] - n, -1):
        pair = between(x, axis, 1, size), between(x, axis, 0, size - 1)
        x = plan.apply("not_equal" if x.dtype.kind == "b" else "subtract", *pair)
    return x


@algorithm(ops.PAD)
def pad(plan: Builder, op: OpDef, x: Sharded, fill: Argument, *, widths: Any, mode: str) -> Any:
    """Pads the axes that are whole tile by tile, and joins a border to each end of the others."""
    split = [axis for axis in x.layout.cut_axes if any(widths[axis])]
    is_wrapping = mode not in ("constant", "edge") and any(
        max(widths[a]) >= x.shape[a] for a in split
    )
    if not split or is_wrapping or not x.spec.size:
        return NotImplemented
    others = tuple([(0, 0) if axis in split else pair for axis, pair in enumerate(widths)])
    if any(map(any, others)):
        x = plan.apply(op, x, fill, widths=others, mode=mode)
    for axis in split:
        before, after = (
            [_border(x, fill, axis, width, mode, is_end)] if width else []
            for is_end, width in enumerate(widths[axis])
        )
        x = plan.apply(ops.CONCAT, *before, x, *after, axis=axis)
    return x


def _border(x: Sharded, fill: Argument, axis: int, width: int, mode: str, is_end: int) -> Any:
    size, shape = x.shape[axis], shape_of(with_span(whole(x.shape), axis, 0, width))
    if mode in ("constant", "edge"):
        edge = between(x, axis, is_end * (size - 1), is_end * (size - 1) + 1)
        if mode == "constant":
            edge = x.plan.apply("full_like", edge, fill, dtype=x.dtype)
        return x.plan.apply(BROADCAST_TO, edge, shape=shape)
    if mode == "wrap":
        return between(x, axis, 0, width) if is_end else between(x, axis, size - width, size)
    skipped = mode == "reflect"
    first = size - 1 - skipped if is_end else width - 1 + skipped
    return run_of(x, axis, first, width, -1)


@algorithm(ops.TILE)
def tile(plan: Builder, op: OpDef, x: Any, *, repetitions: tuple[int, ...]) -> Any:
    """Spells the copies out as new axes, which broadcast, and merges those into the old."""
    spec: Any = op.infer(spec_of(x), repetitions=repetitions)
    if not isinstance(x, Sharded) or not spec.size:
        return NotImplemented
    shape = (1,) * (spec.ndim - x.ndim) + x.shape
    return _stretched(x, [(1, size) for size in shape], list(zip(repetitions, shape, strict=True)))


@algorithm(ops.REPEAT)
def repeat(plan: Builder, op: OpDef, x: Sharded, counts: Argument, *, axis: int, total: int) -> Any:
    if not total or not x.spec.size or isinstance(counts, Sharded):
        return NotImplemented
    axis %= x.ndim
    if operator.index(counts) * x.shape[axis] != total:  # type: ignore[arg-type]
        return NotImplemented  # so that the kernel says what is wrong
    stretched = [(size, total // size if each == axis else 1) for each, size in enumerate(x.shape)]
    return _stretched(x, [(size, 1) for size in x.shape], stretched)


def _stretched(x: Sharded, old: list[tuple[int, int]], new: list[tuple[int, int]]) -> Any:
    """Makes two axes of each of `x`, broadcasts them from `old` to `new`, and merges them again."""
    kept = [pair for pair in zip(sum(old, ()), sum(new, ()), strict=True) if pair[1] > 1]
    x = x.plan.apply(RESHAPE, x, shape=tuple([size for size, _ in kept]))
    x = x.plan.apply(BROADCAST_TO, x, shape=tuple([size for _, size in kept]))
    return x.plan.apply(RESHAPE, x, shape=tuple([a * b for a, b in new]))
