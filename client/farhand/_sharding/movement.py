"""Cutting boxes out of sharded tensors, and bringing them where they are needed."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from farhand._sharding.builder import Piece, Sharded
from farhand._sharding.combining import all_reduce, spread
from farhand._sharding.layouts import (
    Box,
    Layout,
    corner_of,
    cuts_at,
    overlap,
    shape_of,
    volume,
    whole,
    within,
)
from farhand_core.ops.copies import COPY
from farhand_core.ops.creation import FULL
from farhand_core.ops.manipulation import CONCAT
from farhand_core.ops.views import GETITEM
from farhand_core.transfer.wire import INLINE_BYTES

_Job = TypeVar("_Job")


class Want(NamedTuple):
    """A box of a tensor, as one piece on a worker."""

    x: Sharded
    box: Box
    worker: int


def cut(piece: Piece, box: Box) -> Piece:
    """Returns a view of a box of a piece."""
    if box == whole(piece.shape):
        return piece
    spans = list(zip(box, piece.shape, strict=True))
    pattern = tuple(["all" if b - a == size else (b - a, 1) for (a, b), size in spans])
    starts = [a for (a, b), size in spans if b - a != size]
    view: Piece = piece.plan.run(GETITEM, piece, *starts, pattern=pattern, copy=False)
    return view


def sliced(x: Sharded, box: Box) -> Sharded:
    """Returns a box of a tensor that is not empty, with nothing moved."""
    parts = []
    for number in x.layout.meeting(box):
        tile = x.layout.tiles[number].box
        part = overlap(tile, box)
        parts += [
            (within(part, box), cut(p, within(part, tile))) for p in x.copies[number].values()
        ]
    return joined(parts)


def joined(parts: Iterable[tuple[Box, Piece]]) -> Sharded:
    """Returns the tensor that boxes fill, each given with its piece. Equal boxes are copies."""
    parts = list(parts)
    parts = [part for part in parts if volume(part[0])] or parts
    edges = [
        {edge for span in spans for edge in span}
        for spans in zip(*(box for box, _ in parts), strict=True)
    ]
    grid = Layout.of([cuts_at(each, max(each)) for each in edges], lambda box: ())
    copies: list[dict[int, Piece]] = [{} for _ in grid.owners]
    for box, piece in parts:
        for number in grid.meeting(box):
            copies[number][piece.worker] = cut(piece, within(grid.tiles[number].box, box))
    copies = [dict(sorted(each.items())) for each in copies]
    return Sharded(Layout(grid.cuts, tuple(map(tuple, copies))), copies)


def take(x: Sharded, box: Box, worker: int) -> Piece:
    """Returns a box of `x` on a worker. For several at once, `take_all` overlaps their moves."""
    return take_all([Want(x, box, worker)])[0]


def take_all(wants: Sequence[Want]) -> list[Piece]:
    """Moves only what the workers lack, all of it before any is put together."""
    takers: dict[tuple[Sharded, Box], list[int]] = {}
    for x, box, worker in dict.fromkeys(wants):
        takers.setdefault((x, box), []).append(worker)
    found: dict[Want, Piece] = {}
    for (x, box), workers in takers.items():
        lacking = [worker for worker in workers if x.layout.missing(box, worker)]
        if lacking and box == whole(x.shape) and x.layout.cut_axes:
            x.plan.gathered = max(x.plan.gathered, x.spec.nbytes)
        if len(lacking) > 2 and (copies := _sources(x, box)):
            held = spread(copies, workers)
            found |= {Want(x, box, worker): held[worker] for worker in workers}
    rest = [want for want in dict.fromkeys(wants) if want not in found]
    parts = {want: _parts(want) for want in rest}
    # Each worker sends to its next neighbour first, then to the one after, so none is besieged.
    order = [(want, place) for want in rest for place in range(len(parts[want]))]
    order.sort(key=lambda job: _distance(parts[job[0]][job[1]][1], job[0].worker))
    for want, place in order:
        box, piece = parts[want][place]
        parts[want][place] = box, piece.plan.move(piece, want.worker)
    found |= {want: _block(parts[want]) for want in rest}
    return [found[want] for want in wants]


def waves(jobs: Iterable[tuple[int, _Job]]) -> Iterator[list[_Job]]:
    """Takes jobs with their workers, and yields each worker's first, then each one's second..."""
    queues = collections.defaultdict(list)
    for worker, job in jobs:
        queues[worker].append([job])
    for wave in itertools.zip_longest(*queues.values(), fillvalue=[]):
        yield [job for jobs_of_one in wave for job in jobs_of_one]


def reshard(x: Sharded, layout: Layout) -> Sharded:
    """Returns `x` in another layout. A worker's scratch memory is one tile at a time."""
    if layout == x.layout:
        return x
    taken: dict[Want, Piece] = {}
    wants = [Want(x, box, worker) for box, owners in layout.tiles for worker in owners]
    for wave in waves((want.worker, want) for want in wants):
        taken.update(zip(wave, take_all(wave), strict=True))
    return Sharded.of(layout, lambda box, worker: taken[Want(x, box, worker)])


