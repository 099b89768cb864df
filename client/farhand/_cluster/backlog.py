"""What a scheduler still owes the program: unfinished calls, and unread errors."""

from __future__ import annotations

import math
import threading
from concurrent.futures import Future
from typing import Any

from farhand._base.background import Changes


class Backlog:
    """It outlasts its scheduler, for the session to see to as it closes.

    Attributes:
        unread: The errors that have been taken from no future and no `join`, by call number.
        is_closed: Whether no more calls can come.
        is_awaited: Whether the session is waiting to close.
        threads: The scheduler's, which end soon after the session closes.
    """

    def __init__(self) -> None:
        self.unread: dict[int, BaseException] = {}
        self.is_closed = False
        self.is_awaited = False
        self.threads: set[threading.Thread] = set()
        self._unfinished: set[Future[Any]] = set()
        self._changes = Changes()

    def __len__(self) -> int:
        return len(self._unfinished)

    @property
    def is_over(self) -> bool:
        return self.is_closed and not self._unfinished and not self.unread

    def add(self, future: Future[Any]) -> None:
        self._unfinished.add(future)

    def discard(self, future: Future[Any]) -> None:
        self._unfinished.discard(future)
        if not self._unfinished:
            self._changes.announce()

    def cancel(self) -> None:
        """Cancels the calls that have not started."""
        for future in self._unfinished.copy():
            future.cancel()

    def wait(self, deadline: float = math.inf) -> None:
        """Waits for every call. Raises `queue.Empty` at the deadline."""
        self._changes.wait_until(lambda: not self._unfinished, deadline)


class Outcome(Future[Any]):
    """A call's future, which notes that the program has seen its error."""

    def __init__(self, backlog: Backlog, number: int) -> None:
        super().__init__()
        self._backlog = backlog
        self._number = number

    def result(self, timeout: float | None = None) -> Any:
        try:
            self.exception(timeout)
            return super().result()
        finally:
            del self  # or the error's traceback would make a cycle

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._backlog.unread.pop(self._number, None)
        return error
