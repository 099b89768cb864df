"""`remat`: keeping a function's inputs for the backward pass, and not what it computes from them.

Its ops go past the tapes, and are written down without their values. The backward pass runs that
recipe and not the Python code, so it has the same random draws, and repeats no side effect.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from farhand._autodiff.graph import Recomputation
from farhand._autodiff.rules import DIFFERENTIABLE, pullbacks
from farhand._autodiff.tape import GradientTape
from farhand._autodiff.values import set_apart
from farhand._base.call_sites import as_if_at, call_site
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.dispatch import dispatch
from farhand._runtime.recorder import Backward, Recorder, record_call, recorders
from farhand._runtime.scope import Scope
from farhand._runtime.tracing import current_trace
from farhand._tensor.tensor import Tensor
from farhand._tensor.variable import variable_of
from farhand_core.errors import InvalidTypeError
from farhand_core.ops.base.registry import OPS, Attrs, Effects, OpDef

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_ONCE = Effects.VARIABLE | Effects.FILE | Effects.CUSTOM


def remat(f: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Returns `f`, made to save memory: a tape keeps its inputs, and computes the rest again.

    The Python code runs once. The second run of its ops has the same random draws, and sees the
    variables as they were. Updates of variables, and custom ops, are not repeated.
    """
    if not callable(f):
        raise InvalidTypeError(f"remat: needs something to call, not a {type(f).__name__}")

    @functools.wraps(f)
    def rematerialised(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return _run(lambda: f(*args, **kwargs))

    return rematerialised


def _run(work: Callable[[], _Result]) -> _Result:
    around = recorders()
    above = list(itertools.takewhile(lambda x: not isinstance(x, GradientTape | _Scribe), around))
    rest = around[len(above) :]
    if not rest or getattr(current_trace(), "has_unknown_sizes", False):
        return work()
    if isinstance(rest[0], _Scribe):
        return rest[0].nest(work)
    tapes = list(itertools.takewhile(lambda x: isinstance(x, GradientTape), rest))
    with _Scribe(tapes, above[-1] if above else None) as scribe:
        try:
            return work()
        finally:
            scribe.hand_over()


class _Slot:
    """Stands in a recipe for a value."""

    __slots__ = ()


class _Step(NamedTuple):
    run: Callable[[list[Any]], Any]
    operands: list[Any]  # slots and Python numbers
    results: list[_Slot]
    site: int
    nest: object  # what the steps of one inner `remat` have in common


class _Scribe(Recorder):
    """Stands just above some tapes, and writes down the ops that it keeps from them.

    Args:
        above: The recorder that has been passing its ops to those tapes, if any has.
    """

    def __init__(self, tapes: Sequence[Recorder], above: Recorder | None) -> None:
        super().__init__()
        self._tapes = tapes
        self._above = above
        self._nest: object = None
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._steps: list[_Step] = []
        self._inputs: dict[TensorHandle, _Slot] = {}
        self._made = WeakKeyDictionary[TensorHandle, _Slot]()
        self._followed = WeakSet[TensorHandle]()

    def nest(self, work: Callable[[], _Result]) -> _Result:
        """Runs an inner `remat`, which will be one again when the recipe runs."""
        outer, self._nest = self._nest, self._nest or object()
        try:
            return work()
        finally:
            self._nest = outer

    def hand_over(self) -> None:
        """Tells the tapes of the ops so far, as one call that gave all the values still in use."""
        outputs = {y: self._made[y] for y in self._followed if y in self._made}
        recipe = _Recipe(self._steps, self._inputs, list(outputs.values()))
        backward = Recomputation(recipe.pull)
        backward.feeds = recipe.feeds
        for tape in self._tapes:
            tape._record_call("remat", list(self._inputs), list(outputs), backward)
        self._start_afresh()

    def _reveal(self, handle: TensorHandle) -> None:
        if handle in self._made:
            self.hand_over()

    def _begin(self, scope: Scope) -> None:
        if self._above is None:
            super()._begin(scope)
        else:
            self._is_open = self._recording = True
            self._below = self._above._below
            self._above._below = self._interpret

    def _end(self) -> None:
        super()._end()
        if self._above is not None and self._above._below == self._interpret:
            self._above._below = self._below

    def _follows(self, handle: TensorHandle) -> bool:
        return handle in self._followed

    def _obstruct(
        self, reason: str, operands: Sequence[TensorHandle], results: Sequence[TensorHandle]
    ) -> None:
        self.hand_over()  # the tapes, which hear of it next, now follow the operands

    def _interpret(
        self, op: OpDef, operands: list[Operand], attrs: Attrs, device: Device | None, donate: bool
    ) -> Any:
        is_repeatable = OPS.get(op.name) is op and not op.effects & _ONCE
        if not is_repeatable or not all(tape._recording for tape in self._tapes):
            if any(isinstance(x, TensorHandle) and x in self._followed for x in operands):
                self.hand_over()
            return self._pass_on(op, operands, attrs, device, False)
        donate = donate and operands[0] in self._made
        result = self._tapes[-1]._pass_on(op, operands, attrs, device, donate)
        pairs = zip(operands, pullbacks(op, len(operands)), strict=False)
        self._write(
            functools.partial(dispatch, op, attrs=attrs, device=device),
            operands,
            result if type(result) is tuple else [result],
            [x for x, rule in pairs if rule],
        )
        return result

    def _record_call(
        self,
        name: str,
        operands: Sequence[TensorHandle],
        results: Sequence[TensorHandle],
        backward: Backward,
    ) -> None:
        count = len(operands)

        def record(handles: list[TensorHandle]) -> tuple[()]:
            record_call(name, handles[:count], handles[count:], backward)
            return ()

        self._write(record, [*operands, *results], [], [])
        self._follow(results, operands)

    def _write(
        self,
        run: Callable[[list[Any]], Any],
        operands: Sequence[Operand],
        results: Sequence[TensorHandle],
        causes: Iterable[Operand],
    ) -> None:
        slots = [self._slot(x) if isinstance(x, TensorHandle) else x for x in operands]
        made = [_Slot() for _ in results]
        self._made.update(zip(results, made, strict=True))
        self._steps.append(_Step(run, slots, made, call_site(0), self._nest))
        self._follow(results, causes)

    def _slot(self, handle: TensorHandle) -> _Slot:
        return self._made.get(handle) or self._inputs.setdefault(handle, _Slot())

    def _follow(self, results: Sequence[TensorHandle], causes: Iterable[Operand]) -> None:
        handles = [x for x in causes if isinstance(x, TensorHandle)]
        if any(each._follows(x) for x in handles for each in (self, *self._tapes)):
            self._followed.update(y for y in results if y.dtype in DIFFERENTIABLE)


class _Recipe(NamedTuple):
    """The steps of one call, whose backward function is `pull`."""

    steps: list[_Step]
    inputs: dict[TensorHandle, _Slot]
    outputs: list[_Slot]

    def feeds(self, first: int, second: int) -> bool:
        """Tells whether the output at one index went into that at another."""
        reached = {self.outputs[first]}
        for step in self.steps:
            if not reached.isdisjoint(step.operands):
                reached.update(step.results)
        return first != second and self.outputs[second] in reached

    def pull(self, seeds: Sequence[Tensor | None], positions: Sequence[int]) -> Any:
        given = {slot: g for slot, g in zip(self.outputs, seeds, strict=True) if g is not None}
        handles = list(self.inputs)
        is_traced = current_trace() is not None
        for position in range(len(handles)) if is_traced else positions:
            if not handles[position].spec.weak and variable_of(handles[position]) is None:
                handles[position] = set_apart(handles[position])
        sources = [variable_of(handles[i]) or Tensor(handles[i]) for i in positions]
        values: dict[_Slot, Any] = dict(zip(self.inputs.values(), handles, strict=True))
        last_uses: dict[Any, _Step | None] = {
            x: step for step in self.steps for x in (*step.results, *step.operands)
        } | dict.fromkeys(given)

        def follow(steps: Iterable[_Step]) -> None:
            for step in steps:
                operands = [values[x] if type(x) is _Slot else x for x in step.operands]
                made = as_if_at(step.site, step.run, operands)
                values.update(
                    zip(step.results, made if type(made) is tuple else [made], strict=True)
                )
                for slot in (*step.operands, *step.results):
                    if last_uses[slot] is step:
                        values.pop(slot, None)

        with GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            for nest, steps in itertools.groupby(self.steps, lambda step: step.nest):
                work = functools.partial(follow, steps)
                if nest is None:
                    work()
                else:
                    _run(work)
        targets = [Tensor(values.pop(slot)) for slot in given]
        return tape._backward(targets, sources, list(given.values()))
