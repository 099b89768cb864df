"""Where a session is, against how far its stream had got before. No I/O lives here."""

from __future__ import annotations

import functools

from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.recovery.history import Parked


def stream_and_epoch(session: str) -> tuple[str, int]:
    stream, _, epoch = session.partition(".")
    return stream, int(epoch) if epoch.isdecimal() else 0


class Replay:
    """An op is *old* if an earlier session is known to have run it.

    Attributes:
        batch: The one that is running, or else the last.
        is_quiet: Whether the client has had the replies for the work at hand.
        parked: What the last session on this process had, until this one gets there.
        agreed: The id of the latest write that a peer has made, and that this one must make too.
        reached: While that lies ahead, the id of the latest op that has come up.
    """

    def __init__(self, terms: pb.Replay) -> None:
        self.terms = terms
        self.batch = terms.cut
        self.parked: Parked | None = None
        self.agreed, self.reached = 0, 1
        self.is_quiet = (terms.heard.batch, terms.heard.request != 0) > (terms.cut + 1, False)
        self._peers = {stream_and_epoch(peer.session)[0]: peer for peer in terms.moved}
        self.plan = functools.lru_cache(maxsize=64)(self._plan)

    @property
    def is_behind(self) -> bool:
        """Tells whether any old op is yet to come."""
        return self.is_quiet or self.parked is not None

    @property
    def owes_write(self) -> bool:
        return self.reached <= self.agreed

    @property
    def is_careful(self) -> bool:
        return self.batch <= self.terms.careful_until > 0

    @property
    def has_passed_heard(self) -> bool:
        """Tells, at the end of a batch, whether the client has heard of nothing later."""
        heard = self.terms.heard
        return self.batch + (not heard.request) >= heard.batch

    @property
    def is_at_landmark(self) -> bool:
        """Tells whether the batch is the last that was heard of, or the one that was parked."""
        is_parked = self.parked is not None and self.parked.batch == self.batch
        return is_parked or (self.is_quiet and self.has_passed_heard)

    def is_old(self, id: int) -> bool:
        return self.is_quiet or (self.parked is not None and id not in self.parked.unrun)

    def peer(self, peer: pb.Peer) -> pb.Peer:
        """Returns where a peer is now."""
        return self._peers.get(stream_and_epoch(peer.session)[0], peer)

    def _plan(self, serialised: bytes) -> bytes:
        """Returns a `CollectivePlan` with its ranks where they are now."""
        plan = pb.CollectivePlan.FromString(serialised)
        for rank in plan.ranks:
            rank.CopyFrom(self.peer(rank))
        return plan.SerializeToString()
