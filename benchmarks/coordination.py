"""One coordinator with 100 and with 1,000 agents, each on a connection of its own.

    python -m benchmarks.coordination [--quick] [--json]

Targets: no agent is evicted in a minute, and a barrier of all of them passes in under a second.
A barrier is timed from the moment at which all are told to arrive until the last has returned.
The coordinator keeps its state in SQLite.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection

import psutil

from farhand_coordination.agent import Agent
from farhand_coordination.members import Member
from farhand_core.auth import new_token
from farhand_core.names import TaskName
from farhand_core.transport import Dialer

AGENTS_PER_PROCESS = 50
BARRIER_TARGET_SECONDS = 1.0


@dataclass
class Result:
    agents: int
    join_seconds: float
    held_seconds: float
    evictions: int
    barrier_seconds: float
    slowest_barrier_seconds: float
    idle_cpu_percent: float
    memory_mb: float

    @property
    def meets_targets(self) -> bool:
        return self.evictions == 0 and self.barrier_seconds < BARRIER_TARGET_SECONDS


def host_agents(address: str, token: str, indices: range, orders: Connection) -> None:
    """Runs agents in this process. Each order is a time at which all arrive at a barrier."""
    agents = [
        Agent(address, Dialer(token), member=Member(TaskName("agent", 0, index)))
        for index in indices
    ]

    def arrive(agent: Agent, start: float) -> float:
        time.sleep(max(0.0, start - time.monotonic()))
        agent.barrier("all", timeout=30)
        return time.monotonic()

    orders.send("loaded")
    orders.recv()
    for agent in agents:
        agent.start(timeout=30)
    with ThreadPoolExecutor(len(agents)) as pool:
        while (start := orders.recv()) is not None:
            orders.send(max(pool.map(arrive, agents, [start] * len(agents))))
        list(pool.map(Agent.close, agents))


@contextlib.contextmanager
def coordinator(token: str) -> Iterator[tuple[str, psutil.Process]]:
    # Linux shares the CPU out by session. In this one, the coordinator's few threads would queue
    # behind thousands of agents' threads, as they never do on a machine of their own.
    command = [sys.executable, "-m", "farhand_coordination"]
    with (
        tempfile.TemporaryDirectory() as state_dir,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as child,
    ):
        assert child.stdin is not None and child.stdout is not None
        config = {"listen": "127.0.0.1:0", "token": token, "state_dir": state_dir}
        print(json.dumps(config), file=child.stdin, flush=True)
        yield json.loads(child.stdout.readline())["address"], psutil.Process(child.pid)
        child.stdin.close()
        child.wait()


@contextlib.contextmanager
def hosts(address: str, token: str, count: int) -> Iterator[list[Connection]]:
    spawn = multiprocessing.get_context("spawn")
    pipes, processes = [], []
    for first in range(0, count, AGENTS_PER_PROCESS):
        ours, theirs = spawn.Pipe()
        indices = range(first, min(count, first + AGENTS_PER_PROCESS))
        process = spawn.Process(
            target=host_agents, args=(address, token, indices, theirs), daemon=True
        )
        process.start()
        theirs.close()
        pipes.append(ours)
        processes.append(process)
    for pipe in pipes:
        pipe.recv()
    yield pipes
    for pipe in pipes:
        pipe.send(None)
    for process in processes:
        process.join()


def time_barrier(pipes: list[Connection]) -> float:
    start = time.monotonic() + 0.5  # The monotonic clock is the machine's, not the process's.
    for pipe in pipes:
        pipe.send(start)
    return float(max(pipe.recv() for pipe in pipes) - start)


def measure(count: int, hold_seconds: float, barriers: int) -> Result:
    token = new_token()
    evicted: set[TaskName] = set()
    with (
        coordinator(token) as (address, process),
        Agent(address, Dialer(token)) as observer,
        hosts(address, token, count) as pipes,
    ):
        observer.start()
        watch = observer.watch(
            lambda members: evicted.update(task for task in members if not members[task].alive)
        )
        began = time.monotonic()
        for pipe in pipes:
            pipe.send("join")
        observer.wait_for_all_tasks({"agent": count}, timeout=120)
        join_seconds = time.monotonic() - began

        idle_cpu = process.cpu_percent(interval=hold_seconds)
        timings = [time_barrier(pipes) for _ in range(barriers)]
        evicted.update(task for task, member in observer.task_states().items() if not member.alive)
        watch.stop()
        return Result(
            agents=count,
            join_seconds=join_seconds,
            held_seconds=hold_seconds,
            evictions=len(evicted),
            barrier_seconds=statistics.median(timings),
            slowest_barrier_seconds=max(timings),
            idle_cpu_percent=idle_cpu,
            memory_mb=process.memory_info().rss / 1e6,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures one coordinator with many agents.")
    parser.add_argument("--agents", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--quick", action="store_true", help="hold for 3 s instead of a minute")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    options = parser.parse_args()
    hold_seconds, barriers = (3.0, 3) if options.quick else (60.0, 9)
    results = [measure(count, hold_seconds, barriers) for count in options.agents]

    if options.json:
        print(json.dumps([asdict(result) for result in results], indent=2))
    else:
        print("| Agents | All joined | Evicted | Barrier: median, slowest | Idle CPU | Memory |")
        print("|---|---|---|---|---|---|")
        for each in results:
            print(
                f"| {each.agents} | {each.join_seconds:.1f} s "
                f"| {each.evictions} in {each.held_seconds:.0f} s "
                f"| {each.barrier_seconds:.3f} s, {each.slowest_barrier_seconds:.3f} s "
                f"| {each.idle_cpu_percent:.0f}% | {each.memory_mb:.0f} MB |"
            )
    if not all(result.meets_targets for result in results):
        sys.exit("missed: no evictions, and a barrier in under a second")


if __name__ == "__main__":
    main()
