"""The client's time for each op on each component of a parallel device, as the device grows."""

from __future__ import annotations

import statistics
import time

import farhand as fh
from benchmarks.harness import Report

COMPONENT_OPS = 200_000


def microseconds(workers: int) -> float:
    """Counts the client's CPU time on all its threads, since the workers share its cores."""
    with fh.LocalCluster(workers) as cluster, fh.connect(cluster) as session:
        x = fh.ones(16, dtype=fh.float32, device=fh.ParallelDevice(session.devices()))
        times = []
        for _ in range(3):
            start, y = time.process_time(), x
            for _ in range(COMPONENT_OPS // workers):
                y = y + x
            session.sync()
            times.append(time.process_time() - start)
    return 1e6 * statistics.median(times) / COMPONENT_OPS


def main() -> None:
    costs = {workers: microseconds(workers) for workers in (2, 8, 32)}
    report = Report("Parallel device: client µs for each op and component")
    for workers, cost in costs.items():
        report.add(f"{workers} workers", cost, min(costs.values()), "the least", at_most=1.5)
    report.show()


if __name__ == "__main__":
    main()
