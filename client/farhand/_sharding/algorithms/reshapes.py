"""`reshape`, which moves only the elements that change owner."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from farhand._sharding.algorithms.paths import NoBox, groups, reshaped
from farhand._sharding.algorithms.views import view
from farhand._sharding.builder import Builder, Sharded
from farhand._sharding.layouts import Layout, Shape, cuts_at, even_edges, whole
from farhand._sharding.movement import reshard
from farhand._sharding.planning import algorithm
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.views import RESHAPE

_MAX_RUNS = 16  # that one tile is cut into, so that it can stay where it is


@algorithm(RESHAPE)
def reshape(plan: Builder, op: OpDef, x: Sharded, *, shape: Any) -> Any:
    """Goes by way of the shape that has one axis for each group of axes that mix."""
    with contextlib.suppress(NoBox):
        return view(plan, op, x, shape=shape)
    shape = op.infer(x.spec, shape=shape).shape  # type: ignore[union-attr]
    old, new = zip(*groups(x.shape, shape), strict=True)
    merged = tuple([math.prod([x.shape[axis] for axis in axes]) for axes in old])
    flat = view(plan, op, reshard(x, _in_runs(x, old, merged)), shape=merged)
    layout = _unflattened(flat.layout, shape, new)
    runs = {reshaped(box, shape, merged): owners for box, owners in layout.tiles}
    cuts = [cuts_at([run[axis][0] for run in runs], size) for axis, size in enumerate(merged)]
    return view(plan, op, reshard(flat, Layout.of(cuts, runs.__getitem__)), shape=shape)


def _in_runs(x: Sharded, old: Sequence[Sequence[int]], merged: Shape) -> Layout:
    """Returns a layout in which each tile has one run of the elements of each group."""
    layout, crew = x.layout, x.plan.crew
    for number, axes in enumerate(old):
        last = max(set(axes) & set(layout.cut_axes), default=-1)
        leading = [axis for axis in axes if axis < last]
        if math.prod([x.shape[axis] for axis in leading]) > _MAX_RUNS:
            edges = even_edges(0, merged[number], len(crew.workers))
            even = Layout.along(merged, number, edges, crew.workers)
            return _unflattened(even.subdivided(number, crew.tile_size(x.spec)), x.shape, old)
        for axis in leading:
            layout = layout.refined(axis, range(x.shape[axis]))
    return layout


def _unflattened(flat: Layout, shape: Shape, axes: Sequence[Sequence[int]]) -> Layout:
    """Returns a layout of `shape` whose tiles are runs, with their borders near those of `flat`."""
    cuts: list[Any] = list(whole(shape))
    for edges, group in zip(flat.cuts, axes, strict=True):
        inner = edges[-1]
        for axis in group if len(edges) > 2 else ():
            inner //= shape[axis]
            if edges[-1] // inner >= len(edges) - 1:
                nearest = [(2 * edge + inner) // (2 * inner) % shape[axis] for edge in edges]
                cuts[axis] = cuts_at(nearest, shape[axis])
                break
            cuts[axis] = tuple(range(shape[axis] + 1))
    return Layout.of(
        cuts,
        lambda box: flat.owners_at([(a + b) // 2 for a, b in reshaped(box, shape, flat.shape)]),
    )
