"""This process's own copy of an upload, which it keeps until the next cut."""

from __future__ import annotations

import contextlib
import mmap
import operator
import tempfile
import time
import weakref
from collections.abc import Callable

import numpy as np

from farhand._remote.recovery.log import Upload
from farhand_core.dtypes import Array
from farhand_core.memory import disks
from farhand_core.memory.ownership import is_exclusive
from farhand_core.transfer import chunks

MEMORY_BYTES = 256 << 20
"""Large uploads are kept in memory up to this, and past it in files, which is slower."""

_LARGE_BYTES = 16 << 20  # a smaller one counts as any other part of the log
_CUT_BYTES = MEMORY_BYTES // 4
_ROOM_SECONDS = 0.1  # is enough for a cut that has nothing to write
_LOOK_SECONDS = 0.001

_in_memory: weakref.WeakValueDictionary[int, Kept] = weakref.WeakValueDictionary()


class Kept(Upload):
    """The bytes that the tensor `id` is to have. They are there once `fill` has returned.

    A large one brings on no cut until the next comes. By then its tensor may well be gone.
    """

    def __init__(self, id: int, nbytes: int, ask_for_cut: Callable[[], None]) -> None:
        self.id = id
        self.array: Array = np.empty(0, np.uint8)
        self._ask_for_cut = ask_for_cut
        if nbytes <= _LARGE_BYTES:
            self.nbytes = nbytes
        else:
            self.bulk = nbytes
            if nbytes <= MEMORY_BYTES:
                self._find_room()

    def fill(self, array: Array) -> None:
        """With no room for it anywhere, it does without, and asks for a cut."""
        if not self.bulk or self.id in _in_memory:
            with contextlib.suppress(MemoryError):
                self.array = self._copy(array)
                return
        with contextlib.suppress(MemoryError, OSError):
            if (folder := disks.usual_folder()) and disks.has_room(folder, array.nbytes):
                self.array = _spooled(array, folder)
                return
        self.flaw = "this process had no room for a copy of an upload, and no worker had one yet"
        self._ask_for_cut()

    def _find_room(self) -> None:
        """Takes over the memory of one that goes meanwhile, which halves the time of the copy."""
        earlier = {kept.id: kept.array for kept in _kept() if kept.array.nbytes == self.bulk}
        if _make_room(self.bulk):
            _in_memory[self.id] = self
            for id in earlier:  # two uploads may be waiting, and then neither takes it
                if is_exclusive(operator.itemgetter(id), earlier):
                    self.array = earlier[id]
                    return

    def _copy(self, array: Array) -> Array:
        is_inherited = self.array.nbytes == array.nbytes and self.array.flags.writeable
        copy = self.array if is_inherited else np.empty(array.nbytes, np.uint8)
        np.copyto(copy.view(array.dtype.newbyteorder("=")).reshape(array.shape), array)
        return copy


def _kept() -> list[Kept]:
    return [kept for ref in _in_memory.valuerefs() if (kept := ref())]


def _held() -> int:
    return sum(kept.bulk for kept in _kept())


def _make_room(nbytes: int) -> bool:
    if _held() >= min(_CUT_BYTES, MEMORY_BYTES - nbytes + 1):
        for ask in [kept._ask_for_cut for kept in _kept()]:
            ask()
    deadline = time.monotonic() + _ROOM_SECONDS
    while _held() + nbytes > MEMORY_BYTES:
        if time.monotonic() > deadline:
            return False
        time.sleep(_LOOK_SECONDS)
    return True


def _spooled(array: Array, folder: str) -> Array:
    """Returns the bytes in a file with no name. The system keeps them in memory while it can."""
    with tempfile.TemporaryFile(prefix="farhand-upload-", dir=folder) as file:
        file.writelines(chunks.views(array, 0, array.nbytes))
        file.flush()
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
