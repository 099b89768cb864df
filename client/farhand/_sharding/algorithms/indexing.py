"""The ops that take index tensors, each brought down to one mask or to a `Lookup`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from farhand._sharding.algorithms import masks
from farhand._sharding.algorithms.lookups import Lookup
from farhand._sharding.algorithms.tiling import (
    axes_moved,
    counting,
    has_lines_for_all,
    is_cut_along,
    reshaped,
    zeros,
)
from farhand._sharding.builder import Argument, Builder, Sharded
from farhand._sharding.movement import reshard
from farhand._sharding.planning import algorithm, generically
from farhand_core.dtypes import float64, int64
from farhand_core.ops import views
from farhand_core.ops.base.promotion import accumulator
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.gathers import GATHER, SCATTER, TAKE_ALONG_AXIS, UNSCATTER
from farhand_core.ops.manipulation import REPEAT
from farhand_core.ops.rows import SPREAD_ROWS, TAKE_ROWS
from farhand_core.ops.searching import BINCOUNT
from farhand_core.ops.views import Path, Pattern
from farhand_core.specs import TensorSpec, spec_of

_ROWS: Pattern = ("index",)


class _Key:
    """An index, taken apart into a basic one, and tensors that index some axes of its view.

    Attributes:
        path: Leads to the view, with `positions`. It is empty if the view is the whole.
        axes: The first axis of the view that each of `indices` covers.
        place: Where the indices' own axes go in the selection.
    """

    def __init__(self, plan: Builder, pattern: Pattern, operands: Sequence[Argument]) -> None:
        remaining = iter(operands)
        basic: list[Any] = []
        self.positions: list[Argument] = []
        self.indices: list[Any] = []
        self.axes: list[int] = []
        for entry in pattern:
            if entry == "index":
                index: Any = next(remaining)
                if not isinstance(index, Sharded):
                    index = plan.apply("full", index, shape=(), dtype=spec_of(index).dtype)
                self.axes.append(len(basic))
                if _is_mask(index) and not index.ndim:
                    basic.append(None)
                    index = reshaped(index, 1)
                else:
                    basic += ["all"] * (spec_of(index).ndim if _is_mask(index) else 1)
                self.indices.append(index)
            elif entry != "gap":
                basic.append(entry)
                self.positions += [next(remaining)] if views.takes_operand(entry) else []
        entries = [number for number, entry in enumerate(pattern) if entry == "index"]
        self.place = self.axes[0] if entries[-1] - entries[0] < len(entries) else 0
        attrs = ("pattern", tuple(basic)), ("copy", False)
        is_whole = all(entry == "all" for entry in basic)
        self.path: Path = () if is_whole else (("getitem", attrs, len(self.positions)),)
        self.has_masks = any(map(_is_mask, self.indices))
        self.is_one_mask = self.has_masks and len(self.indices) == 1

    def spell_out_masks(self, plan: Builder) -> None:
        found = [plan.apply("nonzero", x) if _is_mask(x) else [x] for x in self.indices]
        pairs = zip(self.axes, found, strict=True)
        self.axes = [axis + n for axis, each in pairs for n in range(len(each))]
        self.indices = [index for each in found for index in each]

    def selection(self, x: Sharded) -> Any:
        """Returns the spec of what integer indices select, with their own axes first."""
        pattern = ("index",) * len(self.axes)
        rest = [size for axis, size in enumerate(x.shape) if axis not in self.axes]
        table = TensorSpec([*[x.shape[axis] for axis in self.axes], *rest], x.dtype)
        return GATHER.result_specs([table, *map(spec_of, self.indices)], {"pattern": pattern})

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(*[index.shape for index in self.indices])


def _is_mask(index: Argument) -> bool:
    return spec_of(index).dtype.kind == "b"


def _viewed(x: Sharded, path: Path, positions: Sequence[Argument]) -> Sharded:
    for op, own, attrs in views.steps(path, positions):
        x = x.plan.apply(op, x, *own, **attrs)
    return x


@algorithm(GATHER)
def from_a_small_table(plan: Builder, op: OpDef, x: Any, *indices: Any, **attrs: Any) -> Any:
    """Gives every worker a table that is far smaller than the result, such as monthly means.

    The result is then laid out as a new tensor is, and so as what it is about to meet.
    """
    spec: Any = op.result_specs(list(map(spec_of, (x, *indices))), attrs)
    crew = plan.crew
    if not (spec.known and isinstance(x, Sharded) and x.layout.cut_axes):
        return NotImplemented
    if x.spec.nbytes > crew.tile_bytes or 8 * len(crew.workers) * x.spec.nbytes >= spec.nbytes:
        return NotImplemented
    return plan.apply(op, reshard(x, crew.replicated(x.spec)), *indices, **attrs)


@algorithm(GATHER)
def gather(plan: Builder, op: OpDef, x: Sharded, *operands: Argument, pattern: Pattern) -> Any:
    if "index" not in pattern or not x.spec.size:
        return NotImplemented
    key = _Key(plan, pattern, operands)
    x = _viewed(x, key.path, key.positions)
    if key.is_one_mask and x.spec.size and key.indices[0].spec.size:
        return masks.selected(x, key.indices[0], key.axes[0])
    key.spell_out_masks(plan)
    if key.selection(x).size and plan.crew.is_large(x.spec) and is_cut_along(x, key.axes):
        rows, start = Lookup(x, key.axes, key.indices, key.shape).read(), 0
    else:
        first, last = key.axes[0], key.axes[-1]
        pattern = tuple(["index" if axis in key.axes else "all" for axis in range(last + 1)])
        start = first if last - first < len(key.axes) else 0
        if not key.selection(x).size and x.layout.cut_axes:
            rows, start = zeros(plan, key.selection(x)), 0
        else:
            rows = generically(plan, op, x, *key.indices, pattern=pattern)
    return axes_moved(rows, start, len(key.shape), key.place)


@algorithm(SCATTER)
def scatter(
    plan: Builder,
    op: OpDef,
    x: Sharded,
    value: Argument,
    *operands: Argument,
    path: Path,
    pattern: Pattern,
    accumulate: bool,
) -> Any:
    if "index" not in pattern or not x.spec.size:
        return NotImplemented
    split = views.path_operands(path)
    key = _Key(plan, pattern, operands[split:])
    path, positions = path + key.path, [*operands[:split], *key.positions]
    part = _written(_viewed(x, path, positions), value, key, accumulate)
    return plan.apply(views.ASSIGN, x, part, *positions, path=path) if path else part


def _written(x: Sharded, value: Argument, key: _Key, accumulate: bool) -> Sharded:
    if key.is_one_mask and x.spec.size and key.indices[0].spec.size:
        return masks.written(x, value, key.indices[0], key.axes[0], accumulate)
    key.spell_out_masks(x.plan)
    selection, count = key.selection(x), len(key.shape)
    if isinstance(value, Sharded):
        value = reshaped(value, *((1,) * selection.ndim + value.shape)[value.ndim :])
        value = axes_moved(value, key.place, count, 0)
        views.ASSIGN.result_specs([selection, spec_of(value)], {"path": ()})
    if not selection.size:
        return x
    return Lookup(x, key.axes, key.indices, key.shape).write(value, accumulate)


@algorithm(UNSCATTER)
def unscatter(
    plan: Builder,
    op: OpDef,
    g: Sharded,
    *operands: Argument,
    shape: tuple[int, ...],
    path: Path,
    pattern: Pattern,
    accumulate: bool,
) -> Any:
    xp, split = plan.xp, views.path_operands(path)
    source, indices = _viewed(g, path, operands[:split]), operands[split:]
    chosen = xp.gather(source, *indices, pattern=pattern)
    if not accumulate and any(isinstance(x, Sharded) and not _is_mask(x) for x in indices):
        order = reshaped(counting(plan, chosen.spec.size), *chosen.shape)
        blank = xp.full_like(source, 0, dtype=int64)
        writers = xp.scatter(blank, order, *indices, path=(), pattern=pattern, accumulate=False)
        chosen = xp.where(xp.equal(xp.gather(writers, *indices, pattern=pattern), order), chosen, 0)
    padded = ((1,) * chosen.ndim + shape)[len(shape) :]
    stretched = tuple([axis for axis, size in enumerate(padded) if size == 1])
    total = xp.sum(chosen, axis=stretched, dtype=accumulator(source.dtype))
    return reshaped(total.astype(source.dtype), *shape)


@algorithm(TAKE_ALONG_AXIS)
def take_along_axis(plan: Builder, op: OpDef, x: Sharded, indices: Sharded, *, axis: int) -> Any:
    axis %= x.ndim
    takes_most = 4 * indices.spec.size > x.spec.size
    if not is_cut_along(x, [axis]) or (takes_most and has_lines_for_all(x, [axis])):
        return NotImplemented
    key = [
        indices
        if each == axis
        else reshaped(counting(plan, size), size, *[1] * (x.ndim - each - 1))
        for each, size in enumerate(x.shape)
    ]
    return plan.apply(GATHER, x, *key, pattern=("index",) * x.ndim)


@algorithm(TAKE_ROWS)
def take_rows(plan: Builder, op: OpDef, table: Sharded, indices: Argument, **_: Any) -> Any:
    is_batch = isinstance(indices, Sharded) and indices.layout.cut_axes
    if is_batch and not plan.crew.is_large(table.spec) and spec_of(indices).size >= table.shape[0]:
        # Splitting the table's columns would move a little less, but every later op would pay.
        table = reshard(table, plan.crew.replicated(table.spec))
        return generically(plan, op, table, indices)
    if not is_cut_along(table, [0]):
        return NotImplemented
    return plan.apply(GATHER, table, indices, pattern=_ROWS)


def _added_up(plan: Builder, spec: Any, rows: Argument, indices: Argument) -> Any:
    blank = zeros(plan, TensorSpec(spec.shape, accumulator(spec.dtype)))
    total = plan.apply(SCATTER, blank, rows, indices, path=(), pattern=_ROWS, accumulate=True)
    return total.astype(spec.dtype)


@algorithm(SPREAD_ROWS)
def spread_rows(plan: Builder, op: OpDef, rows: Argument, indices: Argument, *, count: int) -> Any:
    """By its labels, each worker would fill a whole table."""
    spec: Any = op.infer(spec_of(rows), spec_of(indices), count=count)
    return _added_up(plan, spec, rows, indices) if plan.crew.is_large(spec) else NotImplemented


@algorithm(BINCOUNT)
def bincount(plan: Builder, op: OpDef, x: Sharded, weights: Any = None, *, length: int) -> Any:
    spec = TensorSpec((length,), int64 if weights is None else float64)
    if not x.spec.size or not plan.crew.is_large(spec):
        return NotImplemented
    xp, x = plan.xp, x.astype(int64)
    x = xp.checked(x, xp.min(x) >= 0, message="bincount: the values can't be negative")
    x = xp.checked(x, xp.max(x) < length, message="bincount: a value is past the last bin")
    return _added_up(plan, spec, 1 if weights is None else weights, x)


@algorithm(REPEAT)
def repeat(plan: Builder, op: OpDef, x: Sharded, counts: Any, *, axis: int, total: int) -> Any:
    """Each place of the result looks up its origin, so shares are even whatever the counts are."""
    if not isinstance(counts, Sharded) or not total or not x.spec.size:
        return NotImplemented
    xp, axis = plan.xp, axis % x.ndim
    counts = xp.broadcast_to(counts.astype(int64), shape=(x.shape[axis],))
    holds = (xp.min(counts) >= 0) & xp.equal(xp.sum(counts, dtype=float64), total)
    ends = xp.cumulative_sum(counts, axis=0)
    ends = xp.checked(ends, holds, message=f"repeat: the counts must be 0 or more, {total} in all")
    origins = xp.searchsorted(ends, counting(plan, total), side="right")
    return xp.gather(x, origins, pattern=(*["all"] * axis, "index"))
