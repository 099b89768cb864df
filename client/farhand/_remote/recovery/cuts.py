"""When to cut a group's streams, and the steps of one cut. No I/O and no clock live here."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from farhand._remote.recovery.steps import Plan, advance, result, results
from farhand._remote.recovery.world import Group, Mark, Stream, World, choose_keeper
from farhand_protos.v1 import worker_pb2 as pb

LOG_BYTES = 64 << 20
"""A session's logs are cut at this size. At three times as much, new work waits."""

BULK_BYTES = 1 << 30
"""The same for their large uploads, not counting the largest."""

_FULL = 3
_LEAST_SECONDS = 1.0  # of work, so that short programs are never cut
_WORK_PER_COPY = 20  # so copying takes a twentieth of the time
_SECONDS_PER_BYTE = 1e-9  # of a copy, unless the last was slower
_TIMED_BYTES = 16 << 20
_TRIES = 3
_MARKS = 256


@dataclass
class _Record:
    keeper: Stream | None = None
    kept_on: int = 0  # the incarnation of the keeper's host at that time
    request: int = 0  # of the latest cut, made or not
    failures: int = 0
    not_before: float = 0.0


class Cuts:
    """Starts cuts, sees them through, and holds back a program that outruns them.

    Attributes:
        marks: Where groups could be cut among the work that is queued, oldest first.
    """

    def __init__(self, world: World, now: Callable[[], float]) -> None:
        self.marks: collections.deque[Mark] = collections.deque(maxlen=_MARKS)
        self._world = world
        self._now = now
        self._streams: Sequence[Stream] = ()
        self._records: collections.defaultdict[Stream, _Record] = collections.defaultdict(_Record)
        self._running: dict[Group, Plan[None]] = {}
        self._blocked: set[Stream] = set()  # by uploads
        self._seconds_per_byte = _SECONDS_PER_BYTE

    @property
    def is_busy(self) -> bool:
        # A held program sends nothing that would bring news, and its cut may wait for a replay.
        return bool(self._running) or any(
            x.log.is_due or x.is_leaving or x.is_held for x in self._streams
        )

    def step(self, streams: Sequence[Stream], groups: Sequence[Group]) -> None:
        self._streams = streams
        for gone in self._records.keys() - set(streams):
            del self._records[gone]
        self.abandon([x for group in self._running for x in group if not _is_well(x)])
        if pressed := [stream for stream in streams if stream.log.must_go]:
            self._give_way(pressed, groups)
        for group in groups:
            if self.is_free(group) and self._is_due(group, len(groups)):
                # All wait, since another's host may be asked to stop before this one has moved.
                movers = group if any(stream.is_leaving for stream in group) else ()
                self.start(group, movers, functools.partial(self._release, movers))
            elif any(stream.trouble for stream in group):
                self._release(group)
        for group, plan in list(self._running.items()):
            if not advance(plan):
                self._running.pop(group, None)
        for group in groups:
            if not any(group & x for x in self._running) and not any(x.trouble for x in group):
                for stream in group:
                    stream.log.gate = None
        for stream in streams:
            stream.hold(stream in self._blocked or self._is_over([stream], len(streams), _FULL))

    def is_free(self, group: Group) -> bool:
        """Tells whether a cut of the group could start."""
        return all(_is_well(x) and not x.log.is_behind for x in group) and not any(
            group & other for other in self._running
        )

    def start(self, group: Group, movers: Collection[Stream], then: Callable[[], object]) -> None:
        """Starts a cut. Once that is safe, it calls `then`, with `movers` still at the mark."""

        def plan() -> Plan[None]:
            try:
                if (yield from self._cut(group, movers)):
                    then()
            finally:
                self._blocked -= group

        self._running[group] = plan()

    def abandon(self, streams: Sequence[Stream]) -> None:
        for group in [group for group in self._running if not group.isdisjoint(streams)]:
            if not (plan := self._running.pop(group)).gi_running:  # type: ignore[attr-defined]
                plan.close()

    def renew(self, stream: Stream) -> None:
        """Notes that a stream has had to change hosts, which leaves it with one copy."""
        stream.log.is_due |= bool(stream.log.copy.parts)

    def _give_way(self, pressed: Sequence[Stream], groups: Sequence[Group]) -> None:
        """Does without the copies on those streams' hosts, but for any that a move may need."""
        for group in groups:
            records = [self._records[x] for x in group]
            is_there = not group.isdisjoint(pressed) or any(x.keeper in pressed for x in records)
            is_calm = all(_is_well(x) and not (x.is_leaving or x.log.is_behind) for x in group)
            if is_there and is_calm and (request := max(x.request for x in records)):
                self.abandon(list(group))
                if any(x.log.copy.parts for x in group):
                    self._forgo(group, f"{pressed[0].task} needs its disk for spilling")
                self._tidy(group, request, 0)
        for stream in pressed:
            stream.log.must_go = False

    def _release(self, streams: Collection[Stream]) -> None:
        for stream in streams:
            if stream.is_leaving and _is_well(stream) and stream.log.is_at_rest:
                self._world.release(stream)

    def _is_due(self, group: Group, count: int) -> bool:
        records = [self._records[x] for x in group]
        for stream, record in zip(group, records, strict=True):
            keeper = record.keeper
            if keeper and (keeper.failure or keeper.host.peer.incarnation != record.kept_on):
                record.keeper, stream.log.is_due = None, True
        if self._is_over(group, count, _FULL) or any(map(_is_urgent, group)):
            return True
        if any(self._now() < record.not_before for record in records):
            return False
        efforts = [x.log.effort for x in group]
        cost = max(effort.nbytes for effort in efforts) * self._seconds_per_byte
        return (
            any(x.log.is_due or x.is_leaving for x in group)
            or max(e.seconds for e in efforts) > max(_LEAST_SECONDS, _WORK_PER_COPY * cost)
            or self._is_over(group, count, 1)
        )

    def _is_over(self, some: Group | list[Stream], count: int, factor: int) -> bool:
        """Tells whether the logs are too large, with `some` among `count` having a good share."""
        largest = max([size for x in self._streams for size in x.log.bulk], default=0)
        for size, limit in (_in_memory, factor * LOG_BYTES), (_bulk, factor * BULK_BYTES + largest):
            total = sum(map(size, self._streams))
            if total > limit and sum(map(size, some)) >= total / (2 * count):
                return True
        return False

    def _cut(self, group: Group, movers: Collection[Stream]) -> Plan[bool]:
        """Tells whether the logs now start at a new cut."""
        for stream in group:
            stream.log.is_due = True
        yield from result(self._world.enlist())
        saved = yield from self._save(group, movers)
        if saved is None:
            return False
        request, mark, copies = saved
        began = self._now()
        keepers = {x: keeper for x in group if (keeper := choose_keeper(x, self._streams))}
        hosts = {x: keeper.host.peer for x, keeper in keepers.items()}
        refusals = yield from results(
            self._world.keep(keeper, x, pb.Custody(request=request, copy=copies[x]))
            for x, keeper in keepers.items()
        )
        if any(refusals) and self._has_tries_left(group):
            return False
        self._note_pace([_new_bytes(x, copies[x].parts) for x in group], self._now() - began)
        for (stream, keeper), refusal in zip(list(keepers.items()), refusals, strict=True):
            if not refusal:
                copies[stream].holders.append(hosts[stream])
            else:
                del keepers[stream]
                if self._records[stream].failures == _TRIES:
                    self._world.tell(f"{keeper.task} keeps no copy for {stream.task}: {refusal}")
        for stream in group:
            self._world.adopt(stream, mark[stream], copies[stream])
            record, keeper = self._records[stream], keepers.get(stream)
            custody = pb.Custody(request=request, copy=copies[stream], is_all=True)
            for holder in filter(None, (stream, keeper)):
                self._world.keep(holder, stream, custody)
            if record.keeper and record.keeper is not keeper:
                self._world.keep(record.keeper, stream, pb.Custody(request=request, is_all=True))
            record.keeper, record.kept_on = keeper, hosts[stream].incarnation if keeper else 0
            record.not_before = 0.0
            if not any(refusals):
                record.failures = 0
        return True

    def _save(
        self, group: Group, movers: Collection[Stream]
    ) -> Plan[tuple[int, Mark, dict[Stream, pb.Copy]] | None]:
        """Has the hosts write their copies. Returns the request, the mark and those."""
        mark = None if movers else self._next_mark(group)
        while True:
            if not (asked := self._world.save(group, mark, movers)):
                if not any(x.uploads for x in group):
                    return None  # the group has grown
                self._blocked |= group
                yield
                continue
            self._blocked -= group
            request, mark, futures = asked
            for stream in group:
                self._records[stream].request = request
            answers = dict(zip(futures, (yield from results(futures.values())), strict=True))
            for stream, answer in answers.items():
                if answer.HasField("failure"):
                    nbytes = max(_new_bytes(x, each.parts) for x, each in answers.items())
                    self._do_without(group, f"{stream.task}: {answer.failure.error.message}")
                    self._tidy(group, request, nbytes)
                    return None
            if all(answer.parts for answer in answers.values()):
                break
            mark = None  # one was past it already
        copies = {
            x: pb.Copy(parts=a.parts, holders=[x.host.peer], has_shared=a.has_shared)
            for x, a in answers.items()
        }
        return request, mark, copies

    def _next_mark(self, group: Group) -> Mark | None:
        """Returns the first that no stream has reached, which spares waiting for a long queue."""
        for mark in self.marks.copy():
            if mark.keys() == group and all(batch > x.log.ran for x, batch in mark.items()):
                return mark
        return None

    def _has_tries_left(self, group: Group) -> bool:
        """Notes a failure, and when to try again."""
        records = [self._records[x] for x in group]
        failures = 1 + max(record.failures for record in records)
        for record in records:
            record.failures, record.not_before = failures, self._now() + min(2**failures / 4, 60)
        return failures < _TRIES

    def _do_without(self, group: Group, reason: str) -> None:
        """With no copy, the logs stay while there is room for them."""
        self._has_tries_left(group)
        is_spent = any(x.log.flaw or _is_urgent(x) for x in group)
        if is_spent or self._is_over(group, len(self._streams), 1):
            self._forgo(group, reason)

    def _forgo(self, group: Group, reason: str) -> None:
        if not any(x.log.forgone for x in group):
            self._world.tell(f"no copy can be made, so a loss would be final for now. {reason}")
        for stream in group:
            self._world.forgo(stream, f"no copy could be made. {reason}")

    def _tidy(self, group: Group, request: int, nbytes: int) -> None:
        """Frees what a failed cut has left, and is in no hurry to write `nbytes` in vain again."""
        earliest = self._now() + _WORK_PER_COPY * nbytes * self._seconds_per_byte
        for stream in group:
            record, log = self._records[stream], stream.log
            record.not_before, log.is_refused = max(record.not_before, earliest), True
            custody = pb.Custody(
                request=request, copy=log.copy, is_all=True, is_forgone=bool(log.forgone)
            )
            self._world.keep(stream, stream, custody)
            if log.forgone and record.keeper:
                self._world.keep(record.keeper, stream, custody)
                record.keeper = None

    def _note_pace(self, sizes: list[int], seconds: float) -> None:
        if max(sizes) >= _TIMED_BYTES:
            self._seconds_per_byte = max(_SECONDS_PER_BYTE, seconds / max(sizes))


def _is_well(stream: Stream) -> bool:
    return not (stream.trouble or stream.stall or stream.failure)


def _is_urgent(stream: Stream) -> bool:
    """Tells whether its host can't go on remembering for a replay."""
    return stream.log.effort.is_urgent and not stream.log.forgone


def _in_memory(stream: Stream) -> int:
    return stream.log.nbytes


def _bulk(stream: Stream) -> int:
    return sum(stream.log.bulk)


def _new_bytes(stream: Stream, parts: Sequence[pb.Part]) -> int:
    old = {part.id for part in stream.log.copy.parts}
    return sum(part.nbytes for part in parts if part.id not in old)
