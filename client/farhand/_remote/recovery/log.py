"""What it takes to run a stream again from its last cut. No I/O and no clock live here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from farhand_protos.v1 import worker_pb2 as pb

WINDOW_BYTES = 32 << 20
"""How far a replay is sent ahead of the worker."""

_OVERHEAD = 200  # of an entry's objects
_OUTCOME_WEIGHT = 4  # they all have to fit in one message


class Upload:
    """A large tensor from this process, which is part of the log once the worker has had it all.

    Attributes:
        nbytes: Its size, if it is small enough to count as any other part of the log.
        bulk: Its size otherwise.
        is_going: Whether a cut that would take its place has been asked for.
        flaw: Why it can't be sent again, if it can't.
    """

    nbytes = bulk = 0
    is_done = is_going = False
    flaw = ""


class _Entry(NamedTuple):
    data: bytes
    start: int  # the sizes of all earlier entries, added up
    uploads: Sequence[Upload]


class Log:
    """One stream's batches, and what came of those ops in them that can't be run again.

    Its link's lock guards it.

    Attributes:
        cut: The batch after which `copy` was taken. The log starts with the next.
        last: The newest batch.
        sent: The newest that the current session has been given.
        ran: The newest that the current session has run.
        heard: How far any session is known to have got: a batch, and a request in it.
        gate: The last batch that may be sent, while the stream is about to move.
        owed: The uploads that the current session has yet to be sent again, by batch.
        effort: The worker's latest word on what a cut is worth.
        suspect: The op that the worker was about to start, if it said so.
        forgone: Why it was given up, if it has been since the last cut.
        is_due: Whether a cut has been asked for.
        is_refused: Whether the last cut has failed.
        must_go: Whether its host needs the room that copies take.
        sources: The files that a replay would read again, each with a batch no earlier than that.
        bulk: The size of each of its large uploads.
        is_kept: Whether batches stay once they have run.
    """

    def __init__(self) -> None:
        self.cut = self.last = self.sent = self.ran = 0
        self.copy = pb.Copy()
        self.heard = 1, 0
        self.gate: int | None = None
        self.owed: dict[int, list[Upload]] = {}
        self.effort = pb.Effort()
        self.suspect: pb.Failure | None = None
        self.forgone = ""
        self.is_due, self.is_kept = False, True
        self.is_refused = self.must_go = False
        self.sources: dict[str, int] = {}
        self.bulk: list[int] = []
        self._entries: list[_Entry] = []
        self._end = 0
        self._outcomes: dict[int, tuple[int, bytes]] = {}  # each with its batch, by id
        self._other_bytes = 0

    @property
    def nbytes(self) -> int:
        """What it takes of memory, without its `bulk`."""
        entries = self._entries[:1]
        return (self._end - entries[0].start if entries else 0) + self._other_bytes

    @property
    def flaw(self) -> str:
        """Why the stream can't be rebuilt until the next cut, if it can't."""
        flaws = (x.flaw for entry in self._entries for x in entry.uploads if x.is_done)
        return self.forgone or next(filter(None, flaws), "")

    @property
    def is_behind(self) -> bool:
        """Tells whether the current session has yet to catch up with an earlier one."""
        return self.ran + 1 < self.heard[0] or bool(self.owed)

    @property
    def is_at_rest(self) -> bool:
        """Tells whether the current session has, and will have, just the values of `copy`."""
        return self.sent <= self.cut and not self.flaw

    def add(self, data: bytes, uploads: Sequence[Upload] = ()) -> int:
        """Keeps the batch numbered `last + 1`. Returns how many bytes that adds."""
        self._entries.append(_Entry(data, self._end, uploads))
        self._end += (nbytes := len(data) + _OVERHEAD)
        self.last += 1
        for upload in uploads:
            self._other_bytes += upload.nbytes
            if upload.bulk:
                self.bulk.append(upload.bulk)
            nbytes += upload.nbytes + upload.bulk
        return nbytes

    def after(self, sent: int) -> tuple[int, bytes] | None:
        """Returns the batch that follows `sent`, and its number, if it may leave now."""
        if sent >= self.last:
            return None
        number = max(sent, self.ran) + 1
        if number > (self.last if self.gate is None else self.gate):
            return None
        if self.owed and number > min(self.owed):  # it may use a tensor that has yet to arrive
            return None
        entry = self._entries[number - self.cut - 1]
        if entry.start - self._entries[self.ran - self.cut].start > WINDOW_BYTES:
            return None
        self.sent = max(self.sent, number)
        return number, entry.data

    def hear(self, reply: pb.Reply) -> None:
        for outcome in reply.outcomes[:]:
            self._note(outcome)
        self.ran = max(self.ran, reply.executed)
        if reply.reached or self.ran >= self.heard[0]:
            self.heard = self.ran + 1, reply.reached
        self.suspect = reply.starting if reply.starting.origin else None
        if reply.HasField("effort"):
            self.effort = reply.effort
            self.is_due |= reply.effort.is_urgent
        if not self.is_kept:
            self._drop(self.ran)

    def condemn(self, failure: pb.Failure) -> None:
        """Has the op in which `failure` is said to arise fail with it, in place of running."""
        self._note(pb.Outcome(id=failure.origin, failure=failure))

    def rewind(self, host: pb.Peer) -> pb.Replay:
        """Starts over for a new session on `host`, and returns what that session needs to know."""
        self.sent, self.ran, self.gate, self.suspect = self.cut, self.cut, None, None
        self.owed = {
            number: done
            for number, entry in enumerate(self._entries, self.cut + 1)
            if (done := [upload for upload in entry.uploads if upload.is_done])
        }
        replay = pb.Replay(
            cut=self.cut,
            copy=self.copy,
            heard=pb.Place(batch=self.heard[0], request=self.heard[1]),
            outcomes=[pb.Outcome.FromString(data) for _, data in self._outcomes.values()],
        )
        if self.copy.parts and all(x.incarnation != host.incarnation for x in self.copy.holders):
            self.copy.holders.append(host)
        return replay

    def expect_cut(self, cut: int) -> None:
        self.is_kept = True
        for entry in self._entries[: cut - self.cut]:
            for upload in entry.uploads:
                upload.is_going = True

    def start_at(self, cut: int, copy: pb.Copy) -> None:
        """Takes the copy of a cut in place of all that came before."""
        self._drop(cut)
        self.copy, self.forgone, self.effort = copy, "", pb.Effort()
        self.is_due = self.is_refused = False

    def give_up(self, flaw: str) -> None:
        """Keeps only what has yet to run, from now until `is_kept` is set again."""
        self.forgone, self.is_kept, self.copy = flaw, False, pb.Copy()
        self._drop(self.ran)

    def _note(self, outcome: pb.Outcome) -> None:
        if outcome.id not in self._outcomes:
            data = outcome.SerializeToString()
            self._outcomes[outcome.id] = self.ran + 1, data
            self._other_bytes += _weight(data)

    def _drop(self, number: int) -> None:
        count = number - self.cut
        for entry in self._entries[:count]:
            for upload in entry.uploads:
                self._other_bytes -= upload.nbytes
                if upload.bulk:
                    self.bulk.remove(upload.bulk)
        del self._entries[:count]
        self.cut = number
        self.sources = {path: batch for path, batch in self.sources.items() if batch > number}
        for id, (batch, data) in list(self._outcomes.items()):
            if batch <= number:
                del self._outcomes[id]
                self._other_bytes -= _weight(data)


def _weight(outcome: bytes) -> int:
    return _OUTCOME_WEIGHT * len(outcome) + _OVERHEAD
