"""The gRPC face of a worker."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from farhand_core import auth, traffic
from farhand_core.errors import InvalidArgumentError, to_proto, translate
from farhand_protos.v1 import worker_pb2 as pb
from farhand_protos.v1.insight_pb2 import InspectRequest
from farhand_server.inspection import inspect
from farhand_server.lane import LaneServer
from farhand_server.session import Session
from farhand_server.transfers import TransferService
from farhand_server.worker import Worker

SERVICE_NAME = "farhand.v1.Worker"


class WorkerService:
    """Streamed requests arrive as bytes, so that a malformed one gets an answer in a body."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._transfers = TransferService(worker)
        self.lane = LaneServer(self._transfers)

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, Any] = {
            "Describe": grpc.unary_unary_rpc_method_handler(
                lambda request, context: self._worker.describe(),
                response_serializer=pb.WorkerInfo.SerializeToString,
            ),
            "Inspect": grpc.unary_unary_rpc_method_handler(
                lambda request, context: inspect(self._worker, request),
                InspectRequest.FromString,
                pb.WorkerReport.SerializeToString,
            ),
            "Run": grpc.stream_stream_rpc_method_handler(self._run, response_serializer=_encode),
            **self._transfers.methods(),
            **self.lane.methods(),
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


def _encode(reply: pb.Reply) -> bytes:
    message = reply.SerializeToString()
    traffic.count_sent(len(message))
    return message


def _read_batches(requests: Iterator[bytes], session: Session) -> None:
    try:
        for message in requests:
            traffic.count_received(len(message))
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
