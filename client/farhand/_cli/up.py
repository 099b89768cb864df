"""`farhand up`."""

import logging
import os
import queue
import sys
from typing import Annotated

from farhand._cli import flags
from farhand._cli.flags import flag
from farhand._cluster import nurse
from farhand._cluster.local_cluster import LocalCluster
from farhand_core.daemon import lifetime
from farhand_core.net import auth
from farhand_core.net.addresses import Address
from farhand_core.net.transport import DEFAULT_HEARTBEAT_TIMEOUT
from farhand_core.net.waits import wait_for


def up(
    workers: Annotated[int, flag("workers", "N", 'Tasks in the job "worker".', min=0)] = 2,
    ps: Annotated[int, flag("ps", "N", 'Tasks in the job "ps".', min=0)] = 0,
    port: Annotated[
        int, flag("port", "PORT", "The coordinator's. 0 takes a free one.", min=0, max=65535)
    ] = flags.COORDINATOR_PORT,
    dashboard_port: Annotated[
        int,
        flag("dashboard-port", "PORT", "The dashboard's. 0 takes a free one.", min=0, max=65535),
    ] = 0,
    memory_limit: flags.MemoryLimit = None,
    session_memory_limit: flags.SessionMemoryLimit = None,
    max_lease: flags.MaxLease = None,
    spill_dir: flags.SpillDir = None,
    spill_limit: flags.SpillLimit = None,
    threads: flags.Threads = None,
    plugins: flags.Plugins = None,
    allow_code: flags.AllowCode = False,
    data_root: flags.DataRoot = None,
    heartbeat_timeout: flags.HeartbeatTimeout = DEFAULT_HEARTBEAT_TIMEOUT,
    token: flags.Token = None,
    token_file: flags.TokenFile = None,
    no_tls: flags.NoTls = False,
) -> None:
    """Run a whole cluster on this machine, until Ctrl-C. A worker that dies is restarted.

    \b
    Example:
      farhand up --workers 4 --ps 1
    """
    if plugins:
        sys.path.append(os.getcwd())
    stops: queue.SimpleQueue[None] = queue.SimpleQueue()
    lifetime.on_stop_signal(lambda: stops.put(None))
    nurse.log.setLevel(logging.INFO)
    nurse.log.addHandler(logging.StreamHandler(sys.stdout))
    with LocalCluster(
        {"worker": workers, "ps": ps},
        port=port,
        dashboard_port=dashboard_port,
        # The user's own by default, so that their clients need only the address.
        token=auth.server_token(Address("127.0.0.1", port), flags.token(token, token_file)),
        tls=False if no_tls else None,
        memory_limit=memory_limit,
        session_memory_limit=session_memory_limit,
        max_lease=max_lease,
        spill_dir=spill_dir,
        spill_limit=spill_limit,
        threads=threads,
        plugins=flags.modules(plugins),
        allow_code=allow_code,
        data_root=data_root,
        heartbeat_timeout=heartbeat_timeout,
    ) as cluster:
        print(_welcome(cluster), flush=True)
        wait_for(stops)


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
