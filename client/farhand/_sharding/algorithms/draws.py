"""Shuffles, and draws whose parameters are sharded. Both give the numbers of one device."""

from __future__ import annotations

import math
import operator
from typing import Any

from farhand._sharding.algorithms.creation import everywhere
from farhand._sharding.algorithms.tiling import flat, reshaped
from farhand._sharding.builder import Argument, Builder, Sharded
from farhand._sharding.layouts import Box, Layout, cuts_at, shape_of
from farhand._sharding.movement import reshard
from farhand._sharding.planning import algorithm
from farhand_core.dtypes import int64
from farhand_core.ops import random
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.base.shuffles import MAX_COUNT
from farhand_core.specs import TensorSpec, spec_of


@algorithm(random.PERMUTATION, random.SAMPLE)
def shuffle(plan: Builder, op: OpDef, *operands: Any, shape: Any, **attrs: Any) -> Any:
    is_too_sparse = any(
        isinstance(n, Sharded) or operator.index(n) > MAX_COUNT for n in operands[2:]
    )
    if "part" in attrs or is_too_sparse:
        return NotImplemented
    given, size = everywhere(plan, operands), math.prod(shape)
    line = Sharded.of(
        plan.crew.layout_for(TensorSpec((size,), attrs["dtype"])),
        lambda box, w: plan.run(op, *given[w], on=w, shape=(size,), part=box[0], **attrs),
    )
    return reshaped(line, *shape)


@algorithm(random.ROW_ORDER)
def row_order(plan: Builder, op: OpDef, key: Argument, number: Argument, x: Sharded) -> Any:
    return plan.apply(random.PERMUTATION, key, number, shape=x.shape[:1], dtype=int64)


@algorithm(random.DISTRIBUTED)
def by_blocks(plan: Builder, op: OpDef, *operands: Any, shape: Any, **attrs: Any) -> Any:
    """What a generator gives an element depends on the parameters before it in its block."""
    size = math.prod(shape)
    if size <= random.BLOCK or "whole" in attrs or not any(spec_of(x).ndim for x in operands):
        return NotImplemented
    even = plan.crew.split(TensorSpec((size,), int64), 0)
    cuts = cuts_at([round(edge / random.BLOCK) * random.BLOCK for edge in even.cuts[0][:-1]], size)
    layout = Layout.of([cuts], lambda box: even.owners_at([sum(box[0]) // 2]))
    lines = {
        number: reshard(flat(plan.xp.broadcast_to(x, shape=shape)), layout)
        for number, x in enumerate(operands)
        if spec_of(x).ndim
    }
    given = everywhere(plan, [0 if n in lines else x for n, x in enumerate(operands)])

    def tile(box: Box, worker: int) -> Any:
        (place,) = layout.meeting(box)
        own = [
            lines[n].copies[place][worker] if n in lines else x for n, x in enumerate(given[worker])
        ]
        return plan.run(op, *own, shape=shape_of(box), whole=(size,), start=box[0][:1], **attrs)

    return reshaped(Sharded.of(layout, tile), *shape)
