"""Moving the bytes of one tensor, from wherever a broken connection left them."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from farhand_core.dtypes import Array
from farhand_core.errors import InternalError, to_proto
from farhand_core.net import traffic
from farhand_core.transfer import chunks, loans
from farhand_core.transfer.errands import Errand, Route, Starved
from farhand_core.transfer.lane import Connection
from farhand_protos.v1 import worker_pb2 as pb

# One connection keeps about one core busy at each end.
_MAX_STRIPES = min(4, max(2, (os.cpu_count() or 1) // 2))
_STRIPE_BYTES = 8 << 20  # at least, or the thread costs more than it gains
_BLOCK_BYTES = 512 << 10  # stays in the cache between arriving and being consumed
_MIN_LOAN_BYTES = 256 << 10
_LOAN_STEP_BYTES = 32 << 20  # between looks at whether the transfer is still wanted


@dataclass
class _Stripe:
    """The bytes that one connection has yet to move."""

    start: int
    end: int


class Transfer(Errand):
    """Moves the bytes of one tensor. `read` and `write` return a failure, or `None` for success."""

    def __init__(
        self,
        route: Route,
        name: pb.Transfer,
        array: Array,
        consume: Callable[[int, memoryview], None] | None = None,
    ) -> None:
        """With `consume`, a read leaves `array` alone, which then only gives the size.

        It calls `consume(offset, data)` with whole elements: each once, and in order.
        """
        super().__init__(route)
        self._name = name
        self._array = array
        self._consume = consume
        self._is_write = self._has_begun = False
        count = 1 if consume else min(_MAX_STRIPES, max(1, array.nbytes // _STRIPE_BYTES))
        bounds = [array.nbytes * index // count for index in range(count + 1)]
        self._stripes = [_Stripe(*pair) for pair in itertools.pairwise(bounds)]

    def read(self) -> pb.Failure | None:
        return self.run()

    def write(self) -> pb.Failure | None:
        self._is_write = True
        return self.run()

    def _unfinished(self) -> list[_Stripe]:
        # Even with no bytes to move, one request has to ask whether the tensor is a failure.
        return [s for s in self._stripes if s.start < s.end] or self._stripes[-1:]

    def _from(self, offset: int) -> pb.Transfer:
        name = pb.Transfer()
        name.CopyFrom(self._name)
        name.offset = offset
        return name

    def _wrong_size(self, nbytes: int) -> pb.Failure | None:
        if nbytes == self._array.nbytes:
            return None
        error = InternalError(f"a transfer of {self._array.nbytes} bytes ended after {nbytes}")
        return pb.Failure(error=to_proto(error))

    # Over the lane

    def _over_lane(self, connection: Connection) -> pb.Failure | None:
        stripes = self._unfinished()
        move = self._write_stripe if self._is_write else self._read_stripe
        if len(stripes) == 1:
            return move(connection, stripes[0])
        outcomes: list[pb.Failure | Exception | None] = []
        waiting = iter(stripes)

        def work(connection: Connection) -> None:
            try:
                outcomes.extend([move(connection, stripe) for stripe in waiting])
            except Exception as error:
                outcomes.append(error.with_traceback(None))

        helpers = [
            threading.Thread(target=work, args=[other], name="farhand-stripe", daemon=True)
            for other in [self._connect() for _ in stripes[1:]]
            if other is not None
        ]
        for helper in helpers:
            helper.start()
        work(connection)
        for helper in helpers:
            helper.join()
        # An error is taken out of the list first, or the two would keep the array alive in a cycle.
        outcomes.sort(key=lambda outcome: (isinstance(outcome, Exception), outcome is not None))
        if isinstance(outcomes[-1], Exception):
            raise outcomes.pop()  # type: ignore[misc]
        return outcomes[-1]

    def _ask(self, connection: Connection, request: pb.LaneRequest) -> pb.LaneReply:
        connection.send_frame(request.SerializeToString())
        while (reply := pb.LaneReply.FromString(connection.receive_frame())).waiting:
            self._note_progress()
        return reply

    def _read_stripe(self, connection: Connection, stripe: _Stripe) -> pb.Failure | None:
        request = pb.LaneRequest(
            read=self._from(stripe.start), end=stripe.end, size=self._array.nbytes
        )
        is_worth_it = stripe.end - stripe.start >= _MIN_LOAN_BYTES
        if is_worth_it and connection.is_direct and self._route.lane.may_borrow:
            request.seal = os.urandom(loans.SEAL_BYTES)
        reply = self._ask(connection, request)
        if reply.HasField("failure"):
            return reply.failure
        if reply.HasField("loan"):
            is_open = self._route.lane.may_borrow = loans.is_open(reply.loan, request.seal)
            if is_open:
                self._borrow(reply.loan, request.seal, stripe)
            connection.send_frame(b"" if is_open else b"unused")
            return None if is_open else self._read_stripe(connection, stripe)
        if self._consume is None:
            target = chunks.bytes_of(self._array)
            while stripe.start < stripe.end:
                if connection.is_starved:
                    raise Starved
                stripe.start += connection.receive_some(target[stripe.start : stripe.end])
                self._note_progress()
            return None
        scratch = np.empty(min(_BLOCK_BYTES, stripe.end), np.uint8).data
        while block := scratch[: stripe.end - stripe.start]:
            if connection.is_starved:
                raise Starved
            connection.receive_into(block)
            self._consume(stripe.start, block)
            stripe.start += len(block)
            self._note_progress()
        return None

    def _borrow(self, loan: pb.Loan, seal: bytes, stripe: _Stripe) -> None:
        scratch = np.empty(_BLOCK_BYTES, np.uint8).data if self._consume else None
        while left := stripe.end - stripe.start:
            if self._aborted is not None:
                raise ConnectionAbortedError("the transfer was abandoned")
            room = scratch or chunks.bytes_of(self._array)[stripe.start :]
            block = room[: min(left, _LOAN_STEP_BYTES)]
            loans.read(loan, seal, stripe.start, block)
            if self._consume:
                self._consume(stripe.start, block)
            traffic.count_received(len(block))
            stripe.start += len(block)
            self._note_progress()

    def _write_stripe(self, connection: Connection, stripe: _Stripe) -> pb.Failure | None:
        self._has_begun = True
        request = pb.LaneRequest(
            write=self._from(stripe.start), end=stripe.end, size=self._array.nbytes
        )
        reply = self._ask(connection, request)
        if reply.HasField("failure"):
            return reply.failure
        if reply.offset > stripe.start:
            stripe.start = reply.offset
            self._note_progress()
        for data in chunks.views(self._array, stripe.start, stripe.end):
            connection.send(data)
        connection.receive_frame()  # the worker has it all
        stripe.start = stripe.end
        return None

    # Over gRPC

    def _over_grpc(self) -> pb.Failure | None:
        stripe = _Stripe(self._unfinished()[0].start, self._array.nbytes)
        self._stripes = [stripe]
        return self._write_chunks(stripe) if self._is_write else self._read_chunks(stripe)

    def _read_chunks(self, stripe: _Stripe) -> pb.Failure | None:
        call = self._route.read(self._from(stripe.start), metadata=self._route.metadata)
        for chunk in self._watch(call):
            if isinstance(chunk, pb.Chunk):
                return chunk.failure
            if stripe.start + len(chunk) > stripe.end:
                return self._wrong_size(stripe.start + len(chunk))
            if self._consume is None:
                chunks.write(chunks.bytes_of(self._array), stripe.start, chunk)
            else:
                self._consume(stripe.start, chunk)
            stripe.start += len(chunk)
            self._note_progress()
        return self._wrong_size(stripe.start)

    def _write_chunks(self, stripe: _Stripe) -> pb.Failure | None:
        if self._has_begun:
            received = self._send(0, ()).received
            if received > stripe.start:
                self._note_progress()
            stripe.start = received
        self._has_begun = True
        response = self._send(stripe.start, chunks.split(self._array, stripe.start))
        if response.HasField("failure"):
            return response.failure
        return self._wrong_size(response.received)

    def _send(self, offset: int, data: Iterable[bytes]) -> pb.WriteResponse:
        first = pb.Chunk(transfer=self._from(offset)).SerializeToString()
        call = self._route.write.future(
            itertools.chain([first], data), metadata=self._route.metadata
        )
        response: pb.WriteResponse = self._watch(call).result()
        return response
