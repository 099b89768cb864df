"""A TCP relay that adds delay, as a distant network would, and leaves throughput alone.

Bytes are read as soon as they come and held in a queue until they are due, so any amount can be in
flight. Its threads sleep whenever they have nothing to pass on.
"""

from __future__ import annotations

import contextlib
import queue
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

_READ_BYTES = 1 << 16

# When to send, and what. No bytes stand for the end of the stream.
_InFlight = queue.SimpleQueue[tuple[float, bytes]]


@contextlib.contextmanager
def relay(target: str, round_trip: float) -> Iterator[str]:
    """Yields an address that leads to `target`, and adds half of `round_trip` each way."""
    command = [sys.executable, "-m", __name__, target, str(round_trip / 2)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        yield f"127.0.0.1:{int(process.stdout.readline())}"


def _receive(source: socket.socket, in_flight: _InFlight, delay: float) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(_READ_BYTES):
            in_flight.put((time.monotonic() + delay, data))
    in_flight.put((time.monotonic() + delay, b""))


def _forward(source: socket.socket, sink: socket.socket, delay: float) -> None:
    # Nagle's algorithm would add a delay of its own.
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    in_flight: _InFlight = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(source, in_flight, delay), daemon=True).start()
    with contextlib.suppress(OSError):
        while True:
            due, data = in_flight.get()
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            if not data:
                sink.shutdown(socket.SHUT_WR)
                return
            sink.sendall(data)


def _join(near: socket.socket, target: tuple[str, int], delay: float) -> None:
    with contextlib.suppress(OSError), near, socket.create_connection(target) as far:
        back = threading.Thread(target=_forward, args=(far, near, delay), daemon=True)
        back.start()
        _forward(near, far, delay)
        back.join()


def _accept(listener: socket.socket, target: tuple[str, int], delay: float) -> None:
    while True:
        near, _ = listener.accept()
        threading.Thread(target=_join, args=(near, target, delay), daemon=True).start()


def _serve(target: str, delay: float) -> None:
    """Relays until standard input closes."""
    host, port = target.rsplit(":", 1)
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    threading.Thread(target=_accept, args=(listener, (host, int(port)), delay), daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _serve(sys.argv[1], float(sys.argv[2]))
