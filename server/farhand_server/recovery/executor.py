"""The life of a recoverable session: from a cut, through further cuts, to its successor."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

from farhand_core.errors import FarhandError, WorkerLostError, translate
from farhand_core.ops.base import shelf
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.execution.holdings import Host
from farhand_server.execution.peers import Peers
from farhand_server.recovery.contents import Contents
from farhand_server.recovery.history import Claim, History, Parked
from farhand_server.recovery.replaying import GONE, ReplayingExecutor
from farhand_server.recovery.snapshots import Image
from farhand_server.values import Failed

_REPORT_SECONDS = 0.25  # of work between reports, at least
_WORK_PER_REPORT = 200  # since making one means a look at every value
_JOURNAL_BYTES = 256 << 20
_SECONDS_PER_BYTE = 1e-9  # a disk that turns out to be slower reports its bytes as more
_TIMED_BYTES = 16 << 20


class RecoverableExecutor(ReplayingExecutor):
    """Starts from the copy of a cut, and makes one when the client asks.

    Args:
        earlier: The stream's last session on this process. It ends before this one starts.

    Attributes:
        home: The stream's own task.
        parting: The client's answer to `ask_to_leave`.
    """

    def __init__(
        self,
        host: Host,
        peers: Peers,
        send: Callable[[pb.Reply], None],
        *,
        terms: pb.Replay,
        history: History,
        earlier: RecoverableExecutor | None,
    ) -> None:
        super().__init__(host, peers, send, terms, history)
        self.start, self.home, self.parting = terms.cut, terms.home, pb.PARTING_NONE
        self._earlier = earlier
        self._contents = Contents(
            self.values,
            self.rendezvous,
            self._damage,
            history,
            host.devices,
            lambda id: self.beyond_repair(id, GONE),
        )
        self._is_replaced = self._has_begun = self._is_asked = False
        self._closed = threading.Event()
        self._cut, self._last_cut = pb.Cut(), 0
        self._slowness = 1.0
        self._uploads: set[int] = set()  # since the last cut, and so perhaps not yet filled
        self._seconds, self._next_report = 0.0, _REPORT_SECONDS
        if earlier is not None:
            terms.visited_until = 0  # the history tells which ops have run

    # For any thread

    @property
    def is_recovering(self) -> bool:
        is_successor = bool(self._replay.terms.heard.batch)
        return is_successor and (self._replay.is_behind or not self._has_begun)

    def notice(self, batch: pb.Batch) -> bool:
        super().notice(batch)
        self.parting = batch.parting or self.parting
        if batch.number or not batch.HasField("cut"):
            return False
        self._cut = batch.cut
        return True

    def keep(self, custody: pb.Custody) -> None:
        self.history.keep(custody, self._peers.dial)

    def ask_to_leave(self) -> None:
        if not self._is_asked:
            self._is_asked = True
            self._send(pb.Reply(must_leave=True))

    def ask_for_disk(self) -> None:
        self._send(pb.Reply(needs_disk=True))

    def renounce(self) -> Claim | None:
        """Once it runs no more ops, gives up its shared variables, if it has any."""
        cells = self.history.renounce()
        return Claim(self._replay.batch, cells) if cells else None

    def make_way(self, why: WorkerLostError) -> bool:
        """Prepares for the session to be replaced. Tells if that came before its end."""
        with self._news:
            self._is_replaced = self._halt is None
        self.halt(why)
        return self._is_replaced

    def stop(self) -> None:
        """A function that is running is not cancelled if a successor may need its effects."""
        task = self._host.describe().task
        self.halt(WorkerLostError(f"{task} has ended the session", task=task))
        if not self._is_replaced:
            self._cancels[0] = True
            self._reconsider()
            self.history.end()
        self.post.close()
        self.rendezvous.close()

    # For its own thread

    def begin(self) -> None:
        """Takes the values of the cut. Raises if they can't be had."""
        history, terms = self.history, self._replay.terms
        if terms.heard.batch:
            self._send(pb.Reply(agreed=history.agreed))
        if earlier := self._earlier:
            earlier._closed.wait()
            self._earlier = None
        shelf.share_on(history.variables)
        for news in terms.lost:
            self.interrupt(pb.Command(peer_lost=news))
        if terms.copy.parts:
            parts = history.vault.gather(terms.copy, self._peers.dial)
            history.hold(history.stream, parts)
            snapshot = pb.Snapshot.FromString(parts[terms.copy.parts[0].id].read().tobytes())
            for command in snapshot.commands:
                self.interrupt(command)
                self.run_command(command)
            self._contents.restore(Image(snapshot, parts), snapshot.values)
            if any(value.shared for value in snapshot.values):
                self._note_shared()
        if history.parked and history.parked.batch <= terms.cut:
            history.parked = None
        self._replay.parked = history.parked
        self._journal.inherit()
        self._has_begun = True
        self._reconsider()
        if terms.heard.batch:
            self._send(pb.Reply(effort=pb.Effort()))

    def run(self, batch: pb.Batch) -> None:
        replay = self._replay
        if self._cut.request > self._last_cut:
            self._cut_if_due()
        if not batch.number:
            return
        replay.batch = self._journal.batch = batch.number
        if self._is_wary or replay.is_careful:
            self._reconsider()
        began = time.perf_counter()
        super().run(batch)
        self._seconds += time.perf_counter() - began
        self._journal.finish_batch()
        if replay.is_behind and replay.is_at_landmark:
            self._pass_landmark()
        if self._cut.request > self._last_cut:
            self._cut_if_due()
        if self._is_urgent or self._seconds > self._next_report:
            self._report_effort()

    def close(self) -> None:
        try:
            if self._is_replaced and self._has_begun:
                self._park()
            elif self._earlier:
                self._earlier._closed.wait()
        finally:
            super().close()
            self._closed.set()

    def _allocate(self, allocate: pb.Allocate) -> Any:
        self._uploads.add(allocate.id)
        return super()._allocate(allocate)

    def _settle(self) -> None:
        """Finishes all that the batches so far have started."""
        self._run(pb.Batch(number=self._replay.batch), later=())
        self.post.push()
        self._arrivals.store_all()

    def _pass_landmark(self) -> None:
        replay = self._replay
        self._settle()
        if (parked := replay.parked) and parked.batch == replay.batch:
            if parked.image:
                with contextlib.suppress(FarhandError, OSError):  # the replay's values stay
                    self._contents.merge(parked.image)
            self._unrun &= parked.unrun
            replay.parked = self.history.parked = None
        self._flush()
        replay.is_quiet &= not replay.has_passed_heard
        self._reconsider()

    def _park(self) -> None:
        self._settle()
        replay = self._replay
        if not replay.is_behind and replay.batch > replay.terms.cut:
            image = None
            with contextlib.suppress(OSError):
                entries = [x for x in self._contents.entries() if x.ids[0] not in self._uploads]
                image = self._contents.snapshots.save(entries)
            self.history.parked = Parked(replay.batch, frozenset(self._unrun), image)

    def _cut_if_due(self) -> None:
        cut, batch = self._cut, self._replay.batch
        if cut.batch > batch:
            return
        self._last_cut, result = cut.request, pb.Result(request=cut.request)
        if cut.batch == batch:
            self._settle()
            if self._halt:
                return
            try:
                self._save(cut, result)
            except Exception as error:
                result.failure.CopyFrom(Failed.because(translate(error)).failure)
        self._reply.results.append(result)
        self._flush()

    def _save(self, cut: pb.Cut, result: pb.Result) -> None:
        self.history.begin_cut(cut.request)
        snapshots, entries = self._contents.snapshots, self._contents.entries()
        nbytes, began = snapshots.cost(entries), time.perf_counter()
        if not cut.is_for_move:
            self.history.vault.check_share(nbytes)
        snapshot, parts = snapshots.save(entries, is_cut=True)
        if nbytes >= _TIMED_BYTES:
            self._slowness = max(1.0, (time.perf_counter() - began) / (nbytes * _SECONDS_PER_BYTE))
        for template in self.templates.values():
            snapshot.commands.add(define=template.define)
        for number, peer in self.post.peers().items():
            snapshot.commands.add(bind=pb.Bind(number=number, peer=peer))
        index = self.history.vault.write([snapshot.SerializeToString()])
        parts = {index.id: index, **parts}
        self.history.finish_cut(cut.batch, parts)
        self._uploads.clear()
        self._seconds, self._next_report = 0.0, _REPORT_SECONDS
        result.parts.extend(part.describe() for part in parts.values())
        result.has_shared = any(value.shared for value in snapshot.values)

    def _report_effort(self) -> None:
        began = time.perf_counter()
        nbytes = int(self._slowness * self._contents.snapshots.cost(self._contents.entries()))
        self._is_urgent |= self.history.nbytes > _JOURNAL_BYTES
        effort = pb.Effort(seconds=self._seconds, nbytes=nbytes, is_urgent=self._is_urgent)
        self._send(pb.Reply(effort=effort))
        pause = max(_REPORT_SECONDS, _WORK_PER_REPORT * (time.perf_counter() - began))
        self._is_urgent, self._next_report = False, self._seconds + pause
