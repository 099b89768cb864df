"""Small pictures of a layout, as text and as SVG. Neither needs any values."""

from __future__ import annotations

import html
import itertools
from collections.abc import Sequence

from farhand._sharding.crew import Crew
from farhand._sharding.layouts import Layout

_Span = tuple[int, int]

_MOST_ROWS, _MOST_COLUMNS = 5, 4  # of the text
_MOST_CELLS = 32  # along each side of the SVG
_WIDTH, _HEIGHT, _LEFT, _TOP = 220, 110, 62, 26


class Picture:
    """A tensor seen along two of its axes, which are cut ones if it has any."""

    def __init__(self, crew: Crew, layout: Layout) -> None:
        self._crew = crew
        self._layout = layout = layout.coarsened()
        ndim = len(layout.cuts)
        shown = sorted(list(dict.fromkeys([*layout.cut_axes, *range(ndim)]))[:2])
        self._down, self._across = [None, None, *shown][-2:]
        self._owners: dict[tuple[_Span, _Span], set[int]] = {}
        for box, owners in layout.tiles:
            row, column = ((0, 1) if x is None else box[x] for x in (self._down, self._across))
            self._owners.setdefault((row, column), set()).update(owners)
        self._rows, self._columns = (sorted(set(x)) for x in zip(*self._owners, strict=True))

    def as_text(self) -> str:
        """Returns a grid of workers' names, or nothing for a tensor that is not cut."""
        if not self._layout.cut_axes:
            return ""
        rows, columns = _ends(self._rows, _MOST_ROWS), _ends(self._columns, _MOST_COLUMNS)
        cells = [
            [self._name(self._owners[r, c]) if r and c else "…" for c in columns] for r in rows
        ]
        heads = [_slice(span) for span in columns]
        widths = [max(map(len, column)) + 2 for column in zip(heads, *cells, strict=True)]
        sides = ["" if self._down is None else _slice(span) for span in rows]

        def line(side: str, parts: Sequence[str], marks: str, fill: str = " ") -> str:
            middle = marks[1].join([x.center(n, fill) for x, n in zip(parts, widths, strict=True)])
            return f"{side:>{max(map(len, sides))}} {marks[0]}{middle}{marks[2]}"

        body = [line(side, row, "│││") for side, row in zip(sides, cells, strict=True)]
        lines = [line("", heads, "┌┬┐", "─"), *body, line("", [""] * len(heads), "└┴┘", "─")]
        if len(self._layout.cuts) > 2:
            lines[-1] += f" axes {self._down} and {self._across}"
        return "\n".join(lines)

    def as_svg(self) -> str:
        """Each worker has a hue. Text takes the page's colour, so that dark themes work too."""
        height = 30 if self._down is None else _HEIGHT
        rows, columns = _scaled(self._rows, height), _scaled(self._columns, _WIDTH)
        parts = []
        for (row, y, tall), (column, x, wide) in itertools.product(rows, columns):
            owners = self._owners[row, column]
            fill = f"hsl({(210 + 137.5 * min(owners)) % 360:.0f} 70% 55%)"
            name = html.escape(self._name(owners))
            parts.append(
                f'<rect x="{x:.1f}" y="{y:.1f}" width="{wide:.1f}" height="{tall:.1f}" '
                f'fill="{fill}" fill-opacity="0.4" stroke="#888"><title>{name}</title></rect>'
            )
            if tall >= 12 and wide >= 6.5 * len(name):
                parts.append(_text(name, x + wide / 2, y + tall / 2, "middle"))
        if self._down is not None:
            parts += [_text(str(at), -5, y, "end") for at, y in _ticks(rows, self._rows, 12)]
        if self._across is not None:
            parts += [
                _text(str(at), x, -10, "middle") for at, x in _ticks(columns, self._columns, 50)
            ]
        if len(self._layout.cuts) > 2:
            height += 16
            parts.append(_text(f"axes {self._down} and {self._across}", _WIDTH, height - 5, "end"))
        size = _LEFT + _WIDTH + 30, _TOP + height + 8
        return (
            f'<svg role="img" aria-label="shards" width="{size[0]}" height="{size[1]}" '
            f'viewBox="{-_LEFT} {-_TOP} {size[0]} {size[1]}" font-size="11" '
            f'font-family="sans-serif" style="display: block">{"".join(parts)}</svg>'
        )

    def _name(self, owners: set[int]) -> str:
        tasks = [self._crew.devices[worker].task for worker in sorted(owners)]
        if len(tasks) > 3 or len({task.job for task in tasks}) > 1:
            return f"{len(tasks)} workers"
        return f"{tasks[0].job} {', '.join([str(task.task) for task in tasks])}"


def _ends(spans: Sequence[_Span], most: int) -> Sequence[_Span | None]:
    return spans if len(spans) <= most else [*spans[: most - 2], None, spans[-1]]


def _slice(span: _Span | None) -> str:
    return f"{span[0]}:{span[1]}" if span else "…"


def _scaled(spans: Sequence[_Span], length: float) -> list[tuple[_Span, float, float]]:
    """Returns spans with their places and lengths. Where there are many, one stands for several."""
    kept, size = spans[:: -(-len(spans) // _MOST_CELLS)], spans[-1][1] or 1
    edges = itertools.pairwise([*(length * start / size for start, _ in kept), length])
    return [(span, start, stop - start) for span, (start, stop) in zip(kept, edges, strict=True)]


def _ticks(
    cells: Sequence[tuple[_Span, float, float]], spans: Sequence[_Span], gap: float
) -> list[tuple[int, float]]:
    """Returns both ends of an axis, and the edges between them that have room for a number."""
    ticks, end = [(0, 0.0)], sum(cells[-1][1:])
    for (edge, _), place, _ in cells:
        if ticks[-1][1] + gap <= place <= end - gap:
            ticks.append((edge, place))
    return [*ticks, (spans[-1][1], end)]


def _text(escaped: str, x: float, y: float, anchor: str) -> str:
    return (
        f'<text x="{x:.1f}" y="{y + 4:.1f}" text-anchor="{anchor}" fill="currentColor">'
        f"{escaped}</text>"
    )
