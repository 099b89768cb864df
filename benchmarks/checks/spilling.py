"""Passes over tensors of four times a worker's memory limit, and the memory that they take."""

from __future__ import annotations

import re
from pathlib import Path

import farhand as fh
from benchmarks.peers.system import W0
from benchmarks.timing import Effort, seconds

LIMIT = 256 << 20
TENSORS = 64


def measure(effort: Effort) -> dict[str, float]:
    limit = effort.sized(LIMIT)
    size = 4 * limit // TENSORS // 8
    tensors: list[fh.Tensor] = []

    def make() -> None:
        tensors.extend(fh.full(size, float(i), device=W0) for i in range(TENSORS))
        session.sync()

    def read() -> None:
        totals = fh.fetch([x.sum() for x in tensors])
        assert totals[-1] == size * (TENSORS - 1)

    def update() -> None:
        for x in tensors:
            x += 1
        session.sync()

    with fh.LocalCluster(1, memory_limit=limit) as cluster, fh.connect(cluster) as session:
        times = {"make": seconds(make), "read": min(seconds(read), seconds(read))}
        times["update"] = seconds(update)
        status = Path(f"/proc/{cluster.pid(W0)}/status").read_text()
        (resident,) = re.findall(r"VmHWM:\s+(\d+)", status)
    figures = {name: 4 * limit / 1e9 / took for name, took in times.items()}
    return figures | {"resident": 1024 * int(resident) / 1e6, "allowed": 1.25 * limit / 1e6 + 100}
