"""Waiting until tasks are alive. They needn't call anything, so the agent works it out alone."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping

from farhand_coordination import values
from farhand_coordination.calls import Call, Caller, deadline_after
from farhand_coordination.groups import Group, Tasks, spell_out, with_ranks
from farhand_coordination.limits import MAX_MEMBERS
from farhand_coordination.link import take
from farhand_coordination.members import Members, TaskState, alive, among
from farhand_core.cluster.spec import ClusterSpec
from farhand_core.errors import AbortedError, InvalidArgumentError
from farhand_core.names import TaskName, check_job
from farhand_core.net.waits import Queue

Wanted = Tasks | ClusterSpec | Mapping[str, int]

_POLL_SECONDS = 0.25


class RollCall:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._sleepers: set[Queue[bool]] = set()

    def wake(self) -> None:
        """Has every wait look at the members again."""
        for sleeper in self._sleepers.copy():
            sleeper.put(True)

    def wait(self, tasks: Wanted | None, timeout: float | None) -> Members:
        link, deadline = self._caller.link, deadline_after(timeout)
        group = None if tasks is None else Group.of(_listed(tasks))
        # A coordinator that has restarted says which members it knows only from its store.
        sync = Call(sync=Call.Sync())
        unseen = self._caller.ask_first(sync, timeout, "wait_for_all_tasks").members
        before = link.view.members()
        group = group or Group.of(link.expected_tasks or "/")
        if task := link.task:
            group = with_ranks(group, task.job, task.replica, link.claim.ranks)
        changes: Queue[bool] = Queue()
        try:
            self._sleepers.add(changes)
            while True:
                link.check_open(waiting=True)
                found = among(link.view.members(), group)
                _raise_new_failure(found, before)
                missing = _missing(found, group, {member.incarnation for member in unseen})
                if not missing:
                    return alive(found)
                if time.monotonic() >= deadline:
                    raise self._caller.timed_out(
                        "wait_for_all_tasks", timeout, f"still missing: {spell_out(missing)}"
                    )
                # The return of an unseen member is no change, so it has to be asked about.
                pause = _POLL_SECONDS if unseen else math.inf
                take(changes, min(deadline, time.monotonic() + pause))
                if unseen and (news := link.call(Call(sync=Call.Sync()), deadline, 0.0)):
                    unseen = news.members
        finally:
            self._sleepers.discard(changes)


def _listed(tasks: Wanted) -> Tasks:
    if isinstance(tasks, ClusterSpec):
        return tasks.tasks
    if not isinstance(tasks, Mapping) or all(isinstance(key, TaskName) for key in tasks):
        return tasks
    names = []
    for job, count in tasks.items():
        if not 0 <= values.check_integer(count, f"the count of {job!r} tasks") <= MAX_MEMBERS:
            raise InvalidArgumentError(f"{job!r} can have 0 to {MAX_MEMBERS} tasks, not {count}")
        names += [TaskName(check_job(job), 0, index) for index in range(count)]
    return names


def _missing(found: Members, group: Group, unseen: set[int]) -> list[str]:
    """Returns the tasks to wait for. A partial name needs a task, and all that haven't left."""
    here = {task for task, member in alive(found).items() if member.incarnation not in unseen}
    wanted = group.named | {t for t, member in found.items() if member.state is not TaskState.LEFT}
    unmatched = [str(p) for p in group.patterns if not any(map(p.matches_task, wanted))]
    anyone = sorted(f"any task of {pattern or 'the cluster'}" for pattern in unmatched)
    return [*map(str, sorted(wanted - here)), *anyone]


def _raise_new_failure(found: Members, before: Members) -> None:
    """Raises an error that was reported during a wait. An older one may be mended by a restart."""
    for task, member in found.items():
        if member.state is TaskState.FAILED and member != before.get(task):
            raise AbortedError(f"{task} reported an error: {member.error}", task=str(task))
