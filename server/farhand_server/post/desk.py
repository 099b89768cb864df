"""What a session's dealings with all of its peers have in common."""

from __future__ import annotations

import collections
import concurrent.futures
import dataclasses
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from farhand_core.transfer.errands import Route
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.hardware.devices import Device
from farhand_server.transfer.mailbox import Mailbox
from farhand_server.transfer.porter import Porter

_TICK_SECONDS = 0.05
_READERS = 4
_WINDOW_SHARE = 16  # of the memory limit
_MIN_WINDOW, _MAX_WINDOW = 4 << 20, 256 << 20


@dataclasses.dataclass(frozen=True)
class Home:
    """The session that a post belongs to.

    Attributes:
        owner: Stands for the session in `Device.allocate`.
        adopt_thread: Makes what the calling thread allocates count as the session's.
    """

    session: str
    cpu: Device
    owner: object
    exports: Mailbox
    dial: Callable[[pb.Peer], Route]
    reply: Callable[[pb.Reply], None]
    adopt_thread: Callable[[], object]


class Desk:
    """A lock, a porter and a few threads that read, however many peers there are.

    Attributes:
        changed: Guards the whole post, and is notified of all that anyone may wait for.
        window: The bytes of large values that may be on their way out, and on their way in,
            besides the latest.
        reading: The bytes that are being read.
        landed: The ids of the values that have arrived, or failed to, for the executor to store.
        active: What needs a look at each tick.
    """

    def __init__(self, home: Home) -> None:
        self.home = home
        self.changed = threading.Condition()
        self.window = min(max(home.cpu.memory.limit // _WINDOW_SHARE, _MIN_WINDOW), _MAX_WINDOW)
        self.landed: collections.deque[int] = collections.deque()
        self.active: set[Ticking] = set()
        self.porter = Porter(self.changed, self._tick, _TICK_SECONDS, home.adopt_thread)
        self.readers = concurrent.futures.ThreadPoolExecutor(
            _READERS, "farhand-reader", home.adopt_thread
        )
        self.reading = 0

    @contextmanager
    def turn_to_read(self, nbytes: int) -> Iterator[None]:
        with self.changed:
            self.changed.wait_for(lambda: not self.reading or self.reading + nbytes <= self.window)
            self.reading += nbytes
        try:
            yield
        finally:
            with self.changed:
                self.reading -= nbytes
                self.changed.notify_all()

    def close(self) -> None:
        self.active.clear()
        self.porter.stop()
        self.readers.shutdown(wait=False, cancel_futures=True)

    def _tick(self) -> bool:
        self.active -= {each for each in self.active.copy() if not each.tick()}
        return bool(self.active)


class Ticking(Protocol):
    def tick(self) -> bool:
        """Does what is due, and tells whether anything more may be."""
