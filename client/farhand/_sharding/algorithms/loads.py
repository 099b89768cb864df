"""Loading rows by number. Each worker reads its own tiles from the file."""

from __future__ import annotations

from typing import Any

from farhand._sharding.builder import Builder, Sharded
from farhand._sharding.layouts import Layout
from farhand._sharding.movement import reshard, take
from farhand._sharding.planning import algorithm
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.files import LOAD_ROWS


@algorithm(LOAD_ROWS, always=True)
def load_rows(plan: Builder, op: OpDef, numbers: Sharded, **attrs: Any) -> Sharded:
    """One owner of a tile reads it. Copies that were read at different times could differ."""
    spec: Any = op.infer(numbers.spec, **attrs)
    layout = plan.crew.layout_for(spec)
    loaded = Sharded.of(
        Layout(layout.cuts, tuple([owners[:1] for owners in layout.owners])),
        lambda box, w: plan.run(op, take(numbers, box[:1], w), on=w, **attrs | {"box": box[1:]}),
    )
    return reshard(loaded, layout)
