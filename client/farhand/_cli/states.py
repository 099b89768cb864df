"""Where `farhand coordinator` keeps its state when no flag says."""

import os
import socket
import stat
import tempfile
from pathlib import Path

from farhand._cluster import slurm
from farhand_core.errors import FailedPreconditionError, InvalidArgumentError
from farhand_core.net.addresses import Address


def default_folder(listen: str, job: slurm.Job | None) -> str | None:
    """Returns a folder for this host and port. Port 0 has none: no agent could find it again."""
    try:
        port = Address.parse(listen).port
    except InvalidArgumentError:  # the daemon reports it, in the log's format
        return None
    if not port:
        return None
    name = f"{socket.gethostname()}-{port}"  # machines may share a home folder
    if job:  # which must not start with the keys of the last, or of its own last attempt
        name += f"-job-{job.id}.{job.attempt}"
    states = os.environ.get("XDG_STATE_HOME")
    if job and not states:
        return str(_private_scratch() / name)
    return str(Path(states or "~/.local/state", "farhand", name))


def _private_scratch() -> Path:
    """A job's state ends with it, and a compute node's home is often a network's, or read-only."""
    folder = Path(tempfile.gettempdir(), f"farhand-{os.getuid()}")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
        if found.st_uid == os.getuid() and stat.S_ISDIR(found.st_mode) and not found.st_mode & 0o77:
            return folder
        reason: str | None = "it is not this user's alone"
    except OSError as error:
        reason = error.strerror
    raise FailedPreconditionError(
        f"can't keep state in {folder}: {reason}. --state-dir chooses the folder"
    )
