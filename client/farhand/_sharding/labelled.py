"""The plan of any op that has axis labels: run it cell by cell, and combine what is partial."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from farhand._sharding.builder import Argument, Builder, Piece, Sharded
from farhand._sharding.combining import all_reduce, reduce_scatter
from farhand._sharding.divisions import Work
from farhand._sharding.layouts import (
    Box,
    Layout,
    even_edges,
    shape_of,
    volume,
    with_span,
)
from farhand._sharding.movement import Want, joined, take_all, waves
from farhand_core.dtypes import float32, is_half
from farhand_core.ops.base.labels import Labels
from farhand_core.ops.base.registry import Attrs, Effects, OpDef
from farhand_core.specs import TensorSpec

_Call: TypeAlias = tuple[Box, int]
"""A cell, and the worker that runs it."""

_Term: TypeAlias = tuple[Any, ...]
"""Partial results, and last, how many elements along the vanishing labels went into them."""


def by_labels(
    plan: Builder,
    op: OpDef,
    operands: Sequence[Argument],
    attrs: Attrs,
    results: Sequence[TensorSpec],
    labels: Labels,
) -> list[Sharded] | None:
    """Returns the results, or `None` if an operand is split where the op can't be."""
    work = Work(plan, operands, results, labels)
    if (division := work.division()) is None:
        return None
    if Effects.CUSTOM in op.effects:  # copies made by a user's kernel might differ
        division = Layout(division.cuts, tuple([owners[:1] for owners in division.owners]))
    cells = _Cells(plan, op, operands, attrs, work, labels)
    is_partial = any(axis in division.cut_axes for axis in work.vanishing)
    made = list(cells.combined(division) if is_partial else cells.apart(division))
    return [
        joined((role.box(cell), pieces[number]) for cell, pieces in made)
        for number, role in enumerate(work.results)
    ]


