"""The gRPC shell: it feeds events to the state machine, and carries out its instructions."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from farhand_coordination.machines.coordinator import Coordinator, Refusal
from farhand_coordination.machines.instructions import HangUp, Instruction, Log, Save, Send
from farhand_coordination.stores import Store
from farhand_core import errors
from farhand_core.daemon.sparing import refusals
from farhand_core.names import TaskName
from farhand_core.net import auth, descriptors
from farhand_protos.v1 import coordination_pb2 as pb

Context = grpc.aio.ServicerContext[pb.AgentMessage, pb.CoordinatorMessage]

_log = logging.getLogger("farhand.coordinator")

_TICK_SECONDS = 0.05
_LONGEST_TICK_SECONDS = 0.5


class Term:
    """Serves agents for as long as this coordinator leads."""

    def __init__(
        self,
        store: Store,
        records: Mapping[str, bytes],
        heartbeat_timeout: float,
        expected: Sequence[TaskName],
    ) -> None:
        self.is_over = False
        self._store = store
        self._last_tick = time.monotonic()
        self._elapsed = 0.0
        self._machine = Coordinator(
            records,
            self._now(),
            heartbeat_timeout=heartbeat_timeout,
            first_version=time.time_ns() // 1000,
            expected=expected,
            calendar=time.time,
        )
        self._streams = itertools.count()
        self._outboxes: dict[int, asyncio.Queue[pb.CoordinatorMessage | None]] = {}
        self._backlog: list[Instruction] = []
        self._has_backlog = asyncio.Event()

    async def run(self) -> None:
        """Runs until cancelled, or until the store raises. Then it hangs up on every agent."""
        try:
            await first_of(self._carry_out(), self._keep_time(), self._store.keep_leading())
        finally:
            self.is_over = True
            for outbox in self._outboxes.values():
                outbox.put_nowait(None)

    async def attach(self, requests: AsyncIterator[pb.AgentMessage], context: Context) -> None:
        stream = next(self._streams)
        outbox = self._outboxes[stream] = asyncio.Queue()

        async def listen() -> None:
            try:
                async for request in requests:
                    self._submit(self._machine.receive(stream, request, self._now()))
            except DecodeError:
                context.set_code(grpc.StatusCode.INVALID_ARGUMENT)
                context.set_details("a message on the stream is not an AgentMessage")
            # The agent has no more to say, but what it is owed still goes out first.
            self._submit([*self._machine.disconnect(stream, self._now()), HangUp(stream)])
            await asyncio.Event().wait()

        async def speak() -> None:
            # A write fails when the agent has gone, which is no fault of the coordinator's.
            with contextlib.suppress(grpc.aio.BaseError):
                while (message := await outbox.get()) is not None:
                    await context.write(message)

        try:
            await first_of(listen(), speak())
        finally:
            del self._outboxes[stream]
            self._submit(self._machine.disconnect(stream, self._now()))

    def survey(self) -> pb.CoordinatorInfo:
        return self._machine.survey(self._now())

    def _submit(self, instructions: list[Instruction]) -> None:
        if instructions:
            self._backlog += instructions
            self._has_backlog.set()

    async def _carry_out(self) -> None:
        """Commits in groups: whatever piles up during one commit shares the next."""
        while True:
            await self._has_backlog.wait()
            self._has_backlog.clear()
            batch, self._backlog = self._backlog, []
            await self._store.commit([each for each in batch if isinstance(each, Save)])
            for each in batch:
                if isinstance(each, Log):
                    _log.info("%s", each.text)
                elif not isinstance(each, Save) and (outbox := self._outboxes.get(each.stream)):
                    # One that finds its name held may only be a restart, which will ask again.
                    refusal = each.message.refusal if isinstance(each, Send) else None
                    if refusal and refusal.error.message and not refusal.HasField("holder"):
                        refusals.warning("refused an agent: %r", refusal.error.message[:500])
                    outbox.put_nowait(each.message if isinstance(each, Send) else None)

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._elapsed, self._last_tick = self._now(), time.monotonic()
            self._submit(self._machine.tick(self._elapsed))

    def _now(self) -> float:
        """Leaves out time for which this process was frozen: agents aren't to blame for it."""
        return self._elapsed + min(time.monotonic() - self._last_tick, _LONGEST_TICK_SECONDS)


class Service:
    """Hands each stream to the current term, or turns it away while another coordinator leads."""

    def __init__(self, store: Store) -> None:
        self.term: Term | None = None
        self._store = store

    async def Attach(self, requests: AsyncIterator[pb.AgentMessage], context: Context) -> None:
        if self.term is None or self.term.is_over:
            reason, problem = Refusal.STANDBY, self._store.obstacle
        elif descriptors.are_scarce():
            reason, problem = Refusal.INVALID, errors.LimitExceededError(descriptors.shortage())
        else:
            return await self.term.attach(requests, context)
        refusal = Refusal(reason=reason, error=errors.to_proto(problem) if problem else None)
        await context.write(pb.CoordinatorMessage(refusal=refusal))

    async def Survey(self, request: object = None, context: object = None) -> pb.CoordinatorInfo:
        if self.term is None or self.term.is_over:
            store = self._store
            return pb.CoordinatorInfo(obstacle=str(store.obstacle or ""), leader=store.leader)
        return self.term.survey()


class TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, token: str | None) -> None:
        self._token = token

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if auth.admits(self._token, handler_call_details):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(requests: object, context: Any) -> None:
    refusals.warning("refused a call from %s, which lacks the token", context.peer())
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, auth.REFUSAL)


async def first_of(*work: Awaitable[object]) -> None:
    """Runs all of `work` until one part returns or raises, and cancels the rest."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
