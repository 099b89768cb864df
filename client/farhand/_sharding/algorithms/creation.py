"""Ops whose values depend on their positions. Each tile is made where it will live."""

from __future__ import annotations

import operator
from typing import Any

from farhand._sharding.builder import Argument, Builder, Piece, Sharded
from farhand._sharding.layouts import Box, Layout, corner_of, shape_of, whole
from farhand._sharding.movement import Want, redistributed, take, take_all
from farhand._sharding.planning import algorithm
from farhand._sharding.steps import Number
from farhand_core.ops import creation, random
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.copies import RESHARD
from farhand_core.ops.matrices import ON_DIAGONAL
from farhand_core.specs import spec_of


@algorithm(RESHARD, always=True)
def as_named(plan: Builder, op: OpDef, x: Sharded, *, names: Any) -> Sharded:
    gathered = plan.gathered
    result = redistributed(x, plan.crew.named(x.spec, names))
    plan.gathered = gathered  # the user has asked for this one
    return result


@algorithm(random.UNIFORM, random.NORMAL, random.INTEGERS, random.DISTRIBUTED)
def draw(plan: Builder, op: OpDef, *operands: Argument, **attrs: Any) -> Any:
    if any(spec_of(x).ndim for x in operands) or "whole" in attrs:
        return NotImplemented
    layout = _new_layout(plan, op, operands, attrs)
    given = everywhere(plan, operands)

    def tile(box: Box, worker: int) -> Any:
        place = {"shape": shape_of(box), "whole": layout.shape, "start": corner_of(box)}
        return plan.run(op, *given[worker], on=worker, **attrs | place)

    return Sharded.of(layout, tile)


@algorithm(random.UNIFORM_LIKE)
def draw_like(plan: Builder, op: OpDef, key: Any, number: Any, x: Sharded, **attrs: Any) -> Sharded:
    given = everywhere(plan, [key, number])
    return x.map(
        lambda box, piece: plan.run(
            op, *given[piece.worker], piece, whole=x.shape, start=corner_of(box), **attrs
        )
    )


@algorithm(creation.ARANGE, creation.LINSPACE)
def count(plan: Builder, op: OpDef, *bounds: Argument, **attrs: Any) -> Sharded:
    given = everywhere(plan, bounds)
    return Sharded.of(
        _new_layout(plan, op, bounds, attrs),
        lambda box, worker: plan.run(op, *given[worker], on=worker, **attrs, part=box[0]),
    )


@algorithm(creation.EYE)
def eye(plan: Builder, op: OpDef, k: Number | int, **attrs: Any) -> Sharded:
    def tile(box: Box, worker: int) -> Any:
        sizes = dict(zip(("rows", "columns"), shape_of(box), strict=True))
        return plan.run(op, _diagonal_in(box, k), on=worker, **attrs | sizes)

    return Sharded.of(_new_layout(plan, op, [k], attrs), tile)


@algorithm(creation.TRIL, creation.TRIU)
def triangle(plan: Builder, op: OpDef, x: Sharded, k: Number | int) -> Sharded:
    return x.map(lambda box, piece: plan.run(op, piece, _diagonal_in(box, k)))


@algorithm(ON_DIAGONAL)
def on_diagonal(plan: Builder, op: OpDef, x: Sharded, *, offset: int, size: Any) -> Any:
    if x.layout.cut_axes and x.ndim - 1 not in x.layout.cut_axes:
        return NotImplemented

    def tile(box: Box, worker: int) -> Any:
        start, stop = diagonal_span(box, offset)
        if start >= stop:
            return plan.run(creation.FULL, 0, on=worker, shape=shape_of(box), dtype=x.dtype)
        part = take(x, (*box[:-2], (start, stop)), worker)
        return plan.run(op, part, offset=_diagonal_in(box, offset), size=shape_of(box)[-2:])

    return Sharded.of(_new_layout(plan, op, [x], {"offset": offset, "size": size}), tile)


def diagonal_span(box: Box, offset: int) -> tuple[int, int]:
    """Returns the positions along a diagonal that lie in a box, which may be less than none."""
    (top, bottom), (left, right) = box[-2:]
    row, column = max(-offset, 0), max(offset, 0)
    return max(top - row, left - column, 0), min(bottom - row, right - column)


def _diagonal_in(box: Box, k: Number | int) -> int:
    """Returns the number that a diagonal of the whole has in a box."""
    return operator.index(k) + box[-2][0] - box[-1][0]


def _new_layout(plan: Builder, op: OpDef, operands: Any, attrs: dict[str, Any]) -> Layout:
    spec: Any = op.result_specs(list(map(spec_of, operands)), attrs)
    return plan.crew.layout_for(spec)


def everywhere(plan: Builder, operands: Any) -> list[list[Piece | Number]]:
    """Returns small operands whole, for each worker."""
    workers = plan.crew.workers
    columns = [
        take_all([Want(x, whole(x.shape), w) for w in workers])
        if isinstance(x, Sharded)
        else [x] * len(workers)
        for x in operands
    ]
    return [[column[worker] for column in columns] for worker in workers]
