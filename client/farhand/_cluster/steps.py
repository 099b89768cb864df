"""Keeps a snapshot of variables from falling inside a scheduled call.

A worker runs a session's ops in the order of issue. So reads that are issued while no call is being
issued see each call whole or not at all, and neither side has to wait for the other's ops to run.

Neither takes a lock, because of Ctrl-C. Each notes itself before it looks for the other.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from queue import Empty, SimpleQueue
from typing import TypeVar

from farhand._runtime.device import Device
from farhand_core.daemon.lifetime import wait_for

Result = TypeVar("Result")
_Waiter = SimpleQueue[None]

_LOOK_SECONDS = 1.0

# With the sessions that each concerns. `None` stands for this process, which all of them use.
_steps: dict[_Waiter, object] = {}
_snapshots: dict[_Waiter, set[object]] = {}
_held_back: set[_Waiter] = set()


def between_steps(devices: Iterable[Device], snapshot: Callable[[], Result]) -> Result:
    """Returns `snapshot()`, called while no scheduled call is halfway through using `devices`.

    Calls are held back meanwhile, so `snapshot` should only issue reads, and not wait for them.
    """
    changes: _Waiter = SimpleQueue()
    sessions = {device._owner if device._is_remote else None for device in devices}
    try:
        _snapshots[changes] = sessions
        while any(_clash(session, sessions) for session in _steps.copy().values()):
            wait_for(changes)
        return snapshot()
    finally:
        del _snapshots[changes]
        _wake(_held_back.copy())


@contextlib.contextmanager
def step(session: object) -> Iterator[None]:
    """Surrounds the issuing of a call, on a thread of the scheduler's."""
    changes: _Waiter = SimpleQueue()
    try:
        _held_back.add(changes)
        _steps[changes] = session
        while any(_clash(session, sessions) for sessions in _snapshots.copy().values()):
            _withdraw(changes)
            with contextlib.suppress(Empty):  # Ctrl-C may keep a snapshot from waking it
                changes.get(timeout=_LOOK_SECONDS)
            _steps[changes] = session
        _held_back.discard(changes)
        yield
    finally:
        _withdraw(changes)


def _clash(session: object, sessions: set[object]) -> bool:
    return session in sessions or None in sessions


def _withdraw(changes: _Waiter) -> None:
    del _steps[changes]
    _wake(_snapshots.copy())


def _wake(waiters: Iterable[_Waiter]) -> None:
    for changes in waiters:
        changes.put(None)
