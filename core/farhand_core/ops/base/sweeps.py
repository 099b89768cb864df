"""Elementwise loops and reductions over large arrays, a cache-sized block at a time.

Op by op, each intermediate result goes out to memory and back. In a sweep they stay in a few small
buffers, so memory sees each operand and each result once. A lone op is a sweep of one loop, so it
gives the same bits, in the same layout, as it does among others.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy import ndarray

from farhand_core.dtypes import Array, DType
from farhand_core.memory import recycling
from farhand_core.ops.base import threads

MIN_SIZE = 40_000
"""Elements. Fewer stay in the cache anyway, and gain less from a sweep than it costs."""

_BLOCK_BYTES = 512 << 10  # much less, and threads spend their time handing the GIL around
_FOLD_SIZE = 1 << 17  # elements, whatever the dtypes, since a reduction's last bits depend on it
_MIN_RUN = 256  # elements that stay adjacent in memory when an inner axis is cut
_MIN_FOLD = 8  # a block's length along a reduced axis, so partial results stay small
_SHARED_COST = 1 << 20  # in additions. Below this, waking a thread costs what it saves

Loop: TypeAlias = Callable[..., Any]
"""`loop(*operands, out=None)`, as a ufunc is called."""

Shape: TypeAlias = tuple[int, ...]

Origins: TypeAlias = Mapping[int, tuple[Array, int]]
"""For some operands, by position: a contiguous array that each lies in, and at which byte."""

Order: TypeAlias = tuple[int, ...] | None
"""Axes as they lie in memory, from the outermost. C order is `None`."""


def order_of(x: Array) -> Order:
    if x.flags.c_contiguous:
        return None
    strides = x.strides
    axes = [axis for axis, size in enumerate(x.shape) if size > 1]
    ordered = sorted(axes, key=lambda axis: -abs(strides[axis]))
    if ordered == axes or not strides[ordered[-1]]:
        return None
    return (*(axis for axis in range(x.ndim) if axis not in axes), *ordered)


def orders_of(operands: Iterable[Any], shape: Shape) -> set[Order]:
    """Returns the layouts of the operands that have a say in that of their result."""
    return {
        order_of(x)
        for x in operands
        if type(x) is ndarray and x.shape == shape and (x.flags.forc or 0 not in x.strides)
    }


def agreed(orders: set[Order]) -> Order:
    """As in NumPy, a result is laid out like its operands, so that transposes are read in order."""
    return next(iter(orders)) if len(orders) == 1 else None


def empty(shape: Shape, dtype: DType, order: Order) -> Array:
    if order is None:
        return recycling.empty(shape, dtype)
    return recycling.empty(_permuted(shape, order), dtype).transpose(np.argsort(order))


def copy(x: Any, out: Array) -> Array:
    """The `Loop` of an assignment."""
    out[...] = x
    return out


@dataclass(frozen=True)
class Fold:
    """The kernel of a large reduction. Its tree of blocks depends only on shape and layout.

    Attributes:
        reduce: `reduce(x, *others, axis=, keepdims=)` reduces a block, to which `others` broadcast.
        combine: `combine(partials, axis=, keepdims=)` merges the results of blocks.
        finish: Makes the op's result of the merged one, which has kept the reduced axes.
    """

    reduce: Callable[..., Array]
    combine: Callable[..., Array]
    axes: tuple[int, ...]
    finish: Callable[[Array], Array] = np.asarray

    def __call__(self, x: Array, *others: Array) -> Array:
        count = 1 + len(others)
        sweep = Sweep(x.shape, count, folds=[(self, range(count))], cost=2)
        return sweep.run([x, *others], order_of(x))[0]

    def then(self, finish: Callable[[Array], Array]) -> Fold:
        return replace(self, finish=lambda merged: finish(self.finish(merged)))


class Instruction(NamedTuple):
    loop: Loop
    inputs: Sequence[int]
    result: int


@dataclass(frozen=True)
class Sweep:
    """A program for one block. Its registers are the operands, the targets and then the scratch.

    Attributes:
        operand_count: Operands are Python numbers, or arrays that broadcast to `shape`.
        folds: Each with its registers. All are over the same axes, and run after the instructions.
        itemsize: Of the widest value.
        cost: For an element, in additions. Fetching it from memory counts as one.
    """

    shape: Shape
    operand_count: int
    instructions: Sequence[Instruction] = ()
    scratch: Sequence[DType] = ()
    folds: Sequence[tuple[Fold, Sequence[int]]] = ()
    itemsize: int = 8
    cost: int = 1

    @functools.cached_property
    def scratch_bytes(self) -> int:
        """Returns about what one thread needs."""
        return math.prod(self.shape) // len(self._usual_cut[1]) * _width(self.scratch)

    def run(
        self, arrays: Sequence[Any], order: Order, check: Callable[[], None] | None = None
    ) -> list[Array]:
        """Fills the targets, and returns the result of each fold. `check` may stop it."""
        count, shape = self.operand_count, _permuted(self.shape, order)
        axis, blocks = self._cut(order) if order else self._usual_cut
        arrays = [_aligned(x, len(shape), order) for x in arrays]
        long = [index for index, x in enumerate(arrays) if _is_long(x, axis)]
        awkward = [index for index in long if index < count and _is_awkward(arrays[index])]
        reduced, before = self._reduced(order), (slice(None),) * axis
        spare = _Scratch(self.scratch)

        def run_block(block: slice) -> list[Array]:
            if check:
                check()
            registers, key = list(arrays), (*before, block)
            for index in long:
                registers[index] = registers[index][key]
            for index in awkward:
                registers[index] = registers[index].copy("K")
            buffers = spare.take((*shape[:axis], block.stop - block.start, *shape[axis + 1 :]))
            registers += buffers
            evaluate(self.instructions, registers)
            partials = [
                # NumPy adds up in another order if there are gaps, as there are in no scratch.
                fold.reduce(
                    np.ascontiguousarray(registers[first]),
                    *[registers[index] for index in others],
                    axis=reduced,
                    keepdims=True,
                )
                for fold, (first, *others) in self.folds
            ]
            spare.give_back(buffers)
            return partials

        results = []
        columns = zip(*self._each(run_block, blocks), strict=True)
        for (fold, _), partials in zip(self.folds, columns, strict=True):
            merged = np.concatenate(partials, axis)
            if axis in reduced:
                merged = fold.combine(merged, axis=axis, keepdims=True)
            results.append(fold.finish(merged.transpose(np.argsort(order)) if order else merged))
        return results

    def run_flat(
        self,
        operands: list[Any],
        targets: list[Array],
        steps: Shape,
        check: Callable[[], None] | None = None,
    ) -> None:
        """Like `run`, for operands that `spans` has made, and targets that only `copy` fills.

        One long loop through the gaps between rows is much quicker than a short one for each row.
        What it computes in the gaps is thrown away.
        """
        inner, row = self.shape[1:], _reach(self.shape[1:], steps[1:])
        long = [index for index, x in enumerate(operands) if type(x) is ndarray and x.ndim]
        (loops, copies), spare = self._loops_and_copies, _Scratch(self.scratch)

        def run_block(block: slice) -> None:
            if check:
                check()
            rows, start = block.stop - block.start, block.start * steps[0]
            size = (rows - 1) * steps[0] + row
            buffers = spare.take((size,))
            registers = [*operands, *targets, *buffers]
            for index in long:
                registers[index] = registers[index][start : start + size]
            evaluate(loops, registers)
            for loop, (source,), target in copies:
                x = registers[source]
                strides = [step * x.itemsize for step in steps]
                loop(ndarray((rows, *inner), x.dtype, x, 0, strides), out=registers[target][block])
            spare.give_back(buffers)

        self._each(run_block, self._usual_cut[1])

    def common_steps(self, operands: Iterable[Any]) -> Shape | None:
        """Returns the strides, in elements, if the operands are alike slices with small gaps."""
        arrays = [x for x in operands if type(x) is ndarray and x.ndim]
        found = {(x.shape, x.strides, x.itemsize) for x in arrays}
        if len(found) != 1 or self.folds or self._usual_cut[0]:
            return None
        shape, strides, itemsize = found.pop()
        return _close_steps(shape, strides, itemsize) if shape == self.shape else None

    def _each(self, run: Callable[[slice], Any], blocks: list[slice]) -> list[Any]:
        return threads.share_out(run, blocks) if self.is_shared else list(map(run, blocks))

    @functools.cached_property
    def is_shared(self) -> bool:
        """Tells whether it is worth several threads."""
        return math.prod(self.shape) * self.cost >= _SHARED_COST

    def _reduced(self, order: Order) -> tuple[int, ...]:
        axes = self.folds[0][0].axes if self.folds else ()
        return tuple(map(order.index, axes)) if order else axes

    @functools.cached_property
    def _loops_and_copies(self) -> tuple[list[Instruction], list[Instruction]]:
        loops = [x for x in self.instructions if x.loop is not copy]
        return loops, [x for x in self.instructions if x.loop is copy]

    @functools.cached_property
    def _usual_cut(self) -> tuple[int, list[slice]]:
        return self._cut(None)

    def _cut(self, order: Order) -> tuple[int, list[slice]]:
        nbytes = _BLOCK_BYTES if self.is_shared or len(self.scratch) < 2 else _BLOCK_BYTES // 2
        size = _FOLD_SIZE if self.folds else nbytes // self.itemsize
        fewest = 2 if self.is_shared and not self.folds else 1
        return _cut(_permuted(self.shape, order), self._reduced(order), size, fewest)


def evaluate(instructions: Iterable[Instruction], registers: list[Any]) -> None:
    read = registers.__getitem__
    for loop, inputs, result in instructions:
        loop(*map(read, inputs), out=registers[result])


class _Scratch:
    """Buffers that go from one block to the next, and so stay in the cache."""

    def __init__(self, dtypes: Sequence[DType]) -> None:
        self._dtypes = dtypes
        self._idle: list[list[Array]] = []

    def take(self, shape: Shape) -> list[Array]:
        try:
            buffers = self._idle.pop()
        except IndexError:
            buffers = []
        if buffers and buffers[0].shape == shape:
            return buffers
        buffers.clear()
        return [recycling.empty(shape, dtype) for dtype in self._dtypes]

    def give_back(self, buffers: list[Array]) -> None:
        self._idle.append(buffers)


@functools.lru_cache(maxsize=64)
def _cut(shape: Shape, reduced: tuple[int, ...], size: int, fewest: int) -> tuple[int, list[slice]]:
    """Returns an axis and the blocks along it. The outermost will do if it gives nearly enough."""
    wanted = max(-(-math.prod(shape) // size), fewest)

    def count(axis: int) -> int:
        adjacent = math.prod(shape[axis + 1 :])
        shortest = max(_MIN_RUN // adjacent, _MIN_FOLD if axis in reduced else 1)
        return max(min(shape[axis] // shortest, wanted), 1)

    enough = min(wanted, max(wanted // 4, 8))
    axis = max(range(len(shape)), key=lambda axis: min(count(axis), enough))
    length = shape[axis]
    edges = [*range(0, length, -(-length // count(axis))), length]
    return axis, [slice(*pair) for pair in itertools.pairwise(edges)]


def _close_steps(shape: Shape, strides: Shape, itemsize: int) -> Shape | None:
    steps = tuple(stride // itemsize for stride in strides)
    rows = zip(steps, steps[1:], shape[1:], strict=False)
    is_nested = strides[-1] == itemsize and all(outer >= step * size for outer, step, size in rows)
    is_whole = not any(stride % itemsize for stride in strides)
    return steps if is_nested and is_whole and 1 < steps[0] / math.prod(shape[1:]) < 1.5 else None


@functools.lru_cache(maxsize=256)
def _reach(shape: Shape, steps: Shape) -> int:
    return 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))


def spans(operands: Sequence[Any], shape: Shape, steps: Shape, known: Origins) -> list[Any] | None:
    """Replaces each slice with all that lies between its first element and its last."""
    found, size = list(operands), _reach(shape, steps)
    for index, x in enumerate(operands):
        if index in known:
            found[index] = x if x is None or not x.ndim else ndarray(size, x.dtype, *known[index])
        elif type(x) is ndarray and x.ndim:
            if type(base := x.base) is not ndarray or not base.flags.c_contiguous:
                return None
            found[index] = ndarray(size, x.dtype, base, address(x) - address(base))
    return found


def address(x: Array) -> int:
    return x.ctypes.data


def _width(dtypes: Iterable[DType]) -> int:
    return sum(dtype.itemsize for dtype in dtypes)


def _permuted(shape: Shape, order: Order) -> Shape:
    return tuple(shape[axis] for axis in order) if order else shape


def _aligned(x: Any, ndim: int, order: Order) -> Any:
    if type(x) is not ndarray or not x.ndim:
        return x
    if x.ndim < ndim:
        x = x[(None,) * (ndim - x.ndim)]
    return x.transpose(order) if order else x


def _is_long(x: Any, axis: int) -> bool:
    return type(x) is ndarray and x.ndim > 0 and x.shape[axis] > 1


def _is_awkward(x: Array) -> bool:
    """Tells whether a block is best copied first.

    Read against its layout, it would miss the cache at every element. Read backwards, it would
    take a scalar loop, whose last bits may differ from those of the vector one.
    """
    return not x.flags.c_contiguous and (min(x.strides) < 0 or order_of(x) is not None)
