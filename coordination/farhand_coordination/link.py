"""An agent's connection: one stream at a time, to whichever coordinator leads.

Only the link's own thread touches gRPC while calls are made. Callers wait on plain queues, which
Ctrl-C can interrupt at any point without leaving a lock held.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

import grpc

from farhand_coordination.members import MemberView
from farhand_core import errors, transport
from farhand_core.addresses import Address
from farhand_core.errors import (
    CancelledError,
    FailedPreconditionError,
    FarhandError,
    InvalidArgumentError,
    UnavailableError,
)
from farhand_core.names import TaskName
from farhand_protos.v1 import coordination_pb2 as pb
from farhand_protos.v1 import coordination_pb2_grpc

T = TypeVar("T")
Refusal = pb.CoordinatorMessage.Refusal
Outbox = SimpleQueue[pb.AgentMessage | None]

_GOODBYE_SECONDS = 0.5
_FIRST_PAUSE_SECONDS = 0.02
# A signal that lands on another thread doesn't wake the main one, so waits are cut into slices.
_SLICE_SECONDS = 0.2


class _Call(NamedTuple):
    request: pb.AgentCall
    deadline: float
    answer: SimpleQueue[pb.CallResult | FarhandError]

    def message(self) -> pb.AgentMessage:
        message = pb.AgentMessage(call=self.request)
        if message.call.arrive.HasField("timeout"):
            message.call.arrive.timeout = max(0.0, self.deadline - time.monotonic())
        return message


class Link:
    """Keeps an agent attached, and repeats its unanswered calls on each new stream.

    `on_change` is called when the members may have changed or the link has ended, and
    `on_superseded` when another incarnation takes the task. Both run on the link's thread.
    """

    def __init__(
        self,
        target: str,
        dialer: transport.Dialer,
        member: pb.Member | None,
        *,
        on_change: Callable[[], None],
        on_superseded: Callable[[], None],
    ) -> None:
        if not isinstance(target, str):
            raise InvalidArgumentError(f"a coordinator's address is 'host:port', not {target!r}")
        self._addresses = [Address.parse(each) for each in target.split(",")]
        self._dialer = dialer
        self._on_change = on_change
        self._on_superseded = on_superseded
        self._hello = pb.AgentMessage.Hello(agent=secrets.randbits(64), member=member)
        self.view = MemberView()
        self.expected_tasks: list[TaskName] = []
        self.ended: FarhandError | None = None

        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._calls: dict[int, _Call] = {}
        self._stream: Any = None
        self._outbox: Outbox = SimpleQueue()
        self._attached = False
        self._ever_attached = False
        self._problems = {a: f"can't reach {a}: no answer in time" for a in self._addresses}
        self._first_answer: SimpleQueue[FarhandError | bool] = SimpleQueue()
        self._wake: SimpleQueue[bool] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="farhand-agent", daemon=True)

    @property
    def heartbeat_timeout(self) -> float:
        return self._dialer.heartbeat_timeout

    def outage(self) -> str | None:
        """Returns what is wrong with each address, unless a coordinator is attached."""
        return None if self._attached else "; ".join(self._problems.values())

    def register_with(self, news: pb.Member) -> None:
        """Adds to what later streams register, for a coordinator that has lost its state."""
        with self._lock:
            if not self._hello.member.HasField("error"):
                self._hello.member.MergeFrom(news)

    def check_unstarted(self) -> None:
        self.check_open()
        if self._thread.ident is not None:
            raise FailedPreconditionError("the coordination agent has already been started")

    def start(self, deadline: float) -> None:
        self._thread.start()
        answer = take(self._first_answer, deadline)
        if answer is None:
            raise UnavailableError(f"no coordinator answered: {'; '.join(self._problems.values())}")
        if isinstance(answer, FarhandError):
            raise answer

    def check_open(self) -> None:
        if self.ended is not None:
            raise errors.translate(self.ended)

    def call(self, request: pb.AgentCall, deadline: float, grace: float) -> pb.CallResult | None:
        """Returns the result, or `None` if there is none by `grace` seconds after the deadline."""
        if self._thread.ident is None:
            self.check_open()
            raise FailedPreconditionError("the coordination agent has not been started")
        call = _Call(request, deadline, SimpleQueue())
        try:
            with self._lock:
                self.check_open()
                request.number = next(self._numbers)
                request.unanswered.extend(self._calls)
                self._calls[request.number] = call
                if self._attached:
                    self._outbox.put(call.message())
            answer = take(call.answer, deadline + grace)
        finally:
            with self._lock:
                if self._calls.pop(request.number, None) and self._attached:
                    self._outbox.put(pb.AgentMessage(abandon=request.number))
        if isinstance(answer, FarhandError):
            raise errors.translate(answer)
        if answer is not None and answer.HasField("error"):
            raise errors.from_proto(answer.error)
        return answer

    def close(self) -> None:
        self._end(
            FailedPreconditionError("the coordination agent is closed"),
            for_waiters=CancelledError("the coordination agent was closed during the call"),
        )
        if not self._thread.is_alive():
            return
        if self._attached:
            self._thread.join(_GOODBYE_SECONDS)
        if (stream := self._stream) is not None:
            stream.cancel()
        self._thread.join()

    def _end(self, reason: FarhandError, for_waiters: FarhandError | None = None) -> None:
        with self._lock:
            self.ended = self.ended or reason
            self._outbox.put(pb.AgentMessage(leave=pb.AgentMessage.Leave()))
            self._outbox.put(None)
            for call in self._calls.values():
                call.answer.put(for_waiters or reason)
            self._calls.clear()
        self._first_answer.put(for_waiters or reason)
        self._wake.put(True)
        self._on_change()

    # The link's thread

    def _run(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        try:
            while self.ended is None:
                for address in self._addresses:
                    if self.ended is None and self._visit(address):
                        pause = _FIRST_PAUSE_SECONDS
                # The jitter keeps a whole cluster from knocking at the same moment.
                take(self._wake, time.monotonic() + pause * random.uniform(0.5, 1))
                pause = min(pause * 1.5, 0.5, self.heartbeat_timeout / 8)
        except Exception as error:
            self._end(errors.translate(error))

    def _visit(self, address: Address) -> bool:
        """Stays with one coordinator for as long as it serves. Tells whether it did at all."""
        served = False
        try:
            with self._open_stream(address) as stream:
                for message in stream:
                    if message.HasField("refusal"):
                        break
                    served = True
                    self._receive(message)
                else:
                    self._problems[address] = f"{address} ended the stream"
                    return served
        except grpc.RpcError as error:
            self._note_failure(address, error)
            return served
        return self._refused(address, message.refusal) or served

    @contextlib.contextmanager
    def _open_stream(self, address: Address) -> Iterator[Iterator[pb.CoordinatorMessage]]:
        outbox: Outbox = SimpleQueue()
        self._hello.heartbeat_timeout = self.heartbeat_timeout
        outbox.put(pb.AgentMessage(hello=self._hello))
        with contextlib.ExitStack() as cleanup:
            channel = cleanup.enter_context(self._dialer.channel(address))
            cleanup.callback(outbox.put, None)
            cleanup.callback(self._detach)
            stream = coordination_pb2_grpc.CoordinatorStub(channel).Attach(
                iter(outbox.get, None), metadata=self._dialer.metadata(address)
            )
            cleanup.callback(stream.cancel)
            with self._lock:
                self._stream, self._outbox = stream, outbox
            if self.ended is not None:
                stream.cancel()
            with self._patience(stream):
                first = list(itertools.islice(stream, 1))
            yield itertools.chain(first, stream)

    @contextlib.contextmanager
    def _patience(self, stream: Any) -> Iterator[None]:
        """Gives up early on a silent address when there are others, one of which may lead."""
        if len(self._addresses) == 1:
            yield
            return
        timer = threading.Timer(max(1.0, self.heartbeat_timeout / 4), stream.cancel)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def _detach(self) -> None:
        with self._lock:
            self._attached = False
            self._stream = None

    def _receive(self, message: pb.CoordinatorMessage) -> None:
        match message.WhichOneof("kind"):
            case "reply":
                with self._lock:
                    call = self._calls.pop(message.reply.number, None)
                if call is not None:
                    call.answer.put(message.reply.result)
            case "members":
                self.view.apply(message.members)
                self._on_change()
            case "welcome":
                self._welcomed(message.welcome)

    def _welcomed(self, welcome: pb.CoordinatorMessage.Welcome) -> None:
        self._hello.joined = welcome.joined
        self.expected_tasks = [TaskName.parse(task) for task in welcome.expected_tasks]
        self.view.apply(welcome.members)
        with self._lock:
            self._attached = True
            for call in self._calls.values():
                self._outbox.put(call.message())
        if not self._ever_attached:
            self._ever_attached = True
            self._first_answer.put(True)
        self._on_change()

    def _refused(self, address: Address, refusal: Refusal) -> bool:
        if refusal.reason == Refusal.RETUNE and refusal.heartbeat_timeout != self.heartbeat_timeout:
            timeout = refusal.heartbeat_timeout
            self._dialer = dataclasses.replace(self._dialer, heartbeat_timeout=timeout)
            return self._visit(address)
        if refusal.reason == Refusal.STANDBY:
            self._problems[address] = f"{address} is a standby, not the leader"
            return False
        error = errors.from_proto(refusal.error)
        self._problems[address] = f"{address} refused: {error}"
        if refusal.reason == Refusal.SUPERSEDED and self.ended is None:
            self._on_superseded()
            self._end(error)
        elif not self._ever_attached:
            self._end(error)
        return False

    def _note_failure(self, address: Address, error: grpc.RpcError) -> None:
        code = error.code()
        problem = transport.explain(error, address)
        silent = code is grpc.StatusCode.CANCELLED
        self._problems[address] = f"can't reach {address}: no answer" if silent else str(problem)
        # Waiting won't mend a wrong token or port. Once attached, though, the agent outlasts a
        # coordinator that was restarted with the wrong flags.
        is_mistake = code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.UNIMPLEMENTED)
        if is_mistake and not self._ever_attached:
            self._end(problem)


def take(queue: SimpleQueue[T], deadline: float) -> T | None:
    """Returns the next item, or `None` at the deadline."""
    on_main = threading.current_thread() is threading.main_thread()
    longest = _SLICE_SECONDS if on_main else 3600.0
    while True:
        remaining = deadline - time.monotonic()
        try:
            return queue.get(timeout=max(0.0, min(remaining, longest)))
        except Empty:
            if remaining <= longest:
                return None
