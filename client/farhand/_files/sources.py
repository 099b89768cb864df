"""The files that recovery would load again, and that a save must therefore not take away yet."""

from __future__ import annotations

import contextlib
import posixpath
import weakref
from collections.abc import Iterable

from farhand._remote.recovery.link import RecoverableLink
from farhand._runtime.device import Device
from farhand_core.errors import FarhandError

_readers: weakref.WeakKeyDictionary[RecoverableLink, None] = weakref.WeakKeyDictionary()


def note(paths: Iterable[str], reader: Device) -> None:
    """Follows the queueing of a load."""
    if isinstance(link := getattr(reader, "_link", None), RecoverableLink):
        _readers[link] = None
        for path in paths:
            link.note_source(_as_folder(path))


def release(path: str) -> None:
    """Has workers copy what they loaded from a file or a folder, before that is written."""
    doomed = _as_folder(path)
    for reference in _readers.keyrefs():
        if link := reference():
            with contextlib.suppress(FarhandError):  # which is that session's to raise
                link.outgrow(lambda read: read.startswith(doomed) or doomed.startswith(read))


def _as_folder(path: str) -> str:
    return posixpath.normpath(path) + "/"
