"""The work that is timed. Each is written once, against `System`, and checks its result."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

from benchmarks import model
from benchmarks.arrays import name_of
from benchmarks.arrays.programs import PROGRAMS
from benchmarks.peers.system import System
from benchmarks.timing import Effort, count_for, median_of, median_seconds, seconds

SMALL = 16  # floats
BATCH = 64
STEPS_PER_READ = 50
MOVE_BYTES = 256 << 20
REDUCE_BYTES = 64 << 20
STREAM = 1000
SIDE = 2048
LENGTH = 32 << 20


@dataclasses.dataclass(frozen=True)
class Trial(Effort):
    """What a workload is given."""

    system: System
    started: float = 0  # when this process was launched, on the monotonic clock


def _adder(trial: Trial) -> tuple[Callable[[int], Any], Callable[[int], None]]:
    """Returns the system's chain of adds, bare and with a check of its result."""
    x = np.ones(trial.sized(SMALL), np.float32)
    run = trial.system.adder(x)

    def checked(length: int) -> None:
        assert np.array_equal(run(length), (length + 1) * x), "a wrong sum"

    return run, checked


def chain(trial: Trial) -> float:
    """At the usual size, a chain is as long as the system runs in half the budget."""
    _, run = _adder(trial)
    length = count_for(run, trial.budget / 2)
    if trial.scale > 1:
        length = trial.sized(length)
        return length / seconds(run, length)
    return length / median_seconds(lambda: run(length), trial.budget)


def trip(trial: Trial) -> float:
    run, checked = _adder(trial)
    length = trial.sized(1)
    checked(length)
    took = median_seconds(lambda: run(length), trial.budget)
    assert took >= trial.system.delay, "the traffic went around the relay"
    return 1e6 * took


def step(trial: Trial, *, traced: bool) -> float:
    batch = trial.sized(BATCH)
    run, local = trial.system.trainer(model.problem(batch), traced), model.problem(batch)
    expected = [model.numpy_step(*local) for _ in range(5)][-1]
    assert np.isclose(run(5), expected, rtol=1e-4), "a wrong loss"
    return STEPS_PER_READ / median_seconds(lambda: run(STEPS_PER_READ), trial.budget)


