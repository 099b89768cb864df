"""Calls to a worker that can safely be made twice, and so are repeated until they get through."""

from __future__ import annotations

import abc
import time
from typing import Any

import grpc

from farhand_core.errors import AuthenticationError, WorkerLostError, to_proto
from farhand_core.mutexes import Lock
from farhand_core.net import descriptors, transport
from farhand_core.net.addresses import Address
from farhand_core.net.stream import Break, Outage
from farhand_core.transfer import chunks
from farhand_core.transfer.lane import TRIES, Connection, Lane
from farhand_protos.v1 import worker_pb2 as pb

_SERVICE = "/farhand.v1.Worker"


class Starved(Exception):
    """The lane is moving bytes more slowly than gRPC would."""


class Route:
    """The two ways to one worker: a gRPC channel, and the bulk lane."""

    def __init__(self, task: str, address: Address, dialer: transport.Dialer) -> None:
        self.task = task
        self.address = address
        self.dialer = dialer
        dialer = dialer.towards(address)
        self.metadata = dialer.metadata(address)
        self.lane = Lane(task, address, dialer)
        self.channel = dialer.channel(address)
        self.read: Any = self.channel.unary_stream(
            f"{_SERVICE}/Read", pb.Transfer.SerializeToString, chunks.parse
        )
        self.write: Any = self.channel.stream_unary(
            f"{_SERVICE}/Write", response_deserializer=pb.WriteResponse.FromString
        )
        self.deliver: Any = self.channel.unary_unary(
            f"{_SERVICE}/Deliver", pb.Note.SerializeToString, pb.Receipt.FromString
        )
        self.collect: Any = self.channel.unary_unary(
            f"{_SERVICE}/Collect", pb.Pickup.SerializeToString
        )
        self.keep: Any = self.channel.unary_unary(
            f"{_SERVICE}/Keep", pb.Custody.SerializeToString, pb.Receipt.FromString
        )
        self.admit: Any = self.channel.unary_unary(
            f"{_SERVICE}/Admit", pb.TicketRequest.SerializeToString, pb.Ticket.FromString
        )
        self.is_proven = False  # whether TLS is known not to stand in the way

    def tls_mismatch(self, error: grpc.RpcError) -> AuthenticationError | None:
        """Returns why no call can ever succeed, if TLS is why. Only the first failure can be so."""
        is_first, self.is_proven = not self.is_proven, True
        return self.dialer.tls_mismatch(error, self.address) if is_first else None

    def close(self) -> None:
        self.lane.close()
        self.channel.close()


