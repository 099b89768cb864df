"""The network that the benchmarks run in, which has only loopback."""

from __future__ import annotations

import os
import socket
import subprocess
import sys

import psutil

# With an empty resolv.conf, no name server is asked but one on loopback.
_SET_UP = 'ip link set lo up && mount --bind /dev/null /etc/resolv.conf && exec "$@"'


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_isolated() -> bool:
    return all(name == "lo" or not state.isup for name, state in psutil.net_if_stats().items())


def isolate() -> None:
    """Starts this program again in a network namespace of its own, unless it is cut off already.

    Some peers listen on every interface, with no authentication.
    """
    if is_isolated():
        return
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    prefix = ["unshare", "--net", "--mount", *as_root, "sh", "-c", _SET_UP, "-"]
    try:
        subprocess.run([*prefix, "true"], check=True)
    except (OSError, subprocess.CalledProcessError):
        sys.exit(
            "The peers open unauthenticated ports, and `unshare` and `ip` can't isolate them here. "
            "Use a container that has no network, or leave the peers out with `--on farhand`."
        )
    os.execvp("unshare", [*prefix, sys.executable, *sys.orig_argv[1:]])
