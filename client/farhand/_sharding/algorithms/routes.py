"""Taking each of many requests to the tile that can serve it, and the answers back."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from farhand._sharding.algorithms.tiling import end_to_end, rows_of
from farhand._sharding.builder import Piece
from farhand._sharding.movement import waves
from farhand_core.dtypes import as_dtype


class Route:
    """Waits to learn how many requests go from each source to each stop.

    Args:
        stops: For each source, the number of the stop that each of its requests is for.
        count: How many stops there are.
    """

    def __init__(self, stops: Iterable[Piece], count: int) -> None:
        stops = self._sort(stops, count)
        counts = [self._plan.xp.bincount(x, length=count) for x in stops]
        self._edges = [[0, *itertools.accumulate(x.tolist())] for x in self._plan.read(*counts)]

    def grouped(self, sources: Sequence[Piece]) -> list[Piece]:
        """Puts each source's rows, one for each request, in the order of their stops."""
        return list(map(self._plan.xp.take_rows, sources, self._orders))

    def count(self, stop: int) -> int:
        return sum([edges[stop + 1] - edges[stop] for edges in self._edges])

    def batches(self, stop: int, limit: float) -> list[list[int]]:
        """Returns the sources that have rows for a stop, in runs of about `limit` rows at most."""
        batches: list[list[int]] = []
        room = 0.0
        for source, edges in enumerate(self._edges):
            if count := edges[stop + 1] - edges[stop]:
                if count > room:
                    batches.append([])
                    room = limit
                batches[-1].append(source)
                room -= count
        return batches

    def sent(
        self, grouped: Sequence[Piece], sources: Sequence[int], stop: int, worker: int
    ) -> list[Piece]:
        """Moves to `worker` the rows that some sources have for a stop. They keep their order."""
        return [self._plan.move(self._rows(grouped[n], n, stop), worker) for n in sources]

    def answers(
        self,
        questions: Sequence[Sequence[Piece]],
        workers: Sequence[int],
        answer: Callable[..., Piece],
    ) -> list[Piece]:
        """Returns for each source the rows that `answer(stop, *questions)` gives, in its order.

        A worker's sources are served one after another, which bounds what is in flight.

        Args:
            questions: Things that go with each request, each with a piece for each source.
            workers: The one that serves each stop.
        """
        plan, made = self._plan, {}
        grouped = list(zip(*map(self.grouped, questions), strict=True))
        for wave in waves((order.worker, source) for source, order in enumerate(self._orders)):
            asked = {
                (source, stop): [
                    plan.move(self._rows(x, source, stop), workers[stop]) for x in grouped[source]
                ]
                for source in wave
                for stop in self._stops_of(source)
            }
            replies: dict[int, list[Piece]] = {source: [] for source in wave}
            for (source, stop), given in asked.items():
                replies[source].append(plan.move(answer(stop, *given), self._orders[source].worker))
            for source, parts in replies.items():
                rows, order = end_to_end(parts), self._orders[source]
                shape = (*order.shape, *rows.shape[1:])
                blank = plan.run("full", 0, on=rows.worker, shape=shape, dtype=rows.dtype)
                made[source] = plan.xp.scatter(
                    blank, rows, order, path=(), pattern=("index",), accumulate=False
                )
        return [made[source] for source in sorted(made)]

    def _sort(self, stops: Iterable[Piece], count: int) -> list[Piece]:
        """Finds the order of each source's requests. Returns `stops` in the narrowest dtype."""
        narrow = as_dtype(np.min_scalar_type(count))  # which is sorted by counting
        stops = [x.astype(narrow) for x in stops]
        self._plan = plan = stops[0].plan
        self._orders = [plan.xp.argsort(x, axis=0, descending=False, stable=True) for x in stops]
        return stops

    def _stops_of(self, source: int) -> Iterable[int]:
        spans = enumerate(itertools.pairwise(self._edges[source]))
        return [stop for stop, (start, end) in spans if start < end]

    def _rows(self, grouped: Piece, source: int, stop: int) -> Any:
        return rows_of(grouped, *self._edges[source][stop : stop + 2])


class BlindRoute(Route):
    """For a plan that may not wait. Each source sends to each stop, though it may have nothing."""

    def __init__(self, stops: Iterable[Piece], count: int) -> None:
        self._stops = self._sort(stops, count)
        self._count = count

    def grouped(self, sources: Sequence[Piece]) -> list[Piece]:
        return list(sources)  # masks pick the rows from anywhere

    def count(self, stop: int) -> int:
        return 0

    def batches(self, stop: int, limit: float) -> list[list[int]]:
        return [[source] for source in range(len(self._stops))]

    def _stops_of(self, source: int) -> Iterable[int]:
        return range(self._count)

    def _rows(self, grouped: Piece, source: int, stop: int) -> Any:
        xp = self._plan.xp
        return xp.gather(grouped, xp.equal(self._stops[source], stop), pattern=("index",))
