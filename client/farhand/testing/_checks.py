"""What a test asserts: that something comes true, and that nothing is left behind."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from farhand._cluster.session import Session
from farhand._runtime import scope
from farhand_core.errors import FarhandError

Value = TypeVar("Value")

_POLL_SECONDS = 0.01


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
    """Fails if its block leaves new published data, shared variables or keys, and deletes them."""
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
    for task, name in session._catalogue().variables():
        delete = functools.partial(_delete_variable, session, task, name)
        names[f"the shared variable {name!r} on {task}"] = delete
    for name in session.published():
        names[f"the published data {name!r}"] = functools.partial(session.unpublish, name)
    return names


def _delete_variable(session: Session, task: str, name: str) -> None:
    with session.as_default(), scope.device(task):
        session.open(name).delete()
