"""One session on one worker process, across any number of connections."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Any, Literal, Protocol

import grpc

from farhand._base import background, call_sites
from farhand._remote import farewell
from farhand._remote.lifeline import Lifeline
from farhand._remote.reach import Reach, Vigil
from farhand_core.dtypes import Array
from farhand_core.errors import FarhandError, WorkerLostError, from_proto, translate
from farhand_core.net import descriptors, transport, versions
from farhand_core.net.stream import Break, Inbox
from farhand_core.net.waits import get_within
from farhand_core.transfer.errands import Route
from farhand_core.transfer.transfers import Transfer
from farhand_protos.v1 import worker_pb2 as pb

_LINGER = 0.1  # how long releases and acknowledgements wait for a batch to ride with
_DEFERENCE = 0.005  # how long a reply that nobody asked for may go unread
_LINES = 20  # of failed ops, which is as many errors as a worker shows


class Source(Protocol):
    """A link, as its attachment sees it."""

    changes: background.Changes

    def outgoing(self, sent: int) -> tuple[int, bytes] | None:
        """Returns the next batch for a connection that has sent up to `sent`, and its number."""

    def patience(self) -> float:
        """Returns the seconds after which `outgoing` may have a batch, though nothing happens."""

    def answered(self, attachment: Attachment) -> None:
        """Hears that a connection has reached the session."""

    def receive(self, attachment: Attachment, reply: pb.Reply) -> None:
        """Takes each numbered reply, once."""

    def lose(self, attachment: Attachment, error: FarhandError) -> None:
        """Hears that no more replies will come."""


class Attachment:
    """Carries a link's batches to a worker, and its replies back.

    One thread of gRPC's sends and another receives. The attachment's own connects.

    Attributes:
        error: Why the worker's session is over or out of reach, once it is.
        is_running: Whether its thread, and so perhaps a connection, is still there.
        is_superseded: Whether the link has another. The worker keeps the session until `dismiss`.
        is_given_up: Whether the worker went silent, and so may still have the session.
        was_refused: Whether its port was closed, so that another process may have it by now.
        wake: Where the current connection's sender waits.
    """

    def __init__(
        self, source: Source, route: Route, peer_address: str, attach: pb.Attach, reach: Reach
    ) -> None:
        self.route = route
        self._peer_address = peer_address
        self.attach = attach
        self.info = pb.WorkerInfo()
        self.error: FarhandError | None = None
        self.is_running = self.is_superseded = self.is_given_up = self.was_refused = False
        self.wake: SimpleQueue[None] = SimpleQueue()
        self.vigil = Vigil(reach, route.dialer.heartbeat_timeout, attach.keep_alive_secs)
        self._source = source
        self._reach = reach
        self._inbox = Inbox()
        self._lifeline = Lifeline(route, attach.session)
        self._notices: dict[str, bytes] = {}
        self._lines: dict[int, str] = {}  # by site, the latest to fail last
        self._transfers: set[Transfer] = set()
        self._transfers_end: pb.Failure | None = None
        self._is_dismissed = False
        self._is_introduced = False  # so the worker may have the session, answered or not
        self._sent = self._executed = 0  # the latest batches
        self._departures: SimpleQueue[None] = SimpleQueue()
        self._is_awaited = False  # whether the worker is waiting for an acknowledgement

    @property
    def has_answered(self) -> bool:
        return self.attach.resume

    @property
    def has_hung_up(self) -> bool:
        return self._is_dismissed and not self.is_running

    @property
    def peer(self) -> pb.Peer:
        """How other workers find the session."""
        return pb.Peer(
            task=self.route.task,
            address=self._peer_address,
            incarnation=self.info.incarnation,
            session=self.attach.session,
        )

    def start(self) -> None:
        background.spawn(self._run, "farhand-link")

    def notify(self, kind: str, notice: pb.Batch) -> None:
        """Sends a batch with no number ahead of all others. Each connection repeats the latest."""
        self._notices[kind] = notice.SerializeToString()
        self.wake.put(None)

    def move(
        self,
        id: int,
        array: Array,
        direction: Callable[[Transfer], pb.Failure | None],
        on_start: Callable[[Transfer], object] = bool,
    ) -> pb.Failure | None:
        """Moves a tensor's bytes until that ends, and again while this process is offline."""
        name = pb.Transfer(incarnation=self.info.incarnation, session=self.attach.session, id=id)
        on_start(transfer := Transfer(self.route, name, array))
        try:
            self._transfers.add(transfer)
            while failure := self._transfers_end or direction(transfer):
                if self._transfers_end or not is_silence(failure) or not self._reach.is_offline():
                    return failure
                time.sleep(transport.RETRY_PAUSE)
            return None
        except ValueError:  # the channel was closed under it
            if self._transfers_end is None:
                raise
            return self._transfers_end
        finally:
            self._transfers.discard(transfer)

    def abort_transfers(self, failure: pb.Failure) -> None:
        """Ends those under way, and any to come."""
        self._transfers_end = failure
        for transfer in self._transfers.copy():
            transfer.abort(failure)

    def fail(self, error: FarhandError) -> None:
        if self.error is None:
            self.error = error
            self._source.lose(self, error)

    def dismiss(self) -> None:
        """Has the worker free the session."""
        self._is_dismissed = True
        self.vigil.end()
        self.wake.put(None)
        self._source.changes.announce()

    def join(self, deadline: float) -> None:
        """After `dismiss`, gives the worker until `deadline` to take its leave, then hangs up."""
        changes = self._source.changes
        if self._is_introduced and not self.is_given_up:
            with contextlib.suppress(Empty):
                changes.wait_until(lambda: not self.is_running, deadline)
        self.route.close()
        changes.wait_until(lambda: not self.is_running)

    # The sending thread

    def _requests(self, wake: SimpleQueue[None]) -> Iterator[bytes]:
        for message in self._messages(wake):
            yield message
            if self._departures.empty():
                self._departures.put(None)

    def _messages(self, wake: SimpleQueue[None]) -> Iterator[bytes]:
        """Yields those of one connection, which lasts while `wake` is the current one."""
        self._is_introduced = True
        yield pb.Batch(attach=self.attach).SerializeToString()
        sent = acknowledged = 0
        receipt = pb.Batch()
        told: dict[str, bytes] = {}
        while self.wake is wake and not self._is_dismissed:
            unsent = None if self.is_superseded else self._source.outgoing(sent)
            if told != self._notices:  # asked second, so that no later batch overtakes a notice
                before, told = told, self._notices.copy()
                yield from (notice for _, notice in told.items() - before.items())
            if unsent:
                self._sent = sent = unsent[0]
                receipt.acknowledged = acknowledged = self._inbox.last
                # Protobuf reads two messages in a row as one with the fields of both.
                yield unsent[1] + receipt.SerializeToString()
            elif self._is_awaited or not _is_woken(wake, self._source.patience()):
                self._is_awaited = False
                if acknowledged < self._inbox.last:
                    receipt.acknowledged = acknowledged = self._inbox.last
                    yield receipt.SerializeToString()
        if self._is_dismissed:
            yield self._notices.get("lines", b"") + pb.Batch(close=True).SerializeToString()

    # The connecting and receiving threads

    def _run(self) -> None:
        self.is_running = True
        changes = self._source.changes
        try:
            while self.error is None and not self._is_dismissed:
                began = time.monotonic()
                try:
                    self._converse()
                except grpc.RpcError as error:
                    self._consider(error, began)
                    if self.error is None:
                        time.sleep(transport.RETRY_PAUSE)
        except Exception as error:
            self.fail(translate(error))
        finally:
            self.vigil.end()
            self.fail(self._lost("ended the session"))
            changes.wait_until(lambda: self._is_dismissed)  # its files may be needed until then
            self._lifeline.cut()
            if self.is_given_up:
                farewell.insist(self.route, self.attach)
            self.route.close()
            self.is_running = False
            changes.announce()

    def _converse(self) -> None:
        """Runs one connection until it breaks or the session is over."""
        wake = self.wake
        # Making a generated stub while another thread closes the channel crashes the process.
        run: Any = self.route.channel.stream_stream(farewell.RUN, None, self._take)
        call = run(self._requests(wake), metadata=self.route.metadata)
        try:
            for error in call:
                if error:
                    raise error
                self._defer()
        finally:
            self.wake = SimpleQueue()
            wake.put(None)
            call.cancel()
        self.fail(self._lost("ended the session"))

    def _defer(self) -> None:
        """Lets the next batch leave before gRPC is asked for its reply, if no other is to come.

        This thread gets the GIL when the program next waits, and so just ahead of the sender.
        """
        if not self._departures.empty():
            self._departures.get()
        if self._executed >= self._sent > 0 and not self._is_dismissed:
            background.arrives(self._departures, _DEFERENCE)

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
            if reply.failures:  # first, since the program may end as soon as it hears
                self._tell_lines(reply.failures[:])
            self._executed = reply.executed
            self._source.receive(self, reply)
            if reply.HasField("starting"):
                self._is_awaited = True
                self.wake.put(None)
        elif reply.HasField("attached"):
            if unfit := versions.mismatch(reply.attached.version, self.route.task, "this client"):
                raise unfit
            self.info = reply.attached
            self.attach.incarnation = self.info.incarnation
            self._lifeline.tie()
            self.attach.resume = self.route.is_proven = True
            self.attach.ClearField("replay")
            self.vigil.answered()
            self._source.answered(self)
        elif reply.HasField("ended"):
            error = from_proto(reply.ended)
            if not isinstance(error, WorkerLostError):
                error = translate(error, str(self.route.address))
            self.fail(error)
        self._source.changes.announce()

    def _tell_lines(self, failures: list[pb.Failure]) -> None:
        """Only this process can spell out a call site, and the worker has errors to show."""
        lines, known = self._lines, set(self._lines)
        for site in [failure.site for failure in failures]:
            line = lines.pop(site, None) or call_sites.describe(site) or ""
            lines[site] = line.encode(errors="replace").decode()  # a file's name is any bytes
        if lines.keys() != known:
            self._lines = dict([*lines.items()][-_LINES:])
            self.notify("lines", pb.Batch(lines=self._lines))

    def _consider(self, error: grpc.RpcError, began: float) -> None:
        """Gives up, unless another connection is worth a try."""
        cause = transport.explain(error, self.route.address)
        if mismatch := self.route.tls_mismatch(error):
            self.fail(mismatch)
        elif not transport.is_transient(error):
            self.fail(self._lost(f"is lost: {cause}") if self.has_answered else cause)
        elif (how := transport.classify(error)) is Break.REFUSED:
            self.was_refused = self.has_answered
            self.fail(self._lost(f"is lost: {cause}"))
        elif descriptors.is_shortage(cause) and not self.has_answered:
            self.fail(cause)
        elif self.error is None and not self._is_dismissed:
            if not (why := self.vigil.verdict(how, cause, began)):
                self._source.changes.announce()  # of a pause
            else:
                self.is_given_up = self.has_answered
                self.fail(self._lost(f"is lost: {why}"))

    def _lost(self, what_happened: str) -> WorkerLostError:
        return WorkerLostError(f"{self.route.task} {what_happened}", task=self.route.task)


def is_silence(failure: pb.Failure) -> bool:
    """Tells whether a transfer gave up on its worker, as opposed to finding a failed tensor."""
    return failure.error.kind == WorkerLostError.__name__ and not failure.origin


def _is_woken(wake: SimpleQueue[None], patience: float) -> bool:
    """Waits a little for news, and takes all that there is. Running out of patience is news."""
    try:
        get_within(wake, min(max(patience, _LINGER / 100), _LINGER))
    except Empty:
        return patience < _LINGER
    while not wake.empty():
        wake.get()
    return True
