"""The coordination agent: a process's handle on the members, keys and barriers of its cluster."""

from __future__ import annotations

import atexit
import math
import signal as signals
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Self

from farhand_coordination import members, values
from farhand_coordination.calls import Call, Caller, DefaultTimeout
from farhand_coordination.claims import Claim
from farhand_coordination.groups import Group, Tasks, spell_out
from farhand_coordination.limits import MAX_ERROR_BYTES
from farhand_coordination.link import Link
from farhand_coordination.members import Member, Members
from farhand_coordination.roll_call import RollCall
from farhand_coordination.values import Value
from farhand_coordination.watches import Watch, Watches
from farhand_core import errors
from farhand_core.cluster.spec import ClusterSpec
from farhand_core.names import TaskName
from farhand_core.net.addresses import Address
from farhand_core.net.transport import Dialer, check_seconds
from farhand_core.net.waits import twin
from farhand_core.timeline import WAIT, Stopwatch
from farhand_protos.v1 import coordination_pb2 as pb

if TYPE_CHECKING:
    from farhand_coordination.preemption import Preemption

CALL_TIMEOUT: float = DefaultTimeout(60)
"""The default, in seconds, for calls that wait only for the coordinator."""

WAIT_TIMEOUT: float = DefaultTimeout(600)
"""The default, in seconds, for calls that wait for other tasks."""

# How long closing waits for a coordinator or a callback that is stuck: as a rule, and after Ctrl-C.
_GOODBYE_SECONDS = 0.5
_HURRIED_SECONDS = 0.1


