"""A worker's state: who it is, its devices and its sessions."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import secrets
import threading
import time
from collections.abc import Callable

from farhand_core.daemon.console import printable
from farhand_core.errors import (
    AbortedError,
    FarhandError,
    InvalidArgumentError,
    LimitExceededError,
    WorkerLostError,
)
from farhand_core.files import access
from farhand_core.names import TaskName
from farhand_core.net import descriptors, traffic, versions
from farhand_core.net.transport import Dialer, check_seconds
from farhand_core.ops.base import threads
from farhand_core.ops.base.shelf import shelf
from farhand_core.transfer.errands import Route
from farhand_protos.v1 import worker_pb2 as pb
from farhand_protos.v1.sharing_pb2 import Owner
from farhand_server.execution.executor import Executor
from farhand_server.execution.incidents import Incidents
from farhand_server.execution.peers import Peers
from farhand_server.execution.session import Session, log
from farhand_server.hardware import machine
from farhand_server.hardware.devices import Device
from farhand_server.post.office import Post
from farhand_server.recovery.estates import Estate
from farhand_server.recovery.executor import RecoverableExecutor
from farhand_server.recovery.history import History
from farhand_server.recovery.replay import stream_and_epoch
from farhand_server.recovery.vault import Vault
from farhand_server.serving.holdings import Holdings
from farhand_server.transfer.directory import Directory
from farhand_server.transfer.mailbox import Mailbox
from farhand_server.values import Failed

ID_LENGTH = 8

_CLIENT_LENGTH = 200
_EVICTIONS_REMEMBERED = 1000
_NAMING_SECONDS = 2.0


class Worker:
    """Has one task's name, and may stand in for others.

    Attributes:
        wards: The estates that it keeps for tasks that have stopped, by task.
        closed_to: Those among them that it is giving back.
        is_settled: Clear while it takes its own estate back.
        opening: Held to start a session, or to change who may.
    """

    def __init__(
        self,
        task: TaskName,
        devices: list[Device],
        dialer: Dialer,
        directory: Directory,
        max_sessions: int,
        max_lease: float = math.inf,
    ) -> None:
        self.task = task
        self.incarnation = secrets.randbits(63) or 1
        self.devices = devices
        self.ops_executed = 0
        self.incidents = Incidents()
        self.vault = Vault(devices[0].memory.disk, self.incarnation)
        self.estate = Estate(str(task), shelf)
        self.wards: dict[str, Estate] = {}
        self.closed_to: set[str] = set()
        self.is_leaving = self.has_inherited = False
        self.is_settled = threading.Event()
        self.is_settled.set()
        self._machine, self._likeness = machine.name(), machine.likeness(threads.count())
        self._dialer = dialer
        self._directory = directory
        self._max_sessions = max_sessions
        self._max_lease = max_lease
        self._sessions: dict[str, Session] = {}
        self._evicted: collections.deque[str] = collections.deque(maxlen=_EVICTIONS_REMEMBERED)
        self.holdings = Holdings(lambda: self.sessions().values())
        devices[0].memory.rivals = self.holdings.rivals
        devices[0].memory.disk.reclaim = self._ask_for_disk
        self.opening = threading.Lock()
        self._has_name = threading.Event()

    def take_name(self, task: TaskName) -> None:
        """Settles which task this is. With a coordinator, that is known only once it has joined."""
        for device in self.devices:
            device.name = dataclasses.replace(device.name, task=task.task)
        self.task, self.estate.home = task, str(task)
        self._has_name.set()

    def describe(self) -> pb.WorkerInfo:
        sessions, estates = list(self._sessions.values()), self._estates()
        return pb.WorkerInfo(
            task=str(self.task),
            incarnation=self.incarnation,
            devices=[
                pb.DeviceInfo(
                    name=f"{device.name.type}:{device.name.index}",
                    live_bytes=device.memory.used,
                    memory_limit=device.memory.limit,
                    spilled_bytes=device.memory.spilled,
                    peak_bytes=device.memory.peak,
                    spill_limit=device.memory.disk.limit,
                    session_memory_limit=device.memory.ration,
                )
                for device in self.devices
            ],
            version=versions.OWN,
            machine=self._machine,
            likeness=self._likeness,
            shared_variables=sum(estate.variables.variable_count for estate in estates.values()),
            wards=estates,
            is_leaving=self.is_leaving,
            sessions=len(sessions),
            live_tensors=len(shelf) + sum(len(s.executor.values) for s in sessions),
            ops_executed=self.ops_executed,
            bytes_to_peers=traffic.to_peers,
            bytes_to_clients=traffic.to_clients,
            messages_to_peers=traffic.messages_to_peers,
            files=pb.FileInfo(
                bytes_read=access.bytes_read(),
                cache_hits=access.cache.hits,
                cache_misses=access.cache.misses,
                cache_bytes=access.cache.nbytes,
                progress=access.progress.copy(),
            ),
        )

    def sessions(self) -> dict[str, Session]:
        return self._sessions.copy()

    def open(self, attach: pb.Attach) -> Session:
        """Returns the session that a new stream asks for, made afresh unless it is resuming."""
        if (attach.client or attach.HasField("version")) and (
            mismatch := versions.mismatch(attach.version, "this client", str(self.task))
        ):
            raise mismatch
        if attach.task != str(self.task):
            self._has_name.wait(_NAMING_SECONDS)  # a client may hear of it a moment sooner
        if attach.task != str(self.task):
            raise InvalidArgumentError(f"the worker there is {self.task}, not {attach.task}")
        if self._directory.agent:  # once named, it knows whether it has an estate to fetch
            self._has_name.wait(_NAMING_SECONDS)
        self.is_settled.wait()
        owner = _owner(attach)
        with self.opening:
            if owner.id in self._evicted:
                raise self._eviction(owner.id)
            if attach.resume or attach.session in self._sessions:
                return self.find(attach.session, attach.incarnation or self.incarnation)
            if attach.incarnation not in (0, self.incarnation):
                raise self.lost("restarted")
            if attach.replay.follows_variables and attach.replay.home not in self._estates():
                raise self.lost("has passed on the shared variables")
            earlier = self._replace(attach.session) if attach.HasField("replay") else None
            if not earlier or earlier.parting:  # or else it has yet to move, and needs a session to
                self.check_staying()
            if descriptors.are_scarce() and not earlier:
                raise LimitExceededError(f"{self.task} takes no session. {descriptors.shortage()}")
            if len(self._sessions) >= self._max_sessions:
                raise LimitExceededError(
                    f"{self.task} has its {self._max_sessions} sessions already; "
                    "close one, or raise --max-sessions"
                )
            name = attach.session
            timeout = check_seconds("heartbeat_timeout", attach.heartbeat_timeout)
            dialer = dataclasses.replace(self._dialer, heartbeat_timeout=timeout)
            peers = Peers(dialer, self._directory, name)
            make: Callable[..., Executor] = functools.partial(Executor, self, peers)
            if attach.HasField("replay"):
                make = functools.partial(
                    RecoverableExecutor,
                    *(self, peers),
                    terms=attach.replay,
                    history=self._history(attach, earlier),
                    earlier=earlier,
                )
            session = self._sessions[name] = Session(
                make,
                min(check_seconds("keep_alive_secs", attach.keep_alive_secs), self._max_lease),
                on_end=functools.partial(self._ended, name),
                client=printable(attach.client[:_CLIENT_LENGTH]),
                owner=owner,
                incidents=self.incidents,
                memory=self.devices[0].memory,
            )
        if attach.HasField("replay") and stream_and_epoch(name)[1]:
            self.incidents.note_recovery(session.client, attach.replay.home)
        log.info("%s has started", session)
        return session

    def check_staying(self) -> None:
        if self.is_leaving:
            raise self.lost("was shut down")

    def evict(self, id: str) -> bool:
        """Ends a client's sessions, and refuses it others. Tells whether it had any."""
        with self.opening:
            self._evicted.append(id[:_CLIENT_LENGTH])
            sessions = [session for session in self.sessions().values() if session.owner.id == id]
        for session in sessions:
            session.end(self._eviction(id))
            session.executor.shed()
        self.devices[0].memory.recycler.trim(0)
        return bool(sessions)

    def keep(self, custody: pb.Custody) -> pb.Receipt:
        try:
            executor = self.find(custody.session, self.incarnation).executor
            if not isinstance(executor, RecoverableExecutor):
                raise InvalidArgumentError("only a session with a replay keeps copies")
            executor.keep(custody)
        except (FarhandError, OSError) as error:
            return pb.Receipt(failure=Failed.because(error).failure)
        return pb.Receipt()

    def find(self, name: str, incarnation: int) -> Session:
        if incarnation != self.incarnation:
            raise self.lost("restarted, and the tensors that it held are gone")
        if (session := self._sessions.get(name)) is None:
            raise self.lost("has freed this session's tensors: it was closed, or its lease ran out")
        return session

    def dial(self, peer: pb.Peer) -> Route:
        return Route(peer.task, self._directory.find(peer), self._dialer)

    def mailbox(self, session: str, incarnation: int) -> Mailbox:
        if not session and incarnation == self.incarnation:
            return self.vault
        return self.find(session, incarnation).executor.rendezvous

    def post(self, session: str, incarnation: int) -> Post:
        return self.find(session, incarnation).executor.post

    def lost(self, what_happened: str) -> WorkerLostError:
        return WorkerLostError(f"{self.task} {what_happened}", task=str(self.task))

    def shut_down(self, *, is_for_good: bool) -> None:
        """Tells every client, so that none has to find out by reconnecting."""
        with self.opening:
            self.is_leaving = True
        self.vault.seal(is_needed=not is_for_good)
        for session in list(self._sessions.values()):
            session.end(self.lost("was shut down"))

    def _ask_for_disk(self) -> None:
        """The caller has the memory's lock, for which a read may be waiting with a session's."""

        def ask() -> None:
            for session in self.sessions().values():
                if isinstance(session.executor, RecoverableExecutor):
                    session.executor.ask_for_disk()

        threading.Thread(target=ask, name="farhand-reclaim", daemon=True).start()

    def _estates(self) -> dict[str, Estate]:
        """Returns those that a new session may use, by task."""
        wards = {home: x for home, x in self.wards.copy().items() if home not in self.closed_to}
        return wards | {self.estate.home: self.estate} if self.is_settled.is_set() else wards

    def _history(self, attach: pb.Attach, earlier: RecoverableExecutor | None) -> History:
        """Returns a new session's, with the shared variables that its stream has a claim to."""
        stream, _ = stream_and_epoch(attach.session)
        history = earlier.history if earlier else History(stream, self.vault)
        if estate := self._estates().get(attach.replay.home):
            history.variables = estate.variables
            if claim := estate.claims.pop(stream, None):
                history.honour(claim, attach.replay)
        elif earlier and earlier.parting:
            history.variables = None
        return history

    def _eviction(self, id: str) -> AbortedError:
        return AbortedError(
            f"this session, {id}, was ended with `farhand sessions --end`, and its tensors are gone"
        )

    def _ended(self, name: str, session: Session, error: FarhandError | None) -> None:
        self.holdings.share_out_time()
        self._sessions.pop(name, None)
        for staged in session.staged.copy():
            shelf.orphan(staged, name)
        log.info(
            "%s has ended after %.1f s, with %.1f s of CPU time%s",
            *(session, time.monotonic() - session.opened, session.cpu_seconds),
            f": {error}" if error else "",
        )

    def _replace(self, name: str) -> RecoverableExecutor | None:
        """Ends the session here of the same stream, if there is one, and returns its executor."""
        stream, epoch = stream_and_epoch(name)
        for other, session in self.sessions().items():
            executor = session.executor
            if isinstance(executor, RecoverableExecutor) and executor.history.stream == stream:
                why = self.lost("has replaced the session")
                if stream_and_epoch(other)[1] > epoch:
                    raise why
                is_whole = executor.make_way(why)
                session.end(why)
                return executor if is_whole else None
        return None


def _owner(attach: pb.Attach) -> Owner:
    """Returns what a client says of itself, as short and plain text."""
    said = attach.owner
    texts = said.id or attach.session[:ID_LENGTH], said.user, said.program, said.host
    id, user, program, host = (printable(text[:_CLIENT_LENGTH]) for text in texts)
    return Owner(id=id, user=user, program=program, host=host, pid=said.pid)
