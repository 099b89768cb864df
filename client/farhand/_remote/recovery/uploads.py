"""This process's own copy of an upload, which it keeps until the next cut.

A large one brings on no cut until the next comes, and by then its tensor may well be gone. The
next one then takes over its memory or its file, whose pages fill twice as fast as new ones.
"""

from __future__ import annotations

import contextlib
import mmap
import operator
import tempfile
import time
import weakref
from collections.abc import Callable

import numpy as np

from farhand._remote.recovery import cuts
from farhand._remote.recovery.log import Upload
from farhand_core.dtypes import Array
from farhand_core.memory import disks
from farhand_core.memory.ownership import is_exclusive
from farhand_core.net import forks
from farhand_core.transfer import chunks

MEMORY_BYTES = 256 << 20
"""Large uploads are kept in memory up to this, and past it in files, which is slower."""

_LARGE_BYTES = 16 << 20  # a smaller one counts as any other part of the log
_CUT_BYTES = MEMORY_BYTES // 4
_ROOM_SECONDS = 0.1  # is enough for a cut that has nothing to write
_LOOK_SECONDS = 0.001

# No bytecode runs as one goes, so a thread that finds it gone also finds its store let go of.
_large: set[weakref.ref[Kept]] = set()
forks.in_each_child(_large.clear)  # a child shares its parent's files, and must inherit none


class _Buffer:
    def __init__(self, nbytes: int) -> None:
        self.array: Array = np.empty(nbytes, np.uint8)

    def write(self, array: Array) -> None:
        np.copyto(self.array.view(array.dtype.newbyteorder("=")).reshape(array.shape), array)


class _Spool:
    """A file with no name. The system keeps it in memory while it can."""

    array: Array

    def __init__(self, nbytes: int) -> None:
        if not ((folder := disks.usual_folder()) and disks.has_room(folder, nbytes)):
            raise OSError("no disk has room")
        self._file = tempfile.TemporaryFile(prefix="farhand-upload-", dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close).atexit = False

    def write(self, array: Array) -> None:
        self._file.seek(0)
        self._file.writelines(chunks.views(array, 0, array.nbytes))
        self._file.flush()
        mapping = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        self.array = np.frombuffer(mapping, np.uint8)


class Kept(Upload):
    """The bytes that the tensor `id` is to have. They are in `store` once `fill` has returned."""

    def __init__(self, id: int, nbytes: int, ask_for_cut: Callable[[], None]) -> None:
        self.id = id
        self.store: _Buffer | _Spool | None = None
        self._ask_for_cut = ask_for_cut
        self._kind: type[_Buffer | _Spool] = _Buffer
        self._heirlooms: dict[int, _Buffer | _Spool] = {}
        if nbytes <= _LARGE_BYTES:
            self.nbytes = nbytes
        else:
            self.bulk = nbytes
            self._kind = _Buffer if nbytes <= MEMORY_BYTES else _Spool
            self._make_way()

    def fill(self, array: Array) -> None:
        """With no room for it anywhere, it does without, and asks for a cut."""
        if self.bulk:
            self._wait_for_room(lambda other: other.is_going)
            if self._is_crowded():
                self._kind = _Spool
        for kind in dict.fromkeys([self._kind, _Spool]):
            self._kind = kind
            with contextlib.suppress(MemoryError, OSError):
                store = self._inherit() or kind(array.nbytes)
                store.write(array)
                self.store = store
                return
        self.flaw = "this process had no room for a copy of an upload, and no worker had one yet"
        self._ask_for_cut()

    def _make_way(self) -> None:
        """Waits for the cuts that it needs to get their marks, which none can during an upload."""
        self._heirlooms = {x.id: x.store for x in _kept() if x.store and x.bulk == self.bulk}
        if self._is_crowded() or (self._kind is _Buffer and self._taken() >= _CUT_BYTES):
            for ask in [other._ask_for_cut for other in self._others()]:
                ask()
        self._wait_for_room(lambda other: other.is_done and not other.is_going)
        _large.add(weakref.ref(self, _large.discard))

    def _wait_for_room(self, is_worth_it: Callable[[Kept], bool]) -> None:
        deadline = time.monotonic() + _ROOM_SECONDS
        while self._is_crowded() and any(map(is_worth_it, self._others())):
            if time.monotonic() > deadline:
                return
            time.sleep(_LOOK_SECONDS)

    def _inherit(self) -> _Buffer | _Spool | None:
        """Takes the store of one that has gone meanwhile, unless another upload has it in sight."""
        stores, self._heirlooms = self._heirlooms, {}
        for id in stores:
            if type(stores[id]) is self._kind and is_exclusive(operator.itemgetter(id), stores):
                return stores[id]
        return None

    def _others(self) -> list[Kept]:
        return [other for other in _kept() if other._kind is self._kind and other is not self]

    def _taken(self) -> int:
        return sum(other.bulk for other in self._others())

    def _is_crowded(self) -> bool:
        limit = MEMORY_BYTES if self._kind is _Buffer else cuts.BULK_BYTES
        return self._taken() + self.bulk > limit


def _kept() -> list[Kept]:
    return [kept for ref in _large.copy() if (kept := ref())]
