"""The calling side of `Read` and `Write`, which pick up where a broken connection left them."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import grpc

from farhand_core import chunks, transport
from farhand_core.addresses import Address
from farhand_core.dtypes import Array
from farhand_core.errors import AuthenticationError, InternalError, WorkerLostError, to_proto
from farhand_core.stream import Outage
from farhand_protos.v1 import worker_pb2 as pb

_SERVICE = "/farhand.v1.Worker"


class Route:
    """A channel to one worker, with the calls that move tensors over it."""

    def __init__(self, task: str, address: Address, dialer: transport.Dialer) -> None:
        self.task = task
        self.address = address
        self.dialer = dialer
        self.metadata = dialer.metadata(address)
        self.channel = dialer.channel(address)
        self.read: Any = self.channel.unary_stream(
            f"{_SERVICE}/Read", pb.Transfer.SerializeToString, chunks.parse
        )
        self.write: Any = self.channel.stream_unary(
            f"{_SERVICE}/Write", response_deserializer=pb.WriteResponse.FromString
        )
        self.is_proven = False  # whether TLS is known not to stand in the way

    def tls_mismatch(self, error: grpc.RpcError) -> AuthenticationError | None:
        """Returns why no call can ever succeed, if TLS is why. Only the first failure can be so."""
        is_first, self.is_proven = not self.is_proven, True
        return self.dialer.tls_mismatch(error, self.address) if is_first else None


class Transfer:
    """Moves the bytes of one tensor. `read` and `write` return a failure, or `None` for success."""

    def __init__(self, route: Route, ticket: pb.Transfer, array: Array) -> None:
        self._route = route
        self._ticket = ticket
        self._array = array
        self._outage = Outage(route.dialer.heartbeat_timeout)
        self._lock = threading.Lock()
        self._call: Any = None
        self._resuming = False
        self._aborted: pb.Failure | None = None

    def read(self) -> pb.Failure | None:
        return self._persist(self._read)

    def write(self) -> pb.Failure | None:
        return self._persist(self._write)

    def abort(self, failure: pb.Failure) -> None:
        """Makes the transfer end with `failure`. Any thread may call this, at any time."""
        with self._lock:
            self._aborted = failure
            if self._call is not None:
                self._call.cancel()

    def _persist(self, attempt: Callable[[], pb.Failure | None]) -> pb.Failure | None:
        while self._aborted is None:
            began = time.monotonic()
            try:
                return attempt()
            except grpc.FutureCancelledError:
                pass
            except grpc.RpcError as error:
                # gRPC's error is the call itself, whose traceback would keep the array alive.
                error.__traceback__ = None
                if self._aborted is None and (failure := self._give_up(error, began)):
                    return failure
                time.sleep(transport.RETRY_PAUSE)
            finally:
                self._watch(None)
        return self._aborted

    def _give_up(self, error: grpc.RpcError, began: float) -> pb.Failure | None:
        cause = transport.explain(error, self._route.address)
        if mismatch := self._route.tls_mismatch(error):
            cause = mismatch
        elif transport.is_transient(error):
            if not self._outage.is_final(transport.classify(error), began, time.monotonic()):
                return None
            cause = WorkerLostError(f"{self._route.task} is lost: {cause}", task=self._route.task)
        return pb.Failure(error=to_proto(cause))

    def _watch(self, call: Any) -> Any:
        with self._lock:
            previous, self._call = self._call, call
            if previous is not None:
                previous.cancel()
            if call is not None and self._aborted is not None:
                call.cancel()
        return call

    def _read(self) -> pb.Failure | None:
        ticket, target = self._ticket, chunks.bytes_of(self._array)
        for chunk in self._watch(self._route.read(ticket, metadata=self._route.metadata)):
            if isinstance(chunk, pb.Chunk):
                return chunk.failure
            ticket.offset = chunks.write(target, ticket.offset, chunk)
            self._route.is_proven = True
            self._outage.end()
        return self._unless_complete(ticket.offset)

    def _write(self) -> pb.Failure | None:
        ticket = self._ticket
        if self._resuming:
            received = self._send(()).received
            if received > ticket.offset:
                self._outage.end()
            ticket.offset = received
        self._resuming = True
        response = self._send(chunks.split(self._array, ticket.offset))
        if response.HasField("failure"):
            return response.failure
        return self._unless_complete(response.received)

    def _send(self, data: Iterable[bytes]) -> pb.WriteResponse:
        messages = itertools.chain([pb.Chunk(transfer=self._ticket).SerializeToString()], data)
        call = self._route.write.future(messages, metadata=self._route.metadata)
        response: pb.WriteResponse = self._watch(call).result()
        return response

    def _unless_complete(self, moved: int) -> pb.Failure | None:
        if moved == self._array.nbytes:
            return None
        error = InternalError(f"a transfer of {self._array.nbytes} bytes ended after {moved}")
        return pb.Failure(error=to_proto(error))
