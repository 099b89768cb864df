"""What becomes of one tile under a view op, for reading the view and for writing through it."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from farhand._sharding.algorithms.creation import diagonal_span
from farhand._sharding.layouts import Box, Shape, places_within, shape_of
from farhand_core.ops import views
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.ops.matrices import DIAGONAL


class Followed(NamedTuple):
    """The op's operands and attributes for the tile alone, and the tile's box of the view."""

    positions: Sequence[Any]
    attrs: Attrs
    box: Box


class NoBox(Exception):
    """A tile's elements don't make one box of the view."""


def follow(
    op: OpDef, box: Box, old: Shape, new: Shape, positions: Sequence[Any], attrs: Attrs
) -> Followed | None:
    """Returns `None` if the view, which must not be empty, has nothing of the tile."""
    match op:
        case views.GETITEM:
            return _sliced(box, old, positions, attrs)
        case views.PERMUTE_DIMS:
            return Followed(positions, attrs, tuple([box[axis] for axis in attrs["axes"]]))
        case views.COMPLEX_PART:
            return Followed(positions, attrs, box)
        case views.RESHAPE:
            moved = reshaped(box, old, new)
            return Followed(positions, {"shape": shape_of(moved)}, moved)
    if op is not DIAGONAL:
        raise NoBox
    start, stop = diagonal_span(box, attrs["offset"])
    offset = attrs["offset"] + box[-2][0] - box[-1][0]
    return Followed((), {"offset": offset}, (*box[:-2], (start, stop))) if start < stop else None


def _sliced(box: Box, shape: Shape, positions: Sequence[Any], attrs: Attrs) -> Followed | None:
    given, axes = iter(positions), iter(zip(box, shape, strict=True))
    pattern, own, view = list[Any](), list[Any](), list[tuple[int, int]]()
    for entry in attrs["pattern"]:
        (low, high), size = ((0, 1), 1) if entry is None else next(axes)
        position = [next(given)] if views.takes_operand(entry) else []
        if entry in (None, "all"):
            view.append((low, high))
        elif high - low == size:  # the position isn't looked at, so a loop over it has one plan
            view += [] if entry == "index" else [(0, views.entry_size(entry, size) or 0)]
        elif entry == "index":
            position = [operator.index(position[0]) % size - low]
            if not 0 <= position[0] < high - low:
                return None
        else:
            taken = range(size)[views.numpy_key((entry,), list(map(operator.index, position)))[0]]
            first, last = places_within(taken, low, high - low)
            if first >= last:
                return None
            entry = (last - first, taken.step if last - first > 1 else 1)
            position = [taken[first] - low]
            view.append((first, last))
        pattern.append(entry)
        own += position
    return Followed(own, {**attrs, "pattern": tuple(pattern)}, (*view, *(span for span, _ in axes)))


def unfolded(
    old: Shape, first: int, *, shape: Shape, strides: Shape
) -> list[tuple[OpDef, list[Any], dict[str, Any]]] | None:
    """Returns the slice, order of axes and shape that a `strided` view comes to, if it is those."""

    def index(position: int) -> list[int]:
        return [position // math.prod(old[axis + 1 :]) % size for axis, size in enumerate(old)]

    if 0 in shape:
        return None
    corner, entries = index(first), {}
    for count, stride in zip(shape, strides, strict=True):
        if count > 1:
            pairs = enumerate(zip(corner, index(first + stride), strict=True))
            (axis, step), *others = [(axis, b - a) for axis, (a, b) in pairs if a != b] or [(0, 0)]
            end = corner[axis] + (count - 1) * step
            if others or not step or axis in entries or not 0 <= end < old[axis]:
                return None
            entries[axis] = count, step
    pattern = tuple([entries.get(axis, "index") for axis in range(len(old))])
    return [
        (views.GETITEM, corner, {"pattern": pattern, "copy": False}),
        (views.PERMUTE_DIMS, [], {"axes": tuple(map(sorted(entries).index, entries))}),
        (views.RESHAPE, [], {"shape": shape}),
    ]


def groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Pairs the runs of axes that a reshape turns into each other. Axes of size 1 are in none."""
    befores = [list(itertools.accumulate(x, operator.mul, initial=1)) for x in (old, new)]

    def between(low: int, high: int, before: list[int]) -> list[int]:
        pairs = enumerate(itertools.pairwise(before))
        return [axis for axis, (a, b) in pairs if low <= a < b <= high]

    return [
        (between(low, high, befores[0]), between(low, high, befores[1]))
        for low, high in itertools.pairwise(sorted({*befores[0]} & {*befores[1]}))
    ]


def reshaped(box: Box, old: Shape, new: Shape) -> Box:
    """Returns the box that has the same elements after a reshape."""
    moved = [(0, 1)] * len(new)
    for before, after in groups(old, new):
        start = last = 0
        for axis in before:
            start, last = start * old[axis] + box[axis][0], last * old[axis] + box[axis][1] - 1
        count = last + 1 - start
        if count != math.prod([box[axis][1] - box[axis][0] for axis in before]):
            raise NoBox
        for axis in reversed(after):
            (start, low), (last, high) = divmod(start, new[axis]), divmod(last, new[axis])
            moved[axis] = low, high + 1
        if count != math.prod([max(moved[axis][1] - moved[axis][0], 0) for axis in after]):
            raise NoBox
    return tuple(moved)
