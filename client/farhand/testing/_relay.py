"""A TCP relay on loopback whose connections can be cut, stalled or cut after so many bytes."""

import contextlib
import math
import socket
import struct
import threading
from collections.abc import Callable

from farhand_core.net.addresses import Address


class Relay:
    """Forwards to `target`, which may be set at any time. With none, it hangs up.

    Attributes:
        connections: How many it has accepted.
        moved: The bytes that it has forwarded, in both directions.
        drops_replies: Whether what the target sends is thrown away.
    """

    def __init__(self, target: str | None = None, address: str = "127.0.0.1:0") -> None:
        self.target = target
        self.connections = 0
        self.moved = 0
        self.drops_replies = False
        self.address = address
        self._listener: socket.socket | None = None
        self._sockets: set[socket.socket] = set()
        self._flowing = threading.Event()
        self._flowing.set()
        self._trigger: tuple[float, Callable[[], object]] = math.inf, bool
        self._lock = threading.Lock()
        self.listen()

    def listen(self) -> None:
        """Takes connections at `address`, also after `close`."""
        if self._listener is None:
            self._listener = socket.create_server(Address.parse(self.address))
            self.address = str(Address(*self._listener.getsockname()))
            _spawn(self._accept, self._listener)

    def cut(self) -> bool:
        """Breaks every connection, and drops the bytes on their way. Tells if there was one."""
        sockets = self._sockets.copy()
        for end in sockets:
            self._drop(end)
        return bool(sockets)

    def partition(self) -> None:
        """Lets nothing through, and tells neither end."""
        self._flowing.clear()

    def heal(self) -> None:
        self._flowing.set()

    def after(self, nbytes: int, action: Callable[[], object]) -> None:
        """Calls `action` in place of forwarding the byte that is `nbytes` from now."""
        self._trigger = self.moved + nbytes, action

    def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            self._drop(listener)
            listener.close()
        self.cut()
        self.heal()

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                near, _ = listener.accept()
                self.connections += 1
                _spawn(self._serve, near)

    def _serve(self, near: socket.socket) -> None:
        self._flowing.wait()
        with near, socket.socket() as far, contextlib.suppress(OSError):
            if self.target is None:
                return
            far.connect(Address.parse(self.target))
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._sockets |= {near, far}  # at once, or a cut could take one and the next the other
            back = _spawn(self._pump, far, near, True)
            self._pump(near, far)
            back.join()

    def _pump(self, source: socket.socket, sink: socket.socket, is_reply: bool = False) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                self._count(len(data))
                self._flowing.wait()
                if not (is_reply and self.drops_replies):
                    sink.sendall(data)
        self._flowing.wait()
        self._drop(source)
        self._drop(sink)

    def _count(self, nbytes: int) -> None:
        with self._lock:
            self.moved += nbytes
            due, action = self._trigger
            if self.moved >= due:
                self._trigger = math.inf, bool
                action()

    def _drop(self, end: socket.socket) -> None:
        self._sockets.discard(end)
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def _spawn(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="farhand-relay", daemon=True)
    thread.start()
    return thread
