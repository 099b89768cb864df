"""Spares a loop over `x[starts[i] : starts[i + 1]]` its two waits a step.

Python needs each of those bounds as an int. Once enough elements of one value have been fetched
for that, all of it is, and the rest are looked up here. Values never change, so none goes stale.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from farhand._runtime.device import TensorHandle
from farhand_core.dtypes import Array
from farhand_core.ops.slices import Bounds

_BYTES_A_WAIT = 64 << 10  # fetching this much takes about as long as one round trip
_MAX_BYTES = 16 << 20


class _Element(NamedTuple):
    whole: weakref.ref[TensorHandle]  # a plain reference would make a write to it copy
    position: Bounds


class _Whole:
    __slots__ = ("values", "waits")

    def __init__(self) -> None:
        self.values: Array | None = None
        self.waits = 0


def note(element: TensorHandle, whole: TensorHandle, position: Bounds) -> None:
    """Hears that `element` was taken from `whole`."""
    if whole.device._is_remote and whole.spec.nbytes <= _MAX_BYTES:
        element._offsets = _Element(weakref.ref(whole), position)


def recall(element: TensorHandle | None) -> Any:
    """Returns the value of an element, unless it is best fetched by itself."""
    origin = getattr(element, "_offsets", None)
    if type(origin) is not _Element or (whole := origin.whole()) is None:
        return None
    if not hasattr(whole, "_offsets"):
        whole._offsets = _Whole()
    known = whole._offsets
    if known.values is None:
        if known.waits * _BYTES_A_WAIT < whole.spec.nbytes:
            assert element is not None
            value = element.device._download([element])()[0]
            known.waits += 1
            return value.item()
        known.values = whole.device._download([whole])()[0]
    return known.values.item(*origin.position)
