"""`farhand run`."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Annotated

import typer

from farhand._cli import flags
from farhand._cli.flags import flag
from farhand._cluster.local_cluster import LocalCluster
from farhand._cluster.processes import end_all
from farhand_core.daemon import lifetime
from farhand_core.daemon.console import report
from farhand_core.errors import InvalidArgumentError
from farhand_core.net.transport import DEFAULT_HEARTBEAT_TIMEOUT
from farhand_server.hardware import machine

SETTINGS = {"allow_interspersed_args": False}  # flags after the script are the script's

_GRACE_SECONDS = 3.0
_POLL = 0.02


def run(
    script: Annotated[
        list[str], typer.Argument(metavar="SCRIPT [ARGUMENTS]...", help="What each process runs.")
    ],
    processes: Annotated[int, flag("processes", "N", "How many ranks to start.", "-n", min=1)] = 2,
    module: Annotated[
        bool, flag("module", None, "SCRIPT is a module, as for python -m.", "-m")
    ] = False,
    workers: Annotated[int, flag("workers", "N", "Workers for the ranks to share.", min=0)] = 0,
    heartbeat_timeout: flags.HeartbeatTimeout = DEFAULT_HEARTBEAT_TIMEOUT,
) -> None:
    """Run a script once for each rank, on this machine.

    The script calls farhand.connect() and then session.manager.enable_collective_ops().
    If one rank fails, the rest are stopped.

    \b
    Example:
      farhand run -n 4 train.py
    """
    script[0] = os.path.expanduser(script[0])
    if not module and not os.path.exists(script[0]):
        raise InvalidArgumentError(f"there is no script {script[0]!r}")
    stops: list[None] = []
    lifetime.on_stop_signal(lambda: stops.append(None))
    command = [sys.executable, *(["-m"] if module else []), *script]
    ranks: list[subprocess.Popen[bytes]] = []
    with LocalCluster(workers, heartbeat_timeout=heartbeat_timeout) as cluster:
        try:
            for rank in range(processes):
                environment = _environment(cluster, rank, processes)
                stdin = subprocess.DEVNULL if rank else None
                ranks.append(subprocess.Popen(command, env=environment, stdin=stdin))
            _wait(ranks, until=lambda: bool(stops or _failures(ranks)))
            failures = _failures(ranks)
            if not stops:  # the others may be about to say what they know
                deadline = time.monotonic() + _GRACE_SECONDS
                _wait(ranks, until=lambda: time.monotonic() > deadline)
        finally:
            end_all(ranks)
    if stops:
        raise typer.Exit(130)
    for rank, status in failures:
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        report(f"rank {rank} {how}")
    if failures:
        status = failures[0][1]
        raise typer.Exit(128 - status if status < 0 else status)


def _environment(cluster: LocalCluster, rank: int, size: int) -> dict[str, str]:
    # The cluster has TLS from its token, whatever the user's other clusters have.
    others = ("FARHAND_TLS_", "FARHAND_NO_TLS")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(others)}
    if not machine.blas_threads_are_set():
        threads = max(1, machine.core_count() // size)
        inherited |= dict.fromkeys(machine.BLAS_THREAD_VARIABLES, str(threads))
    return inherited | {
        "FARHAND_COORDINATOR": cluster.address,
        "FARHAND_TOKEN": cluster.token,
        "FARHAND_RANK": str(rank),
        "FARHAND_WORLD_SIZE": str(size),
        "FARHAND_LAUNCH": f"run/{os.getpid()}",
    }


def _failures(ranks: list[subprocess.Popen[bytes]]) -> list[tuple[int, int]]:
    return [(rank, process.returncode) for rank, process in enumerate(ranks) if process.poll()]


def _wait(ranks: list[subprocess.Popen[bytes]], until: Callable[[], bool]) -> None:
    while any(process.poll() is None for process in ranks) and not until():
        time.sleep(_POLL)
