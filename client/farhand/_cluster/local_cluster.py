"""`LocalCluster`: a coordinator and workers on this machine."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import Any

from farhand._cluster import processes
from farhand._cluster.managed_cluster import ManagedCluster
from farhand._cluster.processes import Daemon
from farhand_core import platforms
from farhand_core.names import TaskName
from farhand_core.net.addresses import Address
from farhand_server.config import WorkerConfig
from farhand_server.hardware import machine

_log = logging.getLogger("farhand")

_running: set[str] = set()  # the clusters' addresses


class LocalCluster(ManagedCluster[Daemon]):
    """Real processes on loopback, behind a token of their own. They end with this process.

    A worker that is restarted keeps its address.

    Args:
        workers: How many tasks the job "worker" has, or counts by job: `{"worker": 2, "ps": 1}`.
        memory_limit: For each worker, in bytes or like "4GiB". By default, an equal share.
        session_memory_limit: The most that one session may hold on a worker, on disk or not.
        max_lease: The most seconds for which a worker waits for a client that is out of reach.
        spill_dir: Where tensors go that don't fit. By default `FARHAND_SPILL_DIR`, or else a
            temporary folder on a disk.
        spill_limit: The most that each worker may spill. 0 turns spilling off. By default
            `FARHAND_SPILL_LIMIT`, or else until the disk is nearly full.
        heartbeat_timeout: For how many seconds a task may be silent before it is lost.
        threads: For each worker's large kernels. By default, an equal share of the cores.
        plugins: Modules that register custom ops, found on this process's `sys.path`.
        allow_code: Whether the workers run the functions that `map_blocks` sends.
        data_root: The folder or URL under which the workers may read and write files.
        port: The coordinator's. By default, a free one.
        dashboard_port: Serves the dashboard there. 0 takes a free port.
        token: By default, a new random one.
        tls: Certificates in place of the token's, or `False` for none. `connect(cluster)` follows.
        auto_restart: Whether a worker that dies is started again, up to ten times in a minute.
    """

    def _as_root(self, root: str) -> str:
        # It has to be the same for a worker that starts after a change of folder.
        return root if "://" in root or not root else os.path.abspath(os.path.expanduser(root))

    def _prepare(self, workers: int) -> str:
        platforms.require_daemons()
        # A notebook cell that is run again and again would fill the machine without a word.
        if len(running := _running.copy()) > 1:
            _log.warning(
                "this process still runs the local clusters at %s; call close() on one before "
                "starting another in its place",
                ", ".join(sorted(running)),
            )
        shares, config = max(1, workers), self._config
        if config.memory_limit is None:
            limit = machine.default_memory_limit() // shares
            config = dataclasses.replace(config, memory_limit=limit)
        threads = config.threads or max(1, machine.core_count() // shares)
        self._config = dataclasses.replace(config, threads=threads)
        self._card_share = f"{100 / shares:g}%"
        self._addresses: dict[str, Address] = {}
        return "127.0.0.1"

    def _start_coordinator(self, settings: dict[str, Any]) -> Daemon:
        if self.address not in _running:  # or else the port is another's, and this start will fail
            _running.add(self.address)
            self._cleanup.callback(_running.discard, self.address)
        return processes.start_coordinator(settings)

    def _start_worker(self, task: TaskName, config: WorkerConfig) -> Daemon:
        if address := self._addresses.get(str(task)):
            config = dataclasses.replace(config, listen=str(address))
        limit = os.environ.get("CUPY_GPU_MEMORY_LIMIT", self._card_share)
        return processes.start_worker(config, {"CUPY_GPU_MEMORY_LIMIT": limit})

    def _wait_until_ready(self, daemons: Sequence[Daemon]) -> None:
        for daemon, address in processes.wait_until_ready(daemons).items():
            self._addresses[daemon.name] = address

    def _address(self, worker: Daemon) -> Address:
        return self._addresses[worker.name]

    def _stop(self, daemons: Sequence[Daemon]) -> None:
        processes.stop(daemons)
