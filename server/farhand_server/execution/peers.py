"""How one session reaches other workers, and its collectives with them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from farhand_core.dtypes import Array
from farhand_core.net.transport import Dialer
from farhand_core.specs import TensorSpec
from farhand_core.transfer.errands import Route
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.transfer.directory import Directory
from farhand_server.transfer.mailbox import Mailbox
from farhand_server.values import Failed

if TYPE_CHECKING:
    from farhand_server.collectives.exchange import Exchange


class Peers:
    """The executor's thread collects; any other may interrupt it."""

    def __init__(self, dialer: Dialer, directory: Directory, session: str = "") -> None:
        self.session = session
        self._dialer = dialer
        self._directory = directory
        self._routes: dict[str, Route] = {}  # by the name of our client's session on the peer
        self._lock = threading.Lock()
        self._lost: dict[str, pb.Failure] = {}
        self._suspended: pb.Failure | None = None
        self._exchange: Exchange | None = None

    def dial(self, peer: pb.Peer) -> Route:
        return Route(peer.task, self._directory.find(peer), self._dialer)

    def collect(
        self,
        command: pb.Collective,
        inputs: Mapping[int, Array | Failed],
        mailbox: Mailbox,
        allocate: Callable[[TensorSpec], Array],
    ) -> dict[int, Array]:
        """Does this worker's part in a collective. Returns its ranks' results, or raises."""
        from farhand_server.collectives.calls import read_plan
        from farhand_server.collectives.exchange import Exchange

        call = read_plan(command.plan)
        exchange = Exchange(call, mailbox, self._route, allocate)
        with self._lock:
            self._exchange = exchange
            for session, failure in self._lost.items():
                exchange.lose(session, failure)
            if self._suspended:
                exchange.abort(self._suspended)
        try:
            return exchange.run(("", command.number), inputs)
        finally:
            self._exchange = None
            for member in exchange.unreachable.copy():
                self.hang_up(call.ranks[member].session)

    def lose(self, session: str, failure: pb.Failure) -> None:
        """Fails the collective in progress, and all later ones, that need a peer's session."""
        with self._lock:
            self._lost[session] = failure
            if exchange := self._exchange:
                exchange.lose(session, failure)

    def suspend(self, failure: pb.Failure | None) -> None:
        """Fails every collective with `failure`, until this is called again with `None`."""
        with self._lock:
            self._suspended = failure
            if (exchange := self._exchange) and failure:
                exchange.abort(failure)

    def hang_up(self, session: str) -> None:
        if route := self._routes.pop(session, None):
            route.close()

    def close(self) -> None:
        for session in list(self._routes):
            self.hang_up(session)

    def _route(self, peer: pb.Peer) -> Route:
        if peer.session not in self._routes:
            self._routes[peer.session] = self.dial(peer)
        return self._routes[peer.session]
