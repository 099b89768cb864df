"""One session's stream of work for one task, from its opening until it is lost for good."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import time
import weakref
from collections.abc import Callable, Iterable
from queue import Empty
from typing import Any, TypeAlias

from farhand._base import background
from farhand._remote import farewell
from farhand._remote.attachment import Attachment
from farhand._remote.batches import Batches
from farhand._remote.failures import Failures
from farhand._remote.ids import new_id
from farhand._remote.probe import probe
from farhand._remote.reach import Reach
from farhand_core.dtypes import Array
from farhand_core.errors import (
    CancelledError,
    FailedPreconditionError,
    FarhandError,
    WorkerLostError,
    to_proto,
)
from farhand_core.mutexes import Lock
from farhand_core.net import forks
from farhand_core.net.waits import Queue, wait_for
from farhand_core.timeline import WAIT, Stopwatch
from farhand_core.transfer.errands import Route
from farhand_protos.v1 import worker_pb2 as pb

Write: TypeAlias = Callable[[Callable[[Attachment], bool]], pb.Failure | None]
"""Sends a tensor's bytes, until they have reached an attachment that its argument accepts."""

WORTH_A_BATCH = 8
"""The calls of functions that take this process about as long as one more batch does."""

_TURN_SECONDS = 2e-5

_links: weakref.WeakSet[Link] = weakref.WeakSet()
_new_number = itertools.count(1).__next__


