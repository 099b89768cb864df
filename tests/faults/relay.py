"""A TCP relay on loopback whose connections can be cut, stalled or cut after so many bytes."""

import contextlib
import math
import socket
import struct
import threading

from farhand_core.net.addresses import Address


class Relay:
    """Forwards to `target`, which may be set at any time. With none, it hangs up.

    Attributes:
        connections: How many it has accepted.
        moved: The bytes that it has forwarded, in both directions.
        drops_replies: Whether what the target sends is thrown away.
    """

    def __init__(self, target=None):
        self.target = target
        self.connections = 0
        self.moved = 0
        self.drops_replies = False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = str(Address(*self._listener.getsockname()))
        self._sockets = set()
        self._flowing = threading.Event()
        self._flowing.set()
        self._trigger = math.inf, None
        self._lock = threading.Lock()
        threading.Thread(target=self._accept, name="relay", daemon=True).start()

    def cut(self):
        """Breaks every connection, and drops the bytes on their way. Tells if there was one."""
        sockets = self._sockets.copy()
        for end in sockets:
            self._drop(end)
        return bool(sockets)

    def partition(self):
        """Lets nothing through, and tells neither end."""
        self._flowing.clear()

    def heal(self):
        self._flowing.set()

    def after(self, nbytes, action):
        """Calls `action` in place of forwarding the byte that is `nbytes` from now."""
        self._trigger = self.moved + nbytes, action

    def close(self):
        self._drop(self._listener)
        self._listener.close()
        self.cut()
        self.heal()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self.connections += 1
                threading.Thread(target=self._serve, args=[near], name="relay", daemon=True).start()

    def _serve(self, near):
        self._flowing.wait()
        with near, socket.socket() as far, contextlib.suppress(OSError):
            if self.target is None:
                return
            far.connect(Address.parse(self.target))
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self._sockets.add(end)
            replies = [far, near, True]
            back = threading.Thread(target=self._pump, args=replies, name="relay", daemon=True)
            back.start()
            self._pump(near, far)
            back.join()

    def _pump(self, source, sink, is_reply=False):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                self._count(len(data))
                self._flowing.wait()
                if not (is_reply and self.drops_replies):
                    sink.sendall(data)
        self._flowing.wait()
        self._drop(source)
        self._drop(sink)

    def _count(self, nbytes):
        with self._lock:
            self.moved += nbytes
            due, action = self._trigger
            if self.moved >= due:
                self._trigger = math.inf, None
                action()

    def _drop(self, end):
        self._sockets.discard(end)
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
