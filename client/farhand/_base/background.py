"""Blocking gRPC calls run on threads of their own.

A `KeyboardInterrupt` that lands inside grpcio's Python code can leave one of its locks held.
"""

from __future__ import annotations

import _thread
import contextlib
import contextvars
import functools
import math
import threading
import time
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from farhand._base.call_sites import as_if_at, call_site
from farhand_core.net.waits import Queue, awaited, get_within, wait_for

Item = TypeVar("Item")
Result = TypeVar("Result")


def start(work: Callable[[], Result]) -> Callable[..., Result]:
    """Starts `work`. Returns a function that waits for its result, or raises what it raised."""
    outcome: Queue[tuple[Any, Exception | None]] = Queue()

    def run() -> None:
        try:
            outcome.put((work(), None))
        except Exception as error:
            outcome.put((None, error))

    def wait(deadline: float = math.inf) -> Result:
        result, error = wait_for(outcome, deadline)
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    spawn(run, "farhand-background")
    return wait


def start_each(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Callable[[], Result]]:
    """Starts `work(item)` for all items at once, so that slow ones cost the time of one."""
    return [start(functools.partial(work, item)) for item in items]


async def on_thread(work: Callable[[], Result]) -> Result:
    """Awaits work that computes, or holds locks as it waits. Cancelling ends only the wait.

    The thread has the caller's scopes and line. It is none of the loop's few, which a slow file
    could take from every other request.
    """
    context, site = contextvars.copy_context(), call_site(0)
    result: Result = await awaited(start(lambda: context.run(as_if_at, site, work)))
    return result


def spawn(work: Callable[[], object], name: str) -> None:
    """Starts a daemon thread in one step. Ctrl-C within `Thread.start` can wedge the new thread."""
    _thread.start_new_thread(
        lambda: threading.Thread(target=work, name=name, daemon=True).start(), ()
    )


def arrives(news: SimpleQueue[None], seconds: float) -> bool:
    """Takes the next item, and tells whether there was one in time."""
    try:
        get_within(news, seconds)
    except Empty:
        return False
    return True


def pause(seconds: float) -> None:
    """Sleeps in a way that can be limited, or awaited."""
    with contextlib.suppress(Empty):
        wait_for(Queue[None](), time.monotonic() + seconds)


class Changes:
    """A condition variable with no lock for Ctrl-C to leave held."""

    def __init__(self) -> None:
        self._waiters: set[Queue[None]] = set()

    def wait_until(self, condition: Callable[[], object], deadline: float = math.inf) -> None:
        """Tests `condition` after each `announce`. Raises `queue.Empty` at the deadline."""
        news: Queue[None] = Queue()
        try:
            self._waiters.add(news)
            while not condition():
                wait_for(news, deadline)
        finally:
            self._waiters.discard(news)

    def announce(self) -> None:
        if self._waiters:
            for news in self._waiters.copy():
                news.put(None)
