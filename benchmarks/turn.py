"""One system's turn: a new process, which starts a cluster and measures some workloads on it.

Each system thus has the machine and an interpreter to itself, and can crash without ending the run.
This module is that process, and imports little, since its start is timed.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
import traceback
from collections.abc import Iterator

from benchmarks.checks import CHECKS
from benchmarks.peers import PEERS
from benchmarks.timing import FULL, QUICK, Effort
from benchmarks.workloads import WORKLOADS, Trial


def _measure(
    peer: str, names: list[str], effort: Effort, started: float
) -> Iterator[dict[str, float]]:
    """Yields the figures of each name: a workload's by mode, or a check's own."""
    if names[0] in CHECKS:
        yield importlib.import_module(f"benchmarks.checks.{names[0]}").measure(effort)
        return
    workloads = [WORKLOADS[name] for name in names]
    workers = workloads[0].workers if effort is FULL else min(3, workloads[0].workers)
    with PEERS[peer].load()(workers, workloads[0].delay) as system:
        for workload in workloads:
            trial = Trial(effort.budget, effort.scale * workload.scale, system, started)
            yield {mode: workload.measure(trial) for mode in system.modes(workload.work)}


def _main(pipe: int, peer: str, names: list[str], quick: bool, started: float) -> None:
    """Writes a line to `pipe` for each name: its figures, or else why it failed, and no more."""
    os.set_inheritable(pipe, False)  # so that it closes when this process ends
    with open(pipe, "w", buffering=1) as outcomes:
        try:
            for figures in _measure(peer, names, QUICK if quick else FULL, started):
                print(json.dumps(figures), file=outcomes)
        except Exception as error:
            traceback.print_exc()
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            print(json.dumps(reason), file=outcomes)


if __name__ == "__main__":
    _main(**json.loads(sys.argv[1]))
    os._exit(0)  # Some peers hang as the interpreter shuts down.
