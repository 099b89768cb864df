"""The bulk lane's listener. It admits only callers whom gRPC has just given a ticket."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError

from farhand_core.daemon.sparing import refusals
from farhand_core.errors import InvalidArgumentError, UnavailableError
from farhand_core.net import tls
from farhand_core.net.addresses import Address
from farhand_core.net.tls import Credentials
from farhand_core.transfer import lane
from farhand_core.transfer.lane import SECRET_BYTES, Connection
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.transfer.porter import Porter
from farhand_server.transfer.transfers import TransferService

_TICKET_SECONDS = 30.0
_MAX_TICKETS = 4096
_GREETING_SECONDS = 5.0
_MAX_STRANGERS = 256  # connections that have yet to show a ticket
_LINGER_SECONDS = 0.1  # how long a connection keeps its thread after a request
_IDLE_SECONDS = 300.0
_NAME_LENGTH = 200


class _Issued(NamedTuple):
    proof: bytes
    patience: float
    expiry: float
    is_direct: bool
    lifeline: str


class LaneServer:
    """Gives each busy connection a thread. Until `start`, it tells callers there is no lane."""

    def __init__(
        self,
        service: TransferService,
        hold: Callable[[str, socket.socket], None] = lambda session, line: None,
        keep: Callable[[Connection, pb.Pickup], bool] = lambda connection, pickup: False,
    ) -> None:
        """`hold` serves a session's lifeline. `keep` tells if it has taken a connection over."""
        self._service = service
        self._hold = hold
        self._keep = keep
        self._ports: dict[str, int] = {}
        self._own_ports: dict[int, int] = {}
        self._lock = threading.Lock()
        self._tickets: dict[bytes, _Issued] = {}  # by the secret's hash, oldest first
        self._strangers = threading.Semaphore(_MAX_STRANGERS)
        self._connections: set[Connection] = set()
        self._idle: dict[Connection, float] = {}  # since when
        self._porter = Porter(self._lock, self._drop_stale, _IDLE_SECONDS / 10)
        self._listener: socket.socket | None = None

    def methods(self) -> dict[str, Any]:
        handler = grpc.unary_unary_rpc_method_handler(
            lambda request, context: self.issue(request),
            pb.TicketRequest.FromString,
            pb.Ticket.SerializeToString,
        )
        return {"Admit": handler}

    def start(
        self,
        bound: Address,
        credentials: Credentials | None,
        port: int = 0,
        mapped: Mapping[Address, int] | None = None,
    ) -> None:
        """Listens on the host where gRPC is `bound`.

        `mapped` has the lane's port for callers who dial gRPC at some other address.
        """
        for number in (port, *(mapped or {}).values()):
            if not 0 <= number <= 65535:
                raise InvalidArgumentError(f"a lane port is from 0 to 65535, not {number}")
        if not lane.is_enabled():
            return
        self._context = credentials and credentials.context(server_side=True)
        self._spares_neighbours = bool(credentials and credentials.is_from_token)
        self._listener = _listen(bound._replace(port=port))
        self._own_ports = {bound.port: self._listener.getsockname()[1]}
        self._ports = {str(address): port for address, port in (mapped or {}).items()}
        threading.Thread(
            target=self._accept, args=[self._listener], name="farhand-lane", daemon=True
        ).start()

    def issue(self, request: pb.TicketRequest) -> pb.Ticket:
        # A caller who dialled some other port came through a tunnel or a port mapping. Nothing
        # says that the lane's own port leads here from there.
        dialled = request.address.rpartition(":")[2]
        mapped = self._ports.get(request.address)
        port = mapped or self._own_ports.get(int(dialled) if dialled.isdecimal() else 0)
        if not port or (mapped and request.lifeline):  # what maps a port may hang up by itself
            return pb.Ticket()
        # A loopback address proves nothing: it may be a published port, or a tunnel's end.
        is_direct = self._spares_neighbours and not mapped and request.machine == lane.machine()
        secret = b"\0" + secrets.token_bytes(SECRET_BYTES - 1)  # no handshake begins like this
        proof = secrets.token_bytes(SECRET_BYTES)
        patience = min(request.patience, _IDLE_SECONDS) if request.patience > 0.01 else 0.01
        with self._lock:
            self._tickets[_hashed(secret)] = _Issued(
                proof,
                patience,
                time.monotonic() + _TICKET_SECONDS,
                is_direct,
                request.lifeline[:_NAME_LENGTH],
            )
            if len(self._tickets) > _MAX_TICKETS:
                del self._tickets[next(iter(self._tickets))]
        return pb.Ticket(port=port, secret=secret, proof=proof, is_direct=is_direct)

    def stop(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            listener.close()
        with self._lock:
            self._tickets.clear()
            for connection in self._connections:
                connection.cancel()
            for connection in list(self._idle):
                self._drop(connection)
            self._porter.stop()

    def _accept(self, listener: socket.socket) -> None:
        while self._listener is listener:
            try:
                sock, _ = listener.accept()
            except OSError:
                time.sleep(0.01)  # out of file descriptors, or stopped
                continue
            if not self._strangers.acquire(blocking=False):
                sock.close()
                continue
            if not _spawn(self._admit, sock):
                self._strangers.release()
                sock.close()

    def _admit(self, sock: socket.socket) -> None:
        try:
            connection, ticket = self._greet(sock)
        except OSError as error:
            if isinstance(error, ConnectionRefusedError):
                refusals.warning("refused a connection to the bulk lane: %s", error)
            sock.close()
            return
        finally:
            self._strangers.release()
        with contextlib.suppress(OSError):
            if ticket.lifeline:
                self._hold(ticket.lifeline, sock)
            else:
                connection.send(ticket.proof)
                connection.set_patience(ticket.patience)
                self._serve(connection, ticket.patience)
                return
        with self._lock:
            self._drop(connection)

    def _serve(self, connection: Connection, patience: float) -> None:
        """Answers requests until they pause, and then leaves the connection to the porter."""
        is_paused = is_kept = False
        try:
            with contextlib.suppress(OSError, DecodeError):
                while not is_kept and connection.is_readable(_LINGER_SECONDS):
                    request = pb.LaneRequest.FromString(connection.receive_frame())
                    if request.HasField("pickup"):
                        is_kept = self._keep(connection, request.pickup)
                    else:
                        self._service.answer(connection, request, patience)
                is_paused = True
        finally:
            with self._lock:
                if is_kept:
                    self._connections.discard(connection)
                elif is_paused and self._listener:
                    self._porter.watch(
                        connection, functools.partial(self._wake, connection, patience)
                    )
                    self._idle[connection] = time.monotonic()
                    self._porter.remind()
                else:
                    self._drop(connection)

    def _wake(self, connection: Connection, patience: float) -> None:
        del self._idle[connection]
        self._porter.ignore(connection)
        if not _spawn(self._serve, connection, patience):
            self._drop(connection)

    def _drop_stale(self) -> bool:
        for connection, since in list(self._idle.items()):
            if time.monotonic() - since > _IDLE_SECONDS:
                self._drop(connection)
        return bool(self._idle)

    def _drop(self, connection: Connection) -> None:
        if self._idle.pop(connection, None):
            self._porter.ignore(connection)
        self._connections.discard(connection)
        connection.close()

    def _greet(self, sock: socket.socket) -> tuple[Connection, _Issued]:
        """Takes the caller's ticket, which is then used up."""
        sock.settimeout(_GREETING_SECONDS)
        connection = Connection(sock)
        try:
            lacks_tls = self._context is not None and not tls.is_offered(sock)
            if self._context and not lacks_tls:
                connection.secure(self._context)
            secret = connection.receive(SECRET_BYTES)
            with self._lock:
                ticket = self._tickets.pop(_hashed(secret), None)
                if ticket is None or time.monotonic() > ticket.expiry:
                    raise ConnectionRefusedError("the ticket is wrong, used or too old")
                if lacks_tls and not (ticket.is_direct or ticket.lifeline):
                    raise ConnectionRefusedError("the ticket is for a connection with TLS")
                connection.is_direct = lacks_tls and ticket.is_direct
                self._connections.add(connection)
        except BaseException:
            connection.close()
            raise
        return connection, ticket


def _spawn(target: Callable[..., None], *arguments: object) -> bool:
    try:
        threading.Thread(target=target, args=arguments, name="farhand-lane", daemon=True).start()
    except RuntimeError:  # out of threads; the caller falls back to gRPC
        return False
    return True


def _hashed(secret: bytes) -> bytes:
    """Keeps the time that a lookup takes from saying anything about the secrets."""
    return hashlib.sha256(secret).digest()


def _listen(address: Address) -> socket.socket:
    try:
        if address.is_wildcard and socket.has_dualstack_ipv6():  # as gRPC does
            return socket.create_server(
                ("::", address.port), family=socket.AF_INET6, backlog=1024, dualstack_ipv6=True
            )
        family, _, _, _, where = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        return socket.create_server(where, family=family, backlog=1024)
    except OSError as error:
        raise UnavailableError(
            f"can't listen on {address} for the bulk lane: {error.strerror}"
        ) from None
