"""One coordinator with 100 and with 1,000 agents, each on a connection of its own.

A barrier is timed from the moment at which all are told to arrive until the last has returned.
The coordinator keeps its state in SQLite.
"""

from __future__ import annotations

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
from multiprocessing.connection import Connection

import psutil

from benchmarks.timing import Effort
from farhand_coordination.agent import Agent
from farhand_coordination.members import Member
from farhand_core.names import TaskName
from farhand_core.net.auth import new_token
from farhand_core.net.transport import Dialer

AGENTS_PER_PROCESS = 50
BARRIERS = 9
# For how many seconds so many agents are held. What the many survive, the few will too.
HOLD_SECONDS = {100: 10, 1000: 60}


def host_agents(address: str, token: str, indices: range, orders: Connection) -> None:
    """Runs agents in this process. Each order is a time at which all arrive at a barrier."""
    # Real agents have a GIL each. These share one, and by default every thread that waits for it
    # wakes 200 times a second to ask: thousands of them would spend both cores on asking.
    sys.setswitchinterval(1.0)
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
        agent._start(timeout=30)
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


def _measure(count: int, hold_seconds: float, barriers: int) -> dict[str, float]:
    token = new_token()
    evicted: set[TaskName] = set()
    with (
        coordinator(token) as (address, process),
        Agent(address, Dialer(token)) as observer,
        hosts(address, token, count) as pipes,
    ):
        observer._start()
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
        memory = process.memory_info().rss

    return {
        "join": join_seconds,
        "evicted": len(evicted),
        "barrier": statistics.median(timings),
        "slowest": max(timings),
        "cpu": idle_cpu,
        "memory": memory / 1e6,
    }


def measure(effort: Effort) -> dict[str, float]:
    figures = {}
    for count, hold in HOLD_SECONDS.items():
        own = _measure(effort.sized(count), effort.scale * hold, effort.sized(BARRIERS))
        figures |= {f"{count} {key}": figure for key, figure in own.items()}
    return figures
