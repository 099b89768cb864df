"""What a session's ids name: arrays, or the failures that stand in for them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any

from farhand_core import chunks
from farhand_core.errors import NotFoundError, to_proto, translate
from farhand_protos.v1 import worker_pb2 as pb

_MESSAGE_LENGTH = 10_000  # so that a reply full of failures still fits in a message


class Failed(Exception):
    """The value of a tensor that could not be computed. Raising it passes it on to dependents."""

    # With these, a failed operand needs no check of its own: it just matches no plan.
    shape = dtype = None
    nbytes = 0

    def __init__(self, failure: pb.Failure) -> None:
        self.failure = failure

    @classmethod
    def because(cls, error: Exception, **where: Any) -> Failed:
        """Returns a new failure that arose at `where`, or else the one that `error` passes on."""
        if isinstance(error, Failed):
            return cls(error.failure)
        failure = pb.Failure(error=to_proto(translate(error)), **where)
        if len(failure.error.message) > _MESSAGE_LENGTH:
            failure.error.message = failure.error.message[:_MESSAGE_LENGTH] + "..."
        return cls(failure)


class FailedInside(Exception):
    """The error of one of a function's ops, which is the one to name in the failure."""

    def __init__(self, error: Exception, op: str, site: int) -> None:
        self.error = error.with_traceback(None)  # its frames hold the op's operands
        self.op = op
        self.site = site


def unwrap(value: Any) -> Any:
    """Returns a value that is not a failure, and raises one that is."""
    if value is UNKNOWN:
        raise NotFoundError("an operand's id names no tensor of this session")
    if isinstance(value, Failed):
        raise Failed(value.failure)  # a new one, so that no traceback clings to the stored one
    return value


UNKNOWN = Failed(pb.Failure())


class Upload:
    """An allocated tensor, and which of its bytes have arrived."""

    def __init__(self, value: Any) -> None:
        self.nbytes = 0 if isinstance(value, Failed) else value.nbytes
        self._value = value  # until it is full; to hold it longer would rule out writes in place
        self._runs: dict[int, int] = {}  # the end of each run of bytes, by its start

    def target(self) -> memoryview | None:
        """Returns the memory to fill, or `None` if it is full. Raises if allocating it failed."""
        value = self._value
        return None if value is None else chunks.bytes_of(unwrap(value))

    def note(self, start: int, end: int) -> None:
        self._runs[start] = max(end, self._runs.get(start, 0))
        if self.reach(0) == self.nbytes:
            self._value = None

    def reach(self, offset: int) -> int:
        """Returns the first byte from `offset` on that has yet to arrive."""
        for start, end in sorted(self._runs.copy().items()):
            if start <= offset:
                offset = max(offset, end)
        return offset


class Rendezvous:
    """Where a session's executor leaves values for the calls that transfer them."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.is_closed = False
        self._entries: dict[Hashable, Any] = {}

    def offer(self, id: Hashable, entry: Any) -> None:
        with self.changed:
            self._entries[id] = entry
            self.changed.notify_all()

    def withdraw(self, id: Hashable) -> None:
        self._entries.pop(id, None)

    def wait(
        self,
        id: Hashable,
        is_wanted: Callable[[], bool] = lambda: True,
        timeout: float | None = None,
    ) -> Any:
        """Returns the entry, or `None` if the session ends or the caller gives up first."""
        with self.changed:
            self.changed.wait_for(
                lambda: self._find(id) is not None or self.is_closed or not is_wanted(), timeout
            )
            return self._find(id)

    def wake(self) -> None:
        """Has every waiter ask again whether it is still wanted."""
        with self.changed:
            self.changed.notify_all()

    def close(self) -> None:
        self.is_closed = True
        self._entries.clear()
        self.wake()

    def _find(self, id: Hashable) -> Any:
        return self._entries.get(id)
