"""`farhand status`."""

import dataclasses
import json
from typing import Annotated

from farhand._cli import flags
from farhand._cli.flags import flag
from farhand._cli.groups import Connection
from farhand._cli.survey import BUSY, UNREACHABLE, DeviceStatus, TaskStatus, survey
from farhand._cli.tables import print_table
from farhand_coordination.members import TaskState
from farhand_core.cluster.spec import ClusterSpec
from farhand_core.daemon.console import printable
from farhand_core.errors import UnavailableError
from farhand_core.memory.sizes import format_size

JSON_VERSION = 1

_FIGURES = ("MEMORY", "TENSORS", "SESSIONS", "VERSION")
_COLOURS: dict[str, str] = {TaskState.ALIVE: "green", TaskState.LEFT: "dim", BUSY: "yellow"}


def status(
    cluster: flags.Cluster = None,
    as_json: Annotated[bool, flag("json", None, "Print JSON instead of a table.")] = False,
    *,
    connection: Connection,
) -> None:
    """Show a cluster's tasks, their states, devices, memory and versions.

    \b
    Example:
      farhand status head:7470
      farhand status cluster.json --json
    """
    with connection.dial(where := connection.locate(cluster)) as dialer:
        release, tasks = survey(where, dialer, connection.timeout)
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
    print_table(("TASK", "STATE", "ADDRESS", "DEVICE", *_FIGURES), _FIGURES, map(_row, tasks))
    if errors := [printable(f"{task.task}: {task.error}") for task in tasks if task.error]:
        print("", *errors, sep="\n")


def _row(task: TaskStatus) -> list[str | tuple[str, str]]:
    state = f"{task.state}, preempted" if task.preempted else task.state
    return [
        _cell(task.task),
        (state, _COLOURS.get(task.state, "red")),
        _cell(task.address),
        "\n".join(_cell(device.name) for device in task.devices),
        "\n".join(map(_memory, task.devices)),
        *map(_cell, (task.live_tensors, task.sessions, task.release)),
    ]


def _memory(device: DeviceStatus) -> str:
    if device.live_bytes is None or device.memory_limit is None:
        return _cell(None)
    text = f"{format_size(device.live_bytes)} / {format_size(device.memory_limit)}"
    return f"{text} + {format_size(device.spilled_bytes)} on disk" if device.spilled_bytes else text


def _cell(value: object) -> str:
    return "-" if value is None else printable(value)