class Agent:
    """This process's handle on the members, keys and barriers of its cluster.

    It reconnects by itself, and each call takes effect exactly once however often that happens.
    Any thread may use it.
    """

    def __init__(
        self,
        target: str,
        dialer: Dialer,
        *,
        member: Member | None = None,
        claim: Claim | None = None,
        on_superseded: Callable[[], object] | None = None,
        on_refusal: Callable[[str | None], object] = bool,
    ) -> None:
        """Prepares an agent, which `_start` connects.

        Args:
            target: The coordinator's `host:port`, or several joined by commas.
            member: The task to register and keep alive. Without one, it is an observer.
            claim: How it asks for that name, if another might do.
            on_superseded: Called if a newer process registers as the same task. The agent has
                then stopped for good.
            on_refusal: Called with the reason if, after it has joined, the coordinator turns it
                away. It keeps trying, and calls this with `None` if it is let back in.
        """
        self._on_superseded = on_superseded
        self._preemption: Preemption | None = None
        self._link = Link(
            target,
            dialer,
            members.to_proto(member) if member else None,
            claim or Claim(),
            on_change=self._changed,
            on_superseded=self._superseded,
            on_refusal=on_refusal,
        )
        self._caller = Caller(self._link)
        self._roll_call = RollCall(self._caller)
        self._watches = Watches(self._link.view.members)

    # Life

    def _start(self, timeout: float | None = CALL_TIMEOUT) -> None:
        """Waits for the first connection. If that fails, the agent is closed."""
        self._caller.check_process()
        seconds = math.inf if timeout is None else check_seconds("timeout", timeout)
        self._link.check_unstarted()
        atexit.register(self.close)
        try:
            self._link.start(seconds)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Leaves the cluster. Calls that are still waiting raise `CancelledError`."""
        self._close(_GOODBYE_SECONDS)

    def _close(self, patience: float) -> None:
        if self._caller.is_forked:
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
            self._caller.meet(arrive, timeout, "the shutdown barrier")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._close(_HURRIED_SECONDS if kind is KeyboardInterrupt else _GOODBYE_SECONDS)

    @property
    def task(self) -> TaskName | None:
        """This process's name in the cluster, or `None` for an observer."""
        return self._link.task

    @property
    def heartbeat_timeout(self) -> float:
        """For how many seconds a task may be silent before the coordinator takes it for lost."""
        return self._link.heartbeat_timeout

    @property
    def _address(self) -> Address:
        """A coordinator's, which tells on what network the cluster is."""
        return self._link.addresses[0]

    # Members

    def members(self) -> Members:
        """Returns the members as last heard, without waiting. It works during an outage too."""
        self._caller.check_process()
        return self._link.view.members()

    def task_states(
        self, tasks: Tasks | None = None, *, timeout: float | None = CALL_TIMEOUT
    ) -> Members:
        """Asks the coordinator for every task that it knows, or for those among `tasks`."""
        group = Group.of("/" if tasks is None else tasks)
        self._caller.ask(Call(sync=Call.Sync()), timeout, "task_states")
        return members.among(self.members(), group)

    def watch(self, callback: Callable[[Members], object]) -> Watch:
        """Calls `callback` with all the members after each change, on a thread of the agent's."""
        self._caller.check_process()
        self._link.check_open()
        if not callable(callback):
            raise errors.InvalidTypeError(
                f"watch needs a function of the members, not {callback!r}"
            )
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
        with Stopwatch(WAIT, "all tasks"):
            return self._roll_call.wait(tasks, timeout)

    def alive_tasks(
        self, tasks: Tasks | None = None, *, timeout: float | None = WAIT_TIMEOUT
    ) -> Members:
        """Waits until every live one of `tasks` has asked, and gives them all the same answer.

        `tasks` defaults as for `barrier`. A caller that is not among them, such as an observer,
        has nobody to agree with, and gets those that are alive now.
        """
        names = _names(tasks)
        if self.task is None or (names and not Group.of(names).includes(self.task)):
            return members.alive(self.task_states(names or None, timeout=timeout))
        arrive = Call.Arrive(purpose=Call.Arrive.ALIVE_TASKS, tasks=names)
        result = self._caller.meet(arrive, timeout, "alive_tasks")
        survivors = map(members.from_proto, result.members)
        return Members({member.task: member for member in survivors})

    def report_error(
        self, error: BaseException | str, *, timeout: float | None = CALL_TIMEOUT
    ) -> None:
        """Marks this task as failed. The others see why, and barriers that need it fail."""
        if isinstance(error, str):
            error = errors.AbortedError(error)
        elif not isinstance(error, BaseException):
            raise errors.InvalidTypeError(
                f"report_error takes an exception or a message, not {error!r}"
            )
        elif not isinstance(error, errors.FarhandError):
            error = errors.AbortedError(f"{type(error).__name__}: {error}")
        report = errors.to_proto(error)
        report.message = report.message[:MAX_ERROR_BYTES]
        self._caller.ask(Call(report_error=report), timeout, "report_error")
        self._link.register_with(pb.Member(error=report))

    # Barriers

    def barrier(
        self, name: str, *, timeout: float | None = WAIT_TIMEOUT, tasks: Tasks | None = None
    ) -> None:
        """Waits until all of `tasks` have called this with the same name. Names can be reused.

        A whole name is waited for even if it hasn't registered yet; a partial one stands for the
        tasks that have. The default is this task's job, and every task that runs no server.
        The ranks of a `farhand run` or an `srun` are waited for even before they register.

        Raises:
            DeadlineExceededError: A waiter's time ran out. It names the tasks that were missing.
            WorkerLostError: One of the tasks died, restarted or left.
            AbortedError: One of the tasks reported an error.
            CancelledError: Someone called `cancel_barrier`.
        """
        arrive = Call.Arrive(name=values.check_name(name, "barrier name"), tasks=_names(tasks))
        with Stopwatch(WAIT, "barrier"):
            self._caller.meet(arrive, timeout, f"the barrier {name!r}")

    def cancel_barrier(self, name: str, *, timeout: float | None = CALL_TIMEOUT) -> None:
        """Fails a barrier's current round, for those that wait and those yet to arrive."""
        cancel = Call.CancelBarrier(name=values.check_name(name, "barrier name"))
        self._caller.write(Call(cancel_barrier=cancel), timeout, f"cancel_barrier({name!r})")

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
        from farhand_coordination.preemption import Preemption  # which no worker needs

        names = _names(tasks)
        if timeout is not None:
            check_seconds("timeout", timeout)
        if self.task is None:
            raise errors.FailedPreconditionError(
                "only a task can be preempted: connect with a name, such as "
                "task='/job:client/task:0'"
            )
        group = Group.of(names) if names else Group.around(self.task.job)
        if not group.includes(self.task):
            raise errors.InvalidArgumentError(f"{self.task} is not among {spell_out(names)}")

        def announce() -> None:
            report = Call(report_preemption=Call.ReportPreemption())
            self._caller.ask_first(report, timeout, "preemption")
            self._link.register_with(pb.Member(preempted=True))

        def highest(step: int) -> int:
            arrive = Call.Arrive(purpose=Call.Arrive.PREEMPTION, tasks=names, step=step)
            return self._caller.meet(arrive, timeout, "preemption").value.integer

        self._caller.check_process()
        self._link.check_open()
        if self._preemption is not None:
            self._preemption._retire()
        self._preemption = Preemption(
            group,
            signal,
            members=self.members,
            watch=self.watch,
            announce=announce,
            highest=highest,
        )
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
        self._caller.write(Call(put=put), timeout, f"put({key!r})")

    def get(self, key: str, *, timeout: float | None = WAIT_TIMEOUT) -> Value:
        """Waits until `key` exists, and returns its value as the type that was stored."""
        get = Call(get=Call.Get(key=values.check_key(key), wait=True))
        with Stopwatch(WAIT, "key"):
            result = self._caller.ask(get, timeout, f"get({key!r})", "nobody has put that key")
        return values.from_proto(result.value)

    def try_get(self, key: str, *, timeout: float | None = CALL_TIMEOUT) -> Value | None:
        """Returns the value of `key`, or `None` if there is none."""
        get = Call.Get(key=values.check_key(key))
        result = self._caller.ask(Call(get=get), timeout, f"try_get({key!r})")
        return values.from_proto(result.value) if result.HasField("value") else None

    def list(self, prefix: str = "", *, timeout: float | None = CALL_TIMEOUT) -> dict[str, Value]:
        """Returns every key under `prefix/`, at any depth, sorted and with its value."""
        request = Call(list=Call.List(prefix=values.check_prefix(prefix)))
        entries = self._caller.ask(request, timeout, f"list({prefix!r})").entries
        return {key: values.from_proto(entries[key]) for key in sorted(entries)}

    def delete(self, key: str, *, timeout: float | None = CALL_TIMEOUT) -> None:
        """Removes `key` and every key under it, if there are any."""
        request = Call(delete=Call.Delete(key=values.check_key(key)))
        self._caller.write(request, timeout, f"delete({key!r})")

    def increment(self, key: str, amount: int = 1, *, timeout: float | None = CALL_TIMEOUT) -> int:
        """Adds to the integer at `key`, which starts at 0, and returns the sum. It is atomic."""
        increment = Call.Increment(
            key=values.check_key(key), amount=values.check_integer(amount, "the amount")
        )
        result = self._caller.write(Call(increment=increment), timeout, f"increment({key!r})")
        return result.value.integer

    def _forget(self, task: TaskName, timeout: float) -> None:
        self._caller.write(Call(forget=Call.Forget(task=str(task))), timeout, f"forgetting {task}")

    # For coroutines

    task_states_async = twin(task_states)
    wait_for_all_tasks_async = twin(wait_for_all_tasks)
    alive_tasks_async = twin(alive_tasks)
    barrier_async = twin(barrier)
    put_async = twin(put)
    get_async = twin(get)
    try_get_async = twin(try_get)
    list_async = twin(list)
    delete_async = twin(delete)
    increment_async = twin(increment)

    def __repr__(self) -> str:
        return f"<Agent of {self.task or 'an observer'}>"

    def _changed(self) -> None:
        self._roll_call.wake()
        self._watches.announce()

    def _superseded(self) -> None:
        if self._on_superseded is not None:
            self._watches.run(self._on_superseded)


def _names(tasks: Tasks | None) -> list[str]:
    return [] if tasks is None else Group.of(tasks).names()
