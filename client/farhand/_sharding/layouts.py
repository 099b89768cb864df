"""Boxes, and layouts: how a tensor is cut into tiles, and who has each."""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from farhand_core.specs import Box as Box

Shape: TypeAlias = tuple[int, ...]

Cuts: TypeAlias = tuple[int, ...]
"""The edges along one axis, rising from 0 to its size. An empty axis has `(0, 0)`."""

Owners: TypeAlias = tuple[int, ...]
"""The workers that each have a copy, by their places in the mesh, in rising order."""


def whole(shape: Shape) -> Box:
    return tuple([(0, size) for size in shape])


def shape_of(box: Box) -> Shape:
    return tuple([stop - start for start, stop in box])


def corner_of(box: Box) -> Shape:
    return tuple([start for start, _ in box])


def volume(box: Box) -> int:
    return math.prod(shape_of(box))


def overlap(first: Box, second: Box) -> Box:
    """Returns what two boxes that meet have in common."""
    return tuple([(max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True)])


def within(box: Box, outer: Box) -> Box:
    """Returns `box`, counted from the corner of `outer`."""
    return tuple([(a - c, b - c) for (a, b), (c, _) in zip(box, outer, strict=True)])


def with_span(box: Box, axis: int, start: int, stop: int) -> Box:
    return (*box[:axis], (start, stop), *box[axis + 1 :])


def places_within(span: range, start: int, size: int) -> tuple[int, int]:
    """Returns which of the places in `span` have one of `size` positions from `start` on."""
    ends = (start, start + size) if span.step > 0 else (start + size - 1, start - 1)
    first, last = (min(len(span), len(range(span.start, end, span.step))) for end in ends)
    return first, last


def cuts_at(edges: Iterable[int], size: int) -> Cuts:
    return (0, *sorted({edge for edge in edges if 0 < edge < size}), size)


def even_edges(start: int, stop: int, count: int) -> list[int]:
    """Returns the edges of `count` parts. As in `array_split`, the first ones are the longer."""
    length, extra = divmod(stop - start, count)
    return [start + part * length + min(part, extra) for part in range(count + 1)]


class Tile(NamedTuple):
    box: Box
    owners: Owners


