"""The work that waits to go to one worker, and when it leaves."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NamedTuple

from farhand_core.stream import Outbox
from farhand_core.wire import COMMAND
from farhand_protos.v1 import worker_pb2 as pb

BATCH_WORDS = 6144  # about a thousand ops
BATCH_BYTES = 1 << 20
WINDOW_WORDS = 32 * BATCH_WORDS
WINDOW_BYTES = 32 * BATCH_BYTES

_FILL_SECONDS = 0.002  # from this to twice this, for a batch to fill
_IDLE_BATCHES = 2  # while fewer are unexecuted, the worker may be about to run dry


class Sealed(NamedTuple):
    batch: pb.Batch
    nbytes: int
    pins: list[object]  # kept alive until the batch has run


class Batches:
    """Instructions gather in `code` until they are sealed, and are then kept until they have run.

    Ops and releases extend `code` without the lock. One `+=` or `append` on a list is atomic, so
    neither another thread nor Ctrl-C can split an instruction.

    Attributes:
        limit: The words that make a batch full.
    """

    def __init__(self) -> None:
        self.code: list[int] = []
        self.limit = BATCH_WORDS
        self.lock = threading.Lock()
        self._commands: list[pb.Command] = []
        self._pins: list[object] = []
        self._nbytes = 0
        self._urgent = False
        self._outbox: Outbox[Sealed] = Outbox()
        self._sent_words = 0
        self._sent_bytes = 0

    def add_command(self, command: pb.Command, *, urgent: bool, nbytes: int, pin: object) -> None:
        with self.lock:
            index = len(self._commands)
            # No calls from here on, since Ctrl-C lands after one. The worker acts on some commands
            # as they arrive, so one that `code` never reaches would not be harmless.
            self._pins += (pin,)
            self._commands += (command,)
            self._nbytes += nbytes
            self._urgent |= urgent
            self.code += (COMMAND, index)

    def stage(self, command: pb.Command, nbytes: int, pin: object) -> tuple[int, int]:
        """Returns the instruction that runs `command`, for a caller who holds `lock` to add."""
        self._pins.append(pin)
        self._commands.append(command)
        self._nbytes += nbytes
        return COMMAND, len(self._commands) - 1

    @property
    def is_full(self) -> bool:
        return len(self.code) >= self.limit or self._nbytes >= BATCH_BYTES

    @property
    def has_room(self) -> bool:
        """Tells whether a submitter may go on, or must wait for the sender or the worker."""
        in_window = self._sent_words < WINDOW_WORDS and self._sent_bytes < WINDOW_BYTES
        return in_window and not self.is_full

    @property
    def is_due(self) -> bool:
        """Tells whether what has gathered should leave now, as opposed to growing."""
        return len(self._outbox) < _IDLE_BATCHES or self._urgent or self.is_full

    def pace(self, seconds: float) -> None:
        """Fits the size of batches to a program that took `seconds` to fill the last.

        A busy program lets the sender run only at a full batch. So with large batches the worker
        starts late, and with small ones the sending costs more than the ops.
        """
        if seconds < _FILL_SECONDS:
            self.limit = min(2 * self.limit, BATCH_WORDS)
        elif seconds > 2 * _FILL_SECONDS:
            self.limit = max(self.limit // 2, BATCH_WORDS // 4)

    def seal(self) -> None:
        """Makes a numbered batch of what has gathered, if anything has."""
        with self.lock:
            count = len(self.code)
            if not count:
                return
            number = self._outbox.last + 1
            batch = pb.Batch(number=number, code=self.code[:count], commands=self._commands)
            del self.code[:count]
            self._outbox.add(Sealed(batch, self._nbytes, self._pins))
            self._sent_words += count
            self._sent_bytes += self._nbytes
            self._commands, self._pins, self._nbytes, self._urgent = [], [], 0, False

    def after(self, number: int) -> list[Sealed]:
        with self.lock:
            return self._outbox.after(number)

    def executed(self, number: int) -> None:
        with self.lock:
            for sealed in self._outbox.acknowledge(number):
                self._sent_words -= len(sealed.batch.code)
                self._sent_bytes -= sealed.nbytes
                sealed.pins.clear()

    def discard(self, on_work: Callable[[], object]) -> None:
        """Drops all that has not run, but first calls `on_work` if there is more than releases."""
        self.seal()
        unrun = self.after(0)
        if any(max(sealed.batch.code) >= 0 for sealed in unrun):
            on_work()
        if unrun:
            self.executed(unrun[-1].batch.number)
