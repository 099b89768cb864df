"""Barriers, and the other calls at which a group of tasks meets."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from farhand_coordination import values
from farhand_coordination.groups import Group, spell_out, with_ranks
from farhand_coordination.limits import MAX_MEMBERS
from farhand_coordination.machines.instructions import CallId
from farhand_coordination.machines.roster import Roster
from farhand_core import errors
from farhand_core.errors import (
    AbortedError,
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    FarhandError,
    InvalidArgumentError,
    LimitExceededError,
    WorkerLostError,
)
from farhand_core.names import DeviceName, TaskName
from farhand_protos.v1 import coordination_pb2 as pb

Arrive = pb.AgentCall.Arrive

_UNNAMED = {
    Arrive.SHUTDOWN: "the shutdown barrier",
    Arrive.ALIVE_TASKS: "alive_tasks",
    Arrive.PREEMPTION: "the agreement on a step for preemption",
}


class _Place(NamedTuple):
    """Where tasks meet. Each place has one round at a time."""

    purpose: Arrive.Purpose.ValueType
    name: str | Group = ""
    apart: DeviceName | None = None  # the replica of a launch that keeps to itself

    @property
    def takes_survivors(self) -> bool:
        return self.purpose in (Arrive.ALIVE_TASKS, Arrive.PREEMPTION)

    def __str__(self) -> str:
        return _UNNAMED.get(self.purpose) or f"the barrier {self.name!r}"


class _Arrival(NamedTuple):
    call: CallId
    deadline: float
    step: int


@dataclass
class _Round:
    place: _Place
    began: float
    groups: set[Group] = field(default_factory=set)
    arrived: dict[TaskName, _Arrival] = field(default_factory=dict)
    missing: set[TaskName] = field(default_factory=set)

    @property
    def tasks(self) -> set[TaskName]:
        return self.missing.union(self.arrived)


class Barriers:
    """The rounds in progress. They aren't stored: after a restart, the waiters arrive again.

    `conclude` gets the calls of a round that has ended, and the one result that they share.
    """

    def __init__(
        self,
        roster: Roster,
        expected: Sequence[TaskName],
        conclude: Callable[[Sequence[CallId], pb.CallResult], None],
    ) -> None:
        self._roster = roster
        self._conclude = conclude
        self._default_group = functools.lru_cache(lambda job: Group.around(job, expected))
        self._rounds: dict[_Place, _Round] = {}
        self._waiting: dict[CallId, tuple[_Round, TaskName]] = {}
        self._cancelled_for: dict[TaskName, set[_Place]] = {}
        self._held = False

    def arrive(self, task: TaskName, call: CallId, request: Arrive, now: float) -> None:
        """Counts `task` in. Raises if the mistake is the caller's alone."""
        if len(request.tasks) > MAX_MEMBERS:
            raise LimitExceededError(f"at most {MAX_MEMBERS} tasks can be named in one call")
        if not request.timeout >= 0:
            raise InvalidArgumentError(f"a timeout is 0 seconds or more, not {request.timeout}")
        group, place = self._meeting(task, request)
        self._check_caller(task, place, group)
        if place in self._cancelled_for.get(task, ()):
            self._cancelled_for[task].remove(place)
            self._conclude([call], _failure(CancelledError(f"{place} was cancelled")))
            return

        current = self._rounds.get(place) or _Round(place, now)
        problem = None if group in current.groups else self._admit(current, group, task)
        deadline = now + request.timeout if request.HasField("timeout") else math.inf
        current.missing.discard(task)
        current.arrived[task] = _Arrival(call, deadline, request.step)
        self._rounds[place] = current
        self._waiting[call] = (current, task)
        if problem is None:
            self._pass_if_complete(current)
        else:
            self._finish(current, _failure(problem))

    def survey(self, now: float) -> list[pb.CoordinatorInfo.Barrier]:
        return [
            pb.CoordinatorInfo.Barrier(
                description=str(current.place),
                arrived=map(str, sorted(current.arrived)),
                missing=map(str, sorted(current.missing)),
                age_seconds=now - current.began,
            )
            for current in self._rounds.values()
        ]

    def withdraw(self, call: CallId) -> None:
        if call not in self._waiting:
            return
        current, task = self._waiting.pop(call)
        del current.arrived[task]
        current.missing.add(task)
        if not current.arrived:
            del self._rounds[current.place]

    def cancel(self, name: str, caller: TaskName | None) -> None:
        own = _Place(Arrive.BARRIER, name, self._apart(caller) if caller else None)
        current = self._rounds.get(own) or self._rounds.get(own._replace(apart=None))
        if current is None:
            raise FailedPreconditionError(f"can't cancel the barrier {name!r}: nobody waits at it")
        for task in filter(self._roster.is_alive, current.missing):
            self._cancelled_for.setdefault(task, set()).add(current.place)
        self._finish(current, _failure(CancelledError(f"{current.place} was cancelled")))

    def task_joined(self, task: TaskName) -> None:
        for current in self._rounds.values():
            if task not in current.arrived and any(self._has(g, task) for g in current.groups):
                current.missing.add(task)

    def task_ended(self, task: TaskName) -> None:
        """Takes note that `task` is no longer alive, or is now another incarnation."""
        self._cancelled_for.pop(task, None)
        for current in list(self._rounds.values()):
            if task not in current.missing and task not in current.arrived:
                continue
            if not current.place.takes_survivors:
                if not all(self._roster.is_before_the_time_of(task, t) for t in current.arrived):
                    self._finish(current, _failure(self._loss(current.place, task)))
                    continue
                # It is left over from an earlier run. If it is named, its successor is waited for.
                if any(task in group.named for group in current.groups):
                    continue
            if arrival := current.arrived.get(task):
                self.withdraw(arrival.call)
                self._conclude([arrival.call], _failure(self._loss(current.place, task)))
            if not self._roster.is_alive(task):
                current.missing.discard(task)
                self._pass_if_complete(current)

    def hold(self, held: bool) -> None:
        """While held, no round passes, because the roster may lack tasks that belong in it."""
        self._held = held
        for current in list(self._rounds.values()):
            self._pass_if_complete(current)

    def expire(self, now: float) -> None:
        for current in list(self._rounds.values()):
            if any(arrival.deadline <= now for arrival in current.arrived.values()):
                missing = spell_out(sorted(current.missing)) or "the restarted coordinator's tasks"
                error = DeadlineExceededError(
                    f"{current.place} timed out with {len(current.arrived)} of "
                    f"{len(current.tasks)} tasks there; still missing: {missing}",
                    task=str(min(current.missing)) if current.missing else None,
                )
                self._finish(current, _failure(error))

    def _meeting(self, task: TaskName, request: Arrive) -> tuple[Group, _Place]:
        """Returns whom `task` is to meet, and where."""
        apart = None if request.tasks else self._apart(task)
        if request.tasks:
            group = Group.of(request.tasks)
        else:
            group = Group(patterns=frozenset([apart])) if apart else self._default_group(task.job)
        place = _place(request, group)._replace(apart=apart)
        ranks = self._roster[task].member.launch.ranks
        if ranks and not place.takes_survivors:
            group = with_ranks(group, task.job, task.replica, ranks)
        return group, place

    def _apart(self, task: TaskName) -> DeviceName | None:
        """Returns the replica of a rank that found its name in use by some other program."""
        has_moved = task.replica and self._roster[task].member.launch.id
        return DeviceName(task.job, task.replica) if has_moved else None

    def _check_caller(self, task: TaskName, place: _Place, group: Group) -> None:
        if not self._roster.is_alive(task):
            raise self._loss(place, task)
        if not self._has(group, task):
            raise InvalidArgumentError(
                f"{task} can't wait at {place}: it is not among {spell_out(group.names())}"
            )
        if place in self._rounds and task in self._rounds[place].arrived:
            raise FailedPreconditionError(f"{task} already waits at {place}, in another thread")

    def _admit(self, current: _Round, group: Group, caller: TaskName) -> FarhandError | None:
        """Adds the tasks of `group` to a round. Returns the reason, if it can no longer pass."""
        place = current.place
        matching = {task for task in self._roster if self._has(group, task)}
        tasks = set(filter(self._roster.is_alive, matching))
        if not place.takes_survivors:
            tasks |= group.named
            for pattern in group.patterns:
                if not any(map(pattern.matches_task, matching)):
                    raise InvalidArgumentError(f"{place} waits for {pattern}, which has no tasks")
            for task in sorted(matching):
                if self._deserted(task, caller, named=task in group.named):
                    return self._loss(place, task)
        # Callers from different jobs have different default groups, and mean to meet all the same.
        all_default = all(each.with_scripts for each in (group, *current.groups))
        if current.groups and not all_default and tasks != current.tasks:
            return InvalidArgumentError(
                f"the callers of {place} disagree on its tasks: {caller} and the others differ "
                f"over {spell_out(sorted(tasks ^ current.tasks))}"
            )
        current.groups.add(group)
        current.missing |= tasks.difference(current.arrived)
        return None

    def _deserted(self, task: TaskName, caller: TaskName, *, named: bool) -> bool:
        """Tells whether `task` ended during the caller's run, rather than in some earlier one."""
        entry = self._roster[task]
        if self._roster.is_alive(task) or entry.changed < self._roster[caller].joined:
            return False
        if self._roster.is_before_the_time_of(task, caller):
            return False
        return named or entry.member.state != pb.Member.LEFT

    def _has(self, group: Group, task: TaskName) -> bool:
        if group.with_scripts and self._apart(task):
            return False
        return group.includes(task, runs_server=bool(self._roster[task].member.address))

    def _loss(self, place: _Place, task: TaskName) -> FarhandError:
        member = self._roster[task].member
        kind, what = {
            pb.Member.ALIVE: (WorkerLostError, "restarted"),
            pb.Member.LOST: (WorkerLostError, "died or stopped answering"),
            pb.Member.LEFT: (WorkerLostError, "left the cluster"),
            pb.Member.FAILED: (AbortedError, f"reported an error: {member.error.message}"),
        }[member.state]
        return kind(f"{place} failed because {task} {what}", task=str(task))

    def _pass_if_complete(self, current: _Round) -> None:
        if current.missing or not current.arrived or self._held:
            return
        result = pb.CallResult()
        if current.place.purpose == Arrive.ALIVE_TASKS:
            result.members.extend(self._roster[task].member for task in sorted(current.arrived))
        elif current.place.purpose == Arrive.PREEMPTION:
            result.value.integer = max(arrival.step for arrival in current.arrived.values())
        self._finish(current, result)

    def _finish(self, current: _Round, result: pb.CallResult) -> None:
        del self._rounds[current.place]
        calls = [arrival.call for arrival in current.arrived.values()]
        for call in calls:
            del self._waiting[call]
        self._conclude(calls, result)


def _place(request: Arrive, group: Group) -> _Place:
    if request.purpose == Arrive.BARRIER:
        return _Place(request.purpose, values.check_name(request.name, "barrier name"))
    if request.purpose not in _UNNAMED:
        raise InvalidArgumentError(f"{request.purpose} is not a purpose for which tasks meet")
    # These calls have no name, so separate groups are told apart by their tasks.
    return _Place(request.purpose, group if request.tasks else "")


def _failure(error: FarhandError) -> pb.CallResult:
    return pb.CallResult(error=errors.to_proto(error))
