"""One process's part in one collective: meeting the others, and giving up when it must.

Every member first sends every other a note with its call, its tensors' shapes and any failure.
All members thus reach the same judgement of whether the collective can go ahead. Small tensors
ride in those notes, and that one hop is then the whole collective. For large ones, members read
pieces from each other as `algorithms` says, and end with a second note to say that they are done.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from farhand_core.dtypes import Array
from farhand_core.errors import CancelledError, DeadlineExceededError, FarhandError
from farhand_core.net import traffic
from farhand_core.specs import TensorSpec
from farhand_core.transfer import wire
from farhand_core.transfer.errands import Delivery, Errand, Route
from farhand_core.transfer.transfers import Transfer
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.collectives import algorithms
from farhand_server.collectives.calls import Agreement, Call
from farhand_server.transfer.mailbox import Mailbox, Turn
from farhand_server.values import Failed, detached

_INLINE_BYTES = 128 << 10  # the most that one rank's tensor may add to its notes, over all of them
_BRIEF_SECONDS = 0.05  # a delivery that takes longer gets a thread of its own
_KNOCK_SECONDS = 0.5
_SLOT_BITS = 32
_OVER = Failed.because(CancelledError("the collective is over")).failure


class Exchange:
    """One thread calls `run`. Any may call `abort` and `lose`."""

    def __init__(
        self,
        call: Call,
        mailbox: Mailbox,
        route_to: Callable[[pb.Peer], Route],
        allocate: Callable[[TensorSpec], Array],
        timeout: float = math.inf,
    ) -> None:
        self.count = len(call.ranks)
        self.allocate = allocate
        self.unreachable: dict[int, pb.Failure] = {}  # by member
        self._call = call
        self._mailbox = mailbox
        self._route_to = route_to
        self._timeout = timeout
        self._errands: dict[int, Errand] = {}  # those under way, by member
        self._slots: list[int] = []
        self._aborted: pb.Failure | None = None
        self._turn: Turn = "", 0
        self._me = 0

    def run(self, turn: Turn, inputs: Mapping[int, Array | Failed]) -> dict[int, Array]:
        """Takes the operands of this process's ranks. Returns their results, or raises `Failed`."""
        self._turn, self._me = turn, min(inputs)
        verdict = None
        try:
            return self._run(inputs)
        except Failed as failed:
            verdict = failed.failure
        except Exception as error:
            verdict = self._blamed(self._me, "failed", Failed.because(error).failure)
        finally:
            if self._errands:
                self.abort(_OVER)
            self._mailbox.finish(self._turn, self._slots, verdict)
        raise Failed(verdict)

    def abort(self, failure: pb.Failure) -> None:
        with self._mailbox.changed:
            self._aborted = self._aborted or failure
            for errand in self._errands.values():
                errand.abort(self._aborted)
            self._mailbox.changed.notify_all()

    def lose(self, session: str, failure: pb.Failure) -> None:
        """Notes that a process is gone, which matters if anything more is needed from it."""
        with self._mailbox.changed:
            for member in self._call.members:
                if self._call.ranks[member].session == session:
                    self.unreachable[member] = failure
                    if member in self._errands:
                        self._errands[member].abort(failure)
            self._mailbox.changed.notify_all()

    # For the algorithms

    def offer(self, rank: int, slot: int, piece: Array) -> None:
        """Lets the other ranks read `piece`, which must not change from now on."""
        id = rank << _SLOT_BITS | slot
        self._slots.append(id)
        self._mailbox.offer((*self._turn, id), piece)

    def read(
        self,
        rank: int,
        slot: int,
        target: Array,
        consume: algorithms.Consumer | None = None,
    ) -> None:
        """Waits for a rank's piece, and reads it as a `Transfer` does."""
        if not target.size:
            return
        id, member = rank << _SLOT_BITS | slot, self._call.member_of[rank]
        if member == self._me:
            algorithms.hand_over(self._mailbox.wait((*self._turn, id), timeout=0), target, consume)
            return
        peer = self._call.ranks[member]
        name = pb.Transfer(
            incarnation=peer.incarnation,
            session=peer.session,
            id=id,
            turn=pb.Turn(key=self._turn[0], number=self._turn[1]),
        )
        transfer = Transfer(self._route_to(peer), name, target, consume)
        self._begin(member, transfer)
        failure = transfer.read()
        self._conclude(member, failure)
        if failure is not None:
            raise Failed(failure)
        traffic.from_peers[peer.task] += target.nbytes

    # The steps

    def _run(self, inputs: Mapping[int, Array | Failed]) -> dict[int, Array]:
        entries = [self._entry(rank, value) for rank, value in inputs.items()]
        for note in self._meet(entries, done=False):
            entries += note.entries
            nbytes = sum([len(entry.tensor.data) for entry in note.entries])
            traffic.from_peers[self._call.ranks[note.sender].task] += nbytes
        entries.sort(key=lambda entry: entry.rank)
        pattern, specs, results = self._judge(entries)
        needed = entries if pattern.root is None else [entries[pattern.root]]
        if all(entry.is_inline for entry in needed):
            arrays: list[Any] = [
                entry.is_inline and np.ndarray(spec.shape, spec.dtype, entry.tensor.data)
                for entry, spec in zip(entries, specs, strict=True)
            ]
            return {rank: pattern.compute(np, arrays, rank) for rank in inputs}
        operands: Any = inputs
        outputs = algorithms.run(self, pattern, operands, specs, results)
        self._meet([], done=True)  # until then, someone may need this process's pieces
        return outputs

    def _entry(self, rank: int, value: Array | Failed) -> pb.Note.Entry:
        entry = pb.Note.Entry(rank=rank, call=self._call.text)
        if isinstance(value, Failed):
            entry.failure.CopyFrom(value.failure)
        elif (
            value.nbytes * max(1, self.count - 1) <= _INLINE_BYTES
            and self._call.attrs.get("root", rank) == rank
        ):
            entry.is_inline = True
            entry.tensor.CopyFrom(wire.encode_array(value))
        else:
            entry.tensor.CopyFrom(wire.encode_spec(value))
        return entry

    def _judge(self, entries: list[pb.Note.Entry]) -> Agreement:
        for entry in entries:
            if entry.HasField("failure"):
                raise Failed(self._blamed(entry.rank, "has a failed input", entry.failure))
        try:
            return self._call.agree(entries)
        except FarhandError as error:
            raise Failed.because(error) from None

    def _meet(self, entries: list[pb.Note.Entry], *, done: bool) -> list[pb.Note]:
        """Gives every other member a note, and returns theirs."""
        others = [member for member in self._call.members if member != self._me]
        deadline = time.monotonic() + self._timeout
        deliveries = {member: self._delivery(member, entries, done) for member in others}
        for delivery in deliveries.values():
            delivery.send_early()
        nbytes = sum([len(entry.tensor.data) for entry in entries])
        self._mailbox.count_sent(nbytes * len(others), len(others))
        soon = time.monotonic() + _BRIEF_SECONDS
        for member, delivery in deliveries.items():
            is_over, failure = delivery.finish_early(soon - time.monotonic())
            if is_over:
                self._conclude(member, failure)
            else:
                self._pursue(member, delivery)

        changed = self._mailbox.changed
        while True:
            knock = min(deadline, time.monotonic() + _KNOCK_SECONDS)
            with changed:
                notes = self._mailbox.notes(self._turn)
                while True:
                    missing = [member for member in others if (done, member) not in notes]
                    self._check(missing)
                    if not missing and not self._errands:
                        return [notes[done, member] for member in others]
                    if (left := knock - time.monotonic()) <= 0:
                        break
                    changed.wait(left)
                if knock == deadline:
                    raise self._timed_out(missing or list(self._errands))
                silent = [member for member in missing if member not in self._errands]
            # The answer to a repeated note tells of a member that has died or given up.
            for member in silent:
                self._pursue(member, self._delivery(member, entries, done))

    def _check(self, missing: list[int]) -> None:
        if self._aborted is not None:
            raise Failed(self._aborted)
        # The others get their notes first, or they would take this process for the one at fault.
        if self.unreachable and not self._errands:
            for member in missing:
                if member in self.unreachable:
                    raise Failed(self.unreachable[member])

    def _delivery(self, member: int, entries: list[pb.Note.Entry], done: bool) -> Delivery:
        peer = self._call.ranks[member]
        note = pb.Note(
            incarnation=peer.incarnation,
            session=peer.session,
            turn=pb.Turn(key=self._turn[0], number=self._turn[1]),
            sender=self._me,
            done=done,
            entries=entries,
        )
        delivery = Delivery(self._route_to(peer), note)
        self._begin(member, delivery)
        return delivery

    def _pursue(self, member: int, delivery: Delivery) -> None:
        def deliver() -> None:
            failure: pb.Failure | None
            try:
                failure = delivery.run()
            except Exception as error:
                failure = Failed.because(error).failure
            self._conclude(member, failure)

        threading.Thread(target=deliver, name="farhand-courier", daemon=True).start()

    def _begin(self, member: int, errand: Errand) -> None:
        with self._mailbox.changed:
            self._errands[member] = errand
            if failure := self._aborted or self.unreachable.get(member):
                errand.abort(failure)

    def _conclude(self, member: int, failure: pb.Failure | None) -> None:
        with self._mailbox.changed:
            errand = self._errands.pop(member)
            if failure is not None and self._aborted is None:
                if isinstance(errand, Delivery) and errand.gave_up:
                    self.abort(failure)
                else:
                    self.unreachable.setdefault(member, failure)
            self._mailbox.changed.notify_all()

    def _timed_out(self, members: list[int]) -> Failed:
        names = ", ".join(self._call.names[member] for member in members)
        error = DeadlineExceededError(
            f"timed out after {self._timeout:g} s, waiting for {names}",
            task=self._call.ranks[members[0]].task,
        )
        return Failed.because(error)

    def _blamed(self, rank: int, what: str, cause: pb.Failure) -> pb.Failure:
        """Returns the same failure, with the rank that it came through."""
        failure = detached(cause)
        # In a loop of collectives, the first to name a rank is the one that says anything.
        if f") {what}: " not in failure.error.message:
            failure.error.message = f"{self._call.names[rank]} {what}: {cause.error.message}"
        failure.error.task = cause.error.task or self._call.ranks[rank].task
        return failure
