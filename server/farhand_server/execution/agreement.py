"""The op "agree": the ops that follow it take effect on all of several workers, or on none.

Each worker rehearses its ops and votes. Votes go up a tree, and the verdict comes down. An op that
makes a new value simply runs, since the old one is still there to go back to. One that would
overwrite a large tensor or change a variable is checked and given its memory, and runs after the
verdict. If another session has taken the room for its temporaries by then, it passes the limit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from farhand_core.errors import InvalidArgumentError, NumericOverflowError
from farhand_core.ops.base.cells import SMALL_BYTES, Cell
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.execution.arrivals import Arrivals, Blame
from farhand_server.execution.templates import Template
from farhand_server.hardware.memory import overdrawing
from farhand_server.post.office import Post
from farhand_server.values import Arriving, Failed

_ALIKE_EVERYWHERE = (InvalidArgumentError.__name__, NumericOverflowError.__name__)
"""What a kernel says of a number that doesn't fit its target, and so on every worker."""


class Undecided(Failed):
    """The result of a write that failed though others may have made theirs. Nothing mends it."""


class Write(NamedTuple):
    """One of the ops. `words` are its instruction's, from the site on."""

    template: Template
    words: list[int]

    @property
    def site(self) -> int:
        return self.words[0]

    @property
    def ids(self) -> list[int]:
        return self.words[len(self.words) - self.template.result_count :]


class Runner(Protocol):
    """An executor, as an agreement sees it."""

    values: dict[int, Any]

    def run_regardless(self, write: Write) -> None:
        """Runs an op by itself, and even if a cancellation is pending."""

    def skip(self, write: Write, operands: list[Any], failed: Failed) -> None:
        """Stores a failure as an op's results, as if the op had met it."""

    def note_agreed(self, id: int) -> None:
        """Hears that all are making their writes, of which this is a result."""


class Agreements:
    """One session's.

    Attributes:
        tentative: The results of the ops at hand, which a verdict may yet take back.
    """

    def __init__(self, runner: Runner, post: Post, arrivals: Arrivals, blame: Blame) -> None:
        self.tentative: set[int] = set()
        self._runner = runner
        self._values = runner.values
        self._post = post
        self._arrivals = arrivals
        self._blame = blame

    def run(
        self, site: int, writes: Sequence[Write], neighbours: Sequence[int], veto: Failed | None
    ) -> None:
        """`neighbours` are the parent and then the children, with 0 for none."""
        self._post.push()
        self.tentative = {id for write in writes for id in write.ids}
        deferred: list[tuple[Write, Callable[[], None]]] = []
        try:
            for write in writes if veto is None else ():
                if check_room := self._rehearse(write):
                    deferred.append((write, check_room))
            for write, check_room in deferred:  # noqa: B007
                check_room()  # beside what all the others have taken
        except Exception as error:
            veto = self._blame(error, next(iter(write.ids), 0), write.template.name, write.site)
        origin = next((id for write in writes for id in write.ids), 0)
        verdict = self._poll(site, origin, neighbours[0], filter(None, neighbours[1:]), veto)
        if verdict is None:
            self._runner.note_agreed(origin)
            with overdrawing():
                for write, _ in deferred:
                    self._commit(write)
        else:
            for write in writes:
                self._runner.skip(write, self._operands(write), verdict)
        self.tentative = set()

    def _rehearse(self, write: Write) -> Callable[[], None] | None:
        """Raises if the op fails or is sure to. Unless it has run, returns its check for room."""
        template, operands = write.template, self._operands(write)
        if template.targets or _would_overwrite(template, operands):
            return _prepared(template, operands)
        self._runner.run_regardless(write)  # which overwrites nothing while `operands` holds it
        for id in write.ids:
            if isinstance(self._values[id], Failed):
                raise Failed(self._values[id].failure)
        return None

    def _commit(self, write: Write) -> None:
        self._runner.run_regardless(write)
        for id in write.ids:
            result = self._values[id]
            if isinstance(result, Failed) and result.failure.error.kind not in _ALIKE_EVERYWHERE:
                self._values[id] = Undecided(result.failure)

    def _operands(self, write: Write) -> list[Any]:
        operands, _ = write.template.read(iter(write.words[1:]), self._values)
        self._arrivals.complete(operands)
        return operands

    def _poll(
        self, site: int, origin: int, parent: int, others: Iterable[int], veto: Failed | None
    ) -> Failed | None:
        def hear(vote: Arriving) -> Failed | None:
            self._post.wait(vote)
            return vote.outcome and self._blame(vote.outcome, origin, "agree", site)

        children = list(others)
        votes = [self._post.receive(child, 0, site) for child in children]
        verdict = next(filter(None, [veto, *map(hear, votes)]), None)
        if parent:
            answer = self._post.receive(parent, 0, site)
            self._post.vote(parent, _failure(verdict))
            heard = hear(answer)
            if not answer.is_cut_off:
                verdict = heard
            elif heard and not verdict:  # after a veto, there can be only one answer
                verdict = Undecided(heard.failure)
        for child in children:
            self._post.vote(child, _failure(verdict), is_cut_off=type(verdict) is Undecided)
        return verdict


def _prepared(template: Template, operands: list[Any]) -> Callable[[], None]:
    """Takes the memory that a write in place would keep. Returns a check for its temporaries."""
    plan, memory = template.plan(operands), template.device.memory
    cells = [x for x in operands if type(x) is Cell]
    can_fit = plan.scratch + sum(cell.read().nbytes for cell in cells) <= memory.limit
    if plan.prepare:
        plan.prepare(*operands)

    def check_room() -> None:
        if plan.scratch or not can_fit:  # spilled variables needn't be read back to be let through
            with memory.reserved(plan.scratch, () if can_fit else cells):
                pass

    return check_room


def _would_overwrite(template: Template, operands: list[Any]) -> bool:
    return (
        template.donates
        and bool(operands)
        and getattr(operands[0], "nbytes", 0) > SMALL_BYTES
        and template.plan(operands).can_overwrite(operands)
    )


def _failure(failed: Failed | None) -> pb.Failure | None:
    return None if failed is None else failed.failure
