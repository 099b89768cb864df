"""Writing through a view. Only the tiles that the view reaches are touched."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from farhand._sharding.algorithms.paths import NoBox, follow, unfolded
from farhand._sharding.algorithms.tiling import broadcast_box
from farhand._sharding.algorithms.views import as_numbers
from farhand._sharding.builder import Argument, Builder, Piece, Sharded, WouldWaitError
from farhand._sharding.layouts import Box, Shape
from farhand._sharding.movement import Want, take_all
from farhand._sharding.planning import algorithm, generically
from farhand._tensor.layouts import can_reshape, layout, offset
from farhand_core.ops import views
from farhand_core.ops.base.labels import WHOLE
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.ops.views import Path
from farhand_core.specs import TensorSpec, spec_of


class _Step(NamedTuple):
    op: OpDef
    positions: Sequence[Any]
    attrs: Attrs
    old: Shape
    new: Shape


class Write(NamedTuple):
    """What `assign` takes on one piece: the value and the positions, and the path."""

    operands: list[Any]
    path: Path


@algorithm(views.ASSIGN)
def assign(
    plan: Builder, op: OpDef, x: Sharded, value: Argument, *positions: Argument, path: Path
) -> Any:
    try:
        steps = _steps(plan, x, positions, path)
    except WouldWaitError:  # for a position, which needs no look if every tile has it
        labels: Any = op.axis_labels(list(map(spec_of, (x, value, *positions))), {"path": path})
        if any(labels.operands[0][axis] is WHOLE for axis in x.layout.cut_axes):
            raise
        return NotImplemented
    except IndexError:
        if isinstance(value, Sharded):  # in `x[i] += y` it has failed already, which is one error
            plan.measure(*[piece for _, piece in value.tiles()])
        raise
    return _assigned(x, value, steps)


def _assigned(x: Sharded, value: Argument, steps: list[_Step]) -> Sharded:
    try:
        writes = _writes(x, value, steps)
    except NoBox:
        if shorter := _without_reshapes(x, steps):
            return _assigned(x, value, _steps(x.plan, x, shorter[1], shorter[0]))
        result: Sharded = _by_way_of_views(x, value, steps)
        return result

    def written(box: Box, piece: Piece) -> Any:
        write = writes.get(piece)
        return x.plan.run(views.ASSIGN, piece, *write.operands, path=write.path) if write else piece

    return x.map(written)


def local_writes(
    x: Sharded, value: Argument, positions: Sequence[Argument], path: Path
) -> dict[Piece, Write]:
    """Returns the part of a write that falls on each piece. Raises `NoBox` if tiles must move."""
    return _writes(x, value, _steps(x.plan, x, positions, path))


def _steps(plan: Builder, x: Sharded, positions: Sequence[Argument], path: Path) -> list[_Step]:
    steps, spec, waiting = [], x.spec, list(views.steps(path, positions))
    while waiting:
        op, own, attrs = waiting.pop(0)
        if op is views.STRIDED and (plain := unfolded(spec.shape, operator.index(own[0]), **attrs)):
            (op, own, attrs), *waiting = *plain, *waiting
        if op is views.SELECT:
            op, own = views.GETITEM, as_numbers(plan, spec.shape, own, attrs)
            attrs["copy"] = False
        view: Any = op.infer(spec, *map(spec_of, own), **attrs)
        steps.append(_Step(op, own, attrs, spec.shape, view.shape))
        spec = view
    return steps


def _writes(x: Sharded, value: Argument, steps: Sequence[_Step]) -> dict[Piece, Write]:
    target = steps[-1].new if steps else x.shape
    found: dict[Piece, tuple[Box, list[_Step]]] = {}
    for tile, copies in zip(x.layout.tiles, x.copies, strict=True):
        if 0 not in target and (reached := _reached(tile.box, steps)):
            if not _is_view(copies[tile.owners[0]].spec, reached[1]):
                raise NoBox
            found |= dict.fromkeys(copies.values(), reached)
    values: Sequence[Any] = [value] * len(found)
    if isinstance(value, Sharded):
        values = take_all(
            [
                Want(value, broadcast_box(value.shape, box), p.worker)
                for p, (box, _) in found.items()
            ]
        )
    writes = {}
    for (piece, (_, own)), part in zip(found.items(), values, strict=True):
        path, positions = _path(own)
        writes[piece] = Write([part, *positions], path)
    return writes


def _reached(box: Box, steps: Sequence[_Step]) -> tuple[Box, list[_Step]] | None:
    """Returns the box of the view that a tile has, and the steps that lead there in the tile."""
    own = []
    for step in steps:
        if not (followed := follow(step.op, box, step.old, step.new, step.positions, step.attrs)):
            return None
        own.append(step._replace(positions=followed.positions, attrs=followed.attrs))
        box = followed.box
    return box, own


def _path(steps: Sequence[_Step]) -> tuple[Path, list[Any]]:
    path = tuple([(x.op.name, tuple(x.attrs.items()), len(x.positions)) for x in steps])
    return path, [position for step in steps for position in step.positions]


def _without_reshapes(x: Sharded, steps: Sequence[_Step]) -> tuple[Path, list[Any]] | None:
    """Returns a path that only slices `x` itself, if that reaches the same elements."""
    if any(one.op in (views.COMPLEX_PART, views.STRIDED) for one in steps) or not _is_view(
        x.spec, steps
    ):
        return None
    path, positions = _path(steps)
    view: Any = layout(x.spec, path, list(map(operator.index, positions)))
    strides = tuple([stride // view.itemsize for stride in view.strides])
    plain = unfolded(x.shape, offset(view) // view.itemsize, shape=view.shape, strides=strides)
    return _path([_Step(*step, (), ()) for step in plain]) if plain else None


def _is_view(root: TensorSpec, steps: Sequence[_Step]) -> bool:
    """Tells whether no reshape would copy. One that doesn't in the whole still may in a tile."""
    for number, step in enumerate(steps):
        if number and step.op is views.RESHAPE:
            path, positions = _path(steps[:number])
            if not can_reshape(
                root, path, list(map(operator.index, positions)), step.attrs["shape"]
            ):
                return False
    return True


def _by_way_of_views(x: Sharded, value: Argument, steps: list[_Step]) -> Any:
    """Takes the first view, writes to that, and puts it back."""
    plan, (first, *rest) = x.plan, steps
    part = _assigned(plan.apply(first.op, x, *first.positions, **first.attrs), value, rest)
    if first.op is views.RESHAPE:
        return plan.apply(views.RESHAPE, part, shape=x.shape)
    if first.op is views.STRIDED:
        return generically(plan, views.ASSIGN, x, part, *first.positions, path=_path([first])[0])
    return _assigned(x, part, [first])
