"""Where the other members of a collective leave their notes, and find this one's pieces."""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import Any, TypeAlias

from farhand_core.errors import AbortedError
from farhand_core.net import traffic
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.transfer.rendezvous import Rendezvous
from farhand_server.values import Failed

Turn: TypeAlias = tuple[str, int]
"""Names one collective: a key, and a number that rises among those with that key."""

_REMEMBERED = 1024
_MOVED_ON = Failed.because(AbortedError("another rank has left this collective behind"))


class Mailbox(Rendezvous):
    """A rendezvous that serves collectives too. A piece's id is `(key, number, slot)`.

    Notes may come twice, and at any time: before their collective starts here, or after it ends.

    Attributes:
        sent_bytes: Of the tensors that its session has sent to other workers.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sent_bytes = 0
        self._notes: dict[Turn, dict[tuple[bool, int], pb.Note]] = {}
        self._finished: dict[str, int] = {}
        self._verdicts: collections.OrderedDict[Turn, pb.Failure] = collections.OrderedDict()

    def count_sent(self, nbytes: int, messages: int) -> None:
        self.sent_bytes += nbytes
        traffic.to_peers += nbytes
        traffic.messages_to_peers += messages

    def deliver(self, note: pb.Note) -> pb.Receipt:
        turn = note.turn.key, note.turn.number
        with self.changed:
            if self._is_over(turn):
                verdict = self._verdicts.get(turn)
                return pb.Receipt(failure=verdict or _MOVED_ON.failure, gave_up=bool(verdict))
            self.notes(turn)[note.done, note.sender] = note
            self.changed.notify_all()
        return pb.Receipt()

    def notes(self, turn: Turn) -> dict[tuple[bool, int], pb.Note]:
        """Returns the table that a collective's notes go in, by `done` and `sender`."""
        return self._notes.setdefault(turn, {})

    def finish(self, turn: Turn, slots: list[int], verdict: pb.Failure | None) -> None:
        """Drops a collective's notes and pieces. Whoever asks for it later is told `verdict`."""
        key, number = turn
        with self.changed:
            self._finished[key] = max(number, self._finished.get(key, 0))
            for stale in [turn for turn in self._notes if self._is_over(turn)]:
                del self._notes[stale]
            for slot in slots:
                self.entries.pop((key, number, slot), None)
            if verdict is not None:
                self._verdicts[turn] = verdict
                if len(self._verdicts) > _REMEMBERED:
                    self._verdicts.popitem(last=False)
            self.changed.notify_all()

    def _find(self, id: Hashable) -> Any:
        if isinstance(id, tuple) and self._is_over(turn := (id[0], id[1])):
            return Failed(self._verdicts[turn]) if turn in self._verdicts else _MOVED_ON
        return super()._find(id)

    def _is_over(self, turn: Turn) -> bool:
        return turn[1] <= self._finished.get(turn[0], 0)