def redistributed(x: Sharded, layout: Layout) -> Sharded:
    """Like `reshard`, but a worker that keeps only some of a tile doesn't keep its memory."""

    def own(box: Box, piece: Piece) -> Piece:
        first, *others = x.layout.meeting(box)
        old = x.layout.tiles[first]
        is_view = not others and piece.worker in old.owners
        if is_view and layout.missing(old.box, piece.worker) > volume(old.box) / 4:
            piece = x.plan.run(COPY, piece)
        return piece

    return reshard(x, layout).map(own)


def scattered(piece: Piece) -> Sharded:
    """Returns one worker's array in the layout of a new tensor."""
    x = joined([(whole(piece.shape), piece)])
    return redistributed(x, piece.plan.crew.layout_for(piece.spec))


def balanced(x: Sharded) -> Sharded:
    """Merges each worker's neighbouring tiles, or shares a lopsided tensor out anew."""
    crew = x.plan.crew
    if crew.is_lopsided(x.spec, x.layout):
        return redistributed(x, crew.layout_for(x.spec))
    return reshard(x, x.layout.coarsened(crew.tile_size(x.spec)))


def _sources(x: Sharded, box: Box) -> list[Piece]:
    """Returns copies of a box that many workers want, unless each had better fetch its parts."""
    numbers = x.layout.meeting(box)
    tiles = [x.layout.tiles[number].box for number in numbers]
    if len(numbers) == 1:
        return [cut(piece, within(box, tiles[0])) for piece in x.copies[numbers[0]].values()]
    axes = [axis for axis in range(x.ndim) if tiles[0][axis] != tiles[-1][axis]]
    if len(axes) > 1 or volume(box) * x.dtype.itemsize > INLINE_BYTES:
        return []
    parts = [piece for _, piece in sliced(x, box).tiles()]
    return all_reduce(parts, lambda a, b: x.plan.run(CONCAT, a, b, axis=axes[0]))


def _parts(want: Want) -> list[tuple[Box, Piece]]:
    """Returns the pieces that make up a box, in C order, and each still where it is."""
    x, box, worker = want
    numbers = x.layout.meeting(box)
    if not volume(box) and (len(numbers) > 1 or worker not in x.copies[numbers[0]]):
        return [(box, x.plan.run(FULL, 0, on=worker, shape=shape_of(box), dtype=x.dtype))]
    parts = []
    for number in numbers:
        (tile, owners), copies = x.layout.tiles[number], x.copies[number]
        piece = copies[worker if worker in copies else owners[worker % len(owners)]]
        parts.append((overlap(box, tile), cut(piece, within(overlap(box, tile), tile))))
    return parts


def _distance(piece: Piece, worker: int) -> int:
    return (worker - piece.worker) % len(piece.plan.crew.workers)


def _block(parts: Sequence[tuple[Box, Piece]], axis: int = 0) -> Piece:
    """Joins a grid of pieces on one worker, as `numpy.block` does."""
    if len(parts) == 1:
        return parts[0][1]
    rows = itertools.groupby(parts, lambda part: corner_of(part[0])[axis])
    first, *others = [_block(list(row), axis + 1) for _, row in rows]
    return first.plan.run(CONCAT, first, *others, axis=axis) if others else first
