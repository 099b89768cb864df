"""Asking an address who is there, outside any session."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from queue import SimpleQueue

import grpc

from farhand._base import background
from farhand_coordination.members import Member
from farhand_core.errors import AuthenticationError, DeadlineExceededError, FarhandError
from farhand_core.net import transport
from farhand_core.net.addresses import Address
from farhand_core.net.waits import wait_for
from farhand_protos.v1 import worker_pb2 as pb
from farhand_protos.v1.worker_pb2_grpc import WorkerStub

_PROBE_SECONDS = 2.0


def probe(address: Address, dialer: transport.Dialer) -> pb.WorkerInfo:
    """Returns the worker's description. `DeadlineExceededError` means that it is there but busy."""
    return background.start(lambda: _describe(address, dialer))()


def is_alive(address: Address, dialer: transport.Dialer, task: str) -> bool:
    try:
        return probe(address, dialer).task == task
    except DeadlineExceededError:
        return True
    except AuthenticationError:
        raise
    except FarhandError:
        return False


def choose_address(member: Member, dialer: transport.Dialer) -> Address:
    """Returns whichever of a worker's addresses leads to that very process from here."""
    assert member.address is not None
    if member.external_address is None:
        return member.address
    candidates = (member.address, member.external_address)
    answers: SimpleQueue[tuple[Address, bool]] = SimpleQueue()

    def ask(address: Address) -> None:
        is_right = False
        with contextlib.suppress(FarhandError):
            is_right = _describe(address, dialer).incarnation == member.incarnation
        answers.put((address, is_right))

    for address in candidates:
        background.spawn(functools.partial(ask, address), "farhand-probe")
    for _ in candidates:
        address, is_right = wait_for(answers)
        if is_right:
            return address
    # It may only be busy, and the other address is the likelier to lead here from anywhere.
    return member.external_address


def _describe(address: Address, dialer: transport.Dialer) -> pb.WorkerInfo:
    # Connecting may take half of the time. gRPC's own threads do that even while a kernel holds
    # the worker's GIL, so a call that then runs out of time has reached a live process.
    dialer = dataclasses.replace(dialer.towards(address), heartbeat_timeout=_PROBE_SECONDS)
    with dialer.channel(address) as channel:
        try:
            return WorkerStub(channel).Describe(
                pb.DescribeRequest(), metadata=dialer.metadata(address), timeout=_PROBE_SECONDS
            )
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                raise DeadlineExceededError(f"{address} is too busy to answer") from None
            raise dialer.tls_mismatch(error, address) or transport.explain(error, address) from None
