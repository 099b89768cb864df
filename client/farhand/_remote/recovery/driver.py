"""The thread that runs a session's planner, and the calls that the planner asks for."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, Protocol, TypeVar

import grpc

from farhand._base import background
from farhand._remote import probe, spanning
from farhand._remote.ids import new_id
from farhand._remote.recovery.link import RecoverableLink as Link
from farhand._remote.recovery.planner import Planner
from farhand._remote.recovery.world import Host, Placement, group_of
from farhand._remote.roster import Roster
from farhand_coordination.members import Member
from farhand_core.errors import FarhandError, WorkerLostError, translate
from farhand_core.names import TaskName
from farhand_core.net import transport
from farhand_core.net.waits import get_within
from farhand_protos.v1 import worker_pb2 as pb

log = logging.getLogger("farhand")

Result = TypeVar("Result")

_TICK_SECONDS = 0.1
_ENLIST_SECONDS = 10.0  # between tries that fail


class Cluster(Protocol):
    """A session's connections."""

    dialer: transport.Dialer
    roster: Roster

    def links(self) -> list[Any]: ...

    def devices(self, task: TaskName) -> object:
        """Opens a link to `task`, unless there is one."""


class Driver:
    """Is the planner's `World`, with links for streams, and their `Guardian`."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._planner = Planner(self)
        self._news: SimpleQueue[None] = SimpleQueue()
        self._next_enlisting = 0.0
        self._is_closed = False
        self._running = threading.Lock()

    def start(self) -> None:
        """Comes before each link, since until then Ctrl-C may leave nobody to call `close`."""
        if not self._running.locked():
            background.spawn(self._run, "farhand-recovery")

    def nudge(self) -> None:
        self._news.put(None)

    def seal(self, link: Link) -> None:
        if mark := self._mark(link, lambda mark: None):
            self._planner.cuts.marks.append(mark)

    def close(self) -> None:
        self._is_closed = True
        self.nudge()

    def _run(self) -> None:
        if not self._running.acquire(blocking=False):
            return
        try:
            while not self._is_closed:
                self._planner.step(self._cluster.links(), time.monotonic())
                with contextlib.suppress(Empty):
                    get_within(self._news, _TICK_SECONDS if self._planner.is_busy else None)
                while not self._news.empty():
                    self._news.get()
        except Exception as error:  # or whoever needs it would wait for ever
            self._is_closed = True
            for link in self._cluster.links():
                link.end(translate(error, "recovery has stopped"))

    # For the planner

    def survey(self, tasks: Collection[str] | None) -> Future[list[Host]]:
        return self._start(functools.partial(self._survey, tasks), [])

    def enlist(self) -> Future[Any]:
        links = self._cluster.links()
        hosts = [link.host for link in links]
        linked = {link.task for link in links} | {host.peer.task for host in hosts}
        places = {host.peer.address.rpartition(":")[0] for host in hosts}
        members = self._cluster.roster.members().values()
        spares = [m for m in members if m.alive and str(m.task) not in linked]
        apart = [m for m in spares if str(m.address).rpartition(":")[0] not in places]
        on_one_machine = len({host.info.machine for host in hosts}) == 1
        in_one_process = len({host.peer.incarnation for host in hosts}) == 1
        worthy = apart or (spares if in_one_process else [])
        if not (on_one_machine and worthy) or time.monotonic() < self._next_enlisting:
            done: Future[None] = Future()
            done.set_result(None)
            return done
        self._next_enlisting = time.monotonic() + _ENLIST_SECONDS
        return self._start(functools.partial(self._cluster.devices, worthy[0].task), None)

    def save(
        self, group: frozenset[Any], mark: Mapping[Any, int] | None, movers: Collection[Any]
    ) -> tuple[int, Mapping[Any, int], dict[Any, Future[pb.Result]]] | None:
        request = new_id()
        answers: dict[Link, Future[pb.Result]] = {link: self._future() for link in group}

        def ask(mark: Mapping[Link, int]) -> None:
            if mark.keys() == group:
                for link, batch in mark.items():
                    cut = pb.Cut(request=request, batch=batch, is_for_move=bool(movers))
                    link.ask_for_cut(cut, answers[link].set_result)
                for mover in movers:
                    mover.log.gate = mark[mover]

        if mark is None:
            mark = self._mark(next(iter(group)), ask)
        else:
            ask(mark)
        return (request, mark, answers) if mark and mark.keys() == group else None

    def keep(self, keeper: Any, stream: Any, custody: pb.Custody) -> Future[str]:
        attachment = keeper.attachment
        request = pb.Custody(session=attachment.attach.session, stream=stream.name)
        request.MergeFrom(custody)

        def call() -> str:
            route = attachment.route
            try:
                receipt = route.keep(request, metadata=route.metadata)
            except grpc.RpcError as error:
                return str(transport.explain(error, route.address))
            return str(receipt.failure.error.message)

        return self._start(call, "it has been lost")

    def adopt(self, stream: Any, cut: int, copy: pb.Copy) -> None:
        with stream.turn:
            stream.log.start_at(cut, copy)

    def forgo(self, stream: Any, flaw: str) -> None:
        with stream.turn:
            stream.log.give_up(flaw)

    def release(self, stream: Any) -> None:
        stream.release()

    def strand(self, stream: Any) -> None:
        stream.strand()

    def rewind(self, placements: Mapping[Any, Placement]) -> bool:
        links: list[Link] = list(placements)
        with spanning.lock:
            if group_of(links[0]) != placements.keys():
                return False
            replays = {}
            for link, (host, careful_until, visited_until, verdict) in placements.items():
                replays[link] = replay = link.rewind(host, verdict)
                replay.careful_until, replay.visited_until = careful_until, visited_until
            gone = {x for link in links for x in link.partners if x.failure}
            moved = [link.peer for link in (*links, *gone)]
            lost = [pb.PeerLost(session=link.peer.session, failure=link.failure) for link in gone]
            for link, replay in replays.items():
                replay.moved.extend(moved)
                replay.lost.extend(lost)
                link.start(replay, links)
        return True

    def proceed(self, stream: Any) -> None:
        stream.proceed()

    def give_up(self, stream: Any, reason: str) -> None:
        stream.end(WorkerLostError(reason, task=stream.task))

    def tell(self, news: str, *, is_bad: bool = True) -> None:
        log.log(logging.WARNING if is_bad else logging.INFO, "%s", news)

    # The means

    def _mark(self, link: Link, then: Callable[[dict[Link, int]], None]) -> dict[Any, int] | None:
        """Seals the batches of a link's group as of one instant. `then` runs before any other."""
        with spanning.lock, contextlib.ExitStack() as locks:  # no link can join the group
            links: list[Any] = list(group_of(link))
            for each in links:
                locks.enter_context(each.batches.lock)
            # This is one call into C, and so is the queueing of any work that spans workers.
            lengths = list(map(len, [each.batches.code for each in links]))
            if any(each.uploads for each in links):
                return None
            mark = {x: x.batches.seal_first(count) for x, count in zip(links, lengths, strict=True)}
            then(mark)
        for each in links:
            each.mark = 0
            each.attachment.wake.put(None)
            each.changes.announce()
        return mark

    def _survey(self, tasks: Collection[str] | None) -> list[Host]:
        roster = self._cluster.roster
        roster.refresh()
        members = [m for m in roster.members().values() if tasks is None or str(m.task) in tasks]
        waits = background.start_each(self._greet, [m for m in members if m.alive])
        return [host for wait in waits if (host := wait())]

    def _greet(self, member: Member) -> Host | None:
        dialer = self._cluster.dialer
        with contextlib.suppress(FarhandError):
            address = probe.choose_address(member, dialer)
            info = probe.probe(address, dialer)
            if info.task == str(member.task) and not info.is_leaving:
                peer = pb.Peer(
                    task=info.task, address=str(member.address), incarnation=info.incarnation
                )
                return Host(peer, info, address)
        return None

    def _future(self) -> Future[Any]:
        future: Future[Any] = Future()
        future.add_done_callback(lambda _: self.nudge())
        return future

    def _start(self, work: Callable[[], Result], otherwise: Result) -> Future[Result]:
        future = self._future()

        def run() -> None:
            outcome = otherwise
            try:
                with contextlib.suppress(FarhandError, ValueError):  # a channel may be closed
                    outcome = work()
            finally:
                future.set_result(outcome)

        background.spawn(run, "farhand-recovery")
        return future
