"""Changing which cluster a session talks to."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from farhand._remote.connections import Connections
from farhand._runtime.device import Device
from farhand_coordination.agent import Agent
from farhand_core.cluster.spec import ClusterSpec
from farhand_core.errors import FailedPreconditionError
from farhand_core.names import DeviceName
from farhand_core.net.transport import check_seconds

if TYPE_CHECKING:
    from farhand._cluster.multi_client import World

SpecLike: TypeAlias = ClusterSpec | Mapping[str, Any] | str | os.PathLike[str]

CONNECT_TIMEOUT = 20.0


class ImmediateExecutionDistributedManager:
    """A session's view of its cluster. Get it from `Session.manager`."""

    def __init__(self, connections: Connections, agent: Agent | None) -> None:
        self._connections = connections
        self._agent = agent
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
        self._connections.switch(as_spec(spec), reset_context, keep_alive_secs, deadline)

    def initialize_local_only_context(self) -> None:
        """Leaves every worker, and frees this session's tensors there. Ops then run locally."""
        self._connections.switch(None, True, None, time.monotonic())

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
        if dialer.tunnel:
            raise FailedPreconditionError(
                "ranks call each other, and nothing can call a process that connected with ssh=. "
                "Run the ranks inside the cluster's network"
            )
        world = World(
            self._agent, dialer, size, listen=listen, lane_port=lane_port, timeout=timeout
        )
        self._leave_world()
        self._world = world
        return world

    def check_remote_alive(self, task: str | Device) -> bool:
        """Tells, within a few seconds, whether a task's process answers. A busy one does."""
        return self._connections.answers(DeviceName.parse(str(task)))

    def _leave_world(self) -> None:
        if self._world is not None:
            self._world._close()


def as_spec(spec: SpecLike) -> ClusterSpec:
    if isinstance(spec, str | os.PathLike):
        return ClusterSpec.from_file(spec)
    return ClusterSpec(spec)
