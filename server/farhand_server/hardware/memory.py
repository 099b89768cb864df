"""How much memory a device's tensors hold, and how much they may."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from farhand_core.dtypes import Array
from farhand_core.errors import OutOfMemoryError
from farhand_core.memory.sizes import format_size
from farhand_server.hardware.spares import Spares


class _Buffer(weakref.ref[Any]):
    __slots__ = ("key", "nbytes")

    key: int
    nbytes: int


class Memory:
    """Counts each buffer once, from when a tensor first uses it until NumPy frees it.

    Every session's thread changes `used` without a lock. That is safe because CPython never
    switches threads within an augmented assignment of two ints to a plain attribute.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.spares = Spares(self)
        self._buffers: dict[int, _Buffer] = {}
        self._on_free = self._freed  # bound once, not for every op

    def track(self, array: Array) -> Array:
        """Counts the buffer under `array`, and raises if that is one too many."""
        owner = array.base
        if owner is None or type(owner) is not type(array):
            owner = array
        key = id(owner)
        if key not in self._buffers:
            nbytes = owner.nbytes
            if self.used + nbytes > self.limit:
                self._make_room(nbytes)
            buffer = self._buffers[key] = _Buffer(owner, self._on_free)
            buffer.key = key
            buffer.nbytes = nbytes
            self.used += nbytes
        return array

    @contextlib.contextmanager
    def reserved(self, nbytes: int) -> Iterator[None]:
        """Holds room for a result while it is computed, or raises before anything is allocated."""
        if nbytes and self.used + nbytes > self.limit:
            self._make_room(nbytes)
        self.used += nbytes
        try:
            yield
        finally:
            self.used -= nbytes

    def _freed(self, buffer: _Buffer) -> None:
        del self._buffers[buffer.key]
        self.used -= buffer.nbytes

    def _make_room(self, nbytes: int) -> None:
        self.spares.drop(self.used + nbytes - self.limit)
        if self.used + nbytes > self.limit:
            raise self._refusal(nbytes)

    def _refusal(self, nbytes: int) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"{format_size(nbytes)} more would pass the memory limit: {format_size(self.used)} "
            f"of {format_size(self.limit)} is in use. Delete tensors, or raise --memory-limit"
        )
