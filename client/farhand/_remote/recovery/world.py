"""What the planner knows of streams and hosts, and what it can have done to them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from farhand._remote.recovery.log import Log
from farhand_core.names import TaskName
from farhand_core.net.addresses import Address
from farhand_protos.v1 import worker_pb2 as pb


class Host(NamedTuple):
    """A worker process. `address` is where this process reaches it, and `peer` how others do."""

    peer: pb.Peer
    info: pb.WorkerInfo
    address: Address


@dataclass(frozen=True, eq=False)
class Trouble:
    """The end of a stream's session, or of an attempt at one.

    Attributes:
        had_started: Whether the session had its values, and so may have run something.
        is_refusal: Whether the host is well but can't take the stream, now or later.
        is_planned: Whether the session has run nothing beyond the stream's last cut.
    """

    why: str
    had_started: bool = True
    is_refusal: bool = False
    is_planned: bool = False


class Stream(Protocol):
    """A link.

    Attributes:
        task: Its own, which is its host's too unless it is a guest.
        needs: What its first host said of itself.
        partners: The streams that it has been introduced to.
        stall: The loss of a peer that its session has met, and waits for a word on.
        failure: Why it is over for good, once it is.
        uploads: How many are under way. No cut can fall within one.
        is_leaving: Whether its host has asked it to.
        is_held: What `hold` was last told.
    """

    task: str
    log: Log
    needs: pb.WorkerInfo
    trouble: Trouble | None
    stall: pb.Failure | None
    failure: pb.Failure | None
    uploads: int
    is_leaving: bool
    is_held: bool

    @property
    def host(self) -> Host: ...

    @property
    def partners(self) -> Collection[Stream]: ...

    def hold(self, is_held: bool) -> None:
        """Says whether new work has to wait for a cut."""


Group: TypeAlias = frozenset[Stream]
"""Streams that are partners, at any remove. They are cut together, and go back together."""

Mark: TypeAlias = Mapping[Stream, int]
"""A batch of each stream in a group, such that all ended at one instant."""


class Placement(NamedTuple):
    """A stream's next session. See `Replay` for the two limits.

    Attributes:
        verdict: What an op is to fail with, in place of running.
    """

    host: Host
    careful_until: int
    visited_until: int
    verdict: pb.Failure | None


class World(Protocol):
    """None of these waits, and no future raises."""

    def survey(self, tasks: Collection[str] | None) -> Future[list[Host]]:
        """Asks who answers as these tasks, or as any."""

    def enlist(self) -> Future[None]:
        """Opens a stream to one more worker, if that would give copies a safer place."""

    def save(
        self, group: Group, mark: Mark | None, movers: Collection[Stream]
    ) -> tuple[int, Mark, dict[Stream, Future[pb.Result]]] | None:
        """Asks for a cut at `mark`, or after all work so far. `movers` get nothing beyond it.

        Returns the cut's request, its mark and the answers, or `None` if there can be none now.
        """

    def keep(self, keeper: Stream, stream: Stream, custody: pb.Custody) -> Future[str]:
        """Has a host keep files for `stream`. The result is why it doesn't, or else empty."""

    def adopt(self, stream: Stream, cut: int, copy: pb.Copy) -> None:
        """Has the stream's log start at a cut."""

    def forgo(self, stream: Stream, flaw: str) -> None:
        """Has the stream do without a log until its next cut."""

    def release(self, stream: Stream) -> None:
        """Ends the work of a session that is still at rest, as a trouble that is planned."""

    def strand(self, stream: Stream) -> None:
        """Tells the host that a stream has left that there is no other for it yet."""

    def rewind(self, placements: Mapping[Stream, Placement]) -> bool:
        """Gives each stream of a group a new session, unless the group has grown meanwhile."""

    def proceed(self, stream: Stream) -> None:
        """Has a stalled session take the loss for a failure."""

    def give_up(self, stream: Stream, reason: str) -> None: ...

    def tell(self, news: str, *, is_bad: bool = True) -> None: ...


def group_of(stream: Stream) -> Group:
    found, pending = {stream}, [stream]
    while pending:
        new = {x for x in list(pending.pop().partners) if x.failure is None} - found
        found |= new
        pending += new
    return frozenset(found)


def groups_of(streams: Iterable[Stream]) -> list[Group]:
    groups: list[Group] = []
    for stream in streams:
        if not any(stream in group for group in groups):
            groups.append(group_of(stream))
    return groups


def choose_host(
    stream: Stream, hosts: Iterable[Host], taken: Sequence[Host], *, is_suspect: bool
) -> Host | None:
    """Returns the task's own process, or else the one where a guest costs and risks least.

    Args:
        taken: The host of each stream that has one.
        is_suspect: Whether the stream may be what kills its hosts.
    """
    job = TaskName.parse(stream.task).job
    devices = [device.name for device in stream.needs.devices]

    def is_home(host: Host) -> bool:
        return host.peer.task == stream.task or stream.task in host.info.wards

    def fits(host: Host) -> bool:
        is_precious = host.info.shared_variables and not is_home(host)
        offered = [device.name for device in host.info.devices]
        return offered[: len(devices)] == devices and not (is_suspect and is_precious)

    def rank(host: Host) -> tuple[object, ...]:
        memory = host.info.devices[0]
        return (
            host.peer.task != stream.task,
            not is_home(host),
            host.info.shared_variables > 0,
            TaskName.parse(host.peer.task).job != job,
            host.info.likeness != stream.needs.likeness,
            sum(other.peer.incarnation == host.peer.incarnation for other in taken),
            memory.live_bytes - memory.memory_limit,
            host.peer.task,
        )

    return min(filter(fits, hosts), key=rank, default=None)


def wardens(stream: Stream, hosts: Iterable[Host]) -> list[Host]:
    """Returns those that have the shared variables of a stream's task."""
    return [host for host in hosts if stream.task in host.info.wards]


def choose_keeper(stream: Stream, streams: Sequence[Stream]) -> Stream | None:
    """Returns the next stream around the ring that is on another machine, or else process."""
    ring = sorted(streams, key=lambda other: (other.task <= stream.task, other.task))
    own = stream.host
    others = [x for x in ring if x.host.peer.incarnation != own.peer.incarnation and not x.trouble]
    return min(
        others, key=lambda x: (x.is_leaving, x.host.info.machine == own.info.machine), default=None
    )