class Link:
    """Sends instructions in order, exactly once. It ends with its attachment.

    Users' threads only append to the queue and wait on `Queue`s, so Ctrl-C can't leave
    anything half done.

    Attributes:
        mark: Whoever takes `batches.code` past this length must call `attend`.
        failure: Why the link is over, once it is.
        doubt: A copy to this worker with a lower id may have failed, or been cancelled.
        is_written_off: Whether the program is stopping the worker, and so loses no work with it.
        is_held: Whether new work has to wait, though the worker may have room for it.
        is_unsettled: Whether a queued write may change a value under its id, after a Ctrl-C.
        effects: The milestone after the latest op whose effect may outlast the session.
        number: What the other workers know this one by.
        peers: Those that it has been introduced to, by number.
        partners: Those, and the ones that it has had a collective with.
        incarnations: Those of the processes that have had it.
        changes: Is announced whenever something that one may wait for has changed.
    """

    def __init__(
        self,
        route: Route,
        peer_address: str,
        attach: pb.Attach,
        failures: Failures,
        reach: Reach,
        *,
        synchronous: bool,
        on_end: Callable[[Link], None],
    ) -> None:
        self.task = route.task
        self.failures = failures
        self.batches = Batches()
        self.mark = 0
        self.failure: pb.Failure | None = None
        self.doubt = 0
        self.is_written_off = self.is_held = self.is_unsettled = False
        self.effects = 0
        self.number = _new_number()
        self.peers: weakref.WeakValueDictionary[int, Link] = weakref.WeakValueDictionary()
        self.partners: set[Any] = set()
        self.incarnations: set[int] = set()
        self.changes = background.Changes()
        self.attachment = Attachment(self, route, peer_address, attach, reach)
        self._attachments = [self.attachment]  # with any earlier ones that have yet to hang up
        self._synchronous = synchronous
        self._on_end = on_end
        self._parent = 0  # in a forked child, the process that this belongs to
        self._resumed = time.monotonic()  # when a submitter last stopped waiting for room
        self._ending = Lock()
        self._waiters: dict[int, Queue[Any]] = {}  # by request; each gets `None` at the end
        _links.add(self)

    @property
    def route(self) -> Route:
        return self.attachment.route

    @property
    def info(self) -> pb.WorkerInfo:
        return self.attachment.info

    @property
    def peer(self) -> pb.Peer:
        """How other workers find its session."""
        return self.attachment.peer

    @property
    def is_running(self) -> bool:
        """Tells whether a thread, and so perhaps a connection, is still there."""
        return any(attachment.is_running for attachment in self._attachments)

    @property
    def is_away(self) -> bool:
        """Tells whether it has no session on its own task, and yet goes on."""
        return False

    # For any thread

    def open(self, deadline: float) -> None:
        """Connects, and raises if the worker refuses or can't be reached."""
        attachment = self.attachment
        try:
            attachment.start()
            self.changes.wait_until(lambda: self.failure or attachment.has_answered, deadline)
        except Empty:
            self.end(self._lost(f"is lost: can't reach {self.route.address}: no answer in time"))
        except BaseException:
            self.end(CancelledError("connecting was interrupted"))
            raise
        if not attachment.has_answered:
            self.join(deadline)
            self.check()

    def check(self) -> None:
        if self.failure is not None:
            raise self.error()

    def error(self) -> FarhandError:
        """Returns the error to raise, once the link is over."""
        return self.failures.read(self.cause())

    def cause(self) -> pb.Failure:
        """Returns why the link is over, having looked whether a dead worker has come back."""
        assert self.failure is not None
        if self.attachment.was_refused:
            with contextlib.suppress(FarhandError):
                info = probe(self.route.address, self.route.dialer)
                if info.incarnation != self.info.incarnation:
                    self.restarted()
        return self.failure

    def submit(
        self, command: pb.Command, *, urgent: bool = False, nbytes: int = 0, pin: object = None
    ) -> None:
        """Queues a command. `pin` is among its batch's until that has run."""
        self._check_process()
        self.batches.add_command(command, urgent=urgent, nbytes=nbytes, pin=pin)
        if urgent:
            self.attachment.wake.put(None)

    def interrupt(self, command: pb.Command) -> None:
        """Sends one of the commands that take effect as soon as they arrive."""
        self.submit(command, urgent=True)

    def flush(self) -> None:
        """Gets what was queued moving, and never waits."""
        self.batches.company = 0
        self.attachment.wake.put(None)

    def attend(self, company: int = 0) -> None:
        """Gets what was queued moving, and waits if the worker is too far behind."""
        self._check_process()
        if self._synchronous:
            with Stopwatch(WAIT, "result", self.task):
                self.sync()()
            self.check()
            if error := self.failures.take_unread():
                raise error
        elif self.failure is not None:
            self.discard()
        else:
            self.mark, self.batches.company = self.batches.limit, company
            self.attachment.wake.put(None)
            if self.is_held or not self.batches.has_room:
                seconds = time.monotonic() - self._resumed
                with Stopwatch(WAIT, "backpressure", self.task):
                    self.changes.wait_until(
                        lambda: self.failure or (self.batches.has_room and not self.is_held)
                    )
                self.batches.pace(seconds)
                self._resumed = time.monotonic()

    def note_effort(self, effort: int) -> None:
        """Hears of an op that is much work in few words. A function's call counts as 1.

        A busy program lets the sender run only at a full batch, or after milliseconds. An idle
        worker should not wait for that.
        """
        batches = self.batches
        batches.effort += effort
        if 0 <= batches.effort - WORTH_A_BATCH < effort and batches.is_idle:
            time.sleep(_TURN_SECONDS)  # so that the sender gets the GIL

    def request(self, id: int, command: pb.Command) -> Callable[..., pb.Result | None]:
        """Sends a command. Returns a function that waits for its result, or the link's end."""
        answer: Queue[pb.Result | None] = Queue()
        self._waiters[id] = answer
        self.submit(command, urgent=True)
        if self.failure is not None:
            self._waiters.pop(id, None)
            answer.put(None)
        return lambda deadline=math.inf: wait_for(answer, deadline)

    def sync(self) -> Callable[..., pb.Result | None]:
        id = new_id()
        return self.request(id, pb.Command(sync=pb.Sync(request=id)))

    def finish_effects(self, deadline: float = math.inf) -> bool:
        """Waits for the ops whose effects may outlast the session. Tells if none of them is lost.

        A loss is told only once. Raises `queue.Empty` at the deadline.
        """
        if (milestone := self.effects) <= self.batches.reached:
            return True
        self.flush()
        self.changes.wait_until(lambda: self.failure or self.batches.reached >= milestone, deadline)
        if self.batches.reached >= milestone:
            return True
        self.effects = 0
        return False

    def finish_rest(self, deadline: float) -> None:
        """Waits for all queued work, which is not worth waiting out an outage or a loss for."""
        if self.failure is None and self.batches.has_work:
            milestone = self.batches.milestone()
            self.flush()

            def is_over() -> object:
                is_cut_off = self.attachment.error or self.attachment.vigil.is_paused
                return self.failure or self.batches.reached >= milestone or is_cut_off

            with contextlib.suppress(Empty):
                self.changes.wait_until(is_over, deadline)

    def cancel(self) -> Callable[..., pb.Result | None]:
        """Returns a function that waits until the worker has heard."""
        id = new_id()
        answer = self._waiters[id] = Queue[pb.Result | None]()
        self.interrupt(pb.Command(cancel=pb.Cancel(request=id)))
        self.doubt = new_id()
        if self.failure is not None:
            self._answer(id, None)
        return lambda: wait_for(answer)

    def mend(self, topics: Iterable[str]) -> None:
        """Has the targets of updates that failed for these reasons work again."""
        self.submit(pb.Command(mend=pb.Mend(topics=topics)), urgent=True)
        self.doubt = new_id()  # some copies may be of those targets

    def end(self, error: FarhandError) -> None:
        """Fails all that waits or is yet to come with `error`, and has the worker let go."""
        with self._ending:
            if self.failure is not None:
                return
            self.failure = pb.Failure(error=to_proto(error), origin=new_id())
        self._wind_up()

    def discard(self) -> None:
        """Once the link is over, drops its queue. Work lost with a worker is an unread error."""
        if (failure := self.failure) is not None:
            self.mark = 0
            is_loss = failure.error.kind == WorkerLostError.__name__ and not self.is_written_off
            self.batches.discard(lambda: self.failures.report(failure) if is_loss else None)

    def restarted(self) -> None:
        """Notes that another process has become the task, which is now the best explanation."""
        error = self._lost("restarted, and the tensors that it held are gone")
        self.end(error)
        self.attachment.was_refused = False
        if self.failure and self.failure.error.kind == WorkerLostError.__name__:
            self.failure = pb.Failure(error=to_proto(error), origin=self.failure.origin)

    def make_way_for(self, successor: Link) -> None:
        """Has a worker that turns out to be alive free what this link held there."""
        old = self.attachment
        if old.is_given_up and old.is_running:
            background.start(lambda: farewell.say(successor.route, old.attach))()
            old.route.close()

    def join(self, deadline: float) -> None:
        """After `end`, gives the worker until `deadline` to take its leave, then hangs up."""
        self._wind_up()
        for attachment in self._attachments:
            attachment.join(deadline)

    def outlives(self, attachment: Attachment) -> bool:
        """Tells whether a transfer that has lost touch with `attachment` gets another."""
        return False

    def upload(self, allocate: pb.Allocate, array: Array, write: Write) -> pb.Failure | None:
        """Makes a large tensor, and has `write` fill it. It is not for users' threads."""
        self.submit(pb.Command(allocate=allocate), urgent=True)
        return write(lambda attachment: True)

    # For its attachment

    def outgoing(self, sent: int) -> tuple[int, bytes] | None:
        if self.batches.is_due:
            self._seal()
        unsent = self.batches.after(sent)
        return (unsent[0].batch.number, unsent[0].data) if unsent else None

    def patience(self) -> float:
        return self.batches.delay if self.batches.company and self.batches.code else math.inf

    def answered(self, attachment: Attachment) -> None:
        self.incarnations.add(attachment.info.incarnation)

    def receive(self, attachment: Attachment, reply: pb.Reply) -> None:
        for failure in reply.failures[:]:
            self.failures.report(failure)
            if failure.op in ("asarray", "to_device"):
                self.doubt = new_id()
        for failure in reply.damage[:]:
            self.failures.report(failure)
        for taken in reply.undelivered[:]:
            self._pass_on(taken)
        self.batches.executed(reply.executed)
        for result in reply.results[:]:
            self._answer(result.request, result)
        if self.batches.code:
            attachment.wake.put(None)

    def lose(self, attachment: Attachment, error: FarhandError) -> None:
        self.end(error)

    def _seal(self) -> None:
        self.mark = 0
        self.batches.seal()
        self.changes.announce()

    def _wind_up(self) -> None:
        """Does no harm if it is done again, as it is in case Ctrl-C cut it short."""
        assert self.failure is not None
        self.discard()
        self._on_end(self)
        for attachment in self._attachments:
            attachment.abort_transfers(self.failure)
            attachment.dismiss()
        for request in self._waiters.copy():
            self._answer(request, None)

    def _check_process(self) -> None:
        if self._parent:
            raise forked(self._parent)

    def _answer(self, request: int, result: pb.Result | None) -> None:
        if answer := self._waiters.pop(request, None):
            answer.put(result)
        else:
            self.batches.answered(request)

    def _pass_on(self, taken: pb.Taken) -> None:
        """Tells a peer that this worker can't reach to stop keeping values for it."""
        if (peer := self.peers.get(taken.peer)) and peer.failure is None:
            news = pb.Taken(peer=self.number, count=taken.count)
            peer.submit(pb.Command(taken=news), urgent=True)

    def _lost(self, what_happened: str) -> WorkerLostError:
        return WorkerLostError(f"{self.task} {what_happened}", task=self.task)


def forked(parent: int) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"this session belongs to process {parent}, and can't be used after a fork. "
        "Start the child with the 'spawn' method, and connect there"
    )


def _stop_ops_after_fork() -> None:
    """Sends a forked child's very first op to `attend`, which refuses it."""
    for link in _links:
        link.mark, link._parent = 0, link._parent or os.getppid()


forks.in_each_child(_stop_ops_after_fork)
