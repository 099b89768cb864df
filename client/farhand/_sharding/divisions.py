"""Choosing how to share out an op's work, from its axis labels and its operands' layouts.

A *division* is a layout with an axis for each label. Each of its tiles is a *cell*: one call of
the kernel, on each of the cell's owners.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from farhand._sharding.builder import Argument, Builder, Sharded
from farhand._sharding.layouts import Box, Cuts, Layout, corner_of, even_edges, volume, whole
from farhand_core.ops.base.labels import WHOLE, Labels, Term
from farhand_core.specs import TensorSpec, spec_of
from farhand_core.transfer.wire import INLINE_BYTES

_MAX_CELLS = 8  # for each that there would be anyway, to spare operands a copy
_THIN = 1 / 16  # of a tensor, or of a tile


class Labelled(NamedTuple):
    """An operand or a result. `axes` has the division's axis for each of its own, or `None`."""

    spec: TensorSpec
    axes: tuple[int | None, ...]

    def box(self, cell: Box) -> Box:
        """Returns the part that goes with a cell."""
        pairs = zip(self.axes, self.spec.shape, strict=True)
        return tuple([(0, size) if axis is None else cell[axis] for axis, size in pairs])

    def lacking(self, x: Sharded, division: Layout) -> int:
        """Returns the bytes of an operand that would have to move."""
        wants = {(self.box(cell), worker) for cell, owners in division.tiles for worker in owners}
        return sum([x.layout.missing(*want) for want in wants]) * x.dtype.itemsize


