"""The coordination agent: a process's handle on the members, keys and barriers of its cluster."""

from __future__ import annotations

import atexit
import math
import os
import signal as signals
import time
from collections.abc import Callable, Mapping
from queue import SimpleQueue
from typing import TYPE_CHECKING, Self

from farhand_coordination import members, values
from farhand_coordination.groups import Group, Tasks, spell_out
from farhand_coordination.limits import MAX_ERROR_BYTES, MAX_MEMBERS, MAX_WRITE_SECONDS
from farhand_coordination.link import Link, take
from farhand_coordination.members import Member, Members, TaskState
from farhand_coordination.values import Value
from farhand_coordination.watches import Watch, Watches
from farhand_core import errors
from farhand_core.addresses import Address
from farhand_core.cluster_spec import ClusterSpec
from farhand_core.errors import (
    AbortedError,
    DeadlineExceededError,
    FailedPreconditionError,
    FarhandError,
    InvalidArgumentError,
    InvalidTypeError,
    LimitExceededError,
)
from farhand_core.names import DeviceName, TaskName, check_job
from farhand_core.transport import Dialer, check_seconds
from farhand_protos.v1 import coordination_pb2 as pb

if TYPE_CHECKING:
    from farhand_coordination.preemption import Preemption

Call = pb.AgentCall

CALL_TIMEOUT = 60.0
"""The default, in seconds, for calls that wait only for the coordinator."""

WAIT_TIMEOUT = 600.0
"""The default, in seconds, for calls that wait for other tasks."""

# The coordinator times a barrier out, since it knows who is missing. This is its time to say so.
_VERDICT_SECONDS = 1.0

# How long closing waits for a coordinator or a callback that is stuck: as a rule, and after Ctrl-C.
_GOODBYE_SECONDS = 0.5
_HURRIED_SECONDS = 0.1

_POLL_SECONDS = 0.25


