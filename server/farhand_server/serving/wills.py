"""Where an estate is while its task has no process: with an heir, or else on the disk."""

from __future__ import annotations

import contextlib
import hashlib
import time
from collections.abc import Iterator, Sequence

from farhand_coordination.agent import Agent
from farhand_coordination.members import Member
from farhand_core.errors import FarhandError
from farhand_core.names import TaskName
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.recovery.vault import MOURNING_SECONDS, Part, Vault

_CALL_SECONDS = 2.0


class Register:
    """The coordinator's keys that name each task's heir. Without one, nobody has an heir."""

    def __init__(self, agent: Agent | None) -> None:
        self._agent = agent

    def workers(self) -> dict[str, Member]:
        """Returns the live ones, in order."""
        members = sorted(self._agent.members().items()) if self._agent else []
        return {str(task): member for task, member in members if member.alive and member.address}

    def heir(self, home: str) -> str | None:
        """Raises if the coordinator doesn't answer, as `appoint` does."""
        heir = self._agent and self._agent.try_get(_key(home), timeout=_CALL_SECONDS)
        return heir if isinstance(heir, str) else None

    def appoint(self, home: str, heir: str) -> None:
        assert self._agent
        self._agent.put(_key(home), heir, overwrite=True, timeout=_CALL_SECONDS)

    def clear(self, home: str) -> None:
        if self._agent:
            with contextlib.suppress(FarhandError):
                self._agent.delete(_key(home), timeout=_CALL_SECONDS)


class Drawer:
    """Notes on this machine's disk, each of which names the files of an estate.

    Args:
        cluster: What tells this cluster's tasks from those of the same name in another.
    """

    def __init__(self, vault: Vault, cluster: str) -> None:
        self._vault = vault
        self._cluster = cluster

    def leave(self, home: str, keeper: str, copy: pb.Copy, parts: Sequence[Part]) -> None:
        name = f"will.{self._tag(home)}.{self._tag(keeper)}."
        self._vault.leave_note(name, copy.SerializeToString(), parts)

    def take(self, task: str) -> Iterator[pb.Copy]:
        """Yields the task's own estate and those that it kept, unless another process was first."""
        for written, note in self._vault.take_notes(f"will*.{self._tag(task)}.*"):
            if time.time() - written < MOURNING_SECONDS:
                yield pb.Copy.FromString(note)

    def _tag(self, task: str) -> str:
        return hashlib.sha256(f"{self._cluster}\n{task}".encode()).hexdigest()[:32]


def _key(home: str) -> str:
    task = TaskName.parse(home)
    return f"farhand/heirs/{task.job}/{task.replica}/{task.task}"
