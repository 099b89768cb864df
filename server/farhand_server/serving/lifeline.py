"""Telling a client that has died from one that is out of reach, which has a long lease.

gRPC doesn't say why a stream ended. So a client also holds a plain connection on which nothing
is said. No outage ends that in good order, but the client's system does, once the client is gone.
A tunnel hangs up in either case, so there the client leaves something behind that sends a byte.
"""

from __future__ import annotations

import contextlib
import socket
import time

from farhand_server.serving.worker import Worker

_TUNNELLED = 0
_LOOK_SECONDS = 1.0
_LOOKS = 5  # for the stream to end too, or else the client has merely lost this connection


def hold(worker: Worker, name: str, line: socket.socket) -> None:
    """Ends a session if its client hangs up `line`. Returns once either is over."""
    # A proxy or a tunnel hangs up when it stops itself. Unlike most NAT, it changes the port.
    port = int.from_bytes(line.recv(2, socket.MSG_WAITALL), "little")
    if port not in (_TUNNELLED, line.getpeername()[1]):
        return
    line.settimeout(_LOOKS * _LOOK_SECONDS)
    while name in worker.sessions():
        with contextlib.suppress(TimeoutError):
            if line.recv(1) or port != _TUNNELLED:
                _end_if_deserted(worker, name)
            return


def _end_if_deserted(worker: Worker, name: str) -> None:
    for _ in range(_LOOKS):
        if (session := worker.sessions().get(name)) is None:
            return
        time.sleep(_LOOK_SECONDS)
        if not session.is_attached:
            session.end()
