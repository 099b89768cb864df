"""A cache that is bounded by bytes, for keys such as an op's operands and attributes."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")
Key = tuple[Any, ...]

# Rough figures for a key and all that is derived from it, in this process and on a worker.
ENTRY_BYTES = 512
_ITEM_BYTES = 64

_LARGE_BYTES = 4096
_SMALL_BUDGET = 4 << 20
_LARGE_BUDGET = 2 << 20


class Cache(Generic[Value]):
    """Drops its oldest entries. Large ones have a budget apart, so they push out no small ones.

    It takes no lock. A race, or Ctrl-C, can at worst miscount one entry.

    Attributes:
        get: That of a plain dict, so a hit runs no Python code.
    """

    def __init__(self) -> None:
        self._values: dict[Key, Value] = {}
        self._small, self._large = _Budget(_SMALL_BUDGET), _Budget(_LARGE_BUDGET)
        self.get: Callable[[Key], Value | None] = self._values.get

    def add(self, key: Key, value: Value, nbytes: int | None = None) -> Value:
        """Returns `value`. By default it counts in proportion to its key."""
        nbytes = ENTRY_BYTES + _footprint(key) if nbytes is None else nbytes
        budget = self._small if nbytes < _LARGE_BYTES else self._large
        with contextlib.suppress(StopIteration, RuntimeError):  # it is empty, or has just changed
            while budget.used + nbytes > budget.limit:
                self.discard(next(iter(budget.sizes)))
        budget.release(key)
        budget.sizes[key] = nbytes
        budget.used += nbytes
        self._values[key] = value
        return value

    def discard(self, key: Key) -> None:
        self._values.pop(key, None)
        self._small.release(key)
        self._large.release(key)

    def discard_where(self, is_unwanted: Callable[[Key], bool]) -> None:
        for key in filter(is_unwanted, self):
            self.discard(key)

    def __iter__(self) -> Iterator[Key]:
        return iter(list(self._values))


class _Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.sizes: collections.OrderedDict[Key, int] = collections.OrderedDict()

    def release(self, key: Key) -> None:
        nbytes = self.sizes.pop(key, 0)
        self.used -= nbytes


def _footprint(item: object) -> int:
    if isinstance(item, tuple):
        return _ITEM_BYTES * len(item) + sum(map(_footprint, item))
    return 2 * len(item) if isinstance(item, str | bytes) else 0
