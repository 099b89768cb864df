"""What a mesh costs the client and each worker as it grows, with shards of a fixed size."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

import farhand as fh
from benchmarks.peers.system import W0
from benchmarks.timing import Effort

OPS = 4000
STEPS = 64
ROW = 256  # floats
COLUMNS = 16

CPU_WORKERS = (2, 8, 32)
TRAFFIC_WORKERS = (4, 32)


def measure(effort: Effort) -> dict[str, float]:
    figures = {}
    for count in (1, *CPU_WORKERS):  # each on a cluster of its size, since idle links take CPU too
        with fh.LocalCluster(count, threads=1) as cluster, fh.connect(cluster) as session:
            device = fh.Mesh(session.devices(), min_shard_bytes=0) if count > 1 else W0
            figures[f"{count} add" if count > 1 else "plain"] = _add_microseconds(
                session, device, effort
            )
    with (
        fh.LocalCluster(max(TRAFFIC_WORKERS), threads=1) as cluster,
        fh.connect(cluster) as session,
    ):
        for count in TRAFFIC_WORKERS:
            with fh.Mesh(session.devices()[:count], min_shard_bytes=1 << 16):
                grid, tall = fh.ones((64 * count, ROW)), fh.ones((4096 * count, COLUMNS))
                for name, step, x in ("stencil", _stencil, grid), ("product", _product, tall):
                    costs = _step_costs(session, step, x, effort.sized(STEPS))
                    figures |= {f"{count} {name} {key}": cost for key, cost in costs.items()}
    return figures


def _stencil(u: fh.Tensor) -> None:
    u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def _product(x: fh.Tensor) -> fh.Tensor:
    return x.T @ x


def _add_microseconds(session: fh.Session, device: Any, effort: Effort) -> float:
    """Counts the client's CPU time on all its threads, since the workers share its cores."""
    y, count, times = fh.ones(64, device=device), effort.sized(OPS), []
    for _ in range(4):
        start, x = time.process_time(), y
        for _ in range(count):
            x = x + y
        session.sync()
        times.append(time.process_time() - start)
    assert np.all(x.numpy() == count + 1), "a wrong sum"
    return 1e6 * float(np.median(times[1:])) / count


def _step_costs(
    session: fh.Session, step: Callable[[fh.Tensor], object], x: fh.Tensor, count: int
) -> dict[str, float]:
    """Returns what the busiest worker sends in a step, and the client's microseconds for it."""

    def sent() -> Any:
        session.sync()
        stats = map(session.stats, session.devices())
        return np.array([(each.bytes_to_peers, each.messages_to_peers) for each in stats])

    step(x)
    session.sync()
    start = time.process_time()
    for _ in range(count):
        step(x)
    session.sync()
    client = 1e6 * (time.process_time() - start) / count
    before = sent()
    step(x)  # alone, since the messages of several steps may travel together
    nbytes, messages = map(float, (sent() - before).max(axis=0))
    return {"bytes": nbytes, "messages": messages, "client": client}
