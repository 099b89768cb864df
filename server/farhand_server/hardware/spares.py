"""Memory that one transfer has finished with, and the next can use."""

from __future__ import annotations

import functools
import itertools
import threading
import time
import weakref
from queue import SimpleQueue
from typing import NamedTuple, Protocol

import numpy as np

from farhand_core.dtypes import Array
from farhand_core.memory.blocks import Block
from farhand_core.ops.base.cells import Ledger
from farhand_core.specs import TensorSpec

MIN_SPARE_BYTES = 4 << 20
KEEP_SPARE_SECONDS = 2.0

_new_key = itertools.count().__next__


class _Counter(Ledger, Protocol):
    used: int
    limit: int


class _Spare(NamedTuple):
    block: Block
    nbytes: int
    owner: object
    expiry: float


class Spares:
    """Large buffers that transfers have finished with, kept briefly for the next of the same size.

    Receiving into memory that has been used before is about twice as fast as into fresh pages.
    Spares count towards the memory limit, and are the first to go when it is near.

    A buffer comes back from a finalizer, which may run anywhere. So the table has no lock:
    whoever pops a spare from it has it.

    Attributes:
        nbytes: The part of `Memory.used` that is spare.
    """

    def __init__(self, memory: _Counter) -> None:
        self.nbytes = 0
        self._memory = memory
        self._spares: dict[int, _Spare] = {}  # oldest first
        self._lent: dict[int, weakref.ref[Array]] = {}
        self._expiries: SimpleQueue[float] = SimpleQueue()
        self._is_tended = False  # whether a thread is seeing to the expiries
        self._tending = threading.Lock()

    def allocate(self, spec: TensorSpec, owner: object) -> Array:
        """Returns a counted array. It holds zeros, or old bytes of the same `owner`'s."""
        block = self._reuse(spec.nbytes, owner)
        with self._memory.reserved(spec.nbytes):
            block = block or Block.fresh(spec.nbytes)
        array = np.ndarray(spec.shape, spec.dtype, buffer=block)
        key = _new_key()
        on_free = functools.partial(self._keep, key, block, spec.nbytes, owner)
        # The older reference is called back last, when the block has ceased to be a spill file's.
        self._lent[key] = weakref.ref(array, on_free)
        with self._tending:
            if not self._is_tended:
                threading.Thread(target=self._expire, name="farhand-spares", daemon=True).start()
                self._is_tended = True
        return self._memory.track(array)

    def drop(self, nbytes: float) -> None:
        """Frees the oldest spares, until they come to `nbytes` or there are no more."""
        for key in self._spares.copy():
            if nbytes > 0 and (spare := self._pop(key)):
                nbytes -= spare.nbytes

    def _reuse(self, nbytes: int, owner: object) -> Block | None:
        for key, spare in reversed(self._spares.copy().items()):
            if spare.nbytes == nbytes and spare.owner is owner and self._pop(key):
                return spare.block
        return None

    def _keep(self, key: int, block: Block, nbytes: int, owner: object, _: object) -> None:
        expiry = time.monotonic() + KEEP_SPARE_SECONDS
        if self._memory.used + nbytes <= self._memory.limit:  # one that was spilled left no gap
            self._memory.used += nbytes
            self.nbytes += nbytes
            self._spares[key] = _Spare(block, nbytes, owner, expiry)
        del self._lent[key]
        self._expiries.put(expiry)

    def _pop(self, key: int) -> _Spare | None:
        if spare := self._spares.pop(key, None):
            self.nbytes -= spare.nbytes
            self._memory.used -= spare.nbytes
        return spare

    def _expire(self) -> None:
        while True:
            expiry = self._expiries.get()
            time.sleep(max(0.0, expiry - time.monotonic()))
            for key in [key for key, s in self._spares.copy().items() if s.expiry <= expiry]:
                self._pop(key)
            with self._tending:
                if not self._lent and not self._spares:
                    self._is_tended = False
                    return
