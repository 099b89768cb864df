"""Which of a device's bytes are in memory and which on disk, and moving them between the two."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any, TypeVar

from numpy import ndarray

from farhand_core.dtypes import Array
from farhand_core.memory.recycling import Recycler
from farhand_core.ops.base.cells import Cell
from farhand_server.hardware.buffers import Account, LargeBuffer
from farhand_server.hardware.disk import Disk

_STREAM_BYTES = 256 << 10  # what each transfer from disk has in memory at a time
_SHED_SECONDS = 0.002

Piece = TypeVar("Piece", bytes, memoryview)

now = itertools.count().__next__
"""Tells the time, as a count of uses."""


class Peak:
    """The most bytes that have been in use since `Residence.watch` made it."""

    nbytes = 0


class Residence:
    """The half of `Memory` that moves bytes. The other half says when.

    One lock covers every change of where bytes are. Reading straight from disk changes nothing,
    and takes only the buffer's own.

    Attributes:
        used: The bytes that are in memory, or reserved.
        peak: The most that `used` has been.
        spilled: The bytes that are only on disk.
        recycler: Has freed buffers. They are not `used`, and go as soon as their room is.
    """

    def __init__(self, limit: int, disk: Disk) -> None:
        self.limit = limit
        self.disk = disk
        self.used = self.peak = self.spilled = 0
        self.recycler = Recycler()
        self._mark = 0  # up to which there is neither a new peak nor a lack of room
        self._peaks: list[weakref.ref[Peak]] = []
        self._large: dict[int, LargeBuffer] = {}  # those that can be spilled, by key
        self._lock = threading.RLock()

    def spill(self, nbytes: float = math.inf) -> str:
        """Writes buffers out until that much is freed. If the disk refused, returns its reason."""
        refusal = ""
        if self.disk.limit:
            with self._lock:
                for buffer in self._victims():
                    if nbytes <= 0:
                        break
                    try:
                        nbytes -= self._write_out(buffer)
                    except OSError as error:  # those that have a file already can still go
                        refusal = refusal or error.strerror or str(error)
        return refusal

    def watch(self) -> Peak:
        """Returns a peak that starts from now, and is kept up for as long as it lives."""
        peak = Peak()
        with self._lock:
            self._peaks = [*(key for key in self._peaks if key()), weakref.ref(peak)]
            peak.nbytes, self._mark = self.used, min(self.used, self._mark)
        return peak

    def check(self, array: Array, start: int, end: int) -> None:
        """Raises if any of those bytes are on disk and damaged."""
        if (buffer := self._find(array)) is not None:
            for number in sorted(buffer.missing(array, start, end)):
                with buffer.lock:
                    buffer.check(number)

    def streamed(self, array: Array, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Passes on the pieces of an array that is being sent, straight from disk if it is there.

        That takes no room, so any number of tensors can be sent at once.
        """
        buffer = self._find(array)
        for piece in pieces:
            step = _STREAM_BYTES if self.spilled and type(piece) is memoryview else len(piece)
            for start in range(0, len(piece), step):
                yield piece[start : start + step]
                if buffer is not None:
                    self._shed([buffer])

    def _find(self, value: Any) -> LargeBuffer | None:
        if type(value) is Cell:
            value = value.peek()
        if type(value) is not ndarray:
            return None
        return self._large.get(id(value.base if type(value.base) is ndarray else value))

    def _count(self, nbytes: int) -> None:
        self.used += nbytes
        self.recycler.trim(self.limit - self.used)
        if self.used > self._mark:
            self.peak = max(self.peak, self.used)
            peaks = [peak for key in self._peaks if (peak := key())]
            for peak in peaks:
                peak.nbytes = max(peak.nbytes, self.used)
            room = self.limit - self.recycler.nbytes
            self._mark = min(self.peak, room, *(peak.nbytes for peak in peaks))

    def _can_spill(self) -> bool:
        return any(not b.pins and b.can_shrink for b in self._large.copy().values())

    def _victims(self) -> list[LargeBuffer]:
        """Returns the buffers that can be spilled, those that will be missed least first."""
        buffers = [b for b in self._large.copy().values() if not b.pins and b.can_shrink]
        turns: dict[LargeBuffer, int] = {}
        for account in {buffer.user for buffer in buffers}:
            turns.update({buffer: turn for turn, buffer in enumerate(self._upcoming(account))})
        return sorted(
            buffers,
            key=lambda b: (b.user.is_attached, -turns.get(b, math.inf), b.used_at),
        )

    def _upcoming(self, account: Account) -> list[LargeBuffer]:
        return [b for b in dict.fromkeys(map(self._find, account.upcoming())) if b is not None]

    def _write_out(self, buffer: LargeBuffer) -> int:
        # Pinning takes no lock. It counts first and looks second, so one of the two sees the other.
        buffer.is_settled = False
        before = buffer.spilled
        try:
            if not buffer.pins and (owner := buffer()) is not None:
                with buffer.lock:
                    buffer.write_out(owner, self.disk)
        finally:
            buffer.is_settled = not buffer.absent
        nbytes = buffer.spilled - before
        self.used -= nbytes
        self.spilled += nbytes
        return nbytes

    def _read_in(self, wanted: dict[LargeBuffer, set[int]]) -> None:
        """Reads back chunks that are counted already. If one is damaged, the rest cease to be."""
        unread = sum(buffer.size_of(chunks) for buffer, chunks in wanted.items())
        try:
            for buffer, chunks in wanted.items():
                buffer.used_at = now()
                for number in sorted(chunks):
                    with buffer.lock:
                        nbytes = buffer.read_in(number)
                    self.spilled -= nbytes
                    unread -= nbytes
            self._shed(wanted)
        finally:
            self.used -= unread

    def _read_ahead(self, account: Account, nbytes: float) -> None:
        for buffer in self._upcoming(account):
            if nbytes > 0 and buffer.spilled:
                nbytes -= buffer.spilled
                buffer.read_ahead()

    def _shed(self, buffers: Iterable[LargeBuffer]) -> None:
        for buffer in buffers:
            if buffer.absent:
                with buffer.lock:
                    buffer.shed()

    @contextlib.contextmanager
    def _shedding(self, buffers: Collection[LargeBuffer]) -> Iterator[None]:
        """Keeps taking back the memory that a kernel fills by reading what is on disk."""
        done = threading.Event()

        def shed() -> None:
            while not done.wait(_SHED_SECONDS):
                self._shed(buffers)
            self._shed(buffers)

        thread = threading.Thread(target=shed, name="farhand-spill", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
