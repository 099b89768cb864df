"""Loading rows by number. Each worker reads its own tiles from the file."""

from __future__ import annotations

from typing import Any

from farhand._sharding.builder import Builder, Sharded
from farhand._sharding.movement import take
from farhand._sharding.planning import algorithm
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.files import LOAD_ROWS


@algorithm(LOAD_ROWS, always=True)
def load_rows(plan: Builder, op: OpDef, numbers: Sharded, **attrs: Any) -> Sharded:
    spec: Any = op.infer(numbers.spec, **attrs)
    return Sharded.of(
        plan.crew.layout_for(spec),
        lambda box, w: plan.run(op, take(numbers, box[:1], w), on=w, **attrs | {"box": box[1:]}),
    )