def _speed(trial: Trial, source: Callable[[int, float], Any], move: Any, last: Any) -> float:
    """Returns the GB/s at which `move` moves what `source` gives. `last` reads the outcome."""
    size = trial.sized(MOVE_BYTES // 4)
    fills = itertools.count(1.0)  # or a reused buffer would be right before anything had moved

    def once() -> float:
        array = source(size, fill := next(fills))
        start = time.perf_counter()
        moved = move(array)
        took = time.perf_counter() - start
        assert last(moved) == fill, "wrong values"
        return took

    return 4 * size / 1e9 / median_of(once, trial.budget)


def put(trial: Trial) -> float:
    full = functools.partial(np.full, dtype=np.float32)
    return _speed(trial, full, trial.system.put, trial.system.last)


def get(trial: Trial) -> float:
    """Each repeat gets a new array, as in `across`, since some systems remember their copies."""
    return _speed(trial, trial.system.full, trial.system.get, lambda array: array[-1])


def get_writable(trial: Trial) -> float:
    """As `get`, and with a copy where that gives a read-only view of shared memory."""

    def owned(handle: Any) -> Any:
        return np.require(trial.system.get(handle), requirements="W")

    return _speed(trial, trial.system.full, owned, lambda array: array[-1])


def across(trial: Trial) -> float:
    return _speed(trial, trial.system.full, trial.system.across, trial.system.last)


def _all_reducer(trial: Trial, nbytes: int) -> Callable[[int], None]:
    # The ranks cancel out, so that a long stream doesn't overflow.
    run = trial.system.all_reducer(trial.sized(nbytes // 4), (1.0, -1.0))

    def checked(count: int) -> None:
        assert not any(run(count)), "a wrong sum"

    return checked


def all_reduce(trial: Trial) -> float:
    run = _all_reducer(trial, REDUCE_BYTES)
    run(1)  # which also forms the group
    return 1e3 * median_seconds(lambda: run(1), trial.budget)


def small_all_reduce(trial: Trial) -> float:
    """The stream is cut short for a system that would take over twice the budget."""
    run = _all_reducer(trial, 4 * SMALL)
    count = min(STREAM, 4 * count_for(run, trial.budget / 2))
    return 1e6 * seconds(run, count) / count


def start(trial: Trial) -> float:
    _, run = _adder(dataclasses.replace(trial, scale=1))
    run(1)
    return time.monotonic() - trial.started


def idle(trial: Trial) -> float:
    """Leaves out the first worker, which has worked."""
    workers = map(psutil.Process, trial.system.pids()[1:])
    return statistics.median(worker.memory_info().rss for worker in workers) / 1e6


def kernel(trial: Trial, formula: Any, shapes: list[tuple[int, ...]], *, traced: bool) -> float:
    """Times `formula` until the first element of its result has reached this process."""
    rng = np.random.default_rng(0)
    arrays = [rng.random([trial.sized(size) for size in shape], np.float32) for shape in shapes]
    run = trial.system.evaluator(formula, arrays, traced)
    assert np.isclose(run(), formula(np, *arrays).flat[0], rtol=1e-3), "a wrong value"
    time.sleep(trial.budget / 4)  # NumPy's BLAS threads spin on for a while after that check
    return 1e3 * median_seconds(run, trial.budget / 2)


def _matmul(xp: Any, a: Any, b: Any) -> Any:
    return a @ b


def _elementwise(xp: Any, x: Any, y: Any, z: Any) -> Any:
    return xp.tanh(x) * y + z


def _sum(xp: Any, x: Any) -> Any:
    return xp.sum(x)


def _eight_ops(xp: Any, x: Any, y: Any) -> Any:
    return xp.sqrt(xp.abs(xp.tanh(x * y + 0.5) * 2.0 - x)) + y


@dataclasses.dataclass(frozen=True)
class Workload:
    work: str  # its name, less the delay and the scale
    title: str
    unit: str
    measure: Callable[[Trial], float]
    workers: int = 2
    delay: float = 0  # seconds added to each round trip
    scale: int = 1

    @property
    def name(self) -> str:
        if self.delay:
            return f"{self.work}@{1e3 * self.delay:g}ms"
        return self.work if self.scale == 1 else f"{self.work}@{self.scale}x"

    @property
    def more_is_better(self) -> bool:
        return self.unit.endswith("/s")


def _kernel(work: str, title: str, formula: Any, *shapes: Any, traced: bool = False) -> Workload:
    measure = functools.partial(kernel, formula=formula, shapes=list(shapes), traced=traced)
    return Workload(work, title, "ms", measure, workers=1)


# `start` and `idle` come first, while the cluster is new.
_USUAL = {
    workload.work: workload
    for workload in [
        Workload("start", "Start, 2 workers", "s", start),
        Workload("idle", "Idle worker", "MB", idle),
        Workload("chain", "Chain", "ops/s", chain),
        Workload("trip", "Trip", "µs", trip),
        Workload("step", "Eager step", "steps/s", functools.partial(step, traced=False)),
        Workload("traced", "Step in one call", "steps/s", functools.partial(step, traced=True)),
        Workload("put", "Put 256 MiB", "GB/s", put),
        Workload("get", "Get 256 MiB", "GB/s", get),
        Workload("get-writable", "Get 256 MiB, writable", "GB/s", get_writable),
        Workload("across", "Across 256 MiB", "GB/s", across),
        Workload("reduce", "All-reduce 64 MiB", "ms", all_reduce),
        Workload("reduce-small", "All-reduce 64 B", "µs", small_all_reduce),
    ]
}
_KERNELS = [
    _kernel("sum", "`sum`, 32M", _sum, (LENGTH,)),
    _kernel("elementwise", "`tanh(x) * y + z`, 32M", _elementwise, *[(LENGTH,)] * 3),
    _kernel("unfused", "Eight ops, 32M", _eight_ops, *[(LENGTH,)] * 2),
    _kernel("fused", "Eight ops, 32M, traced", _eight_ops, *[(LENGTH,)] * 2, traced=True),
    _kernel("matmul", "`matmul`, 2048²", _matmul, (SIDE, SIDE), (SIDE, SIDE)),
]
_DELAYED = [
    dataclasses.replace(_USUAL[work], title=f"{_USUAL[work].title} at {ms} ms", delay=ms / 1e3)
    for work in ("chain", "trip", "step", "traced")
    for ms in (1, 20)
]
_TENFOLD = [
    dataclasses.replace(_USUAL[work], title=title, scale=10, workers=workers)
    for work, title, workers in [
        ("chain", "Chain, 160 floats and ten times as long", 2),
        ("trip", "Trip, ten adds of 160 floats", 2),
        ("step", "Eager step, batch 640", 2),
        ("traced", "Step in one call, batch 640", 2),
        ("reduce-small", "All-reduce 640 B", 2),
        ("reduce", "All-reduce 640 MiB", 2),
        ("put", "Put 2.5 GiB", 2),
        ("get", "Get 2.5 GiB", 2),
        ("across", "Across 2.5 GiB", 2),
        ("start", "Start, 20 workers", 20),
        ("idle", "Idle worker, one of 20", 20),
    ]
]
_ARRAYS = [
    Workload(name_of(name), f"`{name}`: {program.title}", "s", program.measure, workers=1)
    for name, program in PROGRAMS.items()
]

GROUPS = {
    "array programs": _ARRAYS,
    "ops and moves": [*_USUAL.values()],
    "kernels": _KERNELS,
    "delays": _DELAYED,
    "ten times the size": _TENFOLD,
}
"""The workloads of each table."""

WORKLOADS = {workload.name: workload for group in GROUPS.values() for workload in group}
