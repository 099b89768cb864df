"""The ops "send" and "receive", and the wait for a value that is still on its way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from farhand_core.timeline import clock
from farhand_server.execution.timing import Timing
from farhand_server.hardware.memory import Memory
from farhand_server.post.office import Post
from farhand_server.values import UNKNOWN, Arriving, Failed, for_peers

Blame: TypeAlias = Callable[[Exception, int, str, int], Failed]
"""Takes an error, and the id, op and site that met it. Returns the value to store."""


class Arrivals:
    """Only the executor's thread changes `values`, so it is the one to store what has arrived."""

    def __init__(
        self, values: dict[int, Any], post: Post, memory: Memory, timing: Timing, blame: Blame
    ) -> None:
        self._values = values
        self._post = post
        self._memory = memory
        self._timing = timing
        self._blame = blame

    def send(self, site: int, value: Any, peer: int, id: int) -> None:
        if type(value) is Arriving:
            value = self.value(value.id)
        start = clock()
        value = for_peers(value, self._memory)
        task = self._post.send(peer, id, value)
        if self._timing.timeline is not None:
            self._timing.add_transfer(f"copy to {task}", site, start, 0)

    def receive(self, site: int, peer: int, id: int) -> None:
        self._values[id] = self._post.receive(peer, id, site)
        self.store()

    def value(self, id: int) -> Any:
        """Returns what an id names, once that is here."""
        if type(arriving := self._values.get(id)) is Arriving:
            start = clock()
            self._post.wait(arriving)
            self._store(arriving, start)
        return self._values.get(id, UNKNOWN)

    def complete(self, operands: list[Any]) -> tuple[Any, ...] | None:
        """Waits for the operands that are on their way. If any was, returns the new signature."""
        if Arriving not in map(type, operands):
            return None
        operands[:] = [self.value(x.id) if type(x) is Arriving else x for x in operands]
        tensors = [x for x in operands if hasattr(x, "shape")]
        return tuple([item for x in tensors for item in (x.shape, x.dtype)])

    def store(self) -> None:
        """Stores what has arrived by now."""
        landed = self._post.landed
        while landed:
            if type(arriving := self._values.get(landed.popleft())) is Arriving:
                self._store(arriving, clock())

    def store_all(self) -> None:
        """Waits for every value that is on its way."""
        for id in self._post.expected():
            self.value(id)
        self._post.wait_for_all()
        self.store()

    def _store(self, arriving: Arriving, start: int) -> None:
        value, arriving.outcome = arriving.outcome, None
        if isinstance(value, Exception):
            value = self._blame(value, arriving.id, "to_device", arriving.site)
        self._values[arriving.id] = value
        if self._timing.timeline is not None:
            name = f"copy from {arriving.sender}"
            self._timing.add_transfer(name, arriving.site, start, arriving.id)
