"""How a session looks in a notebook."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from farhand._base import background
from farhand._base.markup import table
from farhand._remote.connections import Connections
from farhand._remote.probe import choose_address, probe
from farhand_coordination.members import Member
from farhand_core.errors import DeadlineExceededError, FarhandError
from farhand_core.memory.sizes import format_size
from farhand_core.net.transport import Dialer

_SHOWN_TASKS = 50


def session(connections: Connections) -> str | None:
    """Returns a table of the workers. It asks them all at once, and waits for no queued op."""
    try:
        connections.check_open()
    except FarhandError:
        return None  # the notebook falls back on `repr`
    members = list(connections.members().values())
    ask = functools.partial(_row, dialer=connections.dialer)
    waits = background.start_each(ask, members[:_SHOWN_TASKS])
    title = f"Session with {len(members)} worker{'' if len(members) == 1 else 's'}"
    if len(members) > _SHOWN_TASKS:
        title += f", of which the first {_SHOWN_TASKS} are"
    headings = ("Task", "State", "Address", "Memory", "Tensors", "Ops run")
    return table(title, headings, [wait() for wait in waits], numbers=(4, 5))


def _row(member: Member, dialer: Dialer) -> Sequence[str]:
    state, figures = member.state.value, ["", "", ""]
    if member.alive:
        try:
            info = probe(choose_address(member, dialer), dialer)
        except FarhandError as error:
            state = "busy" if isinstance(error, DeadlineExceededError) else "unreachable"
        else:
            memory = "\n".join(
                f"{device.name}: {format_size(device.live_bytes)} "
                f"of {format_size(device.memory_limit)}"
                for device in info.devices
            )
            figures = [memory, f"{info.live_tensors:,}", f"{info.ops_executed:,}"]
    return str(member.task), state, str(member.address), *figures
