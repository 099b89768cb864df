"""Asking one worker process how it is doing, again and again."""

from __future__ import annotations

import asyncio
import collections
import functools
import heapq
import itertools
import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import grpc

from farhand_coordination.members import Member
from farhand_core.errors import FarhandError
from farhand_core.net import transport
from farhand_core.net.addresses import Address
from farhand_protos.v1.insight_pb2 import InspectRequest
from farhand_protos.v1.worker_pb2 import WorkerReport
from farhand_protos.v1.worker_pb2_grpc import WorkerStub

_TENSORS = 30  # more than the page shows, since tiles that are small here may add up
SOURCES = 10
_BUSY_SECONDS = 2.0
_RECENT_SAMPLES = 60
# Going through a worker's tensors holds up its ops, by about this much for each.
_SECONDS_PER_TENSOR = 3e-6
_CENSUS_SHARE = 0.01


class Rates(NamedTuple):
    """For each second."""

    ops: float = 0.0
    received: float = 0.0
    sent: float = 0.0
    to_peers: float = 0.0


class Source(NamedTuple):
    """A worker that has sent tensors to this one: the bytes for each second, and so far."""

    rate: float
    nbytes: int
    task: str


class Watch:
    """Follows one incarnation of a worker.

    Attributes:
        report: Its latest answer.
        answered: When that came.
        census: Its latest answer with tensors, less those freed since. It is asked for one only
            while someone looks, and has none otherwise.
        sources: The busiest.
        problem: Why it can't be asked, if it can't.
    """

    def __init__(self, member: Member, dialer: transport.Dialer) -> None:
        self.report: WorkerReport | None = None
        self.answered = 0.0
        self.census: WorkerReport | None = None
        self.problem: str | None = None
        self.recent: collections.deque[Rates] = collections.deque(maxlen=_RECENT_SAMPLES)
        self.sources: list[Source] = []
        self._member = member
        self._dialer = dialer
        self._asked: float | None = None
        self._next_census = 0.0

    @property
    def is_busy(self) -> bool:
        """Tells whether it answers pings but not calls, as when a kernel holds the GIL."""
        return self._asked is not None and time.monotonic() - self._asked > _BUSY_SECONDS

    @property
    def rates(self) -> Rates:
        return self.recent[-1] if self.recent and not (self.problem or self.is_busy) else Rates()

    async def run(
        self, interval: Callable[[], float], on_show: Callable[[], Collection[int] | None]
    ) -> None:
        """`on_show` gives the ids of the tensors on the page, or `None` if nobody looks."""
        addresses = filter(None, (self._member.address, self._member.external_address))
        for address in itertools.cycle(addresses):
            try:
                dialer = self._dialer.towards(address)
                credentials, metadata = dialer.credentials(address), dialer.metadata(address)
            except FarhandError as error:  # the token's file or a certificate's can't be read
                self.problem = str(error)
            else:
                channel = transport.open_channel(grpc.aio, address, credentials, dialer.options())
                inspect = functools.partial(WorkerStub(channel).Inspect, metadata=metadata)
                async with channel:
                    while await self._ask(inspect, address, on_show()):
                        await asyncio.sleep(interval())
            await asyncio.sleep(interval())

    async def _ask(self, inspect: Any, address: Address, shown: Collection[int] | None) -> bool:
        """Returns whether it answered. The call needs no deadline, since pings find a dead peer."""
        self._asked = time.monotonic()
        if shown is None:
            self.census, request = None, InspectRequest()
        elif self.census is None or self._asked >= self._next_census:
            request = InspectRequest(tensors=_TENSORS, ids=shown)
        else:
            request = InspectRequest(ids=[tensor.id for tensor in self.census.tensors])
        try:
            report: WorkerReport = await inspect(request)
        except grpc.RpcError as error:
            self.problem = str(transport.explain(error, address))
            return False
        finally:
            self._asked = None
        if report.info.incarnation != self._member.incarnation:
            self.problem = f"another process answers at {address}"
            return False
        now = time.monotonic()
        if self.report is not None:
            seconds, before = now - self.answered, self.report.bytes_from
            changes = zip(_counters(report), _counters(self.report), strict=True)
            self.recent.append(Rates(*((a - b) / seconds for a, b in changes)))
            sources = report.bytes_from.items()
            self.sources = heapq.nlargest(
                SOURCES, [Source((n - before.get(x, 0)) / seconds, n, x) for x, n in sources if n]
            )
        if request.tensors:
            self.census = report
            self._next_census = now + report.info.live_tensors * _SECONDS_PER_TENSOR / _CENSUS_SHARE
        elif self.census is not None:
            kept = [x for x in self.census.tensors if x.shared_name or x.id not in report.freed]
            del self.census.tensors[:]
            self.census.tensors.extend(kept)
        self.report, self.answered, self.problem = report, now, None
        return True


def _counters(report: WorkerReport) -> tuple[int, ...]:
    info = report.info
    return info.ops_executed, report.bytes_received, report.bytes_sent, info.bytes_to_peers
