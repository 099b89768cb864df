"""The one place where a user's thread waits, and so where a wait is limited, or awaited.

Code that waits here is safe against Ctrl-C at that point. A time limit and a cancelled coroutine
end a wait the same way, so the code needs to know of neither. To be awaited, it runs in a
greenlet, which hands control back to the event loop in place of blocking.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import queue
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from farhand_core.errors import DeadlineExceededError
from farhand_core.net.transport import check_seconds

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

Item = TypeVar("Item")
Result = TypeVar("Result")
Parameters = ParamSpec("Parameters")

_SIGNAL_POLL = 0.1
_WOKEN_AT_ONCE = 8

_limit = ContextVar("farhand_limit", default=math.inf)


class _Thread(threading.local):
    suspend: Callable[[tuple[Queue[Any], float]], None] | None = None  # while a greenlet runs
    usher: _Usher | None = None


_thread = _Thread()


class _Expired(BaseException):
    """Passes the handlers of errors on its way to `limited`, as Ctrl-C would."""


class Queue(queue.SimpleQueue, Generic[Item]):  # type: ignore[type-arg]
    """One that a coroutine can wait on too."""

    on_put: Callable[[], object] = bool

    def put(self, item: Item, block: bool = True, timeout: float | None = None) -> None:
        queue.SimpleQueue.put(self, item)
        self.on_put()


def get_within(items: queue.SimpleQueue[Item], seconds: float | None) -> Item:
    """Does what `items.get(timeout=seconds)` should, for the queue's only reader.

    Before Python 3.13, `get` first takes a lock that may be free, and then counts what is left of
    its time. If the thread was held up past the end, that is negative, which means for ever. A try
    without waiting leaves the lock taken.
    """
    try:
        return items.get_nowait()
    except queue.Empty:
        pass
    return items.get(timeout=seconds)


def wait_for(items: queue.SimpleQueue[Item], deadline: float = math.inf) -> Item:
    """Takes the next item. Unlike a bare `get`, this notices a signal that any thread caught.

    Raises `queue.Empty` once `time.monotonic()` passes `deadline`.
    """
    end, pause = min(deadline, _limit.get()), _SIGNAL_POLL
    while True:
        if _thread.suspend and isinstance(items, Queue):
            pause = 0.0
            if items.empty():
                _thread.suspend((items, end))
        try:
            return get_within(items, max(0.0, min(pause, end - time.monotonic())))
        except queue.Empty:
            if time.monotonic() >= deadline:
                raise
            if time.monotonic() >= end:
                raise _Expired from None
        if threading.get_ident() != threading.main_thread().ident:
            pause = 3600.0  # only the main thread runs signal handlers


@contextlib.contextmanager
def limited(seconds: float | None, what: str) -> Iterator[None]:
    """Has the waits of a `with` block raise once they have taken that long in all."""
    outer = _limit.get()
    own = math.inf if seconds is None else time.monotonic() + check_seconds("timeout", seconds)
    try:
        _limit.set(min(outer, own))
        yield
    except _Expired:
        if own > outer or seconds is None:
            raise
        raise DeadlineExceededError(f"{what} timed out after {seconds:g} s") from None
    finally:
        _limit.set(outer)


def is_awaited() -> bool:
    """Tells whether any other kind of wait would block an event loop."""
    return _thread.suspend is not None


async def awaited(work: Callable[[], Result]) -> Result:
    """Runs `work` on the event loop's thread, and lets the loop go on whenever it waits.

    Other coroutines run meanwhile, so it must hold no lock as it waits.
    """
    import greenlet  # which only asynchronous programs need

    runner = greenlet.greenlet(work)
    runner.gr_context = greenlet.getcurrent().gr_context
    step: Callable[[], Any] = runner.switch
    while True:
        runner.parent = caller = greenlet.getcurrent()
        outer, _thread.suspend = _thread.suspend, caller.switch
        try:
            outcome = step()
        finally:
            _thread.suspend, step = outer, runner.switch
        if runner.dead:
            return outcome  # type: ignore[no-any-return]
        try:
            await _filled(*outcome)
        except GeneratorExit:  # its loop is gone, and the greenlet goes with it
            raise
        except BaseException as error:
            step = functools.partial(runner.throw, error)


def twin(
    blocking: Callable[Parameters, Result],
    way: Callable[[Callable[[], Result]], Awaitable[Result]] = awaited,
) -> Callable[Parameters, Coroutine[Any, Any, Result]]:
    """Returns the coroutine function that does what `blocking` does."""

    @functools.wraps(blocking)
    async def run(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return await way(functools.partial(blocking, *args, **kwargs))

    run.__name__ += "_async"
    run.__qualname__ += "_async"
    run.__doc__ = f"Does what `{blocking.__name__}` does, without blocking the event loop."
    return run


class _Usher:
    """Wakes one event loop's coroutines from any thread, a few at each turn of the loop.

    A hundred answers that come at once thus cost one system call, and hold up no timer.
    """

    def __init__(self, loop: AbstractEventLoop) -> None:
        self.loop = loop
        self._due: collections.deque[Future[None]] = collections.deque()
        self._is_called = False

    def wake(self, sleep: Future[None]) -> None:
        self._due.append(sleep)
        if not self._is_called:
            self._is_called = True
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(self._admit)

    def _admit(self) -> None:
        for _ in range(min(len(self._due), _WOKEN_AT_ONCE)):
            if not (sleep := self._due.popleft()).done():
                sleep.set_result(None)
        self._is_called = False
        if self._due and not self._is_called:
            self._is_called = True
            self.loop.call_soon(self._admit)


async def _filled(items: Queue[Any], deadline: float) -> None:
    """Returns once there may be an item, or at the deadline."""
    import asyncio  # which the caller has loaded

    loop, usher = asyncio.get_running_loop(), _thread.usher
    if usher is None or usher.loop is not loop:
        usher = _thread.usher = _Usher(loop)
    wake = items.on_put = functools.partial(usher.wake, sleep := loop.create_future())
    timer = loop.call_later(deadline - time.monotonic(), wake) if deadline < math.inf else None
    try:
        if items.empty():
            await sleep
    finally:
        del items.on_put
        if timer:
            timer.cancel()
