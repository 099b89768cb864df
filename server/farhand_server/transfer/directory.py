"""Where a worker may find its peers."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from farhand_core.errors import DeadlineExceededError, WorkerLostError
from farhand_core.names import TaskName
from farhand_core.net.addresses import Address
from farhand_protos.v1 import worker_pb2 as pb

if TYPE_CHECKING:
    from farhand_coordination.agent import Agent
    from farhand_coordination.members import Member

_REFRESH_SECONDS = 2.0


class Directory:
    """With a coordinator, only registered addresses are dialled. Without, the client's are."""

    def __init__(self) -> None:
        self.agent: Agent | None = None

    def find(self, peer: pb.Peer) -> Address:
        if self.agent is None:
            return Address.parse(peer.address)
        task = TaskName.parse(peer.task)
        member: Member | None = self.agent.members().get(task)
        if member is None or member.incarnation != peer.incarnation:
            # The client may have heard of the peer a moment before this worker did.
            # While the coordinator is down, the last address known is the one to try.
            patience = _REFRESH_SECONDS if member else self.agent.heartbeat_timeout
            with contextlib.suppress(DeadlineExceededError):
                member = self.agent.task_states(timeout=patience).get(task)
        if member is None or member.address is None:
            raise WorkerLostError(f"{task} is not registered with the coordinator", task=str(task))
        return member.address
