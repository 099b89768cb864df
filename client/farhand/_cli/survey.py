"""Asking a cluster how each of its tasks is doing. It opens no session, and every wait is short."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import grpc

from farhand._base import background
from farhand._remote.probe import choose_address, probe
from farhand_coordination.agent import Agent
from farhand_coordination.members import Member
from farhand_core.cluster.spec import ClusterSpec
from farhand_core.errors import DeadlineExceededError, FarhandError, UnavailableError
from farhand_core.net import versions
from farhand_core.net.transport import Dialer, explain
from farhand_protos.v1.worker_pb2_grpc import WorkerStub

BUSY = "busy"
UNREACHABLE = "unreachable"


@dataclass
class DeviceStatus:
    name: str
    live_bytes: int | None = None
    memory_limit: int | None = None
    spilled_bytes: int | None = None
    peak_bytes: int | None = None


@dataclass
class TaskStatus:
    """One task, as `farhand status --json` gives it. A figure that isn't known is `None`."""

    task: str
    state: str
    address: str | None
    external_address: str | None
    preempted: bool
    error: str | None
    devices: list[DeviceStatus] = field(default_factory=list)
    sessions: int | None = None
    live_tensors: int | None = None
    ops_executed: int | None = None
    release: str | None = None
    protocol: int | None = None


def survey(
    cluster: str | ClusterSpec, dialer: Dialer, timeout: float
) -> tuple[str | None, list[TaskStatus]]:
    """Returns the coordinator's release, and the tasks.

    It asks all the workers at once, so that any number of frozen ones cost the time of one.
    """
    release, members = members_of(cluster, dialer, timeout)
    waits = background.start_each(lambda member: _ask(member, dialer), members)
    return release, [wait() for wait in waits]


def members_of(
    cluster: str | ClusterSpec, dialer: Dialer, timeout: float
) -> tuple[str | None, Iterable[Member]]:
    if isinstance(cluster, ClusterSpec):
        return None, [Member(task, 0, address) for task, address in cluster.tasks.items()]
    with Agent(cluster, dialer) as agent:
        agent._start(timeout)
        return agent._link.coordinator_version.release, agent.task_states(timeout=timeout).values()


def call(member: Member, dialer: Dialer, method: str, request: Any, timeout: float | None) -> Any:
    """Makes one call to a worker."""
    address = choose_address(member, dialer)
    near = dialer.towards(address)
    with near.channel(address) as channel:
        send = getattr(WorkerStub(channel), method)
        try:
            return send(request, metadata=near.metadata(address), timeout=timeout)
        except grpc.RpcError as error:
            raise explain(error, address) from None


def _ask(member: Member, dialer: Dialer) -> TaskStatus:
    status = TaskStatus(
        task=str(member.task),
        state=member.state.value,
        address=_text(member.address),
        external_address=_text(member.external_address),
        preempted=member.preempted,
        error=_text(member.error),
        devices=[DeviceStatus(name) for name in member.devices],
    )
    if not member.alive or member.address is None:
        return status
    try:
        address = choose_address(member, dialer)
        info = probe(address, dialer)
        if info.task != status.task:
            raise UnavailableError(f"the worker at {address} is {info.task}")
    except DeadlineExceededError:
        status.state = BUSY
    except FarhandError as error:
        status.state, status.error = UNREACHABLE, str(error)
    else:
        status.devices = [
            DeviceStatus(d.name, d.live_bytes, d.memory_limit, d.spilled_bytes, d.peak_bytes)
            for d in info.devices
        ]
        version = versions.of(info.version)
        status.release, status.protocol = version.release, version.protocol
        status.error = _text(versions.mismatch(version, "it", "this command")) or status.error
        status.sessions = info.sessions
        status.live_tensors = info.live_tensors
        status.ops_executed = info.ops_executed
    return status


def _text(value: object) -> str | None:
    return None if value is None else str(value)
