"""Timing the client's work.

While a profile is on, a few methods are replaced by versions that time them. The methods thus
have no check of their own, and cost nothing more when no profile is on.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from farhand._base.call_sites import call_site
from farhand._base.ending import Ending
from farhand._cluster.session import Session
from farhand._remote.connections import Connection, Connections
from farhand._remote.device import RemoteDevice
from farhand._remote.link import Link
from farhand._runtime.local import LocalDevice
from farhand_coordination.agent import Agent
from farhand_core.memory.sizes import format_size
from farhand_core.ops.base.registry import OpDef
from farhand_core.timeline import OP, TRANSFER, clock

if TYPE_CHECKING:
    from farhand._profiling.recording import Recording

ISSUE = "issue"
"""The client's own time in sending an op to a worker."""

WAIT = "wait"

Method: TypeAlias = Callable[..., Any]


@contextlib.contextmanager
def attached(recording: Recording) -> Iterator[None]:
    probes = _Probes(recording)
    places: list[tuple[type, str, Method]] = [
        (LocalDevice, "_execute", functools.partial(probes.op, OP)),
        (RemoteDevice, "_execute", functools.partial(probes.op, ISSUE)),
        (RemoteDevice, "_upload", probes.upload),
        (RemoteDevice, "_download", probes.download),
        (RemoteDevice, "_copy_in", probes.copy),
        (RemoteDevice, "_describe", functools.partial(probes.wait, "result")),
        (Session, "sync", functools.partial(probes.wait, "sync")),
        (Session, "stats", functools.partial(probes.wait, "stats")),
        (Agent, "barrier", functools.partial(probes.wait, "barrier")),
        (Agent, "get", functools.partial(probes.wait, "key")),
        (Agent, "wait_for_all_tasks", functools.partial(probes.wait, "all tasks")),
        (Link, "attend", probes.attend),
        (Connections, "open", probes.open),
        (Session, "_close", probes.close),
    ]
    with contextlib.ExitStack() as restore:
        for owner, name, probe in places:
            method = vars(owner)[name]
            restore.callback(setattr, owner, name, method)
            setattr(owner, name, _through(probe, method))
        yield


def _through(probe: Method, method: Method) -> Method:
    @functools.wraps(method)
    def probed(*args: Any, **kwargs: Any) -> Any:
        return probe(method, *args, **kwargs)

    return probed


class _Probes:
    """Each method takes the one that it stands in for, and then that one's arguments."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def op(self, kind: str, execute: Method, device: Any, op: OpDef, *args: Any) -> Any:
        site, start = call_site(0), clock()
        results = execute(device, op, *args)
        last = (results[-1] if results else None) if isinstance(results, tuple) else results
        self._recording.timeline().add(kind, op.name, site, start, getattr(last, "id", 0), last)
        return results

    def upload(self, upload: Method, device: RemoteDevice, array: Any) -> Any:
        with self._span(TRANSFER, "upload", f"{format_size(array.nbytes)} to {device}"):
            return upload(device, array)

    def download(self, download: Method, device: RemoteDevice, handles: Sequence[Any]) -> Method:
        wait = download(device, handles)
        nbytes = sum(handle.spec.nbytes for handle in handles)

        def timed_wait() -> Any:
            with self._span(WAIT, "read", f"{format_size(nbytes)} from {device}"):
                return wait()

        return timed_wait

    def copy(self, copy_in: Method, device: RemoteDevice, handle: Any) -> Any:
        site, start = call_site(0), clock()
        copy = copy_in(device, handle)
        if handle.device._is_remote:  # or else it was an upload
            self._recording.timeline().add(ISSUE, "to_device", site, start, copy.id, copy)
        return copy

    def wait(self, name: str, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        with self._span(WAIT, name):
            return method(*args, **kwargs)

    def attend(self, attend: Method, link: Link) -> Any:
        if link.batches.has_room and not link._synchronous:
            return attend(link)
        with self._span(WAIT, "result" if link._synchronous else "backpressure", link.route.task):
            return attend(link)

    def open(self, open: Method, *args: Any, **kwargs: Any) -> Connection:
        connection: Connection = open(*args, **kwargs)
        self._recording.follow(connection.link)
        return connection

    def close(self, close: Method, session: Session, ending: Ending, patience: float) -> None:
        is_hurried = ending is not Ending.WELL or patience < math.inf
        try:
            with self._span(WAIT, "close"):
                self._recording.leave(session._connections, is_hurried=is_hurried)
        except BaseException:
            ending = Ending.INTERRUPTED  # whoever has pressed Ctrl-C doesn't want to wait again
            raise
        finally:
            close(session, ending, patience)

    @contextlib.contextmanager
    def _span(self, kind: str, name: str, detail: str = "") -> Iterator[None]:
        site, start = call_site(2), clock()  # past this generator, and contextlib's `__enter__`
        try:
            yield
        finally:
            self._recording.timeline().add(kind, name, site, start, detail=detail)
