"""The serving side of transfers and of collectives' notes, over gRPC and over the lane."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, Protocol

import grpc

from farhand_core.errors import FarhandError, InvalidArgumentError
from farhand_core.net import traffic
from farhand_core.transfer import chunks, loans
from farhand_core.transfer.lane import Connection
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.hardware.memory import Memory
from farhand_server.transfer.mailbox import Mailbox
from farhand_server.transfer.rendezvous import Upload
from farhand_server.values import Failed, unwrap

_WAITING = pb.LaneReply(waiting=True).SerializeToString()
_LOAN_PATIENCES = 4
_JOINED_BYTES = 32 << 10  # data up to this size is sent in one piece with its reply


class Host(Protocol):
    """A worker, or a process in multi-client mode."""

    def mailbox(self, session: str, incarnation: int) -> Mailbox: ...

    def lost(self, what_happened: str) -> FarhandError: ...


class TransferService:
    def __init__(self, host: Host, memory: Memory | None = None) -> None:
        self._host = host
        self._memory = memory or Memory(0)  # which has nothing on disk

    def methods(self) -> dict[str, Any]:
        return {
            "Read": grpc.unary_stream_rpc_method_handler(self._read, pb.Transfer.FromString),
            "Write": grpc.stream_unary_rpc_method_handler(
                self._write, response_serializer=pb.WriteResponse.SerializeToString
            ),
            "Deliver": grpc.unary_unary_rpc_method_handler(
                lambda note, context: self._deliver(note),
                pb.Note.FromString,
                pb.Receipt.SerializeToString,
            ),
        }

    def answer(self, connection: Connection, request: pb.LaneRequest, patience: float) -> None:
        """Serves one request on the lane, for a caller who puts up with `patience` of silence."""
        match request.WhichOneof("kind"):
            case "note":
                connection.send_frame(self._deliver(request.note).SerializeToString())
            case "read":
                with ExitStack() as afterwards:
                    self._send_stripe(connection, request, patience, afterwards)
            case "write":
                # The reply waits until this thread has let go of the tensor, whose owner may
                # then overwrite it in place.
                connection.send_frame(self._receive_stripe(connection, request, patience))
            case _:
                raise ConnectionAbortedError("a request is of a kind that this worker doesn't know")

    def _deliver(self, note: pb.Note) -> pb.Receipt:
        try:
            return self._host.mailbox(note.session, note.incarnation).deliver(note)
        except FarhandError as error:
            return pb.Receipt(failure=Failed.because(error).failure)

    def _meet(self, transfer: pb.Transfer, wait: Callable[[Mailbox, Any], Any]) -> Any:
        """Waits for the session to reach the command that the transfer belongs to."""
        mailbox = self._host.mailbox(transfer.session, transfer.incarnation)
        turn = transfer.turn
        entry = wait(mailbox, (turn.key, turn.number, transfer.id) if turn.number else transfer.id)
        if entry is None:
            raise self._host.lost("ended the session during a transfer")
        return entry

    def _count(self, transfer: pb.Transfer, nbytes: int) -> None:
        """Counts a read. A parcel's export has a negative id, and was counted as it was sent."""
        if transfer.turn.number:
            self._host.mailbox(transfer.session, transfer.incarnation).count_sent(nbytes, 1)
        elif transfer.id > 0:
            traffic.to_clients += nbytes

    # Over gRPC

    def _read(self, transfer: pb.Transfer, context: grpc.ServicerContext) -> Iterator[bytes]:
        with ExitStack() as afterwards:
            yield from self._chunks(transfer, context, afterwards)

    def _chunks(
        self, transfer: pb.Transfer, context: grpc.ServicerContext, afterwards: ExitStack
    ) -> Iterator[bytes]:
        try:
            value = self._meet(transfer, functools.partial(_wait_for_call, context))
            afterwards.enter_context(self._memory.in_passing())
            if isinstance(value, Upload) or transfer.offset < 0:
                raise InvalidArgumentError("a read names an export, and an offset of 0 or more")
            self._memory.check(unwrap(value), transfer.offset, value.nbytes)
            self._count(transfer, value.nbytes - transfer.offset)
            yield from self._memory.streamed(value, chunks.split(value, transfer.offset))
        except Exception as error:
            yield pb.Chunk(failure=Failed.because(error).failure).SerializeToString()

    def _write(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> pb.WriteResponse:
        try:
            transfer = pb.Chunk.FromString(next(requests)).transfer
            upload = self._meet(transfer, functools.partial(_wait_for_call, context))
            if not isinstance(upload, Upload) or not 0 <= transfer.offset <= upload.reach(0):
                raise InvalidArgumentError("a write names an allocation, and leaves no gap in it")
            target, offset = upload.target(), transfer.offset
            for data in map(chunks.parse, requests):
                if not isinstance(data, memoryview):
                    raise InvalidArgumentError("after its first message, a write has only data")
                if target is not None:
                    offset = chunks.write(target, offset, data)
                    upload.note(transfer.offset, offset)
            return pb.WriteResponse(received=upload.reach(0))
        except Exception as error:
            # gRPC keeps the error of a broken call, whose traceback would keep the tensor alive.
            error.__traceback__ = None
            return pb.WriteResponse(failure=Failed.because(error).failure)

    # Over the lane

    def _send_stripe(
        self,
        connection: Connection,
        request: pb.LaneRequest,
        patience: float,
        afterwards: ExitStack,
    ) -> None:
        """`afterwards` closes once this frame, and so its hold on the value, is gone."""
        start, end = request.read.offset, request.end
        try:
            value = self._meet(request.read, functools.partial(_wait_on_lane, connection, patience))
            afterwards.enter_context(self._memory.in_passing())
            if isinstance(value, Upload):
                raise InvalidArgumentError("a read names an export")
            _check_range(start, end, request.size, unwrap(value).nbytes)
            self._memory.check(value, start, end)
            views = chunks.views(value, start, end)
            first = b"".join(views) if end - start <= _JOINED_BYTES else b""
        except (FarhandError, Failed, TypeError, AttributeError) as error:
            connection.send_frame(_refusal(error))
            return
        self._count(request.read, end - start)
        may_lend = request.seal and connection.is_direct and not self._memory.spilled
        if may_lend and self._lend(connection, request, value, patience):
            return
        connection.send_frame(b"", first)
        for data in self._memory.streamed(value, views):
            connection.send(data)

    def _lend(
        self, connection: Connection, request: pb.LaneRequest, value: Any, patience: float
    ) -> bool:
        """Holds `value` while the caller copies from it. Tells whether its layout allows that."""
        nbytes = request.end - request.read.offset
        with loans.lend(value, request.seal) as loan:
            if loan is None:
                return False
            connection.send_frame(pb.LaneReply(loan=loan).SerializeToString())
            if not connection.is_readable(_LOAN_PATIENCES * patience):
                raise TimeoutError("the loan was not given back")
            if connection.receive_frame():  # unused, so the caller will ask again
                self._count(request.read, -nbytes)
            else:
                traffic.count_sent(nbytes)
        return True

    def _receive_stripe(
        self, connection: Connection, request: pb.LaneRequest, patience: float
    ) -> bytes:
        """Returns the last reply."""
        try:
            wait = functools.partial(_wait_on_lane, connection, patience)
            upload = self._meet(request.write, wait)
            if not isinstance(upload, Upload):
                raise InvalidArgumentError("a write names an allocation")
            target = upload.target()
            _check_range(request.write.offset, request.end, request.size, upload.nbytes)
        except (FarhandError, Failed) as error:
            return _refusal(error)
        start = offset = min(upload.reach(request.write.offset), request.end)
        connection.send_frame(pb.LaneReply(offset=offset).SerializeToString())
        while target is not None and offset < request.end:
            offset += connection.receive_some(target[offset : request.end])
            upload.note(start, offset)
        return b""


def _wait_for_call(context: grpc.ServicerContext, mailbox: Mailbox, id: Any) -> Any:
    context.add_callback(mailbox.wake)
    return mailbox.wait(id, context.is_active)


def _wait_on_lane(connection: Connection, patience: float, mailbox: Mailbox, id: Any) -> Any:
    """Tells the caller now and then that this end is alive, and so learns if the caller isn't."""
    while (entry := mailbox.wait(id, timeout=patience / 4)) is None and not mailbox.is_closed:
        connection.send_frame(_WAITING)
    return entry


def _check_range(start: int, end: int, size: int, nbytes: int) -> None:
    if size != nbytes or not 0 <= start <= end <= nbytes:
        raise InvalidArgumentError(
            f"bytes {start} to {end} of {size} were asked of a tensor that has {nbytes}"
        )


def _refusal(error: Exception) -> bytes:
    return pb.LaneReply(failure=Failed.because(error).failure).SerializeToString()
