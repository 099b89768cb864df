"""Small moves that the algorithms which order and index values have in common."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from farhand._sharding.builder import Builder, Piece, Sharded
from farhand._sharding.layouts import Box, Layout, Shape, whole
from farhand._sharding.movement import Want, cut, joined, take_all
from farhand_core.dtypes import int64
from farhand_core.ops.creation import ARANGE, FULL
from farhand_core.ops.views import GETITEM, PERMUTE_DIMS, RESHAPE
from farhand_core.specs import TensorSpec


def is_cut_along(x: Any, axes: Collection[int]) -> bool:
    return isinstance(x, Sharded) and any(axis in axes for axis in x.layout.cut_axes)


def has_lines_for_all(x: Sharded, axes: Collection[int]) -> bool:
    """Tells whether the other axes can be shared out, so that each worker has `axes` whole."""
    others = [size for axis, size in enumerate(x.shape) if axis not in axes]
    crew = x.plan.crew
    fits = x.spec.nbytes <= 2 * crew.tile_bytes * math.prod(others)
    return fits and max(others, default=1) >= len(crew.workers)


def one_copy(x: Sharded) -> Sharded:
    return joined(x.tiles())


def beside(x: Sharded, other: Sharded, part: Callable[[Box], Box]) -> dict[Piece, Piece]:
    """Brings each piece of `x` the `part` of another tensor that goes with its box."""
    taken = take_all([Want(other, part(box), piece.worker) for box, piece in x])
    return dict(zip([piece for _, piece in x], taken, strict=True))


def broadcast_box(shape: Shape, box: Box) -> Box:
    """Returns the box of a tensor of `shape` that broadcasts to `box`, or is written over it."""
    spans = zip(shape, (*[(0, 1)] * len(shape), *box)[len(box) :], strict=True)
    return tuple([(0, 1) if size == 1 else span for size, span in spans])


def per_tile(x: Sharded, axes: Collection[int], reduce: Callable[[Box, Piece], Piece]) -> Sharded:
    """Returns what each tile reduces to, side by side: along `axes`, a place for each tile."""

    def place(box: Box) -> Box:
        ranks = [cuts.index(start) for cuts, (start, _) in zip(x.layout.cuts, box, strict=True)]
        return tuple([(n, n + 1) if axis in axes else box[axis] for axis, n in enumerate(ranks)])

    return joined([(place(box), reduce(box, piece)) for box, piece in x])


def in_line(pieces: Sequence[Piece]) -> Sharded:
    """Returns the vector that pieces make, end to end."""
    edges = itertools.accumulate([piece.shape[0] for piece in pieces], initial=0)
    return joined(zip(zip(itertools.pairwise(edges)), pieces, strict=True))


def shares(plan: Builder, spec: TensorSpec) -> Layout:
    """Returns the layout of a vector with an element for each row of a new tensor."""
    layout = plan.crew.split(spec, 0)
    corner = (0,) * (spec.ndim - 1)
    return Layout.of(layout.cuts[:1], lambda box: layout.owners_at((box[0][0], *corner)))


def zeros(plan: Builder, spec: Any) -> Any:
    return plan.apply(FULL, 0, shape=spec.shape, dtype=spec.dtype)


def span_on(plan: Builder, worker: int, start: int, stop: int) -> Any:
    return plan.run(ARANGE, start, stop, 1, on=worker, length=stop - start, dtype=int64)


def counting(plan: Builder, length: int) -> Any:
    return plan.apply(ARANGE, 0, length, 1, length=length, dtype=int64)


def reshaped(x: Any, *shape: int) -> Any:
    return x if x.shape == shape else x.plan.call(RESHAPE, x, shape=shape)


def flat(x: Any) -> Any:
    return reshaped(x, x.spec.size)


def permuted(x: Any, axes: Sequence[int]) -> Any:
    return x if list(axes) == sorted(axes) else x.plan.call(PERMUTE_DIMS, x, axes=tuple(axes))


def axes_moved(x: Any, start: int, count: int, to: int) -> Any:
    """Returns a view in which the `count` axes from `start` on begin at `to`."""
    others = [*range(start), *range(start + count, x.ndim)]
    return permuted(x, [*others[:to], *range(start, start + count), *others[to:]])


def run_of(x: Any, axis: int, start: int, count: int, step: int = 1) -> Any:
    """Returns a slice of a piece or of a whole tensor."""
    return x.plan.call(GETITEM, x, start, pattern=(*["all"] * axis, (count, step)), copy=False)


def rows_of(piece: Piece, start: int, stop: int | None = None) -> Piece:
    return cut(piece, ((start, piece.shape[0] if stop is None else stop), *whole(piece.shape)[1:]))


def end_to_end(pieces: Sequence[Piece]) -> Any:
    return pieces[0].plan.xp.concat(*pieces, axis=0) if pieces[1:] else pieces[0]
