"""One coordinator with 100 and with 1,000 agents, each on a connection of its own.

A barrier is timed from the moment at which all are told to arrive until the last has returned.
The coordinator keeps its state in SQLite. Then busy processes overload the machine, and the
coordinator is killed. The cluster has settled when all agents are attached to the next one.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import grpc
import psutil

from benchmarks.timing import Effort
from farhand._cluster import processes
from farhand_coordination.agent import Agent
from farhand_coordination.members import Member
from farhand_core.names import TaskName
from farhand_core.net.auth import new_token
from farhand_core.net.transport import Dialer
from farhand_protos.v1.coordination_pb2 import CoordinatorInfo, SurveyRequest, TaskEvent
from farhand_protos.v1.coordination_pb2_grpc import CoordinatorStub

AGENTS_PER_PROCESS = 50
BARRIERS = 9
# For how many seconds so many agents are held. What the many survive, the few will too.
HOLD_SECONDS = {100: 10, 1000: 60}
HOGS_PER_CORE = 2
OUTAGE_SECONDS = 3
SETTLE_SECONDS = 120


def host_agents(address: str, token: str, indices: range, orders: Connection) -> None:
    """Runs agents in this process. Each order is a time at which all arrive at a barrier."""
    # Real agents have a GIL each. These share one, and by default every thread that waits for it
    # wakes 200 times a second to ask: thousands of them would spend both cores on asking.
    sys.setswitchinterval(1.0)
    os.setsid()  # as a daemon does. Linux shares the CPU out by session
    agents = [
        Agent(address, Dialer(token), member=Member(TaskName("agent", 0, index)))
        for index in indices
    ]

    def arrive(agent: Agent, start: float) -> float:
        time.sleep(max(0.0, start - time.monotonic()))
        agent.barrier("all", timeout=SETTLE_SECONDS)
        return time.monotonic()

    orders.send("loaded")
    orders.recv()
    for agent in agents:
        agent._start(timeout=SETTLE_SECONDS)
    with ThreadPoolExecutor(len(agents)) as pool:
        while (start := orders.recv()) is not None:
            orders.send(max(pool.map(arrive, agents, [start] * len(agents))))
        list(pool.map(Agent.close, agents))


class Coordinator:
    def __init__(self, token: str, state_dir: str) -> None:
        self._dialer = Dialer(token)
        self._settings = {"listen": "127.0.0.1:0", "token": token, "state_dir": state_dir}
        self.start()

    def start(self) -> None:
        self._daemon = processes.start_coordinator(self._settings)
        (self.address,) = processes.wait_until_ready([self._daemon]).values()
        self.process = psutil.Process(self._daemon.pid)
        self._settings["listen"] = str(self.address)

    def close(self) -> None:
        self._daemon.kill()

    def once_attached(self, count: int) -> CoordinatorInfo:
        deadline, metadata = time.monotonic() + SETTLE_SECONDS, self._dialer.metadata(self.address)
        with self._dialer.channel(self.address) as channel:
            while time.monotonic() < deadline:
                with contextlib.suppress(grpc.RpcError):
                    info = CoordinatorStub(channel).Survey(SurveyRequest(), metadata=metadata)
                    if info.agents >= count:
                        return info
                time.sleep(0.001 * count)  # an answer lists them all
        raise TimeoutError(f"{count} agents have not settled in {SETTLE_SECONDS} s")


@contextlib.contextmanager
def overloaded() -> Iterator[None]:
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    with contextlib.ExitStack() as hogs:
        for _ in range(HOGS_PER_CORE * (os.cpu_count() or 1)):
            hog = subprocess.Popen([sys.executable, "-S", "-c", spin], start_new_session=True)
            hogs.callback(hogs.enter_context(hog).kill)
        yield


@contextlib.contextmanager
def hosts(address: str, token: str, count: int) -> Iterator[list[Connection]]:
    spawn = multiprocessing.get_context("spawn")
    pipes, children = [], []
    for first in range(0, count, AGENTS_PER_PROCESS):
        ours, theirs = spawn.Pipe()
        indices = range(first, min(count, first + AGENTS_PER_PROCESS))
        process = spawn.Process(
            target=host_agents, args=(address, token, indices, theirs), daemon=True
        )
        process.start()
        theirs.close()
        pipes.append(ours)
        children.append(process)
    for pipe in pipes:
        pipe.recv()
    yield pipes
    for pipe in pipes:
        pipe.send(None)
    for process in children:
        process.join()


def time_barrier(pipes: list[Connection]) -> float:
    start = time.monotonic() + 0.5  # The monotonic clock is the machine's, not the process's.
    for pipe in pipes:
        pipe.send(start)
    return float(max(pipe.recv() for pipe in pipes) - start)


def _measure(count: int, hold_seconds: float, barriers: int) -> dict[str, float]:
    token = new_token()
    with (
        tempfile.TemporaryDirectory() as state_dir,
        contextlib.closing(Coordinator(token, state_dir)) as coordinator,
        hosts(str(coordinator.address), token, count) as pipes,
    ):
        began = time.monotonic()
        for pipe in pipes:
            pipe.send("join")
        coordinator.once_attached(count)
        figures = {"join": time.monotonic() - began}
        figures["cpu"] = coordinator.process.cpu_percent(interval=hold_seconds)
        timings = [time_barrier(pipes) for _ in range(barriers)]
        figures |= {"barrier": statistics.median(timings), "slowest": max(timings)}
        figures["evicted"] = _losses(coordinator.once_attached(count))
        figures["memory"] = coordinator.process.memory_info().rss / 1e6

        with overloaded():
            coordinator.close()
            time.sleep(OUTAGE_SECONDS)
            coordinator.start()
            began = time.monotonic()
            info = coordinator.once_attached(count)
            figures["settle"] = time.monotonic() - began
        figures["evicted by a restart"] = _losses(info) - figures["evicted"]
    return figures


def _losses(info: CoordinatorInfo) -> int:
    return sum(event.count for event in info.events if event.kind == TaskEvent.LOST)


def measure(effort: Effort) -> dict[str, float]:
    figures = {}
    for count, hold in HOLD_SECONDS.items():
        own = _measure(effort.sized(count), effort.scale * hold, effort.sized(BARRIERS))
        figures |= {f"{count} {key}": figure for key, figure in own.items()}
    return figures
