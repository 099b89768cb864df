"""Guards: whether the values that a trace took from outside are still what they were."""

from __future__ import annotations

import itertools
import operator
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from types import BuiltinMethodType, MethodType
from typing import Any, TypeAlias

import numpy as np

from farhand._base.trees import is_builtin, leaves
from farhand._functions.symbols import TracedHandle
from farhand._tensor.tensor import Tensor
from farhand_core.dtypes import Array

MAX_COPIED_BYTES = 64 << 20
"""A guard keeps a copy of an array up to this size, and of a larger one a checksum."""

_SMALL_BYTES = 1 << 20  # compared even if read-only, as an older view may not be

ATOMS = (type(None), bool, int, float, complex, str, bytes, range, np.number, np.bool_)

_flattened = itertools.chain.from_iterable


class Place:
    """Guards what a name, an attribute or an item holds. `read` should run no Python code."""

    def __init__(self, label: str, read: Callable[[], Any]) -> None:
        self.label = label
        self.read = read
        self.value = read()

    def holds(self) -> bool:
        return is_same(self.value, self.read())


class Items:
    """Guards all that a list, dict, set or deque holds."""

    def __init__(self, label: str, container: Collection[Any]) -> None:
        self.label = label
        self.views = [container, *([container.values()] if isinstance(container, Mapping) else [])]
        self.items = list(_flattened(self.views))

    def holds(self) -> bool:
        return is_same(tuple(self.items), tuple(_flattened(self.views)))


class Elements:
    """Guards the values of a NumPy array."""

    def __init__(self, label: str, array: Array) -> None:
        self.label = label
        self._array = array
        self._form = array.shape, array.strides, array.dtype
        self._is_frozen = array.nbytes > _SMALL_BYTES and is_frozen(array)
        self._is_copied = array.nbytes <= MAX_COPIED_BYTES
        self.is_slow = not self._is_copied and not self._is_frozen
        if not self._is_frozen:
            self._kept: Any = self._flat().tobytes() if self._is_copied else self._checksum()

    def holds(self) -> bool:
        array = self._array
        if (array.shape, array.strides, array.dtype) != self._form:
            return False
        if self._is_frozen:
            return is_frozen(array)
        if self._is_copied:
            return bool(self._kept.startswith(self._flat()))  # one `memcmp`, and no copy
        return bool(self._kept == self._checksum())

    def _flat(self) -> Any:
        return np.asarray(self._array).ravel("K")

    def _checksum(self) -> int:
        return zlib.crc32(self._flat())


Guard: TypeAlias = Place | Items | Elements


class Guards:
    """The guards of one trace, laid out so that a check which passes is a few loops in C."""

    def __init__(self, by_place: Mapping[Any, Guard]) -> None:
        self.by_place = dict(by_place)
        guards = self.by_place.values()
        places = [guard for guard in guards if isinstance(guard, Place)]
        containers = [guard for guard in guards if isinstance(guard, Items)]
        self._reads = [place.read for place in places]
        self._views = [view for container in containers for view in container.views]
        self._lengths = [len(c.items) // len(c.views) for c in containers for _ in c.views]
        self._values = [place.value for place in places]
        self._values += _flattened(container.items for container in containers)
        self.arrays = [guard for guard in guards if isinstance(guard, Elements)]

    def broken(self) -> Guard | None:
        """Returns a guard that no longer holds, if there is one."""
        found: Iterable[Any] = map(operator.call, self._reads)
        try:
            is_identical = list(map(len, self._views)) == self._lengths and all(
                map(operator.is_, itertools.chain(found, *self._views), self._values)
            )
        except Exception:
            is_identical = False
        for guard in self.arrays if is_identical else self.by_place.values():
            try:
                if not guard.holds():
                    return guard
            except Exception:  # such as a cell that has been emptied
                return guard
        return None


def is_same(old: Any, new: Any) -> bool:
    """Tells whether no code could tell two values apart, now or after a later write to either."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, float | complex | np.inexact):
        return repr(old) == repr(new)  # so that NaN is NaN, and 0.0 is not -0.0
    if isinstance(old, (*ATOMS, np.dtype, MethodType, BuiltinMethodType)):
        return bool(old == new)
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(is_same, old, new))
    return _is_leftover(old, new)


def is_frozen(array: Any) -> bool:
    """Tells whether an array is read-only, as is whatever owns its memory."""
    while isinstance(array, np.ndarray):
        if array.flags.writeable:
            return False
        array = array.base
    try:
        return array is None or memoryview(array).readonly
    except TypeError:
        return False


def _is_leftover(old: Any, new: Any) -> bool:
    """Tells whether both are only tensors that traces left behind. Using one is an error."""
    before, after = (
        [x._root._handle if isinstance(x, Tensor) else None for x in leaves(tree, is_builtin)]
        for tree in (old, new)
    )
    return (
        bool(before and after)
        and all(isinstance(x, TracedHandle) and x._tracer.has_ended for x in before)
        and all(isinstance(x, TracedHandle) for x in after)
    )
