"""The gRPC face of a worker."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from farhand_core import auth, chunks
from farhand_core.errors import InvalidArgumentError, to_proto, translate
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.session import Session
from farhand_server.values import Failed, Upload, unwrap
from farhand_server.worker import Worker

SERVICE_NAME = "farhand.v1.Worker"


class WorkerService:
    """Streamed requests arrive as bytes, so that a malformed one gets an answer in a body."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, Any] = {
            "Describe": grpc.unary_unary_rpc_method_handler(
                lambda request, context: self._worker.describe(),
                response_serializer=pb.WorkerInfo.SerializeToString,
            ),
            "Run": grpc.stream_stream_rpc_method_handler(
                self._run, response_serializer=pb.Reply.SerializeToString
            ),
            "Read": grpc.unary_stream_rpc_method_handler(self._read, pb.Transfer.FromString),
            "Write": grpc.stream_unary_rpc_method_handler(
                self._write, response_serializer=pb.WriteResponse.SerializeToString
            ),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    def _run(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[pb.Reply]:
        try:
            session = self._worker.open(pb.Batch.FromString(next(requests, b"")).attach)
        except grpc.RpcError:
            return
        except Exception as error:
            yield pb.Reply(ended=to_proto(translate(error)))
            return
        stream = session.attach()
        if not context.add_callback(lambda: session.detach(stream)):
            session.detach(stream)
        threading.Thread(
            target=_read_batches, args=(requests, session), name="farhand-reader", daemon=True
        ).start()
        yield pb.Reply(attached=self._worker.describe())
        yield from iter(stream.get, None)

    def _read(self, transfer: pb.Transfer, context: grpc.ServicerContext) -> Iterator[bytes]:
        try:
            value = self._meet(transfer, context)
            if isinstance(value, Upload) or transfer.offset < 0:
                raise InvalidArgumentError("a read names an export, and an offset of 0 or more")
            yield from chunks.split(unwrap(value), transfer.offset)
        except Exception as error:
            yield pb.Chunk(failure=Failed.because(error).failure).SerializeToString()

    def _write(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> pb.WriteResponse:
        try:
            transfer = pb.Chunk.FromString(next(requests)).transfer
            upload = self._meet(transfer, context)
            if not isinstance(upload, Upload) or not 0 <= transfer.offset <= upload.received:
                raise InvalidArgumentError("a write names an allocation, and leaves no gap in it")
            target, offset = chunks.bytes_of(unwrap(upload.value)), transfer.offset
            for data in map(chunks.parse, requests):
                if not isinstance(data, memoryview):
                    raise InvalidArgumentError("after its first message, a write has only data")
                offset = chunks.write(target, offset, data)
                upload.received = max(upload.received, offset)
            return pb.WriteResponse(received=upload.received)
        except Exception as error:
            # gRPC keeps the error of a broken call, whose traceback would keep the tensor alive.
            error.__traceback__ = None
            return pb.WriteResponse(failure=Failed.because(error).failure)

    def _meet(self, transfer: pb.Transfer, context: grpc.ServicerContext) -> Any:
        """Waits for the session to reach the command that the transfer belongs to."""
        rendezvous = self._worker.find(transfer.session, transfer.incarnation).executor.rendezvous
        context.add_callback(rendezvous.wake)
        entry = rendezvous.wait(transfer.id, context.is_active)
        if entry is None:
            raise self._worker.lost("ended the session during a transfer")
        return entry


def _read_batches(requests: Iterator[bytes], session: Session) -> None:
    try:
        for message in requests:
            session.receive(pb.Batch.FromString(message), len(message))
    except grpc.RpcError:
        pass  # the stream broke; its callback starts the lease
    except DecodeError as error:
        session.reject(InvalidArgumentError(str(error)))
    except Exception as error:
        session.reject(error)


class TokenCheck(grpc.ServerInterceptor):
    def __init__(self, token: str | None) -> None:
        self._token = token

    def intercept_service(
        self, continuation: Callable[[Any], Any], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        if auth.admits(self._token, handler_call_details):
            return continuation(handler_call_details)
        # A streaming handler fits a call of any kind, and reads none of the stranger's bytes.
        return grpc.stream_stream_rpc_method_handler(_refuse)


def _refuse(requests: object, context: grpc.ServicerContext) -> None:
    context.abort(grpc.StatusCode.UNAUTHENTICATED, auth.REFUSAL)
