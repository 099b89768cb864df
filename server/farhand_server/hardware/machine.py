"""What this machine, and this process's share of it, has to offer."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

BLAS_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)

_DEFAULT_SHARE = 0.8  # the rest is for kernels' temporaries and the interpreter
_HEAP_BLOCK_BYTES = 4 << 20  # more would raise the peak memory of a transfer over gRPC


def core_count() -> int:
    """Returns how many cores this process may run on, and its cgroups' quotas let it keep busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *map(math.ceil, cgroup_quotas())])


def name() -> str:
    """Returns what processes have in common if they share a kernel, and so would die together."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return os.uname().nodename


def likeness(threads: int) -> str:
    """Returns what processes have in common if their kernels give the same bits."""
    features = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    facts = os.uname().machine, sorted(filter(features.get, features)), threads
    return f"{np.__version__}/{zlib.crc32(repr(facts).encode()):08x}"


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
    """Yields the memory limit of this process's cgroup and of each above it."""
    for (limit,) in _settings(root, "memory", ["memory.limit_in_bytes"], ["memory.max"]):
        yield limit


def cgroup_quotas(root: Path = Path("/")) -> Iterator[float]:
    """Yields the CPU quota, in cores, of this process's cgroup and of each above it."""
    version_1 = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    for quota, period in _settings(root, "cpu", version_1, ["cpu.max"]):
        if quota > 0:
            yield quota / period


def _settings(
    root: Path, controller: str, version_1: list[str], version_2: list[str]
) -> Iterator[list[int]]:
    """Yields the numbers in a version's files, for each of this process's cgroups that has any."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mounts, names = {""}, version_2
        elif controller in controllers.split(","):
            mounts, names = {controller, controllers}, version_1  # "cpu", or only "cpu,cpuacct"
        else:
            continue
        own = Path(group.lstrip("/"))
        # A container may have its own group mounted at the top, so the deeper folders are absent.
        for mount, above in itertools.product(mounts, (own, *own.parents)):
            folder = root / "sys/fs/cgroup" / mount / above
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                yield [int(word) for name in names for word in (folder / name).read_text().split()]
