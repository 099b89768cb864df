"""Failures that came back from workers, and which of them the user has yet to see."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable

from farhand import _call_sites
from farhand._remote.ids import new_id
from farhand_core.errors import CancelledError, FarhandError, WorkerLostError, from_proto
from farhand_protos.v1 import worker_pb2 as pb

_REMEMBERED = 10_000
_LISTED = 5

_Watcher = Callable[[pb.Failure], None]


class Failures:
    """One session's failures. Each is raised by every read of it, or else once by `sync`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unread: dict[int, pb.Failure] = {}
        # A failure can be read from one worker before the worker where it arose has reported it.
        self._read: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._watchers: collections.OrderedDict[int, _Watcher] = collections.OrderedDict()
        self._cancelled_below = 0

    def expect_cancellations(self) -> None:
        """Notes that the user has cancelled the ops so far, and needs no news of that."""
        self._cancelled_below = new_id()

    def report(self, failure: pb.Failure) -> None:
        is_expected = (
            failure.origin < self._cancelled_below and failure.error.kind == CancelledError.__name__
        )
        with self._lock:
            is_news = not is_expected and failure.origin not in self._read
            if is_news and len(self._unread) < _REMEMBERED:
                self._unread[failure.origin] = pb.Failure.FromString(failure.SerializeToString())
            watcher = self._watchers.pop(failure.origin, None)
        if watcher is not None:
            watcher(failure)

    def watch(self, origin: int, watcher: _Watcher) -> None:
        """Has `watcher` called if a failure arises in the tensor `origin`, or just has."""
        with self._lock:
            if (failure := self._unread.get(origin)) is None:
                self._watchers[origin] = watcher
                if len(self._watchers) > _REMEMBERED:
                    self._watchers.popitem(last=False)
        if failure is not None:
            watcher(failure)

    def read(self, failure: pb.Failure) -> FarhandError:
        """Returns the error to raise for `failure`, which `sync` then has no need to raise."""
        with self._lock:
            self._unread.pop(failure.origin, None)
            self._read[failure.origin] = None
            if len(self._read) > _REMEMBERED:
                self._read.popitem(last=False)
            if failure.error.kind == WorkerLostError.__name__:
                # One loss shows up in many places, and is one piece of news.
                task = failure.error.task
                self._unread = {id: f for id, f in self._unread.items() if f.error.task != task}
        return as_error(failure)

    def forget_loss(self, task: str) -> None:
        """Counts as read the failures that the loss of `task` has caused so far."""
        with self._lock:
            self._unread = {id: f for id, f in self._unread.items() if f.error.task != task}

    def take_unread(self) -> FarhandError | None:
        """Returns the earliest failure that nobody has read, with notes on the rest."""
        with self._lock:
            unread, self._unread = self._unread, {}
        if not unread:
            return None
        first, *others = (unread[origin] for origin in sorted(unread))
        error = as_error(first)
        for other in others[:_LISTED]:
            error.add_note(f"Also failed: {as_error(other)}")
        if len(others) > _LISTED:
            error.add_note(f"So did {len(others) - _LISTED} more.")
        return error


def as_error(failure: pb.Failure) -> FarhandError:
    error = from_proto(failure.error)
    if failure.op:
        line = _call_sites.describe(failure.site)
        where = f"{failure.op} on {failure.device}" + (f", called at {line}" if line else "")
        error.args = (f"{error}\n  in {where}",)
    return error
