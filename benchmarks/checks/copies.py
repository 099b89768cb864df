"""The microseconds of CPU that the client and both workers spend on a small copy between them."""

from __future__ import annotations

import psutil

import farhand as fh
from benchmarks.timing import Effort

COPIES = 20_000


def measure(effort: Effort) -> dict[str, float]:
    count = 2 * effort.sized(COPIES // 2)
    with fh.LocalCluster(2) as cluster, fh.connect(cluster) as session:
        first, second = devices = session.devices()
        processes = [psutil.Process(), *(psutil.Process(cluster.pid(each)) for each in devices)]

        def seconds_used() -> float:
            session.sync()
            return sum(sum(process.cpu_times()[:2]) for process in processes)

        x = fh.ones(16, dtype=fh.float32, device=first).to_device(second).to_device(first)
        start = seconds_used()
        for _ in range(count):
            x.to_device(second)
        middle = seconds_used()
        for _ in range(count // 2):
            x = x.to_device(second).to_device(first)
        end = seconds_used()
    return {
        "in a stream": (middle - start) / count * 1e6,
        "there and back": (end - middle) / count * 1e6,
    }
