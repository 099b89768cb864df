"""Asking a cluster's workers who holds what, and taking it away. It opens no session."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

from farhand._base import background
from farhand._cli.survey import call, members_of
from farhand_core.cluster.spec import ClusterSpec
from farhand_core.errors import FarhandError, from_proto
from farhand_core.net import transport
from farhand_core.ops.base.shelf import VARIABLE
from farhand_protos.v1.insight_pb2 import InspectRequest
from farhand_protos.v1.sharing_pb2 import Owner, Removal

_ANSWER_SECONDS = 10.0


@dataclass(kw_only=True)
class _Held:
    """Something on one worker or more. The figures are over all of them."""

    user: str
    program: str
    host: str
    pid: int
    tasks: list[str] = field(default_factory=list)
    memory_bytes: int = 0
    age_seconds: float = 0.0

    def add(self, task: str, nbytes: int, age_seconds: float) -> None:
        self.tasks += [task] * (task not in self.tasks)
        self.memory_bytes += nbytes
        self.age_seconds = max(self.age_seconds, age_seconds)


@dataclass(kw_only=True)
class SessionStatus(_Held):
    id: str
    connected: bool = False
    cpu_seconds: float = 0.0


@dataclass(kw_only=True)
class NameStatus(_Held):
    name: str
    kind: str


@dataclass
class Holdings:
    """As `farhand sessions --json` gives them, the largest first. `errors` is by task."""

    sessions: list[SessionStatus]
    names: list[NameStatus]
    errors: dict[str, str]


class Workers:
    def __init__(
        self, cluster: str | ClusterSpec, dialer: transport.Dialer, timeout: float
    ) -> None:
        _, members = members_of(cluster, dialer, timeout)
        self._members = [member for member in members if member.alive and member.address]
        self._dialer = dialer

    def holdings(self) -> Holdings:
        reports, errors = self._ask_all("Inspect", InspectRequest(holdings=True))
        sessions: dict[str, SessionStatus] = {}
        names: dict[tuple[str, object], NameStatus] = {}
        for task, report in reports.items():
            for x in report.sessions:
                session = SessionStatus(id=x.owner.id, **_who(x.owner))
                session = sessions.setdefault(session.id, session)
                session.add(task, x.memory_bytes, x.age_seconds)
                session.connected |= x.attached
                session.cpu_seconds += x.cpu_seconds
            for x in report.names:
                kind = "variable" if x.version == VARIABLE else "published"
                name = NameStatus(name=x.name, kind=kind, **_who(x.owner))
                names.setdefault((x.name, x.version or task), name).add(
                    task, x.nbytes, x.age_seconds
                )
        return Holdings(
            sorted(sessions.values(), key=lambda x: (-x.memory_bytes, x.id)),
            sorted(names.values(), key=lambda x: (-x.memory_bytes, x.name)),
            errors,
        )

    def remove(self, removal: Removal) -> tuple[bool, dict[str, str]]:
        """Tells whether any worker had the thing, and why some didn't answer."""
        answers, errors = self._ask_all("Remove", removal)
        for task, answer in answers.items():
            if answer.HasField("error"):
                errors[task] = str(from_proto(answer.error))
        return any(answer.found for answer in answers.values()), errors

    def _ask_all(self, method: str, request: Any) -> tuple[dict[str, Any], dict[str, str]]:
        waits = {
            str(member.task): background.start(
                functools.partial(call, member, self._dialer, method, request, _ANSWER_SECONDS)
            )
            for member in self._members
        }
        answers = {}
        errors: dict[str, str] = {}
        for task, wait in waits.items():
            try:
                answers[task] = wait()
            except FarhandError as error:
                if len(errors) == len(waits) - 1:  # all have failed, as they do for a wrong token
                    raise
                errors[task] = str(error)
        return answers, errors


def _who(owner: Owner) -> dict[str, Any]:
    return {"user": owner.user, "program": owner.program, "host": owner.host, "pid": owner.pid}
