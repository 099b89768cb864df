"""How a process asks for its name, and what a worker does on hearing that another has it.

A broken stream doesn't tell the coordinator whether a worker was killed or only cut off. The
newcomer looks at the worker's address, so that a restart needn't wait for a heartbeat to run out.
"""

from __future__ import annotations

import logging
import socket
import time
from dataclasses import dataclass

from farhand_core import errors
from farhand_core.addresses import Address
from farhand_core.names import TaskName
from farhand_protos.v1 import coordination_pb2 as pb

_log = logging.getLogger("farhand.agent")

_KNOCK_SECONDS = 1.0
_MARGIN_SECONDS = 3.0  # beyond the heartbeat timeout, by when a frozen worker is lost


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
        holder = refusal.holder
        if not refusal.holder_is_attached:
            listens = holder.address != hello.member.address and _listens(holder.address)
            if listens is False or (listens is None and holder.state == pb.Member.LOST):
                hello.replaces = holder.incarnation
                return
            if listens and self.any_number:
                held = TaskName.parse(holder.task)
                hello.member.task = str(TaskName(held.job, held.replica, held.task + 1))
                return
        if self._contested_since is None:
            self._contested_since = time.monotonic()
            _log.info("waiting to see whether %s still runs at %s", holder.task, holder.address)
        waited = time.monotonic() - self._contested_since
        if waited > refusal.heartbeat_timeout + _MARGIN_SECONDS and not self.any_number:
            raise errors.from_proto(refusal.error)


def _listens(address: str) -> bool | None:
    """Tells whether any process has `address`, or returns `None` if its machine doesn't say."""
    try:
        socket.create_connection(Address.parse(address), _KNOCK_SECONDS).close()
    except ConnectionRefusedError:
        return False
    except OSError:
        return None
    return True
