"""What this machine, and this process's share of it, has to offer."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

BLAS_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)

_DEFAULT_SHARE = 0.8  # the rest is for kernels' temporaries and the interpreter
_HEAP_BLOCK_BYTES = 4 << 20  # more would raise the peak memory of a transfer over gRPC


def core_count() -> int:
    """Returns how many cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def quiet_blas() -> dict[str, str]:
    """Returns the environment in which a new process's idle BLAS threads soon go to sleep.

    By default OpenBLAS spins for a tenth of a second, on cores that the next worker needs.
    """
    return {"OPENBLAS_THREAD_TIMEOUT": os.environ.get("OPENBLAS_THREAD_TIMEOUT", "20")}


def keep_freed_memory() -> None:
    """Has glibc keep some freed memory, or a loop over mid-sized arrays faults it in every time.

    It keeps twice the largest block that it has freed, so freeing one, untouched, is all it takes.
    """
    bytes(_HEAP_BLOCK_BYTES)


def blas_threads_are_set() -> bool:
    return any(os.environ.get(name) for name in BLAS_THREAD_VARIABLES)


def default_memory_limit(allowance: int | None = None) -> int:
    """Returns most of the least of: the machine's memory, the cgroup's, and any `allowance`."""
    import psutil

    total = psutil.virtual_memory().total
    return int(_DEFAULT_SHARE * min(total, allowance or total, *cgroup_limits()))


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yields the memory limit of this process's cgroup and of each above it, version 1 or 2."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, name = "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                yield int((root / mount / folder / name).read_text())
