"""Whether something may be overwritten, because nobody else can see it.

Tensors, tapes, views and transfers hold a value by an ordinary reference, so the interpreter
knows how many holders it has. What that count includes besides them differs from one Python to
the next. So a value is counted only straight out of its container, never through a variable, and
the count is compared with that of a probe which was taken the same way.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

from farhand_core.memory.blocks import owns_memory

Getter = Callable[[Any], Any]
"""An `itemgetter` or `attrgetter`, which finds a value in its container."""

FIRST: Getter = operator.itemgetter(0)


def _references(get: Getter, container: object) -> int:
    return sys.getrefcount(get(container))


def _overhead() -> int | None:
    """Returns what a count has besides the holders, or `None` if counts don't follow holders."""
    probe = [object()]
    alone = _references(FIRST, probe)
    probe *= 2
    return alone - 1 if _references(FIRST, probe) == alone + 1 else None


_OVERHEAD = _overhead()


def is_exclusive(get: Getter, container: object, holders: int = 1) -> bool:
    """Tells whether `get(container)` has no more holders than the caller knows of.

    The container is one. The caller must not have the value in a variable.
    """
    return sys.getrefcount(get(container)) - holders == _OVERHEAD


def is_writable(get: Getter, container: object, holders: int = 1) -> bool:
    """Like `is_exclusive`, for an array that is to be overwritten as one block."""
    # NumPy points every view at the array that owns the memory, so views count as holders.
    if sys.getrefcount(get(container)) - holders != _OVERHEAD:
        return False
    array = get(container)
    is_block: bool = array.flags.c_contiguous
    return is_block and (array.base is None or owns_memory(array))
