"""The process that `farhand worker` turns into, once it has read its flags.

The client and the flag parser would add a fifth to an idle worker's memory, and Python can't
unload them. So the command replaces itself with a fresh interpreter that imports only the server.
The process id stays, so supervisors and signals see no difference.
"""

import dataclasses
import os
import sys
from functools import partial
from typing import NoReturn

from farhand_core import platforms
from farhand_core.daemon import lifetime
from farhand_core.daemon.console import LogFormat, LogLevel, run_daemon
from farhand_core.names import DeviceName
from farhand_server.config import WorkerConfig
from farhand_server.hardware import machine

# The settings include the token, which must stay out of the arguments that every user can see.
_SETTINGS = "_FARHAND_WORKER_SETTINGS"


def become_worker(config: WorkerConfig, level: LogLevel, format: LogFormat) -> NoReturn:
    platforms.require_daemons()
    settings = lifetime.pack_settings(dataclasses.asdict(config) | {"log": (level, format)})
    label = ("farhand", "worker", _name(config))  # only for `ps` to show
    # -P keeps files in the current folder from shadowing the standard library.
    command = [sys.executable, "-P", "-m", __name__, *label]
    os.execve(sys.executable, command, {**os.environ, **machine.quiet_blas(), _SETTINGS: settings})


def _main() -> NoReturn:
    from farhand_server.daemon import serve

    settings = lifetime.unpack_settings(os.environ.pop(_SETTINGS))
    level, format = settings.pop("log")
    config = WorkerConfig(**settings)
    if config.plugins:
        sys.path.append(os.getcwd())
    names = [_name(config)]
    run_daemon(
        lambda: names[-1],
        partial(serve, config, named=names.append),
        LogLevel(level),
        LogFormat(format),
        no_auth=config.no_auth,
        tls=config.tls,
    )


def _name(config: WorkerConfig) -> str:
    return str(DeviceName(config.job, config.replica, None if config.any_task else config.task))


if __name__ == "__main__":
    _main()
