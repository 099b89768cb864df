"""What a session's ids name: arrays, or the failures that stand in for them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from farhand_core.errors import NotFoundError, to_proto, translate
from farhand_protos.v1 import worker_pb2 as pb

_MESSAGE_LENGTH = 10_000  # so that a reply full of failures still fits in a message


class Failed(Exception):
    """The value of a tensor that could not be computed. Raising it passes it on to dependents."""

    # With these, a failed operand needs no check of its own: it just matches no plan.
    shape = dtype = None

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
    """An allocated tensor, and how many of its bytes have arrived."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.received = 0


class Rendezvous:
    """Where a session's executor leaves values for the calls that transfer them."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._entries: dict[int, Any] = {}
        self._closed = False

    def offer(self, id: int, entry: Any) -> None:
        with self._changed:
            self._entries[id] = entry
            self._changed.notify_all()

    def withdraw(self, id: int) -> None:
        self._entries.pop(id, None)

    def wait(self, id: int, is_wanted: Callable[[], bool]) -> Any:
        """Returns the entry, or `None` if the session ends or the caller gives up first."""
        with self._changed:
            while (entry := self._entries.get(id)) is None and is_wanted() and not self._closed:
                self._changed.wait()
            return entry

    def wake(self) -> None:
        """Has every waiter ask again whether it is still wanted."""
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        self._closed = True
        self._entries.clear()
        self.wake()
