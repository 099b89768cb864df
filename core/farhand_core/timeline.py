"""What one process did while it was being profiled, and when."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

from farhand_core.hooks import Hook

MAX_SPANS = 200_000
"""Spans that a timeline keeps. Later ones count only towards its totals."""

OP = "op"
TRANSFER = "transfer"
WAIT = "wait"
ISSUE = "issue"
"""The client's own time in sending an op to a worker."""

clock = time.perf_counter_ns

timing: Hook[Callable[[str, str, str], Callable[[Any], None]]] = Hook()
"""Hears a span's kind, name and detail as it starts. What it returns hears the results."""

NodeTimer: TypeAlias = Callable[[str, int], Callable[[], None]]
"""Hears the name and site of a traced op as it starts. What it returns hears of its end."""

node_timer = ContextVar[NodeTimer | None]("farhand_node_timer", default=None)


class Stopwatch:
    """Tells the observer of `timing`, if any, of a span: a `with` block, or the time to `stop`."""

    def __init__(self, kind: str, name: str, detail: str = "") -> None:
        start = timing.observer
        self._stop = start(kind, name, detail) if start else None

    def stop(self, results: Any = None) -> None:
        if self._stop:
            self._stop(results)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *details: object) -> None:
        self.stop()


class Span(NamedTuple):
    """A stretch of time, in nanoseconds of `clock`.

    Attributes:
        site: The client's calling line.
        id: Of its last remote result, which ties the issuing of an op to its running. Or 0.
    """

    kind: str
    name: str
    site: int
    start: int
    end: int
    id: int = 0
    detail: str = ""


class Timeline:
    """The spans of one thread.

    Attributes:
        totals: A count and nanoseconds, by kind, name and site.
        sent: The bytes that went to other workers, likewise.
        peak: On a worker, the most bytes that tensors took, and the site that was running then.
    """

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.totals: dict[tuple[str, str, int], list[int]] = {}
        self.sent: collections.Counter[tuple[str, str, int]] = collections.Counter()
        self.peak = 0, 0
        self._details: dict[tuple[Any, ...], str] = {}

    def add(
        self,
        kind: str,
        name: str,
        site: int,
        start: int,
        id: int = 0,
        result: Any = None,
        detail: str = "",
        end: int = 0,
    ) -> None:
        """Notes a span, by default until now. Any `result` gives it a dtype and shape."""
        end = end or clock()
        total = self.totals.setdefault((kind, name, site), [0, 0])
        total[0] += 1
        total[1] += end - start
        if len(self.spans) < MAX_SPANS:
            detail = detail if result is None else self._describe(result)
            self.spans.append(Span(kind, name, site, start, end, id, detail))

    def _describe(self, result: Any) -> str:
        key = result.dtype, result.shape
        if key not in self._details:  # naming a dtype takes longer than a small op
            self._details[key] = "failed" if key[0] is None else f"{key[0]}{list(key[1])}"
        return self._details[key]
