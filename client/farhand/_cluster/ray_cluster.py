"""`RayCluster`: a coordinator and workers on a Ray cluster."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from farhand._cluster import processes
from farhand._cluster.managed_cluster import ManagedCluster
from farhand_core.errors import FailedPreconditionError, InvalidTypeError
from farhand_core.names import TaskName
from farhand_core.net.addresses import Address
from farhand_core.net.tls import Encryption
from farhand_core.net.transport import DEFAULT_HEARTBEAT_TIMEOUT, check_seconds
from farhand_server.config import WorkerConfig

if TYPE_CHECKING:
    from farhand._cluster.ray_actors import Placed


class RayCluster(ManagedCluster["Placed"]):
    """Daemons on a running Ray cluster, which restarts any that die. They end with this process.

    It has the keywords, methods and attributes of `LocalCluster`. It uses the cluster that
    `ray.init` has connected to, or else the one that `ray.init("auto")` finds. Every node needs
    Farhand.

    Args:
        workers: How many tasks the job "worker" has, or counts by job: `{"worker": 2, "ps": 1}`.
        actor_options: Ray's options for each worker's actor, such as `{"num_gpus": 1}`.
        start_timeout: How many seconds Ray has to find room for a daemon, and start it.
        memory_limit: For each worker, which reserves it. By default, its CPUs' share of the
            memory that Ray has on its node.
        threads: How many CPUs each worker reserves. By default, 1.
    """

    def __init__(
        self,
        workers: int | Mapping[str, int] = 2,
        *,
        actor_options: Mapping[str, Any] | None = None,
        start_timeout: float = 120.0,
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
        if not isinstance(actor_options, Mapping | None):
            raise InvalidTypeError(f"actor_options is a dict, not {actor_options!r}")
        self._actor_options = dict(actor_options or {})
        self._start_timeout = check_seconds("start_timeout", start_timeout)
        super().__init__(
            workers,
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

    def _prepare(self, workers: int) -> str:
        if importlib.util.find_spec("ray") is None:
            raise FailedPreconditionError("RayCluster needs Ray: install Farhand's extra `ray`")
        from farhand._cluster import ray_actors

        self._ray = ray_actors
        return ray_actors.join()

    def _start_coordinator(self, settings: dict[str, Any]) -> Placed:
        # It stays on this process's node, so that its address and its state outlast a restart.
        state_dir = self._cleanup.enter_context(
            tempfile.TemporaryDirectory(prefix="farhand-", ignore_cleanup_errors=True)
        )
        start = functools.partial(processes.start_coordinator, settings | {"state_dir": state_dir})
        options = {"num_cpus": 0, "scheduling_strategy": self._ray.on_this_node()}
        return self._ray.Placed("the coordinator", start, options, self._start_timeout)

    def _start_worker(self, task: TaskName, config: WorkerConfig) -> Placed:
        options: dict[str, Any] = {"num_cpus": config.threads or 1, "scheduling_strategy": "SPREAD"}
        if config.memory_limit is not None:
            options["memory"] = config.memory_limit
        if not self._auto_restart:
            options["max_restarts"] = 0
        options |= self._actor_options
        start = functools.partial(self._ray.start_worker, config)
        return self._ray.Placed(str(task), start, options, self._start_timeout)

    def _wait_until_ready(self, daemons: Sequence[Placed]) -> None:
        deadline = time.monotonic() + self._start_timeout
        for daemon in daemons:
            daemon.locate(deadline)

    def _address(self, worker: Placed) -> Address:
        return worker.locate().address

    def _stop(self, daemons: Sequence[Placed]) -> None:
        with contextlib.ExitStack() as finally_kill:
            for daemon in daemons:
                finally_kill.callback(daemon.kill)
            self._ray.ask_to_stop(daemons)
