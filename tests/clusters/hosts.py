"""Commands that run as if on another machine, with its name and its view of other names."""

import os
import shutil
import subprocess

# Names the temporary folder, for whatever `python -m tests.clusters` runs.
SANDBOX = "_FARHAND_SANDBOX"

# Names come from the hosts file alone. No name server is asked but one on loopback.
_BECOME = """
set -e
mount --bind "$1/hosts" /etc/hosts
mount --bind "$1/resolv.conf" /etc/resolv.conf
echo "$2" > /proc/sys/kernel/hostname
shift 2
exec "$@"
"""


def can_make_namespaces():
    if os.geteuid() != 0 or not all(map(shutil.which, ("unshare", "ip"))):
        return False
    trial = subprocess.run(["unshare", "--net", "--mount", "--uts", "true"], capture_output=True)
    return trial.returncode == 0


def as_host(name, addresses, folder, command):
    """Returns a command line that runs `command` on a host which knows only `addresses`."""
    if not (folder / "hosts").exists():  # or else the host's other processes may be reading it
        folder.mkdir(parents=True, exist_ok=True)
        lines = [f"{address} {host}\n" for host, address in addresses.items()]
        (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    return ["unshare", "--mount", "--uts", "sh", "-c", _BECOME, "sh", str(folder), name, *command]
