"""`farhand up`."""

import contextlib
import logging
import os
import queue
import socket
import sys
import tempfile
from typing import Annotated, Any

from farhand._cli import flags
from farhand._cli.flags import flag
from farhand._cli.groups import Resources, Secret
from farhand._cluster import nurse, processes
from farhand._cluster.local_cluster import LocalCluster
from farhand_core.daemon import lifetime
from farhand_core.net import auth
from farhand_core.net.addresses import Address
from farhand_core.net.transport import DEFAULT_HEARTBEAT_TIMEOUT
from farhand_core.net.waits import wait_for

_DASHBOARD_OFFSET = 10


def up(
    *,
    workers: Annotated[int, flag("workers", "N", 'Tasks in the job "worker".', min=0)] = 2,
    ps: Annotated[int, flag("ps", "N", 'Tasks in the job "ps".', min=0)] = 0,
    port: Annotated[
        int, flag("port", "PORT", "The coordinator's. 0 takes a free one.", min=0, max=65535)
    ] = flags.COORDINATOR_PORT,
    dashboard_port: Annotated[
        int | None,
        flag(
            "dashboard-port",
            "PORT",
            f"The dashboard's. By default {_DASHBOARD_OFFSET} above --port, if that is free. "
            "0 takes a free one.",
            min=0,
            max=65535,
        ),
    ] = None,
    resources: Resources,
    heartbeat_timeout: flags.HeartbeatTimeout = DEFAULT_HEARTBEAT_TIMEOUT,
    secret: Secret,
    no_tls: flags.NoTls = False,
) -> None:
    """Run a whole cluster on this machine, until Ctrl-C. A daemon that dies is restarted.

    \b
    Example:
      farhand up --workers 4 --ps 1
    """
    if resources.plugins:
        sys.path.append(os.getcwd())
    stops: queue.SimpleQueue[None] = queue.SimpleQueue()
    lifetime.on_stop_signal(lambda: stops.put(None))
    nurse.log.setLevel(logging.INFO)
    nurse.log.addHandler(logging.StreamHandler(sys.stdout))
    with _StandingCluster(
        {"worker": workers, "ps": ps},
        port=port,
        dashboard_port=_beside(port) if dashboard_port is None else dashboard_port,
        # The user's own by default, so that their clients need only the address.
        token=auth.server_token(Address("127.0.0.1", port), secret.read()),
        tls=False if no_tls else None,
        **resources.settings(),
        heartbeat_timeout=heartbeat_timeout,
    ) as cluster:
        print(_welcome(cluster), flush=True)
        with contextlib.closing(cluster.nurse_coordinator()):
            wait_for(stops)


class _StandingCluster(LocalCluster):
    """Its coordinator is restarted too, and so keeps its state in a temporary folder."""

    def nurse_coordinator(self) -> nurse.Nurse[str]:
        """Returns a nurse that must be closed before the cluster is."""

        def revive(name: str) -> None:
            daemons[name].kill()
            self._coordinator = daemons[name] = processes.start_coordinator(self._settings)

        assert self._coordinator is not None
        own, daemons = nurse.Nurse[str](), {self._coordinator.name: self._coordinator}
        own.watch(daemons.copy, revive)
        return own

    def _start_coordinator(self, settings: dict[str, Any]) -> processes.Daemon:
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="farhand-up-"))
        self._settings = settings | {"state_dir": folder}
        return super()._start_coordinator(self._settings)


def _beside(port: int) -> int:
    """Returns the same port each time, so that a page that is open finds the next cluster."""
    if port:
        with contextlib.suppress(OSError, OverflowError):
            socket.create_server(("127.0.0.1", port + _DASHBOARD_OFFSET)).close()
            return port + _DASHBOARD_OFFSET
    return 0


def _welcome(cluster: LocalCluster) -> str:
    tasks = [
        f"  {task} on {address}, process {cluster.pid(str(task))}"
        for task, address in cluster.spec.tasks.items()
    ]
    lines = [
        f"The coordinator is listening on {cluster.address}",
        *tasks,
        "",
        f'Connect:  farhand.connect("{cluster.address}")',
        f"Look:     farhand status {cluster.address}",
        f"Watch:    {cluster.dashboard_url}",
        "Stop:     Ctrl-C",
    ]
    return "\n".join(lines)
