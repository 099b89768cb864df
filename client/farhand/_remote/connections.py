"""A session's links: at most one to each task, opened when first needed and again after a loss."""

from __future__ import annotations

import contextlib
import functools
import getpass
import math
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from queue import Empty
from typing import Protocol

from farhand._base import background
from farhand._remote import probe
from farhand._remote.device import RemoteDevice
from farhand._remote.failures import Failures
from farhand._remote.link import Link, forked
from farhand._remote.reach import Reach
from farhand._remote.recovery.driver import Driver
from farhand._remote.recovery.link import RecoverableLink
from farhand._remote.roster import Roster
from farhand._runtime import scope
from farhand._runtime.scope import DeviceSource
from farhand_coordination.agent import Agent
from farhand_coordination.members import Member
from farhand_core.cluster.spec import ClusterSpec
from farhand_core.daemon.console import printable
from farhand_core.errors import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    FarhandError,
    InvalidArgumentError,
    UnavailableError,
    WorkerLostError,
)
from farhand_core.hooks import Hook
from farhand_core.mutexes import Lock
from farhand_core.names import DeviceName, TaskName
from farhand_core.net import versions
from farhand_core.net.transport import Dialer, check_seconds
from farhand_core.transfer.errands import Route
from farhand_protos.v1 import worker_pb2 as pb
from farhand_protos.v1.sharing_pb2 import Owner

_GOODBYE_SECONDS = 1.0
_RETRY_PAUSE = 0.1
_RESTART_SECONDS = 10.0
_ERRAND_SECONDS = 5.0
_CLOSED = "the session is closed, and its tensors are gone; read what you need before it closes"


class LinkObserver(Protocol):
    def follow(self, link: Link) -> None:
        """Hears of a link that has just opened, before any work is queued on it."""

    def leave(self, links: Collection[Link], *, is_hurried: bool) -> None:
        """Hears of the links of a session that is about to close."""


linking: Hook[LinkObserver] = Hook()


@dataclass(frozen=True, eq=False)
class Connection:
    """A link, the member that it was opened for, and the devices behind it."""

    member: Member
    link: Link
    devices: list[RemoteDevice]


