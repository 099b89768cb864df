"""The work that waits to go to one worker, and when it leaves."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from farhand_core.mutexes import Lock
from farhand_core.net.stream import Outbox
from farhand_core.transfer.wire import COMMAND
from farhand_protos.v1 import worker_pb2 as pb

BATCH_WORDS = 6144  # about a thousand ops
BATCH_BYTES = 1 << 20
WINDOW_WORDS = 32 * BATCH_WORDS
WINDOW_BYTES = 32 * BATCH_BYTES

_FILL_SECONDS = 0.002  # from this to twice this, for a batch to fill
_SECONDS_EACH = 0.008  # between batches to an idle worker, for each other that gets the same ops
_IDLE_BATCHES = 2  # while fewer are unexecuted, the worker may be about to run dry


class Sealed(NamedTuple):
    batch: pb.Batch
    data: bytes  # the same, serialised
    nbytes: int
    pins: list[object]  # what submitters have attached to its commands


class Batches:
    """Instructions gather in `code` until they are sealed, and are then kept until they have run.

    Ops and releases extend `code` without the lock. One `+=` or `append` on a list is atomic, so
    neither another thread nor Ctrl-C can split an instruction.

    Attributes:
        shapes: Gathers `Batch.shapes` in the same way.
        limit: The words that make a batch full.
        company: How many other workers got the latest op too, if it was one that can wait.
            A batch to each costs as much as a hundred ops, so with more, each gets fewer batches.
        effort: The sum of what `Link.note_effort` has heard of the ops that have gathered.
        reached: The latest milestone that the worker has reached.
        on_seal: Hears of each batch, under `lock`.
    """

    def __init__(self) -> None:
        self.code: list[int] = []
        self.shapes: list[int] = []
        self.limit = BATCH_WORDS
        self.company = self.effort = 0
        self.lock = Lock()
        self.reached = 0
        self.on_seal: Callable[[Sealed], object] = bool
        self._milestones = 0
        self._milestone_at: int | None = None  # where the latest is in `code`, until that is sealed
        self._commands: list[pb.Command] = []
        self._pins: list[object] = []
        self._nbytes = 0
        self._urgent = False
        self._sealed_at = 0.0
        self._outbox: Outbox[Sealed] = Outbox()
        self._sent_words = 0
        self._sent_bytes = 0

    def add_command(self, command: pb.Command, *, urgent: bool, nbytes: int, pin: object) -> None:
        with self.lock:
            index = len(self._commands)
            # No calls from here on, since Ctrl-C lands after one. The worker acts on some commands
            # as they arrive, so one that `code` never reaches would not be harmless.
            self._pins += () if pin is None else (pin,)
            self._commands += (command,)
            self._nbytes += nbytes
            self._urgent |= urgent
            self.code += (COMMAND, index)

    def stage(self, command: pb.Command, nbytes: int) -> tuple[int, int]:
        """Returns the instruction that runs `command`, for a caller who holds `lock` to add."""
        self._commands.append(command)
        self._nbytes += nbytes
        return COMMAND, len(self._commands) - 1

    def milestone(self) -> int:
        """Returns what `reached` will be, at least, once the instructions so far have run.

        It is cheap enough for every op, since the worker is asked only for the last of a batch.
        """
        with self.lock:
            self._milestone_at = len(self.code)
            self._milestones += 1
            return self._milestones

    def answered(self, request: int) -> None:
        """Takes note of a result that no caller asked for. A milestone's request is negative."""
        self.reached = max(self.reached, -request)

    @property
    def has_work(self) -> bool:
        """Tells whether anything that the program asked for has yet to run."""
        with self.lock:
            return _is_work(self.code[:], self._commands) or any(
                _is_work(sealed.batch.code, sealed.batch.commands)
                for sealed in self._outbox.after(0)
            )

    @property
    def is_idle(self) -> bool:
        """Tells whether the worker has run all that has been sealed."""
        return not len(self._outbox)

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
        return self._urgent or self.delay <= 0 or self.is_full

    @property
    def delay(self) -> float:
        """The seconds until what has gathered is due, if it doesn't grow and no reply comes."""
        if len(self._outbox) >= _IDLE_BATCHES:
            return math.inf
        return self._sealed_at + self.company * _SECONDS_EACH - time.monotonic()

    def pace(self, seconds: float) -> None:
        """Fits the size of batches to a program that took `seconds` to fill the last.

        A busy program lets the sender run only at a full batch. So with large batches the worker
        starts late, and with small ones the sending costs more than the ops.
        """
        if self.company:
            self.limit = BATCH_WORDS * min(1 + self.company // 4, 4)
        elif seconds < _FILL_SECONDS:
            self.limit = min(2 * self.limit, BATCH_WORDS)
        elif seconds > 2 * _FILL_SECONDS:
            self.limit = max(self.limit // 2, BATCH_WORDS // 4)

    def seal(self) -> None:
        """Makes a numbered batch of what has gathered, if anything has."""
        if self.code or self._milestone_at is not None:
            with self.lock:
                self.seal_first(len(self.code))

    def seal_first(self, count: int) -> int:
        """Seals that many words, for a caller who holds `lock`. Returns the last batch's number."""
        if (at := self._milestone_at) is not None:
            sync = pb.Command(sync=pb.Sync(request=-self._milestones))
            self.code[at:at] = self.stage(sync, 0)
            self._milestone_at = None
            count += 2
        if count:
            number = self._outbox.last + 1
            batch = pb.Batch(number=number, code=self.code[:count], commands=self._commands)
            del self.code[:count]
            if self.shapes:
                batch.shapes.extend(shapes := self.shapes[:])
                del self.shapes[: len(shapes)]
            sealed = Sealed(batch, batch.SerializeToString(), self._nbytes, self._pins)
            self._outbox.add(sealed)
            self._sealed_at, self.effort = time.monotonic(), 0
            self._sent_words += count
            self._sent_bytes += self._nbytes
            self._commands, self._pins, self._nbytes, self._urgent = [], [], 0, False
            self.on_seal(sealed)
        return self._outbox.last

    def pins(self) -> list[object]:
        """Returns those of the commands that have yet to run."""
        with self.lock:
            return [pin for sealed in self._outbox.after(0) for pin in sealed.pins] + self._pins

    def after(self, number: int) -> list[Sealed]:
        with self.lock:
            return self._outbox.after(number)

    def executed(self, number: int) -> None:
        with self.lock:
            for sealed in self._outbox.acknowledge(number):
                self._sent_words -= len(sealed.batch.code)
                self._sent_bytes -= sealed.nbytes

    def discard(self, on_work: Callable[[], object]) -> None:
        """Drops all that has not run, but first calls `on_work` if there is work among it."""
        self.seal()
        unrun = self.after(0)
        if any(_is_work(sealed.batch.code, sealed.batch.commands) for sealed in unrun):
            on_work()
        if unrun:
            self.executed(unrun[-1].batch.number)


def _is_work(code: Sequence[int], commands: Sequence[pb.Command]) -> bool:
    """Tells whether there is more than releases, and news of failures, in two words each."""
    news = sum(command.WhichOneof("kind") in ("peer_lost", "taken", "mend") for command in commands)
    return sum(word >= 0 for word in code) > 2 * news