@dataclass(frozen=True)
class Layout:
    """A grid of tiles. They may be uneven, and a worker may have several or none.

    Attributes:
        cuts: Those of each axis.
        owners: Those of each tile, in C order.
    """

    cuts: tuple[Cuts, ...]
    owners: tuple[Owners, ...]

    @staticmethod
    def of(cuts: Sequence[Cuts], owners: Callable[[Box], Iterable[int]]) -> Layout:
        boxes = itertools.product(*map(itertools.pairwise, cuts))
        return Layout(tuple(cuts), tuple([tuple(sorted(owners(box))) for box in boxes]))

    @staticmethod
    def uncut(shape: Shape, owners: Iterable[int]) -> Layout:
        return Layout(whole(shape), (tuple(sorted(owners)),))

    @staticmethod
    def along(shape: Shape, axis: int, edges: Sequence[int], workers: Sequence[int]) -> Layout:
        """Gives each of `workers` the slices between two of `edges`, which may be none."""
        cuts = [*whole(shape)[:axis], cuts_at(edges, shape[axis]), *whole(shape)[axis + 1 :]]
        return Layout.of(
            cuts, lambda box: [workers[bisect.bisect(edges, box[axis][0], hi=len(workers)) - 1]]
        )

    @property
    def shape(self) -> Shape:
        return tuple([cuts[-1] for cuts in self.cuts])

    @functools.cached_property
    def tiles(self) -> tuple[Tile, ...]:
        boxes = itertools.product(*map(itertools.pairwise, self.cuts))
        return tuple(map(Tile, boxes, self.owners))

    @functools.cached_property
    def cut_axes(self) -> tuple[int, ...]:
        return tuple([axis for axis, cuts in enumerate(self.cuts) if len(cuts) > 2])

    @functools.cached_property
    def slots(self) -> list[dict[int, int]]:
        """For each tile and each of its owners, how many of that worker's tiles come before it."""
        counters: dict[int, Iterable[int]] = collections.defaultdict(itertools.count)
        return [{w: next(iter(counters[w])) for w in owners} for owners in self.owners]

    @functools.cached_property
    def loads(self) -> Mapping[int, int]:
        """The elements on each worker that has a tile."""
        loads = collections.Counter[int]()
        for box, owners in self.tiles:
            loads.update(dict.fromkeys(owners, volume(box)))
        return loads

    def meeting(self, box: Box) -> list[int]:
        """Returns the numbers of the tiles that `box` reaches into, in C order."""
        numbers = [0]
        for cuts, (start, stop) in zip(self.cuts, box, strict=True):
            count = len(cuts) - 1
            first = bisect.bisect_right(cuts, start, hi=count) - 1
            last = max(bisect.bisect_left(cuts, stop), first + 1)
            numbers = [number * count + at for number in numbers for at in range(first, last)]
        return numbers

    def owners_at(self, point: Sequence[int]) -> Owners:
        return self.owners[self.meeting(tuple([(at, at) for at in point]))[0]]

    def missing(self, box: Box, worker: int) -> int:
        """Returns how many elements of `box` the worker doesn't have."""
        tiles = map(self.tiles.__getitem__, self.meeting(box))
        return sum([volume(overlap(box, tile.box)) for tile in tiles if worker not in tile.owners])

    def with_cuts(self, cuts: Sequence[Cuts]) -> Layout:
        """Returns other tiles, each with the owners that its corner has now."""
        if tuple(cuts) == self.cuts:
            return self
        return Layout.of(cuts, lambda box: self.owners_at(corner_of(box)))

    def refined(self, axis: int, edges: Iterable[int]) -> Layout:
        cuts = list(self.cuts)
        cuts[axis] = cuts_at([*cuts[axis], *edges], cuts[axis][-1])
        return self.with_cuts(cuts)

    def borders(self, axis: int) -> Cuts:
        """Returns those cuts along `axis` across which the owners change."""
        cuts, seen = self.cuts[axis], collections.defaultdict(list)
        for box, owners in self.tiles:
            seen[box[axis][0]].append(owners)
        pairs = itertools.pairwise(cuts[:-1])
        return cuts_at([edge for before, edge in pairs if seen[before] != seen[edge]], cuts[-1])

    def coarsened(self, limit: float = math.inf) -> Layout:
        """Merges neighbours that have the same owners, into tiles of at most `limit` elements."""
        layout = self
        for axis in reversed(self.cut_axes):
            cuts, borders = list(layout.cuts), set(layout.borders(axis))
            across = math.prod(map(_longest, cuts[:axis] + cuts[axis + 1 :]))
            kept = [0]
            for edge, following in itertools.pairwise(cuts[axis][1:]):
                if edge in borders or (following - kept[-1]) * across > limit:
                    kept.append(edge)
            cuts[axis] = (*kept, cuts[axis][-1])
            layout = layout.with_cuts(cuts)
        return layout

    def subdivided(self, axis: int, limit: float) -> Layout:
        """Halves tiles along `axis` until none has over `limit` elements, if it is long enough.

        Halves of halves nest, so tensors that differ only in how finely they are cut fit together.
        """
        across = math.prod(map(_longest, self.cuts[:axis] + self.cuts[axis + 1 :]))
        edges = list(self.cuts[axis])
        while middles := [
            (start + stop) // 2
            for start, stop in itertools.pairwise(edges)
            if stop - start > 1 and (stop - start) * across > limit
        ]:
            edges = sorted(edges + middles)
        return self.refined(axis, edges)


def _longest(cuts: Cuts) -> int:
    return max([stop - start for start, stop in itertools.pairwise(cuts)])
