"""How long one iterative program pauses, on Farhand and on Dask, when a worker is killed late.

Both keep each step's array on two workers of one thread, read a number from it, and restart the
worker that dies.
"""

from __future__ import annotations

import importlib.util
import math
import os
import signal
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

import farhand as fh
from benchmarks.timing import Effort, seconds

SIDE = 2048
STEPS = 200
AFTER = 10  # steps, in case not all of the pause falls in the first


def measure(effort: Effort) -> dict[str, float]:
    side, steps = max(64, effort.sized(SIDE)), effort.sized(STEPS)
    figures, ours = on_farhand(side, steps)
    if importlib.util.find_spec("distributed"):
        theirs, result = on_dask(side, steps)
        figures |= theirs
        if not math.isclose(ours, result, rel_tol=1e-9):
            raise AssertionError(f"Farhand ends with {ours}, and Dask with {result}")
    return figures


def on_farhand(side: int, steps: int) -> tuple[dict[str, float], float]:
    with fh.LocalCluster(2, threads=1) as cluster, fh.connect(cluster) as session:
        devices = session.devices()
        with fh.Mesh(devices, min_shard_bytes=0):
            line = fh.asarray(np.arange(side * 1.0))
            return _run("farhand", fh, line, lambda x: x, cluster.pid(devices[1]), steps)


def on_dask(side: int, steps: int) -> tuple[dict[str, float], float]:
    import dask.array as da
    from distributed import Client

    from benchmarks.peers.dask import local_cluster

    with local_cluster(2, "auto") as cluster, Client(cluster) as client:
        line = da.arange(side * 1.0, chunks=side // 2)
        return _run("dask", da, line, client.persist, max(client.run(os.getpid).values()), steps)


def _run(
    name: str, xp: Any, line: Any, keep: Callable[[Any], Any], victim: int, steps: int
) -> tuple[dict[str, float], float]:
    """Returns the seconds before the kill and those that it adds, and the last number read."""
    state = [keep(xp.sin(line[:, None] * line[None, :]))]
    readings = []

    def step() -> None:
        x = state.pop()
        state.append(x := keep(xp.tanh(1.5 * (x - x.mean(axis=0)))))
        readings.append(float((x * x).mean()))

    times = [seconds(step) for _ in range(steps)]
    os.kill(victim, signal.SIGKILL)
    pause = sum(seconds(step) for _ in range(AFTER)) - AFTER * statistics.median(times)
    return {f"{name} run": sum(times), f"{name} pause": max(pause, 1e-3)}, readings[-1]
