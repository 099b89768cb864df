"""One session's copies from other workers."""

from __future__ import annotations

import threading

from farhand_core.dtypes import Array
from farhand_core.transfers import Route, Transfer
from farhand_core.transport import Dialer
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.directory import Directory


class Peers:
    """The executor's thread receives; any other may interrupt it."""

    def __init__(self, dialer: Dialer, directory: Directory) -> None:
        self._dialer = dialer
        self._directory = directory
        self._routes: dict[str, Route] = {}  # by the name of our client's session on the peer
        self._lock = threading.Lock()
        self._lost: dict[str, pb.Failure] = {}
        self._suspended: pb.Failure | None = None
        self._current: tuple[str, Transfer] | None = None

    def receive(self, command: pb.Receive, array: Array) -> pb.Failure | None:
        """Fills `array` from a peer's export. Returns the failure, if there is one."""
        session = command.source.session
        if session in self._lost:
            return self._lost[session]
        if session not in self._routes:
            self._routes[session] = Route(command.task, self._directory.find(command), self._dialer)
        transfer = Transfer(self._routes[session], command.source, array)
        with self._lock:
            if failure := self._lost.get(session) or self._suspended:
                return failure
            self._current = session, transfer
        try:
            failure = transfer.read()
        finally:
            self._current = None
        if failure and not failure.origin:
            self.hang_up(session)  # or the next copy would meet this channel's last error
        return failure

    def lose(self, session: str, failure: pb.Failure) -> None:
        """Fails the receive in progress, and all later ones, that read from a peer's session."""
        with self._lock:
            self._lost[session] = failure
            if (current := self._current) and current[0] == session:
                current[1].abort(failure)

    def suspend(self, failure: pb.Failure | None) -> None:
        """Fails every receive with `failure`, until this is called again with `None`."""
        with self._lock:
            self._suspended = failure
            if (current := self._current) and failure:
                current[1].abort(failure)

    def hang_up(self, session: str) -> None:
        if route := self._routes.pop(session, None):
            route.channel.close()

    def close(self) -> None:
        for session in list(self._routes):
            self.hang_up(session)
