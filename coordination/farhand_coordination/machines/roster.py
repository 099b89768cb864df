"""Who is in the cluster, in which incarnation and state."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterator, Mapping

from farhand_coordination import members
from farhand_coordination.limits import MAX_ERROR_BYTES, MAX_MEMBER_BYTES, MAX_MEMBERS
from farhand_coordination.machines.instructions import Erase, Instruction, Log, Save, Write, section
from farhand_core import errors
from farhand_core.errors import InvalidArgumentError, LimitExceededError, WorkerLostError
from farhand_core.names import TaskName, check_job
from farhand_protos.v1 import common_pb2
from farhand_protos.v1 import coordination_pb2 as pb

_SECTION = "members/"

Event = pb.TaskEvent
_ENDINGS = {pb.Member.LOST: Event.LOST, pb.Member.FAILED: Event.FAILED, pb.Member.LEFT: Event.LEFT}


class Roster:
    """The latest incarnation of every task. Each change gets the next `version`, and is saved.

    `calendar` gives the time of day, which decides nothing and is only written down.
    """

    def __init__(
        self,
        records: Mapping[str, bytes],
        instruct: Callable[[Instruction], None],
        *,
        first_version: int,
        return_by: float,
        calendar: Callable[[], float],
    ) -> None:
        stored = [pb.StoredMember.FromString(record) for _, record in section(records, _SECTION)]
        stored.sort(key=lambda entry: entry.changed)
        self._instruct = instruct
        self._calendar = calendar
        # In order of last change, so that recent changes are found without a scan.
        self._entries = {TaskName.parse(entry.member.task): entry for entry in stored}
        self._return_by = {task: return_by for task in self._entries if self.is_alive(task)}
        self.version = max([first_version, *(entry.changed for entry in stored)])
        # Alive by the stored state alone. They may be about to return, or long gone.
        self._unseen = set(self._return_by)
        self._stored_version = self.version
        self.last_revision = 0
        """The version of the last change to a task that was already known."""
        self.last_removal = 0
        """The version at which a task was last forgotten."""

    def __iter__(self) -> Iterator[TaskName]:
        return iter(self._entries)

    def __contains__(self, task: TaskName) -> bool:
        return task in self._entries

    def __getitem__(self, task: TaskName) -> pb.StoredMember:
        return self._entries[task]

    def is_alive(self, task: TaskName) -> bool:
        return task in self._entries and self._entries[task].member.state == pb.Member.ALIVE

    def is_serving(self, task: TaskName) -> bool:
        return self.is_alive(task) and bool(self._entries[task].member.address)

    def unseen(self) -> list[pb.Member]:
        """Returns the members that count as alive, but have yet to show up in this term."""
        return [self._entries[task].member for task in sorted(self._unseen) if self.is_alive(task)]

    def see(self, task: TaskName) -> None:
        self._unseen.discard(task)

    def is_before_the_time_of(self, task: TaskName, other: TaskName) -> bool:
        """Tells whether there has been no sign of `task` since before `other` joined."""
        return task in self._unseen and self._entries[other].joined > self._stored_version

    def changed_since(self, version: int) -> list[pb.Member]:
        newest_first = reversed(self._entries.values())
        return [e.member for e in itertools.takewhile(lambda e: e.changed > version, newest_first)]

    def events(self) -> Iterator[pb.TaskEvent]:
        for entry in self._entries.values():
            for event in entry.events:
                named = Event(task=entry.member.task)
                named.MergeFrom(event)
                yield named

    def is_superseded(self, task: TaskName, incarnation: int, joined: int) -> bool:
        """Tells whether another incarnation has registered since this one first did."""
        entry = self._entries.get(task)
        if entry is None or entry.member.incarnation == incarnation:
            return False
        return 0 < joined < entry.joined

    def make_room(self, attached: Container[TaskName]) -> None:
        """Forgets the task that ended longest ago, if there is no space for one more."""
        if len(self._entries) < MAX_MEMBERS:
            return
        gone = (task for task in self._entries if not self.is_alive(task) and task not in attached)
        oldest = next(gone, None)
        if oldest is None:
            raise LimitExceededError(f"the cluster already has its limit of {MAX_MEMBERS} tasks")
        del self._entries[oldest]
        self._instruct(Save((Erase.one(_key(oldest)),)))

    def forget(self, task: TaskName) -> None:
        del self._entries[task]
        self._unseen.discard(task)
        self.version += 1
        self.last_removal = self.last_revision = self.version
        self._instruct(Save((Erase.one(_key(task)),)))
        self._instruct(Log(f"{task}: forgotten"))

    def join(self, task: TaskName, member: pb.Member, joined: int) -> None:
        """Registers a new incarnation, or welcomes back the current one."""
        self._return_by.pop(task, None)
        entry = pb.StoredMember(member=member, joined=joined or self.version + 1)
        if (known := self._entries.get(task)) is not None:
            entry.events.extend(known.events)
            state = known.member.state
            if known.member.incarnation == member.incarnation:
                entry.joined = known.joined
                entry.member.preempted |= known.member.preempted
                if state == pb.Member.FAILED or known.member == entry.member:
                    return
                if state == pb.Member.LOST:
                    self._note(entry, Event.RETURNED)
            elif state == pb.Member.ALIVE:
                self._instruct(Log(f"{task}: {_process(member)} replaces {_process(known.member)}"))
                self._note(entry, Event.REPLACED)
            elif member.address:
                self._note(entry, Event.RESTARTED)
        if member.state == pb.Member.FAILED:
            self._note(entry, Event.FAILED, member.error.message)
        self.version = max(self.version, entry.joined - 1)
        self._record(task, entry)

    def expect_back(self, task: TaskName, by: float) -> None:
        if self.is_alive(task):
            self._return_by[task] = by

    def expire(self, now: float) -> list[TaskName]:
        """Marks as lost, and returns, the tasks that didn't come back in time."""
        overdue = [task for task, deadline in self._return_by.items() if deadline <= now]
        for task in overdue:
            error = WorkerLostError(f"{task} died or stopped answering", task=str(task))
            self.end(task, pb.Member.LOST, errors.to_proto(error))
        return overdue

    def end(
        self,
        task: TaskName,
        state: pb.Member.State.ValueType,
        error: common_pb2.Error | None = None,
    ) -> None:
        """Records why a live task is no longer one. The first cause is the one kept."""
        if not self.is_alive(task):
            return
        self._return_by.pop(task, None)
        entry = self._entries[task]
        entry.member.state = state
        if error is not None:
            entry.member.error.CopyFrom(_shortened(error, task))
        if state != pb.Member.LEFT or entry.member.address:
            message = entry.member.error.message if state == pb.Member.FAILED else ""
            self._note(entry, _ENDINGS[state], message)
        self._record(task, entry)

    def mark_preempted(self, task: TaskName) -> None:
        entry = self._entries[task]
        if not entry.member.preempted:
            entry.member.preempted = True
            self._record(task, entry)

    def _note(self, entry: pb.StoredMember, kind: Event.Kind.ValueType, message: str = "") -> None:
        event = next((x for x in entry.events if x.kind == kind), None) or entry.events.add()
        event.kind, event.time, event.message = kind, self._calendar(), message
        event.count += 1

    def _record(self, task: TaskName, entry: pb.StoredMember) -> None:
        self.version += 1
        entry.changed = self.version
        if self._entries.pop(task, None) is not None:
            self.last_revision = self.version
        self._entries[task] = entry
        self._instruct(Save((Write(_key(task), entry.SerializeToString()),)))
        state = pb.Member.State.Name(entry.member.state).lower()
        self._instruct(Log(f"{task}: {state}{', preempted' if entry.member.preempted else ''}"))


