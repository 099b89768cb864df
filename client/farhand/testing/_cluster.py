"""A `LocalCluster` whose daemons can be harmed, and mended."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from farhand._base.ending import Ending
from farhand._cluster import processes
from farhand._cluster.local_cluster import LocalCluster
from farhand._runtime.device import Device
from farhand.testing._process import Process
from farhand.testing._relay import Relay
from farhand_core.errors import FailedPreconditionError
from farhand_core.names import TaskName
from farhand_core.net.addresses import Address
from farhand_server.config import WorkerConfig

_COORDINATOR = "coordinator"


class Cluster(LocalCluster):
    """A `LocalCluster` whose daemons can be harmed. Each is named by its task, or "coordinator".

    Args:
        relayed: Whether each daemon is behind a relay in this process, which `partition` needs.
            Tensors then move more slowly.
        options: The keywords of `LocalCluster`. Unlike there, `auto_restart` is off by default.
    """

    def __init__(
        self, workers: int | Mapping[str, int] = 2, *, relayed: bool = False, **options: Any
    ) -> None:
        self._is_relayed = relayed
        self._processes: dict[TaskName | str, Process] = {}
        self._wires: dict[TaskName | str, list[Relay]] = {}  # into it, and on to the coordinator
        options.setdefault("auto_restart", False)
        super().__init__(workers, **options)

    def pid(self, task: str | Device) -> int:
        """Returns a daemon's process id."""
        return self._processes[self._name(task)].daemon.pid

    def kill(self, task: str | Device) -> None:
        """Ends a daemon with SIGKILL, and returns once it is gone."""
        self._processes[self._name(task)].kill()

    def restart(self, task: str | Device) -> None:
        """Kills a daemon, if it still runs, and returns once another has its address.

        A coordinator keeps its keys and members.
        """
        self._check_open()
        name = self._name(task)
        self.heal(task)
        if isinstance(name, TaskName):
            self.mend(_COORDINATOR)  # without which it would never be ready
        with self._nurse.lock:
            self._processes[name].restart()
            if isinstance(name, TaskName):
                self._workers[name] = self._processes[name].daemon
            else:
                self._coordinator = self._processes[name].daemon

    def freeze(self, task: str | Device) -> None:
        """Stops a daemon with SIGSTOP: its ports stay open, and it says nothing."""
        self._processes[self._name(task)].freeze()

    def thaw(self, task: str | Device) -> None:
        """Lets a frozen daemon go on."""
        self._processes[self._name(task)].thaw()

    def partition(self, task: str | Device) -> None:
        """Lets nothing reach a daemon, nor pass between it and the coordinator. Nobody is told."""
        if not self._is_relayed:
            raise FailedPreconditionError(
                "a partition needs relays: use the fixture farhand_own_cluster, or relayed=True"
            )
        for relay in self._wires[self._name(task)]:
            relay.partition()

    def heal(self, task: str | Device) -> None:
        """Ends a partition."""
        for relay in self._wires.get(self._name(task), ()):
            relay.heal()

    def mend(self, task: str | Device | None = None) -> None:
        """Heals, thaws or restarts a daemon, as it needs. By default, all of them."""
        if self._coordinator is None:
            return
        for name in self._processes if task is None else [self._name(task)]:
            self.heal(name)
            if not self._processes[name].daemon.is_running:
                self.restart(name)
            elif self._processes[name].is_frozen:
                self.thaw(name)

    def _name(self, task: str | Device) -> TaskName | str:
        return _COORDINATOR if task == _COORDINATOR else self._find(task)

    def _relay(self, name: TaskName | str, target: str | None = None) -> Relay | None:
        if not self._is_relayed:
            return None
        relay = self._cleanup.enter_context(contextlib.closing(Relay(target)))
        self._wires.setdefault(name, []).append(relay)
        return relay

    def _start_coordinator(self, settings: dict[str, Any]) -> processes.Daemon:
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="farhand-"))
        relay = self._relay(_COORDINATOR, settings["listen"])
        process = Process(processes.start_coordinator, settings | {"state_dir": folder}, relay)
        self._processes[_COORDINATOR], self.address = process, process.address
        return process.daemon

    def _start_worker(self, task: TaskName, config: WorkerConfig) -> processes.Daemon:
        start = super()._start_worker
        relay, way_out = self._relay(task), self._relay(task, self.address)
        if relay and way_out:
            config = dataclasses.replace(
                config, advertise=relay.address, coordinator=way_out.address
            )
        self._processes[task] = Process(
            lambda settings: start(task, dataclasses.replace(config, **settings)),
            {"listen": config.listen},
            relay,
        )
        return self._processes[task].daemon

    def _start_workers(self, tasks: list[TaskName], also: Sequence[processes.Daemon] = ()) -> None:
        try:
            super()._start_workers(tasks, also)
        except BaseException:
            for task in tasks:
                self._processes.pop(task, None)
            raise

    def _revive(self, task: TaskName) -> None:
        (process := self._processes[task]).daemon.kill()
        process.launch()
        self._workers[task] = process.daemon
        if process.relay:
            process.relay.listen()

    def _wait_until_ready(self, daemons: Sequence[processes.Daemon]) -> None:
        for process in self._processes.values():
            if process.daemon in daemons:
                process.wait()

    def _address(self, worker: processes.Daemon) -> Address:
        (process,) = (each for each in self._processes.values() if each.daemon is worker)
        return Address.parse(process.address)

    def _close(self, ending: Ending) -> None:
        """Sessions finish their work first, which takes daemons that answer."""
        for name, process in self._processes.items():
            process.thaw()
            for relay in self._wires.get(name, ()):
                relay.heal()
        super()._close(ending)
