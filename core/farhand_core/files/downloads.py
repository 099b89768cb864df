"""One reply that is a whole file, for a server that sends no ranges, made fit to be read anywhere.

It is taken in only as far as it is read, into a nameless file, since it may not fit in memory.
"""

from __future__ import annotations

import functools
import os
import tempfile
import threading
from collections.abc import Callable

from farhand_core.errors import FileError
from farhand_core.files.origins import Body
from farhand_core.files.retries import Retrier
from farhand_core.files.roots import changed

_PIECE = 1 << 20
_IN_MEMORY = 8 << 20
_ON_DISK = "/var/tmp"  # /tmp is often memory


class Download:
    """Any thread may read it.

    Args:
        reopen: Asks for the file again, after a broken connection.
        count: Takes the number of bytes that have just arrived.
    """

    def __init__(
        self,
        body: Body | None,
        reopen: Callable[[], Body],
        retried: Retrier,
        count: Callable[[int], None],
    ) -> None:
        self._body = body
        self._reopen = reopen
        self._retried = retried
        self._count = count
        has_disk = "TMPDIR" not in os.environ and os.access(_ON_DISK, os.W_OK)
        folder = _ON_DISK if has_disk else None
        self._spool = tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=folder)  # noqa: SIM115
        self._position = 0  # in the body, which after a new start is behind the spool
        self._length = 0
        self._lock = threading.Lock()

    def read(self, span: range) -> bytes:
        with self._lock:
            self._retried(functools.partial(self._receive, span.stop))
            self._spool.seek(span.start)
            return self._spool.read(len(span))

    def finish(self) -> int:
        """Takes in the rest, and returns the size of the file."""
        with self._lock:
            self._retried(functools.partial(self._receive, None))
            return self._length

    def close(self) -> None:
        self._hang_up()
        self._spool.close()

    def _receive(self, end: int | None) -> None:
        try:
            while end is None or self._length < end:
                if self._body is None:
                    self._body, self._position = self._reopen(), 0
                if not (data := self._body.read(_PIECE)):
                    if end is None and self._position == self._length:
                        return
                    raise ConnectionError(f"the reply ended after {self._position} bytes")
                self._count(len(data))
                self._keep(data)
        except BaseException:
            self._hang_up()
            raise

    def _keep(self, data: bytes) -> None:
        try:
            self._spool.seek(self._position)
            known = self._spool.read(len(data))
            self._spool.write(data[len(known) :])
        except OSError as error:
            raise FileError(
                "its server sends no ranges, so it needs room in a temporary folder, "
                f"which TMPDIR chooses: {error.strerror}"
            ) from None
        if not data.startswith(known):
            raise changed()
        self._position += len(data)
        self._length = max(self._length, self._position)

    def _hang_up(self) -> None:
        if self._body is not None:
            self._body.close()
            self._body = None
