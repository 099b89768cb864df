"""Keeps a snapshot of variables from falling inside a scheduled call.

A worker runs a session's ops in the order of issue. So reads that are issued while no call is being
issued see each call whole or not at all, and neither side has to wait for the other's ops to run.

Neither takes a lock, because of Ctrl-C. Each notes itself before it looks for the other.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from queue import Empty
from typing import TypeVar

from farhand._base.background import Changes
from farhand._runtime.device import Device

Result = TypeVar("Result")

_LOOK_SECONDS = 1.0

# With the sessions that each concerns. `None` stands for this process, which all of them use.
_steps: dict[object, object] = {}
_snapshots: dict[object, set[object]] = {}
_changes = Changes()


def between_steps(devices: Iterable[Device], snapshot: Callable[[], Result]) -> Result:
    """Returns `snapshot()`, called while no scheduled call is halfway through using `devices`.

    Calls are held back meanwhile, so `snapshot` should only issue reads, and not wait for them.
    """
    key = object()
    sessions = {device._owner if device._is_remote else None for device in devices}
    try:
        _snapshots[key] = sessions
        _changes.wait_until(lambda: not _clash(_steps.copy().values(), [sessions]))
        return snapshot()
    finally:
        del _snapshots[key]  # before any call, at whose start Ctrl-C could leave it there for good
        _changes.announce()


@contextlib.contextmanager
def step(session: object) -> Iterator[None]:
    """Surrounds the issuing of a call, on a thread of the scheduler's."""

    def may_start() -> bool:
        return not _clash([session], _snapshots.copy().values())

    key = object()
    try:
        _steps[key] = session
        while not may_start():
            _withdraw(key)
            with contextlib.suppress(Empty):  # Ctrl-C may keep a snapshot from waking it
                _changes.wait_until(may_start, time.monotonic() + _LOOK_SECONDS)
            _steps[key] = session
        yield
    finally:
        _withdraw(key)


def _clash(steps: Iterable[object], snapshots: Iterable[set[object]]) -> bool:
    return any(step in each or None in each for each in snapshots for step in steps)


def _withdraw(key: object) -> None:
    del _steps[key]
    _changes.announce()
