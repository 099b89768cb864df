"""A lane connection that stays open between two sessions, and on which nobody ever blocks."""

from __future__ import annotations

import time
from collections.abc import Callable

from google.protobuf.message import DecodeError

from farhand_core.transfer.lane import Connection
from farhand_server.transfer.porter import Porter


class Line:
    """Is used under its porter's lock. A line that breaks closes itself.

    Attributes:
        heard: When bytes last came.
    """

    def __init__(
        self, porter: Porter, connection: Connection, on_frame: Callable[[bytes], None]
    ) -> None:
        self.is_open = True
        self.heard = time.monotonic()
        self._porter = porter
        self._connection = connection
        self._on_frame = on_frame
        self._is_backed_up = False
        connection.stop_blocking()
        porter.watch(connection, self.attend)

    def send(self, frame: bytes) -> None:
        """Sends what the socket takes now, and leaves the rest to the porter."""
        if self.is_open:
            self._connection.queue_frame(frame)
            self._push()

    def attend(self) -> None:
        """Moves what can move, either way."""
        if self._is_backed_up:
            self._push()
        room = self._porter.room
        try:
            while self.is_open and (frames := self._connection.take_frames(room)) is not None:
                self.heard = time.monotonic()
                for frame in frames:
                    self._on_frame(frame)
                if not self._connection.has_unread:
                    return
        except (OSError, DecodeError):
            self.close()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._porter.ignore(self._connection)
            self._connection.close()
            self._porter.remind()  # for whoever needs a new one

    def _push(self) -> None:
        try:
            is_backed_up = not self._connection.send_queued()
        except OSError:
            self.close()
            return
        if is_backed_up != self._is_backed_up:
            self._is_backed_up = is_backed_up
            self._porter.watch(self._connection, self.attend, to_write=is_backed_up)
