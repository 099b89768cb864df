"""What a profile adds up to: the costliest ops, and the lines that waited."""

from __future__ import annotations

import collections
import functools
import linecache
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from farhand._base import call_sites, markup
from farhand._profiling.recording import Recording, Track
from farhand_core.daemon.console import printable
from farhand_core.memory.sizes import format_size
from farhand_core.names import LOCAL_TASK
from farhand_core.timeline import OP, TRANSFER, WAIT

_SHOWN_ROWS = 10
_SOURCE_LENGTH = 60


@dataclass(frozen=True)
class Cost:
    """The time that all the calls of one kind, from one line, took on one task.

    Attributes:
        name: The op or transfer, or what was waited for.
        task: The full name of the task on which the time was spent.
        line: Such as "/home/me/train.py:12". Empty if no line of the user's led to it.
        calls: How many there were.
        seconds: Their total time.
        nbytes: What they sent to other workers.
    """

    name: str
    task: str
    line: str
    calls: int
    seconds: float
    nbytes: int = 0


class _Table(NamedTuple):
    title: str
    headings: Sequence[str]
    rows: list[Sequence[str]]
    figures: int = 4  # the columns of numbers, which come first


class Profile:
    """The value of a `with profile()` block. It is filled in when the block ends.

    Attributes:
        seconds: How long the block took, with the work that it had queued.
        ops: Ops and transfers, the costliest first.
        waits: The times that this process was blocked, the longest first.
        peak_bytes: For each worker's task, the most memory that tensors took there, of any session.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self.ops: list[Cost] = []
        self.waits: list[Cost] = []
        self.peak_bytes: dict[str, int] = {}
        self._peak_lines: dict[str, str] = {}
        self._notes = ["The profile is still on."]

    def __repr__(self) -> str:
        return "\n\n".join([*map(_as_text, self._tables()), *map(printable, self._notes)])

    def _repr_html_(self) -> str:
        tables = [
            markup.table(*table[:3], numbers=range(table.figures)) for table in self._tables()
        ]
        return "".join([*tables, *map(markup.paragraph, self._notes)])

    def _fill(self, recording: Recording) -> None:
        self.seconds = (recording.end - recording.start) / 1e9
        self.ops = _costs(recording.tracks, (OP, TRANSFER))
        self.waits = _costs(recording.tracks, (WAIT,))
        for track in sorted(recording.tracks, key=lambda track: track.timeline.peak):
            if track.process:
                self.peak_bytes[track.process], site = track.timeline.peak
                self._peak_lines[track.process] = line_of(site)
        waited = sum(cost.seconds for cost in self.waits)
        self._notes = [f"It took {_time(self.seconds)}, and waited {_time(waited)}."]
        self._notes += recording.gaps

    def _tables(self) -> list[_Table]:
        figures = ("Total", "Share", "Calls", "Each")
        ops = [(*self._figures(c), c.name, c.task, _line(c.line)) for c in self.ops[:_SHOWN_ROWS]]
        waits = [(*self._figures(c), c.name, _line(c.line)) for c in self.waits[:_SHOWN_ROWS]]
        moved: collections.Counter[str] = collections.Counter()
        for cost in self.ops:
            moved[cost.line] += cost.nbytes
        moves = [(format_size(n), _line(line)) for line, n in (+moved).most_common(_SHOWN_ROWS)]
        fullest = collections.Counter(self.peak_bytes)
        peaks = [
            (format_size(n), task, _line(self._peak_lines[task]))
            for task, n in (+fullest).most_common(_SHOWN_ROWS)
        ]
        tables = [
            _Table("The costliest ops", (*figures, "Op", "Task", "Line"), list(ops)),
            _Table("Lines that blocked", (*figures, "For", "Line"), list(waits)),
            _Table("Lines that moved data between workers", ("Sent", "Line"), list(moves), 1),
            _Table("Peak memory", ("Most", "Task", "Line"), list(peaks), 1),
        ]
        return [table for table in tables if table.rows]

    def _figures(self, cost: Cost) -> tuple[str, ...]:
        share = f"{cost.seconds / self.seconds:.0%}"
        return _time(cost.seconds), share, f"{cost.calls:,}", _time(cost.seconds / cost.calls)


@functools.lru_cache(maxsize=4096)
def line_of(site: int) -> str:
    return call_sites.describe(site) or ""


def source_of(line: str) -> str:
    file, _, number = line.rpartition(":")
    return linecache.getline(file, int(number)).strip() if line else ""


def _costs(tracks: Iterable[Track], kinds: Sequence[str]) -> list[Cost]:
    sums: dict[tuple[str, str, str], list[int]] = {}
    for track in tracks:
        task = track.process or str(LOCAL_TASK)
        for (kind, name, site), (calls, nanoseconds) in track.timeline.totals.copy().items():
            if kind in kinds:
                total = sums.setdefault((name, task, line_of(site)), [0, 0, 0])
                total[0] += calls
                total[1] += nanoseconds
                total[2] += track.timeline.sent[kind, name, site]
    costs = [Cost(*key, calls, ns / 1e9, nbytes) for key, (calls, ns, nbytes) in sums.items()]
    return sorted(costs, key=lambda cost: -cost.seconds)


def _line(line: str) -> str:
    source = source_of(line)
    if len(source) > _SOURCE_LENGTH:
        source = source[: _SOURCE_LENGTH - 3] + "..."
    return f"{os.path.basename(line)}  {source}".rstrip()


def _time(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def _as_text(table: _Table) -> str:
    rows = [[printable(cell) for cell in row] for row in (table.headings, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            cell.rjust(widths[index]) if index < table.figures else cell.ljust(widths[index])
            for index, cell in enumerate(row)
        ).rstrip()
        for row in rows
    ]
    return "\n".join([table.title, *lines])
