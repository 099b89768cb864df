"""The errors that have arisen on a worker: how many of each kind, and the latest."""

from __future__ import annotations

import collections
import threading
import time

from farhand_protos.v1.common_pb2 import Error
from farhand_protos.v1.insight_pb2 import ErrorReport

_KEPT = 20
_MESSAGE_LENGTH = 1000
_OP_LENGTH = 100


class Incidents:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: collections.Counter[str] = collections.Counter()
        self._latest: collections.deque[tuple[float, ErrorReport]] = collections.deque(maxlen=_KEPT)

    def note(self, error: Error, op: str, client: str) -> None:
        brief = Error(kind=error.kind, message=error.message[:_MESSAGE_LENGTH])
        report = ErrorReport(error=brief, op=op[:_OP_LENGTH], client=client, count=1)
        with self._lock:
            self._counts[error.kind] += 1
            # A loop that keeps failing must not push out everything else.
            if self._latest and _is_repeat(self._latest[-1][1], report):
                report.count += self._latest.pop()[1].count
            self._latest.append((time.monotonic(), report))

    def counts(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)

    def latest(self) -> list[ErrorReport]:
        with self._lock:
            for when, report in self._latest:
                report.age_seconds = time.monotonic() - when
            return [report for _, report in self._latest]


def _is_repeat(first: ErrorReport, second: ErrorReport) -> bool:
    return (first.error, first.op, first.client) == (second.error, second.op, second.client)
