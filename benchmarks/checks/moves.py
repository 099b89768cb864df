"""Put, get and across into fresh memory, and the peak of memory, over the lane and over gRPC alone.

The workloads of those names repeat at once, so a worker receives into the buffer of the last.
Farhand's gRPC has TLS, so bare grpcio is measured with that too.
"""

from __future__ import annotations

import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.peers.bare_grpc import BareGrpcWithTLS
from benchmarks.peers.farhand import Farhand
from benchmarks.timing import Effort, seconds
from farhand_core.memory.recycling import AGE_SECONDS

REPEATS = 3


def measure(effort: Effort) -> dict[str, float]:
    return _over("lane", effort) | _over("grpc", effort) | _bare_with_tls(effort)


def _bare_with_tls(effort: Effort) -> dict[str, float]:
    with BareGrpcWithTLS() as system:
        trial = workloads.Trial(effort.budget, effort.scale, system)
        return {f"tls {move.__name__}": move(trial) for move in (workloads.put, workloads.get)}


def _over(bulk: str, effort: Effort) -> dict[str, float]:
    os.environ["FARHAND_BULK"] = bulk
    source = np.ones(effort.sized(workloads.MOVE_BYTES // 4), np.float32)
    with Farhand() as system:
        x = system.put(source)
        client, (first, second) = os.getpid(), system.pids()
        moves: dict[str, tuple[Callable[[], object], int, int]] = {
            "put": (lambda: system.put(source), client, first),
            "get": (lambda: system.get(x), first, client),
            "across": (lambda: system.across(x), first, second),
        }
        times: dict[str, list[float]] = {name: [] for name in moves}
        peaks = dict.fromkeys(moves, 0.0)
        for repeat in range(effort.sized(REPEATS)):
            if repeat:
                time.sleep(2.2 * AGE_SECONDS)  # until the workers let go of the last buffers
            # A hypervisor may take back pages that lay free that long, and then even `np.ones` is
            # five times slower. The peers repeat at once and never meet that, so this doesn't.
            np.ones(len(moves) * source.size, source.dtype)
            for name, (move, *ends) in moves.items():
                before = [_reset_peak(pid) for pid in ends]
                times[name].append(seconds(move))
                sender, receiver = (
                    (_status(pid, "VmHWM") - resident) / source.nbytes
                    for pid, resident in zip(ends, before, strict=True)
                )
                # The sender held the tensor already.
                peaks[name] = max(peaks[name], 1 + sender, receiver)
                system.session.sync()
    figures = {}
    for name in moves:
        figures[f"{bulk} {name}"] = source.nbytes / 1e9 / statistics.median(times[name])
        figures[f"{bulk} {name} peak"] = peaks[name]
    return figures


def _reset_peak(pid: int) -> int:
    """Returns a process's resident bytes, from which its high-water mark starts anew."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return _status(pid, "VmRSS")


def _status(pid: int, field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert match
    return 1024 * int(match[1])
