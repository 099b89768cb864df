"""Asking one worker process how it is doing, again and again."""

from __future__ import annotations

import asyncio
import collections
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import grpc

from farhand_coordination.members import Member
from farhand_core.errors import FarhandError
from farhand_core.net import transport
from farhand_core.net.addresses import Address
from farhand_protos.v1.insight_pb2 import InspectRequest
from farhand_protos.v1.worker_pb2 import WorkerReport
from farhand_protos.v1.worker_pb2_grpc import WorkerStub

LARGEST_TENSORS = 10

_BUSY_SECONDS = 2.0
_RECENT_SAMPLES = 60
# Going through a worker's tensors holds up its ops, by about this much for each.
_SECONDS_PER_TENSOR = 1e-6
_CENSUS_SHARE = 0.01


class Rates(NamedTuple):
    """For each second."""

    ops: float = 0.0
    received: float = 0.0
    sent: float = 0.0


class Watch:
    """Follows one incarnation of a worker.

    Attributes:
        report: Its latest answer.
        answered: When that came.
        census: Its latest answer with tensors, which it is asked for only while someone looks.
        problem: Why it can't be asked, if it can't.
    """

    def __init__(self, member: Member, dialer: transport.Dialer) -> None:
        self.report: WorkerReport | None = None
        self.answered = 0.0
        self.census = WorkerReport()
        self.problem: str | None = None
        self.recent: collections.deque[Rates] = collections.deque(maxlen=_RECENT_SAMPLES)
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

    async def run(self, interval: Callable[[], float], is_viewed: Callable[[], bool]) -> None:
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
                    while await self._ask(inspect, address, is_viewed()):
                        await asyncio.sleep(interval())
            await asyncio.sleep(interval())

    async def _ask(self, inspect: Any, address: Address, is_viewed: bool) -> bool:
        """Returns whether it answered. The call needs no deadline, since pings find a dead peer."""
        self._asked = time.monotonic()
        with_tensors = is_viewed and self._asked >= self._next_census
        request = InspectRequest(tensors=LARGEST_TENSORS if with_tensors else 0)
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
            changes = zip(_counters(report), _counters(self.report), strict=True)
            self.recent.append(Rates(*((a - b) / (now - self.answered) for a, b in changes)))
        if with_tensors:
            self.census = report
            self._next_census = now + report.info.live_tensors * _SECONDS_PER_TENSOR / _CENSUS_SHARE
        self.report, self.answered, self.problem = report, now, None
        return True


def _counters(report: WorkerReport) -> tuple[int, int, int]:
    return report.info.ops_executed, report.bytes_received, report.bytes_sent
