"""Memory that can outlive the array which uses it, to be used again by another."""

from __future__ import annotations

import contextlib
import mmap
from pickle import PickleBuffer
from typing import Any

_HUGE_PAGE = 2 << 20


class Block(mmap.mmap):
    """The base of one array at a time. NumPy points that array's views at it, not at the block."""

    @classmethod
    def fresh(cls, nbytes: int) -> Block:
        """Returns zeroed memory of at least that size."""
        try:
            block = cls(-1, nbytes + -nbytes % _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(f"can't allocate {nbytes} bytes: {error.strerror}") from None
        with contextlib.suppress(AttributeError, OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
        return block


def owns_memory(array: Any) -> bool:
    """Tells whether every other user of the array's memory holds a reference to the array."""
    return array.base is None or type(array.base) in (Block, PickleBuffer)  # see `recycling`
