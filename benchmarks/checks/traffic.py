"""The megabytes that the busiest rank sends in a large all-reduce, and the least possible."""

from __future__ import annotations

import os
import re
import subprocess

import farhand as fh
from benchmarks.timing import Effort
from benchmarks.workloads import REDUCE_BYTES


def measure(effort: Effort) -> dict[str, float]:
    os.environ["FARHAND_BULK"] = "grpc"  # or neighbours would use no socket, whose bytes count
    nbytes, figures = effort.sized(REDUCE_BYTES), {}
    for ranks in (2, 4, 8):
        figures[f"{ranks} sent"] = _most_bytes_sent(ranks, nbytes) / 1e6
        figures[f"{ranks} least"] = 2 * (ranks - 1) / ranks * nbytes / 1e6
    return figures


def _most_bytes_sent(count: int, nbytes: int) -> int:
    with fh.LocalCluster(count) as cluster, fh.connect(cluster) as session:
        devices = session.devices()
        ranks = [fh.ones(nbytes // 4, dtype=fh.float32, device=device) for device in devices]
        session.sync()
        before = {pid: _bytes_sent(pid) for pid in map(cluster.pid, devices)}
        fh.collectives.all_reduce(ranks)
        session.sync()
        return max(_bytes_sent(pid) - earlier for pid, earlier in before.items())


def _bytes_sent(pid: int) -> int:
    """Returns what the kernel has sent on all of a process's TCP connections, resends aside."""
    table = subprocess.run(["ss", "-tinpHO"], capture_output=True, text=True, check=True).stdout
    lines = "".join(line for line in table.splitlines() if f"pid={pid}," in line)
    sent, resent = (re.findall(rf"bytes_{what}:(\d+)", lines) for what in ("sent", "retrans"))
    return sum(map(int, sent)) - sum(map(int, resent))
