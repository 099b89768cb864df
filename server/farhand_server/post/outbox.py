"""The parcels that a session has sent to one peer, until that peer has taken them."""

from __future__ import annotations

import bisect
import collections
import itertools
from collections.abc import Callable
from typing import NamedTuple

from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.post.line import Line

WINDOW_BYTES = 2 << 20
"""The most that one peer's parcels come to before a send waits, but for the last."""

_ANSWER_BYTES = 512 << 10


class _Kept(NamedTuple):
    message: bytes  # a `Parcels` of one. Protobuf reads several in a row as one of many
    export: int


class Outbox:
    """Is used under the post's lock. It dials nobody: the receiver comes for its parcels.

    Attributes:
        last: The number of the newest parcel.
    """

    def __init__(self, withdraw: Callable[[int], None]) -> None:
        """`withdraw` hears of each export that is no longer needed."""
        self.last = 0
        self._withdraw = withdraw
        self._kept: collections.deque[_Kept] = collections.deque()
        self._nbytes = 0
        self._taken = 0  # ahead of `last` if the receiver has given up on parcels yet to come
        self._pushed = 0
        self._line: Line | None = None

    def __len__(self) -> int:
        return len(self._kept)

    @property
    def is_full(self) -> bool:
        return self._nbytes > WINDOW_BYTES

    def add(self, message: bytes, export: int) -> None:
        """Keeps the parcel numbered `last + 1`."""
        self.last += 1
        self._kept.append(_Kept(message, export))
        self._nbytes += len(message)
        if self.last <= self._taken:
            self.forget(self._taken)

    def forget(self, taken: int) -> None:
        self._taken = max(self._taken, taken)
        while self._kept and self.last - len(self._kept) < self._taken:
            message, export = self._kept.popleft()
            self._nbytes -= len(message)
            if export:
                self._withdraw(export)

    def push(self) -> None:
        """Sends the new parcels in one frame, if the receiver is on the line."""
        if self._line and self._pushed < self.last:
            frame, self._pushed = b"".join(self._after(self._pushed)), self.last
            self._line.send(frame)

    def first_after(self, pickup: pb.Pickup) -> bytes:
        """Returns an answer for gRPC. It is short, since a cut loses all of it."""
        messages = self._after(pickup.seen)
        count = bisect.bisect(list(itertools.accumulate(map(len, messages))), _ANSWER_BYTES)
        return b"".join([_confirmation(pickup), *messages[: max(1, count)]])

    def attach(self, line: Line, pickup: pb.Pickup) -> None:
        """Takes a line in place of any other, and sends again what may have been lost."""
        self.hang_up()
        self._line, self._pushed = line, self.last
        self.forget(pickup.taken)
        line.send(b"".join([_confirmation(pickup), *self._after(pickup.seen)]))

    def answer(self, pickup: pb.Pickup) -> None:
        self.forget(pickup.taken)
        if self._line:
            self._line.send(_confirmation(pickup))

    def hang_up(self) -> None:
        if self._line:
            self._line.close()
            self._line = None

    def _after(self, number: int) -> list[bytes]:
        newest = itertools.islice(reversed(self._kept), max(0, self.last - number))
        return [kept.message for kept in newest][::-1]


def _confirmation(pickup: pb.Pickup) -> bytes:
    return pb.Parcels(taken=pickup.taken).SerializeToString()
