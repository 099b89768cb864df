"""Variables. Each worker has one cell for its share, which is never cut or moved."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, cast

from farhand._sharding.algorithms.paths import NoBox
from farhand._sharding.algorithms.tiling import end_to_end, flat, reshaped, shares
from farhand._sharding.algorithms.writes import Write, local_writes
from farhand._sharding.builder import Argument, Builder, Piece, Sharded
from farhand._sharding.divisions import Work
from farhand._sharding.layouts import Box, Layout, corner_of, shape_of, whole, with_span
from farhand._sharding.movement import Want, cut, joined, redistributed, reshard, take_all
from farhand._sharding.planning import algorithm
from farhand_core.dtypes import bool_, int64
from farhand_core.errors import UnsupportedError
from farhand_core.ops import optimizers, views
from farhand_core.ops import variables as ops
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.gathers import GATHER, SCATTER
from farhand_core.ops.identities import AFTER
from farhand_core.specs import spec_of

# For an update that may name rows, the positions of their values and of their numbers.
_ROWS = {
    ops.SCATTER_ADD: (2, 1),
    optimizers.SGD_STEP: (1, 4),
    optimizers.MOMENTUM_STEP: (2, 6),
    optimizers.ADAM_STEP: (4, 10),
}

_NO_WRITE = Write([False], (("getitem", (("pattern", ((0, 0, 1),)), ("copy", False)), 0),))


@algorithm(ops.CREATE, always=True)
def create(plan: Builder, op: OpDef, x: Sharded, *, shared_name: str | None) -> Sharded:
    if shared_name is not None:
        raise UnsupportedError("a variable on a mesh can't be shared; put it on one worker")
    layout = x.layout.coarsened()
    if any(any(slots.values()) for slots in layout.slots) or len(layout.loads) < len(
        plan.crew.workers
    ):
        layout = plan.crew.layout_for(x.spec).coarsened()
    return redistributed(x, layout).map(lambda _, piece: plan.run(op, piece, shared_name=None))


@algorithm(ops.READ, ops.SLOT, always=True)
def cell_by_cell(plan: Builder, op: OpDef, cell: Sharded, **attrs: Any) -> Sharded:
    is_scalar = attrs.get("scalar")
    return joined((() if is_scalar else box, plan.run(op, piece, **attrs)) for box, piece in cell)


@algorithm(ops.READ_ROWS, always=True)
def read_rows(plan: Builder, op: OpDef, cell: Sharded, indices: Argument) -> Any:
    return plan.apply("take_rows", plan.apply(ops.READ, cell), indices)


@algorithm(ops.DELETE, always=True)
def delete(plan: Builder, op: OpDef, cell: Sharded) -> Sharded:
    return _done(cell, [plan.run(op, piece) for _, piece in cell])


@algorithm(ops.ASSIGN, ops.ASSIGN_ADD, ops.ASSIGN_SUB, *_ROWS, always=True)
def update(plan: Builder, op: OpDef, cell: Sharded, *others: Argument, **attrs: Any) -> Sharded:
    operands = [cell, *others]
    specs = list(map(spec_of, operands))
    labels: Any = op.axis_labels(specs, attrs)
    roles = Work(plan, operands, [op.infer(*specs, **attrs)], labels)  # type: ignore[list-item]
    rows, numbers = _ROWS.get(op, (0, len(operands)))
    is_sparse = numbers < len(operands)

    def part(position: int, box: Box) -> Box:
        if specs[position].shape == cell.shape and not (is_sparse and position in (rows, numbers)):
            return box
        spans = dict(zip(roles.operands[0].axes, box, strict=True))
        return roles.operands[position].box(spans)  # type: ignore[arg-type]

    is_shared_out = is_sparse and 0 in cell.layout.cut_axes
    if is_shared_out and specs[numbers].size > 1 and plan.crew.is_large(specs[rows]):
        routed = _delivered(cell, cast(Sharded, operands[rows]), cast(Sharded, operands[numbers]))
        operands[rows] = operands[numbers] = 0
        calls = _brought(cell, operands, part)
        for given, own in zip(calls, routed, strict=True):
            given[rows], given[numbers] = own
        return _done(cell, [plan.run(op, *given, **attrs) for given in calls])
    calls = _brought(cell, operands, part)
    if is_shared_out:
        for (box, piece), given in zip(cell, calls, strict=True):
            given[rows], given[numbers] = _own_rows(
                cell, box, piece.worker, given[rows], given[numbers]
            )
    return _done(cell, [plan.run(op, *given, **attrs) for given in calls])


def _delivered(cell: Sharded, rows: Sharded, numbers: Sharded) -> list[tuple[Piece, Piece]]:
    """Sends each cell only its own rows and their numbers. Nobody waits to hear how many."""
    plan, width = cell.plan, cell.shape[1:]
    rows = plan.xp.broadcast_to(rows, shape=numbers.shape + width)
    rows = reshaped(rows, numbers.spec.size, *width)
    layout = shares(plan, rows.spec)
    rows = reshard(rows, Layout((*layout.cuts, *whole(width)), layout.owners))
    sources = list(zip(rows.tiles(), reshard(flat(numbers), layout).tiles(), strict=True))

    def sent(box: Box, worker: int) -> list[list[Piece]]:
        parts = []
        for (_, values), (_, own) in sources:
            lane = cut(values, with_span(box, 0, 0, values.shape[0]))
            parts.append(
                [plan.move(x, worker) for x in _own_rows(cell, box, own.worker, lane, own)]
            )
        return parts

    arrived = [sent(box, piece.worker) for box, piece in cell]
    return [(end_to_end([a for a, _ in x]), end_to_end([b for _, b in x])) for x in arrived]


def _own_rows(cell: Sharded, box: Box, worker: int, rows: Any, numbers: Any) -> tuple[Any, Any]:
    """Returns the rows of an update that are in one cell, and their numbers there."""
    plan, size, shape = cell.plan, cell.shape[0], shape_of(box)
    if not isinstance(numbers, Piece):
        numbers = plan.run("full", numbers, on=worker, shape=(), dtype=int64)
    # A lookup in the whole length, which takes no memory, raises as one device would.
    every = plan.run(
        "broadcast_to", plan.run("full", 0, on=worker, shape=(), dtype=bool_), shape=(size,)
    )
    numbers = plan.run(AFTER, numbers, plan.run("take_rows", every, numbers)).astype(int64)
    numbers = plan.run("remainder", numbers, size) - corner_of(box)[0]
    is_own = (numbers >= 0) & (numbers < shape[0])
    if isinstance(rows, Piece):
        rows = plan.run("broadcast_to", rows, shape=numbers.shape + shape[1:])
        rows = plan.run(GATHER, rows, is_own, pattern=("index",))
    return rows, plan.run(GATHER, numbers, is_own, pattern=("index",))


@algorithm(ops.APPLY, ops.APPLY_AT, always=True)
def apply(plan: Builder, update: OpDef, cell: Sharded, /, *operands: Argument, **attrs: Any) -> Any:
    if not cell.layout.cut_axes:
        given = [cell, *operands]
        calls = _brought(cell, given, lambda position, _: whole(spec_of(given[position]).shape))
        return _done(cell, [plan.run(update, *call, **attrs) for call in calls])
    if attrs["op"] == views.ASSIGN.name:
        with contextlib.suppress(NoBox):
            if writes := local_writes(
                cell, operands[0], operands[1:], dict(attrs["attrs"])["path"]
            ):
                done = []
                for _, piece in cell:  # all take part, so that all skip what follows a failure
                    given, path = writes.get(piece, _NO_WRITE)
                    done.append(
                        plan.run(update, piece, *given, op=attrs["op"], attrs=(("path", path),))
                    )
                return _done(cell, done)
    old = plan.apply(ops.READ, cell)
    if update is ops.APPLY:
        new = plan.apply(attrs["op"], old, *operands, **dict(attrs["attrs"]))
    else:
        (value, *place), path, pattern = operands, attrs["path"], attrs["pattern"]
        part = old
        for op, positions, own in views.steps(path, place):
            part = plan.apply(op, part, *positions, **own)
        part = plan.apply(GATHER, part, *place[views.path_operands(path) :], pattern=pattern)
        changed = plan.apply(attrs["op"], part, value)
        new = plan.apply(
            SCATTER, old, changed, *place, path=path, pattern=pattern, accumulate=False
        )
    return plan.apply(ops.ASSIGN, cell, new.astype(cell.dtype))


def _brought(cell: Sharded, operands: Sequence[Argument], part: Any) -> list[list[Any]]:
    """Returns the operands for each piece of a cell. `part(position, box)` is the box of one."""
    tensors = [(position, x) for position, x in enumerate(operands) if isinstance(x, Sharded)]
    wants = [Want(x, part(at, box), piece.worker) for box, piece in cell for at, x in tensors]
    taken = iter(take_all(wants))
    return [[next(taken) if isinstance(x, Sharded) else x for x in operands] for _ in cell]


def _done(cell: Sharded, results: Sequence[Piece]) -> Sharded:
    cell.plan.commit(results, cell)
    return joined((whole(piece.shape), piece) for piece in results)
