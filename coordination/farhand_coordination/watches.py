"""Users' callbacks, run on a thread of their own so that they may block or call the agent."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Self

from farhand_coordination.members import Members
from farhand_core.mutexes import RLock

_log = logging.getLogger("farhand.agent")


class Watch:
    """A callback's subscription. End it with `stop()`, or by leaving its `with` block."""

    def __init__(self, callback: Callable[[Members], object], active: set[Watch]) -> None:
        self._callback = callback
        self._active = active
        self._last = Members()

    def stop(self) -> None:
        """Ends the subscription. A call that is already under way runs to its end."""
        self._active.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _show(self, members: Members) -> None:
        if self in self._active and members != self._last:
            self._last = members
            self._callback(Members(members))


class Watches:
    """Runs callbacks one at a time, in order. The thread starts when the first needs it."""

    def __init__(self, read: Callable[[], Members]) -> None:
        self._read = read
        self._active: set[Watch] = set()
        self._work: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._lock = RLock()  # A signal handler may close the agent.
        self._thread: threading.Thread | None = None
        self._closed = False

    def add(self, callback: Callable[[Members], object]) -> Watch:
        watch = Watch(callback, self._active)
        with self._lock:
            watch._last = self._read()
            self._active.add(watch)
        return watch

    def announce(self) -> None:
        """Shows the members to every watch that last saw different ones."""
        with self._lock:
            watches = list(self._active)
        if watches:
            members = self._read()
            for watch in watches:
                self.run(functools.partial(watch._show, members))

    def run(self, work: Callable[[], object]) -> None:
        with self._lock:
            if self._closed:
                return
            self._work.put(work)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="farhand-watch", daemon=True)
                self._thread.start()

    def close(self, patience: float) -> None:
        with self._lock:
            self._closed = True
            self._active.clear()
            self._work.put(None)
        if self._thread is not None and self._thread is not threading.current_thread():
            # A callback that is stuck must not make closing hang.
            self._thread.join(patience)

    def _run(self) -> None:
        while (work := self._work.get()) is not None:
            try:
                work()
            except Exception:
                _log.exception("a callback of the coordination agent raised")
