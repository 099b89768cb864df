"""The record of each buffer under a device's tensors, and how a large one goes to disk and back.

A buffer that is spilled keeps its address: its bytes are written to a file, which is then mapped
over its pages. So the views, variables and transfers that share it need not be found, and any of
them may read it at any time. Only a write has to pin it first.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from numpy.lib.array_utils import byte_bounds
from xxhash import xxh3_128_digest

from farhand_core.dtypes import Array
from farhand_core.errors import CorruptFileError
from farhand_core.memory.blocks import LastWish
from farhand_server.hardware.disk import Disk
from farhand_server.hardware.pages import Pages

CHUNK_BYTES = 1 << 20  # the least that is checked and read back


class Account:
    """A session, as a device's memory sees it.

    Attributes:
        nbytes: The size of the large buffers that it has made, in memory or not.
        small_nbytes: The same for the others, where there is a ration.
        seconds: The time that its own thread has run for.
        is_attached: Whether its client is connected.
        upcoming: Yields the values that its queued work uses, soonest first. Any thread calls it.
    """

    def __init__(self, upcoming: Callable[[], Iterable[Any]] = tuple) -> None:
        self.nbytes = self.small_nbytes = 0
        self.seconds = self._taken = 0.0
        self.is_attached = False
        self.upcoming = upcoming

    @property
    def total(self) -> int:
        return self.nbytes + self.small_nbytes

    def take_seconds(self) -> float:
        """Returns by how much `seconds` has grown since the last call."""
        before, self._taken = self._taken, self.seconds
        return self._taken - before


class Buffer(weakref.ref[Any]):
    """Refers to the array that owns the memory. `key` is that array's id."""

    __slots__ = ("key", "nbytes")

    key: int
    nbytes: int


class LargeBuffer(Buffer):
    """One that is worth spilling. Whoever moves its bytes holds its `lock`, and the array.

    Attributes:
        account: The session that made it.
        user: The session that used it last.
        used_at: When that was, as a count of uses.
        pins: How many need it to stay as it is.
        is_filling: Whether one of those is a transfer into it.
        is_settled: Whether all of it is in memory, and nobody is about to change that.
        absent: The numbers of the chunks that are only on disk.
        spilled: Their size.
    """

    __slots__ = (
        "_digests",
        "_pages",
        "_unmapping",
        "absent",
        "account",
        "is_filling",
        "is_settled",
        "lock",
        "pins",
        "spilled",
        "used_at",
        "user",
    )

    __hash__ = object.__hash__  # a plain reference goes by its array
    __eq__ = object.__eq__

    def start(self, account: Account, now: int) -> None:
        self.account = self.user = account
        self.used_at = now
        self.lock = threading.Lock()
        self.pins = self.spilled = 0
        self.is_filling = False
        self.is_settled = True
        self.absent: set[int] = set()
        self._pages = Pages(0, 0)  # until it has a file
        self._digests: list[bytes] = []  # of the file's chunks
        self._unmapping: LastWish | None = None

    @property
    def can_shrink(self) -> bool:
        return not self._digests or len(self.absent) < len(self._digests)

    def missing(self, array: Array, start: int = 0, end: int | None = None) -> set[int]:
        """Returns the absent chunks that a view spans, or that hold those bytes of it."""
        if not self.absent or not array.size:
            return set()
        low, high = (bound - self._pages.address for bound in byte_bounds(array))
        if end is not None and array.flags.c_contiguous:
            low, high = low + start, low + end
        return self.absent.intersection(range(low // CHUNK_BYTES, -(-high // CHUNK_BYTES)))

    def size_of(self, chunks: Iterable[int]) -> int:
        return sum(self._chunk(number).nbytes for number in chunks)

    def write_out(self, owner: Array, disk: Disk) -> None:
        """Makes every chunk absent. If the disk raises `OSError`, nothing has changed."""
        if not self._digests:
            self._pages = Pages.within(owner.ctypes.data, self.nbytes)
        numbers = range(-(-self._pages.nbytes // CHUNK_BYTES))
        # Kernels overwrite buffers in many places, and comparing asks none of them to say so.
        if self._digests and all(map(self._is_as_written, set(numbers) - self.absent)):
            self._pages.release()
        else:
            with disk.new_file(self._pages.nbytes, replaces=bool(self._digests)) as file:
                digests = [self._write(number, file.write) for number in numbers]
                file.flush()
                self._pages.map_file(file.fileno())
            if not self._digests:
                self._unmap_at_end_of(owner)
            self._digests = digests
        self.absent = set(numbers)
        self.spilled = self._pages.nbytes

    def read_ahead(self) -> None:
        for number in sorted(self.absent.copy()):
            self._chunk(number).read_ahead()

    def read_in(self, number: int) -> int:
        """Makes an absent chunk present, and returns its size."""
        self._verify(number)
        self.absent.remove(number)
        nbytes = self._chunk(number).nbytes
        self.spilled -= nbytes
        self.is_settled = not self.absent
        return nbytes

    def check(self, number: int) -> None:
        """Raises if an absent chunk is damaged, and leaves it absent."""
        if number in self.absent:
            self._verify(number)
            self.shed()  # the system maps a chunk's neighbours along with it

    def shed(self) -> None:
        """Gives back the memory that readers of absent chunks have made the system fill."""
        if (_owner := self()) is None:  # which keeps the pages ours meanwhile
            return
        if not self.can_shrink:
            self._pages.release()
            return
        for _, run in itertools.groupby(enumerate(sorted(self.absent)), lambda x: x[1] - x[0]):
            numbers = [number for _, number in run]
            self._pages.part(numbers[0] * CHUNK_BYTES, len(numbers) * CHUNK_BYTES).release()

    def _verify(self, number: int) -> None:
        chunk = self._chunk(number)
        if not (chunk.read_in() and self._is_as_written(number)):
            chunk.release()
            raise CorruptFileError(
                "a tensor that was spilled to disk did not come back as it was written. "
                "Check the disk of --spill-dir"
            )

    def discard(self, disk: Disk) -> None:
        """Lets go of the file, if there is one. The array has ended."""
        if self._digests:
            self._unmapping = None
            disk.forget(self._pages.nbytes)

    def _unmap_at_end_of(self, owner: Array) -> None:
        """The pages must be ordinary memory again before they can be anybody else's."""
        wish = LastWish(self._pages.map_zeros, owner.base)
        if owner.base is None:
            wish.leave_with(owner)
        else:
            self._unmapping = wish

    def _write(self, number: int, write: Callable[[memoryview], int]) -> bytes:
        chunk = self._chunk(number)
        write(chunk.data())
        if number not in self.absent:
            return xxh3_128_digest(chunk.data())
        chunk.release()
        return self._digests[number]  # it has not been checked, and will be

    def _is_as_written(self, number: int) -> bool:
        return xxh3_128_digest(self._chunk(number).data()) == self._digests[number]

    def _chunk(self, number: int) -> Pages:
        return self._pages.part(number * CHUNK_BYTES, CHUNK_BYTES)