class Agent:
    """Talks to the coordinator at `target`: one `host:port`, or several joined by commas.

    With a `member`, the agent registers that task and keeps it alive. Without, it is an observer,
    which can use keys and watch. It reconnects by itself, and each call takes effect exactly once
    however often that happens. Any thread may use it.

    `on_superseded` is called if a newer process registers as the same task. The agent has then
    stopped for good.
    """

    def __init__(
        self,
        target: str,
        dialer: Dialer,
        *,
        member: Member | None = None,
        on_superseded: Callable[[], object] | None = None,
    ) -> None:
        self._member = member
        self._pid = os.getpid()
        self._on_superseded = on_superseded
        self._sleepers: set[SimpleQueue[bool]] = set()
        self._preemption: Preemption | None = None
        self._link = Link(
            target,
            dialer,
            members.to_proto(member) if member else None,
            on_change=self._changed,
            on_superseded=self._superseded,
        )
        self._watches = Watches(self._link.view.members)

    # Life

    def start(self, timeout: float | None = CALL_TIMEOUT) -> None:
        """Waits for the first connection. If that fails, the agent is closed."""
        self._check_process()
        deadline = _deadline(timeout)
        self._link.check_unstarted()
        atexit.register(self.close)
        try:
            self._link.start(deadline)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Leaves the cluster. Calls that are still waiting raise `CancelledError`."""
        self._close(_GOODBYE_SECONDS)

    def _close(self, patience: float) -> None:
        if os.getpid() != self._pid:
            return
        self._link.close(patience)
        if self._preemption is not None:
            self._preemption._retire()
        self._watches.close(patience)
        atexit.unregister(self.close)

    def shutdown(self, *, timeout: float | None = WAIT_TIMEOUT, tasks: Tasks | None = None) -> None:
        """Waits for `tasks` to call this too, as at a barrier, then closes whatever the outcome."""
        arrive = Call.Arrive(purpose=Call.Arrive.SHUTDOWN, tasks=_names(tasks))
        with self:
            self._meet(arrive, timeout, "the shutdown barrier")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._close(_HURRIED_SECONDS if kind is KeyboardInterrupt else _GOODBYE_SECONDS)

    @property
    def task(self) -> TaskName | None:
        """This process's name in the cluster, or `None` for an observer."""
        return self._member.task if self._member else None

    @property
    def heartbeat_timeout(self) -> float:
        """The coordinator's, once the agent has started."""
        return self._link.heartbeat_timeout

    @property
    def _address(self) -> Address:
        """A coordinator's, which tells on what network the cluster is."""
        return self._link.addresses[0]

    # Members

    def members(self) -> Members:
        """Returns the members as last heard, without waiting. It works during an outage too."""
        self._check_process()
        return self._link.view.members()

    def task_states(
        self, tasks: Tasks | None = None, *, timeout: float | None = CALL_TIMEOUT
    ) -> Members:
        """Asks the coordinator for every task that it knows, or for those among `tasks`."""
        group = None if tasks is None else Group.of(tasks)
        self._call(Call(sync=Call.Sync()), timeout, "task_states")
        return _among(self.members(), group)

    def watch(self, callback: Callable[[Members], object]) -> Watch:
        """Calls `callback` with all the members after each change, on a thread of the agent's."""
        self._check_process()
        self._link.check_open()
        if not callable(callback):
            raise InvalidTypeError(f"watch needs a function of the members, not {callback!r}")
        return self._watches.add(callback)

    def wait_for_all_tasks(
        self,
        tasks: Tasks | ClusterSpec | Mapping[str, int] | None = None,
        *,
        timeout: float | None = WAIT_TIMEOUT,
    ) -> Members:
        """Waits until `tasks` are all alive, and returns them. They needn't call anything.

        `tasks` is names, a spec, or counts such as `{"worker": 4}`. By default it is the spec
        that the coordinator was given, or else every task that it knows and that hasn't left.
        """
        deadline = _deadline(timeout)
        group = None if tasks is None else Group.of(_listed(tasks))
        # A coordinator that has restarted says which members it knows only from its store.
        unseen = self._call(Call(sync=Call.Sync()), timeout, "wait_for_all_tasks").members
        before = self.members()
        group = group or Group.of(self._link.expected_tasks or "/")
        changes: SimpleQueue[bool] = SimpleQueue()
        try:
            self._sleepers.add(changes)
            while True:
                self._link.check_open(waiting=True)
                found = _among(self.members(), group)
                _raise_new_failure(found, before)
                missing = _missing(found, group, {member.incarnation for member in unseen})
                if not missing:
                    return _alive(found)
                if time.monotonic() >= deadline:
                    raise self._timed_out(
                        "wait_for_all_tasks", timeout, f"still missing: {spell_out(missing)}"
                    )
                # The return of an unseen member is no change, so it has to be asked about.
                pause = _POLL_SECONDS if unseen else math.inf
                take(changes, min(deadline, time.monotonic() + pause))
                if unseen and (news := self._link.call(Call(sync=Call.Sync()), deadline, 0.0)):
                    unseen = news.members
        finally:
            self._sleepers.discard(changes)

    def alive_tasks(
        self, tasks: Tasks | None = None, *, timeout: float | None = WAIT_TIMEOUT
    ) -> Members:
        """Waits until every live one of `tasks` has asked, and gives them all the same answer.

        `tasks` defaults as for `barrier`. A caller that is not among them, such as an observer,
        has nobody to agree with, and gets those that are alive now.
        """
        names = _names(tasks)
        if self.task is None or (names and not Group.of(names).includes(self.task)):
            return _alive(self.task_states(names or None, timeout=timeout))
        arrive = Call.Arrive(purpose=Call.Arrive.ALIVE_TASKS, tasks=names)
        survivors = map(members.from_proto, self._meet(arrive, timeout, "alive_tasks").members)
        return Members({member.task: member for member in survivors})

    def report_error(
        self, error: BaseException | str, *, timeout: float | None = CALL_TIMEOUT
    ) -> None:
        """Marks this task as failed. The others see why, and barriers that need it fail."""
        if isinstance(error, str):
            error = AbortedError(error)
        elif not isinstance(error, BaseException):
            raise InvalidTypeError(f"report_error takes an exception or a message, not {error!r}")
        elif not isinstance(error, FarhandError):
            error = AbortedError(f"{type(error).__name__}: {error}")
        report = errors.to_proto(error)
        report.message = report.message[:MAX_ERROR_BYTES]
        self._call(Call(report_error=report), timeout, "report_error")
        self._link.register_with(pb.Member(error=report))

    # Barriers

    def barrier(
        self, name: str, *, timeout: float | None = WAIT_TIMEOUT, tasks: Tasks | None = None
    ) -> None:
        """Waits until all of `tasks` have called this with the same name. Names can be reused.

        A whole name is waited for even if it hasn't registered yet; a partial one stands for the
        tasks that have. The default is this task's job, and every task that runs no server.

        Raises:
            DeadlineExceededError: A waiter's time ran out. It names the tasks that were missing.
            WorkerLostError: One of the tasks died, restarted or left.
            AbortedError: One of the tasks reported an error.
            CancelledError: Someone called `cancel_barrier`.
        """
        arrive = Call.Arrive(name=values.check_name(name, "barrier name"), tasks=_names(tasks))
        self._meet(arrive, timeout, f"the barrier {name!r}")

    def cancel_barrier(self, name: str, *, timeout: float | None = CALL_TIMEOUT) -> None:
        """Fails a barrier's current round, for those that wait and those yet to arrive."""
        cancel = Call.CancelBarrier(name=values.check_name(name, "barrier name"))
        self._write(Call(cancel_barrier=cancel), timeout, f"cancel_barrier({name!r})")

    def preemption(
        self,
        *,
        tasks: Tasks | None = None,
        signal: int | None = signals.SIGTERM,
        timeout: float | None = 180.0,
    ) -> Preemption:
        """Prepares `tasks` to agree on a step at which to save, when any of them gets `signal`.

        `tasks` defaults as for `barrier`, and each of them must call this. `timeout` bounds the
        agreement. With `signal=None`, notice is given only by `Preemption.notify`. A second
        call replaces the first.
        """
        from farhand_coordination.preemption import Preemption

        names = _names(tasks)
        _deadline(timeout)
        if self.task is None:
            raise FailedPreconditionError(
                "only a task can be preempted: connect with a name, such as "
                "task='/job:client/task:0'"
            )
        group = Group.of(names) if names else Group.around(self.task.job)
        if not group.includes(self.task):
            raise InvalidArgumentError(f"{self.task} is not among {spell_out(names)}")

        def announce() -> None:
            self._call(Call(report_preemption=Call.ReportPreemption()), timeout, "preemption")
            self._link.register_with(pb.Member(preempted=True))

        def highest(step: int) -> int:
            arrive = Call.Arrive(purpose=Call.Arrive.PREEMPTION, tasks=names, step=step)
            return self._meet(arrive, timeout, "preemption").value.integer

        self._check_process()
        self._link.check_open()
        if self._preemption is not None:
            self._preemption._retire()
        self._preemption = Preemption(self, group, signal, announce=announce, highest=highest)
        return self._preemption

    # Keys

    def put(
        self,
        key: str,
        value: Value,
        *,
        overwrite: bool = False,
        timeout: float | None = CALL_TIMEOUT,
    ) -> None:
        """Stores bytes, a string or an integer. A key that exists needs `overwrite=True`."""
        put = Call.Put(
            key=values.check_key(key), value=values.to_proto(value), overwrite=bool(overwrite)
        )
        values.check_size(key, put.value)
        self._write(Call(put=put), timeout, f"put({key!r})")

    def get(self, key: str, *, timeout: float | None = WAIT_TIMEOUT) -> Value:
        """Waits until `key` exists, and returns its value as the type that was stored."""
        get = Call.Get(key=values.check_key(key), wait=True)
        result = self._call(Call(get=get), timeout, f"get({key!r})", "nobody has put that key")
        return values.from_proto(result.value)

    def try_get(self, key: str, *, timeout: float | None = CALL_TIMEOUT) -> Value | None:
        """Returns the value of `key`, or `None` if there is none."""
        get = Call.Get(key=values.check_key(key))
        result = self._call(Call(get=get), timeout, f"try_get({key!r})")
        return values.from_proto(result.value) if result.HasField("value") else None

    def list(self, prefix: str = "", *, timeout: float | None = CALL_TIMEOUT) -> dict[str, Value]:
        """Returns every key under `prefix/`, at any depth, sorted and with its value."""
        request = Call(list=Call.List(prefix=values.check_prefix(prefix)))
        entries = self._call(request, timeout, f"list({prefix!r})").entries
        return {key: values.from_proto(entries[key]) for key in sorted(entries)}

    def delete(self, key: str, *, timeout: float | None = CALL_TIMEOUT) -> None:
        """Removes `key` and every key under it, if there are any."""
        request = Call(delete=Call.Delete(key=values.check_key(key)))
        self._write(request, timeout, f"delete({key!r})")

    def increment(self, key: str, amount: int = 1, *, timeout: float | None = CALL_TIMEOUT) -> int:
        """Adds to the integer at `key`, which starts at 0, and returns the sum. It is atomic."""
        increment = Call.Increment(
            key=values.check_key(key), amount=values.check_integer(amount, "the amount")
        )
        return self._write(Call(increment=increment), timeout, f"increment({key!r})").value.integer

    def __repr__(self) -> str:
        return f"<Agent of {self.task or 'an observer'}>"

    def _meet(self, arrive: Call.Arrive, timeout: float | None, what: str) -> pb.CallResult:
        if timeout is not None:
            arrive.timeout = check_seconds("timeout", timeout)
        return self._call(Call(arrive=arrive), timeout, what, grace=_VERDICT_SECONDS)

    def _write(self, request: Call, timeout: float | None, what: str) -> pb.CallResult:
        # A write must not be repeated for longer than the coordinator keeps its receipt.
        timeout = MAX_WRITE_SECONDS if timeout is None else check_seconds("timeout", timeout)
        if timeout > MAX_WRITE_SECONDS:
            raise LimitExceededError(
                f"{what} can wait {MAX_WRITE_SECONDS} s at most, not {timeout}"
            )
        return self._call(request, timeout, f"{what}, which may or may not have taken effect,")

    def _call(
        self,
        request: Call,
        timeout: float | None,
        what: str,
        why: str = "the coordinator didn't answer",
        *,
        grace: float = 0.0,
    ) -> pb.CallResult:
        self._check_process()
        result = self._link.call(request, _deadline(timeout), grace)
        if result is None:
            raise self._timed_out(what, timeout, why)
        return result

    def _timed_out(self, what: str, timeout: float | None, why: str) -> FarhandError:
        return DeadlineExceededError(
            f"{what} timed out after {timeout:g} s; {self._link.outage() or why}"
        )

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise FailedPreconditionError(
                f"this coordination agent belongs to process {self._pid}, and can't be used after "
                "a fork. Start the child with the 'spawn' method, and connect there"
            )

    def _changed(self) -> None:
        for sleeper in self._sleepers.copy():
            sleeper.put(True)
        self._watches.announce()

    def _superseded(self) -> None:
        if self._on_superseded is not None:
            self._watches.run(self._on_superseded)


