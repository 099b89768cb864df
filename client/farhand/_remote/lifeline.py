"""A connection on which nothing is said, and whose end tells a worker that this process is gone."""

from __future__ import annotations

import contextlib
import socket
import subprocess
import threading

import grpc

from farhand._base import background
from farhand_core.transfer.errands import Route

_CONNECT_SECONDS = 2.0

# A tunnel that drops hangs up too. So through one, a shell that outlives this process sends a byte.
_MOURNER = ["sh", "-c", "read _; echo"]


class Lifeline:
    """It goes to the bulk lane's port. Without one, a killed client's lease has to run out."""

    def __init__(self, route: Route, session: str) -> None:
        self._route = route
        self._session = session
        self._socket: socket.socket | None = None
        self._mourner: subprocess.Popen[bytes] | None = None
        self._tying = threading.Lock()
        self._is_tied = self._is_cut = False

    def tie(self) -> None:
        """Starts to connect, the first time. Through a tunnel it does so after each outage too."""
        if self._route.dialer.tunnel or (self._route.lane.is_worth_a_try and not self._is_tied):
            self._is_tied = True
            background.spawn(self._connect, "farhand-lifeline")

    def cut(self) -> None:
        self._is_cut = True
        self._let_go()

    def _let_go(self) -> None:
        mourner, self._mourner = self._mourner, None
        if mourner is not None:
            with mourner:
                mourner.kill()
        if self._socket is not None:
            self._socket.close()

    def _connect(self) -> None:
        route = self._route
        request = route.lane.ticket_request()
        request.lifeline = self._session
        # A channel that is closed raises the last of these.
        with self._tying, contextlib.suppress(grpc.RpcError, OSError, ValueError):
            self._let_go()
            ticket = route.admit(request, metadata=route.metadata)
            if ticket.port:
                address = route.address._replace(port=ticket.port)
                line = self._socket = route.dialer.connect(address, _CONNECT_SECONDS)
                port = 0 if route.dialer.tunnel else line.getsockname()[1]
                line.sendall(ticket.secret + port.to_bytes(2, "little"))
                if route.dialer.tunnel:
                    self._mourner = subprocess.Popen(
                        _MOURNER,
                        stdin=subprocess.PIPE,
                        stdout=line.fileno(),
                        stderr=subprocess.DEVNULL,
                        start_new_session=True,
                    )
        if self._is_cut:
            self.cut()
