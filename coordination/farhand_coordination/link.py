"""An agent's connection: one stream at a time, to whichever coordinator leads.

Callers never touch gRPC and take no locks. They use only single dict and queue operations, so
Ctrl-C, or a signal handler that calls the agent, can land anywhere. Where two threads could miss
each other, each writes its own part before it reads the other's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import grpc

from farhand_coordination.claims import Claim
from farhand_coordination.members import MemberView
from farhand_core import errors
from farhand_core.names import TaskName
from farhand_core.net import transport, versions
from farhand_core.net.addresses import Address
from farhand_core.net.waits import Queue, wait_for
from farhand_protos.v1 import coordination_pb2 as pb
from farhand_protos.v1 import coordination_pb2_grpc

T = TypeVar("T")
Refusal = pb.CoordinatorMessage.Refusal
# The number of a call to send, a message to send as it is, or `None` for the end.
Outbox = SimpleQueue[int | pb.AgentMessage | None]

_log = logging.getLogger("farhand.agent")

_COUNTERS_REMEMBERED = 1000
_HANDSHAKE_MS_PER_RIVAL = 30

# gRPC would answer each message with a ping, to size its buffers for bulk data. A coordinator's
# messages are few and small, so that doubles the packets for nothing.
NO_BANDWIDTH_PROBES = ("grpc.http2.bdp_probe", 0)


@dataclasses.dataclass(frozen=True)
class _Dialer(transport.Dialer):
    rivals: int = 0  # the agents whose handshakes may be ahead of this one's

    def options(self) -> transport.Options:
        """A handshake that is given up has cost as much as one that is finished."""
        options, allowed = dict(super().options()), "grpc.min_reconnect_backoff_ms"
        options[allowed] = max(int(options[allowed]), _HANDSHAKE_MS_PER_RIVAL * self.rivals)
        return [*options.items(), NO_BANDWIDTH_PROBES]


@dataclasses.dataclass
class _Call:
    request: pb.AgentCall
    deadline: float
    answer: Queue[pb.CallResult | errors.FarhandError]
    sent_through: Outbox | None = None


class Link:
    """Keeps an agent attached, and repeats its unanswered calls on each new stream.

    `on_change` is called when the members may have changed or the link has ended, and
    `on_superseded` when another incarnation has taken the task. `on_refusal` is told why when
    the coordinator starts to turn this agent away, and `None` when that is over. None may block.
    """

    def __init__(
        self,
        target: str,
        dialer: transport.Dialer,
        member: pb.Member | None,
        claim: Claim,
        *,
        on_change: Callable[[], None],
        on_superseded: Callable[[], None],
        on_refusal: Callable[[str | None], object],
    ) -> None:
        if not isinstance(target, str):
            raise errors.InvalidArgumentError(
                f"a coordinator's address is 'host:port', not {target!r}"
            )
        self.addresses = [Address.parse(each) for each in target.split(",")]
        self._dialer = _Dialer(**vars(dialer))
        self._on_change = on_change
        self._on_superseded = on_superseded
        self._on_refusal = on_refusal
        self._refusal: str | None = None
        self._hello = pb.AgentMessage.Hello(
            agent=secrets.randbits(64), member=member, version=versions.OWN
        )
        self.coordinator_version = versions.OWN
        self.claim = claim
        claim.add_to(self._hello)
        self._counters: set[str] = set()  # the keys incremented, in case their state is lost
        self.task = TaskName.parse(member.task) if member else None
        self.view = MemberView()
        self.expected_tasks: list[TaskName] = []

        self._numbers = itertools.count(1)
        self._calls: dict[int, _Call] = {}
        self._stream: Any = None
        self._outbox: Outbox | None = None  # Set while attached.
        self._ever_attached = False
        self._problems = {a: f"can't reach {a}: no answer in time" for a in self.addresses}
        self._ended: errors.FarhandError | None = None
        self._first_answer: SimpleQueue[errors.FarhandError | bool] = SimpleQueue()
        self._wake: SimpleQueue[bool] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="farhand-agent", daemon=True)

    @property
    def heartbeat_timeout(self) -> float:
        return self._dialer.heartbeat_timeout

    def outage(self) -> str | None:
        """Returns what is wrong with each address, unless a coordinator is attached."""
        return "; ".join(self._problems.values()) if self._outbox is None else None

    def register_with(self, news: pb.Member) -> None:
        """Adds to what later streams register, for a coordinator that has lost its state."""
        if not self._hello.member.HasField("error"):
            self._hello.member.MergeFrom(news)

    def check_open(self, *, waiting: bool = False) -> None:
        """Raises the reason why the link has ended. Closing cancels a call that was `waiting`."""
        if isinstance(self._ended, errors.CancelledError) and not waiting:
            raise errors.FailedPreconditionError("the coordination agent is closed")
        if self._ended is not None:
            raise errors.translate(self._ended)

    def check_unstarted(self) -> None:
        self.check_open()
        if self._thread.ident is not None:
            raise errors.FailedPreconditionError("the coordination agent has already been started")

    def start(self, timeout: float) -> None:
        self._thread.start()
        answer = take(self._first_answer, time.monotonic() + timeout)
        if answer is None:
            raise errors.UnavailableError(
                f"no coordinator answered: {'; '.join(self._problems.values())}. Is `farhand up` "
                f"or `farhand coordinator` running there? The timeout was {timeout:g} s"
            )
        if isinstance(answer, errors.FarhandError):
            raise errors.translate(answer)

    def call(
        self,
        request: pb.AgentCall,
        deadline: float,
        grace: float,
        reprieve: Callable[[], float] = lambda: 0.0,
    ) -> pb.CallResult | None:
        """Returns the result, or `None` if there is none by `grace` seconds after the deadline.

        `reprieve` is asked then, and returns how many more seconds the call may take.
        """
        call = _Call(request, deadline, Queue())
        number = request.number = next(self._numbers)
        if request.HasField("increment") and len(self._counters) < _COUNTERS_REMEMBERED:
            self._counters.add(request.increment.key)
        try:
            self._calls[number] = call
            self.check_open()
            if self._thread.ident is None:
                raise errors.FailedPreconditionError("the coordination agent has not been started")
            self._send(number)
            while (answer := take(call.answer, call.deadline + grace)) is None:
                if (seconds := reprieve()) <= 0:
                    break
                call.deadline = time.monotonic() + seconds
        finally:
            if self._calls.pop(number, None):
                self._send(pb.AgentMessage(abandon=number))
        if isinstance(answer, errors.FarhandError):
            raise errors.translate(answer)
        if answer is not None and answer.HasField("error"):
            raise errors.from_proto(answer.error)
        return answer

    def close(self, patience: float) -> None:
        self._end(errors.CancelledError("the coordination agent was closed during the call"))
        if not self._thread.is_alive() or self._thread is threading.current_thread():
            return
        if self._outbox is not None:
            self._thread.join(patience)
        if (stream := self._stream) is not None:
            stream.cancel()
        self._thread.join()

    def _send(self, item: int | pb.AgentMessage | None) -> None:
        if (outbox := self._outbox) is not None:
            outbox.put(item)

    def _end(self, reason: errors.FarhandError) -> None:
        self._ended = self._ended or reason
        self._send(pb.AgentMessage(leave=pb.AgentMessage.Leave()))
        self._send(None)
        for call in self._calls.copy().values():
            call.answer.put(self._ended)
        self._first_answer.put(self._ended)
        self._wake.put(True)
        self._on_change()

    def _requests(self, outbox: Outbox) -> Iterator[pb.AgentMessage]:
        """Yields one stream's messages, on a thread of gRPC's."""
        while (item := outbox.get()) is not None:
            if not isinstance(item, int):
                yield item
            elif (call := self._calls.get(item)) and call.sent_through is not outbox:
                call.sent_through = outbox
                message = pb.AgentMessage(call=call.request)
                message.call.unanswered.extend(n for n in self._calls.copy() if n < item)
                if message.call.arrive.HasField("timeout"):
                    message.call.arrive.timeout = max(0.0, call.deadline - time.monotonic())
                yield message

    # The link's thread

    def _run(self) -> None:
        began, failures = time.monotonic(), 0
        try:
            while self._ended is None:
                failures += 1
                for address in self.addresses:
                    if self._ended is None and self._visit(address):
                        began, failures = time.monotonic(), 0
                now, timeout = time.monotonic(), self.heartbeat_timeout
                longest = retry_pause(failures, now - began, len(self.view), timeout)
                # The jitter keeps a whole cluster from knocking at the same moment.
                take(self._wake, now + longest * random.uniform(0.5, 1))
        except Exception as error:
            self._end(errors.translate(error))

    def _visit(self, address: Address) -> bool:
        """Stays with one coordinator for as long as it serves. Tells whether it did at all."""
        served, refusal = False, None
        outbox: Outbox = SimpleQueue()
        try:
            with self._open_stream(address, outbox) as stream:
                for message in stream:
                    match message.WhichOneof("kind"):
                        case "reply":
                            if call := self._calls.pop(message.reply.number, None):
                                call.answer.put(message.reply.result)
                        case "members":
                            self.view.apply(message.members)
                            self._on_change()
                        case "welcome":
                            if not self._can_work_with(address, message.welcome):
                                return False
                            served = True
                            self._welcomed(address, message.welcome, outbox)
                        case "refusal":
                            refusal = message.refusal
                            break
        except grpc.RpcError as error:
            self._failed(address, error)
            return served
        if refusal is None:
            self._note(address, f"{address} ended the stream")
            return served
        return self._refused(address, refusal) or served

    @contextlib.contextmanager
    def _open_stream(
        self, address: Address, outbox: Outbox
    ) -> Iterator[Iterator[pb.CoordinatorMessage]]:
        self._hello.heartbeat_timeout = self.heartbeat_timeout
        self._hello.counters[:] = self._counters.copy()
        outbox.put(pb.AgentMessage(hello=self._hello))
        # Among several coordinators, one that is slow to answer may be frozen, and no longer lead.
        rivals = len(self.view) if len(self.addresses) == 1 else 0
        dialer = dataclasses.replace(self._dialer, rivals=rivals).towards(address)
        with dialer.channel(address) as channel:
            stream = self._stream = coordination_pb2_grpc.CoordinatorStub(channel).Attach(
                self._requests(outbox), metadata=dialer.metadata(address)
            )
            try:
                if self._ended is not None:
                    stream.cancel()
                yield stream
            finally:
                self._stream = self._outbox = None
                stream.cancel()
                outbox.put(None)

    def _can_work_with(self, address: Address, welcome: pb.CoordinatorMessage.Welcome) -> bool:
        self.coordinator_version = welcome.version
        error = versions.mismatch(welcome.version, f"the coordinator at {address}", "this process")
        self._note_refusal(str(error) if error else None)
        if error:
            self._note(address, str(error))
            if not self._ever_attached:
                self._end(error)
        return error is None

    def _welcomed(
        self, address: Address, welcome: pb.CoordinatorMessage.Welcome, outbox: Outbox
    ) -> None:
        self._hello.joined = welcome.joined
        if welcome.task:
            self.task = TaskName.parse(welcome.task)
            self._hello.member.task = welcome.task
        if self._hello.state not in (0, welcome.state):
            _log.warning("the coordinator at %s has restarted without its keys", address)
            self._hello.outlived_a_state = True
            self._counters.clear()
        self._hello.state = welcome.state
        self.expected_tasks = [TaskName.parse(task) for task in welcome.expected_tasks]
        self.view.apply(welcome.members)
        self._outbox = outbox
        for number in self._calls.copy():
            outbox.put(number)
        self._problems[address] = f"the connection to {address} broke"
        _log.info("attached to the coordinator at %s", address)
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
            why = f"can't lead: {refusal.error.message}" if refusal.HasField("error") else None
            self._note(address, f"{address} {why or 'is a standby, not the leader'}")
            return False
        error = errors.from_proto(refusal.error)
        self._note(address, f"{address} refused: {error}")
        if refusal.reason == Refusal.TAKEN:
            self.claim.revise(self._hello, refusal)
        elif refusal.reason == Refusal.SUPERSEDED and self._ended is None:
            self._end(error)
            self._on_superseded()
        elif not self._ever_attached:
            self._end(error)
        else:
            self._note_refusal(self._problems[address])
        return False

    def _failed(self, address: Address, error: grpc.RpcError) -> None:
        problem = transport.explain(error, address)
        self._note(address, str(problem))
        # Waiting won't mend a wrong token, port or certificate. Once attached, though, the agent
        # outlasts a coordinator that was restarted with the wrong flags.
        is_refusal = error.code() in (
            grpc.StatusCode.UNAUTHENTICATED,
            grpc.StatusCode.UNIMPLEMENTED,
        )
        refusal = problem if is_refusal else self._dialer.tls_mismatch(error, address)
        if refusal and self._ever_attached:
            self._note_refusal(str(refusal))
        elif refusal:
            self._end(refusal)

    def _note_refusal(self, reason: str | None) -> None:
        if bool(reason) != bool(self._refusal):
            self._on_refusal(reason)
        self._refusal = reason

    def _note(self, address: Address, problem: str) -> None:
        if self._ended is None and self._problems[address] != problem:
            self._problems[address] = problem
            _log.info("looking for the coordinator: %s", problem)


def retry_pause(failures: int, outage: float, members: int, heartbeat_timeout: float) -> float:
    """Returns the longest wait before the next try, after `outage` seconds without a coordinator.

    A try costs each end a few milliseconds, so a large cluster spreads its tries over more time.
    The first is in time for a connection that broke, and the rest for a coordinator that restarts.
    """
    first = min(max(0.02, 0.002 * members), heartbeat_timeout / 4)
    for_few = min(max(0.5, outage / 8), heartbeat_timeout / 4)
    for_many = min(0.005 * members, heartbeat_timeout / 2)
    return min(first * 1.5 ** min(failures, 30), max(for_few, for_many))


def take(queue: SimpleQueue[T], deadline: float) -> T | None:
    """Returns the next item, or `None` at the deadline."""
    try:
        return wait_for(queue, deadline)
    except Empty:
        return None
