"""Where a worker spills to, and how much it may."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from farhand_core.errors import InvalidArgumentError
from farhand_core.memory.disks import has_room, is_in_memory, usual_folder
from farhand_core.memory.sizes import format_size

_MAPS_PER_FILE = 3  # each splits the mapping that it lies in, and the process needs some too
_PATIENCE_SECONDS = 5.0  # for clients to give up their copies
_PAUSE_SECONDS = 0.005


class Disk:
    """Hands out files that have no name, and so go with the process however it ends.

    Attributes:
        limit: The most that the files may hold. 0 turns spilling off.
        used: What they hold.
        files: How many there are.
        copied: What recovery's copies hold. They share the limit, and give way to spilling.
        reclaim: Asks for that room back.
    """

    def __init__(self, folder: str | None = None, limit: int | None = None) -> None:
        self.limit = sys.maxsize if limit is None else limit
        self.used = self.files = self.copied = 0
        self.reclaim: Callable[[], object] = bool
        self._given_up_until = 0.0
        if folder is not None:
            self.folder = _prepared(os.path.abspath(os.path.expanduser(folder)))

    @functools.cached_property
    def folder(self) -> str:
        """The one that was given, or else the first of the usual ones that will do."""
        if folder := usual_folder():
            return folder
        raise OSError(errno.ENOENT, "no temporary folder is on a disk, so pass --spill-dir")

    @contextlib.contextmanager
    def new_file(self, nbytes: int, replaces: bool) -> Iterator[IO[bytes]]:
        """Opens a file for `nbytes`, which count until `forget`. Raises `OSError` for no room."""
        if not replaces:
            self._check_limits(nbytes)
        if self.copied:
            self._displace_copies(nbytes, 0 if replaces else nbytes)
        self.check_room(nbytes)
        with tempfile.TemporaryFile(prefix="farhand-spill-", dir=self.folder) as file:
            yield file
        if not replaces:
            self.used += nbytes
            self.files += 1

    def check_room(self, nbytes: int, margins: int = 1) -> None:
        """Raises `OSError` if writing that much would leave too little to others."""
        if not has_room(self.folder, nbytes, margins):
            free = shutil.disk_usage(self.folder).free
            raise OSError(
                errno.ENOSPC,
                f"the disk of {self.folder} is nearly full, with {format_size(free)} free. "
                "--spill-dir can name another",
            )

    def check_share(self, nbytes: int) -> None:
        """Raises `OSError` if a copy would pass the limit. With spilling off it has none."""
        if 0 < self.limit < self.used + self.copied + nbytes:
            raise OSError(
                errno.EDQUOT,
                f"a copy of {format_size(nbytes)} doesn't fit in --spill-limit, which is "
                f"{format_size(self.limit)} with {format_size(self.used + self.copied)} in use",
            )

    def forget(self, nbytes: int) -> None:
        self.used -= nbytes
        self.files -= 1

    def _displace_copies(self, nbytes: int, growth: int) -> None:
        """Only a client can give up a copy, since it may be in the middle of using it.

        So the limit may be passed for a moment. If the disk itself is full, this waits.
        """

        def is_full() -> bool:
            return not has_room(self.folder, nbytes) and has_room(self.folder, nbytes - self.copied)

        if is_full() or self.used + self.copied + growth > self.limit:
            self.reclaim()
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while time.monotonic() > self._given_up_until and is_full():
                if time.monotonic() > deadline:
                    self._given_up_until = deadline + 4 * _PATIENCE_SECONDS
                time.sleep(_PAUSE_SECONDS)

    def _check_limits(self, nbytes: int) -> None:
        if self.used + nbytes > self.limit:
            raise OSError(
                errno.EDQUOT,
                f"{format_size(self.used)} is on disk, and --spill-limit is "
                f"{format_size(self.limit)}",
            )
        if self.files >= _max_maps() // _MAPS_PER_FILE:
            raise OSError(
                errno.EMFILE, f"{self.files} tensors are on disk, all that vm.max_map_count allows"
            )


def _prepared(folder: str) -> str:
    if is_in_memory(folder):
        raise InvalidArgumentError(f"can't spill to {folder}: it is in memory, not on a disk")
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InvalidArgumentError(f"can't spill to {folder}: {error.strerror}") from None
    return folder


@functools.cache
def _max_maps() -> int:
    try:
        return int(Path("/proc/sys/vm/max_map_count").read_text())
    except OSError:
        return 65_530