class Work:
    """One call of an op that has labels.

    Attributes:
        shape: The size of each label. Those that the results have come first.
        vanishing: The axes of a division that the results lack.
    """

    def __init__(
        self,
        plan: Builder,
        operands: Sequence[Argument],
        results: Sequence[TensorSpec],
        labels: Labels,
    ) -> None:
        terms, specs = [*labels.results, *labels.operands], [*results, *map(spec_of, operands)]
        sizes = {
            label: size
            for term, spec in zip(terms, specs, strict=True)
            for label, size in zip(term, spec.shape, strict=True)
            if label is not WHOLE
        }
        axes = {label: axis for axis, label in enumerate(sizes)}

        def labelled(spec: TensorSpec, term: Term) -> Labelled:
            return Labelled(spec, tuple(map(axes.get, term)))

        self.shape = tuple(sizes.values())
        self.results = list(map(labelled, results, labels.results))
        self.operands = list(map(labelled, specs[len(results) :], labels.operands))
        kept = {axis for result in self.results for axis in result.axes}
        self.vanishing = [axis for axis in axes.values() if axis not in kept]
        self._plan, self._crew = plan, plan.crew
        pairs = zip(operands, self.operands, strict=True)
        self._tensors = [(x, role) for x, role in pairs if isinstance(x, Sharded)]
        self._largest = max([spec.nbytes for spec in specs])

    def division(self) -> Layout | None:
        """Returns the one that moves the fewest bytes, or `None` if a tensor must be gathered."""
        is_update = self._tensors and self._tensors[0][0] is self._plan.target
        if is_update and (own := self.following(*self._tensors[0])):
            return own
        costs: dict[Layout, float] = {}
        for division in self._inherited():
            if division not in costs:
                costs[division] = self._cost(division)
                if not costs[division]:
                    return self._tidied(division)
        if min(costs.values(), default=math.inf) > self._largest * _THIN:
            costs |= {division: self._cost(division) for division in self._fresh()}
        if not costs:
            return None
        # Among halos that cost about the same, the fairest keeps borders from drifting.
        least = min(costs.values())
        most = 2 * least if least < self._largest * _THIN else least
        return self._tidied(min([x for x in costs if costs[x] <= most], key=_unevenness))

    def following(self, x: Sharded, role: Labelled) -> Layout | None:
        """Returns the division in which `x` stays where it is, if there is one."""
        layout = x.layout
        if any(
            role.axes[axis] is None and len(layout.borders(axis)) > 2 for axis in layout.cut_axes
        ):
            return None
        cuts: list[Cuts] = list(whole(self.shape))
        for axis, own in zip(role.axes, layout.cuts, strict=True):
            if axis is not None:
                cuts[axis] = own
        return Layout.of(cuts, lambda cell: layout.owners_at(corner_of(role.box(cell))))

    def _inherited(self) -> Iterator[Layout]:
        """Yields the divisions that follow an operand, the largest first."""
        everywhere = (self._crew.workers,)
        placed = [pair for pair in self._tensors if pair[0].layout.owners != everywhere]
        if not placed:
            yield Layout.uncut(self.shape, self._crew.workers)
        placed.sort(key=lambda pair: -pair[0].spec.nbytes)
        divisions = [x for pair in placed if (x := self.following(*pair)) is not None]
        for division in dict.fromkeys(divisions):
            if len(division.owners[0]) > 1:  # on a grid, another operand may share out the copies
                for other in divisions:
                    division = _crossed(division, other) or division
            yield division

    def _fresh(self) -> Iterator[Layout]:
        """Yields even divisions of one label, starting with that which a new result would have."""
        workers, (spec, axes) = self._crew.workers, self.results[0]
        usable = [place for place, axis in enumerate(axes) if axis is not None]
        first = [axes[self._crew.long_axis(spec, usable)]] if usable else []
        for axis in dict.fromkeys([*first, *range(len(self.shape))]):
            if axis is not None and self.shape[axis] > 1:
                edges = even_edges(0, self.shape[axis], len(workers))
                yield Layout.along(self.shape, axis, edges, workers)
                if not any(x.layout.cut_axes for x, _ in self._tensors) and first:
                    return

    def _cost(self, division: Layout) -> float:
        """Returns the bytes that would move. A large result that nothing cuts counts too."""
        cost = 0.0
        for x, role in self._tensors:
            if x.layout.owners != (self._crew.workers,):
                cost += role.lacking(x, division)
        terms = math.prod([len(division.borders(axis)) - 1 for axis in self.vanishing])
        given = max([x.spec.nbytes for x, _ in self._tensors], default=-1)
        for spec, _ in self.results:
            cost += (terms - 1) * spec.nbytes
            if not division.cut_axes and spec.nbytes > given and self._crew.is_large(spec):
                cost += len(self._crew.workers) * spec.nbytes
        return cost

    def _tidied(self, division: Layout) -> Layout:
        """Cuts where large operands are cut, so that a halo is a thin cell and no shard is copied.

        Thin cells that are neighbours are merged, which keeps them from multiplying.
        """
        if len(division.owners) == 1 and self._largest <= self._crew.tile_bytes:
            return division
        most = _MAX_CELLS * len(division.owners)
        for x, role in self._tensors:
            for place in x.layout.cut_axes if x.spec.nbytes > self._largest * _THIN else ():
                if (axis := role.axes[place]) is not None:
                    finer = division.refined(axis, x.layout.cuts[place])
                    if len(finer.owners) <= most or division.cut_axes == (axis,):
                        division = finer
        cells_to_a_byte = math.prod(self.shape) / max(self._largest, 1)
        thin = min(INLINE_BYTES, self._crew.min_shard_bytes) * cells_to_a_byte
        thickest = max([volume(cell) for cell, _ in division.tiles])
        division = division.coarsened(max(thin, thickest * _THIN))
        for spec, axes in (*self.results, *self.operands):
            for axis in [axis for axis in axes if axis is not None]:
                cell = max(division.tiles, key=lambda tile: volume(tile.box)).box
                nbytes = volume(Labelled(spec, axes).box(cell)) * spec.dtype.itemsize
                if nbytes > self._crew.tile_bytes * (
                    2 if division.cut_axes and self._tensors else 1
                ):
                    division = division.subdivided(
                        axis, volume(cell) * self._crew.tile_bytes / nbytes
                    )
        return division


def _crossed(first: Layout, second: Layout) -> Layout | None:
    """Returns the cells of both divisions, each where both have it, unless some are nowhere."""
    both = first
    for axis in second.cut_axes:
        both = both.refined(axis, second.cuts[axis])
    crossed = Layout.of(
        both.cuts,
        lambda cell: {*first.owners_at(corner_of(cell))} & {*second.owners_at(corner_of(cell))},
    )
    return crossed if all(crossed.owners) else None


def _unevenness(division: Layout) -> int:
    return sum([load * load for load in division.loads.values()])
