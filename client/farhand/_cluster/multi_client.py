"""Multi-client mode: processes that run one script, each a rank of the same collectives."""

from __future__ import annotations

import dataclasses
import json
import socket
import threading
import time
from collections.abc import Mapping, Sequence

import numpy as np

from farhand._base import background
from farhand._cluster import launch
from farhand_coordination.agent import Agent
from farhand_coordination.members import Member
from farhand_core import errors
from farhand_core.dtypes import Array
from farhand_core.mutexes import Lock
from farhand_core.names import TaskName
from farhand_core.net import forks
from farhand_core.net.addresses import Address
from farhand_core.net.transport import Dialer, check_seconds
from farhand_core.ops import collectives
from farhand_core.ops.base.registry import Attrs
from farhand_core.specs import TensorSpec
from farhand_core.transfer.errands import Route
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.collectives.calls import Call
from farhand_server.collectives.exchange import Exchange
from farhand_server.serving.endpoint import Endpoint
from farhand_server.values import Failed

_CARD_VERSION = 1
_MIN_SECONDS = 0.001
_ABORT_SECONDS = 5.0


@dataclasses.dataclass
class _Sequence:
    """The collectives of one group and key, which run one at a time."""

    lock: Lock = dataclasses.field(default_factory=Lock)
    count: int = 0


