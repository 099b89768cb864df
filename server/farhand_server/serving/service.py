"""The gRPC face of a worker."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import grpc

from farhand_core.daemon.sparing import refusals
from farhand_core.net import auth
from farhand_protos.v1 import worker_pb2 as pb
from farhand_protos.v1.insight_pb2 import InspectRequest
from farhand_server.post.service import PostService
from farhand_server.serving import lifeline
from farhand_server.serving.inspection import inspect
from farhand_server.serving.publishing import Publishing
from farhand_server.serving.run_call import RunHandler
from farhand_server.serving.succession import Succession
from farhand_server.serving.worker import Worker
from farhand_server.transfer.lane import LaneServer
from farhand_server.transfer.transfers import TransferService

SERVICE_NAME = "farhand.v1.Worker"


class WorkerService:
    def __init__(self, worker: Worker, succession: Succession) -> None:
        self._worker = worker
        self._succession = succession
        self._transfers = TransferService(worker, worker.devices[0].memory)
        self._post = PostService(worker.post)
        hold = functools.partial(lifeline.hold, worker)
        self.lane = LaneServer(self._transfers, hold, self._post.keep_line)

    def handlers(self) -> list[grpc.GenericRpcHandler]:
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
            "Keep": grpc.unary_unary_rpc_method_handler(
                lambda custody, context: self._worker.keep(custody),
                pb.Custody.FromString,
                pb.Receipt.SerializeToString,
            ),
            **self._transfers.methods(),
            **self._post.methods(),
            **Publishing(self._worker).methods(),
            **self._succession.methods(),
            **self.lane.methods(),
        }
        return [
            RunHandler(self._worker, f"/{SERVICE_NAME}/Run"),
            grpc.method_handlers_generic_handler(SERVICE_NAME, methods),
        ]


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
    refusals.warning("refused a call from %s, which lacks the token", context.peer())
    context.abort(grpc.StatusCode.UNAUTHENTICATED, auth.REFUSAL)