class Connections:
    def __init__(
        self,
        owner: DeviceSource,
        agent: Agent | None,
        dialer: Dialer,
        keep_alive_secs: float,
        *,
        synchronous: bool,
        recover: bool,
    ) -> None:
        self.dialer = dialer
        self._keep_alive_secs = keep_alive_secs
        self._failures = Failures(self._mend)
        self.roster = Roster(agent)
        self._reach = Reach(dialer, lambda: self.roster)
        self.closed = False
        self.owner = owner
        self._synchronous = synchronous
        self._switching = Lock()
        self._pid = os.getpid()
        self._identity = _identity()
        self._links: set[Link] = set()  # with those that are still opening, or still hanging up
        self._latest: dict[TaskName, Connection] = {}  # a lost one stays until it is replaced
        self._debtors: dict[TaskName, Link] = {}  # replaced, having lost lasting work
        self._opening: dict[TaskName, Lock] = {}
        self._resolved: dict[DeviceName, RemoteDevice] = {}
        self._errands: set[threading.Event] = set()
        self._driver = Driver(self) if recover else None
        if agent is not None:
            agent._caller.before_telling = self._finish_effects
            agent._caller.outage_allowance = self._outage_allowance
            agent.watch(self._follow)

    def resolve(self, name: DeviceName) -> RemoteDevice:
        device = self._resolved.get(name)
        if device is None or device._retired:
            devices = self._devices_once_back(self._find(name))
            device = next((device for device in devices if name.matches(device._name)), None)
            if device is None:
                offered = ", ".join(map(str, devices))
                raise InvalidArgumentError(f"no device matches {name}; that task has {offered}")
            self._resolved[name] = device
        return device

    def _devices_once_back(self, task: TaskName) -> list[RemoteDevice]:
        """With recovery, the first use of a task sits out its restart, as later ones would."""
        patience = _RESTART_SECONDS if self._driver and self.roster.agent else 0
        deadline = time.monotonic() + patience
        while True:
            try:
                return self.devices(task)
            except WorkerLostError:
                if time.monotonic() >= deadline or task not in self.members():
                    raise
            background.pause(_RETRY_PAUSE)
            self.check_open()

    def _find(self, name: DeviceName) -> TaskName:
        self.check_open()
        return self.roster.find(name)

    def check_open(self) -> None:
        if os.getpid() != self._pid:
            raise forked(self._pid)
        if self.closed:
            raise FailedPreconditionError(_CLOSED)

    def _to(self, task: TaskName) -> Connection:
        """Returns the live connection to `task`, opening one if need be."""
        with self._opening.setdefault(task, Lock()):
            if (current := self._live().get(task)) is None:
                current = self._open_latest(task)
                self._adopt(current)
            return current

    def _live(self) -> dict[TaskName, Connection]:
        return {task: c for task, c in self._latest.copy().items() if c.link.failure is None}

    def links(self) -> list[Link]:
        return [connection.link for connection in self._live().values()]

    def members(self) -> Mapping[TaskName, Member]:
        return self.roster.members()

    def devices(self, task: TaskName) -> list[RemoteDevice]:
        return self._to(task).devices

    def all_devices(self) -> list[RemoteDevice]:
        """Returns the devices of every worker that is up, connecting to them all at once."""
        self.check_open()
        self.roster.refresh()
        away = {task for task, connection in self._live().items() if connection.link.is_away}
        tasks = [task for task, member in self.members().items() if member.alive or task in away]
        devices: list[RemoteDevice] = []
        for wait in background.start_each(self.devices, tasks):
            with contextlib.suppress(WorkerLostError):
                devices += wait()
        return devices

    def has_others(self, tasks: Collection[str]) -> bool:
        """Tells whether the process of any task but these answers a probe."""
        absent = [x for task, x in self.members().items() if x.alive and str(task) not in tasks]

        def is_up(member: Member) -> bool:
            with contextlib.suppress(FarhandError):
                address = probe.choose_address(member, self.dialer)
                return probe.probe(address, self.dialer).task == str(member.task)
            return False

        return any(wait() for wait in background.start_each(is_up, absent))

    def answers(self, name: DeviceName) -> bool:
        """Tells whether a task's process answers a probe."""
        task = self._find(name)
        self.roster.refresh()
        return (member := self.members().get(task)) is not None and self._is_alive(member)

    def take_unread(self) -> FarhandError | None:
        return self._failures.take_unread()

    def info(self, name: DeviceName) -> pb.WorkerInfo:
        """Returns a worker's figures, once it has run what was queued for it."""
        link = self._to(self._find(name)).link
        if (result := link.sync()()) is None:
            raise link.error()
        return result.info

    def cancel(self) -> None:
        self._failures.expect_cancellations()
        for heard in [link.cancel() for link in self.links()]:
            heard()

    def write_off(self) -> None:
        """Notes that the program is stopping the coordinator's workers, with what is queued."""
        for link in self.links():
            link.is_written_off = self.roster.agent is not None
            if link.is_written_off and (error := link.attachment.error):
                link.end(error)

    def _open(self, member: Member, lease: float, deadline: float = math.inf) -> Connection:
        """Connects to a worker. The session doesn't use the connection until it adopts it."""
        route = Route(str(member.task), probe.choose_address(member, self.dialer), self.dialer)
        attach = pb.Attach(
            session=secrets.token_hex(16),
            task=route.task,
            keep_alive_secs=lease,
            heartbeat_timeout=self.dialer.heartbeat_timeout,
            client=f"{self._identity.program}[{self._pid}] on {self._identity.host}",
            owner=self._identity,
            version=versions.OWN,
        )
        if self._driver:
            self._driver.start()
        make = functools.partial(RecoverableLink, self._driver) if self._driver else Link
        link = make(
            route,
            str(member.address),
            attach,
            self._failures,
            self._reach,
            synchronous=self._synchronous,
            on_end=self._ended,
        )
        self._links -= {old for old in self._links.copy() if old.failure and not old.is_running}
        self._links.add(link)
        self.check_open()
        link.open(deadline)
        devices: list[RemoteDevice] = []
        for info in link.info.devices:
            name = DeviceName.parse(f"{member.task}/device:{info.name}")
            RemoteDevice(name, self.owner, link, devices)
        if observer := linking.observer:
            observer.follow(link)
        return Connection(member, link, devices)

    def _adopt(self, connection: Connection) -> None:
        link, previous = connection.link, self._latest.get(connection.member.task)
        if previous and previous.link.effects > previous.link.batches.reached:
            self._debtors[connection.member.task] = previous.link
        self._latest[connection.member.task] = connection
        if previous and previous.link.info.incarnation != link.info.incarnation:
            previous.link.restarted()
        elif previous:
            previous.link.make_way_for(link)
        if link.failure is not None:  # it ended before `_ended` could find it
            self._ended(link)
        elif self._driver:  # likewise, it may be in trouble already
            self._driver.nudge()

    def switch(
        self, spec: ClusterSpec | None, reset: bool, keep_alive_secs: float | None, deadline: float
    ) -> None:
        """Makes the tasks those of `spec`, or changes nothing. With `reset`, no link is kept."""
        roster = Roster(spec)
        with self._switching:
            self.check_open()
            if not reset:
                self.drain(deadline)
            members = roster.members()
            kept = {
                task
                for task, connection in self._live().items()
                if not reset
                and task in members
                and (members[task].address == connection.member.address or connection.link.is_away)
            }
            lease = self._keep_alive_secs
            if keep_alive_secs is not None:
                lease = check_seconds("keep_alive_secs", keep_alive_secs)
            awaited = sorted(spec._awaited() - kept) if spec else []  # others open on first use
            added = self._open_all([members[task] for task in awaited], lease, deadline)
            self.roster, self._keep_alive_secs = roster, lease
            for task in self._live().keys() - kept:
                what = "was reset" if task in members and reset else "was removed from the cluster"
                error = WorkerLostError(f"{task} {what}", task=str(task))
                _hang_up([self._latest[task].link], error)
                del self._latest[task]
            for connection in added:
                self._adopt(connection)
            if not members:
                scope.clear_default_device(self.owner)

    def _open_all(self, members: list[Member], lease: float, deadline: float) -> list[Connection]:
        """Connects to all of `members` at once, or to none."""
        opened: list[Connection] = []
        abandoned = threading.Event()

        def open_one(member: Member) -> None:
            while True:
                try:
                    opened.append(self._open(member, lease, deadline))
                    break
                except WorkerLostError as error:  # it may still be starting
                    if time.monotonic() + _RETRY_PAUSE >= deadline or abandoned.wait(_RETRY_PAUSE):
                        cause = str(error).removeprefix(f"{member.task} is lost: ")
                        raise UnavailableError(f"{member.task}: {cause}", task=error.task) from None
            if abandoned.is_set():
                abandon()

        def abandon() -> None:
            abandoned.set()
            links = [connection.link for connection in opened.copy()]
            _hang_up(links, CancelledError("connecting was abandoned"))

        try:
            for wait in background.start_each(open_one, members):
                wait()
        except BaseException:
            abandon()
            raise
        return opened

    def _follow(self, members: Mapping[TaskName, Member]) -> None:
        """Ends the links to processes that the coordinator says have been replaced."""
        for task, connection in self._latest.copy().items():
            # The coordinator's news can be older than the link's.
            link, member = connection.link, members.get(task)
            known = (*link.incarnations, connection.member.incarnation)
            if (
                self.roster.agent
                and member
                and member.incarnation not in known
                and not link.is_away
            ):
                link.restarted()

    def drain(self, deadline: float = math.inf) -> None:
        """Waits until every worker has run, or been lost with, all that was queued for it."""
        waits = [(task, connection.link.sync()) for task, connection in self._live().items()]
        for task, wait in waits:
            try:
                wait(deadline)
            except Empty:
                raise DeadlineExceededError(f"{task} is still at work", task=str(task)) from None
        self._report_losses()

    def _finish_effects(self, deadline: float = math.inf) -> None:
        """Waits for the updates to shared variables so far, and raises if any was not applied."""
        for task in self._debtors.copy():
            debtor = self._debtors.pop(task, None)
            if debtor and self._failures.is_unread(debtor.cause()):
                raise debtor.error()
        for task, connection in self._latest.copy().items():
            link = connection.link
            try:
                is_whole = link.finish_effects(deadline)
            except Empty:
                raise DeadlineExceededError(
                    f"{task} has yet to apply this session's updates to shared variables",
                    task=str(task),
                ) from None
            if not is_whole:
                raise link.error()
            if link.effects and (error := self._failures.take_unread_update()):
                raise error

    def finish(self, patience: float) -> None:
        """Waits for all work whose effect may outlast the session, and `patience` for the rest."""
        links, deadline = self.links(), time.monotonic() + patience
        for link in links:
            link.finish_effects()
        for link in links if patience else ():
            link.finish_rest(deadline)
        self._report_losses()

    def _outage_allowance(self) -> float:
        """Returns the lease if this process is offline, and otherwise 0."""
        return self._keep_alive_secs if background.start(self._reach.is_offline)() else 0.0

    def announce_close(self, *, is_hurried: bool) -> None:
        if observer := linking.observer:
            observer.leave(self._links.copy(), is_hurried=is_hurried)

    def see_through(self, work: Callable[[], object]) -> None:
        """Does what must not be left half done by Ctrl-C, a cancellation, or the `close` after."""
        self._errands.add(done := threading.Event())

        def run() -> None:
            try:
                work()
            finally:
                self._errands.discard(done)
                done.set()

        background.start(run)()

    def close(self) -> None:
        self.closed = True
        for done in self._errands.copy():
            done.wait(_ERRAND_SECONDS)
        self._reach.close()
        if self._driver:
            self._driver.close()
        _hang_up(self._links.copy(), FailedPreconditionError(_CLOSED))

    def _mend(self, topics: Collection[str]) -> None:
        for link in self.links():
            link.mend(topics)

    def _report_losses(self) -> None:
        """The thread that has just found a loss may not have reported it yet."""
        for connection in self._latest.copy().values():
            connection.link.discard()

    def _open_latest(self, task: TaskName) -> Connection:
        """Opens a connection, with a second try if the coordinator has news of the task."""
        member = self.roster.members().get(task)
        try:
            return self._open_if_alive(task, member)
        except (WorkerLostError, InvalidArgumentError):
            self.roster.refresh()
            if (latest := self.roster.members().get(task)) == member:
                raise
        return self._open_if_alive(task, latest)

    def _open_if_alive(self, task: TaskName, member: Member | None) -> Connection:
        if member is None:
            raise WorkerLostError(f"{task} was removed from the cluster", task=str(task))
        # A probe costs less than the timeout that a dead worker would, and finds one that thawed.
        if not member.alive and not self._is_alive(member):
            why = f": {member.error}" if member.error else ""
            raise WorkerLostError(f"{task} is not running ({member.state}){why}", task=str(task))
        return self._open(member, self._keep_alive_secs)

    def _is_alive(self, member: Member) -> bool:
        address = probe.choose_address(member, self.dialer)
        return probe.is_alive(address, self.dialer, str(member.task))

    def _ended(self, link: Link) -> None:
        """Retires a link's devices, and frees the workers that wait for copies from it."""
        ended = [each for each in self._latest.copy().values() if each.link is link]
        for connection in ended:
            for device in connection.devices:
                device._retired = True
        if ended and not self.closed:
            news = pb.Command(
                peer_lost=pb.PeerLost(session=link.peer.session, failure=link.failure)
            )
            for other in self.links():
                other.interrupt(news)


def _identity() -> Owner:
    """Returns how a new session is shown. The program's arguments may be secret, and stay out."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError, ImportError):  # a bare user id, or Windows with no USERNAME
        user = ""
    script = os.path.basename(next(iter(sys.argv), ""))
    program = script if script and not script.startswith("-") else "python"
    user, program, host = map(printable, (user, program, socket.gethostname()))
    return Owner(id=secrets.token_hex(4), user=user, program=program, host=host, pid=os.getpid())


def _hang_up(links: Collection[Link], error: FarhandError) -> None:
    for link in links:
        link.end(error)
    deadline = time.monotonic() + _GOODBYE_SECONDS
    for link in links:
        link.join(deadline)
