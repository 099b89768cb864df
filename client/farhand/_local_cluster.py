"""`LocalCluster`: a coordinator and workers on this machine."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from farhand import _processes
from farhand._device import Device
from farhand._processes import Daemon
from farhand_core import auth
from farhand_core.addresses import Address
from farhand_core.cluster_spec import ClusterSpec
from farhand_core.errors import FailedPreconditionError, InvalidArgumentError, InvalidTypeError
from farhand_core.names import DeviceName, TaskName, check_job
from farhand_core.sizes import parse_size
from farhand_core.tls import TLS
from farhand_core.transport import DEFAULT_HEARTBEAT_TIMEOUT, check_seconds
from farhand_server import machine
from farhand_server.config import WorkerConfig


class LocalCluster:
    """Real processes on loopback, behind a token of their own. They end with this process.

    Args:
        workers: How many tasks the job "worker" has, or counts by job: `{"worker": 2, "ps": 1}`.
        memory_limit: For each worker, in bytes or like "4GiB". By default, an equal share.
        heartbeat_timeout: For how many seconds a task may be silent before it is lost.
        threads: For each worker's large kernels. By default, an equal share of the cores.
        plugins: Modules that register custom ops, found on this process's `sys.path`.
        port: The coordinator's. By default, a free one.
        token: By default, a new random one.
        tls: Settings for the daemons, which `connect(cluster)` then uses too.

    Attributes:
        address: The coordinator's "host:port".
        token: What another process needs in order to connect.
    """

    def __init__(
        self,
        workers: int | Mapping[str, int] = 2,
        *,
        memory_limit: int | str | None = None,
        heartbeat_timeout: float = DEFAULT_HEARTBEAT_TIMEOUT,
        threads: int | None = None,
        plugins: Sequence[str] = (),
        port: int = 0,
        token: str | None = None,
        tls: TLS | None = None,
    ) -> None:
        tasks = _tasks(workers)
        if isinstance(plugins, str):
            raise InvalidTypeError(f"plugins is a list of module names: write [{plugins!r}]")
        shares = max(1, len(tasks))
        if memory_limit is None:
            memory_limit = machine.default_memory_limit() // shares
        self.token = token or auth.new_token()
        self._tls = tls
        self._pid = os.getpid()
        self._config = WorkerConfig(
            token=self.token,
            tls=tls,
            memory_limit=parse_size(memory_limit),
            threads=max(1, machine.core_count() // shares) if threads is None else threads,
            plugins=list(plugins),
            heartbeat_timeout=check_seconds("heartbeat_timeout", heartbeat_timeout),
        )
        self._workers: dict[TaskName, Daemon] = {}
        self._addresses: dict[TaskName, Address] = {}
        self._coordinator: Daemon | None = None
        atexit.register(self.close)
        try:
            # With its port known beforehand, the coordinator and the workers start side by side.
            with _reserved(port) as address:
                self.address = str(address)
                self._coordinator = self._start_coordinator()
                self._start_workers(tasks, also=[self._coordinator])
        except BaseException:
            self.close()
            raise

    @property
    def spec(self) -> ClusterSpec:
        """The workers' addresses, for connecting without the coordinator."""
        jobs: dict[str, dict[int, str]] = {}
        for task, address in self._addresses.items():
            jobs.setdefault(task.job, {})[task.task] = str(address)
        return ClusterSpec(jobs)

    def pid(self, task: str | Device) -> int:
        return self._workers[self._find(task)].pid

    def restart(self, task: str | Device) -> None:
        """Kills a worker, if it still runs, and starts another at the same address."""
        found = self._find(task)
        self._check_open()
        self._workers[found].kill()
        self._start_workers([found])

    def add_worker(self, job: str = "worker") -> str:
        """Starts the next task of `job`, and returns its name once it has joined."""
        self._check_open()
        index = max((task.task + 1 for task in self._workers if task.job == job), default=0)
        task = TaskName(check_job(job), 0, index)
        self._start_workers([task])
        return str(task)

    def close(self) -> None:
        """Stops every process."""
        atexit.unregister(self.close)
        coordinator, self._coordinator = self._coordinator, None
        if coordinator is not None and os.getpid() == self._pid:
            _processes.stop([*self._workers.values(), coordinator])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = f"{len(self._workers)} workers" if self._coordinator else "closed"
        return f"<LocalCluster at {self.address}, {state}>"

    def _start_coordinator(self) -> Daemon:
        tls = self._tls and dataclasses.asdict(self._tls)
        settings: dict[str, Any] = {"listen": self.address, "token": self.token, "tls": tls}
        settings["heartbeat_timeout"] = self._config.heartbeat_timeout
        return Daemon("farhand_coordination", settings, "the coordinator", _environment(1))

    def _start_workers(self, tasks: list[TaskName], also: Sequence[Daemon] = ()) -> None:
        environment = _environment(self._config.threads or 1)
        if self._config.plugins:
            environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        for task in tasks:
            config = dataclasses.replace(
                self._config,
                job=task.job,
                task=task.task,
                listen=str(self._addresses.get(task, self._config.listen)),
                coordinator=self.address,
            )
            settings = dataclasses.asdict(config)
            self._workers[task] = Daemon("farhand_server", settings, str(task), environment)
        ready = _processes.wait_until_ready([*also, *(self._workers[task] for task in tasks)])
        self._addresses.update({task: ready[self._workers[task]] for task in tasks})

    def _find(self, task: str | Device) -> TaskName:
        name = DeviceName.parse(str(task))
        matches = [known for known in self._workers if name.matches_task(known)]
        if len(matches) != 1:
            known = ", ".join(map(str, self._workers))
            raise InvalidArgumentError(f"{str(task)!r} must name exactly one of {known}")
        return matches[0]

    def _check_open(self) -> None:
        if self._coordinator is None or os.getpid() != self._pid:
            raise FailedPreconditionError("the cluster is closed, or belongs to another process")


def _tasks(workers: int | Mapping[str, int]) -> list[TaskName]:
    counts = workers if isinstance(workers, Mapping) else {"worker": workers}
    for job, count in counts.items():
        if isinstance(count, bool) or not isinstance(count, int) or count < 0:
            raise InvalidArgumentError(f"the job {job!r} needs a count of 0 or more, not {count!r}")
    return [TaskName(check_job(job), 0, index) for job in counts for index in range(counts[job])]


def _environment(threads: int) -> dict[str, str]:
    if machine.blas_threads_are_set():
        return {}
    return dict.fromkeys(machine.BLAS_THREAD_VARIABLES, str(threads))


@contextlib.contextmanager
def _reserved(port: int) -> Iterator[Address]:
    """Keeps the system from handing out a free port, while still letting a server listen on it."""
    if port:
        yield Address.parse(f"127.0.0.1:{port}")
        return
    with socket.socket() as placeholder:
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind(("127.0.0.1", 0))
        address = Address(*placeholder.getsockname())
        if sys.platform != "linux":  # only Linux lets the two share it
            placeholder.close()
        yield address
