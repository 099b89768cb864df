"""A session's receives from one peer. The nth gets that peer's nth parcel."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from typing import Any

import numpy as np

from farhand_core.errors import InternalError, WorkerLostError
from farhand_core.net import traffic
from farhand_core.net.stream import Break
from farhand_core.specs import TensorSpec
from farhand_core.transfer import wire
from farhand_core.transfer.errands import Errand, Route
from farhand_core.transfer.lane import Connection
from farhand_core.transfer.transfers import Transfer
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.post.desk import Desk
from farhand_server.post.line import Line
from farhand_server.post.outbox import WINDOW_BYTES
from farhand_server.values import Arriving, Failed, arrived

_REPORT_BYTES = WINDOW_BYTES // 4  # less than this is reported only at the next tick
_PARCEL_BYTES = 64  # about what one takes besides its data


class Inbox:
    """Is used under the post's lock, which its own threads take too.

    It holds a line to the sender, and finds another only while it has business there: a receive
    that is unfinished, or a count of finished ones that the sender has not confirmed.

    Attributes:
        waiting: The unfinished receives by number, oldest first.
        loss: Why nothing more will come, once that is so.
    """

    def __init__(self, desk: Desk, number: int, peer: pb.Peer) -> None:
        self.peer = peer
        self.waiting: collections.OrderedDict[int, Arriving] = collections.OrderedDict()
        self.loss: pb.Failure | None = None
        self._desk = desk
        self._number = number
        self._early: dict[int, pb.Parcel] = {}  # those that came before their receives ran
        self._receives = self._seen = self._reported = self._confirmed = 0
        self._unreported_bytes = 0
        self._route: Route | None = None
        self._line: Line | None = None
        self._errands: dict[int, Errand] = {}  # by the parcel that each reads, or 0 for the call
        self._is_calling = False
        self._asked: float | None = None  # since when an answer has been due

    def receive(self, arriving: Arriving, refusal: pb.Failure | None) -> None:
        """Starts a receive, which with a `refusal` fails at once."""
        self._receives = number = self._receives + 1
        self.waiting[number] = arriving
        parcel = self._early.pop(number, None)
        if refusal:
            self.abandon(number, refusal)
        elif parcel is not None and not (parcel.export and self.loss):
            self._open(parcel)
        elif self.loss:
            self.abandon(number, self.loss)
        if not self.loss:
            self._desk.active.add(self)
            self._desk.porter.remind()
            self._call_if_needed()

    def abandon(self, number: int, failure: pb.Failure) -> None:
        if errand := self._errands.get(number):
            errand.abort(failure)
        self.waiting[number].is_cut_off = True
        self.waiting[number].outcome = arrived(failure)
        self._finish(number, _REPORT_BYTES)

    def lose(self, failure: pb.Failure) -> None:
        self.loss = self.loss or failure
        self._hang_up(failure)

    def tick(self) -> bool:
        if not self._has_business:
            return False
        if self._line and self._line.is_open and self._route:
            now, patience = time.monotonic(), self._route.lane.patience
            if self._asked is not None:
                if now - max(self._asked, self._line.heard) > patience / 2:
                    self._line.close()
            elif self._taken > self._reported or now - self._line.heard > patience / 2:
                self._report()
        self._call_if_needed()
        return True

    @property
    def _taken(self) -> int:
        return next(iter(self.waiting)) - 1 if self.waiting else self._receives

    @property
    def _has_business(self) -> bool:
        return not self.loss and (bool(self.waiting) or self._confirmed < self._receives)

    # Parcels

    def _hear(self, frame: bytes) -> None:
        message = pb.Parcels.FromString(frame)
        self._confirmed = max(self._confirmed, message.taken)
        if self._confirmed >= self._reported:
            self._asked = None
        for parcel in message.parcels[:]:
            if (number := parcel.number) > self._seen:
                self._seen = number
                if number in self.waiting:
                    self._open(parcel)
                elif number > self._receives:
                    self._early[number] = parcel

    def _open(self, parcel: pb.Parcel) -> None:
        arriving = self.waiting[parcel.number]
        nbytes = _PARCEL_BYTES
        try:
            if parcel.id != arriving.id:
                raise InternalError(f"{self.peer.task} sent {parcel.id}, not {arriving.id}")
            if parcel.export:
                self._desk.readers.submit(self._read, parcel)
                return
            if parcel.HasField("tensor"):
                array = wire.decode_array(parcel.tensor)
                nbytes += array.nbytes
                traffic.from_peers[self.peer.task] += array.nbytes
                arriving.outcome = self._desk.home.cpu.memory.track(array)
            elif parcel.HasField("failure"):
                arriving.outcome = arrived(parcel.failure)
                arriving.is_cut_off = parcel.is_cut_off
        except Exception as error:
            arriving.outcome = error.with_traceback(None)
        self._finish(parcel.number, nbytes)

    def _finish(self, number: int, nbytes: int) -> None:
        arriving = self.waiting.pop(number)
        arriving.is_done = True
        if arriving.id:
            self._desk.landed.append(arriving.id)
        self._desk.changed.notify_all()
        self._unreported_bytes += nbytes
        if self._unreported_bytes >= _REPORT_BYTES and self._taken > self._reported:
            self._report()

    def _report(self) -> None:
        if self._line and self._line.is_open:
            self._reported, self._unreported_bytes = self._taken, 0
            self._asked = self._asked or time.monotonic()
            self._line.send(pb.Pickup(taken=self._reported).SerializeToString())

    def _read(self, parcel: pb.Parcel) -> None:
        """Runs on a reader's thread. No variable holds the array once the executor may have it."""
        number, outcome = parcel.number, []
        with contextlib.ExitStack() as turn:
            try:
                spec = wire.decode_spec(parcel.tensor)
                turn.enter_context(self._desk.turn_to_read(spec.nbytes))
                outcome.append(self._fetch(parcel, spec))
            except Exception as error:
                outcome.append(error.with_traceback(None))
            with self._desk.changed:
                self._errands.pop(number, None)
                if number not in self.waiting:
                    outcome.clear()
                elif not isinstance(outcome[0], pb.Failure):
                    self.waiting[number].outcome = outcome.pop()
                    self._finish(number, _REPORT_BYTES)
                elif outcome[0].error.kind == WorkerLostError.__name__:
                    self._give_up(outcome[0])
                else:
                    self.abandon(number, outcome[0])

    def _fetch(self, parcel: pb.Parcel, spec: TensorSpec) -> Any:
        """Returns a large parcel's array, or the failure of its transfer, unless it is unwanted."""
        if parcel.number not in self.waiting:
            return None
        home, peer = self._desk.home, self.peer
        array = home.cpu.allocate(spec, home.owner)
        name = pb.Transfer(incarnation=peer.incarnation, session=peer.session, id=parcel.export)
        with self._desk.changed:
            route = self._route or self._dial()
            if parcel.number not in self.waiting:
                return None
            transfer = self._errands[parcel.number] = Transfer(route, name, array)
        if failure := transfer.read():
            return failure
        home.cpu.memory.filled(array)
        traffic.from_peers[peer.task] += array.nbytes
        return array.transpose(np.argsort(parcel.axes[:])) if parcel.axes else array

    # The way to the sender

    def _dial(self) -> Route:
        """May ask the coordinator, so it lets go of the lock meanwhile."""
        self._desk.changed.release()
        try:
            route = self._desk.home.dial(self.peer)
        finally:
            self._desk.changed.acquire()
        if self._route or self.loss:
            route.close()
            if self.loss:
                raise arrived(self.loss)
        self._route = self._route or route
        return self._route

    def _call_if_needed(self) -> None:
        if not (self._line and self._line.is_open) and not self._is_calling:
            try:
                threading.Thread(target=self._call, name="farhand-pickup", daemon=True).start()
                self._is_calling = True
            except RuntimeError as error:  # out of threads
                self._give_up(Failed.because(error).failure)

    def _call(self) -> None:
        """Gets a new line. Where there is no lane, fetches parcels for as long as any are due."""
        self._desk.home.adopt_thread()
        with self._desk.changed:
            while self._has_business and not (self._line and self._line.is_open):
                try:
                    self._call_once()
                except Exception as error:
                    self._give_up(Failed.because(error).failure)
            self._is_calling = False

    def _call_once(self) -> None:
        route = self._route or self._dial()
        self._reported, self._unreported_bytes = self._taken, 0
        pickup = pb.Pickup(
            incarnation=self.peer.incarnation,
            session=self.peer.session,
            receiver=self._desk.home.session,
            taken=self._reported,
            seen=self._seen,
        )
        call = self._errands[0] = _Call(route, pickup, self._asked)
        self._asked = None
        self._desk.changed.release()
        try:
            failure = call.run()
        finally:
            self._desk.changed.acquire()
            del self._errands[0]
        if route is not self._route:  # it was given up on meanwhile
            if call.connection:
                call.connection.close()
        elif failure:
            self._give_up(failure)
        else:
            if call.connection:
                self._line = Line(self._desk.porter, call.connection, self._hear)
                self._desk.porter.remind()
            self._hear(call.answer)
            if call.connection and self._line:
                self._line.attend()  # TLS may have read ahead

    def _give_up(self, failure: pb.Failure) -> None:
        """Fails the receives so far. The next one tries afresh."""
        self._hang_up(failure)
        self._reported = self._confirmed = self._receives
        if not self.loss:
            taken = pb.Taken(peer=self._number, count=self._receives)
            # Not from here: a reply takes the session's lock, whose holder may want the post's.
            with contextlib.suppress(RuntimeError):  # out of threads, but queued all the same
                self._desk.readers.submit(self._desk.home.reply, pb.Reply(undelivered=[taken]))

    def _hang_up(self, failure: pb.Failure) -> None:
        if self._line:
            self._line.close()
        for errand in self._errands.values():
            errand.abort(failure)
        for number in list(self.waiting):
            self.abandon(number, failure)
        if self._route:
            self._route.close()
        self._route = self._line = self._asked = None


class _Call(Errand):
    """Makes one `Pickup`.

    Attributes:
        answer: A serialised `Parcels`.
        connection: The one that it came on, if that was the lane's. It is the caller's to keep.
    """

    def __init__(self, route: Route, pickup: pb.Pickup, silent_since: float | None) -> None:
        super().__init__(route)
        self.answer = b""
        self.connection: Connection | None = None
        self._pickup = pickup
        if silent_since is not None:
            self._outage.is_final(Break.SILENT, silent_since, time.monotonic())

    def _over_lane(self, connection: Connection) -> pb.Failure | None:
        connection.send_frame(pb.LaneRequest(pickup=self._pickup).SerializeToString())
        if not (failure := self._take(connection.receive_frame())):
            with self._lock:
                self.connection = self._connections.pop()
        return failure

    def _over_grpc(self) -> pb.Failure | None:
        call = self._route.collect.future(self._pickup, metadata=self._route.metadata)
        return self._take(self._watch(call).result())

    def _take(self, answer: bytes) -> pb.Failure | None:
        self.answer = answer
        message = pb.Parcels.FromString(answer)
        return message.failure if message.HasField("failure") else None
