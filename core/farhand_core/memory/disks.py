"""Where what doesn't fit in memory can go instead."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")
_FREE_SHARE = 0.1  # of a disk is left to others,
_MAX_FREE_BYTES = 16 << 30  # or this much of a large one


def usual_folder() -> str | None:
    """Returns the first of the usual places for temporary files that is on a disk."""
    for folder in (tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~")):
        if os.access(folder, os.W_OK | os.X_OK) and not is_in_memory(folder):
            return folder
    return None


def has_room(folder: str, nbytes: int, margins: int = 1) -> bool:
    """Tells whether writing that much would leave enough to others."""
    space = shutil.disk_usage(folder)
    return space.free - nbytes >= margins * min(_FREE_SHARE * space.total, _MAX_FREE_BYTES)


def is_in_memory(folder: str) -> bool:
    """Tells whether a folder's files take up memory, so that writing to it would free none."""
    import psutil

    path = Path(folder).resolve()
    kinds = {Path(m.mountpoint): m.fstype for m in psutil.disk_partitions(all=True)}
    return next((kinds[p] for p in (path, *path.parents) if p in kinds), None) in _IN_MEMORY
