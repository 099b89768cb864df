"""Keeps a watch on every live worker, and sums up the cluster for the page."""

from __future__ import annotations

import asyncio
import collections
import math
import time
from collections.abc import Awaitable, Callable, Collection
from typing import NamedTuple

from farhand_coordination import members
from farhand_coordination.dashboard import rows
from farhand_coordination.dashboard.rows import Row
from farhand_coordination.dashboard.watch import Rates, Watch
from farhand_core.net.transport import Dialer
from farhand_protos.v1 import coordination_pb2 as pb

_HISTORY_SECONDS = 300
_VIEWED_SECONDS = 10.0
_CALLS_PER_SECOND = 100  # over all workers, so that a large cluster's coordinator stays responsive
_PAST_WORKERS = 256


class _Process(NamedTuple):
    task: str
    incarnation: int


class Monitor:
    def __init__(self, survey: Callable[[], Awaitable[pb.CoordinatorInfo]], dialer: Dialer) -> None:
        self._survey = survey
        self._dialer = dialer
        self._watches: dict[_Process, tuple[Watch, asyncio.Task[None]]] = {}
        self._history: collections.deque[tuple[float, Rates]] = collections.deque()
        # Processes that are gone still have their errors and recoveries to show.
        self._past: dict[_Process, Watch] = {}
        self._viewed = -math.inf
        self._shown: Collection[int] = ()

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
        date = time.time()
        watches = {process.task: watch for process, (watch, _) in self._watches.items()}
        answering = {task: watch for task, watch in sorted(watches.items()) if not watch.problem}
        every = {**self._past, **{process: watch for process, (watch, _) in self._watches.items()}}
        witnesses = [(process.task, watch) for process, watch in every.items()]
        tensors = rows.tensors(answering)
        self._shown = [tensor["id"] for tensor in tensors]
        return {
            "leading": info.leading,
            "leader": info.leader,
            "obstacle": info.obstacle,
            "now": now,
            "date": date,  # the clock of the events, which outlive this process
            # Often enough that a loss, which takes half of the timeout, shows within all of it.
            "poll": min(self._interval(), max(0.1, self._dialer.heartbeat_timeout / 4)),
            "history": [{"time": when, **rates._asdict()} for when, rates in self._history],
            "tasks": [rows.task(member, watches.get(member.task)) for member in info.members],
            "sessions": rows.sessions(answering),
            "counting": any(x.census is None and not x.is_busy for x in answering.values()),
            "tensors": tensors,
            "traffic": rows.traffic(answering),
            "published": rows.published(answering),
            "barriers": list(map(rows.barrier, info.barriers)),
            "events": rows.events(info.events, witnesses, date - now),
            "errors": rows.errors(witnesses),
        }

    def _interval(self) -> float:
        return max(1.0, len(self._watches) / _CALLS_PER_SECOND)

    def _on_show(self) -> Collection[int] | None:
        return self._shown if time.monotonic() - self._viewed < _VIEWED_SECONDS else None

    def _follow(self, info: pb.CoordinatorInfo) -> None:
        processes = {_Process(member.task, member.incarnation): member for member in info.members}
        workers = {p for p, m in processes.items() if m.state == pb.Member.ALIVE and m.address}
        for process in self._watches.keys() - workers:
            watch, task = self._watches.pop(process)
            task.cancel()
            if watch.report and (watch.report.errors or watch.report.recoveries):
                self._past[process] = watch
                if len(self._past) > _PAST_WORKERS:
                    del self._past[next(iter(self._past))]
        for process in workers - self._watches.keys():
            watch = Watch(members.from_proto(processes[process]), self._dialer)
            task = asyncio.create_task(watch.run(self._interval, self._on_show))
            self._watches[process] = watch, task

    def _sample(self) -> None:
        now = time.monotonic()
        rates = [watch.rates for watch, _ in self._watches.values()]
        self._history.append((now, Rates(*map(sum, zip(*rates, strict=True)))))
        while self._history[0][0] < now - _HISTORY_SECONDS:
            self._history.popleft()
