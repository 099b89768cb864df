"""The coordinator as one state machine: agents' streams, over the roster, keys and barriers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from farhand_coordination import values
from farhand_coordination.groups import spell_out
from farhand_coordination.limits import MAX_WAITING_CALLS
from farhand_coordination.machines import naming, pacing, roster
from farhand_coordination.machines.barriers import Barriers
from farhand_coordination.machines.instructions import (
    CallId,
    Change,
    HangUp,
    Instruction,
    Save,
    Send,
    Write,
)
from farhand_coordination.machines.keys import Keys
from farhand_coordination.machines.receipts import Receipts
from farhand_core import errors
from farhand_core.names import TaskName
from farhand_core.net import versions
from farhand_protos.v1 import coordination_pb2 as pb

Refusal = pb.CoordinatorMessage.Refusal

_IDENTITY = "identity"


@dataclass
class _Peer:
    """An agent with an open stream."""

    stream: int
    agent: int
    task: TaskName | None
    roster_version: int
    outlived_a_state: bool
    # The calls that are blocked, each with the key that it waits for, if it is a get.
    blocked: dict[int, str | None] = field(default_factory=dict)


class Coordinator:
    """One coordinator's term of office. Each event returns what to do about it, in order.

    Args:
        records: What earlier terms saved.
        first_version: A number above every roster version that earlier terms gave out, such as
            the time in microseconds. It orders incarnations even if nothing was saved, and
            names a state that begins with this term.
        expected: The tasks of the cluster's spec, if it has one.
        calendar: Gives the seconds since 1970, with which events are stamped.
    """

    def __init__(
        self,
        records: Mapping[str, bytes],
        now: float,
        *,
        heartbeat_timeout: float,
        first_version: int = 0,
        expected: Sequence[TaskName] = (),
        calendar: Callable[[], float] = float,
    ) -> None:
        self._now = now
        self._heartbeat_timeout = heartbeat_timeout
        self._expected = [str(task) for task in expected]
        self._instructions: list[Instruction] = []
        instruct = self._instructions.append
        identity = records.get(_IDENTITY) or pb.KeyValue(integer=first_version).SerializeToString()
        self._state = pb.KeyValue.FromString(identity).integer
        if _IDENTITY not in records:
            instruct(Save((Write(_IDENTITY, identity),)))
        self._provisional = True
        self._provisional_until = now + heartbeat_timeout
        self._roster = roster.Roster(
            records,
            instruct,
            first_version=first_version,
            return_by=self._provisional_until,
            calendar=calendar,
        )
        self._keys = Keys(records)
        self._receipts = Receipts(records, instruct, now)
        self._barriers = Barriers(self._roster, expected, self._conclude)
        self._by_stream: dict[int, _Peer] = {}
        self._by_agent: dict[int, _Peer] = {}
        self._by_task: dict[TaskName, _Peer] = {}
        self._readers: dict[str, set[CallId]] = {}
        self._broadcast_version = self._roster.version
        self._broadcasts = pacing.Broadcasts()
        self._crowd = pacing.Crowd(heartbeat_timeout)
        self._updates: dict[tuple[int, int], pb.CoordinatorMessage] = {}
        self._whole = (-1, True), b""

    def receive(self, stream: int, message: pb.AgentMessage, now: float) -> list[Instruction]:
        self._now = now
        peer = self._by_stream.get(stream)
        kind = message.WhichOneof("kind")
        if peer is None and kind == "hello":
            self._greet(stream, message.hello)
        elif peer is None:
            self._instructions.append(HangUp(stream))
        elif kind == "call":
            self._serve(peer, message.call)
        elif kind == "abandon":
            self._unblock(peer, message.abandon)
        elif kind == "leave":
            self._leave(peer)
        else:
            self._detach(peer)
            error = errors.InvalidArgumentError(
                f"expected a call, not {kind or 'an empty message'}"
            )
            self._refuse(stream, Refusal.INVALID, error)
        return self._drain()

    def disconnect(self, stream: int, now: float) -> list[Instruction]:
        self._now = now
        if peer := self._by_stream.get(stream):
            self._detach(peer)
        return self._drain()

    def tick(self, now: float) -> list[Instruction]:
        self._now = now
        if not self._crowd.is_returning(now):
            self._give_up_on_the_missing()
        self._barriers.expire(now)
        self._receipts.expire(now)
        return self._drain()

    def _give_up_on_the_missing(self) -> None:
        for task in self._roster.expire(self._now):
            self._barriers.task_ended(task)
        if self._provisional and self._now >= self._provisional_until:
            self._provisional = False
            self._barriers.hold(False)
            self._updates.clear()
            for peer in self._by_stream.values():
                self._send_changes(peer)

    def survey(self, now: float) -> pb.CoordinatorInfo:
        return pb.CoordinatorInfo(
            leading=True,
            members=[self._roster[task].member for task in sorted(self._roster)],
            barriers=self._barriers.survey(now),
            agents=len(self._by_stream),
            keys=len(self._keys),
            events=self._roster.events(),
        )

    # Streams

    def _greet(self, stream: int, hello: pb.AgentMessage.Hello) -> None:
        if hello.HasField("version") and (
            mismatch := versions.mismatch(hello.version, "this process", "the coordinator")
        ):
            self._refuse(stream, Refusal.INVALID, mismatch)
            return
        if hello.heartbeat_timeout not in (0, self._heartbeat_timeout):
            self._refuse(stream, Refusal.RETUNE)
            return
        if earlier := self._by_agent.get(hello.agent):
            self._detach(earlier)
            self._instructions.append(HangUp(earlier.stream))
        task, outlived = None, hello.state not in (0, self._state)
        if hello.HasField("member"):
            try:
                wish, member = roster.checked(hello.member)
                task = naming.choose(wish, hello, self._roster, self._by_task)
                member.task = str(task)
                is_superseded = self._roster.is_superseded(task, member.incarnation, hello.joined)
                if is_superseded and not (outlived and self._was_given_in_ignorance(task)):
                    self._refuse(stream, Refusal.SUPERSEDED, _superseded(task))
                    return
                self._register(task, member, hello.joined)
            except naming.Taken as taken:
                self._refuse_name(stream, taken.task)
                return
            except errors.FarhandError as error:
                self._refuse(stream, Refusal.INVALID, error)
                return

        if hello.state:
            self._crowd.note_return(hello.agent, self._now)
        if outlived:
            self._keys.note_lost(hello.counters)
        outlived |= hello.outlived_a_state
        peer = _Peer(stream, hello.agent, task, self._roster.version, outlived)
        self._by_stream[stream] = self._by_agent[hello.agent] = peer
        if task is not None:
            self._by_task[task] = peer
        welcome = pb.CoordinatorMessage.Welcome(
            heartbeat_timeout=self._heartbeat_timeout,
            joined=self._roster[task].joined if task else 0,
            expected_tasks=self._expected,
            task=str(task or ""),
            state=self._state,
            version=versions.OWN,
        )
        message = pb.CoordinatorMessage(welcome=welcome)
        message.welcome.members.MergeFromString(self._everyone())
        self._instructions.append(Send(stream, message))

    def _was_given_in_ignorance(self, task: TaskName) -> bool:
        """Tells whether a worker has just joined under a name whose owner had yet to come back."""
        entry = self._roster[task]
        return self._provisional and entry.joined > self._state and bool(entry.member.address)

    def _register(self, task: TaskName, member: pb.Member, joined: int) -> None:
        if joined >= 2**63:
            raise errors.InvalidArgumentError(
                f"no coordinator told {task} that it joined at {joined}"
            )
        if not joined and not member.address and self._roster.is_serving(task):
            raise errors.InvalidArgumentError(
                f"{task} is a running worker, which would stop if a script took its name. "
                "Use another job, such as task='/job:client/task:0'"
            )
        if rival := self._by_task.get(task):
            self._detach(rival)
            self._refuse(rival.stream, Refusal.SUPERSEDED, _superseded(task))
        if task not in self._roster:
            self._roster.make_room(attached=self._by_task)
            if joined and self._provisional:
                # An earlier coordinator knew this task, so its state is gone and more will return.
                self._barriers.hold(True)
        was_alive = self._roster.is_alive(task)
        restarted = was_alive and self._roster[task].member.incarnation != member.incarnation
        self._roster.join(task, member, joined)
        is_alive = self._roster.is_alive(task)
        if restarted or (was_alive and not is_alive):
            self._barriers.task_ended(task)
        self._roster.see(task)
        if is_alive:
            self._barriers.task_joined(task)

    def _leave(self, peer: _Peer) -> None:
        self._detach(peer)
        self._receipts.acknowledge(peer.agent, below=math.inf)
        if peer.task is not None and self._roster.is_alive(peer.task):
            self._roster.end(peer.task, pb.Member.LEFT)
            self._barriers.task_ended(peer.task)
        self._instructions.append(HangUp(peer.stream))

    def _detach(self, peer: _Peer) -> None:
        for number in list(peer.blocked):
            self._unblock(peer, number)
        del self._by_stream[peer.stream], self._by_agent[peer.agent]
        if peer.task is not None:
            del self._by_task[peer.task]
            # Unanswered pings have used the other half, if that is why the stream ended.
            self._roster.expect_back(peer.task, by=self._now + self._heartbeat_timeout / 2)

    def _refuse(
        self,
        stream: int,
        reason: Refusal.Reason.ValueType,
        error: errors.FarhandError | None = None,
        **details: Any,
    ) -> None:
        refusal = Refusal(
            reason=reason,
            error=errors.to_proto(error) if error else None,
            heartbeat_timeout=self._heartbeat_timeout,
            **details,
        )
        self._instructions += [Send(stream, pb.CoordinatorMessage(refusal=refusal)), HangUp(stream)]

    def _refuse_name(self, stream: int, task: TaskName) -> None:
        holder, is_attached = self._roster[task].member, task in self._by_task
        error = errors.AlreadyExistsError(
            f"{task} is already running, at {holder.address}; stop it first, or leave out --task "
            "to take a free number",
            task=str(task),
        )
        self._refuse(stream, Refusal.TAKEN, error, holder=holder, holder_is_attached=is_attached)

    # Calls

    def _serve(self, peer: _Peer, request: pb.AgentCall) -> None:
        call = CallId(peer.agent, request.number)
        self._receipts.acknowledge(peer.agent, request.number, request.unanswered)
        if request.number in peer.blocked:
            return
        if (result := self._receipts.find(call)) is not None:
            self._reply(call, result)
            return
        try:
            self._perform(peer, call, request)
        except errors.FarhandError as error:
            self._reply(call, pb.CallResult(error=errors.to_proto(error)))

    def _perform(self, peer: _Peer, call: CallId, request: pb.AgentCall) -> None:
        done = pb.CallResult()
        match request.WhichOneof("kind"):
            case "sync":
                self._reply(call, pb.CallResult(members=self._roster.unseen()))
            case "get":
                self._get(peer, call, values.check_key(request.get.key), wait=request.get.wait)
            case "list":
                entries = self._keys.entries(values.check_prefix(request.list.prefix))
                self._reply(call, pb.CallResult(entries=entries))
            case "put":
                key = values.check_key(request.put.key)
                changes = self._keys.put(key, request.put.value, overwrite=request.put.overwrite)
                self._conclude([call], done, changes)
                self._wake_readers(key)
            case "increment":
                key = values.check_key(request.increment.key)
                amount = request.increment.amount
                changes = self._keys.increment(key, amount, outlived_a_state=peer.outlived_a_state)
                self._conclude([call], pb.CallResult(value=self._keys.get(key)), changes)
                self._wake_readers(key)
            case "delete":
                changes = self._keys.delete(values.check_key(request.delete.key))
                self._conclude([call], done, changes)
            case "arrive":
                task = _task_of(peer, "wait for other tasks")
                _block(peer, call)
                self._barriers.arrive(task, call, request.arrive, self._now)
            case "cancel_barrier":
                self._barriers.cancel(request.cancel_barrier.name, peer.task)
                self._conclude([call], done)
            case "report_error":
                task = _task_of(peer, "report an error")
                if self._roster.is_alive(task):
                    self._roster.end(task, pb.Member.FAILED, request.report_error)
                    self._barriers.task_ended(task)
                self._reply(call, done)
            case "report_preemption":
                self._roster.mark_preempted(_task_of(peer, "be preempted"))
                self._reply(call, done)
            case "forget":
                self._forget(TaskName.parse(request.forget.task))
                self._conclude([call], done)
            case _:
                raise errors.UnsupportedError("the coordinator doesn't know this call; upgrade it")

    def _forget(self, task: TaskName) -> None:
        if task not in self._roster:
            gone = spell_out(sorted(t for t in self._roster if not self._roster.is_alive(t)))
            raise errors.InvalidArgumentError(
                f"the cluster has no {task}. The tasks that have ended: {gone or 'none'}"
            )
        if task in self._by_task or self._roster.is_alive(task):
            raise errors.FailedPreconditionError(
                f"{task} is still running, or was a moment ago. Stop it, or wait until it is lost",
                task=str(task),
            )
        self._roster.forget(task)

    def _get(self, peer: _Peer, call: CallId, key: str, *, wait: bool) -> None:
        value = self._keys.get(key)
        if value is None and wait:
            _block(peer, call, key)
            self._readers.setdefault(key, set()).add(call)
        else:
            self._reply(call, pb.CallResult(value=value))

    def _wake_readers(self, key: str) -> None:
        if readers := self._readers.pop(key, None):
            result = pb.CallResult(value=self._keys.get(key))
            for call in sorted(readers):
                self._reply(call, result)

    def _unblock(self, peer: _Peer, number: int) -> None:
        call = CallId(peer.agent, number)
        key = peer.blocked.pop(number, None)
        if key is None:
            self._barriers.withdraw(call)
            return
        self._readers[key].remove(call)
        if not self._readers[key]:
            del self._readers[key]

    def _conclude(
        self, calls: Sequence[CallId], result: pb.CallResult, changes: Sequence[Change] = ()
    ) -> None:
        """Answers calls that must not take effect again."""
        self._receipts.issue(calls, result, changes, self._now)
        for call in calls:
            self._reply(call, result)

    def _reply(self, call: CallId, result: pb.CallResult) -> None:
        peer = self._by_agent[call.agent]
        peer.blocked.pop(call.number, None)
        if peer.roster_version < self._roster.version:
            self._send_changes(peer)
        reply = pb.CoordinatorMessage.Reply(number=call.number, result=result)
        self._instructions.append(Send(peer.stream, pb.CoordinatorMessage(reply=reply)))

    # Membership updates

    def _drain(self) -> list[Instruction]:
        """Ends an event: tells everyone of roster changes, if it is time to."""
        if self._broadcast_is_due():
            self._broadcast_version = self._roster.version
            for peer in self._by_stream.values():
                if peer.roster_version < self._roster.version:
                    self._send_changes(peer)
        self._updates.clear()
        instructions = self._instructions.copy()
        self._instructions.clear()
        return instructions

    def _broadcast_is_due(self) -> bool:
        if self._broadcast_version == self._roster.version:
            return False
        pressing = self._roster.last_revision > self._broadcast_version
        return self._broadcasts.take_turn(self._now, len(self._by_stream), is_pressing=pressing)

    def _send_changes(self, peer: _Peer) -> None:
        # Most agents are behind by the same changes, and can share one message.
        span = (peer.roster_version, self._roster.version)
        if span not in self._updates:
            self._updates[span] = pb.CoordinatorMessage(members=self._changes_since(span[0]))
        self._instructions.append(Send(peer.stream, self._updates[span]))
        peer.roster_version = self._roster.version

    def _everyone(self) -> bytes:
        """Returns the whole list, which after a restart is the same for all who come back."""
        if (stamp := (self._roster.version, self._provisional)) != self._whole[0]:
            self._whole = stamp, self._changes_since(0).SerializeToString()
        return self._whole[1]

    def _changes_since(self, version: int) -> pb.MemberUpdate:
        if version < self._roster.last_removal:  # only the whole list shows what is missing
            version = 0
        return pb.MemberUpdate(
            members=self._roster.changed_since(version),
            complete=version == 0,
            provisional=self._provisional,
        )


def _block(peer: _Peer, call: CallId, key: str | None = None) -> None:
    if len(peer.blocked) >= MAX_WAITING_CALLS:
        raise errors.LimitExceededError(
            f"an agent may wait on at most {MAX_WAITING_CALLS} calls at once"
        )
    peer.blocked[call.number] = key


def _task_of(peer: _Peer, purpose: str) -> TaskName:
    if peer.task is None:
        raise errors.FailedPreconditionError(
            f"only a task can {purpose}: connect with a name, such as task='/job:client/task:0'"
        )
    return peer.task


def _superseded(task: TaskName) -> errors.FarhandError:
    return errors.AbortedError(f"a newer process has registered as {task}", task=str(task))
