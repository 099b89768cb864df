"""Who runs when. The systems take turns, round after round, since a machine's pace drifts."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from benchmarks.checks import CHECKS
from benchmarks.peers import PEERS
from benchmarks.results import Outcome
from benchmarks.workloads import WORKLOADS, Workload

TIMED_OUT = "timed out"
OUT_OF_TIME = "not run"

_CHECK_PATIENCE = 3  # A check may take so many times as long as a workload.
_EXIT_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class Turn:
    peer: str
    names: list[str]  # workloads that can share a cluster, or one check


def plan(names: Collection[str], peers: Collection[str], rounds: int) -> list[Turn]:
    """Returns the turns in order. The largest sizes come last, in case time runs out."""
    workloads = [workload for name, workload in WORKLOADS.items() if name in names]
    checks = [name for name in CHECKS if name in names and "farhand" in peers]
    turns = []
    for number in range(rounds):
        due = [(p, w) for p in PEERS if p in peers for w in workloads if _is_due(p, w, number)]
        turns += _grouped(due)
        turns += [Turn("farhand", [name]) for name in checks if CHECKS[name] > 1]
    turns += [Turn("farhand", [name]) for name in checks if CHECKS[name] == 1]
    large = [(p, w) for p in PEERS if p in peers for w in workloads if w.scale > 1 and _can(p, w)]
    return turns + _grouped(large)


def _can(peer: str, workload: Workload) -> bool:
    return workload.work in PEERS[peer].works and (PEERS[peer].relayed or not workload.delay)


def _is_due(peer: str, workload: Workload, round_number: int) -> bool:
    """A peer runs its kernels, array programs and delayed workloads only once."""
    is_usual = workload.workers == 2 and not workload.delay
    repeats = is_usual or PEERS[peer].package in ("farhand", "numpy")
    return workload.scale == 1 and _can(peer, workload) and (repeats or round_number == 0)


def _grouped(due: list[tuple[str, Workload]]) -> list[Turn]:
    groups = collections.defaultdict(list)
    for peer, workload in due:
        groups[workload.workers, peer, workload.delay].append(workload.name)
    by_size = sorted(groups, key=lambda group: group[0])
    return [Turn(group[1], groups[group]) for group in by_size]


def take(
    turn: Turn, *, quick: bool, timeout: float, deadline: float, log: Path
) -> Iterator[tuple[str, Outcome]]:
    """Yields each name's outcome. After a failure, the rest get a new process and a new cluster."""
    waiting = collections.deque(turn.names)
    while waiting and time.monotonic() < deadline:
        with _process(Turn(turn.peer, list(waiting)), quick, log) as pipe:
            while waiting:
                name = waiting.popleft()
                limit = _CHECK_PATIENCE * timeout if name in CHECKS else timeout
                outcome = _receive(pipe, min(limit, deadline - time.monotonic()))
                if outcome == TIMED_OUT and time.monotonic() >= deadline:
                    outcome = OUT_OF_TIME
                yield name, outcome
                if isinstance(outcome, str):
                    break
            else:
                _receive(pipe, _EXIT_SECONDS)  # Let it stop its cluster in good order.
    for name in waiting:
        yield name, OUT_OF_TIME


def _receive(pipe: IO[bytes], timeout: float) -> Outcome:
    if not select.select([pipe], [], [], max(0, timeout))[0]:
        return TIMED_OUT
    line = pipe.readline()
    return json.loads(line) if line else "the client's process died"


@contextlib.contextmanager
def _process(turn: Turn, quick: bool, log: Path) -> Iterator[IO[bytes]]:
    """Runs `benchmarks.turn`, and yields what it reports. All that it starts ends with it."""
    reading, writing = os.pipe()
    with (
        open(reading, "rb", buffering=0) as pipe,
        log.open("a") as output,
        tempfile.TemporaryDirectory(prefix="b", ignore_cleanup_errors=True) as scratch,
    ):
        print(f"== {turn.peer}: {' '.join(turn.names)}", file=output, flush=True)
        orders = vars(turn) | {"pipe": writing, "quick": quick, "started": time.monotonic()}
        process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.turn", json.dumps(orders)],
            cwd=Path(__file__).parent.parent,
            env=_environment() | {"TMPDIR": scratch},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[writing],
            process_group=0,
        )
        os.close(writing)
        try:
            yield pipe
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _environment() -> dict[str, str]:
    """Leaves out proxies, and lets Python cache its bytecode, as it does for users."""
    return {
        name: value
        for name, value in os.environ.items()
        if name != "PYTHONDONTWRITEBYTECODE" and not name.lower().endswith("_proxy")
    }
