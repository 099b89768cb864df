"""What to do about a stream that has lost its session. No I/O and no clock live here."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from farhand._remote.recovery.cuts import Cuts
from farhand._remote.recovery.steps import Plan, advance, result
from farhand._remote.recovery.world import (
    Group,
    Host,
    Placement,
    Stream,
    Trouble,
    World,
    choose_host,
    group_of,
    groups_of,
    wardens,
)
from farhand_core.errors import WorkerLostError, to_proto
from farhand_protos.v1 import worker_pb2 as pb

PATIENCE_SECONDS = 60.0
"""For how long a stream waits when there is no worker to take it."""

_REFUSED_SECONDS = 5.0  # and when those that there are won't do, as its own may be starting
_CROWDED_SECONDS = 30.0  # and when they would run out of memory with it
_QUIET_SECONDS = 1.0  # of waiting before the user is told
_LOOK_SECONDS = 0.1
_HOME_SECONDS = 0.5  # between looks for the process of a guest's own task
_CAREFUL_STRIKES = 2
_MAX_STRIKES = 6


@dataclass
class _Case:
    """One stream's troubles so far.

    Attributes:
        since: When it last had a session.
        why: What ended that one.
        is_planned: Whether that was its host's asking it to leave.
        stalled: When it was first seen to be stalled.
        strikes: How many sessions it has lost, with work to do, while it got no further than `at`.
        shunned: The incarnations that have refused it, with their reasons.
        pardons: How often it has asked those again, since what they lacked may be there by now.
        visits: The last batch that each incarnation may have run.
        retried: The failures over which it has stalled and gone back once.
    """

    trouble: Trouble | None = None
    since: float = math.inf
    why: str = ""
    is_planned: bool = False
    stalled: float = math.inf
    has_told: bool = False
    strikes: int = 0
    at: int = 0
    verdict: pb.Failure | None = None
    shunned: dict[int, str] = field(default_factory=dict)
    pardons: int = 0
    visits: dict[int, int] = field(default_factory=dict)
    retried: set[int] = field(default_factory=set)


class Planner:
    """Looks at a session's streams whenever something may have changed, and acts on that."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._now = 0.0
        self.cuts = Cuts(world, lambda: self._now)
        self._streams: Sequence[Stream] = ()
        self._cases: collections.defaultdict[Stream, _Case] = collections.defaultdict(_Case)
        self._repair: Plan[None] | None = None
        self._homing: Plan[None] | None = None

    @property
    def is_busy(self) -> bool:
        """Tells whether the mere passing of time may give it something to do."""
        return bool(self._repair or self._homing) or self.cuts.is_busy

    def step(self, streams: Sequence[Stream], now: float) -> None:
        self._streams, self._now = streams, now
        for gone in self._cases.keys() - set(streams):
            del self._cases[gone]
        for stream in streams:
            self._note(stream)
        self.cuts.step(streams, groups_of(streams))
        if self._repair and not advance(self._repair):
            self._repair = None
        if not self._repair and any(map(_needs_help, streams)):
            advance(repair := self._mend_all())
            self._repair = repair
        if self._homing and not advance(self._homing):
            self._homing = None
        if not self._homing and any(map(_is_guest, streams)):
            self._homing = self._bring_home()

    def move(self, stream: Stream, host: Host) -> None:
        """Takes a stream elsewhere by way of a cut, so that nothing runs twice, if it can now."""
        group = group_of(stream)

        def go() -> None:
            if self._rewind(group, {stream: host}):
                self._tell_of_move(stream, host)

        if self.cuts.is_free(group):
            self.cuts.start(group, [stream], go)

    def _note(self, stream: Stream) -> None:
        """Takes note of a trouble that is new."""
        case, trouble, log = self._cases[stream], stream.trouble, stream.log
        if trouble is None or trouble is case.trouble:
            return
        case.trouble, incarnation = trouble, stream.host.peer.incarnation
        if trouble.is_refusal:
            case.shunned[incarnation] = trouble.why
        if not trouble.had_started:
            case.since, case.why = min(case.since, self._now), case.why or trouble.why
            return
        case.since, case.why, case.has_told = self._now, trouble.why, False
        case.is_planned = trouble.is_planned
        if trouble.is_planned:
            case.strikes, case.visits[incarnation] = 0, log.cut
            return
        case.visits[incarnation] = log.last
        if log.ran < log.last:
            case.strikes = case.strikes + 1 if case.at == log.heard[0] else 1
            case.at = log.heard[0]
        if log.suspect is not None:
            why = "is lost each time that it runs this op, on any worker"
            error = WorkerLostError(f"{stream.task} {why}", task=stream.task)
            case.verdict = pb.Failure(error=to_proto(error))
            case.verdict.MergeFrom(log.suspect)

    def _mend_all(self) -> Plan[None]:
        """A survey is good only for the troubles that came before it."""
        known = {stream: stream.trouble for stream in self._streams}
        hosts = yield from result(self._world.survey(None))
        for group in groups_of(filter(_needs_help, self._streams)):
            if all(x.trouble is known.get(x) for x in group):
                if any(x.trouble for x in group):
                    self._replace(group, hosts)
                else:
                    self._unstall(group, hosts)
        if any(map(_needs_help, self._streams)):
            yield from self._sleep(_LOOK_SECONDS)

    def _replace(self, group: Group, hosts: list[Host]) -> None:
        """Finds hosts for all the streams of a group that have none, or waits."""
        lost = sorted((x for x in group if x.trouble), key=lambda x: x.task)
        taken = [x.host for x in self._streams if not x.trouble]
        flaw = next((x.log.flaw for x in group if x.log.flaw), "")
        moves: dict[Stream, Host] = {}
        for stream in lost:
            case = self._cases[stream]
            if case.strikes >= _MAX_STRIKES:
                flaw = f"its work has taken {case.strikes} workers with it"
            offers = [host for host in hosts if host.peer.incarnation not in case.shunned]
            if self._follows_variables(stream):
                offers = wardens(stream, offers)
            if self._now - case.since < _CROWDED_SECONDS:
                offers = [x for x in offers if x.peer.task == stream.task or not _is_crowded(x)]
            is_fresh = self._now - case.since < _REFUSED_SECONDS
            is_suspect = case.strikes >= _CAREFUL_STRIKES or (case.strikes > 0 and is_fresh)
            if flaw:
                return self._give_up(stream, flaw)
            if host := choose_host(stream, offers, taken, is_suspect=is_suspect):
                moves[stream] = host
                taken.append(host)
            else:
                self._wait(stream, hosts)
        reasons = {stream: stream.trouble.why for stream in lost if stream.trouble}
        if len(moves) < len(lost):
            for stream in lost:
                self._world.strand(stream)
        elif self._rewind(group, moves):
            for stream, host in moves.items():
                if self._cases[stream].is_planned:
                    self._tell_of_move(stream, host)
                else:
                    self._world.tell(_news(stream, reasons[stream], host))

    def _follows_variables(self, stream: Stream) -> bool:
        """Tells whether it would rather wait than go where its shared variables are not."""
        case = self._cases[stream]
        is_early = self._now - case.since < PATIENCE_SECONDS
        return case.is_planned and stream.log.copy.has_shared and is_early

    def _tell_of_move(self, stream: Stream, host: Host) -> None:
        where = "its new process" if host.peer.task == stream.task else host.peer.task
        caveat = _caveat(stream, host)
        self._world.tell(f"{stream.task} has moved to {where}{caveat}", is_bad=bool(caveat))

    def _wait(self, stream: Stream, hosts: list[Host]) -> None:
        case = self._cases[stream]
        waited = self._now - case.since
        refusal = next(filter(None, (case.shunned.get(h.peer.incarnation) for h in hosts)), "")
        if refusal and waited >= _REFUSED_SECONDS:
            self._give_up(stream, refusal)
        elif waited >= PATIENCE_SECONDS:
            self._give_up(stream, f"no worker has come to take over in {PATIENCE_SECONDS:g} s")
        elif waited >= (_REFUSED_SECONDS if hosts else _QUIET_SECONDS) and not case.has_told:
            case.has_told = True
            lack = "is left to take over"
            if hosts and self._follows_variables(stream):
                lack = "has its shared variables"
            self._world.tell(
                f"{case.why}. No worker {lack}, so this waits for one, "
                f"for up to {PATIENCE_SECONDS:g} s"
            )

    def _give_up(self, stream: Stream, reason: str) -> None:
        self._world.give_up(stream, f"{self._cases[stream].why}. It can't be rebuilt: {reason}")

    def _unstall(self, group: Group, hosts: list[Host]) -> None:
        """Deals with the loss of a peer that this process still takes to be there."""
        stalls = {x: stall for x in group if (stall := x.stall)}
        for stream, stall in stalls.items():
            gone = {t for x in stream.partners if x.failure for t in (x.task, x.host.peer.task)}
            if (
                stall.error.task in gone
                or stall.origin in self._cases[stream].retried
                or any(x.log.flaw for x in group)
            ):
                return self._world.proceed(stream)
        # If one doesn't answer, its own link will soon be lost or find it again.
        answering = {host.peer.incarnation for host in hosts}
        if self._has_patience(group) and any(
            x.host.peer.incarnation not in answering for x in group
        ):
            return
        # A guest stalls over its own task if it needs a shared variable. That may be restarting.
        needy = [x for x, stall in stalls.items() if _is_guest(x) and stall.error.task == x.task]
        homes = {x: home for x in needy if (home := self._choose(x, wardens(x, hosts)))}
        is_planned = any(self._cases[x].is_planned for x in needy)
        if len(homes) < len(needy) and self._has_patience(group, is_short=not is_planned):
            return
        if self._rewind(group, homes):
            for stream, stall in stalls.items():
                self._cases[stream].retried.add(stall.origin)

    def _has_patience(self, group: Group, *, is_short: bool = False) -> bool:
        cases = [self._cases[x] for x in group if x.stall]
        for case in cases:
            case.stalled = min(case.stalled, self._now)
        patience = _REFUSED_SECONDS if is_short else PATIENCE_SECONDS
        return all(self._now - case.stalled < patience for case in cases)

    def _rewind(self, group: Group, moves: dict[Stream, Host]) -> bool:
        placements = {}
        for stream in group:
            case, host = self._cases[stream], moves.get(stream, stream.host)
            if not stream.trouble:
                case.visits[stream.host.peer.incarnation] = stream.log.last
            is_careful = case.strikes >= _CAREFUL_STRIKES and case.at == stream.log.heard[0]
            careful_until = stream.log.last if is_careful else 0
            visited_until = case.visits.get(host.peer.incarnation, 0)
            placements[stream] = Placement(host, careful_until, visited_until, case.verdict)
        self.cuts.abandon(list(group))
        if not self._world.rewind(placements):
            return False
        for stream in group:
            self._cases[stream].verdict, self._cases[stream].stalled = None, math.inf
        for stream in moves:
            self.cuts.renew(stream)
        return True

    def _bring_home(self) -> Plan[None]:
        """Gives a guest back to its own task, once that has a process again."""
        yield from self._sleep(_HOME_SECONDS)
        guests = list(filter(_is_guest, self._streams))
        hosts = yield from result(self._world.survey([guest.task for guest in guests]))
        for guest in filter(_is_guest, guests):
            case = self._cases[guest]
            if case.shunned and self._now - case.since > _REFUSED_SECONDS * 2**case.pardons:
                case.shunned, case.pardons = {}, case.pardons + 1
            own = [host for host in wardens(guest, hosts) if host.peer.task == guest.task]
            if home := self._choose(guest, own):
                self.move(guest, home)

    def _choose(self, stream: Stream, hosts: list[Host]) -> Host | None:
        shunned = self._cases[stream].shunned
        offers = [host for host in hosts if host.peer.incarnation not in shunned]
        return choose_host(stream, offers, (), is_suspect=False)

    def _sleep(self, seconds: float) -> Plan[None]:
        end = self._now + seconds
        while self._now < end:
            yield


def _needs_help(stream: Stream) -> bool:
    return stream.failure is None and bool(stream.trouble or stream.stall)


def _is_crowded(host: Host) -> bool:
    """Tells whether a worker that can't spill has no room for another's work like its own."""
    memory = host.info.devices[0]
    return not memory.spill_limit and 0 < memory.memory_limit < 2 * memory.peak_bytes


def _is_guest(stream: Stream) -> bool:
    return stream.host.peer.task != stream.task


def _news(stream: Stream, why: str, host: Host) -> str:
    whose = "Its" if why.startswith(f"{stream.task} ") else f"{stream.task}'s"
    where = "there" if host.peer.task == stream.task and whose == "Its" else f"on {host.peer.task}"
    return f"{why}. {whose} tensors are being rebuilt {where}{_caveat(stream, host)}"


def _caveat(stream: Stream, host: Host) -> str:
    if host.info.likeness == stream.needs.likeness:
        return ""
    return ". Its processor, threads or libraries differ, and so may the last bits"
