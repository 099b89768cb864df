"""Changing which cluster a session talks to."""

from __future__ import annotations

import functools
import os
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from farhand._base import background
from farhand._remote.connections import Connection, Connections, hang_up
from farhand._remote.roster import Roster
from farhand._runtime import scope
from farhand._runtime.device import Device
from farhand_coordination.agent import Agent
from farhand_coordination.members import Member
from farhand_core.cluster.spec import ClusterSpec
from farhand_core.errors import (
    CancelledError,
    FailedPreconditionError,
    UnavailableError,
    WorkerLostError,
)
from farhand_core.mutexes import Lock
from farhand_core.names import DeviceName
from farhand_core.net.transport import check_seconds

if TYPE_CHECKING:
    from farhand._cluster.multi_client import World

SpecLike: TypeAlias = ClusterSpec | Mapping[str, Any] | str | os.PathLike[str]

CONNECT_TIMEOUT = 20.0

_RETRY_PAUSE = 0.1


class ImmediateExecutionDistributedManager:
    """A session's view of its cluster. Get it from `Session.manager`."""

    def __init__(self, connections: Connections, agent: Agent | None) -> None:
        self._connections = connections
        self._agent = agent
        self._updating = Lock()
        self._world: World | None = None

    @property
    def coordination_agent(self) -> Agent | None:
        """The agent, for a session that connected through a coordinator."""
        return self._agent

    def set_or_update_server_def(
        self,
        spec: SpecLike,
        *,
        reset_context: bool = False,
        keep_alive_secs: float | None = None,
        timeout: float = CONNECT_TIMEOUT,
    ) -> None:
        """Makes the session's tasks those of `spec`. If that fails, nothing has changed.

        Queued work runs first. Tensors stay valid on tasks that keep their address, unless
        `reset_context` is set. A session with a coordinator stops following its members.

        Args:
            keep_alive_secs: The lease for connections opened from now on.
            timeout: How long to wait for queued work, and for new tasks to come up.
        """
        deadline = time.monotonic() + check_seconds("timeout", timeout)
        self._switch(as_spec(spec), reset_context, keep_alive_secs, deadline)

    def initialize_local_only_context(self) -> None:
        """Leaves every worker, and frees this session's tensors there. Ops then run locally."""
        self._switch(None, True, None, time.monotonic())

    def enable_collective_ops(
        self,
        size: int | None = None,
        *,
        listen: str | None = None,
        lane_port: int = 0,
        timeout: float = 600.0,
    ) -> World:
        """Meets the other ranks, after which a collective of one tensor is this process's part.

        The ranks are the tasks numbered 0 to `size - 1` in this process's job. If one is replaced,
        all call this again.

        Args:
            size: By default `FARHAND_WORLD_SIZE`, which `farhand run` sets.
            listen: Where the other ranks reach this one. By default, a free port on the interface
                that leads to the coordinator.
            lane_port: The bulk lane's, on the same host. By default, a free one.
            timeout: How long to wait for the others, here and in each collective.
        """
        from farhand._cluster.multi_client import World

        self._connections.check_open()
        if self._agent is None:
            raise FailedPreconditionError("ranks meet through a coordinator, and a spec has none")
        dialer = self._connections.dialer
        world = World(
            self._agent, dialer, size, listen=listen, lane_port=lane_port, timeout=timeout
        )
        world._enter()
        self._leave_world()
        self._world = world
        return world

    def check_remote_alive(self, task: str | Device) -> bool:
        """Tells, within a few seconds, whether a task's process answers. A busy one does."""
        connections = self._connections
        found = connections.find(DeviceName.parse(str(task)))
        connections.roster.refresh()
        member = connections.roster.members().get(found)
        return member is not None and connections.is_alive(member)

    def _leave_world(self) -> None:
        if self._world is not None:
            self._world._close()

    def _switch(
        self, spec: ClusterSpec | None, reset: bool, keep_alive_secs: float | None, deadline: float
    ) -> None:
        connections, roster = self._connections, Roster(spec)
        with self._updating:
            connections.check_open()
            if not reset:
                connections.drain(deadline)
            members = roster.members()
            kept = {
                task
                for task, connection in connections.live().items()
                if not reset
                and task in members
                and members[task].address == connection.member.address
            }
            lease = connections.keep_alive_secs
            if keep_alive_secs is not None:
                lease = check_seconds("keep_alive_secs", keep_alive_secs)
            awaited = sorted(spec._awaited() - kept) if spec else []  # others open on first use
            added = self._open_all([members[task] for task in awaited], lease, deadline)
            connections.roster, connections.keep_alive_secs = roster, lease
            for task in connections.live().keys() - kept:
                what = "was reset" if task in members and reset else "was removed from the cluster"
                connections.drop(task, WorkerLostError(f"{task} {what}", task=str(task)))
            for connection in added:
                connections.adopt(connection)
            if not members:
                scope.clear_default_device(connections.owner)

    def _open_all(self, members: list[Member], lease: float, deadline: float) -> list[Connection]:
        """Connects to all of `members` at once, or to none."""
        opened: list[Connection] = []
        abandoned = threading.Event()

        def open_one(member: Member) -> None:
            while True:
                try:
                    opened.append(self._connections.open(member, lease, deadline))
                    break
                except WorkerLostError as error:  # it may still be starting
                    if time.monotonic() + _RETRY_PAUSE >= deadline or abandoned.wait(_RETRY_PAUSE):
                        cause = str(error).removeprefix(f"{member.task} is lost: ")
                        raise UnavailableError(f"{member.task}: {cause}", task=error.task) from None
            if abandoned.is_set():
                abandon()

        def abandon() -> None:
            abandoned.set()
            links = [connection.link for connection in opened.copy()]
            hang_up(links, CancelledError("connecting was abandoned"))

        try:
            for wait in [background.start(functools.partial(open_one, m)) for m in members]:
                wait()
        except BaseException:
            abandon()
            raise
        return opened


def as_spec(spec: SpecLike) -> ClusterSpec:
    if isinstance(spec, str | os.PathLike):
        return ClusterSpec.from_file(spec)
    return ClusterSpec(spec)
