"""Where peers come for their parcels, over gRPC and over the lane."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import grpc

from farhand_core.errors import FarhandError
from farhand_core.transfer.lane import Connection
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.post.office import Post
from farhand_server.values import Failed


class PostService:
    def __init__(self, find: Callable[[str, int], Post]) -> None:
        """`find` takes a session's name and the worker's incarnation."""
        self._find = find

    def methods(self) -> dict[str, Any]:
        return {"Collect": grpc.unary_unary_rpc_method_handler(self._collect, pb.Pickup.FromString)}

    def keep_line(self, connection: Connection, pickup: pb.Pickup) -> bool:
        """Tells whether a session has taken the connection over."""
        try:
            self._find(pickup.session, pickup.incarnation).keep_line(connection, pickup)
        except FarhandError as error:
            connection.send_frame(_refusal(error))
            return False
        return True

    def _collect(self, pickup: pb.Pickup, context: grpc.ServicerContext) -> bytes:
        try:
            return self._find(pickup.session, pickup.incarnation).hand_over(pickup)
        except FarhandError as error:
            return _refusal(error)


def _refusal(error: Exception) -> bytes:
    return pb.Parcels(failure=Failed.because(error).failure).SerializeToString()
