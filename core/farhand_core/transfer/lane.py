"""The bulk lane's connections: plain TCP or TLS, straight from and into arrays.

grpcio copies every message several times; a socket copies it once. A caller gets a ticket over
gRPC, which admits one connection, and then makes requests on it one at a time. Each request or
reply is a length of four bytes, lowest first, and that much protobuf. Data follows bare.

TLS costs several times the work of a plain socket. So where it comes from the token, a connection
that is known never to leave the machine does without.
"""

from __future__ import annotations

import contextlib
import functools
import hmac
import logging
import os
import select
import socket
import ssl
import struct
import time
from pathlib import Path

from farhand_core.errors import InvalidArgumentError
from farhand_core.limits import MAX_MESSAGE_BYTES
from farhand_core.mutexes import Lock
from farhand_core.net import traffic
from farhand_core.net.addresses import Address
from farhand_core.net.tls_stream import TlsStream
from farhand_core.net.transport import Dialer
from farhand_core.platforms import IS_POSIX
from farhand_core.transfer import loans
from farhand_protos.v1 import worker_pb2 as pb

log = logging.getLogger("farhand.lane")

SECRET_BYTES = 16

TRIES = 3
"""Connections in a row that move nothing. Then it is gRPC's turn, which tells busy from dead."""

_LENGTH = struct.Struct("<I")
_CONNECT_SECONDS = 1.0
_FIRST_PAUSE = 30.0  # before a lane that was out of reach gets another try; it then doubles
_MAX_IDLE = 8
_CUT = (ConnectionResetError, BrokenPipeError)

_MAX_CALL_BYTES = 1 << 30  # macOS refuses to send or receive over 2 GiB in one call


def is_enabled() -> bool:
    choice = os.environ.get("FARHAND_BULK") or "lane"
    if choice not in ("lane", "grpc"):
        raise InvalidArgumentError(f"FARHAND_BULK is 'lane' or 'grpc', not {choice!r}")
    return choice == "lane" and IS_POSIX  # on Windows, sockets take other options


