"""`Scheduler`: a queue of calls, and a thread for each worker that takes from it."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass
from queue import Empty
from typing import Any, Self

from farhand._base import background
from farhand._base.call_sites import call_site, on_behalf_of
from farhand._base.ending import Ending
from farhand._cluster.backlog import Backlog, Outcome
from farhand._cluster.session import Session
from farhand._functions.function import Function, function
from farhand._functions.graph_function import GraphFunction
from farhand._runtime import scope
from farhand._scheduling.calls import PerWorker, Runner, frozen
from farhand_coordination.calls import deadline_after
from farhand_core.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    FarhandError,
    InvalidArgumentError,
    InvalidTypeError,
    WorkerLostError,
)
from farhand_core.mutexes import RLock
from farhand_core.names import TaskName, check_job
from farhand_core.net.transport import check_seconds

_LOOK_SECONDS = 0.1  # between looks at the session's own list of members
_REDIAL_SECONDS = 1.0
_LAST_SECONDS = 2.0  # for which a closing session waits for a job that it has never heard of
_MAX_FUNCTIONS = 64


@dataclass(eq=False)
class _Call:
    number: int
    function: Callable[..., Any]
    arguments: Any
    future: Future[Any]
    site: int
    losses: int = 0


class Scheduler:
    """Runs traced functions on whichever worker of a job is free. Each takes effect once.

    It uses the default session, and workers that join it later get work too. Leaving its `with`
    block, or closing the session, waits for every call unless an error is the reason.

    Args:
        job: The tasks that run calls. Keep variables on others, such as the job "ps".
        retries: How often a call that has updated nothing starts again, after a loss that is final.
        worker_timeout: For how many seconds calls wait while the job has no worker at all.

    Attributes:
        reruns: How many times a call has been queued again because its worker was lost.
    """

    def __init__(
        self, job: str = "worker", *, retries: int = 5, worker_timeout: float = 300.0
    ) -> None:
        session = scope.default_session()
        if not isinstance(session, Session):
            raise FailedPreconditionError("a scheduler needs a session: call farhand.connect first")
        if type(retries) is not int or retries < 0:
            raise InvalidArgumentError(f"retries is a count of 0 or more, not {retries!r}")
        self.reruns = 0
        self._job = check_job(job)
        self._retries = retries
        self._worker_timeout = check_seconds("worker_timeout", worker_timeout)
        self._connections = session._connections
        self._traced = functools.lru_cache(_MAX_FUNCTIONS)(function)
        self._numbers = itertools.count()
        # Users' threads hold this only in `with` blocks and never wait on it, because of Ctrl-C.
        self._lock = RLock()
        self._queued = threading.Condition(self._lock)
        self._queue: collections.deque[_Call] = collections.deque()
        self._backlog = Backlog()
        self._first_error: tuple[int, BaseException] | None = None
        self._next_dial: dict[TaskName, float] = {}  # infinite while a thread serves the task
        self._working: set[TaskName] = set()
        self._last_trouble = ""
        session._add_backlog(self._backlog)
        background.spawn(self._supervise, "farhand-scheduler")

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Queues `fn(*args, **kwargs)`. Returns a future of its results, as NumPy arrays.

        A plain Python function is traced first, as by `farhand.function`.
        """
        if not callable(fn):
            raise InvalidTypeError(f"submit: needs a function, not a {type(fn).__name__}")
        if not isinstance(fn, Hashable):
            raise InvalidTypeError(
                f"submit: a {type(fn).__name__} is unhashable, so its traces can't be kept. "
                "Wrap it once in farhand.function, and submit that"
            )
        traced = fn if isinstance(fn, Function | GraphFunction) else self._traced(fn)
        number = next(self._numbers)
        future = Outcome(self._backlog, number)
        call = _Call(number, traced, frozen((args, kwargs)), future, call_site(0))
        self._connections.check_open()
        # A cancelled call may stay in the queue for long, and `join` shouldn't wait for it.
        future.add_done_callback(self._on_done)
        with self._lock:
            if self._backlog.is_closed:
                raise FailedPreconditionError("the scheduler is closed")
            self._queue.append(call)
            self._backlog.add(future)
            self._queued.notify()
        return future

    def per_worker(self, make: Callable[[int], Any]) -> PerWorker:
        """Returns an argument for `submit` that stands for a value of the running worker's own.

        `make(task_number)` runs in a worker's device scope when a call there first needs it, and
        again after a loss that is final. If it returns an iterator, each call gets the next item,
        and a new iterator skips those that were used.
        """
        if not callable(make):
            raise InvalidTypeError(f"per_worker: needs a function, not a {type(make).__name__}")
        return PerWorker(make)

    def workers(self) -> list[str]:
        """Returns the tasks that take calls now."""
        return [str(task) for task in sorted(self._working.copy())]

    def join(self, *, timeout: float | None = None) -> None:
        """Waits for every call. Raises the error of the first that failed since the last `join`."""
        try:
            self._backlog.wait(deadline_after(timeout))
        except Empty:
            raise DeadlineExceededError(f"{len(self._backlog)} calls are unfinished") from None
        with self._lock:
            first, self._first_error = self._first_error, None
            self._backlog.unread.clear()
        if first is not None:
            raise first[1]

    def close(self) -> None:
        """Cancels the calls that have not started, and returns. Those that are running finish."""
        with self._lock:
            self._backlog.is_closed = True
            calls = self._take_all()  # before a thread that sees the end can take or fail one
            self._queued.notify_all()
        for call in calls:
            if call.future.cancel():
                call.future.set_running_or_notify_cancel()
            else:
                self._fail(call, FailedPreconditionError("the scheduler closed before a rerun"))
                call.future.exception()  # the program asked for this, so it is no news

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object = None, *details: object
    ) -> None:
        try:
            if Ending.of_block(kind, error) is Ending.WELL:
                self.join()
        finally:
            self.close()

    def __repr__(self) -> str:
        return f"<Scheduler with {len(self._working)} workers and {len(self._backlog)} calls>"

    def _supervise(self) -> None:
        self._backlog.threads.add(threading.current_thread())
        why = "the session is closed"
        try:
            self._keep_workers_busy()
        except RuntimeError as error:  # Python refuses another thread
            why = f"the scheduler has stopped: {error}"
        with self._lock:
            self._backlog.is_closed = True
        self._fail_all(functools.partial(FailedPreconditionError, why))

    def _keep_workers_busy(self) -> None:
        """Gives each worker a thread, and fails the calls that none will ever take."""
        waiting_since = time.monotonic()
        while not self._backlog.is_closed and not self._connections.closed:
            now = time.monotonic()
            members = [m for m in self._connections.members().items() if m[0].job == self._job]
            for task, member in members:
                if member.alive and self._next_dial.get(task, 0) <= now:
                    self._next_dial[task] = math.inf
                    background.spawn(functools.partial(self._serve, task), "farhand-scheduler")
            if self._working or not self._queue:
                waiting_since = now
            elif now - waiting_since > self._worker_timeout:
                why = f"the job {self._job!r} has had no worker for {self._worker_timeout:g} s"
                self._fail_all(functools.partial(WorkerLostError, why + self._last_trouble))
            elif self._backlog.is_awaited and not members and now - waiting_since > _LAST_SECONDS:
                why = f"the session is closed, and the job {self._job!r} never had a worker"
                self._fail_all(functools.partial(FailedPreconditionError, why))
            time.sleep(_LOOK_SECONDS)

    def _serve(self, task: TaskName) -> None:
        self._backlog.threads.add(threading.current_thread())
        scope.adopt(self._connections.owner)
        try:
            runner = Runner(self._connections.devices(task)[0])
            self._working.add(task)
            while not self._backlog.is_closed and not runner.device._retired:
                if call := self._take(runner):
                    self._run(call, runner, task)
                    del call  # and its arguments, while this waits for another
        except FarhandError as error:  # the next dial may find it again
            self._last_trouble = f". The last trouble: {error}"
        finally:
            self._working.discard(task)
            self._backlog.threads.discard(threading.current_thread())
            self._next_dial[task] = time.monotonic() + _REDIAL_SECONDS

    def _take(self, runner: Runner) -> _Call | None:
        with self._lock:
            if not self._queue:
                self._queued.wait(_LOOK_SECONDS)
            if not self._queue or runner.device._retired:
                return None
            call = self._queue.popleft()
        return call if self._begin(call) else None

    def _begin(self, call: _Call) -> bool:
        """Tells whether a call that has left the queue is still wanted."""
        return call.losses > 0 or call.future.set_running_or_notify_cancel()

    def _run(self, call: _Call, runner: Runner, task: TaskName) -> None:
        on_behalf_of.set(call.site)
        try:
            results = runner.run(call.function, call.arguments)
        except BaseException as error:  # even `sys.exit()` in a `make` has to end its call
            if not (isinstance(error, WorkerLostError) and error.task == str(task)):
                self._fail(call, error)
                return
            if runner.has_updated:
                error.add_note("The call may have updated variables, so it is not run again.")
                self._fail(call, error)
            elif not self._requeue(call):
                error.add_note(f"The call has lost {call.losses} workers, and is given up.")
                self._fail(call, error)
            # Even if only a ps has lost it, the worker steps back so that another takes the call.
            raise WorkerLostError(str(error)) from None
        else:
            call.future.set_result(results)
            self._backlog.discard(call.future)

    def _requeue(self, call: _Call) -> bool:
        call.losses += 1
        with self._lock:
            if call.losses > self._retries or self._backlog.is_closed:
                return False
            self.reruns += 1
            self._queue.appendleft(call)
            self._queued.notify()
        return True

    def _take_all(self) -> list[_Call]:
        with self._lock:
            calls, self._queue = list(self._queue), collections.deque()
        return calls

    def _fail_all(self, make_error: Callable[[], Exception]) -> None:
        for call in filter(self._begin, self._take_all()):
            self._fail(call, make_error())

    def _fail(self, call: _Call, error: BaseException) -> None:
        with self._lock:
            if self._first_error is None or call.number < self._first_error[0]:
                self._first_error = call.number, error
            self._backlog.unread[call.number] = error
        call.future.set_exception(error)
        self._backlog.discard(call.future)

    def _on_done(self, future: Future[Any]) -> None:
        if future.cancelled():
            self._backlog.discard(future)
