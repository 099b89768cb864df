"""An agent's calls, each with a time limit and an error that says why it ran out."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable

from farhand_coordination.limits import MAX_WRITE_SECONDS
from farhand_coordination.link import Link
from farhand_core.errors import DeadlineExceededError, FailedPreconditionError, LimitExceededError
from farhand_core.net.transport import check_seconds
from farhand_protos.v1 import coordination_pb2 as pb

Call = pb.AgentCall

# The coordinator times a barrier out, since it knows who is missing. This is its time to say so.
_VERDICT_SECONDS = 1.0


class DefaultTimeout(float):
    """Seconds that the program did not choose, and so is not held to through no fault of its own.

    They start once the process's own work is done, and again while it is offline.
    """


class Caller:
    """Makes calls over `link`. In each method, `what` names the call in an error.

    Attributes:
        before_telling: Called with the deadline before a call that other tasks may take as a
            sign that this one's work so far is done.
        outage_allowance: Returns how long an outage may last, or 0 unless the process is offline.
    """

    def __init__(self, link: Link) -> None:
        self.link = link
        self.before_telling: Callable[[float], None] = lambda deadline: None
        self.outage_allowance: Callable[[], float] = lambda: 0.0
        self._pid = os.getpid()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    def check_process(self) -> None:
        if self.is_forked:
            raise FailedPreconditionError(
                f"this coordination agent belongs to process {self._pid}, and can't be used after "
                "a fork. Start the child with the 'spawn' method, and connect there"
            )

    def ask(
        self,
        request: Call,
        timeout: float | None,
        what: str,
        why: str = "the coordinator didn't answer",
        *,
        grace: float = 0.0,
        tells: bool = False,
        longest: float = math.inf,
    ) -> pb.CallResult:
        self.check_process()
        deadline, is_default = deadline_after(timeout), isinstance(timeout, DefaultTimeout)
        if tells:
            self.before_telling(math.inf if is_default else deadline)
        if is_default:
            deadline = deadline_after(timeout)
        began, was_out = time.monotonic(), False

        def reprieve() -> float:
            nonlocal was_out
            if timeout is None or not is_default:
                return 0.0
            is_out = self.link.outage() is not None
            # An outage may have ended only just now, which left the call no time for its answer.
            allowance = self.outage_allowance() if is_out else math.inf if was_out else 0.0
            was_out = is_out
            return min(timeout, began + min(longest, allowance) - time.monotonic())

        result = self.link.call(request, deadline, grace, reprieve)
        if result is None:
            raise self.timed_out(what, timeout, why)
        return result

    def ask_first(self, request: Call, timeout: float | None, what: str) -> pb.CallResult:
        """Makes the call that precedes a wait. It gets its answer, however short the wait is."""
        return self.ask(request, timeout, what, grace=_VERDICT_SECONDS)

    def meet(self, arrive: Call.Arrive, timeout: float | None, what: str) -> pb.CallResult:
        if timeout is not None:
            arrive.timeout = check_seconds("timeout", timeout)
        return self.ask(Call(arrive=arrive), timeout, what, grace=_VERDICT_SECONDS, tells=True)

    def write(self, request: Call, timeout: float | None, what: str) -> pb.CallResult:
        # A write must not be repeated for longer than the coordinator keeps its receipt.
        timeout = MAX_WRITE_SECONDS if timeout is None else timeout
        if check_seconds("timeout", timeout) > MAX_WRITE_SECONDS:
            raise LimitExceededError(
                f"{what} can wait {MAX_WRITE_SECONDS} s at most, not {timeout}"
            )
        what = f"{what}, which may or may not have taken effect,"
        tells = not request.HasField("cancel_barrier")
        return self.ask(request, timeout, what, tells=tells, longest=MAX_WRITE_SECONDS)

    def timed_out(self, what: str, timeout: float | None, why: str) -> DeadlineExceededError:
        return DeadlineExceededError(
            f"{what} timed out after {timeout:g} s; {self.link.outage() or why}"
        )


def deadline_after(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + check_seconds("timeout", timeout)
