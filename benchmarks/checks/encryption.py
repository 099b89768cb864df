"""The chain with and without TLS, and large moves under TLS beside Dask's under its own."""

from __future__ import annotations

import importlib.util
import os
import statistics
import subprocess

import numpy as np

import farhand as fh
from benchmarks import workloads
from benchmarks.network import free_port
from benchmarks.peers.farhand import Farhand
from benchmarks.peers.system import W0, System
from benchmarks.timing import Effort, seconds
from farhand_core.net.auth import new_token

PAIRS = 3  # Two processes differ by a few percent for no reason, so one pair is too few.
TURNS = 5
LENGTH = 100_000


class _Encrypted(Farhand):
    """Workers that take their lanes' ports for mapped ones, and so encrypt even on loopback."""

    def start(self) -> None:
        token, addresses = new_token(), []
        for task in range(self.workers):
            address, lane = f"127.0.0.1:{free_port()}", free_port()
            addresses.append(address)
            self.launch(
                *("-m", "farhand", "worker", "--task", task, "--listen", address),
                *("--advertise", address, "--lane-port", lane, "--advertise-lane-port", lane),
                env=os.environ | {"FARHAND_TOKEN": token},
                stderr=subprocess.DEVNULL,
            )
        self.cleanup.enter_context(fh.connect({"worker": addresses}, token=token))
        self.cleanup.enter_context(fh.device(W0))


def measure(effort: Effort) -> dict[str, float]:
    pairs = [_chains(effort.sized(LENGTH)) for _ in range(effort.sized(PAIRS))]
    figures = sorted(pairs, key=lambda pair: pair["on"] / pair["off"])[len(pairs) // 2]
    figures |= _moves("farhand", _Encrypted(), effort)
    if importlib.util.find_spec("distributed"):
        from benchmarks.peers.dask import DaskWithTLS

        figures |= _moves("dask", DaskWithTLS(), effort)
    return figures


def _chains(length: int) -> dict[str, float]:
    x = np.ones(workloads.SMALL, np.float32)
    with fh.LocalCluster(1) as secure, fh.LocalCluster(1, tls=False) as clear:
        times: dict[str, list[float]] = {"on": [], "off": []}
        for _ in range(TURNS):
            for name, cluster in ("on", secure), ("off", clear):
                with fh.connect(cluster), fh.device(W0):
                    run = Farhand().adder(x)
                    run(1)
                    times[name].append(seconds(run, length))
    return {name: length / statistics.median(times[name]) for name in times}


def _moves(name: str, system: System, effort: Effort) -> dict[str, float]:
    with system:
        trial = workloads.Trial(2 * effort.budget, effort.scale, system)
        moves = (workloads.put, workloads.get, workloads.across)
        return {f"{name} {move.__name__}": move(trial) for move in moves}