class World:
    """What `enable_collective_ops` returns: this process's place among the ranks.

    Attributes:
        rank: This process's, which is its task's number.
        size: How many ranks there are.
    """

    def __init__(
        self,
        agent: Agent,
        dialer: Dialer,
        size: int | None,
        *,
        listen: str | None,
        lane_port: int,
        timeout: float,
    ) -> None:
        if agent.task is None:
            raise errors.FailedPreconditionError(
                "a rank needs a name: start the script with `farhand run`, or connect with one, "
                "such as task='/job:client/task:0'"
            )
        self.rank = agent.task.task
        self.size = _world_size(size, self.rank)
        self.timeout = timeout
        self._tasks = [TaskName(agent.task.job, agent.task.replica, n) for n in range(self.size)]
        self._dialer = dialer
        self._lock = Lock()
        self._sequences: dict[str, _Sequence] = {}
        self._routes: dict[str, Route] = {}
        self._exchanges: set[Exchange] = set()
        self._lost: dict[str, pb.Failure] = {}
        self._is_closed = False
        self._peers: list[pb.Peer] = []
        self._tokens: dict[str, str] = {}
        interface, self._host = _hosts_towards(agent._address)
        where = Address.parse(listen) if listen else Address(interface, 0)
        self._endpoint = Endpoint(str(agent.task), where, lane_port, dialer)
        try:
            self._meet(agent)
            self._watch = agent.watch(self._follow)
        except BaseException:
            self._endpoint.close()
            raise
        self._follow(agent.members())
        collectives.joining.attach(self._join)

    @property
    def timeout(self) -> float:
        """For how many seconds a collective waits for a rank that is alive but hasn't arrived."""
        return self._timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._timeout = check_seconds("timeout", seconds)

    def __repr__(self) -> str:
        return f"<World: rank {self.rank} of {self.size}>"

    def _meet(self, agent: Agent) -> None:
        """Swaps addresses and tokens with the other ranks."""
        deadline = time.monotonic() + self.timeout

        def left() -> float:
            return max(_MIN_SECONDS, deadline - time.monotonic())

        members = agent.wait_for_all_tasks(self._tasks, timeout=self.timeout)
        endpoint, task = self._endpoint, self._tasks[self.rank]
        address = endpoint.address
        if address.is_wildcard:
            address = address._replace(host=self._host)
        card = {
            "version": _CARD_VERSION,
            "address": str(address),
            "incarnation": members[task].incarnation,
            "session": endpoint.session,
            "token": endpoint.token,
        }
        folder = f"farhand/collectives/{task.job}/{task.replica}"
        agent.put(f"{folder}/{self.rank}", json.dumps(card), overwrite=True)
        agent.barrier(f"{folder}/written", tasks=self._tasks, timeout=left())
        cards = agent.list(folder)
        agent.barrier(f"{folder}/read", tasks=self._tasks, timeout=left())
        agent.delete(f"{folder}/{self.rank}")
        for rank, task in enumerate(self._tasks):
            theirs = json.loads(str(cards[f"{folder}/{rank}"]))
            if theirs.pop("version") != _CARD_VERSION:
                raise errors.FailedPreconditionError(
                    f"{task} runs a Farhand that this one can't join"
                )
            self._tokens[theirs["session"]] = theirs.pop("token")
            self._peers.append(pb.Peer(task=str(task), **theirs))

    def _follow(self, members: Mapping[TaskName, Member]) -> None:
        """Fails the collectives that need a rank which the coordinator says is gone."""
        for task, peer in zip(self._tasks, self._peers, strict=True):
            member = members.get(task)
            if member is None or (member.alive and member.incarnation == peer.incarnation):
                continue
            state = "restarted" if member.incarnation != peer.incarnation else member.state
            why = f": {member.error}" if member.error else ""
            error = errors.WorkerLostError(
                f"rank {task.task} ({task}) is gone ({state}){why}", task=peer.task
            )
            with self._lock:
                failure = self._lost.setdefault(peer.session, Failed.because(error).failure)
                for exchange in self._exchanges:
                    exchange.lose(peer.session, failure)

    def _join(self, name: str, x: Array | Exception, attrs: Attrs) -> Array:
        """Does this process's part. With an error for `x`, passes that on to the other ranks."""
        forks.check()
        group = self._group(attrs.get("group"))
        call = Call(name, attrs, [self._peers[rank] for rank in group], group)
        place = group.index(self.rank)
        value = Failed.because(x) if isinstance(x, Exception) else x
        key = f"{','.join(map(str, group))}/{collectives.key_and_label(attrs)[0]}"
        sequence = self._sequences.setdefault(key, _Sequence())
        exchange = Exchange(call, self._endpoint.notes, self._route, _allocate, self.timeout)

        is_over = threading.Event()

        def run() -> Array:
            with sequence.lock, np.errstate(all="ignore"):
                sequence.count += 1
                self._enlist(exchange)
                try:
                    return exchange.run((key, sequence.count), {place: value})[place]
                finally:
                    with self._lock:
                        self._exchanges.discard(exchange)
                    is_over.set()

        try:
            # Ctrl-C lands on the main thread, and must not land inside gRPC or under a lock.
            is_main = threading.current_thread() is threading.main_thread()
            return background.start(run)() if is_main else run()
        except Failed as failed:
            raise errors.from_proto(failed.failure.error) from None
        except KeyboardInterrupt:
            exchange.abort(self._own_failure("was interrupted"))
            # Until then, a rank that arrives would be let in, and the next call could overtake.
            is_over.wait(_ABORT_SECONDS)
            raise

    def _group(self, ranks: Sequence[int] | None) -> list[int]:
        group = list(range(self.size) if ranks is None else ranks)
        if len(set(group) & set(range(self.size))) != len(group) or self.rank not in group:
            raise errors.InvalidArgumentError(
                f"a group lists distinct ranks from 0 to {self.size - 1}, and this process's "
                f"({self.rank}) among them, unlike {group}"
            )
        return group

    def _enlist(self, exchange: Exchange) -> None:
        with self._lock:
            if self._is_closed:
                raise errors.CancelledError("the session is closed")
            self._exchanges.add(exchange)
            for session, failure in self._lost.items():
                exchange.lose(session, failure)

    def _route(self, peer: pb.Peer) -> Route:
        with self._lock:
            if self._is_closed:
                raise errors.CancelledError("the session is closed")
            if peer.session not in self._routes:
                dialer = dataclasses.replace(self._dialer, token=self._tokens[peer.session])
                self._routes[peer.session] = Route(peer.task, Address.parse(peer.address), dialer)
            return self._routes[peer.session]

    def _own_failure(self, what_happened: str) -> pb.Failure:
        task = self._endpoint.task
        error = errors.AbortedError(f"rank {self.rank} ({task}) {what_happened}", task=task)
        return Failed.because(error).failure

    def _close(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            for exchange in self._exchanges:
                exchange.abort(self._own_failure("closed its session"))
        collectives.joining.detach(self._join)
        self._watch.stop()
        self._endpoint.close()
        for route in self._routes.values():
            route.close()


def _allocate(spec: TensorSpec) -> Array:
    return np.empty(spec.shape, spec.dtype)


def _world_size(size: int | None, rank: int) -> int:
    size = launch.rank_count() if size is None else size
    if size is None:
        raise errors.InvalidArgumentError(
            "enable_collective_ops needs the number of ranks: pass it, set "
            "FARHAND_WORLD_SIZE, or start the script with `farhand run` or `srun`"
        )
    if not isinstance(size, int) or not rank < size:
        raise errors.InvalidArgumentError(
            f"this process is rank {rank}, so there can't be {size!r} ranks"
        )
    return size


def _hosts_towards(coordinator: Address) -> tuple[str, str]:
    """Returns where to listen on the network that leads to the coordinator, and what peers dial."""
    if coordinator.is_loopback:
        loopback = "::1" if ":" in coordinator.host else "127.0.0.1"
        return loopback, loopback
    family, kind, _, _, where = socket.getaddrinfo(*coordinator, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(where)  # which picks a route, and sends nothing
        own = Address(*probe.getsockname()[:2])
    if own.is_loopback:
        # The coordinator's name is this machine's, which Debian takes for 127.0.1.1. The other
        # machines know its real address.
        return "0.0.0.0" if family == socket.AF_INET else "::", coordinator.host
    return own.host, own.host
