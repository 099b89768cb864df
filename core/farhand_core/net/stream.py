"""The decisions that make a stream survive its connection. No I/O and no clock live here.

Each end numbers what it sends and keeps it in an `Outbox` until the other acknowledges it. A new
connection starts again from the oldest message kept, and the `Inbox` drops what it has seen.
"""

from __future__ import annotations

import collections
import enum
import itertools
from typing import Generic, TypeVar

from farhand_core.errors import InvalidArgumentError

Message = TypeVar("Message")


class Outbox(Generic[Message]):
    """Messages that were sent, or are about to be, and may be needed again.

    Attributes:
        last: The number of the newest message. The first is 1.
    """

    def __init__(self) -> None:
        self.last = 0
        self._kept: collections.deque[Message] = collections.deque()

    def __len__(self) -> int:
        return len(self._kept)

    def add(self, message: Message) -> None:
        """Keeps the message numbered `last + 1`."""
        self.last += 1
        self._kept.append(message)

    def acknowledge(self, number: int) -> list[Message]:
        """Forgets and returns the messages up to `number`."""
        if number > self.last:
            raise InvalidArgumentError(f"message {number} was acknowledged but never sent")
        count = len(self._kept) - (self.last - number)
        return [self._kept.popleft() for _ in range(count)]

    def after(self, number: int) -> list[Message]:
        """Returns what a connection has left to send once it has sent up to `number`."""
        return list(itertools.islice(reversed(self._kept), self.last - number))[::-1]


class Inbox:
    """Lets each message through once, in order.

    Attributes:
        last: The number of the newest message let through.
    """

    def __init__(self) -> None:
        self.last = 0

    def accept(self, number: int) -> bool:
        """Tells whether the message is new. Those numbered 0 carry no work and never are."""
        if number > self.last + 1:
            raise InvalidArgumentError(f"message {number} came before message {self.last + 1}")
        if number <= self.last:
            return False
        self.last = number
        return True


class Break(enum.Enum):
    """How a connection, or an attempt at one, ended."""

    CUT = enum.auto()
    SILENT = enum.auto()
    REFUSED = enum.auto()


class Outage:
    """Decides when a peer that can't be reached is lost: after `timeout` without a sign of it."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._deadline: float | None = None

    def end(self) -> None:
        """Notes that the peer answered."""
        self._deadline = None

    def is_final(self, how: Break, began: float, now: float) -> bool:
        """Notes the break of a call that was made at `began`, and tells whether to give up."""
        # A call that waits for a long op gets no answer, but it lasts only while pings do.
        in_touch = max(0.0, now - began - (self._timeout / 2 if how is Break.SILENT else 0))
        if self._deadline is not None and in_touch < self._timeout:
            self._deadline += in_touch
        else:
            # Silence takes half of the timeout to notice, and so does each attempt that meets it.
            # Stopping a little short keeps one more such attempt from starting.
            self._deadline = now + self._timeout * (0.45 if how is Break.SILENT else 0.95)
        return how is Break.REFUSED or now >= self._deadline
