"""A session's replies, on their way out over one connection."""

from __future__ import annotations

import collections
import queue
import threading
from collections.abc import Callable


class Replies:
    """They leave in order. A write returns once gRPC has sent it, so a thread waits to do that.

    Args:
        write: Sends a message, or with `None` ends the call.
    """

    def __init__(self, write: Callable[[bytes | None], object]) -> None:
        self._write = write
        self._unsent: collections.deque[bytes | None] = collections.deque()
        self._news: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._writing = threading.Lock()

    def add(self, message: bytes) -> None:
        """Must be followed by `hand_over` or `write_now`."""
        self._unsent.append(message)

    def hand_over(self) -> None:
        """Has the waiting thread write what there is."""
        self._news.put(True)

    def write_now(self, message: bytes) -> None:
        """Writes on this thread, which is quicker than waking another. It can't be gRPC's own.

        It never waits for any other message, which a client that has stopped may not take.
        """
        if self._writing.acquire(blocking=False):
            try:
                if self._unsent and self._unsent[0] is message:
                    self._write(self._unsent.popleft())
                    return
            finally:
                self._writing.release()
        self.hand_over()

    def close(self) -> None:
        self._unsent.append(None)
        self._news.put(False)

    def serve(self) -> None:
        """Is the waiting thread, until the call has ended."""
        is_open = True
        while is_open:
            is_open = self._news.get()
            with self._writing:
                while self._unsent:
                    self._write(self._unsent.popleft())