class _Cells:
    def __init__(
        self,
        plan: Builder,
        op: OpDef,
        operands: Sequence[Argument],
        attrs: Attrs,
        work: Work,
        labels: Labels,
    ) -> None:
        self._plan, self._op, self._operands, self._attrs = plan, op, operands, attrs
        self._work = work
        self._combine = labels.combine
        self._is_widened = False
        self._kept: dict[Want, Piece] = {}  # of small operands, which many cells may share

    def apart(self, division: Layout) -> Iterator[tuple[Box, Sequence[Piece]]]:
        calls = [(cell, worker) for cell, owners in division.tiles for worker in owners]
        for (cell, _), pieces in self._run(calls):
            yield cell, pieces

    def combined(self, division: Layout) -> Iterator[tuple[Box, Sequence[Piece]]]:
        """Yields each part of the results, with a cell that leads to it."""
        work = self._work
        self._is_widened = any(is_half(role.spec.dtype) for role in work.results)
        # On a grid, the cells' first copies make one total, their second ones another, and so on.
        crews = list(map(set, zip(*division.owners, strict=False)))
        copies = len(crews) if sum(map(len, crews)) == len(set().union(*crews)) else 1
        groups: dict[tuple[Box, int], dict[int, list[Box]]] = {}
        for cell, owners in division.tiles:
            for copy in range(copies):
                key = cell[: work.vanishing[0]], copy
                groups.setdefault(key, {}).setdefault(owners[copy], []).append(cell)
        small = []
        for group in groups.values():
            if len(group) > 1 and (axis := self._axis_to_scatter(group)) is not None:
                yield from self._scattered(group, axis)
            else:
                small.append(group)
        totals = self._totals(
            (cell, worker) for group in small for worker, cells in group.items() for cell in cells
        )
        for group in small:
            cell = next(iter(group.values()))[0]
            terms = [totals[cell[: work.vanishing[0]], worker] for worker in group]
            for term in all_reduce(terms, self._merge):
                yield cell, self._narrowed(term)

    def _axis_to_scatter(self, group: dict[int, list[Box]]) -> int | None:
        """Returns the label along which to share out a total that is too large to replicate."""
        role, crew = self._work.results[0], self._plan.crew
        spec = TensorSpec(shape_of(role.box(next(iter(group.values()))[0])), role.spec.dtype)
        usable = [place for place, axis in enumerate(role.axes) if axis is not None]
        if not crew.is_large(spec) or not usable:
            return None
        place = crew.long_axis(spec, usable)
        return role.axes[place] if spec.shape[place] >= len(group) else None

    def _scattered(
        self, group: dict[int, list[Box]], axis: int
    ) -> Iterator[tuple[Box, Sequence[Piece]]]:
        role, cell = self._work.results[0], next(iter(group.values()))[0]
        shares = even_edges(*cell[axis], len(group))
        nbytes = volume(role.box(cell)) * role.spec.dtype.itemsize / len(group)
        rounds = min(
            max(math.ceil(nbytes / self._plan.crew.tile_bytes), 1), shares[-1] - shares[-2]
        )
        edges = [even_edges(start, stop, rounds) for start, stop in itertools.pairwise(shares)]

        def term(spans: list[list[int]], part: int, worker: int) -> _Term:
            calls = [(with_span(cell, axis, *spans[part]), worker) for cell in group[worker]]
            return self._totals(calls).popitem()[1]

        for number in range(rounds):
            spans = [each[number : number + 2] for each in edges]
            totals = reduce_scatter(list(group), functools.partial(term, spans), self._merge)
            for span, total in zip(spans, totals, strict=True):
                yield with_span(cell, axis, *span), self._narrowed(total)

    def _totals(self, calls: Iterable[_Call]) -> dict[_Call, _Term]:
        """Returns what each worker's cells come to, by the part of a cell that the results have."""
        totals: dict[_Call, _Term] = {}
        kept = self._work.vanishing[0]
        for (cell, worker), pieces in self._run(list(calls)):
            key, term = (cell[:kept], worker), (*pieces, volume(cell[kept:]))
            totals[key] = self._merge(totals[key], term) if key in totals else term
        return totals

    def _merge(self, first: _Term, second: _Term) -> _Term:
        assert self._combine is not None
        merge, weight = self._combine.merge, first[-1] + second[-1]
        share = first[-1] / max(weight, 1)
        pairs = zip(first[:-1], second[:-1], strict=True)
        return (*[merge(self._plan.xp, a, b, share).astype(a.dtype) for a, b in pairs], weight)

    def _narrowed(self, term: _Term) -> list[Piece]:
        return [
            x.astype(role.spec.dtype) for x, role in zip(term, self._work.results, strict=False)
        ]

    def _run(self, calls: list[_Call]) -> Iterator[tuple[_Call, Sequence[Piece]]]:
        """Runs cells. Those that need nothing from elsewhere go first, while the rest arrives."""
        wants = {call: self._wants(*call) for call in calls}
        if len(calls) > len({worker for _, worker in calls}):
            calls.sort(key=lambda call: any(x.layout.missing(*at) for x, *at in wants[call]))  # type: ignore[arg-type]
        for wave in waves((call[1], call) for call in calls):
            new = [want for call in wave for want in wants[call] if want not in self._kept]
            taken = self._kept | dict(zip(new, take_all(new), strict=True))
            self._kept |= {
                want: taken[want]
                for want in new
                if want.x.spec.nbytes <= self._plan.crew.tile_bytes
            }
            for call in wave:
                yield call, self._call(*call, map(taken.__getitem__, wants[call]))

    def _wants(self, cell: Box, worker: int) -> list[Want]:
        pairs = zip(self._operands, self._work.operands, strict=True)
        return [Want(x, role.box(cell), worker) for x, role in pairs if isinstance(x, Sharded)]

    def _call(self, cell: Box, worker: int, pieces: Iterator[Piece]) -> Sequence[Piece]:
        attrs = dict(self._attrs)
        if "shape" in attrs:
            attrs["shape"] = shape_of(self._work.results[0].box(cell))
        if self._is_widened:  # or each partial result would be rounded
            pieces = (x.astype(float32) if is_half(x.dtype) else x for x in pieces)
            if attrs.get("dtype") is not None and is_half(attrs["dtype"]):
                attrs["dtype"] = float32
        operands = [next(pieces) if isinstance(x, Sharded) else x for x in self._operands]
        made = self._plan.run(self._op, *operands, on=worker, **attrs)
        return made if isinstance(made, tuple) else (made,)
