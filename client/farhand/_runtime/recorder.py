"""What tapes and forward accumulators have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeAlias

from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.dispatch import execute
from farhand._runtime.scope import Block, Interpreter, Scope, current_scope, listeners
from farhand_core.errors import InvalidArgumentError, UnsupportedError
from farhand_core.ops.base.registry import Attrs, OpDef

Backward: TypeAlias = Callable[[Sequence[Any], Sequence[int]], Sequence[Any]]
"""Takes the gradients of a call's results, and the positions of the operands that need one.

Returns a gradient, or `None`, for each of those positions.
"""


class Recorder(Block):  # no `abc.ABC`, which would make `isinstance` slow at every variable's read
    """An interpreter that follows some handles through the ops of a `with` block.

    The interpreter that was current on entry lies below it. That one sees every op that this one
    does, and this one's own work too, which is all there is to nesting.
    """

    def __init__(self) -> None:
        self._below: Interpreter | None = None
        self._is_open = False
        self._recording = False

    def __enter__(self) -> Self:
        if self._is_open:
            raise InvalidArgumentError(f"this {type(self).__name__} is already active")
        super().__enter__()
        return self

    def _begin(self, scope: Scope) -> None:
        self._below, scope.interpreter = scope.interpreter, self._interpret
        self._is_open = self._recording = True

    def _end(self) -> None:
        self._is_open = self._recording = False

    def _interpret(
        self, op: OpDef, operands: list[Operand], attrs: Attrs, device: Device | None, donate: bool
    ) -> Any:
        raise NotImplementedError

    def _record_call(
        self,
        name: str,
        operands: Sequence[TensorHandle],
        results: Sequence[TensorHandle],
        backward: Backward,
    ) -> None:
        """Notes that `results` came from `operands` by way of something other than one op."""

    def _follows(self, handle: TensorHandle) -> bool:
        """Tells whether `handle` depends on something that is being differentiated."""
        return False

    def _note_variable(self, variable: Any) -> None:
        """Hears that `variable` is about to be read."""

    def _note_stand_ins(self) -> None:
        """Hears that a backward pass has put zeros for gradients that eager code may not have."""

    def _reveal(self, handle: TensorHandle) -> None:
        """Stops hiding `handle` from the recorders below, one of which is about to ask for it."""

    def _note_overwrite(self, root: Any) -> None:
        """Hears that a tensor is about to be written to."""

    def _obstruct(
        self, reason: str, operands: Sequence[TensorHandle], results: Sequence[TensorHandle]
    ) -> None:
        """Notes that `results` came from `operands`, which are followed, by no known rule."""

    def _excuses(self, handle: TensorHandle) -> bool:
        """Tells whether the block has a derivative of its own, so that it may fetch `handle`."""
        return False

    def _put_off(self, subject: Any, work: Callable[[Any], None]) -> None:
        """Hears that `work(subject)` is due before it stops recording, if `subject` still lives."""

    def _catch_up(self) -> None:
        """Does what was put off."""

    def _call_below(
        self, operands: Sequence[TensorHandle], results: Sequence[TensorHandle], backward: Backward
    ) -> tuple[Sequence[TensorHandle], Sequence[TensorHandle], Backward]:
        """Returns a call as the recorders below this one know it."""
        return operands, results, backward

    def _vary(self, key: Operand) -> Operand:
        """Returns what a new random draw has for a key in this block."""
        return key

    def _pass_on(
        self, op: OpDef, operands: list[Operand], attrs: Attrs, device: Device | None, donate: bool
    ) -> Any:
        return (self._below or execute)(op, operands, attrs, device, donate)


def recorders() -> list[Recorder]:
    """Returns the recorders that would see an op now, innermost first."""
    found = []
    interpreter = current_scope().interpreter
    while interpreter and isinstance(owner := getattr(interpreter, "__self__", None), Recorder):
        if owner._recording:
            found.append(owner)
        interpreter = owner._below
    return found


def record_call(
    name: str, operands: Sequence[TensorHandle], results: Sequence[TensorHandle], backward: Backward
) -> None:
    """Tells all recorders of a call that has a backward function of its own."""
    calls = []
    for recorder in recorders():
        calls.append((recorder, operands, results, backward))
        operands, results, backward = recorder._call_below(operands, results, backward)
    # Outermost first, so that what an accumulator computes here is seen by those around it.
    for recorder, given, made, rule in reversed(calls):
        recorder._record_call(name, given, made, rule)
    for listener in current_scope().outside_listeners():
        listener._overhear_call(operands, results)


def obstruct(reason: str, source: TensorHandle, result: TensorHandle) -> None:
    """Hears that `result`, which looks like a constant, was made from the values of `source`."""
    for recorder in recorders():
        if recorder._follows(source):
            recorder._obstruct(reason, [source], [result])


def is_tracked(value: object) -> bool:
    """Tells whether `value` is a tensor that is being differentiated, here or in another thread."""
    if not listeners or not isinstance(handle := getattr(value, "handle", None), TensorHandle):
        return False
    for recorder in recorders():
        if recorder._excuses(handle):
            return False
        if recorder._follows(handle):
            return True
    return any(listener._tracks(handle) for listener in current_scope().outside_listeners())


def require_constants(name: str, values: Iterable[object]) -> None:
    """Raises if derivatives pass through a value that `name` takes out of the recorders' sight."""
    if any(map(is_tracked, values)):
        raise UnsupportedError(
            f"{name} works on fetched values, so it has no derivative. Use Farhand's "
            "functions or custom_gradient, or hold its operands constant with stop_gradient"
        )


def refuse_conversion(tensor: object, into: str) -> None:
    """Raises if `tensor` is being differentiated, since its conversion may be nobody's intent."""
    if is_tracked(tensor):
        raise UnsupportedError(
            f"a tensor that is being differentiated can't become {into}, which has no derivative. "
            "Use Farhand's functions or custom_gradient, or read it on purpose with .item() or "
            ".numpy()"
        )


class running_on(Block):
    """The scope of the ops of derivative rules, which wait for nothing."""

    __slots__ = ("_device", "_interpreter")

    def __init__(self, device: Device, interpreter: Interpreter | None) -> None:
        self._device = device
        self._interpreter = interpreter

    def _begin(self, scope: Scope) -> None:
        scope.name, scope.device = self._device._name, self._device
        scope.interpreter, scope.defers_errors = self._interpreter, True


class recording(Block):
    """Has a recorder see the ops of a `with` block, or not see them."""

    def __init__(self, recorder: Recorder, is_on: bool) -> None:
        self._recorder = recorder
        self._is_on = is_on
        self._was_on: bool | None = None

    def _begin(self, scope: Scope) -> None:
        if not self._is_on:
            self._recorder._catch_up()
        self._was_on, self._recorder._recording = self._recorder._recording, self._is_on

    def _end(self) -> None:
        if self._was_on is not None:
            self._recorder._recording, self._was_on = self._was_on, None
