"""The members of a cluster, as agents and their users see them."""

from __future__ import annotations

import enum
import operator
import secrets
from dataclasses import dataclass, field
from typing import Any

from farhand_coordination.groups import Group
from farhand_core import errors
from farhand_core.names import TaskName
from farhand_core.net.addresses import Address
from farhand_protos.v1 import coordination_pb2 as pb

# The names' own order, without a Python call for each comparison.
_BY_TASK = operator.attrgetter("task.job", "task.replica", "task.task")


class TaskState(enum.StrEnum):
    """Each is equal to its text, such as "alive"."""

    ALIVE = "alive"
    """Connected, or still within the time allowed for reconnecting."""

    LEFT = "left"
    """Closed its agent."""

    LOST = "lost"
    """Died or went silent. It is alive again if it comes back."""

    FAILED = "failed"
    """Reported an error. Only a restart ends this."""


@dataclass(frozen=True)
class Member:
    """One process in the cluster.

    Attributes:
        task: Its full name: a string that also has the attributes `job`, `replica` and `task`.
        incarnation: A random number that is different each time the task starts.
        address: Where peers reach it. `None` for a task that runs no server, such as a script.
        external_address: Where clients outside the cluster's network reach it.
        devices: Such as `("CPU:0",)`.
        state: "alive", "left", "lost" or "failed".
        error: Why it is lost or failed.
        preempted: Whether it has been told that it will soon be stopped.
    """

    task: TaskName
    incarnation: int = field(default_factory=lambda: secrets.randbelow(2**63 - 1) + 1)
    address: Address | None = None
    external_address: Address | None = None
    devices: tuple[str, ...] = ()
    state: TaskState = TaskState.ALIVE
    error: errors.FarhandError | None = field(default=None, compare=False)
    preempted: bool = False

    @property
    def alive(self) -> bool:
        """Whether its state is "alive"."""
        return self.state is TaskState.ALIVE


class Members(dict[TaskName, Member]):
    """Members by task. A name such as "/job:worker/task:0" works as a key too."""

    def __getitem__(self, task: TaskName | str) -> Member:
        return super().__getitem__(_as_task(task))

    def __contains__(self, task: object) -> bool:
        return super().__contains__(_as_task(task))

    def get(self, task: TaskName | str, default: Any = None) -> Any:
        """Returns the member of that name, or else `default`."""
        return super().get(_as_task(task), default)


def among(members: Members, group: Group) -> Members:
    return Members({task: member for task, member in members.items() if group.includes(task)})


def alive(members: Members) -> Members:
    return Members({task: member for task, member in members.items() if member.alive})


def _as_task(key: Any) -> Any:
    return TaskName.parse(key) if type(key) is str else key


def to_proto(member: Member) -> pb.Member:
    return pb.Member(
        task=str(member.task),
        incarnation=member.incarnation,
        address=str(member.address or ""),
        external_address=str(member.external_address or ""),
        devices=member.devices,
        state=pb.Member.State.Value(member.state.name),
        error=errors.to_proto(member.error) if member.error else None,
        preempted=member.preempted,
    )


def from_proto(member: pb.Member) -> Member:
    external = member.external_address
    return Member(
        task=TaskName.parse(member.task),
        incarnation=member.incarnation,
        address=Address.parse(member.address) if member.address else None,
        external_address=Address.parse(external) if external else None,
        devices=tuple(member.devices),
        state=TaskState[pb.Member.State.Name(member.state)],
        error=errors.from_proto(member.error) if member.HasField("error") else None,
        preempted=member.preempted,
    )


class MemberView:
    """An agent's copy of the members, built from updates. One thread writes, and any may read."""

    def __init__(self) -> None:
        # Replaced and never changed, so that readers need no lock.
        self._records: dict[str, pb.Member] = {}
        # Most agents of a large cluster never look at most members, so records are decoded late.
        self._decoded: dict[str, tuple[pb.Member, Member]] = {}
        self._unconfirmed: set[str] = set()

    def __len__(self) -> int:
        return len(self._records)

    def apply(self, update: pb.MemberUpdate) -> None:
        changed = {member.task: member for member in update.members}
        if update.complete:
            self._unconfirmed = set(self._records)
        self._unconfirmed.difference_update(changed)
        records = self._records | changed
        if not update.provisional:
            while self._unconfirmed:
                del records[self._unconfirmed.pop()]
        self._records = records

    def members(self) -> Members:
        """Returns the members, sorted by task."""
        known, decoded = self._decoded, {}
        for name, record in self._records.items():
            entry = known.get(name)
            decoded[name] = entry if entry and entry[0] is record else (record, from_proto(record))
        self._decoded = decoded
        found = [member for _, member in decoded.values()]
        return Members((member.task, member) for member in sorted(found, key=_BY_TASK))
