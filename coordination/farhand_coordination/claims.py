"""How a process asks for its name, and what a worker does on hearing that another has it.

The coordinator can't tell at once whether a worker was killed, frozen or only cut off. The
newcomer knocks at the worker's address, so that a restart needn't wait for a heartbeat to run out.
"""

from __future__ import annotations

import enum
import logging
import socket
import time
from dataclasses import dataclass

from farhand_core import errors
from farhand_core.names import TaskName
from farhand_core.net.addresses import Address
from farhand_protos.v1 import coordination_pb2 as pb

_log = logging.getLogger("farhand.agent")

_CONNECT_SECONDS = 1.0
_ANSWER_SECONDS = 3.0
_MARGIN_SECONDS = 3.0  # for a worker that is stopping to leave, or a silent one to be marked lost

# gRPC's own threads reply to this, or under TLS hang up, even while a kernel holds the GIL.
_KNOCK = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


class _Holder(enum.Enum):
    RUNNING = enum.auto()
    FROZEN = enum.auto()
    GONE = enum.auto()
    UNKNOWN = enum.auto()


@dataclass
class Claim:
    """What goes with a request for a name.

    Attributes:
        any_number: Whether a worker takes the first free number from that of its name.
        ranks: How many scripts were started together with this one, as ranks from 0.
        launch: What tells those from others that use the same numbers. With it, a script whose
            name is in use gets another replica's.
    """

    any_number: bool = False
    ranks: int = 0
    launch: str = ""
    _contested_since: float | None = None

    def add_to(self, hello: pb.AgentMessage.Hello) -> None:
        hello.any_number = self.any_number
        if self.ranks or self.launch:
            hello.member.launch.CopyFrom(pb.Member.Launch(id=self.launch, ranks=self.ranks))

    def revise(self, hello: pb.AgentMessage.Hello, refusal: pb.CoordinatorMessage.Refusal) -> None:
        """Prepares `hello` for another try, or raises if the name's holder is there to stay."""
        holder, found = refusal.holder, _look_at(refusal, hello.member.address)
        if found is _Holder.GONE or (found is _Holder.FROZEN and not self.any_number):
            hello.replaces = holder.incarnation
            return
        if found is not _Holder.UNKNOWN and self.any_number:
            held = TaskName.parse(holder.task)
            hello.member.task = str(TaskName(held.job, held.replica, held.task + 1))
            return
        if self._contested_since is None:
            self._contested_since = time.monotonic()
            _log.info("waiting for %s, at %s, to end", holder.task, holder.address)
        patience = _MARGIN_SECONDS + (refusal.heartbeat_timeout if found is _Holder.UNKNOWN else 0)
        if time.monotonic() - self._contested_since > patience and not self.any_number:
            raise errors.from_proto(refusal.error)


def _look_at(refusal: pb.CoordinatorMessage.Refusal, own_address: str) -> _Holder:
    holder = refusal.holder
    found = _Holder.GONE if holder.address == own_address else _knock(holder.address)
    if found is _Holder.GONE and refusal.holder_is_attached:
        return _Holder.UNKNOWN  # its address may lead elsewhere from here
    if found is _Holder.UNKNOWN and holder.state == pb.Member.LOST:
        return _Holder.GONE
    return found


def _knock(address: str) -> _Holder:
    try:
        door = socket.create_connection(Address.parse(address), _CONNECT_SECONDS)
    except OSError as error:
        return _Holder.GONE if isinstance(error, ConnectionRefusedError) else _Holder.UNKNOWN
    with door:
        try:
            door.settimeout(_ANSWER_SECONDS)
            door.sendall(_KNOCK)
            door.recv(1)
        except OSError as error:
            return _Holder.FROZEN if isinstance(error, TimeoutError) else _Holder.RUNNING
    return _Holder.RUNNING
