"""Keeps what is done to a file or folder behind its awaited saves.

Such a save goes on though its caller was cancelled, and would otherwise replace a later one.
"""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from farhand._base.background import Changes, on_thread
from farhand_core.net import forks

Result = TypeVar("Result")

_under_way: dict[object, str] = {}  # each save's place, in the order of their calls
_own: ContextVar[object] = ContextVar("own_save", default=None)
_endings = Changes()
forks.in_each_child(_under_way.clear)


def wait(path: str) -> None:
    """Waits for the awaited saves to `path` that were called before this."""
    place, own = posixpath.normpath(path), _own.get()
    earlier = itertools.takewhile(lambda save: save[0] is not own, _under_way.copy().items())
    keys = [key for key, other in earlier if other == place]
    _endings.wait_until(lambda: _under_way.keys().isdisjoint(keys))


async def take(path: str, save: Callable[[], Result]) -> Result:
    """Awaits a save to `path`, which has to `wait` before it writes."""
    key = object()

    def leave() -> None:
        _under_way.pop(key, None)
        _endings.announce()

    def run() -> Result:
        try:
            _own.set(key)
            return save()
        finally:
            leave()

    try:
        _under_way[key] = posixpath.normpath(path)
        return await on_thread(run)
    except (KeyboardInterrupt, SystemExit):  # the thread may not have started
        leave()
        raise
