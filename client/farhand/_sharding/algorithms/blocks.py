"""A user's function, run on slabs of rows that borrow the edges of their neighbours."""

from __future__ import annotations

from typing import Any

from farhand._sharding.algorithms.slabs import in_turn, slabs
from farhand._sharding.builder import Builder, Sharded
from farhand._sharding.layouts import shape_of, whole, with_span
from farhand._sharding.movement import Want, joined
from farhand._sharding.planning import algorithm
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.blocks import MAP_BLOCKS


@algorithm(MAP_BLOCKS)
def by_slabs(plan: Builder, op: OpDef, *operands: Sharded, **attrs: Any) -> Any:
    shape, overlap = attrs["shape"], attrs["overlap"]
    if not shape[0] or attrs["skip"]:
        return NotImplemented
    leader = max(operands, key=lambda x: (bool(x.layout.cut_axes), x.spec.nbytes))
    tiles = [(*box[0], worker) for box, (worker, *_) in slabs(leader, 0).tiles]
    reaches = [(max(0, start - overlap), min(shape[0], stop + overlap)) for start, stop, _ in tiles]
    jobs = [
        [Want(x, with_span(whole(x.shape), 0, *reach), worker) for x in operands]
        for reach, (*_, worker) in zip(reaches, tiles, strict=True)
    ]
    made = []
    for number, pieces in in_turn(jobs):
        start, stop, _ = tiles[number]
        box = with_span(whole(shape), 0, start, stop)
        own: Any = attrs | {"shape": shape_of(box), "skip": start - reaches[number][0]}
        made.append((box, plan.run(op, *pieces, **own)))
    return joined(made)