class Errand(abc.ABC):
    """Runs over the lane if it can, and over gRPC if not. An outcome is a failure, or `None`."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._outage = Outage(route.dialer.heartbeat_timeout)
        self._lock = Lock()
        self._calls: list[Any] = []  # gRPC's, in the current attempt
        self._connections: list[Connection] = []  # the lane's, likewise
        self._lane_tries = 0
        self._aborted: pb.Failure | None = None

    @abc.abstractmethod
    def _over_lane(self, connection: Connection) -> pb.Failure | None: ...

    @abc.abstractmethod
    def _over_grpc(self) -> pb.Failure | None: ...

    def run(self) -> pb.Failure | None:
        while self._aborted is None:
            began = time.monotonic()
            try:
                connection = self._connections[0] if self._connections else self._connect()
                outcome = self._over_lane(connection) if connection else self._over_grpc()
                self._let_go(in_order=True)
                return outcome
            except OSError as error:
                if isinstance(error, BlockingIOError | TimeoutError):
                    # The outage has begun, but only gRPC can say that it is final.
                    self._outage.is_final(Break.SILENT, began, time.monotonic())
                self._lane_tries += 1
                self._route.lane.drop_idle()
            except Starved:
                self._lane_tries = TRIES
            except grpc.FutureCancelledError:
                pass
            except grpc.RpcError as error:
                # gRPC's error is the call itself, whose traceback would keep the array alive.
                error.__traceback__ = None
                if self._aborted is None and (failure := self._give_up(error, began)):
                    return failure
                time.sleep(transport.RETRY_PAUSE)
            except ValueError:  # the channel was closed under it
                if self._aborted is None:
                    raise
            finally:
                self._let_go(in_order=False)
        self._let_go(in_order=False)
        return self._aborted

    def abort(self, failure: pb.Failure) -> None:
        """Makes the errand end with `failure`. Any thread may call this, at any time."""
        with self._lock:
            self._aborted = failure
            for call in (*self._calls, *self._connections):
                call.cancel()

    def _connect(self) -> Connection | None:
        route, lane = self._route, self._route.lane
        connection = lane.take() if self._lane_tries < TRIES else None
        if connection is None and self._lane_tries < TRIES and lane.is_worth_a_try:
            request = lane.ticket_request()
            ticket = self._watch(route.admit.future(request, metadata=route.metadata)).result()
            route.is_proven = True
            connection = lane.open(ticket)
        return connection and self._watch(connection)

    def _watch(self, call: Any) -> Any:
        """Puts a gRPC call or a lane connection within reach of `abort`, and returns it."""
        with self._lock:
            (self._connections if isinstance(call, Connection) else self._calls).append(call)
            if self._aborted is not None:
                call.cancel()
        return call

    def _let_go(self, *, in_order: bool) -> None:
        """Ends an attempt. Only connections with nothing half said can be used again."""
        with self._lock:
            while self._calls:
                self._calls.pop().cancel()
            while self._connections:
                if in_order and self._aborted is None:
                    self._route.lane.give_back(self._connections.pop())
                else:
                    self._connections.pop().close()

    def _note_progress(self) -> None:
        self._route.is_proven = True
        self._lane_tries = 0
        self._outage.end()

    def _give_up(self, error: grpc.RpcError, began: float) -> pb.Failure | None:
        cause = transport.explain(error, self._route.address)
        if mismatch := self._route.tls_mismatch(error):
            cause = mismatch
        elif transport.is_transient(error):
            if not self._outage.is_final(transport.classify(error), began, time.monotonic()):
                return None
            if not descriptors.is_shortage(cause):
                task = self._route.task
                cause = WorkerLostError(f"{task} is lost: {cause}", task=task)
        return pb.Failure(error=to_proto(cause))


class Delivery(Errand):
    """Takes a note to another member of a collective.

    Attributes:
        gave_up: Whether the failure is that member's verdict on the whole collective.
    """

    def __init__(self, route: Route, note: pb.Note) -> None:
        super().__init__(route)
        self.gave_up = False
        self._note = note
        self._sent_on: Connection | None = None

    def send_early(self) -> None:
        """Sends the note if a connection is at hand, so that many can be on their way at once."""
        if connection := self._route.lane.take():
            try:
                self._send(self._watch(connection))
            except OSError:
                self._let_go(in_order=False)

    def finish_early(self, seconds: float) -> tuple[bool, pb.Failure | None]:
        """Waits briefly for the outcome, and tells whether it came. If not, `run` carries on."""
        if self._connections and self._connections[0].is_readable(seconds):
            try:
                outcome = self._over_lane(self._connections[0])
                self._let_go(in_order=True)
                return True, outcome
            except OSError:
                self._let_go(in_order=False)
        return False, None

    def _send(self, connection: Connection) -> None:
        connection.send_frame(pb.LaneRequest(note=self._note).SerializeToString())
        self._sent_on = connection

    def _over_lane(self, connection: Connection) -> pb.Failure | None:
        if connection is not self._sent_on:
            self._send(connection)
        return self._outcome(pb.Receipt.FromString(connection.receive_frame()))

    def _over_grpc(self) -> pb.Failure | None:
        call = self._route.deliver.future(self._note, metadata=self._route.metadata)
        return self._outcome(self._watch(call).result())

    def _outcome(self, receipt: pb.Receipt) -> pb.Failure | None:
        self.gave_up = receipt.gave_up
        return receipt.failure if receipt.HasField("failure") else None
