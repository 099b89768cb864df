"""The page's tables. What many workers report of one thing becomes one row."""

from __future__ import annotations

import heapq
import math
import operator
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeAlias

from farhand_coordination.dashboard.watch import SOURCES, Watch
from farhand_protos.v1 import coordination_pb2 as pb

Row: TypeAlias = dict[str, Any]
Witnesses: TypeAlias = Iterable[tuple[str, Watch]]
"""Processes with their tasks, which may have had several."""

_LARGEST = 10
_LATEST = 20
_AWAITED = 8  # of the tasks that a barrier waits for
_AT_ONCE_SECONDS = 5.0  # events of one kind that are this close share a row


class _Table:
    def __init__(self) -> None:
        self._rows: dict[Hashable, Row] = {}

    def add(self, key: Hashable, task: str, facts: Row, **amounts: int) -> Row:
        """Returns the row for `key`, which has the first `facts` and the sums of the `amounts`."""
        row = self._rows.setdefault(key, facts | {"tasks": []} | dict.fromkeys(amounts, 0))
        if task not in row["tasks"]:
            row["tasks"].append(task)
        for name, amount in amounts.items():
            row[name] += amount
        return row

    def top(self, column: str, count: int | None = None) -> list[Row]:
        rows = self._rows.values()
        return heapq.nlargest(count or len(rows), rows, key=operator.itemgetter(column))


def task(member: pb.Member, watch: Watch | None) -> Row:
    row: Row = {
        "task": member.task,
        "state": pb.Member.State.Name(member.state).lower(),
        "preempted": member.preempted,
        "address": member.address,
        "reason": member.error.message,
    }
    if watch is None:
        return row
    if watch.problem:
        return row | {"state": "unreachable", "reason": watch.problem}
    if watch.is_busy:
        row["state"] = "busy"
    if watch.report is not None:
        info = watch.report.info
        if info.is_leaving:
            row["state"] = "stopping"
        row["devices"] = [
            {"name": x.name, "used": x.live_bytes, "limit": x.memory_limit} for x in info.devices
        ]
        row["spilled"] = sum(device.spilled_bytes for device in info.devices)
        row["tensors"] = info.live_tensors
        row["rates"] = watch.rates._asdict()
        row["recent"] = [round(rates.ops) for rates in watch.recent]
    return row


def sessions(watches: Mapping[str, Watch]) -> list[Row]:
    """Returns a row for each client, over all the workers on which it has a session."""
    table = _Table()
    for task, watch in watches.items():
        sizes = {x.id: x.live_bytes for x in watch.census.sessions} if watch.census else {}
        for x in watch.report.sessions if watch.report else ():
            client = x.client or x.id
            row = table.add(
                client,
                task,
                {"client": client, "attached": False, "recovering": False, "age": 0},
                tensors=x.live_tensors,
                bytes=sizes.get(x.id, 0),
                queued=x.queued_batches,
            )
            row["attached"] |= x.attached
            row["recovering"] |= x.is_recovering
            row["age"] = max(row["age"], x.age_seconds)
    return table.top("bytes")


def tensors(watches: Mapping[str, Watch]) -> list[Row]:
    table = _Table()
    for task, watch in watches.items():
        if watch.census is None:
            continue
        holders = {x.id: (x.owner.id, x.client) for x in watch.census.sessions}
        for x in watch.census.tensors:
            owner, client = holders.get(x.session, (task, ""))
            facts = {"id": x.id, "client": client, "name": x.shared_name, "dtype": x.dtype}
            facts |= {"shape": list(x.shape), "variable": x.is_variable, "view": x.is_view}
            key = owner, x.id, x.shared_name
            row = table.add(key, task, facts | {"whole": None}, bytes=x.nbytes, tiles=x.tiles)
            row["whole"] = row["whole"] or list(x.whole_shape) or None
    return table.top("bytes", _LARGEST)


def traffic(watches: Mapping[str, Watch]) -> list[Row]:
    """Returns the pairs of workers that pass the most bytes now, or else that have so far."""
    pairs = [
        (0 if watch.is_busy else x.rate, x.nbytes, x.task, task)
        for task, watch in watches.items()
        for x in watch.sources
    ]
    columns = "rate", "bytes", "source", "target"
    return [dict(zip(columns, pair, strict=True)) for pair in heapq.nlargest(SOURCES, pairs)]


def published(watches: Mapping[str, Watch]) -> list[Row]:
    table = _Table()
    for task, watch in watches.items():
        for x in watch.census.names if watch.census else ():
            client = f"{x.owner.program}[{x.owner.pid}] on {x.owner.host}"
            facts = {"name": x.name, "client": client, "age": x.age_seconds}
            table.add((x.name, x.version), task, facts, bytes=x.nbytes)
    return table.top("bytes", _LARGEST)


def barrier(barrier: pb.CoordinatorInfo.Barrier) -> Row:
    return {
        "description": barrier.description,
        "arrived": len(barrier.arrived),
        "missing": len(barrier.missing),
        "awaited": barrier.missing[:_AWAITED],
        "age": barrier.age_seconds,
    }


def errors(witnesses: Witnesses) -> list[Row]:
    reports = [
        (watch.answered - report.age_seconds, task, report)
        for task, watch in witnesses
        for report in (watch.report.errors if watch.report else ())
    ]
    # A worker may not have heard yet what another has.
    lines = {(x.client, x.site): x.line for _, _, x in reports if x.line}
    table = _Table()
    for when, task, x in sorted(reports, key=lambda each: -each[0]):
        line = lines.get((x.client, x.site), "")
        facts = {"time": when, "kind": x.error.kind, "message": x.error.message}
        facts |= {"op": x.op, "line": line, "client": x.client}
        key = x.client, line or x.site, x.op, x.error.kind, x.gist
        table.add(key, task, facts, count=x.count)
    return table.top("time", _LATEST)


def events(stored: Iterable[pb.TaskEvent], witnesses: Witnesses, offset: float) -> list[Row]:
    """Returns what befell tasks, and the recoveries. `offset` turns a watch's times into dates."""
    found = [
        (x.time, x.task, pb.TaskEvent.Kind.Name(x.kind).lower(), x.message, x.count) for x in stored
    ]
    for task, watch in witnesses:
        for x in watch.report.recoveries if watch.report else ():
            when, moved = offset + watch.answered - x.age_seconds, x.home != task
            kind, whose = ("moved", x.home) if moved else ("recovered", task)
            found.append((when, whose, kind, x.client, x.count))
    table = _Table()
    latest: dict[Hashable, float] = {}
    for when, task, kind, detail, count in sorted(found, reverse=True):
        if latest.get((kind, detail), math.inf) - when > _AT_ONCE_SECONDS:
            latest[kind, detail] = when
        facts = {"time": when, "kind": kind, "detail": detail, "count": count}
        row = table.add((kind, detail, latest[kind, detail]), task, facts)
        row["count"] = max(row["count"], count)
    return table.top("time", _LATEST)
