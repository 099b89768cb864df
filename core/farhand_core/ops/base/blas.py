"""Keeps a worker's BLAS threads asleep, except during ops that are large enough to use them.

OpenBLAS wakes its threads for a product as small as a dense layer's, and they then spin, waiting
for more. On a machine that a client or another worker shares, they take the cores that those need.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from farhand_core.mutexes import Lock
from farhand_core.specs import TensorSpec

_MIN_SIZE = 1 << 16
"""Elements in an operand or result, from which threads pay: a product of 256 by 256 matrices."""

_libraries: list[tuple[Any, int]] = []  # each with its full number of threads
_running = 0
_lock = Lock()


def ration_threads() -> None:
    """From now on, only large ops get the threads that BLAS has now. The others get one.

    The setting is the whole process's, so this is for workers, not for a user's own program.
    """
    import threadpoolctl

    for library in threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers:
        if library.num_threads > 1:
            _libraries.append((library, library.num_threads))
            _set_threads(library, 1)


def with_threads(kernel: Callable[..., Any], specs: Iterable[TensorSpec]) -> Callable[..., Any]:
    """Returns `kernel`, made to run with every BLAS thread if one of `specs` is large."""
    if not _libraries or all(spec.size < _MIN_SIZE for spec in specs):
        return kernel

    def run(*operands: Any, **out: Any) -> Any:
        _count_running(+1)
        try:
            return kernel(*operands, **out)
        finally:
            _count_running(-1)

    return run


@contextlib.contextmanager
def without_threads() -> Iterator[None]:
    """Within a large op, takes its BLAS threads away while it uses the kernels' own."""
    _count_running(-1)
    try:
        yield
    finally:
        _count_running(+1)


def _count_running(change: int) -> None:
    """Several sessions may be in large ops at once. The last to finish turns the threads off."""
    global _running
    with _lock:
        _running += change
        for library, threads in _libraries:
            _set_threads(library, threads if _running > 0 else 1)


def _set_threads(library: Any, count: int) -> None:
    library.set_num_threads(count)
    # From 3.8 on, threadpoolctl ignores every thread but the first to call, until that one lets go.
    if hasattr(library, "clear_controlling_thread"):
        library.clear_controlling_thread()
