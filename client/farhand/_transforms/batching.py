"""The interpreter behind `vmap`. It turns each op on one example into ops on them all."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

from farhand._array.creation import zeros
from farhand._array.manipulation import moveaxis
from farhand._functions import control, masking
from farhand._functions.replay import Handles, Replay
from farhand._functions.symbols import NestedOp
from farhand._functions.tracer import Tracer
from farhand._runtime import sums
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.examples import Batch, BatchedHandle, Keys
from farhand._runtime.recorder import Backward, Recorder
from farhand._runtime.scope import Scope, entered
from farhand._runtime.tracing import current_trace
from farhand._tensor.tensor import Tensor
from farhand._transforms import rules
from farhand._transforms.rules import stacked
from farhand_core.dtypes import int64
from farhand_core.errors import UnsupportedError
from farhand_core.graphs import ir
from farhand_core.graphs.ir import Graph
from farhand_core.ops.base.registry import Attrs, Effects, OpDef
from farhand_core.ops.keys import DERIVE_KEY
from farhand_core.ops.printing import DEBUG_PRINT
from farhand_core.ops.variables import READ_ROWS

_PURE = Effects.PURE  # which is far quicker to compare with than flags are to combine
_STORES = Effects.VARIABLE | Effects.FILE


class Batcher(Recorder):
    """The recorders inside it see one example, and those around it see the whole batch."""

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self._batch = batch

    def _begin(self, scope: Scope) -> None:
        super()._begin(scope)
        self._batch.blocks += 1

    def _end(self) -> None:
        self._batch.blocks -= self._is_open
        super()._end()

    def _vary(self, key: Operand) -> Operand:
        return key if self._batch.owns(key) else Keys(self._batch, key)

    def _interpret(
        self, op: OpDef, operands: list[Any], attrs: Attrs, device: Device | None, donate: bool
    ) -> Any:
        batch = self._batch
        if not any(map(batch.owns, operands)):
            return self._pass_on(op, operands, attrs, device, donate)
        if op is DERIVE_KEY and type(operands[0]) is Keys and not batch.owns(operands[1]):
            key = self._pass_on(op, [operands[0].inner, operands[1]], attrs, device, False)
            return Keys(batch, key)
        if op.effects is not _PURE and op.effects & _STORES and op not in (READ_ROWS, DEBUG_PRINT):
            raise UnsupportedError(
                f"vmap: {op.name} would store a value that differs from example to example. "
                "Return that value, and store it outside"
            )
        with entered(Scope(device._name if device else None, device, self._below)):
            if isinstance(op, NestedOp) and op.name in (ir.COND, ir.WHILE_LOOP):
                return tuple(_Nested(batch, op.bodies, operands, attrs).run(op.name))
            call = rules.Call(batch, op, operands, attrs, donate, lambda: Batcher(batch))
            made = [y.handle for y in rules.run(call)]
        if op is DEBUG_PRINT:
            return made[0]
        results = tuple(map(functools.partial(BatchedHandle, batch), made, call.results))
        if isinstance(call.inferred, tuple):
            return results
        sums.note(op, operands, results[0])
        return results[0]

    def _call_below(
        self, operands: Sequence[Any], results: Sequence[Any], backward: Backward
    ) -> tuple[Sequence[TensorHandle], Sequence[TensorHandle], Backward]:
        batch = self._batch
        takes, gives = list(map(batch.owns, operands)), list(map(batch.owns, results))
        if not any((*takes, *gives)):
            return operands, results, backward

        def for_all(gradients: Sequence[Tensor], positions: Sequence[int]) -> list[Tensor | None]:
            # The examples have equal shares in the gradient of a result that they have in common.
            seeds = [
                Tensor(BatchedHandle(batch, g.handle)) if differs else g / batch.size
                for g, differs in zip(gradients, gives, strict=True)
            ]
            with Batcher(batch):
                found = [None if g is None else g.handle for g in backward(seeds, positions)]
            wholes = [None if g is None else stacked(batch, g) for g in found]
            pairs = zip(wholes, positions, strict=True)
            return [g if g is None or takes[position] else g.sum(axis=0) for g, position in pairs]

        def inner(handles: Sequence[Any]) -> list[TensorHandle]:
            return [x.inner if batch.owns(x) and type(x) is not Keys else x for x in handles]

        return inner(operands), inner(results), for_all


class _Nested:
    """Traces a branch or a loop again, with bodies that work on the whole batch."""

    def __init__(
        self, batch: Batch, bodies: Sequence[Graph], operands: Sequence[Any], attrs: Attrs
    ) -> None:
        tracer = current_trace()
        assert isinstance(tracer, Tracer)
        self._replay: Replay = control.replayer(tracer.devices)
        self._batch = batch
        self._bodies = bodies
        self._operands = operands
        self._attrs = attrs
        self._differing = {i for i, x in enumerate(operands) if batch.owns(x)}

    def run(self, name: str) -> Handles:
        return self._branch() if name == ir.COND else self._loop()

    def _branch(self) -> Handles:
        predicate, *operands = self._operands
        given = [position - 1 for position in self._differing]
        differing = set().union(*(_reached(body, given) for body in self._bodies))

        def run(body: Graph) -> Handles:
            with Batcher(self._batch):
                outputs = self._replay(body, operands)
            return self._joined(outputs, differing)

        first, second = (functools.partial(run, body) for body in self._bodies)
        return self._split(control.branch(predicate, first, second), differing)

    def _loop(self) -> Handles:
        (condition, step), batch = self._bodies, self._batch
        count, differing = len(step.outputs), set(self._differing)
        while not (more := _reached(step, [i + 1 for i in differing])) <= differing:
            differing |= more
        initial, others = list(self._operands[:count]), self._operands[count:]
        if diverges := bool(_reached(condition, [i + 1 for i in differing])):
            initial.append(zeros((), dtype=int64).handle)  # each example counts its own steps
            differing = set(range(count + 1))

        def holds(number: Operand, carried: Handles) -> TensorHandle:
            return self._replay(condition, [number, *carried[:count], *others])[0]

        def advance(number: Operand, carried: Handles) -> Handles:
            counted = [(Tensor(steps) + 1).handle for steps in carried[count:]]
            return [*self._replay(step, [number, *carried[:count], *others]), *counted]

        def test_all(number: Operand, state: Handles) -> TensorHandle:
            with Batcher(batch):
                running = holds(number, self._split(state, differing))
            return stacked(batch, running).any().handle if diverges else running

        def advance_all(number: Operand, state: Handles) -> Handles:
            carried, go = self._split(state, differing), functools.partial(advance, number)
            with Batcher(batch):
                running = holds(number, carried) if diverges else None
                if running is not None and batch.owns(running):
                    carried = masking.advanced(running, go, carried)
                else:
                    carried = go(carried)
            return self._joined(carried, differing)

        state = self._joined(initial, differing)
        if not self._attrs.get("history"):
            return self._split(control.loop(test_all, advance_all, state), differing)[:count]
        length, *stacks = control.loop(test_all, advance_all, state, **self._attrs)
        if diverges:
            length = BatchedHandle(batch, control.loop(test_all, advance_all, state)[-1])
        stacks = [
            moveaxis(Tensor(rows), 1, 0).handle if i in differing else rows
            for i, rows in enumerate(stacks[:count])
        ]
        return [length, *self._split(stacks, differing)]

    def _joined(self, handles: Handles, differing: Collection[int]) -> Handles:
        batch = self._batch
        return [stacked(batch, x).handle if i in differing else x for i, x in enumerate(handles)]

    def _split(self, handles: Handles, differing: Collection[int]) -> Handles:
        batch = self._batch
        return [BatchedHandle(batch, x) if i in differing else x for i, x in enumerate(handles)]


def _reached(body: Graph, parameters: Collection[int]) -> set[int]:
    """Returns the positions of the outputs that come from some parameters."""
    found = {body.parameters[position] for position in parameters}
    for node in body.nodes:
        if not found.isdisjoint(node.values):
            found.update(node.results)
    return {position for position, value in enumerate(body.outputs) if value in found}
