"""The training step with `assign_sub` in place of `optim.SGD`, and so two ops for each update."""

from __future__ import annotations

from benchmarks import workloads
from benchmarks.peers.eager import EagerSystem
from benchmarks.peers.farhand import Farhand
from benchmarks.timing import Effort


class _WithoutOptimizer(Farhand):
    trainer = EagerSystem.trainer


def measure(effort: Effort) -> dict[str, float]:
    with _WithoutOptimizer() as system:
        trial = workloads.Trial(effort.budget, effort.scale, system)
        return {
            "step": workloads.step(trial, traced=False),
            "traced": workloads.step(trial, traced=True),
        }
