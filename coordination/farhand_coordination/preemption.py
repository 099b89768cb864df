"""Agreeing on the step at which to save, when one task is about to be stopped."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Literal, Self

from farhand_coordination import values
from farhand_coordination.groups import Group
from farhand_coordination.link import take
from farhand_coordination.members import Members
from farhand_coordination.watches import Watch
from farhand_core import errors
from farhand_core.mutexes import Lock


class Preemption:
    """One task's part in the agreement. `Agent.preemption` makes it.

        with agent.preemption() as preemption:
            for step in range(steps):
                if preemption.reached_sync_point(step):
                    save(step)
                    break
                train(step)

    When any task gets notice, each offers the last step that it has begun, and all take the one
    after the highest. A thread makes the offer, since the loop itself may be waiting for a peer.
    """

    def __init__(
        self,
        group: Group,
        signal_number: int | None,
        *,
        members: Callable[[], Members],
        watch: Callable[[Callable[[Members], object]], Watch],
        announce: Callable[[], None],
        highest: Callable[[int], int],
    ) -> None:
        if signal_number is not None and threading.current_thread() is not threading.main_thread():
            raise errors.FailedPreconditionError(
                "only the main thread can handle a signal; call preemption() there, or pass "
                "signal=None"
            )
        self._group = group
        self._announce = announce
        self._highest = highest
        self._pid = os.getpid()
        self._lock = Lock()
        self._last_step = -1
        self._agreeing = False
        self._step: int | None = None
        self._error: errors.FarhandError | None = None
        self._reached = False
        self._closed = False
        self._events: SimpleQueue[Literal["own notice", "notice", "retire"]] = SimpleQueue()
        self._agreed: SimpleQueue[bool] = SimpleQueue()

        self._signal = signal_number
        if signal_number is not None:
            self._earlier_handler = signal.signal(signal_number, self._on_signal)
        # A task that was preempted in an earlier run, and has ended, is no reason to stop this one.
        self._past = {each.incarnation for each in members().values() if not each.alive}
        self._watch = watch(self._look_for_notice)
        self._look_for_notice(members())
        self._thread = threading.Thread(target=self._run, name="farhand-preemption", daemon=True)
        self._thread.start()

    @property
    def step(self) -> int | None:
        """The agreed step, or `None` before there is one."""
        return self._step

    def notify(self) -> None:
        """Gives notice, as the signal does. It doesn't wait, and is safe in a signal handler."""
        self._events.put("own notice")

    def reached_sync_point(self, step: int) -> bool:
        """Call this before each step. It is true once, and at the same step on every task.

        It waits only while the tasks are agreeing, and raises if they couldn't.
        """
        step = values.check_integer(step, "the step")
        if os.getpid() != self._pid:
            raise errors.FailedPreconditionError("a Preemption can't be used after a fork")
        while True:
            with self._lock:
                if not self._agreeing:
                    self._last_step = step
                    break
            take(self._agreed, time.monotonic() + 0.2)
        if self._error is not None:
            raise errors.translate(self._error)
        if self._reached or self._step is None or step < self._step:
            return False
        self._reached = True
        return True

    def close(self) -> None:
        """Gives the signal its earlier meaning.

        The task still offers its last step while its agent is open, so slower ones aren't kept
        waiting by one that has finished.
        """
        self._closed = True
        if threading.current_thread() is threading.main_thread():
            self._restore_handler()

    def _retire(self) -> None:
        self.close()
        self._watch.stop()
        self._events.put("retire")
        # An agreement under way goes on, for the others' sake, until it ends or the agent closes.
        self._thread.join(0.5)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _on_signal(self, number: int, frame: object) -> None:
        if self._closed or os.getpid() != self._pid:
            self._restore_handler()
            signal.raise_signal(number)
        else:
            self.notify()

    def _restore_handler(self) -> None:
        if self._signal is not None and signal.getsignal(self._signal) == self._on_signal:
            signal.signal(self._signal, self._earlier_handler or signal.SIG_DFL)

    def _look_for_notice(self, members: Members) -> None:
        for task, member in members.items():
            is_new = member.preempted and member.incarnation not in self._past
            if is_new and self._group.includes(task, runs_server=member.address is not None):
                self._events.put("notice")
                return

    def _run(self) -> None:
        event = self._events.get()
        self._watch.stop()
        if event == "retire":
            return
        with self._lock:
            self._agreeing = True
        try:
            if event == "own notice":
                self._announce()
            self._step = self._highest(self._last_step) + 1
        except errors.FarhandError as error:
            self._error = error
        finally:
            self._agreeing = False
            self._agreed.put(True)
