"""What the clusters that a program starts share: their settings, their interface and their life."""

from __future__ import annotations

import abc
import atexit
import contextlib
import dataclasses
import os
import socket
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Generic, Protocol, Self, TypeVar

from farhand._base.ending import Ending
from farhand._cluster.login import dialing
from farhand._cluster.nurse import Nurse
from farhand._cluster.processes import Daemon
from farhand._cluster.session import Session
from farhand._runtime.device import Device
from farhand_coordination.agent import Agent
from farhand_core.cluster.spec import ClusterSpec
from farhand_core.errors import FailedPreconditionError, InvalidArgumentError, InvalidTypeError
from farhand_core.memory.sizes import parse_budget, parse_size
from farhand_core.names import DeviceName, TaskName, check_job
from farhand_core.net import auth
from farhand_core.net.addresses import Address
from farhand_core.net.tls import Encryption, check_tls
from farhand_core.net.transport import DEFAULT_HEARTBEAT_TIMEOUT, check_seconds
from farhand_server.config import WorkerConfig


class Started(Protocol):
    """A daemon, wherever it runs."""

    @property
    def pid(self) -> int: ...

    def kill(self) -> None: ...


Handle = TypeVar("Handle", bound=Started)


class ManagedCluster(abc.ABC, Generic[Handle]):
    """A coordinator and workers that this process starts. A subclass says where they run.

    Attributes:
        address: The coordinator's "host:port".
        token: What another process needs in order to connect.
        dashboard_url: A link that opens the dashboard, if there is one.
    """

    _ssh: str | None = None  # the host through which this process reaches them

    def __init__(
        self,
        workers: int | Mapping[str, int] = 2,
        *,
        memory_limit: int | str | None = None,
        session_memory_limit: int | str | None = None,
        max_lease: float | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
        spill_limit: int | str | None = None,
        heartbeat_timeout: float = DEFAULT_HEARTBEAT_TIMEOUT,
        threads: int | None = None,
        plugins: Sequence[str] = (),
        allow_code: bool = False,
        data_root: str | os.PathLike[str] | None = None,
        port: int = 0,
        dashboard_port: int | None = None,
        token: str | None = None,
        tls: Encryption = None,
        auto_restart: bool = True,
    ) -> None:
        tasks = _tasks(workers)
        if isinstance(plugins, str):
            raise InvalidTypeError(f"plugins is a list of module names: write [{plugins!r}]")
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise InvalidArgumentError(f"threads is 1 or more, not {threads!r}")
        if not isinstance(allow_code, bool):
            raise InvalidTypeError(f"allow_code is True or False, not {allow_code!r}")
        if not isinstance(token, str | None):
            raise InvalidTypeError(f"token is a string, not a {type(token).__name__}")
        if spill_dir is None:
            spill_dir = os.environ.get("FARHAND_SPILL_DIR") or None
        if spill_limit is None:
            spill_limit = os.environ.get("FARHAND_SPILL_LIMIT") or None
        check_tls(tls)
        _check_port("port", port)
        _check_port("dashboard_port", 0 if dashboard_port is None else dashboard_port)
        self.token = auth.check_length(token) if token else auth.new_token()
        self._tls = tls
        self._pid = os.getpid()
        self._config = WorkerConfig(
            token=self.token,
            tls=tls,
            memory_limit=None if memory_limit is None else parse_size(memory_limit),
            session_memory_limit=None
            if session_memory_limit is None
            else parse_size(session_memory_limit),
            max_lease=None if max_lease is None else check_seconds("max_lease", max_lease),
            spill_dir=None if spill_dir is None else self._as_root(os.fspath(spill_dir)),
            spill_limit=None if spill_limit is None else parse_budget(spill_limit),
            threads=threads,
            plugins=list(plugins),
            allow_code=allow_code,
            data_root=None if data_root is None else self._as_root(os.fspath(data_root)),
            heartbeat_timeout=check_seconds("heartbeat_timeout", heartbeat_timeout),
        )
        self._workers: dict[TaskName, Handle] = {}
        self._coordinator: Handle | None = None
        self._users: weakref.WeakSet[Session] = weakref.WeakSet()
        self._cleanup = contextlib.ExitStack()
        self._auto_restart = auto_restart
        self._nurse = Nurse[TaskName]()
        host = self._prepare(len(tasks))
        atexit.register(self.close)
        try:
            self.address = str(self._cleanup.enter_context(_reserved(host, port)))
            settings = {
                "listen": self.address,
                "token": self.token,
                "tls": tls and dataclasses.asdict(tls),
                "heartbeat_timeout": self._config.heartbeat_timeout,
            }
            self.dashboard_url: str | None = None
            if dashboard_port is not None:
                page = self._cleanup.enter_context(_reserved(host, dashboard_port))
                settings["dashboard"] = str(page)
                scheme = "https" if tls else "http"
                self.dashboard_url = f"{scheme}://{page}/#key={auth.view_key(self.token)}"
            self._launch(settings, port, tasks)
            if auto_restart:
                self._nurse.watch(self._children, self._revive)
        except BaseException:
            self.close()
            raise

    @property
    def spec(self) -> ClusterSpec:
        """The workers' addresses, for connecting without the coordinator."""
        jobs: dict[str, dict[int, str]] = {}
        for task, worker in self._workers.items():
            jobs.setdefault(task.job, {})[task.task] = str(self._address(worker))
        return ClusterSpec(jobs)

    def pid(self, task: str | Device) -> int:
        """Returns a worker's process id, on the machine where it runs."""
        return self._workers[self._find(task)].pid

    def restart(self, task: str | Device) -> None:
        """Kills a worker, if it still runs, and returns once another has taken its place."""
        found = self._find(task)
        self._check_open()
        with self._nurse.lock:
            self._workers[found].kill()
            self._start_workers([found])

    def add_worker(self, job: str = "worker") -> str:
        """Starts the next task of `job`, and returns its name once it has joined."""
        self._check_open()
        with (
            dialing(self.address, self.token, self._tls, self._ssh) as dialer,
            Agent(self.address, dialer) as agent,
        ):
            agent._start()
            known = {*self._workers, *agent.members()}  # others may have joined by themselves
        index = max((task.task + 1 for task in known if task.job == job), default=0)
        task = TaskName(check_job(job), 0, index)
        with self._nurse.lock:
            try:
                self._start_workers([task])
            except BaseException:
                if failed := self._workers.pop(task, None):
                    failed.kill()
                raise
        return str(task)

    def close(self) -> None:
        """Stops every process, once its sessions have finished the work that would last."""
        self._close(Ending.WELL)

    def _close(self, ending: Ending) -> None:
        atexit.unregister(self.close)
        coordinator, self._coordinator = self._coordinator, None
        if os.getpid() == self._pid:
            with self._cleanup:
                if coordinator is not None:
                    self._cleanup.callback(self._stop_all, coordinator)
                    for session in list(self._users):
                        session._lose_cluster(ending)

    def _stop_all(self, coordinator: Handle) -> None:
        try:
            self._nurse.close()
        finally:
            self._stop([*self._workers.values(), coordinator])

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None = None, error: object = None, *details: object
    ) -> None:
        self._close(Ending.of_block(kind, error))

    def __repr__(self) -> str:
        state = f"{len(self._workers)} workers" if self._coordinator else "closed"
        return f"<{type(self).__name__} at {self.address}, {state}>"

    def _as_root(self, root: str) -> str:
        """Returns a data root as the workers are to get it."""
        return root

    @abc.abstractmethod
    def _prepare(self, workers: int) -> str:
        """Gets ready to start that many workers, and returns the coordinator's host."""

    @abc.abstractmethod
    def _start_coordinator(self, settings: dict[str, Any]) -> Handle: ...

    @abc.abstractmethod
    def _start_worker(self, task: TaskName, config: WorkerConfig) -> Handle: ...

    @abc.abstractmethod
    def _wait_until_ready(self, daemons: Sequence[Handle]) -> None: ...

    @abc.abstractmethod
    def _address(self, worker: Handle) -> Address: ...

    @abc.abstractmethod
    def _stop(self, daemons: Sequence[Handle]) -> None: ...

    def _launch(self, settings: dict[str, Any], port: int, tasks: list[TaskName]) -> None:
        self._coordinator = self._start_coordinator(settings)
        if port:
            # Another cluster may have the port, and these workers would join it.
            self._wait_until_ready([self._coordinator])
        # A port that is reserved lets the coordinator and the workers start side by side.
        self._start_workers(tasks, also=[] if port else [self._coordinator])

    def _start_workers(self, tasks: list[TaskName], also: Sequence[Handle] = ()) -> None:
        for task in tasks:
            self._spawn(task)
        self._wait_until_ready([*also, *(self._workers[task] for task in tasks)])

    def _spawn(self, task: TaskName) -> None:
        config = dataclasses.replace(
            self._config, job=task.job, task=task.task, coordinator=self.address
        )
        self._workers[task] = self._start_worker(task, config)

    def _children(self) -> dict[TaskName, Daemon]:
        """Returns the workers that nothing but this process would restart."""
        return {task: x for task, x in self._workers.copy().items() if isinstance(x, Daemon)}

    def _revive(self, task: TaskName) -> None:
        """Replaces a dead worker. It doesn't wait, so that closing needn't either."""
        self._workers[task].kill()
        self._spawn(task)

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
        if isinstance(count, bool) or not isinstance(count, Integral) or count < 0:
            raise InvalidArgumentError(f"the job {job!r} needs a count of 0 or more, not {count!r}")
    return [TaskName(check_job(job), 0, index) for job in counts for index in range(counts[job])]


def _check_port(name: str, port: int) -> None:
    if type(port) is not int or not 0 <= port <= 65535:
        raise InvalidArgumentError(f"{name} is up to 65535, or 0 for a free one, not {port!r}")


@contextlib.contextmanager
def _reserved(host: str, port: int) -> Iterator[Address]:
    """Keeps the system from handing out a free port, while still letting a server listen on it."""
    if port:
        yield Address(host, port)
        return
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as placeholder:
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind((host, 0))
        address = Address(host, placeholder.getsockname()[1])
        if sys.platform != "linux":  # only Linux lets the two share it
            placeholder.close()
        yield address
