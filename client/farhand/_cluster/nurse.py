"""Starts a cluster's daemons again when they die."""

from __future__ import annotations

import collections
import logging
import signal
import threading
import time
from collections.abc import Callable, Mapping
from queue import SimpleQueue
from typing import Generic, TypeVar

from farhand._base import background
from farhand._cluster.processes import Daemon
from farhand_core.mutexes import RLock

Name = TypeVar("Name", bound=str)

log = logging.getLogger("farhand.cluster")

RESTARTS = 10
"""Of one task, within `WINDOW_SECONDS`. After that it stays down."""

WINDOW_SECONDS = 60.0

_LOOK_SECONDS = 0.05


class Nurse(Generic[Name]):
    """Leaves alone a daemon that has stopped because it was asked to.

    Attributes:
        lock: Held by whoever replaces one.
    """

    def __init__(self) -> None:
        self.lock = RLock()
        self._is_dismissed = threading.Event()
        self._restarts: collections.defaultdict[Name, collections.deque[float]]
        self._restarts = collections.defaultdict(lambda: collections.deque(maxlen=RESTARTS))
        self._seen: set[Daemon] = set()

    def watch(
        self, daemons: Callable[[], Mapping[Name, Daemon]], revive: Callable[[Name], None]
    ) -> None:
        def run() -> None:
            started.put(None)
            while not self._is_dismissed.wait(_LOOK_SECONDS):
                with self.lock:
                    self._seen &= set(daemons().values())
                    for task, daemon in daemons().items():
                        if not (self._is_dismissed.is_set() or daemon.is_running):
                            self._tend(task, daemon, revive)

        started: SimpleQueue[None] = SimpleQueue()
        background.spawn(run, "farhand-nurse")
        started.get()

    def close(self) -> None:
        """No daemon starts after this has returned."""
        with self.lock:
            self._is_dismissed.set()

    def _tend(self, task: Name, daemon: Daemon, revive: Callable[[Name], None]) -> None:
        if daemon in self._seen:
            return
        self._seen.add(daemon)
        times, status, now = self._restarts[task], daemon.status or 0, time.monotonic()
        how = f"has exited with status {status}"
        if status < 0:
            how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        if not status:
            log.info("%s has stopped", task)
        elif len(times) == RESTARTS and now - times[0] < WINDOW_SECONDS:
            log.warning("%s %s. After %d restarts in a minute, it stays down", task, how, RESTARTS)
        else:
            times.append(now)
            try:
                revive(task)
            except Exception as error:
                log.warning("%s %s, and can't be restarted: %s", task, how, error)
            else:
                log.info("%s %s, and is restarting", task, how)
