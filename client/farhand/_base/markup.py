"""The pieces of what a notebook shows. All text is escaped in `element`."""

from __future__ import annotations

import functools
import html
import re
from collections.abc import Container, Iterable, Sequence

_NUMBER = "text-align: right; white-space: nowrap"
_WORDS = "text-align: left; white-space: pre-wrap"


def table(
    title: str, headings: Sequence[str], rows: Iterable[Sequence[str]], *, numbers: Container[int]
) -> str:
    """`numbers` are the columns to align on the right."""

    def row(tag: str, cells: Sequence[str]) -> str:
        styles = [_NUMBER if index in numbers else _WORDS for index in range(len(cells))]
        return f"<tr>{''.join(map(functools.partial(element, tag), cells, styles))}</tr>"

    caption = element("caption", title, "caption-side: top; text-align: left; font-weight: bold")
    body = "".join(row("td", cells) for cells in rows)
    return f"<table>{caption}<thead>{row('th', headings)}</thead><tbody>{body}</tbody></table>"


def paragraph(text: str) -> str:
    return element("p", text)


def element(tag: str, text: str, style: str = "") -> str:
    # Notebooks take $this$ and \(this\) for mathematics, unless an element divides it.
    escaped = re.sub(r"[$\\]", r"<span>\g<0></span>", html.escape(text))
    opening = f'{tag} style="{style}"' if style else tag
    return f"<{opening}>{escaped}</{tag}>"