def _deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + check_seconds("timeout", timeout)


def _names(tasks: Tasks | None) -> list[str]:
    return [] if tasks is None else Group.of(tasks).names()


def _listed(tasks: Tasks | ClusterSpec | Mapping[str, int]) -> Tasks:
    if isinstance(tasks, ClusterSpec):
        return tasks.tasks
    if not isinstance(tasks, Mapping) or all(isinstance(key, TaskName) for key in tasks):
        return tasks
    names = []
    for job, count in tasks.items():
        if not 0 <= values.check_integer(count, f"the count of {job!r} tasks") <= MAX_MEMBERS:
            raise InvalidArgumentError(f"{job!r} can have 0 to {MAX_MEMBERS} tasks, not {count}")
        names += [TaskName(check_job(job), 0, index) for index in range(count)]
    return names


def _among(known: Members, group: Group | None) -> Members:
    return Members({t: member for t, member in known.items() if group is None or group.includes(t)})


def _alive(known: Members) -> Members:
    return Members({task: member for task, member in known.items() if member.alive})


def _missing(found: Members, group: Group, unseen: set[int]) -> list[str]:
    """Returns the tasks to wait for. A partial name needs a task, and all that haven't left."""
    alive = {task for task, member in _alive(found).items() if member.incarnation not in unseen}
    wanted = group.named | {t for t, member in found.items() if member.state is not TaskState.LEFT}
    unmatched = [p for p in group.patterns if not any(map(p.matches_task, wanted))]
    return [*map(str, sorted(wanted - alive)), *sorted(map(_any_task_of, unmatched))]


def _any_task_of(pattern: DeviceName) -> str:
    return f"any task of {str(pattern) or 'the cluster'}"


def _raise_new_failure(found: Members, before: Members) -> None:
    """Raises an error that was reported during a wait. An older one may be mended by a restart."""
    for task, member in found.items():
        if member.state is TaskState.FAILED and member != before.get(task):
            raise AbortedError(f"{task} reported an error: {member.error}", task=str(task))
