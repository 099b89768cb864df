"""The client's µs for each op on each component of a parallel device, as the device grows."""

from __future__ import annotations

import statistics
import time

import farhand as fh
from benchmarks.timing import Effort
from benchmarks.workloads import SMALL

COMPONENT_OPS = 128_000


def measure(effort: Effort) -> dict[str, float]:
    ops = effort.sized(COMPONENT_OPS)
    costs = {str(workers): _microseconds(workers, ops // workers) for workers in (2, 8, 32)}
    return costs | {"least": min(costs.values())}


def _microseconds(workers: int, length: int) -> float:
    """Counts the client's CPU time on all its threads, since the workers share its cores."""
    with fh.LocalCluster(workers) as cluster, fh.connect(cluster) as session:
        x = fh.ones(SMALL, dtype=fh.float32, device=fh.ParallelDevice(session.devices()))
        times = []
        for _ in range(3):
            start, y = time.process_time(), x
            for _ in range(length):
                y = y + x
            session.sync()
            times.append(time.process_time() - start)
    return 1e6 * statistics.median(times) / (workers * length)
