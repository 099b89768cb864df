"""The memory of freed arrays, kept a moment for the next of the same size.

A training step frees all its activations and then makes them again, and a loop receives the same
sizes at each turn. The C library would give them back to the system each time, and a fresh page
takes longer to fault in than most ops or transfers take to fill.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import threading
import time
import weakref
from collections.abc import Hashable
from pickle import PickleBuffer
from typing import NamedTuple

import numpy as np

from farhand_core.dtypes import Array, DType

LEAST_BYTES = 128 << 10
AGE_SECONDS = 1.0

_MOST_BYTES = 32 << 20  # of a result, beyond which huge pages make faults cheap
_MOST_ZEROS = 4 << 20  # more come as fresh pages, which cost nothing unless they are touched
_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20


class Kind(NamedTuple):
    """Buffers of one kind can stand in for each other.

    A kernel overwrites all of its result, which so needs no `owner`. A transfer might not, so its
    buffer goes only to one that may see the old bytes.
    """

    nbytes: int
    owner: Hashable = None


class _Generation:
    """The buffers that were freed in one span of time.

    They come back from finalizers, which may run anywhere. So there is no lock: whoever pops one
    has it.
    """

    def __init__(self) -> None:
        self.nbytes = self.owned_nbytes = 0
        self.buffers: dict[Kind, list[PickleBuffer]] = {}

    def add(self, kind: Kind, buffer: PickleBuffer) -> None:
        self._count(kind, kind.nbytes)
        self.buffers.setdefault(kind, []).append(buffer)

    def take(self, kind: Kind) -> PickleBuffer | None:
        try:
            buffer = self.buffers[kind].pop()
        except LookupError:
            return None
        self._count(kind, -kind.nbytes)
        return buffer

    def _count(self, kind: Kind, nbytes: int) -> None:
        self.nbytes += nbytes
        if kind.owner is not None:
            self.owned_nbytes += nbytes


class _Loan(weakref.ref[Array]):
    __slots__ = ("buffer", "kind")

    buffer: PickleBuffer
    kind: Kind


class Recycler:
    """Keeps buffers for one or two calls of `age`. Whoever counts memory must `trim` them.

    Attributes:
        capacity: The most bytes of results to keep. With 0 nothing at all is kept.
    """

    def __init__(self, capacity: int = 0) -> None:
        self.capacity = capacity
        self._young, self._old = _Generation(), _Generation()
        self._loans: dict[int, _Loan] = {}

    @property
    def nbytes(self) -> int:
        return self._young.nbytes + self._old.nbytes

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Does as `np.empty`, for a kernel's result."""
        nbytes = math.prod(shape) * dtype.itemsize
        if not LEAST_BYTES <= nbytes <= min(self.capacity, _MOST_BYTES):
            return np.empty(shape, dtype)
        kind = Kind(nbytes)
        if kind not in self._young.buffers and kind not in self._old.buffers:
            self._young.buffers.setdefault(kind, [])  # a size that comes once is not worth keeping
            return np.empty(shape, dtype)
        return self.lend(kind, self.take(kind) or _aligned(nbytes), shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        if LEAST_BYTES <= math.prod(shape) * dtype.itemsize <= _MOST_ZEROS:
            array = self.empty(shape, dtype)
            if array.base is not None:
                array.fill(0)
                return array
        return np.zeros(shape, dtype)

    def take(self, kind: Kind) -> PickleBuffer | None:
        return self._young.take(kind) or self._old.take(kind)

    def lend(self, kind: Kind, buffer: PickleBuffer, shape: tuple[int, ...], dtype: DType) -> Array:
        """Returns an array over a buffer, which comes back when the array and its views are gone.

        The buffer is no array, so NumPy points views at the array that borrows it.
        """
        array = np.ndarray(shape, dtype, buffer)  # type: ignore[arg-type]
        # The oldest reference is called back last, when the memory has ceased to be a spill file's.
        loan = _Loan(array, self._keep)
        loan.buffer, loan.kind = buffer, kind
        self._loans[id(loan)] = loan
        return array

    def trim(self, room: int) -> None:
        """Frees buffers until no more than `room` bytes are kept."""
        for generation in (self._old, self._young) if self.nbytes > room else ():
            for kind in generation.buffers.copy():
                while self.nbytes > room and generation.take(kind):
                    pass

    def age(self) -> None:
        self._old, self._young = self._young, _Generation()

    def start(self, capacity: int) -> None:
        """Has this process recycle from now on. That is for workers, not a user's own program."""
        self.capacity = capacity
        threading.Thread(target=self._keep_aging, name="farhand-recycler", daemon=True).start()

    def _keep(self, loan: _Loan) -> None:
        del self._loans[id(loan)]
        young, old, kind = self._young, self._old, loan.kind
        results = young.nbytes - young.owned_nbytes + old.nbytes - old.owned_nbytes
        if results + kind.nbytes <= self.capacity if kind.owner is None else self.capacity:
            young.add(kind, loan.buffer)

    def _keep_aging(self) -> None:
        while True:
            time.sleep(AGE_SECONDS)
            self.age()


def _aligned(nbytes: int) -> PickleBuffer:
    memory = np.empty(nbytes + _CACHE_LINE, np.uint8)
    return PickleBuffer(memory[-memory.ctypes.data % _CACHE_LINE :][:nbytes])  # type: ignore[arg-type]


def zero_pages(nbytes: int) -> PickleBuffer:
    """Returns at least that much memory, straight from the system, in huge pages if it can be."""
    try:
        pages = mmap.mmap(-1, nbytes + -nbytes % _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"can't allocate {nbytes} bytes: {error.strerror}") from None
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return PickleBuffer(pages)


RECYCLER = Recycler()
empty, zeros = RECYCLER.empty, RECYCLER.zeros
