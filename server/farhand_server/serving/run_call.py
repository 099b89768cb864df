"""One `Run` call: a connection's batches go to their session, and its replies come back."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from farhand_core.daemon.sparing import refusals
from farhand_core.errors import InvalidArgumentError, WorkerLostError, to_proto, translate
from farhand_core.net import traffic
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.execution.replies import Replies
from farhand_server.execution.session import Session
from farhand_server.serving.worker import Worker


class RunHandler(grpc.GenericRpcHandler):
    """Gives each call a handler of its own, whose deserializer can then know its session."""

    def __init__(self, worker: Worker, method: str) -> None:
        self._worker = worker
        self._method = method

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        if handler_call_details.method != self._method:
            return None
        call = _Call(self._worker)
        return grpc.stream_stream_rpc_method_handler(call, call.take, _count)


class _Call:
    # This has gRPC pass a function that sends, as it does to its own health service. A generator
    # could send from one thread only.
    experimental_non_blocking = True

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._session: Session | None = None

    def take(self, message: bytes) -> bytes | bool:
        """Queues a batch, and tells whether to read on. The first message is left to `__call__`.

        Doing this as the deserializer, on the thread that got the bytes, spares each batch the
        waking of another. A malformed one gets its answer in a body, so this never raises.
        """
        if self._session is None:
            return message
        try:
            traffic.count_received(len(message))
            self._session.receive(pb.Batch.FromString(message), len(message))
        except Exception as error:
            is_garbled = isinstance(error, DecodeError)
            self._session.reject(InvalidArgumentError(str(error)) if is_garbled else error)
            return False
        return True

    def __call__(
        self,
        requests: Iterator[Any],
        context: grpc.ServicerContext,
        write: Callable[[bytes | None], object],
    ) -> None:
        stream = Replies(write)
        try:
            session = self._worker.open(pb.Batch.FromString(next(requests, b"")).attach)
        except grpc.RpcError:
            stream.close()
        except Exception as error:
            if not isinstance(error, WorkerLostError):  # which is news, and no refusal
                refusals.warning("refused a session from %s: %r", context.peer(), str(error)[:500])
            stream.add(pb.Reply(ended=to_proto(translate(error))).SerializeToString())
            stream.close()
        else:
            stream.add(pb.Reply(attached=self._worker.describe()).SerializeToString())
            self._session = session
            session.attach(stream)
            if not context.add_callback(lambda: session.detach(stream)):
                session.detach(stream)
            threading.Thread(None, _read, "farhand-reader", [requests], daemon=True).start()
        stream.serve()


def _read(requests: Iterator[bool]) -> None:
    """Keeps asking gRPC for the next message. If the stream breaks, its callback detaches it."""
    with contextlib.suppress(grpc.RpcError):
        all(requests)


def _count(message: bytes) -> bytes:
    traffic.count_sent(len(message))
    return message
