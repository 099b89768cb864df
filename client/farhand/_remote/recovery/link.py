"""A link that keeps a log, and so can go on in another session when it loses one."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from queue import Empty
from typing import Any, Protocol

from farhand._base import background
from farhand._remote.attachment import Attachment
from farhand._remote.batches import BATCH_WORDS, Sealed
from farhand._remote.failures import Failures
from farhand._remote.link import Link, Write
from farhand._remote.reach import Reach
from farhand._remote.recovery.log import Log, Upload
from farhand._remote.recovery.uploads import Kept
from farhand._remote.recovery.world import Host, Trouble
from farhand_core.dtypes import Array
from farhand_core.errors import FarhandError, WorkerLostError, from_proto, to_proto
from farhand_core.mutexes import Lock
from farhand_core.transfer.errands import Route
from farhand_core.transfer.transfers import Transfer
from farhand_protos.v1 import worker_pb2 as pb

_NEWS_BYTES = 1 << 20  # of growth, after which the guardian has another look at the log
_LONG_WORDS = BATCH_WORDS // 4  # a batch that is worth a mark
_VERDICT_SECONDS = 2.0  # by which a link may take longer than a transfer to give up
_LOOK_SECONDS = 0.005


class Guardian(Protocol):
    def nudge(self) -> None:
        """Hears that there may be something to decide."""

    def seal(self, link: RecoverableLink) -> None:
        """Ends a batch of the link and of all its partners, so that there can be a cut."""


class RecoverableLink(Link):
    """Is the planner's `Stream`.

    Attributes:
        name: The stream's, and so its first session's.
        turn: Guards the log, and is held while one attachment takes the place of another.
    """

    def __init__(
        self,
        guardian: Guardian,
        route: Route,
        peer_address: str,
        attach: pb.Attach,
        failures: Failures,
        reach: Reach,
        **options: Any,
    ) -> None:
        attach.replay.home = route.task
        super().__init__(route, peer_address, attach, failures, reach, **options)
        self.name = attach.session
        self.log = Log()
        self.turn = Lock()
        self.needs = pb.WorkerInfo()
        self.trouble: Trouble | None = None
        self.stall: pb.Failure | None = None
        self.uploads = 0
        self.is_leaving = False
        self.batches.on_seal = self._keep
        self._guardian = guardian
        self._reach = reach
        self._epoch = 0
        self._has_started = True  # whether the session has its values
        self._cohort: Sequence[tuple[RecoverableLink, Attachment]] = ()  # all must be there first
        self._agreed = 0
        self._briefed: Attachment | None = None  # the latest that has told of `_agreed`
        self._unreported = 0
        self._cut: tuple[int, Callable[[pb.Result], object]] | None = None

    @property
    def host(self) -> Host:
        attachment = self.attachment
        return Host(attachment.peer, attachment.info, attachment.route.address)

    @property
    def is_away(self) -> bool:
        return self.trouble is not None or self.route.task != self.task

    def hold(self, is_held: bool) -> None:
        if is_held != self.is_held:
            self.is_held = is_held
            self.changes.announce()

    def hasten_cut(self) -> None:
        self.log.is_due = True
        self._guardian.nudge()

    def note_source(self, path: str) -> None:
        """Follows the queueing of an op that reads a file."""
        with self.turn:
            self.log.sources[path] = self.log.last + 1

    def outgrow(self, is_doomed: Callable[[str], bool]) -> None:
        """Waits until no replay would read the files that are about to change, if a cut can be."""
        sources = self.log.sources.copy().items()
        if batch := max((batch for path, batch in sources if is_doomed(path)), default=0):
            self.sync()()
            while self.log.cut < batch and not (self.failure or self.log.is_refused):
                self.hasten_cut()
                background.pause(_LOOK_SECONDS)

    def interrupt(self, command: pb.Command) -> None:
        """A replay may have much to send first, and so this also goes ahead by itself."""
        self.submit(command, urgent=True, pin=command)
        if self._epoch or self.trouble or self.log.gate is not None:
            self._send_ahead()

    def restarted(self) -> None:
        if self.failure is None:
            self.attachment.fail(self._lost("restarted"))

    def outlives(self, attachment: Attachment) -> bool:
        seconds = attachment.route.dialer.heartbeat_timeout + _VERDICT_SECONDS
        with contextlib.suppress(Empty):
            self.changes.wait_until(
                lambda: self.failure or attachment.error or attachment.is_superseded,
                time.monotonic() + seconds,
            )
        return bool(attachment.error or attachment.is_superseded)

    def upload(self, allocate: pb.Allocate, array: Array, write: Write) -> pb.Failure | None:
        """Keeps a copy meanwhile, so that the tensor is safe as soon as the program has it."""
        kept = Kept(allocate.id, array.nbytes, self.hasten_cut)
        self.changes.wait_until(lambda: self.failure or not self.is_held)
        filled = functools.cache(background.start(lambda: kept.fill(array)))

        def is_current(attachment: Attachment) -> bool:
            filled()
            with self.turn:
                kept.is_done = attachment is self.attachment
            return kept.is_done

        self.uploads += 1
        try:
            self.submit(pb.Command(allocate=allocate), urgent=True, pin=kept)
            return write(is_current)
        finally:
            self.uploads -= 1
            if self.is_held:
                self._guardian.nudge()

    # For the guardian

    def ask_for_cut(self, cut: pb.Cut, answer: Callable[[pb.Result], object]) -> None:
        self._cut = cut.request, answer
        self.log.expect_cut(cut.batch)
        self.attachment.notify("cut", pb.Batch(cut=cut))

    def proceed(self) -> None:
        if stall := self.stall:
            self.stall = None
            self.attachment.notify("proceed", pb.Batch(proceed=stall.origin))

    def release(self) -> None:
        """The session stays, for the files of its cut, until the next one has started."""
        attachment = self.attachment
        with self.turn:
            if self.trouble or not self.log.is_at_rest:
                return
            why = f"{attachment.route.task} has stopped serving {self.task}"
            if attachment.route.task == self.task:
                why = f"{self.task} was shut down"
            self.trouble, self.stall = Trouble(why, is_planned=True), None
            attachment.error = WorkerLostError(why, task=self.task)
        attachment.notify("parting", pb.Batch(parting=pb.PARTING_PARKED))
        self._break_off(attachment)

    def strand(self) -> None:
        if self.trouble and self.trouble.is_planned:
            self.attachment.notify("parting", pb.Batch(parting=pb.PARTING_STRANDED))

    def rewind(self, host: Host, verdict: pb.Failure | None) -> pb.Replay:
        """Leaves its session for one on `host`. Returns the part of `Replay` that it knows."""
        old = self.attachment
        self._epoch += 1
        attach = pb.Attach()
        attach.CopyFrom(old.attach)
        attach.session, attach.resume = f"{self.name}.{self._epoch}", False
        attach.task, attach.incarnation = host.peer.task, host.peer.incarnation
        route = Route(host.peer.task, host.address, old.route.dialer)
        new = Attachment(self, route, host.peer.address, attach, self._reach)
        new.info = host.info
        self.incarnations.add(host.peer.incarnation)
        with self.turn:
            old.is_superseded = True
            self._attachments = [x for x in self._attachments if not x.has_hung_up] + [new]
            self.attachment, self._has_started = new, False
            self.trouble = self.stall = self._cut = None
            self.is_leaving = False
            if verdict is not None:
                self.log.condemn(verdict)
            replay = self.log.rewind(new.peer)
        old.abort_transfers(pb.Failure(error=to_proto(self._lost("has gone back to a cut"))))
        replay.home = self.task
        if host.peer.incarnation != old.info.incarnation:
            replay.follows_variables = replay.copy.has_shared and self.task in host.info.wards
        return replay

    def start(self, replay: pb.Replay, cohort: Sequence[RecoverableLink]) -> None:
        """Follows `rewind`, once that has been called for all of `cohort`."""
        attachment = self.attachment
        attachment.attach.replay.CopyFrom(replay)
        self._cohort = [(link, link.attachment) for link in cohort]
        self._send_ahead()
        attachment.start()
        if self.log.owed:
            background.spawn(lambda: self._upload_again(attachment), "farhand-replay")
        if self.failure is not None:  # it ended meanwhile
            self._wind_up()

    # For its attachments

    def outgoing(self, sent: int) -> tuple[int, bytes] | None:
        if self.batches.is_due:
            if len(self.batches.code) >= _LONG_WORDS:
                self._guardian.seal(self)
            self._seal()
        if self._cohort:
            if not all(link.failure or link._briefed is each for link, each in self._cohort):
                return None
            if agreed := max(link._agreed for link, _ in self._cohort):
                self.attachment.notify("agreed", pb.Batch(agreed=agreed))
            self._cohort = ()
        with self.turn:
            return None if self.trouble else self.log.after(sent)

    def answered(self, attachment: Attachment) -> None:
        super().answered(attachment)
        if not self._epoch:
            self.needs = attachment.info

    def receive(self, attachment: Attachment, reply: pb.Reply) -> None:
        with self.turn:
            if attachment is not self.attachment or attachment.error:
                return
            self.log.hear(reply)
            super().receive(attachment, reply)
            self.is_leaving |= reply.must_leave
            self.log.must_go |= reply.needs_disk
            if reply.HasField("stalled"):
                self.stall = reply.stalled
            if reply.HasField("agreed"):
                self._agreed, self._briefed = max(self._agreed, reply.agreed), attachment
                for link, _ in self._cohort:
                    link.flush()
            if self._epoch and not self._has_started and reply.HasField("effort"):
                self._has_started = True
                for former in self._attachments[:-1]:
                    former.dismiss()
        is_pressing = self.stall or reply.must_leave or reply.needs_disk
        if is_pressing or reply.outcomes or reply.HasField("effort"):
            self._guardian.nudge()
        if self._epoch and self.log.ran < self.log.last:  # the window has moved
            attachment.wake.put(None)

    def lose(self, attachment: Attachment, error: FarhandError) -> None:
        is_loss = isinstance(error, WorkerLostError)
        with self.turn:
            if attachment is not self.attachment:
                return
            is_new = not (self._epoch or attachment.has_answered)
            is_final = is_new or self.is_written_off or (self._has_started and not is_loss)
            attachment.was_refused = False
            if not is_final:
                why = str(error).removesuffix(", and the tensors that it held are gone")
                self.trouble, self.stall = Trouble(why, self._has_started, not is_loss), None
        if is_final:
            self.end(error)
        else:
            self._break_off(attachment)

    def _break_off(self, attachment: Attachment) -> None:
        attachment.abort_transfers(pb.Failure(error=to_proto(self._lost("is lost"))))
        self._send_ahead()
        self.changes.announce()
        self._guardian.nudge()

    def _keep(self, sealed: Sealed) -> None:
        if self.failure is None:
            uploads = [x for x in sealed.pins if isinstance(x, Upload)] if sealed.pins else ()
            self._unreported += self.log.add(sealed.data, uploads)
            if self._unreported >= _NEWS_BYTES:
                self._unreported = 0
                self._guardian.nudge()

    def _answer(self, request: int, result: pb.Result | None) -> None:
        if (cut := self._cut) and cut[0] == request and result is not None:
            self._cut = None
            cut[1](result)
        else:
            super()._answer(request, result)

    def _pass_on(self, taken: pb.Taken) -> None:
        """The count is of one pair of sessions, and so must stay out of the log."""
        if peer := self.peers.get(taken.peer):
            news = pb.Command(taken=pb.Taken(peer=self.number, count=taken.count))
            peer.attachment.notify(f"taken by {self.number}", pb.Batch(commands=[news]))

    def _wind_up(self) -> None:
        super()._wind_up()
        self.log = Log()
        self._guardian.nudge()

    def _send_ahead(self) -> None:
        """With no session, nothing can start, so a cancellation needs no answer from one."""
        commands = [pin for pin in self.batches.pins() if isinstance(pin, pb.Command)]
        if self.trouble:
            for command in commands:
                self._answer(command.cancel.request, None)
        elif commands:
            self.attachment.notify("ahead", pb.Batch(commands=commands))

    def _upload_again(self, attachment: Attachment) -> None:
        self.changes.wait_until(lambda: attachment.has_answered or attachment.error or self.failure)
        owed = self.log.owed
        for number in sorted(owed):
            for upload in owed[number]:
                assert isinstance(upload, Kept)
                if upload.store is None:  # it was done only just after the planner had looked
                    return attachment.fail(self._lost("is lost"))
                failure = attachment.move(upload.id, upload.store.array, Transfer.write)
                if failure and not failure.origin:  # as opposed to a tensor that has failed
                    return attachment.fail(from_proto(failure.error))
            with self.turn:
                del owed[number]
            attachment.wake.put(None)
