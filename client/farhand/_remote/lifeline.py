"""A connection on which nothing is said, and whose end tells a worker that this process is gone."""

from __future__ import annotations

import contextlib
import socket

import grpc

from farhand._base import background
from farhand_core.transfer.errands import Route

_CONNECT_SECONDS = 2.0


class Lifeline:
    """It goes to the bulk lane's port. Without one, a killed client's lease has to run out."""

    def __init__(self, route: Route, session: str) -> None:
        self._route = route
        self._session = session
        self._socket: socket.socket | None = None
        self._is_cut = False

    def tie(self) -> None:
        """Starts to connect."""
        if self._route.lane.is_worth_a_try:
            background.spawn(self._connect, "farhand-lifeline")

    def cut(self) -> None:
        self._is_cut = True
        if self._socket is not None:
            self._socket.close()

    def _connect(self) -> None:
        route = self._route
        request = route.lane.ticket_request()
        request.lifeline = self._session
        with contextlib.suppress(grpc.RpcError, OSError, ValueError):  # the last, once it is closed
            ticket = route.admit(request, metadata=route.metadata)
            if ticket.port:
                address = route.address._replace(port=ticket.port)
                line = self._socket = socket.create_connection(address, _CONNECT_SECONDS)
                line.sendall(ticket.secret + line.getsockname()[1].to_bytes(2, "little"))
        if self._is_cut:
            self.cut()
