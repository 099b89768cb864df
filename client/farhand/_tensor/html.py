"""How tensors, sessions and profiles look in a notebook. All text is escaped in `_element`."""

from __future__ import annotations

import functools
import html
import re
from collections.abc import Container, Iterable, Sequence
from typing import TYPE_CHECKING

from farhand._base import background
from farhand._remote.probe import choose_address, probe
from farhand._tensor import printing
from farhand_core.errors import DeadlineExceededError, FarhandError
from farhand_core.memory.sizes import format_size

if TYPE_CHECKING:
    from farhand._remote.connections import Connections
    from farhand._tensor.tensor import Tensor
    from farhand_coordination.members import Member
    from farhand_core.net.transport import Dialer

_SHOWN_TASKS = 50

# No colours for text or background, so that both light and dark themes work.
_FRAME = "display: inline-block; border: 1px solid #8886; border-radius: 6px; padding: 6px 12px"
_VALUES = "margin: 6px 0 0; background: none; white-space: pre-wrap"
_NUMBER = "text-align: right; white-space: nowrap"
_WORDS = "text-align: left; white-space: pre-wrap"


def tensor(tensor: Tensor) -> str | None:
    """Returns the facts, above the values that `repr` would show. It fetches no others."""
    try:
        size = tensor.size
        facts = [f"shape {tensor.shape}", tensor.dtype.name]
        facts += [] if size is None else [format_size(size * tensor.dtype.itemsize)]
        facts.append(str(tensor.device))
    except FarhandError:
        return None
    title = _element("b", type(tensor).__name__)
    about = _element("span", " · ".join(facts), "opacity: 0.7")
    values = _element("pre", printing.values_or_error(tensor, prefix=""), _VALUES)
    return f'<div style="{_FRAME}">{title} {about}{values}</div>'


def session(connections: Connections) -> str | None:
    """Returns a table of the workers. It asks them all at once, and waits for no queued op."""
    try:
        connections.check_open()
    except FarhandError:
        return None  # the notebook falls back on `repr`
    members = list(connections.roster.members().values())
    waits = [
        background.start(functools.partial(_row, member, connections.dialer))
        for member in members[:_SHOWN_TASKS]
    ]
    title = f"Session with {len(members)} worker{'' if len(members) == 1 else 's'}"
    if len(members) > _SHOWN_TASKS:
        title += f", of which the first {_SHOWN_TASKS} are"
    headings = ("Task", "State", "Address", "Memory", "Tensors", "Ops run")
    return table(title, headings, [wait() for wait in waits], numbers=(4, 5))


def table(
    title: str, headings: Sequence[str], rows: Iterable[Sequence[str]], *, numbers: Container[int]
) -> str:
    """`numbers` are the columns to align on the right."""

    def row(tag: str, cells: Sequence[str]) -> str:
        styles = [_NUMBER if index in numbers else _WORDS for index in range(len(cells))]
        return f"<tr>{''.join(map(functools.partial(_element, tag), cells, styles))}</tr>"

    caption = _element("caption", title, "caption-side: top; text-align: left; font-weight: bold")
    body = "".join(row("td", cells) for cells in rows)
    return f"<table>{caption}<thead>{row('th', headings)}</thead><tbody>{body}</tbody></table>"


def paragraph(text: str) -> str:
    return _element("p", text)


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


def _element(tag: str, text: str, style: str = "") -> str:
    # Notebooks take $this$ and \(this\) for mathematics, unless an element divides it.
    escaped = re.sub(r"[$\\]", r"<span>\g<0></span>", html.escape(text))
    opening = f'{tag} style="{style}"' if style else tag
    return f"<{opening}>{escaped}</{tag}>"
