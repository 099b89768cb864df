"""Gathering the timelines of this process's threads and of its workers, on one clock."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from queue import Empty
from typing import Any, NamedTuple

from farhand._base.call_sites import call_site
from farhand._cluster.session import Session
from farhand._remote.connections import linking
from farhand._remote.ids import new_id
from farhand._remote.link import Link
from farhand._runtime import scope
from farhand_core.timeline import MAX_SPANS, WAIT, Span, Stopwatch, Timeline, clock, timing
from farhand_protos.v1 import insight_pb2
from farhand_protos.v1 import worker_pb2 as pb

Profile = insight_pb2.Profile

_CLOCK_READINGS = 8
_HURRIED_SECONDS = 2.0  # how long to wait for workers after an exception


@dataclass
class Track:
    """One thread's timeline. A worker's has its task as `process`, and the client's has `None`."""

    process: str | None
    thread: str
    timeline: Timeline


class _Moment(NamedTuple):
    """One instant, by both clocks."""

    there: int
    here: int


class _Gone(Exception):
    """The link has ended, and the worker's timeline with it."""


class Recording:
    """Observes the `timing` and `linking` hooks for the length of its `with` block.

    Attributes:
        gaps: A sentence for each thing that is missing from `tracks`.
    """

    def __init__(self) -> None:
        self.tracks: list[Track] = []
        self.gaps: list[str] = []
        self.start = self.end = clock()
        self._threads = threading.local()
        self._started: dict[Link, _Moment] = {}
        self._attachments: dict[Link, object] = {}  # a recovery starts a new one, untimed
        self._pid = os.getpid()
        self._is_over = False

    def __enter__(self) -> None:
        try:
            for session in scope.sessions.copy():
                if isinstance(session, Session):
                    for link in session._links():
                        self.follow(link)
        except BaseException:
            self._abandon()
            raise
        self.start = clock()
        linking.attach(self)
        timing.attach(self._start_span)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        timing.detach(self._start_span)
        linking.detach(self)
        try:
            self._collect(list(self._started), is_hurried=kind is not None)
        finally:
            self.end = clock()
            self._abandon()
        if any(_has_overflowed(track.timeline) for track in self.tracks):
            self.gaps.append(
                f"The timeline has each thread's first {MAX_SPANS:,} spans. The tables count all."
            )

    def _start_span(self, kind: str, name: str, detail: str) -> Callable[[Any], None]:
        site, start = call_site(0), clock()

        def stop(results: Any) -> None:
            last = (results[-1] if results else None) if isinstance(results, tuple) else results
            id, spec = getattr(last, "id", 0), getattr(last, "outline", last)
            self._timeline().add(kind, name, site, start, id, spec, detail)

        return stop

    def _timeline(self) -> Timeline:
        """Returns the calling thread's."""
        timeline: Timeline | None = getattr(self._threads, "timeline", None)
        if timeline is None:
            timeline = self._threads.timeline = Timeline()
            self.tracks.append(Track(None, threading.current_thread().name, timeline))
        return timeline

    def follow(self, link: Link) -> None:
        """Has a worker time its part, once it has run what was queued before."""
        with contextlib.suppress(_Gone):
            self._attachments[link] = link.attachment
            self._started[link] = _compare_clocks(link, math.inf)
            _ask(link, Profile.ACTION_START, math.inf)
        if self._is_over:  # another thread ended the profile while this one was connecting
            _discard(link)

    def leave(self, links: Collection[Link], *, is_hurried: bool) -> None:
        """Collects from the workers of a session that is about to close."""
        with Stopwatch(WAIT, "close"):
            self._collect([x for x in self._started.copy() if x in links], is_hurried=is_hurried)

    def _collect(self, links: list[Link], *, is_hurried: bool) -> None:
        if os.getpid() != self._pid:
            return
        deadline = time.monotonic() + (_HURRIED_SECONDS if is_hurried else math.inf)
        for link in links:
            task = link.task
            try:
                timeline = _fetch_timeline(link, self._started[link], deadline)
                if link.attachment is not self._attachments.pop(link):
                    raise _Gone
            except _Gone:
                self.gaps.append(f"{task} was lost or disconnected, and its timings with it.")
            except Empty:
                self.gaps.append(f"{task} was still at work, so its timings are missing.")
                _discard(link)
            else:
                self.tracks.append(Track(task, "executor", timeline))
            del self._started[link]

    def _abandon(self) -> None:
        self._is_over = True
        while self._started and os.getpid() == self._pid:
            _discard(self._started.popitem()[0])


def _has_overflowed(timeline: Timeline) -> bool:
    return sum(count for count, _ in timeline.totals.values()) > MAX_SPANS


def _discard(link: Link) -> None:
    if link.failure is None:
        link.submit(pb.Command(profile=Profile(action=Profile.ACTION_DISCARD)), urgent=True)


def _ask(link: Link, action: Profile.Action.ValueType, deadline: float) -> insight_pb2.Timeline:
    if link.failure is not None:  # a request would be reported as work that was lost
        raise _Gone
    command = Profile(request=new_id(), action=action)
    result = link.request(command.request, pb.Command(profile=command))(deadline)
    if result is None:
        raise _Gone
    return result.timeline


def _compare_clocks(link: Link, deadline: float) -> _Moment:
    """Takes the quickest of several round trips, whose middle is off by at most half of it."""
    readings = []
    for _ in range(_CLOCK_READINGS):
        sent = clock()
        there = _ask(link, Profile.ACTION_CLOCK, deadline).now
        trip = clock() - sent
        readings.append((trip, _Moment(there, sent + trip // 2)))
    return min(readings)[1]


def _fetch_timeline(link: Link, first: _Moment, deadline: float) -> Timeline:
    last = _compare_clocks(link, deadline)
    pace = (last.here - first.here) / (last.there - first.there)  # clocks drift

    def here(there: int) -> int:
        return first.here + round((there - first.there) * pace)

    timeline = Timeline()
    while True:
        part = _ask(link, Profile.ACTION_COLLECT, deadline)
        timeline.spans += [
            Span(s.kind, s.name, s.site, here(s.start), here(s.end), s.id, s.detail)
            for s in part.spans
        ]
        for total in part.totals:
            timeline.totals[total.kind, total.name, total.site] = [total.count, total.nanoseconds]
            timeline.sent[total.kind, total.name, total.site] = total.nbytes
        if not part.has_more:
            timeline.peak = part.peak_bytes, part.peak_site
            return timeline
