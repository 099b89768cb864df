"""A planned stop: a worker hands over all that it holds, and its task's next process takes it back.

Sessions move by themselves once they are asked to. The estate follows when none can change it.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from farhand_coordination.members import Member
from farhand_core.errors import FarhandError, UnavailableError, from_proto
from farhand_core.names import TaskName
from farhand_core.net import transport
from farhand_core.ops.base.shelf import Shelf
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.execution.session import Session
from farhand_server.recovery import estates
from farhand_server.recovery.estates import Estate
from farhand_server.recovery.executor import RecoverableExecutor
from farhand_server.recovery.vault import Part
from farhand_server.serving.wills import Drawer, Register
from farhand_server.serving.worker import Worker
from farhand_server.values import Failed

log = logging.getLogger("farhand.worker")

_SESSIONS_SHARE = 0.7  # of the grace, so that the estate has time too
_ABSENT_SECONDS = 2.0  # for which a client that has no connection is waited for
_LINGER_SECONDS = 5.0  # for stranded sessions to follow their variables, and fetch their files
_LOOK_SECONDS = 0.02

_Guests = list[tuple[Session, RecoverableExecutor]]


class Succession:
    """One worker's part in it.

    Args:
        grace: The seconds that a stop may take.
        stop: Has the daemon call `leave`, and end.
    """

    def __init__(
        self, worker: Worker, patience: float, grace: float, stop: Callable[[], object]
    ) -> None:
        self._worker = worker
        self._patience = patience
        self._grace = grace
        self._stop = stop
        self._register, self._drawer = Register(None), Drawer(worker.vault, "")
        self._deadline = math.inf  # of its own stop
        self._handing = threading.Lock()
        self._has_arrived = threading.Event()
        self._has_left = threading.Event()
        self._report = pb.Handover()

    def methods(self) -> dict[str, Any]:
        calls: dict[str, tuple[Any, Callable[[Any], Any]]] = {
            "Drain": (pb.DrainRequest, self._drain),
            "Inherit": (pb.Copy, _with_receipt(self._inherit)),
            "Reclaim": (pb.Peer, _with_receipt(self._give_back)),
        }
        return {
            name: grpc.unary_unary_rpc_method_handler(
                lambda request, context, call=call: call(request).SerializeToString(),
                request.FromString,
            )
            for name, (request, call) in calls.items()
        }

    # Starting

    def arrive(self, task: TaskName, register: Register, cluster: str) -> None:
        """Gives the worker its name, and takes back what that task's last process has left."""
        worker, heir = self._worker, None
        self._register, self._drawer = register, Drawer(worker.vault, cluster)
        worker.is_settled.clear()
        try:
            worker.take_name(task)
            with self._handing:
                for copy in () if worker.is_leaving else self._drawer.take(str(task)):
                    with _or_warn("what a stopped worker has left on the disk can't be read"):
                        self._inherit(copy, may_refuse=False)
            self._has_arrived.set()
            with _or_warn("its shared variables and published data were not given back"):
                if heir := register.heir(str(task)):
                    self._reclaim(heir)
        finally:
            if heir and not worker.is_leaving:  # what it still has is out of date from now on
                register.clear(str(task))
            worker.is_settled.set()

    def _reclaim(self, heir: str | None) -> None:
        """The heir may be restarting too, or passing the estate on."""
        deadline = time.monotonic() + self._patience
        while heir and not self._worker.has_inherited:
            try:
                if (member := self._register.workers().get(heir)) is None:
                    raise UnavailableError(f"{heir}, which had them, is not running")
                self._call(_peer(member), "Reclaim", self._own_peer(), 2 * self._grace)
                asked, heir = heir, self._register.heir(str(self._worker.task))
                if heir == asked and not self._worker.has_inherited:
                    log.warning("%s has lost this task's shared variables and published data", heir)
                    return
            except FarhandError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(transport.RETRY_PAUSE)
                heir = self._register.heir(str(self._worker.task))

    # Being an heir

    def _inherit(self, copy: pb.Copy, *, may_refuse: bool = True) -> None:
        worker = self._worker
        check = worker.check_staying if may_refuse else bool
        check()
        will, arrays = estates.unpack(copy, worker.vault, worker.devices, self._worker.dial)
        with worker.opening:
            check()
            if will.home == str(worker.task):
                estates.settle(worker.estate, will, arrays, worker.devices)
                worker.has_inherited = True
            else:
                estates.settle(ward := Estate(will.home, Shelf()), will, arrays, worker.devices)
                worker.wards[will.home] = ward
        log.info("it has taken over the shared variables and published data of %s", will.home)

    def _give_back(self, successor: pb.Peer) -> None:
        worker, home = self._worker, successor.task
        self._has_arrived.wait(self._patience)
        with self._handing:
            if (ward := worker.wards.get(home)) is None:
                return
            worker.closed_to.add(home)
            try:
                self._vacate([ward], home, time.monotonic() + _SESSIONS_SHARE * self._grace)
                parts = estates.pack(ward, worker.vault, worker.devices)
                self._call(successor, "Inherit", self._copy(parts), self._grace)
                del worker.wards[home]
                ward.let_go()
            finally:
                worker.closed_to.discard(home)

    # Stopping

    def leave(self) -> None:
        """Returns once all is handed over, or the time for that is up."""
        worker, began = self._worker, time.monotonic()
        self._deadline = min(self._deadline, began + self._grace)
        with worker.opening:
            worker.is_leaving = True
        try:
            with self._handing:
                wards = list(worker.wards.values())
                share = _SESSIONS_SHARE * (self._deadline - began)
                self._vacate([worker.estate, *wards], None, began + share)
                worker.estate.take_stock(wards)
                kept = [
                    x for x in [worker.estate, *filter(self._is_current, wards)] if not x.is_empty
                ]
                heirs = list(filter(None, map(self._bequeath, kept)))
            linger = time.monotonic() + _LINGER_SECONDS * bool(heirs)
            while time.monotonic() < self._deadline and any(
                session.is_attached
                and (guest.parting != pb.PARTING_STRANDED or time.monotonic() < linger)
                for session, guest in self._guests(None)
            ):
                time.sleep(_LOOK_SECONDS)
        finally:
            self._has_left.set()

    def hurry(self) -> None:
        """Has `leave` wait for nobody. A signal handler may call this."""
        self._deadline = 0.0

    def _drain(self, request: pb.DrainRequest) -> pb.Handover:
        if request.incarnation != self._worker.incarnation:
            return pb.Handover(losses=["another process has that address by now"])
        self._grace = request.grace if 0 < request.grace < math.inf else self._grace
        self._stop()
        self._has_left.wait()
        return self._report

    def _vacate(self, held: list[Estate], home: str | None, deadline: float) -> None:
        """Brings the sessions of one task, or of all, to rest. Their estates note where."""
        began = time.monotonic()
        while True:
            with self._worker.opening:  # or a session that is being replaced would be missed
                now, guests = time.monotonic(), dict(self._guests(home))
                pending = [session for session, guest in guests.items() if not guest.parting]
                if now > min(deadline, self._deadline) or not any(
                    x.is_attached or now < max(began, x.opened) + _ABSENT_SECONDS for x in pending
                ):
                    for session in guests if home else self._worker.sessions().values():
                        self._see_off(session, guests.get(session), held)
                    return
            for session in pending:
                guests[session].ask_to_leave()
            time.sleep(_LOOK_SECONDS)

    def _see_off(
        self, session: Session, guest: RecoverableExecutor | None, held: list[Estate]
    ) -> None:
        if not (guest and guest.parting):
            if session.executor.values and guest:
                self._tell(f"{session} didn't move in time, and recovers as from a crash")
            elif session.executor.values:
                self._report.losses.append(f"{session} has no recovery, and is lost")
            what = "was shut down" if self._worker.is_leaving else "has ended a guest's session"
            session.end(self._worker.lost(what))
        for estate in held:
            if guest and guest.home == estate.home and (claim := guest.renounce()):
                estate.claims[guest.history.stream] = claim

    def _is_current(self, ward: Estate) -> bool:
        """Its task may have started again without it, while this worker was out of reach."""
        with contextlib.suppress(FarhandError):
            return self._register.heir(ward.home) == str(self._worker.task)
        return True

    def _bequeath(self, estate: Estate) -> str | None:
        """Returns the heir, if there is one."""
        worker, own = self._worker, self._worker.task
        what = f"the shared variables and published data of {estate.home}"
        try:
            parts = estates.pack(estate, worker.vault, worker.devices)
            copy = self._copy(parts)
            others = [member for member in self._register.workers().values() if member.task != own]
            for member in sorted(others, key=lambda m: (m.task.job != own.job, m.task < own)):
                if not self._appoints(estate.home, str(member.task)):
                    break
                try:
                    self._call(_peer(member), "Inherit", copy, self._deadline - time.monotonic())
                except FarhandError as error:
                    log.info("%s doesn't take %s: %s", member.task, what, error)
                else:
                    self._tell(f"{member.task} has {what}")
                    return str(member.task)
            if others:
                self._appoints(estate.home, str(own))
            self._drawer.leave(estate.home, str(own), copy, parts)
            self._tell(f"{what} wait on this machine's disk for ten minutes, for its next process")
        except OSError as error:
            self._tell(f"{what} are lost: {error}", is_loss=True)
        return None

    def _appoints(self, home: str, heir: str) -> bool:
        with contextlib.suppress(FarhandError):
            if time.monotonic() < self._deadline:
                self._register.appoint(home, heir)
                return True
        return False

    # The means

    def _guests(self, home: str | None) -> _Guests:
        return [
            (session, executor)
            for session in self._worker.sessions().values()
            if isinstance(executor := session.executor, RecoverableExecutor)
            and home in (None, executor.home)
        ]

    def _call(self, peer: pb.Peer, method: str, request: Any, seconds: float) -> None:
        with contextlib.closing(self._worker.dial(peer)) as route:
            call: Any = route.channel.unary_unary(f"/farhand.v1.Worker/{method}")
            try:
                answer = call(request.SerializeToString(), metadata=route.metadata, timeout=seconds)
            except grpc.RpcError as error:
                raise transport.explain(error, route.address) from None
        if (receipt := pb.Receipt.FromString(answer)).HasField("failure"):
            raise from_proto(receipt.failure.error)

    def _own_peer(self) -> pb.Peer:
        return pb.Peer(task=str(self._worker.task), incarnation=self._worker.incarnation)

    def _copy(self, parts: list[Part]) -> pb.Copy:
        return pb.Copy(parts=[part.describe() for part in parts], holders=[self._own_peer()])

    def _tell(self, news: str, *, is_loss: bool = False) -> None:
        log.log(logging.WARNING if is_loss else logging.INFO, "%s", news)
        (self._report.losses if is_loss else self._report.news).append(news)


def _peer(member: Member) -> pb.Peer:
    return pb.Peer(task=str(member.task), incarnation=member.incarnation)


def _with_receipt(call: Callable[[Any], None]) -> Callable[[Any], pb.Receipt]:
    def answer(request: Any) -> pb.Receipt:
        try:
            call(request)
        except Exception as error:
            return pb.Receipt(failure=Failed.because(error).failure)
        return pb.Receipt()

    return answer


@contextlib.contextmanager
def _or_warn(what: str) -> Iterator[None]:
    try:
        yield
    except (FarhandError, OSError) as error:
        log.warning("%s: %s", what, error)
