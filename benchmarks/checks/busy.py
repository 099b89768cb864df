"""Trip and across, while another session runs the chain on the first worker."""

from __future__ import annotations

import os
import subprocess

import farhand as fh
from benchmarks import workloads
from benchmarks.peers.farhand import Farhand
from benchmarks.peers.system import W0
from benchmarks.timing import Effort


def measure(effort: Effort) -> dict[str, float]:
    with Farhand() as system:
        cluster = {
            "FARHAND_COORDINATOR": system.cluster.address,
            "FARHAND_TOKEN": system.cluster.token,
        }
        other = system.launch("-m", __name__, env=os.environ | cluster, stdout=subprocess.PIPE)
        assert other.stdout
        other.stdout.readline()
        trial = workloads.Trial(2 * effort.budget, effort.scale, system)
        figures = {"trip": workloads.trip(trial), "across": workloads.across(trial)}
        assert other.poll() is None, "the other session ended early"
        return figures


def _keep_busy() -> None:
    with fh.connect(), fh.device(W0):
        x = fh.ones(workloads.SMALL, dtype=fh.float32)
        print(flush=True)
        while True:
            y = x
            for _ in range(100_000):
                y = y + x
            y.numpy()


if __name__ == "__main__":
    _keep_busy()
