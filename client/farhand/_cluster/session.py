"""`Session`: this process's use of one cluster."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
import time
from dataclasses import dataclass
from queue import Empty
from typing import TYPE_CHECKING, Any, Self, get_args

from farhand._base import background
from farhand._base.call_sites import on_behalf_of
from farhand._base.ending import Ending, ExitHandler
from farhand._cluster.backlog import Backlog
from farhand._cluster.manager import ImmediateExecutionDistributedManager
from farhand._remote.connections import Connections
from farhand._remote.link import Link
from farhand._runtime import scope
from farhand._runtime.device import Device
from farhand._runtime.scope import CopyPolicy
from farhand_coordination.agent import Agent
from farhand_coordination.calls import deadline_after
from farhand_core.errors import FarhandError, InvalidArgumentError
from farhand_core.names import DeviceName
from farhand_core.net.transport import Dialer
from farhand_core.net.waits import awaited, limited, twin
from farhand_core.timeline import WAIT, Stopwatch

if TYPE_CHECKING:
    from farhand._cluster.catalogue import Catalogue

log = logging.getLogger("farhand")

_UNREAD = "nobody read this error"
_EXIT_SECONDS = 2.0  # how long an exit waits for work that has no lasting effect
_THREADS_SECONDS = 0.5
_HURRIED_SECONDS = 0.1  # how long closing waits for goodbyes after an exception


@dataclass(frozen=True)
class WorkerStats:
    """One worker's figures, over all of its sessions and devices.

    Attributes:
        live_tensors: The tensors and variables that it holds.
        live_bytes: The memory under them. A buffer that views share counts once.
        ops_executed: The ops that it has run since it started.
        memory_limit: The most that `live_bytes` may reach.
        spilled_bytes: What is on disk for now, and so no part of `live_bytes`.
        peak_bytes: The most memory that has been in use at once, with the room held for ops.
        sessions: The sessions that it serves.
        file_bytes_read: What it has read from its data root, so without the cache's hits.
        cache_hits: Blocks of remote files that its cache had.
        cache_misses: Blocks that it had to fetch.
        cache_bytes: What the cache holds now.
        bytes_to_peers: The bytes of the tensors that it has sent to other workers.
        bytes_to_clients: The same, to clients.
        messages_to_peers: How many values and notes it has sent to other workers.
    """

    live_tensors: int
    live_bytes: int
    ops_executed: int
    memory_limit: int
    sessions: int
    file_bytes_read: int
    cache_hits: int
    cache_misses: int
    cache_bytes: int
    spilled_bytes: int
    peak_bytes: int
    bytes_to_peers: int
    bytes_to_clients: int
    messages_to_peers: int


class Session:
    """What `connect` returns. Device names refer to it in the thread or coroutine that opened it.

    Any thread may use it and its tensors. Leaving its `with` block closes it.
    """

    def __init__(
        self,
        agent: Agent | None,
        dialer: Dialer,
        *,
        keep_alive_secs: float,
        copy_policy: CopyPolicy,
        fetch_policy: CopyPolicy,
        synchronous: bool,
        recover: bool,
    ) -> None:
        self.copy_policy = copy_policy
        self.fetch_policy = fetch_policy
        self._agent = agent
        self._cancellations = 0  # a loop that this process drives watches it
        self._pid = os.getpid()
        self._backlogs: set[Backlog] = set()
        self._last_of_all = contextlib.ExitStack()  # what its connections run through
        self._connections = Connections(
            self, agent, dialer, keep_alive_secs, synchronous=synchronous, recover=recover
        )
        self._manager = ImmediateExecutionDistributedManager(self._connections, agent)
        self._exit_handler = ExitHandler(self._close_at_exit)
        # Only now is it whole, and so fit to be closed if Ctrl-C comes.
        scope.register(self)
        self._exit_handler.arm()

    @property
    def manager(self) -> ImmediateExecutionDistributedManager:
        """What changes the session's cluster, probes a task, and holds the coordination agent."""
        return self._manager

    @property
    def copy_policy(self) -> CopyPolicy:
        """What happens when an op needs an operand from another device.

        It is copied ("silent"), copied with a warning ("warn"), or refused ("explicit").
        """
        return self._copy_policy

    @copy_policy.setter
    def copy_policy(self, policy: CopyPolicy) -> None:
        self._copy_policy = _policy("copy_policy", policy)

    @property
    def fetch_policy(self) -> CopyPolicy:
        """What happens when NumPy or a library needs a tensor's values in this process.

        They are fetched ("silent"), with a `FetchWarning` above 16 MiB ("warn"), or refused
        ("explicit"). `numpy` and `fetch` are always allowed.
        """
        return self._fetch_policy

    @fetch_policy.setter
    def fetch_policy(self, policy: CopyPolicy) -> None:
        self._fetch_policy = _policy("fetch_policy", policy)

    def devices(self) -> list[Device]:
        """Returns the devices of every worker that is up, sorted by task."""
        return [*self._connections.all_devices()]

    def sync(self, *, timeout: float | None = None) -> None:
        """Waits for all queued work, then raises the earliest error that nobody has read."""
        self._connections.check_open()
        with Stopwatch(WAIT, "sync"):
            self._connections.drain(deadline_after(timeout))
        if error := self._connections.take_unread():
            raise error

    def cancel(self) -> None:
        """Drops the ops that have not started, whose results then raise `CancelledError`.

        Once it returns, none of them will start. Tensors that exist stay, and a kernel that is
        running finishes. The target of a dropped update raises once, and then has its old values.
        """
        self._cancellations += 1
        self._connections.cancel()

    def stats(self, task: str | Device, *, timeout: float | None = None) -> WorkerStats:
        """Returns a worker's figures, once it has run what this session has queued for it."""
        with Stopwatch(WAIT, "stats"), limited(timeout, "stats"):
            info = self._connections.info(DeviceName.parse(str(task)))
        return WorkerStats(
            live_tensors=info.live_tensors,
            live_bytes=sum(device.live_bytes for device in info.devices),
            ops_executed=info.ops_executed,
            memory_limit=sum(device.memory_limit for device in info.devices),
            spilled_bytes=sum(device.spilled_bytes for device in info.devices),
            peak_bytes=sum(device.peak_bytes for device in info.devices),
            sessions=info.sessions,
            file_bytes_read=info.files.bytes_read,
            cache_hits=info.files.cache_hits,
            cache_misses=info.files.cache_misses,
            cache_bytes=info.files.cache_bytes,
            bytes_to_peers=info.bytes_to_peers,
            bytes_to_clients=info.bytes_to_clients,
            messages_to_peers=info.messages_to_peers,
        )

    def as_default(self) -> contextlib.AbstractContextManager[None]:
        """Has device names refer to this session in a `with` block, which leaves it open."""
        self._connections.check_open()
        return scope.preferring(self)

    def publish(self, name: str, tree: Any, *, overwrite: bool = False) -> None:
        """Has the workers keep a tensor, or a nest of them, until `unpublish`. Nothing is copied.

        It waits for the values, and later writes don't change them. Strings, numbers and `None`
        may lie among the tensors. A name that is published already needs `overwrite=True`.
        """
        self._catalogue().publish(name, tree, bool(overwrite))

    def open(self, name: str) -> Any:
        """Returns what was published under a name, or else the shared variable that has it.

        Tensors are where and as they were, and nothing is copied. A write to one is this session's
        alone. If there is no such name, the error lists the near ones.
        """
        return self._catalogue().open(name)

    def published(self) -> list[str]:
        """Returns the names that any session has published, sorted."""
        return self._catalogue().names()

    def unpublish(self, name: str) -> None:
        """Frees a name. Sessions that have opened it keep their tensors."""
        self._catalogue().unpublish(name)

    def close(self) -> None:
        """Lets queued work finish, frees every tensor, and raises any error that nobody read."""
        self._close(Ending.WELL, math.inf)

    sync_async = twin(sync)
    cancel_async = twin(cancel)
    publish_async = twin(publish)
    open_async = twin(open)
    published_async = twin(published)
    unpublish_async = twin(unpublish)
    close_async = twin(close)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        await awaited(functools.partial(self.__exit__, kind, *details))

    def __enter__(self) -> Self:
        scope.adopt(self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object = None, *details: object
    ) -> None:
        self._close(Ending.of_block(kind, error), math.inf if kind is None else _EXIT_SECONDS)

    def __repr__(self) -> str:
        if self._connections.closed:
            return "<Session, closed>"
        return f"<Session with {len(self._connections.members())} workers>"

    def _repr_html_(self) -> str | None:
        from farhand._cluster import html

        return html.session(self._connections)

    def _catalogue(self) -> Catalogue:
        from farhand._cluster.catalogue import Catalogue  # which brings in meshes

        return Catalogue(self._connections)

    def _resolve(self, name: DeviceName) -> Device:
        return self._connections.resolve(name)

    def _links(self) -> list[Link]:
        return self._connections.links()

    def _add_backlog(self, backlog: Backlog) -> None:
        self._backlogs -= {old for old in self._backlogs.copy() if old.is_over}
        self._backlogs.add(backlog)

    def _finish(self, ending: Ending, patience: float) -> None:
        """Waits for the work that has lasting effects, and up to `patience` for the rest."""
        if ending is Ending.INTERRUPTED or self._connections.closed or os.getpid() != self._pid:
            return
        for backlog in self._backlogs.copy():
            backlog.is_awaited = True
            if ending is Ending.IN_ERROR:
                backlog.cancel()
            if not on_behalf_of.get():  # a scheduled call's callback would wait for itself
                backlog.wait()
        self._connections.finish(patience if ending is Ending.WELL else 0)

    def _lose_cluster(self, ending: Ending) -> None:
        """Prepares for the program to stop the workers that it started, with what is queued."""
        self._finish(ending, _EXIT_SECONDS)
        self._connections.write_off()

    def _close(self, ending: Ending, patience: float) -> None:
        if os.getpid() != self._pid or self._connections.closed:
            scope.forget(self)
            return
        seconds = _HURRIED_SECONDS
        try:
            is_hurried = ending is not Ending.WELL or patience < math.inf
            self._connections.announce_close(is_hurried=is_hurried)
            self._finish(ending, patience)
            error = self._take_unread()
            if ending is Ending.WELL:
                seconds = math.inf
        finally:
            # Elsewhere, so that Ctrl-C can neither leave it half done nor wait for it.
            wait = background.start(self._hang_up)
            self._connections.closed = True
            scope.forget(self)
            with contextlib.suppress(Empty):
                wait(time.monotonic() + seconds)
        if error is not None and ending is Ending.WELL:
            if isinstance(error, FarhandError):  # a scheduled call may raise any other, too
                error.args = (f"{_UNREAD}: {error}",)
            raise error
        _tell_of(error, ending)

    def _close_at_exit(self, ending: Ending) -> bool:
        """Tells whether all went well. It stays the default, so threads still at work hear why."""
        if os.getpid() != self._pid:
            return True
        try:
            self._finish(ending, _EXIT_SECONDS)
            error = None if self._connections.closed else self._take_unread()
        finally:
            self._hang_up()  # here, since Python may refuse a new thread
        _tell_of(error, ending)
        return error is None

    def _take_unread(self) -> BaseException | None:
        """Returns the earliest error that nobody has read, with a note on the rest."""
        errors = [e for b in self._backlogs.copy() for _, e in sorted(b.unread.copy().items())]
        for backlog in self._backlogs.copy():
            backlog.unread.clear()
        first = self._connections.take_unread() or (errors.pop(0) if errors else None)
        if first is not None and errors:
            first.add_note(f"Scheduled calls that also failed: {len(errors)}, as in {errors[0]!r}")
        return first

    def _hang_up(self) -> None:
        self._manager._leave_world()
        self._connections.close()
        if self._agent is not None:
            self._agent.close()
        self._last_of_all.close()
        # A thread that outlives Python keeps the program's globals, and so its files, unflushed.
        deadline = time.monotonic() + _THREADS_SECONDS
        for backlog in self._backlogs.copy():
            for thread in backlog.threads.copy():
                thread.join(max(0.0, deadline - time.monotonic()))
        self._exit_handler.cancel()


def _policy(name: str, policy: CopyPolicy) -> CopyPolicy:
    if policy not in get_args(CopyPolicy):
        raise InvalidArgumentError(f"{name} is one of {get_args(CopyPolicy)}, not {policy!r}")
    return policy


def _tell_of(error: BaseException | None, ending: Ending) -> None:
    """Shows an unread error where it can't be raised, or would hide the program's own."""
    if error is not None and ending is not Ending.INTERRUPTED:
        text = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        log.error("%s: %s", _UNREAD, text)
