"""Which tasks a session has, and where they are: from a spec, or from the coordinator."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from farhand_coordination.agent import Agent
from farhand_coordination.members import Member
from farhand_core.cluster.spec import ClusterSpec
from farhand_core.errors import DeadlineExceededError, InvalidArgumentError
from farhand_core.names import DeviceName, TaskName

_REFRESH_SECONDS = 1.0
_LISTED = 8


class Roster:
    """The tasks that run a worker. A spec's members have the incarnation 0, for unknown."""

    def __init__(self, source: Agent | ClusterSpec | None) -> None:
        self.agent = source if isinstance(source, Agent) else None
        tasks = source.tasks if isinstance(source, ClusterSpec) else {}
        self._listed = {task: Member(task, 0, address) for task, address in tasks.items()}

    def members(self) -> Mapping[TaskName, Member]:
        if self.agent is None:
            return self._listed
        return {task: member for task, member in self.agent.members().items() if member.address}

    def refresh(self) -> None:
        """Catches up with the coordinator, unless it is down: ops must not depend on it."""
        if self.agent is not None:
            with contextlib.suppress(DeadlineExceededError):
                self.agent.task_states(timeout=_REFRESH_SECONDS)

    def find(self, name: DeviceName) -> TaskName:
        """Returns the task that a name stands for. Among several of one job, the first alive."""
        matches = self._matches(name)
        if not matches:
            self.refresh()
            matches = self._matches(name)
        if not matches:
            known = [str(task) for task in self.members()]
            listed = ", ".join(known[:_LISTED]) + (", ..." if len(known) > _LISTED else "")
            raise InvalidArgumentError(
                f"no task matches {name}; the session has {listed or 'none'}"
            )
        jobs = sorted({member.task.job for member in matches})
        if len(jobs) > 1:
            raise InvalidArgumentError(f"{name} could be in the job {' or '.join(jobs)}; name one")
        return min(matches, key=lambda member: (not member.alive, member.task)).task

    def _matches(self, name: DeviceName) -> list[Member]:
        return [member for task, member in self.members().items() if name.matches_task(task)]
