"""Keeps a forked child away from gRPC, whose threads and locks it has only half inherited."""

from __future__ import annotations

import functools
import gc
import os
import weakref
from collections.abc import Callable
from typing import TypeVar

from farhand_core.errors import FailedPreconditionError
from farhand_core.platforms import IS_POSIX

Channel = TypeVar("Channel")

_channels: dict[int, weakref.ref[object]] = {}
_owner: int | None = None  # the process that started gRPC


def check() -> None:
    """Raises in a process that was forked after its parent first used gRPC."""
    if _owner not in (None, os.getpid()):
        raise FailedPreconditionError(
            f"this process is a fork of {_owner}, which had already connected, and gRPC doesn't "
            "survive that. Start it with the 'spawn' method"
        )


def guard(channel: Channel) -> Channel:
    """Returns `channel`, which a forked child will then never free."""
    global _owner
    _owner = os.getpid()
    _channels[id(channel)] = weakref.ref(channel, functools.partial(_channels.pop, id(channel)))
    return channel


def in_each_child(action: Callable[[], None]) -> None:
    """Has every forked child call `action` first of all, on the systems that can fork."""
    if IS_POSIX:
        os.register_at_fork(after_in_child=action)


def before_each_fork(action: Callable[[], None]) -> None:
    if IS_POSIX:
        os.register_at_fork(before=action)


def _abandon_channels() -> None:
    """Leaks them on purpose. Freeing one, as exiting would, waits for threads that aren't there."""
    if _owner is not None:
        import ctypes

        gc.freeze()  # calls and closed channels may be waiting for the collector
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([ref() for ref in list(_channels.values())]))


in_each_child(_abandon_channels)
