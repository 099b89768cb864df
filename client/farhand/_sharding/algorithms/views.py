"""Slices and other views. Each worker takes its own part of one, so nothing moves."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from farhand._sharding.algorithms.paths import follow, unfolded
from farhand._sharding.algorithms.tiling import zeros
from farhand._sharding.builder import Argument, Builder, Sharded
from farhand._sharding.combining import reduce, spread
from farhand._sharding.movement import cut, joined
from farhand._sharding.planning import algorithm
from farhand_core.ops import views
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.ops.gathers import checked_position
from farhand_core.ops.identities import AFTER
from farhand_core.ops.matrices import DIAGONAL
from farhand_core.specs import spec_of


@algorithm(views.GETITEM, views.PERMUTE_DIMS, views.COMPLEX_PART, DIAGONAL)
def view(plan: Builder, op: OpDef, x: Sharded, *positions: Argument, **attrs: Any) -> Any:
    """Raises `NoBox` for a reshape that has to move something."""
    spec: Any = op.result_specs([x.spec, *map(spec_of, positions)], attrs)
    if not spec.size:
        return zeros(plan, spec)
    parts = []
    for tile, copies in zip(x.layout.tiles, x.copies, strict=True):
        if own := follow(op, tile.box, x.shape, spec.shape, positions, attrs):
            parts += [
                (own.box, plan.run(op, p, *own.positions, **own.attrs)) for p in copies.values()
            ]
    return joined(parts)


@algorithm(views.STRIDED)
def strided(plan: Builder, op: OpDef, x: Sharded, first: Any, **attrs: Any) -> Any:
    if (steps := unfolded(x.shape, operator.index(first), **attrs)) is None:
        return NotImplemented
    for step, positions, own in steps:
        x = plan.apply(step, x, *positions, **own)
    return x


@algorithm(AFTER)
def after(plan: Builder, op: OpDef, x: Argument, y: Argument) -> Any:
    """Of `y`, only whether it has failed is passed round, in arrays that are empty."""
    if not isinstance(y, Sharded):
        return NotImplemented
    copies = list(y.copies[0].values())
    if y.ndim:
        nothing = ((0, 0),) * y.ndim
        copies = [cut(piece, nothing) for piece in copies]
        if y.layout.cut_axes:
            copies = [reduce([cut(piece, nothing) for _, piece in y.tiles()], plan.xp.after)]
    if isinstance(x, Sharded):
        tokens = spread(copies, x.layout.loads)
        return x.map(lambda _, piece: plan.run(op, piece, tokens[piece.worker]))
    return joined(((), plan.run(op, x, y)) for y in spread(copies, plan.crew.workers).values())


@algorithm(views.SELECT)
def select(plan: Builder, op: OpDef, x: Sharded, *positions: Argument, pattern: Any) -> Any:
    entries = [entry for entry in pattern if entry is not None]
    if all(axis >= len(entries) or entries[axis] == "all" for axis in x.layout.cut_axes):
        return NotImplemented
    numbers = as_numbers(plan, x.shape, positions, {"pattern": pattern})
    return plan.apply(views.GETITEM, x, *numbers, pattern=pattern, copy=False)


def as_numbers(
    plan: Builder, shape: Sequence[int], positions: Sequence[Argument], attrs: Attrs
) -> list[Argument]:
    """Waits for the positions of a `select` that are tensors, since they say who has the data."""
    entries = [entry for entry in attrs["pattern"] if entry is not None]
    axes = [axis for axis, entry in enumerate(entries) if views.takes_operand(entry)]
    values = iter(plan.read(*[x.tiles()[0][1] for x in positions if isinstance(x, Sharded)]))
    return [
        checked_position(int(next(values)), axis, shape[axis]) if isinstance(x, Sharded) else x
        for x, axis in zip(positions, axes, strict=True)
    ]
