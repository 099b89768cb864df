"""Large elementwise ops that are put off while the queue is read on, so that they can be fused.

An op waits here only while there are instructions to read. It runs, with all that its data flows
to and from, once something needs its result, a command comes or the queue is empty. By then the
releases that followed it have shown which results nobody will ever look at.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from farhand_core.graphs.fused import MAX_STEPS, Call, Fused, Role, Step
from farhand_core.memory.ownership import is_writable
from farhand_core.ops.base.cells import SMALL_BYTES
from farhand_core.specs import SCALAR_SPECS
from farhand_core.timeline import clock
from farhand_core.transfer.wire import SCALAR_WRITERS
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.execution.cursor import Cursor
from farhand_server.execution.routines import Group, Routines
from farhand_server.execution.templates import LargeRunner, Runner, Template
from farhand_server.execution.timing import Timing
from farhand_server.hardware.memory import Memory
from farhand_server.values import Failed

_MAX_OPS = 2048
_MAX_PASSING = 512  # ops in a row that run at once, each a little slower than with no backlog
_MAX_LINKS = 4
_MAX_LEAD = 128  # words
_MAX_SIGHT = 4096
_MAX_REST = 256
_MAX_PLANS = 128
_TURN = operator.attrgetter("turn")
_HARMLESS = frozenset({"bind", "define", "put"})  # commands that read no tensor, and nobody awaits


class Owner(Protocol):
    """The executor, as its backlog sees it."""

    values: dict[int, Any]
    templates: dict[int, Template]
    timing: Timing

    def run_plainly(self, template: Template, cursor: Cursor) -> None: ...

    def run_command(self, command: pb.Command) -> None: ...

    def release(self, id: int) -> None: ...

    def note_update(self, new: int, old: int) -> None: ...

    def check_cancelled(self) -> None: ...

    def count_ops(self, count: int) -> None: ...


class Postponed(BaseException):
    """Takes an executor back by `width` words, to the start of an op that opens a backlog."""

    def __init__(self, width: int) -> None:
        self.width = width


class _Op:
    """It names its operands by id, so it keeps none from being spilled or overwritten.

    Attributes:
        words: Its instruction, from the call site on.
        scalars: For each operand, a Python number or else `None`.
        reads: The ids of the other operands.
        links: The waiting ops that it reads, or that read it.
        replaces: The id of the tensor that its result is an update of, or 0.
    """

    __slots__ = (
        *("batch", "dtype", "id", "links", "reads", "replaces"),
        *("scalars", "shape", "step", "template", "turn", "words"),
    )

    def __init__(
        self, template: Template, step: Step, words: list[int], reads: list[int], turn: int
    ) -> None:
        self.template, self.step, self.words, self.reads = template, step, words, reads
        self.id, self.shape, self.dtype = words[-1], step.result.shape, step.result.dtype
        self.turn = turn
        self.batch = self.replaces = 0
        self.scalars: list[Any] = []
        self.links: list[int] = []


class Backlog:
    """One session's.

    Attributes:
        ops: Those that wait, by their results' ids, in the program's order.
        readers: How often they read each id.
        may_open: Whether a large op may raise `Postponed`.
    """

    def __init__(self, owner: Owner) -> None:
        self.ops: dict[int, _Op] = {}
        self.readers: dict[int, int] = {}
        self.may_open = True
        self._owner = owner
        self._values = owner.values
        self._released: set[int] = set()  # by the client, but still to be computed or read
        self._hoards = False  # whether any of those holds memory
        self._owed = 0  # the size of the waiting results, or more
        self._stalled: list[_Op] = []  # writes whose targets others have yet to read
        self._turn = self._last_kept = self._batch = 0
        self._reads: list[int] = []
        self._rest: list[int] = []  # words that the next batch starts with
        self._carried = 0  # how many of those the running one has
        self._plan = functools.lru_cache(_MAX_PLANS)(Fused)
        self._routines = Routines(owner.templates, owner.values)
        # While all that waits has come from one batch: its cursor, and where routines might start.
        self._opening: tuple[Cursor, list[int]] | None = None
        self._last_end = 0, 0  # the batch and the position at which the latest group ended
        self._reached = 0  # the position after the first word of the instruction that is being read

    def begin(self, batch: pb.Batch) -> Cursor:
        """Returns a cursor for a batch, which starts at what the last one has left over."""
        code = batch.code[:]
        self._carried = len(self._rest)
        if self._rest:
            code[:0], self._rest = self._rest, []
        return Cursor(code)

    def carries_over(self, cursor: Cursor, batch: pb.Batch) -> bool:
        """Leaves the last few words to the next batch, so a routine sees a whole statement."""
        rest = cursor.words_ahead(_MAX_REST)
        if len(rest) < _MAX_REST and not batch.commands and cursor.position >= self._carried:
            self._rest = rest
        return bool(self._rest)

    def executed(self, batch: pb.Batch) -> int:
        """Returns the number of the last batch of which nothing is left."""
        if self.ops:
            return next(iter(self.ops.values())).batch - 1
        return batch.number - 1 if self._rest else batch.number

    def upcoming(self) -> Iterator[int]:
        """Yields the ids that the waiting ops read, roughly in turn. Any thread may ask."""
        return iter(self.readers.copy())

    def open_at(self, operands: Sequence[Any]) -> None:
        """Is called by a large elementwise op that is about to run."""
        if self.may_open:
            widths = [len(w(x)) if (w := SCALAR_WRITERS.get(type(x))) else 1 for x in operands]
            raise Postponed(3 + sum(widths))

    def open(self, cursor: Cursor, batch: pb.Batch) -> None:
        """Goes on from the start of an op that was postponed."""
        owner, routines, start = self._owner, self._routines, cursor.position
        # In a loop, a routine can also take in the views that come before its first large op.
        number, end = self._last_end
        is_near = number == batch.number and 0 < start - end < _MAX_LEAD
        starts = [end] if is_near and routines.is_due(cursor, end) else []
        if not starts and owner.timing.timeline is None:
            while done := routines.run(cursor, owner.check_cancelled):
                owner.count_ops(done[0])
                for id in done[1]:
                    owner.release(id)
        if cursor.position > start:
            self._last_end = batch.number, cursor.position
        else:
            self._opening = cursor, [*starts, start] if routines.is_due(cursor, start) else starts
            self.read_on(cursor, batch)

    def read_on(self, cursor: Cursor, batch: pb.Batch) -> None:
        """Takes instructions until nothing waits any more, or the batch is over."""
        owner, ops, words = self._owner, self.ops, cursor.words
        self._batch, self.may_open = batch.number, False
        try:
            for word in words:
                if word > 0:
                    self._meet(owner.templates[word], cursor)
                elif word < 0:
                    self._release(-word)
                elif (index := next(words)) < 0:
                    self._note_update(-index, next(words))
                elif batch.commands[index].WhichOneof("kind") in _HARMLESS:
                    owner.run_command(batch.commands[index])
                else:
                    self._reached = cursor.position - 1
                    self.flush()
                    cursor.position -= 2
                if not ops:
                    return
        finally:
            self.may_open, self._opening = True, None

    def flush(self) -> None:
        """Runs all that waits, one connected part after another."""
        may_open, self.may_open = self.may_open, False
        while self.ops:
            self._run_around(next(iter(self.ops.values())))
        self._stalled.sort(key=_TURN)
        while self._stalled:
            self._run_alone(self._stalled.pop(0))
        self.may_open, self._hoards, self._owed = may_open, False, 0

    # Reading on

    def get(self, id: int, default: Any) -> Any:
        """Stands in for the session's values while an instruction is read."""
        self._reads.append(id)
        return self.ops.get(id) or self._values.get(id, default)

    def _meet(self, template: Template, cursor: Cursor) -> None:
        start = self._reached = cursor.position
        self._turn += 1
        if template.is_barrier or len(self.ops) >= _MAX_OPS:
            self.flush()
        if not template.is_barrier and self._takes(template, cursor, start):
            return
        cursor.position = start
        self._owner.run_plainly(template, cursor)
        if self._turn > self._last_kept + _MAX_PASSING:
            self._opening = None
            self.flush()

    def _takes(self, template: Template, cursor: Cursor, start: int) -> bool:
        """Keeps an op, or else runs what has to come before it."""
        reads = self._reads = []
        next(cursor.words)
        operands, signature = template.read(cursor.words, self)  # type: ignore[arg-type]
        runner = template.runners.get(signature)
        # A runner for an operand with no shape would be given every later failure or arrival.
        if runner is None and not template.is_exchange and None not in signature[::2]:
            with contextlib.suppress(Exception):  # it will fail again when it runs
                runner = template.prepare(operands, signature)
        scalars = [x if type(x) in SCALAR_SPECS else None for x in operands]
        awaited = [(position, x) for position, x in enumerate(operands) if type(x) is _Op]
        operands.clear()  # or they would look shared to the ops that run now
        step = self._step_within_limits(runner, template.device.memory)
        for position, x in awaited:
            # The many parts of a concatenation are better finished one by one.
            if not (step and step.can_take(position, x.step)) or len(awaited) > _MAX_LINKS:
                if x.step.role is Role.REDUCE and x.reads[0] not in self._released:
                    self._foresee_releases(cursor.words_at(start - 1, _MAX_SIGHT))
                self._force(x)
        links = [x.id for _, x in awaited if x.id in self.ops]
        if step and (links or step.role is Role.MAP):
            next(cursor.words)
            op = _Op(template, step, cursor.words_from(start), reads, self._turn)
            op.scalars, op.links = scalars, links
            op.batch = self._batch - 1 if start <= self._carried else self._batch
            self._keep(op)
            return True
        # An update in place would copy what is still to be read, and a large op needs the room.
        if template.donates or (self._hoards and type(runner) is LargeRunner):
            self.flush()
        return False

    def _step_within_limits(self, runner: Runner | None, memory: Memory) -> Step | None:
        """Returns an op's step, if it has one and may be put off.

        Ops wait only while they would all fit unfused. So timing doesn't decide which is refused.
        """
        large = runner if type(runner) is LargeRunner else None
        nbytes = large.plan.nbytes if large else SMALL_BYTES
        if large and not all(spec.known for spec in large.plan.results):
            nbytes = memory.limit  # the most that values can make it need
        if not self.ops:
            self._owed = 0
        if not memory.could_hold(self._owed + nbytes):
            self.flush()
            if not memory.could_hold(nbytes):
                return None
        return large.step if large and nbytes <= memory.limit else None

    def _foresee_releases(self, ahead: list[int]) -> None:
        """Counts as released the waiting results that are released before anything reads them.

        A tile's sum is sent on before its operand is released, which need not exist for all that.
        """
        words, self._reads = iter(ahead), []
        with contextlib.suppress(Exception):  # the last instruction is cut short
            for word in itertools.takewhile(bool, words):
                if word > 0:
                    self._owner.templates[word].pass_over(words, self)
                elif -word in self.ops and -word not in self._reads:
                    self._released.add(-word)
                    self._opening = None

    def _keep(self, op: _Op) -> None:
        for id in op.links:
            self.ops[id].links.append(op.id)
        for id in op.reads:
            self.readers[id] = self.readers.get(id, 0) + 1
        self.ops[op.id] = op
        self._last_kept = op.turn
        self._owed += op.step.result.nbytes

    def _release(self, id: int) -> None:
        if id in self.ops:
            self._released.add(id)
        elif id in self.readers:
            self._released.add(id)
            self._hoards = True
        else:
            self._owner.release(id)

    def _note_update(self, new: int, old: int) -> None:
        op = self.ops.get(new)
        if op and old in op.reads:
            op.replaces = old
        else:
            self._opening = None
            if op or old in self.ops:
                self.flush()
            self._owner.note_update(new, old)

    # Running

    def _force(self, op: _Op) -> None:
        if op.id in self.ops:
            self._run_around(op)
            if self._stalled:
                self.flush()

    def _run_around(self, op: _Op) -> None:
        """Runs `op`, and all that is linked to it."""
        waiting, found = [op], {op.id}
        for each in waiting:
            for id in each.links:
                if id not in found and id in self.ops:
                    found.add(id)
                    waiting.append(self.ops[id])
        waiting.sort(key=_TURN)
        while waiting:
            group, waiting = self._divide(waiting)
            is_fused = len(group) > 1 and self._fuse(group)
            self._opening = None
            if not is_fused:
                for each in group:
                    del self.ops[each.id]
                    if self.ops and self._is_blocked(each):
                        self._stalled.append(each)
                    else:
                        self._run_alone(each)

    def _divide(self, waiting: list[_Op]) -> tuple[list[_Op], list[_Op]]:
        """Returns the first op with those that can share its sweep, and the rest."""
        first = waiting[0]
        if first.step.role is not Role.MAP:
            return waiting[:1], waiting[1:]
        group, rest, axes = {first.id: first}, [], None
        for op in itertools.islice(waiting, 1, None):
            awaited, role = [id in group for id in op.reads if id in self.ops], op.step.role
            fits = len(group) < MAX_STEPS and all(awaited)
            if role is Role.MAP:
                fits = fits and op.shape == first.shape
            else:
                fits = fits and bool(awaited) and not self._is_blocked(op)
            if fits and role is Role.REDUCE:
                axes = op.step.kernel.axes if axes is None else axes
                fits = op.step.kernel.axes == axes
            if fits:
                group[op.id] = op
            else:
                rest.append(op)
        return list(group.values()), rest

    def _is_blocked(self, op: _Op) -> bool:
        """Tells whether this is a write that is meant to be in place, and can't be yet."""
        if op.step.role is not Role.WRITE or not op.template.donates:
            return False
        return self.readers[op.reads[0]] > 1 or not self._is_writable(op.reads[0])

    def _is_writable(self, id: int) -> bool:
        return not isinstance(self._values[id], Failed) and is_writable(
            operator.itemgetter(id), self._values
        )

    def _fuse(self, ops: list[_Op]) -> bool:
        """Runs the ops as one. If it can't, or one fails, it leaves them waiting."""
        uses: dict[int, int] = {}
        for op in ops:
            for id in op.reads:
                uses[id] = uses.get(id, 0) + 1
        group, timing, start = self._group(ops, uses), self._owner.timing, clock()
        if self._opening and len(ops) == len(self.ops):
            cursor, starts = self._opening
            for first in starts:
                self._routines.learn(cursor.words_at(first, self._reached - first), group)
            self._last_end = self._batch, self._reached - 1
        times = None if timing.timeline is None else [0] * len(ops)
        if not group.run(self._values, self._owner.check_cancelled, times):
            return False
        self._owner.count_ops(len(ops))
        if times:
            spans = [(op.template.name, op.words[0], op.id, op.step.result) for op in ops]
            timing.add_fused(start, spans, times)
        for op in ops:
            del self.ops[op.id]
        self._let_go([*self._done_with(uses), *group.made])
        return True

    def _group(self, ops: list[_Op], uses: dict[int, int]) -> Group:
        readers, released = self.readers, self._released
        outer = [id for id in uses if id not in self.ops]
        scalars = [x for op in ops for x in op.scalars if x is not None]
        count = len(outer) + len(scalars)
        numbers = {id: number for number, id in enumerate(outer)}
        calls, next_scalar = [], itertools.count(len(outer))
        for number, op in enumerate(ops, count):
            tensors = map(numbers.__getitem__, op.reads)
            inputs = [next(tensors if x is None else next_scalar) for x in op.scalars]
            calls.append(Call(op.step, tuple(inputs)))
            numbers[op.id] = number
        made = [op.id for op in ops]
        outputs = [id for id in made if id not in released or readers.get(id, 0) > uses.get(id, 0)]
        donors = {op.reads[0]: op for op in ops if op.template.donates and op.scalars[0] is None}
        spent = [id for id in outer if (id in released or id in donors) and readers[id] == uses[id]]
        return Group(
            self._plan(count, tuple(calls), tuple(map(numbers.__getitem__, outputs))),
            ops[0].template.device.memory,
            outer,
            scalars,
            spent=[numbers[id] for id in spent],
            written=[numbers[id] for id, op in donors.items() if op.step.role is Role.WRITE],
            made=made,
            outputs=outputs,
            nbytes=sum(op.step.result.nbytes for op in ops),
        )

    def _run_alone(self, op: _Op) -> None:
        over = self._done_with(collections.Counter(op.reads))
        # An operand that others are still to read must look shared, or it might be overwritten.
        shared = [self._values.get(id) for id in op.reads[:1] if id in self.readers]
        releases = [-id for id in over if id in self._released and id != op.replaces]
        self._owner.run_plainly(op.template, Cursor(op.words + releases))
        shared.clear()
        if op.replaces:
            self._owner.note_update(op.id, op.replaces)
        self._let_go([*over, op.id])

    def _done_with(self, uses: Mapping[int, int]) -> list[int]:
        """Counts these reads as made, and returns the ids that have no other reader."""
        over = []
        for id, count in uses.items():
            if left := self.readers[id] - count:
                self.readers[id] = left
            else:
                del self.readers[id]
                over.append(id)
        return over

    def _let_go(self, ids: list[int]) -> None:
        for id in ids:
            if id in self._released and id not in self.readers:
                self._released.remove(id)
                self._owner.release(id)
        if not self._released:
            self._hoards = False
