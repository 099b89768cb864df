"""The whole shapes of sharded tensors, which a worker knows only because its client says so."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable

from farhand_core.limits import MAX_RANK

_LATEST = 4096  # stay in any case, since their ops may not have run yet


class Shapes:
    """Is told of no release, and so now and then forgets those whose tensors have gone."""

    def __init__(self) -> None:
        self.by_id: dict[int, tuple[int, ...]] = {}
        self._limit = 2 * _LATEST

    def note(self, shapes: Iterable[int], alive: Container[int]) -> None:
        """Takes `Batch.shapes`, before its batch runs."""
        if len(self.by_id) > self._limit:
            known = list(self.by_id.items())
            older = {id: shape for id, shape in known[:-_LATEST] if id in alive}
            self.by_id = older | dict(known[-_LATEST:])
            self._limit = 2 * len(self.by_id)
        words = iter(shapes)
        for id in words:
            self.by_id[id] = tuple(itertools.islice(words, min(next(words, 0), MAX_RANK)))
