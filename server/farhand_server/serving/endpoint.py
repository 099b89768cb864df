"""The small server with which a process that is not a worker takes part in collectives."""

from __future__ import annotations

import concurrent.futures
import secrets

import grpc

from farhand_core.errors import WorkerLostError
from farhand_core.net import auth, transport
from farhand_core.net.addresses import Address
from farhand_core.net.tls import Credentials
from farhand_core.net.transport import Dialer
from farhand_server.serving.service import SERVICE_NAME, TokenCheck
from farhand_server.transfer.lane import LaneServer
from farhand_server.transfer.mailbox import Mailbox
from farhand_server.transfer.transfers import TransferService

_MAX_CALLS = 4096
_GOODBYE_SECONDS = 0.5


class Endpoint:
    """Takes notes and serves pieces. It runs no ops.

    Attributes:
        token: Its own, which the other ranks learn from the coordinator.
        session: The name by which they address it.
    """

    def __init__(self, task: str, listen: Address, lane_port: int, dialer: Dialer) -> None:
        self.task = task
        self.token = auth.new_token()
        self.session = secrets.token_hex(16)
        self.notes = Mailbox()
        transfers = TransferService(self)
        self._lane = LaneServer(transfers)
        methods = transfers.methods() | self._lane.methods()
        self._threads = concurrent.futures.ThreadPoolExecutor(_MAX_CALLS, "farhand-call")
        self._server = grpc.server(
            self._threads,
            handlers=[grpc.method_handlers_generic_handler(SERVICE_NAME, methods)],
            interceptors=[TokenCheck(self.token)],
            options=transport.server_options(dialer.heartbeat_timeout),
            maximum_concurrent_rpcs=_MAX_CALLS,
        )
        credentials = Credentials.of_server(dialer.tls, self.token)
        self.address = transport.listen(self._server, listen, credentials)
        self._server.start()
        try:
            self._lane.start(self.address, credentials, lane_port)
        except BaseException:
            self.close()
            raise

    def mailbox(self, session: str, incarnation: int) -> Mailbox:
        if session != self.session:
            raise self.lost("has restarted, or joined another group")
        return self.notes

    def lost(self, what_happened: str) -> WorkerLostError:
        return WorkerLostError(f"{self.task} {what_happened}", task=self.task)

    def close(self) -> None:
        self.notes.close()
        self._lane.stop()
        self._server.stop(_GOODBYE_SECONDS).wait(2 * _GOODBYE_SECONDS)
        self._threads.shutdown(wait=False)
