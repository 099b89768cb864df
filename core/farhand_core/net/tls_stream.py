"""TLS over a socket, for bulk data.

`ssl.SSLSocket` makes one or two system calls for each record of 16 KiB, and its timeout bounds a
whole send, however steadily the bytes are moving. This moves many records in each call, and leaves
keeping time to the socket.
"""

from __future__ import annotations

import socket
import ssl
import time

import numpy as np

_RECORD_BYTES = 16 << 10
_BATCH_BYTES = 512 << 10  # more is hardly faster, and each pooled connection keeps three
_SLOW_RECORD_SECONDS = 0.002
_MAX_SLOW_RECORDS = 16


class TlsStream:
    """Shakes hands as the caller of `hostname`, or else as the server. It never closes `sock`."""

    def __init__(self, sock: socket.socket, context: ssl.SSLContext, hostname: str | None) -> None:
        self._socket = sock
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, hostname is None, hostname)
        self._arrived = np.empty(_BATCH_BYTES, np.uint8).data
        self._slow_records = 0
        while not self._shake_hands():
            self._pull()

    @property
    def has_unread(self) -> bool:
        """Tells whether bytes have left the socket and not yet been received."""
        return bool(self._tls.pending() or self._incoming.pending)

    @property
    def is_starved(self) -> bool:
        """Tells whether records are decrypted at a crawl.

        Each has to get the GIL back, which takes 5 ms if another thread is busy: 3 MB a second.
        """
        return self._slow_records >= _MAX_SLOW_RECORDS

    def send(self, data: memoryview) -> None:
        while data:
            data = data[self._tls.write(data[:_BATCH_BYTES]) :]
            self._push()

    def encrypt(self, data: memoryview) -> bytes:
        """Returns the records that `send` would send."""
        while data:
            data = data[self._tls.write(data) :]
        return self._outgoing.read()

    def receive_some(self, target: memoryview) -> int:
        """Fills the start of `target`, with at least one byte. Returns how many."""
        while not (count := self._decrypt(target)):
            self._pull()
        return count

    def _decrypt(self, target: memoryview) -> int:
        """Goes on until `target` is full, or no whole record is left."""
        read, size, done, before = self._tls.read, len(target), 0, time.monotonic()
        try:
            while done < size:
                count: int = read(_RECORD_BYTES, target[done : done + _RECORD_BYTES])  # type: ignore[assignment]
                if not count:
                    raise ConnectionResetError("the other end hung up")
                done += count
                if (now := time.monotonic()) - before > _SLOW_RECORD_SECONDS:
                    self._slow_records += 1
                elif self._slow_records:
                    self._slow_records -= 1
                before = now
        except ssl.SSLWantReadError:
            pass
        return done

    def _shake_hands(self) -> bool:
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        finally:
            self._push()  # even a refusal, which tells the other end why
        return True

    def _push(self) -> None:
        if records := self._outgoing.read():
            self._socket.sendall(records)

    def _pull(self) -> None:
        count = self._socket.recv_into(self._arrived)
        if not count:
            raise ConnectionResetError("the other end hung up")
        self._incoming.write(self._arrived[:count])
