"""Counts small results a few dozen at a time, by when most of them are gone."""

from __future__ import annotations

from typing import Any

from numpy import ndarray

from farhand_core.ops.base.cells import SMALL_BYTES
from farhand_server.hardware.memory import Memory

LENGTH = 64
_HEADROOM = 4 * LENGTH * SMALL_BYTES


class Tally:
    """Counting a buffer and its end takes longer than a small kernel does to make it.

    The executor settles up before any other kind of op or a command, and after each batch. So a
    result has been counted before anything but its id, or a view, can hold it. A variable that
    takes one counts it itself.

    Attributes:
        ids: Those of the results that have yet to be counted, `LENGTH` at most.
        ceiling: While the memory in use is below this, none of them could have been refused.
    """

    __slots__ = ("_values", "ceiling", "ids", "memory")

    def __init__(self, values: dict[int, Any], memory: Memory) -> None:
        self._values = values
        self.memory = memory
        self.ids: list[int] = []
        self.ceiling = 0 if memory.ration else memory.limit - _HEADROOM

    def settle(self) -> int:
        """Counts the results that are still there. Returns how many were made."""
        count = len(self.ids)
        for value in map(self._values.get, filter(self._values.__contains__, self.ids)):
            if type(value) is ndarray:
                self.memory.track(value, is_due=True)
        self.ids.clear()
        return count
