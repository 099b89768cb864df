"""Turns the key of `x[key]` into the attributes and operands of an op."""

from __future__ import annotations

import operator
from typing import Any

from farhand_core.errors import OutOfRangeError, translate
from farhand_core.ops.views import Pattern


def parse_basic(key: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[Pattern, list[int]]:
    """Reads a key made of ints, slices, `None` and `...`, and checks it against `shape`."""
    indexed = sum(entry is not None and entry is not ... for entry in key)
    if indexed > len(shape):
        raise OutOfRangeError(f"{indexed} indices are too many for the shape {shape}")
    if sum(entry is ... for entry in key) > 1:
        raise OutOfRangeError("an index can have only one ellipsis ('...')")
    pattern: list[Any] = []
    positions = []
    axis = 0
    for entry in key:
        if entry is None:
            pattern.append(None)
        elif entry is ...:
            pattern += ["all"] * (len(shape) - indexed)
            axis += len(shape) - indexed
        elif isinstance(entry, slice):
            taken = _slice_range(entry, shape[axis])
            if taken == range(shape[axis]):
                pattern.append("all")
            else:
                pattern.append((len(taken), taken.step if len(taken) > 1 else 1))
                positions.append(taken.start if taken else 0)
            axis += 1
        else:
            pattern.append("index")
            positions.append(_position(entry, axis, shape[axis]))
            axis += 1
    return tuple(pattern), positions


def _slice_range(entry: slice, size: int) -> range:
    try:
        return range(size)[entry]
    except (TypeError, ValueError) as error:
        raise translate(error) from None


def _position(entry: Any, axis: int, size: int) -> int:
    try:
        position = operator.index(entry)
    except TypeError:
        raise OutOfRangeError(f"{entry!r} is not a valid index") from None
    if not -size <= position < size:
        raise OutOfRangeError(f"index {position} is out of bounds for axis {axis} with size {size}")
    return position % size
