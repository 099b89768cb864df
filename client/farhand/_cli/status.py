"""`farhand status`."""

import dataclasses
import json
from typing import Annotated

from farhand._cli import flags
from farhand._cli.flags import flag
from farhand._cli.survey import BUSY, UNREACHABLE, DeviceStatus, TaskStatus, survey
from farhand._cluster.login import dialing
from farhand_coordination.members import TaskState
from farhand_core.cluster.spec import ClusterSpec
from farhand_core.daemon.console import printable
from farhand_core.errors import UnavailableError
from farhand_core.memory.sizes import format_size
from farhand_core.net.transport import check_seconds

JSON_VERSION = 1

_COLOURS: dict[str, str] = {TaskState.ALIVE: "green", TaskState.LEFT: "dim", BUSY: "yellow"}


def status(
    cluster: flags.Cluster = None,
    coordinator: flags.Coordinator = None,
    as_json: Annotated[bool, flag("json", None, "Print JSON instead of a table.")] = False,
    timeout: flags.Timeout = 3.0,
    ssh: flags.Ssh = None,
    token: flags.Token = None,
    token_file: flags.TokenFile = None,
    no_tls: flags.NoTls = False,
    tls_ca: flags.TlsCa = None,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    tls_server_name: flags.TlsServerName = None,
) -> None:
    """Show a cluster's tasks, their states, devices, memory and versions.

    \b
    Example:
      farhand status head:7470
      farhand status cluster.json --json
    """
    where = flags.where(cluster, coordinator)
    tls = flags.tls(tls_ca, tls_cert, tls_key, tls_server_name, no_tls=no_tls)
    with dialing(where, flags.token(token, token_file), tls, ssh) as dialer:
        release, tasks = survey(where, dialer, check_seconds("--timeout", timeout))
    if as_json:
        document = {
            "version": JSON_VERSION,
            "coordinator": where if isinstance(where, str) else None,
            "coordinator_release": release,
            "tasks": [dataclasses.asdict(task) for task in tasks],
        }
        print(json.dumps(document, indent=2))
    elif tasks:
        _print_table(tasks)
        if release and {task.release for task in tasks} - {release, None}:
            print(f"\nThe coordinator has Farhand {printable(release)}.")
    else:
        print("The cluster has no tasks.")
    if isinstance(where, ClusterSpec) and {task.state for task in tasks} == {UNREACHABLE}:
        raise UnavailableError(f"none of the spec's workers answered: {tasks[0].error}")


def _print_table(tasks: list[TaskStatus]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table("TASK", "STATE", "ADDRESS", "DEVICE", box=None, pad_edge=False)
    for heading in ("MEMORY", "TENSORS", "SESSIONS", "VERSION"):
        table.add_column(heading, justify="right")
    for task in tasks:
        state = f"{task.state}, preempted" if task.preempted else task.state
        table.add_row(
            _cell(task.task),
            Text(state, _COLOURS.get(task.state, "red")),
            _cell(task.address),
            "\n".join(_cell(device.name) for device in task.devices) or _cell(None),
            "\n".join(map(_memory, task.devices)) or _cell(None),
            _cell(task.live_tensors),
            _cell(task.sessions),
            _cell(task.release),
        )
    # Wider than any table, since a name that is cut or folded can't be copied or searched for.
    Console(width=10_000, markup=False, emoji=False, highlight=False).print(table)
    if errors := [printable(f"{task.task}: {task.error}") for task in tasks if task.error]:
        print("", *errors, sep="\n")


def _memory(device: DeviceStatus) -> str:
    if device.live_bytes is None or device.memory_limit is None:
        return _cell(None)
    text = f"{format_size(device.live_bytes)} / {format_size(device.memory_limit)}"
    return f"{text} + {format_size(device.spilled_bytes)} on disk" if device.spilled_bytes else text


def _cell(value: object) -> str:
    return "-" if value is None else printable(value)
