"""Failures that came back from workers, and which of them the user has yet to see."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection
from contextvars import ContextVar

from farhand._base.call_sites import called_at
from farhand._remote.ids import new_id
from farhand_core.errors import CancelledError, FarhandError, WorkerLostError, from_proto
from farhand_core.mutexes import Lock
from farhand_core.transfer.wire import topic
from farhand_protos.v1 import worker_pb2 as pb

_REMEMBERED = 10_000
_LISTED = 5
_SKIPPED = "An update was skipped for this, so its target has the values from before it."

_Watcher = Callable[[pb.Failure], None]

absorbs_losses = ContextVar("farhand_absorbs_losses", default=False)
"""Set by a thread that gets over the loss of a worker, so that the program may never hear of it."""


class Failures:
    """One session's failures. Each is raised by every read of it, or else once by `sync`.

    Args:
        mend: Hears the topics of the failures that are about to be raised.
    """

    def __init__(self, mend: Callable[[Collection[str]], None]) -> None:
        self._mend = mend
        self._lock = Lock()
        self._unread: dict[str, pb.Failure] = {}  # by topic
        self._alike: dict[tuple[str, str, int], pb.Failure] = {}
        # When each topic was last raised, as an id. A failure can be read from one worker before
        # the worker where it arose has reported it.
        self._told: collections.OrderedDict[str, int] = collections.OrderedDict()
        self._absorbed: dict[str, int] = {}  # the same, for losses that only Farhand has seen
        self._watchers: collections.OrderedDict[int, _Watcher] = collections.OrderedDict()

    def expect_cancellations(self) -> None:
        """Notes that the user has cancelled the ops so far, and needs no news of that."""
        self._count_as_read(CancelledError.__name__)

    def report(self, failure: pb.Failure) -> None:
        """Takes a failure that has just arisen, or that has just damaged an update's target."""
        about = topic(failure)
        with self._lock:
            is_news = (failure.update or failure.origin) > self._told.get(about, -1)
            if not failure.update and failure.origin <= self._absorbed.get(about, -1):
                is_news = False
            if is_news and (failure.update or about not in self._unread):
                self._unread[about] = self._kept(failure)
            watcher = self._watchers.pop(failure.origin, None)
        if watcher is not None:
            watcher(failure)

    def watch(self, origin: int, watcher: _Watcher) -> None:
        """Has `watcher` called if a failure arises in the tensor `origin`, or just has."""
        with self._lock:
            if (failure := self._unread.get(str(origin))) is None:
                self._watchers[origin] = watcher
                if len(self._watchers) > _REMEMBERED:
                    self._watchers.popitem(last=False)
        if failure is not None:
            watcher(failure)

    def read(self, failure: pb.Failure) -> FarhandError:
        """Returns the error to raise for `failure`, which `sync` then has no need to raise."""
        error = as_error(failure)
        if absorbs_losses.get() and isinstance(error, WorkerLostError) and not failure.update:
            self.forget_loss(failure.error.task)
        else:
            self._count_as_read(topic(failure))
            self._mend([topic(failure)])
        return error

    def forget_loss(self, task: str) -> None:
        """Counts as read what the loss of `task` has caused so far, unless it cost an update."""
        about = WorkerLostError.__name__ + task
        with self._lock:
            self._absorbed[about] = new_id()
            if about in self._unread and not self._unread[about].update:
                del self._unread[about]

    def is_unread(self, failure: pb.Failure) -> bool:
        return topic(failure) in self._unread

    def take_unread(self) -> FarhandError | None:
        """Returns the earliest failure that nobody has read, with notes on the rest."""
        with self._lock:
            unread, self._unread = self._unread, {}
            self._alike.clear()
        if not unread:
            return None
        first, *others = sorted(unread.values(), key=lambda failure: failure.origin)
        error = as_error(first)
        for other in others[:_LISTED]:
            error.add_note(f"Also failed: {as_error(other)}")
        if len(others) > _LISTED:
            error.add_note(f"So did {len(others) - _LISTED} more.")
        for about in filter(str.isdecimal, unread):  # other workers may have yet to report them
            self._count_as_read(about)
        self._mend(unread)
        return error

    def take_unread_update(self) -> FarhandError | None:
        """Returns the earliest failure that nobody has read and that has cost an update."""
        with self._lock:
            failures = [failure for failure in self._unread.values() if failure.update]
        return self.read(min(failures, key=lambda failure: failure.update)) if failures else None

    def _count_as_read(self, about: str) -> None:
        with self._lock:
            self._unread.pop(about, None)
            self._told[about] = new_id()
            self._told.move_to_end(about)
            if len(self._told) > _REMEMBERED:
                self._told.popitem(last=False)

    def _kept(self, failure: pb.Failure) -> pb.Failure:
        """Returns a copy. Once there are very many, those from one line share the first one's."""
        copy = pb.Failure.FromString(failure.SerializeToString())
        if len(self._unread) < _REMEMBERED:
            return copy
        return self._alike.setdefault((failure.error.kind, failure.op, failure.site), copy)


def as_error(failure: pb.Failure) -> FarhandError:
    error = from_proto(failure.error)
    if failure.op:
        error.args = (f"{error}\n  in {failure.op} on {failure.device}{called_at(failure.site)}",)
    if failure.update:
        error.args = (f"{error}\n  {_SKIPPED}",)
    return error
