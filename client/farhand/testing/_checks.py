"""What a test asserts: that something comes true, and that nothing is left behind."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from farhand._array.creation import zeros
from farhand._base import background
from farhand._cluster.session import Session
from farhand._remote.probe import choose_address
from farhand._tensor.variable import Variable
from farhand_coordination.members import Member
from farhand_core.errors import FarhandError
from farhand_core.names import DeviceName
from farhand_core.net.transport import Dialer
from farhand_protos.v1.insight_pb2 import InspectRequest, TensorReport
from farhand_protos.v1.worker_pb2_grpc import WorkerStub

Value = TypeVar("Value")

_POLL_SECONDS = 0.01
_ANSWER_SECONDS = 60.0


def wait_until(
    predicate: Callable[[], Value | None],
    timeout: float = 20.0,
    explain: Callable[[], object] | None = None,
) -> Value:
    """Returns the first true value of `predicate()`, or fails with what `explain()` says."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        if time.monotonic() >= deadline:
            raise AssertionError(f"after {timeout} s: {explain() if explain else predicate}")
        time.sleep(_POLL_SECONDS)
    return value


def raise_unread(session: Session) -> None:
    """Waits for the work of a session that is still open, and raises any error that nobody read."""
    __tracebackhide__ = True
    if session._connections.closed:
        return
    try:
        session.sync()
    except FarhandError as error:
        error.add_note("The test ended without reading this error.")
        raise


@contextlib.contextmanager
def no_leaked_names(session: Session) -> Iterator[None]:
    """Fails if its block leaves a new shared variable or key in the cluster, and deletes those."""
    __tracebackhide__ = True
    before = _names(session)
    yield
    leaked = {name: delete for name, delete in _names(session).items() if name not in before}
    for delete in leaked.values():
        delete()
    if leaked:
        raise AssertionError(f"the test left behind {', '.join(leaked)}")


def _names(session: Session) -> dict[str, Callable[[], None]]:
    """Returns what outlasts a session, each with the way to delete it."""
    names: dict[str, Callable[[], None]] = {}
    if agent := session.manager.coordination_agent:
        agent.task_states()
        names |= {f"the key {key!r}": functools.partial(agent.delete, key) for key in agent.list()}
    for member in session._connections.members().values():
        ask = functools.partial(_shared_variables, member, session._connections.dialer)
        for found in background.start(ask)() if member.alive else ():
            name = f"the shared variable {found.shared_name!r} on {member.task}"
            names[name] = functools.partial(_delete_variable, session, member, found)
    return names


def _shared_variables(member: Member, dialer: Dialer) -> list[TensorReport]:
    address = choose_address(member, dialer)
    with dialer.channel(address) as channel:
        report = WorkerStub(channel).Inspect(
            InspectRequest(names=True), metadata=dialer.metadata(address), timeout=_ANSWER_SECONDS
        )
    return list(report.names)


def _delete_variable(session: Session, member: Member, found: TensorReport) -> None:
    device = session._resolve(DeviceName.parse(str(member.task)))
    placeholder = zeros(tuple(found.shape), dtype=found.dtype, device=device)
    Variable(placeholder, shared_name=found.shared_name, device=device).delete()
