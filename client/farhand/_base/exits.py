"""An `__exit__` that Ctrl-C can't skip.

Python can raise `KeyboardInterrupt` after `__enter__` has done its work, or before `__exit__` has
begun its own, and no `try` in either can cover that. But a `with` statement looks `__exit__` up
first of all, and drops what it got however it ends. So a weak reference to that tells of an exit
that never finished.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any


class AssuredExit:
    """Stands in for the `__exit__` of a class.

    Args:
        leave: The ordinary `__exit__`.
        prepare: Gets the context manager before it is entered, and returns a function that undoes
            whatever part of the entry has happened since. That is called if `leave` doesn't finish.
    """

    def __init__(
        self, leave: Callable[..., None], prepare: Callable[[Any], Callable[[Any], None]]
    ) -> None:
        self._leave = leave
        self._prepare = prepare

    def __get__(self, manager: object, owner: type | None = None) -> Callable[..., None]:
        if manager is None:
            return self._leave
        alarm: list[object] = []
        # Not a bound method, which the interpreter takes apart and drops before it runs.
        leave = functools.partial(self._finish, manager, alarm)
        alarm.append(weakref.ref(leave, self._prepare(manager)))
        return leave

    def _finish(self, manager: object, alarm: list[object], *error: object) -> None:
        self._leave(manager, *error)
        alarm.clear()  # so no finalizer runs, in which Python would swallow an interrupt
