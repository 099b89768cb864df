"""What has gone wrong on a worker: errors and recoveries, counted, and the latest of each."""

from __future__ import annotations

import collections
import re
import threading
import time
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

from farhand_core.daemon.console import printable
from farhand_protos.v1.common_pb2 import Error
from farhand_protos.v1.insight_pb2 import ErrorReport, RecoveryReport
from farhand_protos.v1.worker_pb2 import Failure

Report = TypeVar("Report", ErrorReport, RecoveryReport)

_KEPT = 20
_TEXT_LENGTH = 1000
_OP_LENGTH = 100


class _Latest(Generic[Report]):
    """Keeps one report of each sort, so that a loop can't push out everything else."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reports: dict[Hashable, tuple[float, Report]] = {}  # the oldest first

    def add(self, sort: Hashable, report: Report) -> None:
        with self._lock:
            _, earlier = self._reports.pop(sort, (0.0, None))
            report.count = 1 + (earlier.count if earlier else 0)
            self._reports[sort] = time.monotonic(), report
            if len(self._reports) > _KEPT:
                del self._reports[next(iter(self._reports))]

    def reports(self) -> list[Report]:
        with self._lock:
            now = time.monotonic()
            for when, report in self._reports.values():
                report.age_seconds = now - when
            return [report for _, report in self._reports.values()]


class Incidents:
    def __init__(self) -> None:
        self.error_counts: collections.Counter[str] = collections.Counter()
        self.recovery_count = 0
        self.errors = _Latest[ErrorReport]()
        self.recoveries = _Latest[RecoveryReport]()
        self._lock = threading.Lock()

    def note_failure(self, failure: Failure, client: str, lines: Mapping[int, str]) -> None:
        kind, message = failure.error.kind, failure.error.message[:_TEXT_LENGTH]
        report = ErrorReport(
            error=Error(kind=kind, message=message),
            op=failure.op[:_OP_LENGTH],
            client=client,
            site=failure.site,
            gist=re.sub(r"\d+", "", message),
        )
        with self._lock:
            self.error_counts[kind] += 1
            _locate(report, lines)
            self.errors.add((client, report.site, report.op, kind, report.gist), report)

    def locate(self, client: str, lines: Mapping[int, str]) -> None:
        """Takes a client's word on where its ops were called, which follows their failure."""
        with self._lock:
            for report in self.errors.reports():
                if report.client == client:
                    _locate(report, lines)

    def note_recovery(self, client: str, home: str) -> None:
        with self._lock:
            self.recovery_count += 1
        home = printable(home[:_OP_LENGTH])
        self.recoveries.add((client, home), RecoveryReport(client=client, home=home))


def _locate(report: ErrorReport, lines: Mapping[int, str]) -> None:
    if line := lines.get(report.site):
        report.line = printable(line[-_TEXT_LENGTH:])
