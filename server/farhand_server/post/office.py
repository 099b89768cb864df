"""One session's sends and receives.

A small value rides in its parcel. A large one stays here as an export, which the receiver reads
once its own receive has run. Nothing that a parcel waits for needs either session's executor.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand_core.dtypes import Array
from farhand_core.errors import CancelledError, InvalidArgumentError, WorkerLostError
from farhand_core.transfer import chunks, wire
from farhand_core.transfer.lane import Connection
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.hardware.memory import before_refusing
from farhand_server.post.desk import Desk, Home
from farhand_server.post.inbox import Inbox
from farhand_server.post.line import Line
from farhand_server.post.outbox import Outbox
from farhand_server.transfer.rendezvous import exportable
from farhand_server.values import Arriving, Failed, detached

_CLOSED = Failed.because(CancelledError("the session has ended")).failure
_EVERYTHING = sys.maxsize
_IDLE_POLL_SECONDS = 1.0
_BUSY_POLL_SECONDS = 0.05  # the receiver can't say what it has taken while its call is waiting
_ROOM_SECONDS = 30.0  # an op that waits for room may hold a shared variable's lock


class Post:
    """The executor's thread sends, receives and waits. Any thread may call the rest."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._desk = Desk(home)
        self.landed = self._desk.landed
        self._changed = self._desk.changed
        self._inboxes: dict[int, Inbox] = {}  # by the peer's number
        self._outboxes: dict[str, Outbox] = {}  # by its session, which may call before it is bound
        self._unpushed: set[Outbox] = set()
        self._lost: dict[str, pb.Failure] = {}
        self._suspended: pb.Failure | None = None
        self._is_closed = self._is_receiving = False
        self._new_export = itertools.count(-1, -1).__next__
        self._exports: dict[int, int] = {}  # the size of each
        self._exported_bytes = 0

    def peers(self) -> dict[int, pb.Peer]:
        with self._changed:
            return {number: inbox.peer for number, inbox in self._inboxes.items()}

    def bind(self, number: int, peer: pb.Peer) -> None:
        with self._changed:
            if number not in self._inboxes:
                copy = pb.Peer.FromString(peer.SerializeToString())  # apart from its batch
                inbox = self._inboxes[number] = Inbox(self._desk, number, copy)
                if failure := _CLOSED if self._is_closed else self._lost.get(peer.session):
                    inbox.lose(failure)

    # For the executor

    def send(self, peer: int, id: int, value: Any) -> str:
        """Queues a value for `push`, once earlier ones have left room. Returns the peer's task."""
        with self._changed:
            receiver = self._inbox(peer).peer
            outbox = self._outbox(receiver.session)
            is_large = value.nbytes > wire.INLINE_BYTES
            while outbox.is_full or (is_large and self._exported_bytes > self._desk.window):
                if self._suspended:
                    value = Failed(self._suspended)
                    break
                self._wait()
        self._add(outbox, id, value)
        return receiver.task

    def has_room(self, peer: int) -> bool:
        """Tells whether a small value could be sent with no wait."""
        with self._changed:
            inbox = self._inboxes.get(peer)
            return inbox is not None and not self._outbox(inbox.peer.session).is_full

    def vote(self, peer: int, failure: pb.Failure | None, *, is_cut_off: bool = False) -> None:
        """Sends a failure, or that there is none, at once."""
        with self._changed:
            outbox = self._outbox(self._inbox(peer).peer.session)
        self._add(outbox, 0, failure and Failed(failure), is_cut_off)
        self.push()

    def push(self) -> None:
        if self._unpushed:
            with self._changed:
                while self._unpushed:
                    self._unpushed.pop().push()
                self._changed.notify_all()  # for callers over gRPC

    def receive(self, peer: int, id: int, site: int) -> Arriving:
        """Returns at once. The id 0 is for a vote, which no cancellation ends."""
        with self._changed:
            inbox = self._inbox(peer)
            arriving = Arriving(id, site, inbox.peer.task)
            self._is_receiving = True
            inbox.receive(arriving, self._suspended if id else None)
            self._is_receiving = False
        before_refusing(self._make_way)
        return arriving

    def wait(self, arriving: Arriving) -> None:
        if not arriving.is_done:
            self._wait_for(lambda: arriving.is_done)

    def expected(self) -> list[int]:
        """Returns the ids of the values that are on their way."""
        with self._changed:
            return [each.id for inbox in self._inboxes.values() for each in inbox.waiting.values()]

    def wait_for_all(self) -> None:
        """Waits until every receive so far is over."""
        self._wait_for(lambda: not any(inbox.waiting for inbox in self._inboxes.values()))

    # News

    def hear(self, taken: pb.Taken) -> None:
        with self._changed:
            if inbox := self._inboxes.get(taken.peer):
                self._outbox(inbox.peer.session).forget(taken.count)
                self._changed.notify_all()

    def lose(self, session: str, failure: pb.Failure) -> None:
        """Fails the receives from a peer's session from now on, and drops the sends to it."""
        with self._changed:
            self._lost[session] = failure = detached(failure)
            for inbox in self._inboxes.values():
                if inbox.peer.session == session:
                    inbox.lose(failure)
            if (outbox := self._outboxes.get(session)) is not None:
                self._write_off(outbox)

    def suspend(self, failure: pb.Failure | None) -> None:
        """Fails every receive with `failure`, until this is called again with `None`."""
        with self._changed:
            self._suspended = failure
            if failure:
                for inbox in self._inboxes.values():
                    for number in [n for n, arriving in inbox.waiting.items() if arriving.id]:
                        inbox.abandon(number, failure)
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            for inbox in self._inboxes.values():
                inbox.lose(_CLOSED)
            for outbox in self._outboxes.values():
                self._write_off(outbox)
            self._desk.close()

    # For receivers

    def keep_line(self, connection: Connection, pickup: pb.Pickup) -> None:
        """Takes over a connection, and sends the receiver's parcels on it from now on."""
        with self._changed:
            outbox = self._outbox_for(pickup)

            def answer(frame: bytes) -> None:
                outbox.answer(pb.Pickup.FromString(frame))
                self._changed.notify_all()

            outbox.attach(Line(self._desk.porter, connection, answer), pickup)
            self._changed.notify_all()

    def hand_over(self, pickup: pb.Pickup) -> bytes:
        """Returns a serialised `Parcels`, for a receiver that has no line."""
        with self._changed:
            outbox = self._outbox_for(pickup)
            outbox.hang_up()
            outbox.forget(pickup.taken)
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: outbox.last > max(pickup.seen, pickup.taken) or self._is_closed,
                _BUSY_POLL_SECONDS if len(outbox) else _IDLE_POLL_SECONDS,
            )
            return outbox.first_after(pickup)

    def _add(self, outbox: Outbox, id: int, value: Any, is_cut_off: bool = False) -> None:
        parcel, export, small = pb.Parcel(number=outbox.last + 1, id=id), 0, None
        if isinstance(value, Failed):
            parcel.failure.CopyFrom(value.failure)
            parcel.is_cut_off = is_cut_off
        elif value is not None and value.nbytes > wire.INLINE_BYTES:
            before_refusing(self._make_way)
            if axes := _memory_order(value):
                parcel.axes.extend(axes)
                value = value.transpose(axes)
            value = exportable(value, self._home.cpu)
            parcel.tensor.CopyFrom(wire.encode_spec(value))
            parcel.export = export = self._new_export()
            self._home.exports.offer(export, value)
        elif value is not None:
            small = value
        message = _serialized(parcel, small)
        self._home.exports.count_sent(0 if value is None else value.nbytes, messages=1)
        with self._changed:
            if export:
                self._exports[export] = value.nbytes
                self._exported_bytes += value.nbytes
            outbox.add(message, export)
            self._unpushed.add(outbox)

    def _make_way(self) -> bool:
        """Waits out the large values in flight, which the program may have released long ago."""
        with self._changed:
            if self._is_receiving or not (self._exports or self._desk.reading):
                return False
            self.push()
            self._changed.wait_for(
                lambda: self._suspended or not (self._exports or self._desk.reading), _ROOM_SECONDS
            )
            return True

    def _withdraw(self, export: int) -> None:
        self._exported_bytes -= self._exports.pop(export)
        self._home.exports.entries.pop(export, None)

    def _write_off(self, outbox: Outbox) -> None:
        outbox.hang_up()
        outbox.forget(_EVERYTHING)
        self._changed.notify_all()

    def _wait(self) -> None:
        self.push()
        self._changed.wait()

    def _wait_for(self, is_over: Callable[[], bool]) -> None:
        with self._changed:
            while not is_over():
                self._wait()

    def _inbox(self, peer: int) -> Inbox:
        if (inbox := self._inboxes.get(peer)) is None:
            raise InvalidArgumentError(f"no peer is bound to the number {peer}")
        return inbox

    def _outbox(self, session: str) -> Outbox:
        if (outbox := self._outboxes.get(session)) is None:
            outbox = self._outboxes[session] = Outbox(self._withdraw)
            if self._is_closed or session in self._lost:
                self._write_off(outbox)
        return outbox

    def _outbox_for(self, pickup: pb.Pickup) -> Outbox:
        if self._is_closed or pickup.receiver in self._lost:
            raise WorkerLostError("a session ended while a value was on its way")
        return self._outbox(pickup.receiver)


def _serialized(parcel: pb.Parcel, array: Array | None) -> bytes:
    """Returns a `Parcels` of one, with `array` in it. Protobuf would copy that four times."""
    start, data = parcel.SerializeToString(), memoryview(b"")
    if array is not None:
        data = chunks.bytes_of(np.ascontiguousarray(array))
        tensor = wire.encode_spec(array).SerializeToString()
        tensor += chunks.header(len(data), pb.TensorData.DATA_FIELD_NUMBER)
        start += chunks.header(len(tensor) + len(data), pb.Parcel.TENSOR_FIELD_NUMBER) + tensor
    length = len(start) + len(data)
    return b"".join((chunks.header(length, pb.Parcels.PARCELS_FIELD_NUMBER), start, data))


def _memory_order(array: Array) -> list[int] | None:
    """Returns the axes as they lie in memory, if the array is a transpose.

    It travels in that order and arrives as a transpose, which spares gathering each element.
    """
    moving = [axis for axis, size in enumerate(array.shape) if size > 1 and array.strides[axis]]
    ordered = sorted(moving, key=lambda axis: -abs(array.strides[axis]))
    if ordered == moving:
        return None
    return [axis for axis in range(array.ndim) if axis not in moving] + ordered
