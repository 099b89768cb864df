"""Locks that Ctrl-C can't leave held, for `with` blocks that users' threads enter.

Since 3.14, Python runs signal handlers after it has called a built-in `__enter__` and before it
guards the block. It runs none as a loop takes its next item, or as a Python function returns.
"""

from __future__ import annotations

import operator
import sys
import threading
from typing import TYPE_CHECKING, Any

__all__ = ["Lock", "RLock"]

if TYPE_CHECKING or sys.version_info < (3, 14):
    from threading import Lock, RLock
else:

    class _Exit(property):
        """Gives `with` the built-in `__exit__`. One in Python could be interrupted as it starts."""

        def __call__(self, lock: Lock, *error: Any) -> None:
            """Serves `ExitStack`, which takes the method from the class."""
            lock.__exit__(*error)

    class Lock:
        __slots__ = ("__weakref__", "_acquisitions", "_exit", "_lock")
        __exit__ = _Exit(operator.attrgetter("_exit"))
        _kind = staticmethod(threading.Lock)

        def __init__(self) -> None:
            self._lock = self._kind()
            self._acquisitions = iter(self._lock.acquire, False)
            self._exit = self._lock.__exit__

        def __enter__(self) -> None:
            for _ in self._acquisitions:
                return

        def __getattr__(self, name: str) -> Any:
            return getattr(self._lock, name)

    class RLock(Lock):
        __slots__ = ()
        _kind = staticmethod(threading.RLock)
