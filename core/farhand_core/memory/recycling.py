"""The memory of freed results, kept a moment for the next of the same size.

A training step frees all its activations and then makes them again. The C library would give them
back to the system each time, and a fresh page takes longer to fault in than most ops take to fill.
"""

from __future__ import annotations

import math
import threading
import time
import weakref
from pickle import PickleBuffer
from queue import SimpleQueue

import numpy as np

from farhand_core.dtypes import Array, DType

LEAST_BYTES = 128 << 10
_MOST_BYTES = 32 << 20  # beyond which huge pages make faults cheap
_MOST_ZEROS = 4 << 20  # more come as fresh pages, which cost nothing unless they are touched
_CACHE_LINE = 64
_SECONDS = 1.0


class _Generation:
    """The buffers that were freed in one span of time, by size.

    They come back from finalizers, which may run anywhere. So there is no lock: whoever pops one
    has it.
    """

    def __init__(self) -> None:
        self.nbytes = 0
        self.buffers: dict[int, list[PickleBuffer]] = {}
        self.opened: SimpleQueue[None] = SimpleQueue()

    def of_size(self, nbytes: int) -> list[PickleBuffer]:
        if not self.buffers:
            self.opened.put(None)
        return self.buffers.setdefault(nbytes, [])

    def take(self, nbytes: int) -> PickleBuffer | None:
        try:
            buffer = self.buffers[nbytes].pop()
        except LookupError:
            return None
        self.nbytes -= nbytes
        return buffer


class _Loan(weakref.ref[Array]):
    __slots__ = ("buffer", "nbytes")

    buffer: PickleBuffer
    nbytes: int


class Recycler:
    """Keeps up to `capacity` bytes, for one or two calls of `age`."""

    def __init__(self, capacity: int = 0) -> None:
        self.capacity = capacity
        self._young, self._old = _Generation(), _Generation()
        self._loans: dict[int, _Loan] = {}

    @property
    def nbytes(self) -> int:
        return self._young.nbytes + self._old.nbytes

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Does as `np.empty`."""
        nbytes = math.prod(shape) * dtype.itemsize
        if not LEAST_BYTES <= nbytes <= min(self.capacity, _MOST_BYTES):
            return np.empty(shape, dtype)
        young, old = self._young, self._old
        if nbytes not in young.buffers and nbytes not in old.buffers:
            young.of_size(nbytes)  # a size that comes only once is not worth keeping
            return np.empty(shape, dtype)
        buffer = young.take(nbytes) or old.take(nbytes) or _fresh(nbytes)
        array = np.ndarray(shape, dtype, buffer)  # type: ignore[arg-type]
        # The oldest reference is called back last, when the memory has ceased to be a spill file's.
        loan = _Loan(array, self._keep)
        loan.buffer, loan.nbytes = buffer, nbytes
        self._loans[id(loan)] = loan
        return array

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        if LEAST_BYTES <= math.prod(shape) * dtype.itemsize <= _MOST_ZEROS:
            array = self.empty(shape, dtype)
            if array.base is not None:
                array.fill(0)
                return array
        return np.zeros(shape, dtype)

    def trim(self, room: int) -> None:
        """Frees buffers until no more than `room` bytes are kept."""
        for generation in (self._old, self._young) if self.nbytes > room else ():
            for nbytes in generation.buffers.copy():
                while self.nbytes > room and generation.take(nbytes):
                    pass

    def age(self) -> None:
        self._old, self._young = self._young, _Generation()

    def start(self, capacity: int) -> None:
        """Has this process recycle from now on. That is for workers, not a user's own program."""
        self.capacity = capacity
        threading.Thread(target=self._keep_aging, name="farhand-recycler", daemon=True).start()

    def _keep(self, loan: _Loan) -> None:
        del self._loans[id(loan)]
        if self.nbytes + loan.nbytes <= self.capacity:
            young = self._young
            young.nbytes += loan.nbytes
            young.of_size(loan.nbytes).append(loan.buffer)

    def _keep_aging(self) -> None:
        while True:
            if not self._old.buffers:
                self._young.opened.get()
            time.sleep(_SECONDS)
            self.age()


def _fresh(nbytes: int) -> PickleBuffer:
    """The wrapper is no array, so NumPy points views at the array that borrows it."""
    memory = np.empty(nbytes + _CACHE_LINE, np.uint8)
    return PickleBuffer(memory[-memory.ctypes.data % _CACHE_LINE :][:nbytes])  # type: ignore[arg-type]


RECYCLER = Recycler()
empty, zeros = RECYCLER.empty, RECYCLER.zeros
