"""Reading and writing at integer indices along split axes.

Many indices are routed to the tiles that they name, so that only those rows move. A few are shown
to every tile instead, which spares the client a wait.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from farhand._sharding.algorithms.routes import BlindRoute, Route
from farhand._sharding.algorithms.tiling import (
    axes_moved,
    beside,
    broadcast_box,
    end_to_end,
    flat,
    permuted,
    reshaped,
    shares,
)
from farhand._sharding.builder import Argument, Piece, Sharded
from farhand._sharding.combining import all_reduce, reduce, spread
from farhand._sharding.layouts import Box, Layout, shape_of, volume, whole
from farhand._sharding.movement import cut, joined, reshard, waves
from farhand_core.dtypes import bool_, int64
from farhand_core.ops.gathers import GATHER, SCATTER
from farhand_core.specs import TensorSpec

_MAX_BLIND_PAIRS = 1024  # of sources and stops. With more, a wait costs less than their messages


class Lookup:
    """Indices into some axes of a tensor. A *cell* is a tile's span of those, a *lane* of the rest.

    Args:
        indices: One for each of `axes`. They broadcast to `shape`, which is not empty.
    """

    def __init__(
        self, x: Sharded, axes: Sequence[int], indices: Sequence[Sharded], shape: Sequence[int]
    ) -> None:
        self._plan, self._x, self._axes, self._shape = x.plan, x, axes, tuple(shape)
        self._others = [axis for axis in range(x.ndim) if axis not in axes]
        self._rows = TensorSpec([math.prod(shape), *[x.shape[n] for n in self._others]], x.dtype)
        crew = x.plan.crew
        numbers = TensorSpec(self._rows.shape[:1], int64)
        widest = max(self._rows, numbers, key=lambda spec: spec.nbytes)
        self._is_routed = crew.is_large(widest)
        everywhere = Layout.uncut(numbers.shape, x.layout.loads)
        self._layout = shares(x.plan, widest) if self._is_routed else everywhere
        lines = [self._laid_out(index, ()) for index in indices]
        self._extremes = [[_extremes(piece) for _, piece in line] for line in lines]
        self._indices = [
            line.map(functools.partial(_in_range, x.shape[axis]))
            for axis, line in zip(axes, lines, strict=True)
        ]
        cells = itertools.product(*[itertools.pairwise(x.layout.cuts[axis]) for axis in axes])
        self._stops = {cell: stop for stop, cell in enumerate(cells)}

    def read(self) -> Any:
        """Returns the rows that are named, with the indices' axes first."""
        table = permuted(self._x, [*self._axes, *self._others])
        lanes: dict[Box, list[tuple[Box, Piece]]] = {}
        for box, piece in table.tiles():
            lanes.setdefault(box[len(self._axes) :], []).append((box[: len(self._axes)], piece))
        route = self._route() if self._is_routed else None
        rows = joined(
            ((span, *lane), piece)
            for lane, tiles in lanes.items()
            for span, piece in (self._fetched(route, tiles) if route else self._picked(tiles))
        )
        rows = rows.map(lambda _, piece: self._checked(piece))
        if not route:
            rows = reshard(rows, self._plan.crew.replicated(rows.spec))
        return reshaped(rows, *self._shape, *rows.shape[1:])

    def _fetched(self, route: Route, tiles: Sequence[tuple[Box, Piece]]) -> Any:
        def answer(stop: int, *indices: Piece) -> Any:
            cell, piece = tiles[stop]
            return self._plan.run(
                GATHER, piece, *_within(cell, indices), pattern=("index",) * len(cell)
            )

        answers = route.answers(self._sources(), [piece.worker for _, piece in tiles], answer)
        return zip(itertools.pairwise(self._layout.cuts[0]), answers, strict=True)

    def _picked(self, tiles: Sequence[tuple[Box, Piece]]) -> Any:
        """Has each tile answer for all the indices, and keeps the answers of those that could."""
        xp = self._plan.xp

        def either(first: Any, second: Any) -> Any:
            return xp.where(second[1], second[0], first[0]), first[1] | second[1]

        found: dict[int, Any] = {}
        for cell, piece in tiles:
            indices, is_own = self._shown(cell, piece.worker)
            safe = [xp.where(is_own, index, 0) for index in indices]
            rows = xp.gather(piece, *safe, pattern=("index",) * len(cell))
            term = rows, reshaped(is_own, *is_own.shape, *[1] * (rows.ndim - 1))
            found[piece.worker] = (
                either(found[piece.worker], term) if piece.worker in found else term
            )
        span = self._layout.cuts[0]
        return [(span, rows) for rows, _ in all_reduce(list(found.values()), either)]

    def write(self, value: Argument, accumulate: bool) -> Sharded:
        """Returns the tensor with rows written, in the order of the indices.

        Args:
            value: A scalar, or a tensor with as many axes as `read` gives.
        """
        x, count = self._x, len(self._shape)
        constants: dict[Piece, Piece] = {}
        rows = None
        if isinstance(value, Sharded) and math.prod(value.shape[:count]) == 1:
            row = reshaped(value, 1, *value.shape[count:])
            constants = beside(x, row, lambda box: broadcast_box(row.shape, self._lane(box, 1)))
        elif isinstance(value, Sharded):
            rows = self._laid_out(value, value.shape[count:])
        if isinstance(value, Sharded):  # if that has failed, the write has no error of its own
            near = {piece.worker: piece for _, piece in rows or value}
            after = self._plan.xp.after
            self._extremes = [[after(p, near.get(p.worker, p)) for p in n] for n in self._extremes]
        if self._is_routed and not self._plan.crew.is_large(x.spec):
            return self._visited(value, rows, accumulate)
        # A tile that most indices name takes its rows in several helpings.
        helping = 2 * max([volume(box) for box, _ in self._layout.tiles])
        made: dict[Piece, Piece] = {}
        for piece, indices, own in self._brought(rows, helping):
            own = own or constants.get(piece, value)
            made[piece] = self._scatter(made.get(piece, piece), own, indices, accumulate)
        return x.map(lambda _, piece: made.get(piece, piece))

    def _brought(self, rows: Sharded | None, helping: float) -> Any:
        """Yields pieces, each with indices into it and the rows for those, if there are any."""
        return self._delivered(rows, helping) if self._is_routed else self._filtered(rows)

    def _filtered(self, rows: Sharded | None) -> Any:
        xp = self._plan.xp
        for box, piece in self._x:
            indices, is_own = self._shown(self._cell(box), piece.worker)
            given = [self._in_lane(rows.copies[0][piece.worker], box)] if rows else []
            own = [xp.gather(each, is_own, pattern=("index",)) for each in (*indices, *given)]
            yield piece, own[: len(indices)], own[-1] if rows else None

    def _delivered(self, rows: Sharded | None, helping: float) -> Any:
        route = self._route()
        indices = list(map(route.grouped, self._sources()))
        values = route.grouped([piece for _, piece in rows]) if rows else []
        count, most = self._rows.shape[0], max(map(route.count, self._stops.values()))
        if rows and rows.layout.cut_axes and most == count <= helping:
            self._plan.gathered = max(self._plan.gathered, rows.spec.nbytes)
        jobs = [
            (piece.worker, (box, piece, sources))
            for box, piece in self._x
            for sources in route.batches(self._stops[self._cell(box)], helping)
        ]
        for wave in waves(jobs):
            arrived = []
            for box, piece, sources in wave:
                columns = [*indices, [self._in_lane(each, box) for each in values]]
                stop = self._stops[self._cell(box)]
                arrived.append([route.sent(x, sources, stop, piece.worker) for x in columns if x])
            for (box, piece, _), parts in zip(wave, arrived, strict=True):
                own = list(map(end_to_end, parts))
                yield (
                    piece,
                    _within(self._cell(box), own[: len(indices)]),
                    own[-1] if rows else None,
                )

    def _visited(self, value: Argument, rows: Sharded | None, accumulate: bool) -> Sharded:
        """Takes a small tensor to the many indices: all at once to add, and else in their order."""
        plan, x = self._plan, self._x
        x = reshard(x, Layout.uncut(x.shape, x.layout.owners[0][:1]))
        ((_, table),) = x.tiles()
        totals = [table]
        for number, indices in enumerate(zip(*self._sources(), strict=True)):
            worker = indices[0].worker
            own: Any = rows.copies[number][worker] if rows else value
            if isinstance(own, Sharded):
                own = reshaped(own, 1, *own.shape[len(self._shape) :])
                own = reshard(own, Layout.uncut(own.shape, [worker])).copies[0][worker]
            if accumulate:
                start = plan.run("full", 0, on=worker, shape=x.shape, dtype=x.dtype)
            else:
                start = plan.move(totals.pop(), worker)
            totals.append(self._scatter(start, own, indices, accumulate))
        total = reduce(totals, plan.xp.add)
        return joined(
            (whole(x.shape), copy) for copy in spread([total], plan.crew.workers).values()
        )

    def _scatter(self, piece: Piece, rows: Any, indices: Sequence[Piece], accumulate: bool) -> Any:
        first, last = self._axes[0], self._axes[-1]
        if isinstance(rows, Piece) and last - first < len(self._axes):
            rows = axes_moved(rows, 0, 1, first)
        pattern = tuple(["index" if axis in self._axes else "all" for axis in range(last + 1)])
        indices = [self._checked(indices[0]), *indices[1:]]
        return self._plan.run(
            SCATTER, piece, rows, *indices, path=(), pattern=pattern, accumulate=accumulate
        )

    def _checked(self, piece: Piece) -> Any:
        """Returns a piece that fails if any index is out of range."""
        return self._plan.xp.after(piece, self._verdicts[piece.worker])

    @functools.cached_property
    def _verdicts(self) -> dict[int, Piece]:
        """These are made after the route is read, so that the error is the result's, as usual."""
        xp = self._plan.xp
        verdicts: dict[int, Piece] = {}
        for axis, extremes in zip(self._axes, self._extremes, strict=True):
            if self._is_routed:
                extremes = [reduce(extremes, lambda a, b: _extremes(end_to_end([a, b])))]
            for worker, own in spread(extremes, self._plan.crew.workers).items():
                trial = _trial(axis, self._x.shape[axis], own)
                verdicts[worker] = xp.after(verdicts.get(worker, trial), trial)
        return verdicts

    def _laid_out(self, x: Sharded, row: Sequence[int]) -> Sharded:
        """Returns a row for each index, where that index is."""
        if x.shape != (*self._shape, *row):
            x = self._plan.xp.broadcast_to(x, shape=(*self._shape, *row))
        x = reshaped(x, self._rows.shape[0], *row) if row else flat(x)
        return reshard(x, Layout((*self._layout.cuts, *whole(tuple(row))), self._layout.owners))

    def _sources(self) -> list[list[Piece]]:
        return [[piece for _, piece in index] for index in self._indices]

    def _route(self) -> Route:
        plan = self._plan

        def stops(*indices: Piece) -> Any:
            stop: Any = 0
            for axis, index in zip(self._axes, indices, strict=True):
                ends = self._x.layout.cuts[axis][1:]
                each = [plan.run("full", n, on=index.worker, shape=(1,), dtype=int64) for n in ends]
                place = plan.xp.searchsorted(end_to_end(each), index, side="right")
                stop = place if axis == self._axes[0] else stop * len(ends) + place
            return stop

        pairs = len(self._stops) * len(self._layout.owners)
        kind = Route if plan.may_wait or pairs > _MAX_BLIND_PAIRS else BlindRoute
        return kind(map(stops, *self._sources()), len(self._stops))

    def _shown(self, cell: Box, worker: int) -> tuple[list[Piece], Piece]:
        """Returns all the indices counted from a cell's corner, and which of them are inside it."""
        indices = _within(cell, [index.copies[0][worker] for index in self._indices])
        inside = [(x >= 0) & (x < size) for x, size in zip(indices, shape_of(cell), strict=True)]
        return indices, functools.reduce(self._plan.xp.bitwise_and, inside)

    def _cell(self, box: Box) -> Box:
        return tuple([box[axis] for axis in self._axes])

    def _lane(self, box: Box, length: int) -> Box:
        return ((0, length), *[box[axis] for axis in self._others])

    def _in_lane(self, rows: Piece, box: Box) -> Piece:
        return cut(rows, broadcast_box(rows.shape, self._lane(box, rows.shape[0])))


def _within(cell: Box, indices: Sequence[Piece]) -> list[Piece]:
    return [x - start if start else x for x, (start, _) in zip(indices, cell, strict=True)]


def _in_range(size: int, box: Box, index: Piece) -> Any:
    """Counts indices from the front. Those out of range get any place, and fail elsewhere."""
    xp, index = index.plan.xp, index.astype(int64)
    return xp.clip(xp.where(index < 0, index + size, index), 0, size - 1)


def _extremes(index: Piece) -> Any:
    xp = index.plan.xp
    return xp.stack(xp.min(index), xp.max(index), axis=0)


def _trial(axis: int, size: int, index: Piece) -> Any:
    """Looks indices up in a tensor that takes no memory, which fails as one device would."""
    plan = index.plan
    nothing = plan.run("full", 0, on=index.worker, shape=(), dtype=bool_)
    every = plan.xp.broadcast_to(nothing, shape=(*[1] * axis, size))
    return plan.run(GATHER, every, index, pattern=(*["all"] * axis, "index"))
