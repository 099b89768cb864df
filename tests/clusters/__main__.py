"""Starts a real Slurm or Ray, runs a command beside it, and stops it. It needs root.

    python -m tests.clusters slurm sbatch --wait examples/digits.sbatch
    python -m tests.clusters ray python examples/digits.py --on ray

Everything runs in a network that has only loopback, keeps its state in a temporary folder, and
ends with the command, since it is all in one process namespace.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.clusters import managers
from tests.clusters.hosts import SANDBOX, as_host, can_make_namespaces

# The shell stays on as process 1, which has to reap orphans.
_ISOLATED = [
    *("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"),
]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.clusters", description=__doc__)
    parser.add_argument("--nodes", type=int, choices=range(1, 10), default=1, help="for Slurm")
    parser.add_argument("manager", choices=["slurm", "ray"])
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("name a command to run")
    nodes = {f"node{n:02}": f"127.0.1.{n}" for n in range(1, arguments.nodes + 1)}
    if SANDBOX not in os.environ:
        return isolate(nodes)
    folder = Path(os.environ[SANDBOX])
    if arguments.manager == "ray":
        managers.start_ray(folder)
        return subprocess.call(arguments.command)
    managers.start_slurm(folder, nodes)
    status = subprocess.call(arguments.command)
    for output in sorted(folder.glob("job-*.out")):
        print(output.read_text(), end="")
    return status


def isolate(nodes):
    """Runs this program again, cut off from the machine's network and the user's settings."""
    if not can_make_namespaces():
        sys.exit("this needs root on Linux, with unshare and ip")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with tempfile.TemporaryDirectory(prefix="farhand-") as folder:
        environment = {
            SANDBOX: folder,
            "HOME": folder,
            "TMPDIR": folder,
            "LANG": "C.UTF-8",
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
            "PYTHONDONTWRITEBYTECODE": "1",  # under sudo, they would belong to root
            **{name: value for name, value in os.environ.items() if name.startswith("OPENBLAS_")},
        }
        again = [sys.executable, "-m", __package__, *sys.argv[1:]]
        command = as_host("node01", nodes, Path(folder, "etc"), [*_ISOLATED, *again])
        return subprocess.call(command, env=environment)


sys.exit(main())
