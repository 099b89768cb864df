"""Paths that leave a recorder's sight: through a variable, or through another thread.

No derivative follows such a path. Where it comes back, the recorder notes an obstacle, which is an
error only if it lies between a source and a target. So a running statistic, or a thread that trains
the same variables, does no harm.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary, ref

from farhand._autodiff.rules import DIFFERENTIABLE, pullbacks
from farhand._runtime.device import Operand, TensorHandle
from farhand._runtime.dispatch import dispatch, execute
from farhand._runtime.examples import differs
from farhand._runtime.local import LOCAL
from farhand._runtime.recorder import Recorder, recorders
from farhand._runtime.scope import Scope, listeners
from farhand._runtime.tracing import current_trace
from farhand._tensor.tensor import Tensor
from farhand._tensor.variable import variable_of
from farhand_core.ops import variables
from farhand_core.ops.base.cells import StatefulOp
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.identities import AFTER

THROUGH_VARIABLE = (
    "the derivative would pass through a variable that was read after a value being "
    "differentiated was written to it. Keep that value in a tensor, or hold it constant with "
    "stop_gradient"
)
THROUGH_THREAD = (
    "the derivative would pass through ops that ran in another thread or coroutine. Run them with "
    "contextvars.copy_context().run to have them recorded, or hold their result constant with "
    "stop_gradient"
)


class Differentiator(Recorder):
    """A tape or an accumulator. While its block is open, it overhears the ops of other threads."""

    def __init__(self) -> None:
        super().__init__()
        # For each variable's cell that holds a followed value, a handle that stands for that value.
        self._written: dict[ref[TensorHandle], TensorHandle] = {}
        # The handles that other threads have computed from nothing of ours but variables.
        self._theirs: dict[ref[TensorHandle], None] = {}
        self._due: WeakKeyDictionary[Any, Callable[[Any], None]] | None = None

    def _begin(self, scope: Scope) -> None:
        super()._begin(scope)
        if scope.listeners is not None:
            scope.listeners = [*scope.listeners, self]
        listeners.append(self)

    def _end(self) -> None:
        self._catch_up()
        super()._end()
        if self in listeners:
            listeners.remove(self)
        self._theirs.clear()

    def _put_off(self, subject: Any, work: Callable[[Any], None]) -> None:
        if self._due is None:
            self._due = WeakKeyDictionary()
        self._due[subject] = work

    def _catch_up(self) -> None:
        due, self._due = self._due, None
        for subject, work in list(due.items()) if due and self._recording else ():
            work(subject)

    def _overhear_variable(self, cell: TensorHandle) -> None:
        """Hears that another thread has used a variable."""

    def _note_state(self, op: StatefulOp, operands: Sequence[Any], result: Any) -> Any:
        """Keeps track of writes. For a read, returns what stands for the value written, if any."""
        if op is variables.READ or op is variables.READ_ROWS:
            return self._written.get(ref(operands[0])) if self._written else None
        if op is variables.CREATE:
            self._note_writes(operands, [result], keeps_contents=False)
        elif op.updates:
            self._note_writes(operands, _cells(operands), keeps_contents=op is not variables.ASSIGN)
        return None

    def _note_writes(
        self, operands: Sequence[Operand], cells: list[TensorHandle], *, keeps_contents: bool
    ) -> None:
        values = [x for x in operands if isinstance(x, TensorHandle) and x not in cells]
        values = list(filter(self._tracks, values))
        if keeps_contents:
            values += self._contents(cells)
        for cell in cells:
            self._note_write(cell, values)

    def _note_write(self, cell: TensorHandle, values: Sequence[TensorHandle]) -> None:
        if values and cell.dtype in DIFFERENTIABLE:
            content = TensorHandle(cell.device, cell.spec)
            self._obstruct(THROUGH_VARIABLE, values, [content])
            self._written[ref(cell, self._written.pop)] = content
        else:
            self._written.pop(ref(cell), None)

    def _contents(self, cells: Sequence[TensorHandle]) -> list[TensorHandle]:
        return [content for cell in cells if (content := self._written.get(ref(cell)))]

    def _note_update(self, result: TensorHandle) -> None:
        """Has a derivative through an update fail if that does, since it is then taken back."""
        if result.device is LOCAL or differs(result) or current_trace() or not self._tracks(result):
            return
        outcome = execute(AFTER, [0, result], {}, result.device, False)

        def backward(gradients: Sequence[Tensor], _: object) -> list[Tensor]:
            return [Tensor(dispatch(AFTER, [gradients[0].handle, outcome], {}, outcome.device))]

        self._record_call("update", [result], [result], backward)

    def _tracks(self, handle: TensorHandle) -> bool:
        return self._recording and self._follows(handle) and ref(handle) not in self._theirs

    def _overhear(self, op: OpDef, operands: list[Operand], result: Any) -> None:
        if isinstance(op, StatefulOp) and self._recording:
            self._note_state(op, operands, result)
        pairs = zip(operands, pullbacks(op, len(operands)), strict=False)
        handles = [x for x, rule in pairs if rule and isinstance(x, TensorHandle)]
        self._overhear_call(handles, result if type(result) is tuple else [result])

    def _overhear_call(
        self, operands: Sequence[TensorHandle], results: Sequence[TensorHandle]
    ) -> None:
        results = [y for y in results if y.dtype in DIFFERENTIABLE and y not in operands]
        if not results or not self._recording:
            return
        cells = _cells(operands)
        for cell in cells:
            self._overhear_variable(cell)
        if followed := list(filter(self._follows, [*operands, *self._contents(cells)])):
            if not [x for x in followed if x not in cells and self._tracks(x)]:
                self._theirs.update({ref(y, self._theirs.pop): None for y in results})
            self._obstruct(THROUGH_THREAD, followed, results)


def _cells(operands: Sequence[Any]) -> list[TensorHandle]:
    return [x for x in operands if variable_of(x) is not None]


def note_writes(operands: Sequence[Operand]) -> None:
    """Hears of a call that may have written any of its operands to the variables among them."""
    for recorder in recorders():
        if isinstance(recorder, Differentiator):
            recorder._note_writes(operands, _cells(operands), keeps_contents=True)
