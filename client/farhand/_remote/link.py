"""One session's stream to one worker process, from its opening until it is lost for good."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from queue import Empty, SimpleQueue
from typing import Any, Literal

import grpc

from farhand._base import background
from farhand._remote import farewell
from farhand._remote.batches import Batches
from farhand._remote.failures import Failures
from farhand._remote.ids import new_id
from farhand._remote.lifeline import Lifeline
from farhand._remote.probe import probe
from farhand._remote.reach import Reach, Vigil
from farhand_core.daemon.lifetime import wait_for
from farhand_core.errors import (
    CancelledError,
    FailedPreconditionError,
    FarhandError,
    WorkerLostError,
    from_proto,
    to_proto,
    translate,
)
from farhand_core.mutexes import Lock
from farhand_core.net import descriptors, forks, transport
from farhand_core.net.stream import Break, Inbox
from farhand_core.timeline import WAIT, Stopwatch
from farhand_core.transfer.errands import Route
from farhand_core.transfer.transfers import Transfer
from farhand_protos.v1 import worker_pb2 as pb

_LINGER = 0.1  # how long releases and acknowledgements wait for a batch to ride with

_links: weakref.WeakSet[Link] = weakref.WeakSet()
_new_number = itertools.count(1).__next__


class Link:
    """Sends instructions in order, exactly once, across any number of connections.

    Users' threads only append to the queue and wait on `SimpleQueue`s, so Ctrl-C can't leave
    anything half done. One thread of gRPC's sends and another receives. The link's own connects.

    Attributes:
        mark: Whoever takes `batches.code` past this length must call `attend`.
        failure: Why the link is over, once it is.
        is_running: Whether its thread, and so perhaps a connection, is still there.
        doubt: A copy to this worker with a lower id may have failed, or been cancelled.
        is_written_off: Whether the program is stopping the worker, and so loses no work with it.
        effects: The milestone after the latest op whose effect may outlast the session.
        transfers: Those under way, which end when the link does.
        number: What the other workers know this one by.
        peer_address: Where they reach it.
        peers: Those that it has been introduced to, by number.
    """

    def __init__(
        self,
        route: Route,
        attach: pb.Attach,
        failures: Failures,
        reach: Reach,
        *,
        synchronous: bool,
        on_end: Callable[[Link], None],
    ) -> None:
        self.route = route
        self.session = attach.session
        self.failures = failures
        self.batches = Batches()
        self.mark = 0
        self.info = pb.WorkerInfo()
        self.failure: pb.Failure | None = None
        self.is_running = False
        self.doubt = 0
        self.is_written_off = False
        self.effects = 0
        self.transfers: set[Transfer] = set()
        self.number = _new_number()
        self.peer_address = ""
        self.peers: weakref.WeakValueDictionary[int, Link] = weakref.WeakValueDictionary()
        self.is_offline = reach.is_offline
        self._attach = attach
        self._synchronous = synchronous
        self._on_end = on_end
        self._parent = 0  # in a forked child, the process that this belongs to
        self._inbox = Inbox()
        self._vigil = Vigil(reach, route.dialer.heartbeat_timeout, attach.keep_alive_secs)
        self._lifeline = Lifeline(route, attach.session)
        self._is_given_up = False  # for its silence, so the worker may still have the session
        self._may_restart = False
        self._resumed = time.monotonic()  # when a submitter last stopped waiting for room
        self._ending = Lock()
        self._wake: SimpleQueue[None] = SimpleQueue()  # the current connection's sender waits here
        self._waiters: dict[int, SimpleQueue[Any]] = {}  # by request; each gets `None` at the end
        self._changes = background.Changes()
        _links.add(self)

    # For any thread

    def open(self, deadline: float) -> None:
        """Connects, and raises if the worker refuses or can't be reached."""
        try:
            background.spawn(self._run, "farhand-link")
            self._changes.wait_until(lambda: self.failure or self._attach.resume, deadline)
        except Empty:
            self.end(self._lost(f"is lost: can't reach {self.route.address}: no answer in time"))
        except BaseException:
            self.end(CancelledError("connecting was interrupted"))
            raise
        if not self._attach.resume:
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
        if self._may_restart:
            with contextlib.suppress(FarhandError):
                if (
                    probe(self.route.address, self.route.dialer).incarnation
                    != self.info.incarnation
                ):
                    self.restarted()
        return self.failure

    def submit(
        self, command: pb.Command, *, urgent: bool = False, nbytes: int = 0, pin: object = None
    ) -> None:
        """Queues a command. `pin` is kept alive until it has run."""
        self._check_process()
        self.batches.add_command(command, urgent=urgent, nbytes=nbytes, pin=pin)
        if urgent:
            self._wake.put(None)

    def flush(self) -> None:
        """Gets what was queued moving, and never waits."""
        self._wake.put(None)

    def attend(self) -> None:
        """Gets what was queued moving, and waits if the worker is too far behind."""
        self._check_process()
        if self._synchronous:
            with Stopwatch(WAIT, "result", self.route.task):
                self.sync()()
            self.check()
            if error := self.failures.take_unread():
                raise error
        elif self.failure is not None:
            self.discard()
        else:
            self.mark = self.batches.limit
            self._wake.put(None)
            if not self.batches.has_room:
                seconds = time.monotonic() - self._resumed
                with Stopwatch(WAIT, "backpressure", self.route.task):
                    self._changes.wait_until(lambda: self.failure or self.batches.has_room)
                self.batches.pace(seconds)
                self._resumed = time.monotonic()

    def request(self, id: int, command: pb.Command) -> Callable[..., pb.Result | None]:
        """Sends a command. Returns a function that waits for its result, or the link's end."""
        answer: SimpleQueue[pb.Result | None] = SimpleQueue()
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
        self._changes.wait_until(
            lambda: self.failure or self.batches.reached >= milestone, deadline
        )
        if self.batches.reached >= milestone:
            return True
        self.effects = 0
        return False

    def finish_rest(self, deadline: float) -> None:
        """Waits for all queued work, which is not worth waiting out an outage for."""
        if self.failure is None and self.batches.has_work:
            milestone = self.batches.milestone()
            self.flush()
            with contextlib.suppress(Empty):
                self._changes.wait_until(
                    lambda: (
                        self.failure or self.batches.reached >= milestone or self._vigil.is_paused
                    ),
                    deadline,
                )

    def cancel(self) -> Callable[..., pb.Result | None]:
        """Returns a function that waits until the worker has heard."""
        id = new_id()
        heard = self.request(id, pb.Command(cancel=pb.Cancel(request=id)))
        self.doubt = new_id()
        return heard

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

    def _wind_up(self) -> None:
        """The link's thread does this again as it exits, in case Ctrl-C cut it short in `end`."""
        assert self.failure is not None
        self.discard()
        self._vigil.end()
        self._on_end(self)
        for transfer in self.transfers.copy():
            transfer.abort(self.failure)
        self._wake.put(None)
        self._changes.announce()
        for request in self._waiters.copy():
            self._answer(request, None)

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
        self._may_restart = False
        if self.failure and self.failure.error.kind == WorkerLostError.__name__:
            self.failure = pb.Failure(error=to_proto(error), origin=self.failure.origin)

    def make_way_for(self, successor: Link) -> None:
        """Has a worker that turns out to be alive free what this link held there."""
        if self._is_given_up and self.is_running:
            background.start(lambda: farewell.say(successor.route, self._attach))()
            self.route.close()

    def join(self, deadline: float) -> None:
        """After `end`, gives the worker until `deadline` to take its leave, then hangs up."""
        if self._attach.resume and not self._is_given_up:
            with contextlib.suppress(Empty):
                self._changes.wait_until(lambda: not self.is_running, deadline)
        self.route.close()
        self._changes.wait_until(lambda: not self.is_running)

    def _check_process(self) -> None:
        if self._parent:
            raise forked(self._parent)

    def _answer(self, request: int, result: pb.Result | None) -> None:
        if answer := self._waiters.pop(request, None):
            answer.put(result)
        else:
            self.batches.answered(request)

    # The sending thread

    def _requests(self, wake: SimpleQueue[None]) -> Iterator[pb.Batch]:
        """Yields the messages of one connection, which lasts while `wake` is the current one."""
        yield pb.Batch(attach=self._attach)
        sent = acknowledged = 0
        while self._wake is wake and self.failure is None:
            if self.batches.is_due:
                self.mark = 0
                self.batches.seal()
                self._changes.announce()
            if unsent := self.batches.after(sent):
                batch = unsent[0].batch
                sent = batch.number
                batch.acknowledged = acknowledged = self._inbox.last
                yield batch
                continue
            try:
                wake.get(timeout=_LINGER)
                while not wake.empty():
                    wake.get()
            except Empty:
                if acknowledged < self._inbox.last:
                    acknowledged = self._inbox.last
                    yield pb.Batch(acknowledged=acknowledged)
        if self.failure is not None:
            yield pb.Batch(close=True)

    # The connecting and receiving threads

    def _run(self) -> None:
        self.is_running = True
        try:
            while self.failure is None:
                began = time.monotonic()
                try:
                    self._converse()
                except grpc.RpcError as error:
                    self._consider(error, began)
                    time.sleep(transport.RETRY_PAUSE)
        except Exception as error:
            self.end(translate(error))
        finally:
            self._wind_up()
            self._lifeline.cut()
            if self._is_given_up:
                farewell.insist(self.route, self._attach)
            self.route.close()
            self.is_running = False
            self._changes.announce()

    def _converse(self) -> None:
        """Runs one connection until it breaks or the session is over."""
        wake = self._wake
        # Making a generated stub while another thread closes the channel crashes the process.
        run = self.route.channel.stream_stream(farewell.RUN, pb.Batch.SerializeToString, self._take)
        call: Any = run(self._requests(wake), metadata=self.route.metadata)
        try:
            for error in filter(None, call):
                raise error
        finally:
            self._wake = SimpleQueue()
            wake.put(None)
            call.cancel()
        self.end(self._lost("ended the session"))

    def _take(self, message: bytes) -> Exception | Literal[False]:
        """Acts on a reply. Returns what that raised, since gRPC would take it for a cut.

        Doing this as the deserializer, on the thread that got the bytes, spares whoever waits for
        the reply the waking of another.
        """
        try:
            self._receive(pb.Reply.FromString(message))
        except Exception as error:
            return error
        return False

    def _receive(self, reply: pb.Reply) -> None:
        if self._inbox.accept(reply.number):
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
                self._wake.put(None)
        elif reply.HasField("attached"):
            self.info = reply.attached
            self._attach.incarnation = self.info.incarnation
            if not self._attach.resume:
                self._lifeline.tie()
            self._attach.resume = self.route.is_proven = True
            self._vigil.answered()
        elif reply.HasField("ended"):
            error = from_proto(reply.ended)
            if not isinstance(error, WorkerLostError):
                error = translate(error, str(self.route.address))
            self.end(error)
        self._changes.announce()

    def _pass_on(self, taken: pb.Taken) -> None:
        """Tells a peer that this worker can't reach to stop keeping values for it."""
        if (peer := self.peers.get(taken.peer)) and peer.failure is None:
            news = pb.Taken(peer=self.number, count=taken.count)
            peer.submit(pb.Command(taken=news), urgent=True)

    def _consider(self, error: grpc.RpcError, began: float) -> None:
        """Ends the link, unless another connection is worth a try."""
        cause = transport.explain(error, self.route.address)
        if mismatch := self.route.tls_mismatch(error):
            self.end(mismatch)
        elif not transport.is_transient(error):
            self.end(self._lost(f"is lost: {cause}") if self._attach.resume else cause)
        elif (how := transport.classify(error)) is Break.REFUSED:
            self._may_restart = self._attach.resume
            self.end(self._lost(f"is lost: {cause}"))
        elif descriptors.is_shortage(cause) and not self._attach.resume:
            self.end(cause)
        elif self.failure is None:
            if not (why := self._vigil.verdict(how, cause, began)):
                self._changes.announce()  # of a pause
            else:
                self._is_given_up = self._attach.resume
                self.end(self._lost(f"is lost: {why}"))

    def _lost(self, what_happened: str) -> WorkerLostError:
        return WorkerLostError(f"{self.route.task} {what_happened}", task=self.route.task)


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
