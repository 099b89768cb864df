"""Keeps a watch on every live worker, and sums up the cluster for the page."""

from __future__ import annotations

import asyncio
import collections
import heapq
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from farhand_coordination import members
from farhand_coordination.dashboard.watch import LARGEST_TENSORS, Rates, Watch
from farhand_core.net.transport import Dialer
from farhand_protos.v1 import coordination_pb2 as pb
from farhand_protos.v1.common_pb2 import Error

Row: TypeAlias = dict[str, Any]

_HISTORY_SECONDS = 300
_VIEWED_SECONDS = 10.0
_CALLS_PER_SECOND = 100  # over all workers, so that a large cluster's coordinator stays responsive
_SHOWN_ERRORS = 20
_SHOWN_TASKS = 8  # of those that a barrier waits for


class _Process(NamedTuple):
    task: str
    incarnation: int


class Monitor:
    def __init__(self, survey: Callable[[], Awaitable[pb.CoordinatorInfo]], dialer: Dialer) -> None:
        self._survey = survey
        self._dialer = dialer
        self._watches: dict[_Process, tuple[Watch, asyncio.Task[None]]] = {}
        self._history: collections.deque[tuple[float, Rates]] = collections.deque()
        self._ended: set[_Process] = set()
        # Of processes that are gone, each with when it happened.
        self._past_errors: collections.deque[Row] = collections.deque(maxlen=_SHOWN_ERRORS)
        self._viewed = -math.inf

    async def run(self) -> None:
        try:
            while True:
                self._follow(await self._survey())
                self._sample()
                await asyncio.sleep(self._interval())
        finally:
            for _, task in self._watches.values():
                task.cancel()

    async def snapshot(self) -> Row:
        info = await self._survey()
        self._follow(info)
        now = self._viewed = time.monotonic()
        watches = {process.task: watch for process, (watch, _) in self._watches.items()}
        answering = {task: watch for task, watch in watches.items() if not watch.problem}
        errors = [*self._past_errors]
        for task, watch in watches.items():
            errors += _errors(task, watch)
        latest = heapq.nlargest(_SHOWN_ERRORS, errors, key=lambda error: error["time"])
        return {
            "leading": info.leading,
            "obstacle": info.obstacle,
            "now": now,
            # Often enough that a loss, which takes half of the timeout, shows within all of it.
            "poll": min(self._interval(), max(0.1, self._dialer.heartbeat_timeout / 4)),
            "history": [{"time": when, **rates._asdict()} for when, rates in self._history],
            "tasks": [_task(member, watches.get(member.task)) for member in info.members],
            "sessions": _sessions(answering),
            "tensors": heapq.nlargest(
                LARGEST_TENSORS, _tensors(answering), key=lambda tensor: tensor["bytes"]
            ),
            "barriers": list(map(_barrier, info.barriers)),
            "errors": latest,
        }

    def _interval(self) -> float:
        return max(1.0, len(self._watches) / _CALLS_PER_SECOND)

    def _is_viewed(self) -> bool:
        return time.monotonic() - self._viewed < _VIEWED_SECONDS

    def _follow(self, info: pb.CoordinatorInfo) -> None:
        processes = {_Process(member.task, member.incarnation): member for member in info.members}
        workers = {p for p, m in processes.items() if m.state == pb.Member.ALIVE and m.address}
        for process in self._watches.keys() - workers:
            watch, task = self._watches.pop(process)
            task.cancel()
            self._past_errors += _errors(process.task, watch)
        for process in workers - self._watches.keys():
            watch = Watch(members.from_proto(processes[process]), self._dialer)
            task = asyncio.create_task(watch.run(self._interval, self._is_viewed))
            self._watches[process] = watch, task
        ended = {process for process, member in processes.items() if member.HasField("error")}
        for process in ended - self._ended:
            error = _error(process.task, processes[process].error, time.monotonic())
            self._past_errors.append(error)
        self._ended = ended

    def _sample(self) -> None:
        now = time.monotonic()
        rates = [watch.rates for watch, _ in self._watches.values()]
        self._history.append((now, Rates(*map(sum, zip(*rates, strict=True)))))
        while self._history[0][0] < now - _HISTORY_SECONDS:
            self._history.popleft()


def _task(member: pb.Member, watch: Watch | None) -> Row:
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
        row["devices"] = [
            {"name": device.name, "used": device.live_bytes, "limit": device.memory_limit}
            for device in watch.report.info.devices
        ]
        row["tensors"] = watch.report.info.live_tensors
        row["rates"] = watch.rates._asdict()
        row["recent"] = [round(rates.ops) for rates in watch.recent]
    return row


def _sessions(watches: dict[str, Watch]) -> list[Row]:
    """Returns a row for each client, over all the workers on which it has a session."""
    rows: dict[str, Row] = {}
    for task, watch in watches.items():
        sizes = {session.id: session.live_bytes for session in watch.census.sessions}
        for session in watch.report.sessions if watch.report else ():
            client = session.client or session.id
            empty = {"client": client, "tasks": [], "attached": False}
            empty |= dict.fromkeys(("tensors", "bytes", "queued", "age"), 0)
            row = rows.setdefault(client, empty)
            if task not in row["tasks"]:
                row["tasks"].append(task)
            row["attached"] |= session.attached
            row["tensors"] += session.live_tensors
            row["bytes"] += sizes.get(session.id, 0)
            row["queued"] += session.queued_batches
            row["age"] = max(row["age"], session.age_seconds)
    return sorted(rows.values(), key=lambda row: (-row["bytes"], row["client"]))


def _tensors(watches: dict[str, Watch]) -> Iterator[Row]:
    for task, watch in sorted(watches.items()):
        clients = {session.id: session.client for session in watch.census.sessions}
        for tensor in watch.census.tensors:
            yield {
                "task": task,
                "client": clients.get(tensor.session, ""),
                "variable": tensor.is_variable,
                "name": tensor.shared_name,
                "dtype": tensor.dtype,
                "shape": list(tensor.shape),
                "bytes": tensor.nbytes,
            }


def _barrier(barrier: pb.CoordinatorInfo.Barrier) -> Row:
    return {
        "description": barrier.description,
        "arrived": len(barrier.arrived),
        "missing": len(barrier.missing),
        "awaited": barrier.missing[:_SHOWN_TASKS],
        "age": barrier.age_seconds,
    }


def _errors(task: str, watch: Watch) -> list[Row]:
    return [
        _error(task, report.error, watch.answered - report.age_seconds)
        | {"op": report.op, "client": report.client, "count": report.count}
        for report in (watch.report.errors if watch.report else ())
    ]


def _error(task: str, error: Error, when: float) -> Row:
    return {"task": task, "kind": error.kind, "message": error.message, "time": when, "count": 1}