@functools.cache
def machine() -> str:
    """Returns a name that only processes with the same loopback interface have in common."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        import psutil

        return f"{socket.gethostname()} {psutil.boot_time()}"


class Connection:
    """One end of a connection. Every way in which it can break, or go silent, is an `OSError`.

    Attributes:
        is_direct: Whether it is known never to leave the machine.
    """

    def __init__(self, sock: socket.socket) -> None:
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.is_direct = False
        self._socket = sock
        self._flags = 0
        self._tls: TlsStream | None = None
        self._pid = os.getpid()
        self._unsent, self._unframed = bytearray(), bytearray()

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def has_unread(self) -> bool:
        """Tells whether there are bytes to receive that the socket no longer shows."""
        return self._tls is not None and self._tls.has_unread

    @property
    def is_local(self) -> bool:
        """Tells whether the other end is on this machine, though that may be only a relay."""
        here, there = self._socket.getsockname()[0], self._socket.getpeername()[0]
        return here == there or Address(there, 0).is_loopback

    @property
    def is_starved(self) -> bool:
        """Tells whether other threads keep this one from decrypting at a useful rate."""
        return self._tls is not None and self._tls.is_starved

    def secure(self, context: ssl.SSLContext, hostname: str | None = None) -> None:
        """Starts TLS: as the caller of `hostname`, or else as the server."""
        self._tls = TlsStream(self._socket, context, hostname)

    def set_patience(self, seconds: float) -> None:
        """Sets how long a send or a receive may go without moving a byte."""
        # With the kernel keeping time, one call moves a whole tensor and takes the GIL just once.
        self._socket.settimeout(None)
        timeval = struct.pack("ll", *divmod(max(1, int(seconds * 1e6)), 1_000_000))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, timeval)
        self._flags = socket.MSG_WAITALL

    def send(self, data: bytes | memoryview) -> None:
        traffic.count_sent(len(data))
        if self._tls:
            self._tls.send(memoryview(data))
            return
        for start in range(0, len(data), _MAX_CALL_BYTES):
            self._socket.sendall(data[start : start + _MAX_CALL_BYTES])

    def send_frame(self, message: bytes, data: bytes | memoryview = b"") -> None:
        self.send(b"".join((_LENGTH.pack(len(message)), message, data)))

    def receive_some(self, target: memoryview) -> int:
        """Fills the start of `target`, and without TLS usually all of it. Returns how much."""
        if self._tls:
            count = self._tls.receive_some(target)
        else:
            count = self._socket.recv_into(target[:_MAX_CALL_BYTES], 0, self._flags)
        if not count:
            raise ConnectionResetError("the other end hung up")
        traffic.count_received(count)
        return count

    def receive_into(self, target: memoryview) -> None:
        while target:
            target = target[self.receive_some(target) :]

    def receive(self, count: int) -> bytes:
        data = bytearray(count)
        self.receive_into(memoryview(data))
        return bytes(data)

    def receive_frame(self) -> bytes:
        return self.receive(_checked_length(self.receive(_LENGTH.size)))

    def is_readable(self, seconds: float) -> bool:
        """Waits for something to receive, or for the other end to hang up."""
        if self.has_unread:
            return True
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(max(0.0, seconds) * 1000))

    def stop_blocking(self) -> None:
        """From now on frames go by `queue_frame` and `send_queued`, and come by `take_frames`."""
        self._socket.setblocking(False)
        self._flags = 0

    def queue_frame(self, message: bytes) -> None:
        length = _LENGTH.pack(len(message))
        traffic.count_sent(len(length) + len(message))
        if self._tls:
            self._unsent += self._tls.encrypt(memoryview(length + message))
        else:
            self._unsent += length
            self._unsent += message

    def send_queued(self) -> bool:
        """Sends as much as the socket takes, and tells whether that was all."""
        with contextlib.suppress(BlockingIOError):
            del self._unsent[: self._socket.send(self._unsent)]
        return not self._unsent

    def take_frames(self, room: memoryview) -> list[bytes] | None:
        """Receives once, by way of `room`.

        Returns the frames that are whole by that, or `None` if nothing came.
        """
        unframed, frames = self._unframed, []
        try:
            unframed += room[: self.receive_some(room)]
        except BlockingIOError:
            return None
        while len(unframed) >= _LENGTH.size:
            end = _LENGTH.size + _checked_length(unframed)
            if len(unframed) < end:
                break
            frames.append(memoryview(unframed)[_LENGTH.size : end].tobytes())
            del unframed[:end]
        return frames

    def cancel(self) -> None:
        """Breaks off whatever another thread is doing with this connection."""
        if os.getpid() != self._pid:  # a forked child shares the socket with its parent
            return
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()


def _checked_length(frame: bytes | bytearray) -> int:
    length: int = _LENGTH.unpack_from(frame)[0]
    if length > MAX_MESSAGE_BYTES:
        raise ConnectionAbortedError(f"a frame of {length} bytes is too long")
    return length


class Lane:
    """The pool of one caller's connections to one worker."""

    def __init__(self, task: str, address: Address, dialer: Dialer) -> None:
        """`address` is where gRPC reaches the worker. The lane is on the same host."""
        self._task = task
        self._address = address
        self._dialer = dialer
        # Noticing silence can take twice this, and gRPC needs the other half of the timeout.
        self.patience = dialer.heartbeat_timeout / 4
        self._lock = Lock()
        self.may_borrow = loans.IS_SUPPORTED  # until the system refuses to read that process
        self._idle: list[Connection] = []
        self._is_closed = not is_enabled()
        self._shunned_until = 0.0
        self._pause = _FIRST_PAUSE
        self._cuts = 0

    @property
    def is_worth_a_try(self) -> bool:
        return not self._is_closed and time.monotonic() >= self._shunned_until

    def ticket_request(self) -> pb.TicketRequest:
        here = "" if self._dialer.tunnel else machine()
        return pb.TicketRequest(address=str(self._address), patience=self.patience, machine=here)

    def take(self) -> Connection | None:
        with self._lock:
            return self._idle.pop() if self._idle else None

    def give_back(self, connection: Connection) -> None:
        with self._lock:
            if not self._is_closed and len(self._idle) < _MAX_IDLE:
                self._idle.append(connection)
                return
        connection.close()

    def open(self, ticket: pb.Ticket) -> Connection | None:
        """Returns a new connection, or `None` if transfers have to do without the lane.

        Raises `OSError` for a cut, which is worth another ticket.
        """
        if not ticket.port:
            self._is_closed = True
            log.info("%s has no bulk lane at %s, so transfers use gRPC", self._task, self._address)
            return None
        address = self._address._replace(port=ticket.port)
        try:
            connection = self._dial(address, ticket)
            self._cuts = 0
            return connection
        except OSError as error:
            self._cuts += 1
            if isinstance(error, _CUT) and self._cuts < TRIES:
                raise
            if self._shun():
                log.warning(
                    "can't use the bulk lane of %s at %s (%s), so transfers use gRPC, which is "
                    "slower. Open that port, or set FARHAND_BULK=grpc",
                    *(self._task, address, error.strerror or error),
                )
            return None

    def drop_idle(self) -> None:
        """Whatever broke one connection has likely broken the rest."""
        while connection := self.take():
            connection.close()

    def close(self) -> None:
        self._is_closed = True
        self.drop_idle()

    def _shun(self) -> bool:
        """Puts the next try off, and tells whether that is for the first time."""
        with self._lock:
            is_first, now = not self._shunned_until, time.monotonic()
            if now >= self._shunned_until:  # a transfer's stripes fail together, and count once
                self._shunned_until = now + self._pause
                self._pause *= 2
        return is_first

    def _dial(self, address: Address, ticket: pb.Ticket) -> Connection:
        sock = self._dialer.connect(address, _CONNECT_SECONDS)
        connection = Connection(sock)
        try:
            credentials = self._dialer.credentials(self._address)
            # The ticket came over TLS, so nothing on the network can have set `is_direct`.
            connection.is_direct = ticket.is_direct and connection.is_local
            # Then no firewall is in the way, but many workers may be taking turns at few cores.
            sock.settimeout(2 * max(_CONNECT_SECONDS, self.patience if connection.is_direct else 0))
            if credentials and not connection.is_direct:
                name = credentials.server_name or address.host
                connection.secure(credentials.context(server_side=False), name)
            connection.send(ticket.secret)
            # Something else may be listening at that port, and must not be sent a tensor.
            if not hmac.compare_digest(connection.receive(SECRET_BYTES), ticket.proof):
                raise ConnectionRefusedError("another program answers there")
            connection.set_patience(self.patience)
        except BaseException:
            connection.close()
            raise
        return connection
