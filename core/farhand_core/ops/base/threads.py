"""Spreading one large kernel over several cores. NumPy releases the GIL inside its loops.

An array is cut into blocks by its shape and layout alone, and threads only share the blocks out,
so a result is the same to the last bit with any number of threads.
"""

from __future__ import annotations

import contextvars
import functools
import itertools
import operator
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from farhand_core.errors import InvalidArgumentError
from farhand_core.mutexes import Lock
from farhand_core.ops.base.registry import Namespace
from farhand_core.specs import TensorSpec

_Block = TypeVar("_Block")

_MIN_BLOCK = 1 << 18
"""Elements in a block. Below this, waking a thread costs about as much as it saves."""

_helpers = 0
_started = 0
_starting = Lock()
_calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()


def set_thread_count(count: int) -> None:
    """Sets how many threads a large kernel may use in this process, its caller's included."""
    global _helpers
    if operator.index(count) < 1:
        raise InvalidArgumentError(f"the thread count must be at least 1, not {count}")
    _helpers = count - 1


def count() -> int:
    """Returns how many threads a large kernel may use, its caller's included."""
    return _helpers + 1


def is_large(xp: Namespace, spec: TensorSpec) -> bool:
    """Tells whether an array of `spec` is worth cutting into blocks."""
    return xp is np and spec.size >= 2 * _MIN_BLOCK


def even_blocks(length: int, most: int) -> list[slice]:
    """Cuts a length into at most `most` blocks, whose sizes differ by no more than 1."""
    blocks = max(min(most, length), 1)
    edges = [length * index // blocks for index in range(blocks + 1)]
    return [slice(*pair) for pair in itertools.pairwise(edges)]


def share_out(run: Callable[[_Block], Any], blocks: Sequence[_Block]) -> list[Any]:
    """Returns `run(block)` for each block, working on them here and in the pool.

    If several blocks fail, it raises the error of the first, whichever thread came to it.
    """
    threads = min(count(), len(blocks))
    if threads < 2:
        return [run(block) for block in blocks]
    if _started < threads - 1:
        _start_helpers(threads - 1)
    results: list[Any] = [None] * len(blocks)
    errors: dict[int, BaseException] = {}
    waiting = iter(_turns(len(blocks), threads))

    def work() -> None:
        for index in waiting:
            try:
                results[index] = run(blocks[index])
            except Exception as error:
                errors[index] = error

    shares = [_Share(work) for _ in range(threads - 1)]
    try:
        work()
    finally:
        for share in shares:
            share.close()
    try:
        if errors:
            raise errors[min(errors)]
        return results
    finally:
        errors.clear()  # their tracebacks lead back here


@functools.lru_cache(maxsize=64)
def _turns(count: int, threads: int) -> list[int]:
    """Blocks that are taken together lie far apart, or threads would race for one huge page."""
    stretch = -(-count // threads)
    return sorted(range(count), key=lambda index: index % stretch)


class _Share:
    """Work that is offered to the pool, for a thread that gets to it before it is closed."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self._context = contextvars.copy_context()  # which holds NumPy's errstate
        self._busy = Lock()
        _calls.put(self._take)

    def _take(self) -> None:
        with self._busy:
            if self._work:
                self._context.run(self._work)

    def close(self) -> None:
        """Waits only for a thread that has begun. The queue then keeps no operand alive."""
        with self._busy:
            self._work = None


def _start_helpers(wanted: int) -> None:
    global _started
    with _starting:
        while _started < wanted:
            threading.Thread(target=_help, name=f"farhand-kernel-{_started}", daemon=True).start()
            _started += 1


def _help() -> None:
    while True:
        _calls.get()()