def checked(offered: pb.Member) -> tuple[TaskName, pb.Member]:
    """Returns a registration in the form that is kept, which every agent can decode."""
    task = TaskName.parse(offered.task)
    check_job(task.job)
    if offered.incarnation == 0:
        raise InvalidArgumentError(f"{task} needs an incarnation other than 0")
    member = pb.Member(
        task=str(task),
        incarnation=offered.incarnation,
        address=offered.address,
        external_address=offered.external_address,
        devices=offered.devices,
        state=pb.Member.ALIVE,
        preempted=offered.preempted,
        launch=offered.launch if offered.HasField("launch") else None,
    )
    if member.launch.ranks > MAX_MEMBERS:
        raise LimitExceededError(
            f"{task} is one of {member.launch.ranks} ranks; the limit is {MAX_MEMBERS} tasks"
        )
    if member.ByteSize() > MAX_MEMBER_BYTES:
        raise LimitExceededError(
            f"{task} registers with {member.ByteSize()} bytes; the limit is {MAX_MEMBER_BYTES}"
        )
    members.from_proto(member)
    # An agent repeats its report, in case this coordinator started without the last one's state.
    if offered.HasField("error"):
        member.state = pb.Member.FAILED
        member.error.CopyFrom(_shortened(offered.error, task))
    return task, member


def _shortened(error: common_pb2.Error, task: TaskName) -> common_pb2.Error:
    message = error.message.encode()[:MAX_ERROR_BYTES].decode(errors="ignore")
    return common_pb2.Error(kind=error.kind[:64], message=message, task=str(task))


def _process(member: pb.Member) -> str:
    return f"the process at {member.address}" if member.address else "a script"


def _key(task: TaskName) -> str:
    return _SECTION + str(task).removeprefix("/")
