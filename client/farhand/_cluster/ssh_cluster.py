"""`SSHCluster`: a coordinator and workers on machines that the user can log in to."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from farhand._cluster import processes
from farhand._cluster.managed_cluster import ManagedCluster
from farhand._cluster.processes import Daemon
from farhand._runtime.device import Device
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.names import TaskName
from farhand_core.net import ssh
from farhand_core.net.addresses import Address
from farhand_core.net.tls import Encryption
from farhand_core.net.transport import DEFAULT_HEARTBEAT_TIMEOUT
from farhand_server.config import WorkerConfig

# A daemon ends with its connection, so that one must sit out an outage. Nobody could answer a
# prompt for each, and a connection that is shared with others would end with them.
_OPTIONS = ("-oBatchMode=yes", "-oServerAliveInterval=0", "-oTCPKeepAlive=no", "-oControlMaster=no")

_DASHBOARD_PORTS = range(20_000, 30_000)  # below those that Linux hands out


class SSHCluster(ManagedCluster[Daemon]):
    """Daemons on other machines, started with `ssh`. They end with this process.

    It has the keywords, methods and attributes of `LocalCluster`. The coordinator runs on the first
    host, through which `connect(cluster)` reaches all the others. Every host needs Farhand.

    Args:
        hosts: One for each task of the job "worker", or such lists by job. Each is what `ssh`
            takes, such as "user@node-a". Workers on one host share its memory and cores.
        python: The interpreter on the hosts. By default, at the same path as this one.
    """

    def __init__(
        self,
        hosts: Sequence[str] | Mapping[str, Sequence[str]],
        *,
        python: str | os.PathLike[str] | None = None,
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
        jobs = hosts if isinstance(hosts, Mapping) else {"worker": hosts}
        for listed in jobs.values():
            if isinstance(listed, str) or not isinstance(listed, Sequence):
                raise InvalidTypeError(
                    f"hosts is a list, like ['node-a', 'node-b'], not {listed!r}"
                )
        self._hosts = {(job, i): host for job in jobs for i, host in enumerate(jobs[job])}
        if not self._hosts:
            raise InvalidArgumentError("an SSHCluster needs at least one host")
        self._logins = {host: ssh.command(host, *_OPTIONS) for host in self._hosts.values()}
        self._head = self._ssh = next(iter(self._logins))
        self._python = sys.executable if python is None else os.fspath(python)
        self._addresses: dict[Daemon, Address] = {}
        super().__init__(
            {job: len(jobs[job]) for job in jobs},
            memory_limit=memory_limit,
            session_memory_limit=session_memory_limit,
            max_lease=max_lease,
            spill_dir=spill_dir,
            spill_limit=spill_limit,
            heartbeat_timeout=heartbeat_timeout,
            threads=threads,
            plugins=plugins,
            allow_code=allow_code,
            data_root=data_root,
            port=port,
            dashboard_port=dashboard_port,
            token=token,
            tls=tls,
            auto_restart=auto_restart,
        )

    def pid(self, task: str | Device) -> int:
        """Returns a worker's process id, on the machine where it runs."""
        self._address(worker := self._workers[self._find(task)])
        return worker.pid

    def _prepare(self, workers: int) -> str:
        return "127.0.0.1"

    def _launch(self, settings: dict[str, Any], port: int, tasks: list[TaskName]) -> None:
        """Only the coordinator can say what its address is, so the workers start after it."""
        settings["listen"] = f"127.0.0.1:{port}"
        if page := settings.get("dashboard"):
            there = Address("127.0.0.1", secrets.choice(_DASHBOARD_PORTS))
            settings["dashboard"] = str(there)
            tunnel = self._cleanup.enter_context(contextlib.closing(ssh.Tunnel(self._head)))
            tunnel.publish(Address.parse(page), there)
        self._coordinator = self._start_coordinator(settings)
        self._wait_until_ready([self._coordinator])
        self.address = str(self._addresses[self._coordinator])
        self._start_workers(tasks)

    def _start_coordinator(self, settings: dict[str, Any]) -> Daemon:
        return self._start(self._head, "farhand_coordination", settings, "the coordinator")

    def _start_worker(self, task: TaskName, config: WorkerConfig) -> Daemon:
        host = self._hosts.setdefault((task.job, task.task), min(self._logins, key=self._count_on))
        config = dataclasses.replace(config, workers_per_host=self._count_on(host))
        return self._start(host, "farhand_server", dataclasses.asdict(config), str(task))

    def _count_on(self, host: str) -> int:
        return list(self._hosts.values()).count(host)

    def _start(self, host: str, module: str, settings: dict[str, Any], name: str) -> Daemon:
        """The settings, with the token, go to the daemon's standard input."""
        home = "~/" if self._python.startswith("~/") else ""
        python = home + shlex.quote(self._python.removeprefix(home))
        launcher = [*self._logins[host], f"exec {python}"]
        return Daemon(module, settings | {"over_ssh": True}, f"{name} on {host}", python=launcher)

    def _wait_until_ready(self, daemons: Sequence[Daemon]) -> None:
        self._addresses |= processes.wait_until_ready(daemons)

    def _address(self, worker: Daemon) -> Address:
        with self._nurse.lock:
            if worker not in self._addresses:  # it has restarted
                self._wait_until_ready([worker])
        return self._addresses[worker]

    def _stop(self, daemons: Sequence[Daemon]) -> None:
        processes.stop(daemons, patience=processes.STOP_SECONDS)
