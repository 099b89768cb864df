"""What recovery costs while nothing fails: each workload with it and without, by turns."""

from __future__ import annotations

import importlib.util
import statistics
import time
from collections.abc import Callable

import numpy as np

import farhand as fh
from benchmarks import model, workloads
from benchmarks.peers.farhand import Farhand
from benchmarks.peers.system import System
from benchmarks.timing import Effort, seconds

TURNS = 3
SIDE = 2048
LOG_SECONDS = 20

Step = Callable[[], object]


class _Within(Farhand):
    """Uses the session that is open."""

    def start(self) -> None:
        pass


def _chain(session: fh.Session, effort: Effort) -> Step:
    run, length = _Within().adder(np.ones(workloads.SMALL, np.float32)), effort.sized(50_000)
    return lambda: run(length)


def _eager_step(session: fh.Session, effort: Effort) -> Step:
    run = _Within().trainer(model.problem(workloads.BATCH), traced=False)
    return lambda: run(effort.sized(workloads.STEPS_PER_READ))


def _on_a_mesh(update: Callable[[fh.Tensor], fh.Tensor]) -> Callable[[fh.Session, Effort], Step]:
    def make(session: fh.Session, effort: Effort) -> Step:
        mesh, side = fh.Mesh(session.devices()), effort.sized(SIDE)
        with mesh:
            state = [fh.random.uniform((side, side), seed=0)]

        def step() -> float:
            with mesh:
                for _ in range(4):
                    state.append(update(state.pop()))
                return float(state[0][0, 0])

        return step

    return make


def _relax(x: fh.Tensor) -> fh.Tensor:
    x[1:-1, 1:-1] = (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]) / 4
    return x


WORKS = {
    "chain": _chain,
    "eager step": _eager_step,
    "stencil": _on_a_mesh(_relax),
    "anomaly": _on_a_mesh(lambda x: (x - x.mean(axis=0)) / x.std(axis=0)),
    "transpose": _on_a_mesh(lambda x: (x + x.T) / 2),
}


def measure(effort: Effort) -> dict[str, float]:
    figures = {}
    with fh.LocalCluster(2) as cluster:
        for name in WORKS:
            figures |= compare(cluster, name, effort)
        figures["log"] = largest_log(cluster, LOG_SECONDS * effort.budget)
    figures["farhand put"] = put(Farhand(), effort)
    if importlib.util.find_spec("distributed"):
        from benchmarks.peers.dask import Dask

        figures["dask put"] = put(Dask(), effort)
    return figures


def compare(cluster: fh.LocalCluster, name: str, effort: Effort) -> dict[str, float]:
    """Each turn is long enough for a cut, and its mean counts that."""
    rates: dict[bool, list[float]] = {True: [], False: []}
    for _ in range(TURNS):
        for recover in rates:
            with fh.connect(cluster, recover=recover) as session, fh.device(session.devices()[0]):
                step = WORKS[name](session, effort)
                step()
                times = [seconds(step)]
                while sum(times) < 3 * effort.budget:
                    times.append(seconds(step))
                rates[recover].append(len(times) / sum(times))
                del step
    return {f"{name} {'on' if on else 'off'}": statistics.median(rates[on]) for on in rates}


def largest_log(cluster: fh.LocalCluster, duration: float) -> float:
    """Returns the most MiB that the log takes, under small ops and uploads at full speed."""
    batch, largest, end = np.ones(1 << 17), 0, time.monotonic() + duration
    with fh.connect(cluster) as session, fh.device(device := session.devices()[0]):
        x = fh.zeros(workloads.SMALL)
        while time.monotonic() < end:
            y = fh.asarray(batch)[: workloads.SMALL]
            for _ in range(100):
                x = x + y
            largest = max(largest, device._link.log.nbytes)
    return largest / (1 << 20)


def put(system: System, effort: Effort) -> float:
    with system:
        return workloads.put(workloads.Trial(2 * effort.budget, effort.scale, system))
