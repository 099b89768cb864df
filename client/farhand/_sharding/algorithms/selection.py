"""Top-k along a split axis. Each tile names its own best, and only those meet."""

from __future__ import annotations

import itertools
from typing import Any

from farhand._sharding.algorithms.tiling import is_cut_along
from farhand._sharding.builder import Builder, Sharded
from farhand._sharding.layouts import with_span
from farhand._sharding.movement import joined, reshard
from farhand._sharding.planning import algorithm, generically
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.selection import TOP_POSITIONS


@algorithm(TOP_POSITIONS)
def top(plan: Builder, op: OpDef, x: Sharded, *, k: int, axis: int, largest: bool) -> Any:
    axis %= x.ndim
    if not k or not x.spec.size or not is_cut_along(x, [axis]):
        return NotImplemented
    edges = x.layout.cuts[axis]
    lengths = [min(k, stop - start) for start, stop in itertools.pairwise(edges)]
    values, positions = [], []
    for box, piece in x.tiles():
        number = edges.index(box[axis][0])
        own = plan.run(op, piece, k=lengths[number], axis=axis, largest=largest)
        place = with_span(box, axis, sum(lengths[:number]), sum(lengths[: number + 1]))
        values.append((place, plan.run("take_along_axis", piece, own, axis=axis)))
        positions.append((place, own + box[axis][0]))
    best, places = joined(values), joined(positions)
    layout = best.layout.with_cuts(
        [(0, sum(lengths)) if n == axis else cuts for n, cuts in enumerate(best.layout.cuts)]
    )
    chosen = generically(plan, op, reshard(best, layout), k=k, axis=axis, largest=largest)
    return plan.apply("take_along_axis", reshard(places, layout), chosen, axis=axis)
