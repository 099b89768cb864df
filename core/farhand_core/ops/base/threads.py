"""Spreading one large kernel over several cores. NumPy releases the GIL inside its loops.

An array is cut into blocks by its shape and layout alone, and threads only share the blocks out,
so a result is the same to the last bit with any number of threads.
"""

from __future__ import annotations

import contextvars
import itertools
import operator
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, TypeVar

import numpy as np

from farhand_core.dtypes import Array
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.base.registry import Namespace
from farhand_core.specs import TensorSpec

_Block = TypeVar("_Block")

_MIN_BLOCK = 1 << 18
"""Elements in a block. Below this, waking a thread costs about as much as it saves."""

_MAX_BLOCKS = 64

_MIN_RUN = 256
"""Elements that stay adjacent in memory when the innermost axis is cut, so loops stay long."""

_MIN_FOLD = 8
"""Length of a block along a reduced axis, so partial results stay small beside the operand."""

_helpers = 0
_pool: futures.Executor | None = None


def set_thread_count(count: int) -> None:
    """Sets how many threads a large kernel may use in this process, its caller's included."""
    global _helpers, _pool
    if operator.index(count) < 1:
        raise InvalidArgumentError(f"the thread count must be at least 1, not {count}")
    # The old pool's threads end once the kernels that still use it let it go.
    _helpers = count - 1
    _pool = futures.ThreadPoolExecutor(_helpers, "farhand-kernel") if _helpers else None


def is_large(xp: Namespace, spec: TensorSpec) -> bool:
    """Tells whether an array of `spec` is worth cutting into blocks."""
    return xp is np and spec.size >= 2 * _MIN_BLOCK


def map_blocks(loop: Callable[..., Any], operands: Sequence[Any], out: Array) -> Array:
    """Runs the elementwise `loop(*operands, out=out)` block by block."""
    axis, blocks = _cut(out, reduced=())

    def run(block: slice) -> None:
        *parts, target = (_part(x, axis, block) for x in (*operands, out))
        loop(*parts, out=target)

    share_out(run, blocks)
    return out


def reduce_blocks(
    reduce: Callable[..., Array],
    combine: Callable[..., Array],
    axes: tuple[int, ...],
    x: Array,
    *others: Array,
) -> Array:
    """Reduces `x` over `axes` block by block, and keeps those axes with a size of 1.

    `reduce(x, *others, axis=, keepdims=)` reduces one block, to which `others` broadcast.
    `combine(partials, axis=, keepdims=)` merges the results of blocks along a reduced axis.
    """
    axis, blocks = _cut(x, reduced=axes)

    def run(block: slice) -> Array:
        return reduce(*(_part(y, axis, block) for y in (x, *others)), axis=axes, keepdims=True)

    joined = np.concatenate(share_out(run, blocks), axis)
    return combine(joined, axis=axis, keepdims=True) if x.ndim + axis in axes else joined


def map_lanes(kernel: Callable[[Array], Array], x: Array, axes: tuple[int, ...]) -> Array:
    """Runs block by block a kernel that keeps the shape and dtype, and needs `axes` whole."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    axis = max(others, key=x.shape.__getitem__, default=x.ndim - 1)
    if axis == x.ndim - 1:  # nothing to cut, or only across the memory's order
        return kernel(x)
    out = np.empty(x.shape, x.dtype)

    def run(block: slice) -> None:
        part = (*(slice(None),) * axis, block)
        out[part] = kernel(x[part])

    share_out(run, _even_blocks(x.shape[axis], min(x.size // _MIN_BLOCK, _MAX_BLOCKS)))
    return out


def _cut(array: Array, reduced: tuple[int, ...]) -> tuple[int, list[slice]]:
    """Returns an axis, counted from the end as broadcasting counts, and the blocks along it."""
    wanted = min(array.size // _MIN_BLOCK, _MAX_BLOCKS)

    def blocks_along(axis: int) -> int:
        adjacent = max(abs(array.strides[axis]) // array.itemsize, 1)
        shortest = max(_MIN_RUN // adjacent, _MIN_FOLD if axis in reduced else 1)
        return max(min(array.shape[axis] // shortest, wanted), 1)

    outermost_first = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    axis = max(outermost_first, key=blocks_along)
    return axis - array.ndim, _even_blocks(array.shape[axis], blocks_along(axis))


def _even_blocks(length: int, most: int) -> list[slice]:
    count = min(most, length)
    edges = [length * index // count for index in range(count + 1)]
    return [slice(*pair) for pair in itertools.pairwise(edges)]


def _part(x: Any, axis: int, block: slice) -> Any:
    """Returns `block` of an operand, or all of one that broadcasts along `axis`."""
    if not isinstance(x, np.ndarray) or x.ndim < -axis or x.shape[axis] == 1:
        return x
    return x[(slice(None),) * (x.ndim + axis) + (block,)]


def share_out(run: Callable[[_Block], Any], blocks: Sequence[_Block]) -> list[Any]:
    """Returns `run(block)` for each block, working on them here and in the pool."""
    pool, threads = _pool, min(_helpers + 1, len(blocks))
    if pool is None or threads < 2:
        return [run(block) for block in blocks]
    results: list[Any] = [None] * len(blocks)
    # Blocks that are taken at the same time lie far apart, or threads would race to fault in
    # the same huge page of the result.
    stretch = -(-len(blocks) // threads)
    waiting = iter(sorted(range(len(blocks)), key=lambda index: index % stretch))
    work_left = [run]

    def work() -> None:
        for index in waiting:
            results[index] = work_left[0](blocks[index])

    # NumPy keeps its errstate in a context variable.
    helpers = [pool.submit(contextvars.copy_context().run, work) for _ in range(threads - 1)]
    try:
        work()
    finally:
        # A helper that is still queued behind another session's kernel is not waited for.
        started = [helper for helper in helpers if not helper.cancel()]
        futures.wait(started)
        # The pool may hold `work` a while longer, which must not keep the operands alive.
        work_left.clear()
    for helper in started:
        helper.result()
    return results
