"""An op as a session has defined it, and how its instructions are read and run."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from farhand_core.dtypes import Array
from farhand_core.errors import InvalidArgumentError, LimitExceededError
from farhand_core.graphs.fused import Role, Step, step_of
from farhand_core.limits import MAX_OPERANDS
from farhand_core.ops.base.cells import SMALL_BYTES, StatefulOp
from farhand_core.ops.base.plan import Plan
from farhand_core.ops.base.registry import OPS, Attrs, Effects, OpDef, lookup
from farhand_core.specs import SCALAR_SPECS, TensorSpec
from farhand_core.transfer import wire
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.execution.families import Families
from farhand_server.hardware.devices import Device
from farhand_server.hardware.memory import Memory
from farhand_server.values import UNKNOWN, unwrap

_MAX_PLANS = 2048
_MAX_SIGNATURE_ITEMS = 8192  # in all plans of one template

_INT = pb.OPERAND_KIND_INT
_EXCHANGES = {
    "send": ([pb.OPERAND_KIND_TENSOR, _INT, _INT], 0),
    "receive": ([_INT], 1),
    "agree": ([_INT] * 4, 0),
}

Signature: TypeAlias = tuple[Any, ...]
"""The shape and dtype of each operand that is a tensor."""

Reader: TypeAlias = Callable[[Iterator[int], dict[int, Any]], tuple[list[Any], Signature]]
Runner: TypeAlias = Callable[[list[Any]], Sequence[Array]]


class Template:
    """The op and its attributes are looked at only when it runs, so a bad one fails as a value.

    Attributes:
        read: Takes one instruction's operands from the words. Returns them and their signature.
        runners: What runs the op on operands of each signature that `prepare` has seen.
        targets: The positions of the operands that it changes if they are variables.
        is_outward: Whether its ops may reach outside a session that has to know, for a replay.
        is_exchange: Whether it is "send", "receive" or "agree", which have no kernel.
    """

    def __init__(
        self,
        define: pb.Define,
        device: Device,
        check_cancelled: Callable[[], None],
        is_spent: Callable[[Any], bool],
        look_ahead: Callable[[list[Any]], None],
    ) -> None:
        """Takes what the running op may ask of its executor.

        Args:
            is_spent: Tells whether an operand is about to be released.
            look_ahead: Hears the operands of a large elementwise op, and may raise to put it off.
        """
        if len(define.operands) > MAX_OPERANDS or define.results > MAX_OPERANDS:
            raise LimitExceededError(f"an op has at most {MAX_OPERANDS} operands or results")
        if not set(define.operands) <= {pb.OPERAND_KIND_TENSOR, *wire.SCALAR_READERS}:
            raise InvalidArgumentError(f"template {define.id} has an unknown kind of operand")
        if max(define.targets, default=-1) >= len(define.operands):
            raise InvalidArgumentError(f"template {define.id} has a target that is no operand")
        self.is_exchange = define.op in _EXCHANGES and not define.function
        if self.is_exchange and (define.operands[:], define.results) != _EXCHANGES[define.op]:
            raise InvalidArgumentError(f"template {define.id} has the wrong form for {define.op}")
        self.is_outward = False
        self.name = define.op
        self.targets = define.targets[:]
        self.device = device
        self.result_count = define.results
        self.read = _reader(define.operands)
        self.runners: dict[Signature, Runner] = {}
        self._families: Families[Runner] = Families()
        self.define = pb.Define()
        self.define.CopyFrom(define)  # or it would keep its whole batch in memory
        self.donates = define.donate
        self._check_cancelled = check_cancelled
        self._is_spent = is_spent
        self._look_ahead = look_ahead

    @functools.cached_property
    def is_barrier(self) -> bool:
        """Tells whether all earlier ops must have run before this one starts."""
        if self.is_exchange:
            return self.name == "agree"
        op = None if self.define.function else OPS.get(self.name)
        return op is None or bool(self.targets or op.effects & (Effects.EXTERNAL | Effects.CUSTOM))

    @functools.cached_property
    def is_view(self) -> bool:
        op, copy = OPS.get(self.name), self.define.attrs.get("copy")
        if op is None or isinstance(op, StatefulOp) or self.define.function:
            return False
        return bool(op.aliases) and self.result_count == 1 and not (copy and copy.boolean)

    @functools.cached_property
    def changes(self) -> Sequence[int]:
        """The same as `targets`, even if the client sees to failures and so has named none."""
        with contextlib.suppress(Exception):  # then it changes nothing, since it can't run
            if isinstance(op := self._op(), StatefulOp):
                return op.targets(len(self.define.operands))
        return ()

    @property
    def is_cancellable(self) -> bool:
        """Making a variable or a view is not: it costs nothing, and would stay unusable."""
        op = OPS.get(self.name)
        return not (self.is_view or (isinstance(op, StatefulOp) and op.makes_cell))

    def plan(self, operands: list[Any]) -> Plan:
        """Raises for operands that failed, or don't fit."""
        specs = _specs(operands)
        return Plan(self._op(), specs, self._attrs(), self.device.xp, self.device.memory)

    def prepare(self, operands: list[Any], signature: Signature) -> Runner:
        """Makes the runner for a new signature."""
        runner = self._families.get(signature) or self._new_runner(operands, signature)
        count = len(self.runners)
        if count >= _MAX_PLANS or count * len(signature) > _MAX_SIGNATURE_ITEMS:
            self.runners.clear()
        self.runners[signature] = runner
        return runner

    def _new_runner(self, operands: list[Any], signature: Signature) -> Runner:
        specs, op, attrs = _specs(operands), self._op(), self._attrs()
        plan = Plan(op, specs, attrs, self.device.xp, self.device.memory)
        if len(plan.results) != self.result_count:
            raise InvalidArgumentError(
                f"the op has {len(plan.results)} results, not {self.result_count}"
            )
        runner: Runner = plan.run
        if plan.nbytes > SMALL_BYTES or (not plan.always_aliases and any(map(_is_large, operands))):
            may_reuse = (lambda _: True) if self.donates else self._is_spent
            step = None
            if plan.single and self.device.xp is np and not self.is_barrier:
                step = step_of(op, specs, attrs, plan.results[0])
            runner = LargeRunner(plan, self.device.memory, may_reuse, step, self._look_ahead)
        elif plan.always_aliases and not self.is_view and any(map(_is_large, operands)):
            runner = functools.partial(_run_on_a_part, plan, self.device.memory)
        elif self.donates:  # a small result is checked against the limit once it exists
            runner = lambda operands: plan.run(operands, plan.can_overwrite(operands))  # noqa: E731
        self._families.add(signature, op, attrs, plan, runner)
        return runner

    def _attrs(self) -> Attrs:
        return {name: wire.decode_attribute(value) for name, value in self.define.attrs.items()}

    def _op(self) -> OpDef:
        if not self.define.function:
            return lookup(self.name)
        from farhand_server.execution import functions

        return functions.load(self.define.function, self.device.memory, self._check_cancelled)


@dataclass(frozen=True, slots=True)
class LargeRunner:
    """Reuses the first operand's memory if it may, or else reserves room for the results."""

    plan: Plan
    memory: Memory
    may_reuse: Callable[[Any], bool]
    step: Step | None  # if it can be fused
    look_ahead: Callable[[list[Any]], None]

    def __call__(self, operands: list[Any]) -> Sequence[Array]:
        if self.step and self.step.role is Role.MAP:
            self.look_ahead(operands)
        plan, memory, may_reuse = self.plan, self.memory, self.may_reuse
        # As in NumPy, `a * b + c` adds into the temporary that holds the product.
        if plan.can_overwrite(operands) and may_reuse(operands[0]):
            if not plan.scratch:
                return memory.overwrite(plan.run, operands)
            with memory.reserved(plan.scratch, operands):
                return plan.run(operands, True)
        with memory.reading(plan.needs(operands), plan.reads(operands)):
            return plan.run(operands)


def _specs(operands: list[Any]) -> list[TensorSpec]:
    return [
        SCALAR_SPECS.get(type(x)) or TensorSpec(x.shape, x.dtype) for x in map(unwrap, operands)
    ]


def _run_on_a_part(plan: Plan, memory: Memory, operands: list[Any]) -> Sequence[Array]:
    """Reads back only the part of a spilled operand that the op copies, if it copies any."""
    if memory.spilled:
        for part in plan.reads(operands):
            memory.load(part)
    return plan.run(operands)


def _is_large(operand: Any) -> bool:
    return (
        type(operand) not in SCALAR_SPECS
        and math.prod(operand.shape) * operand.dtype.itemsize > SMALL_BYTES
    )


def _reader(kinds: Sequence[int]) -> Reader:
    """Most ops take one tensor or two, and reading those needs no loop."""
    scalar_readers = [wire.SCALAR_READERS.get(kind) for kind in kinds]
    if scalar_readers == [None]:
        return _read_one
    if scalar_readers == [None, None]:
        return _read_two
    head = len(kinds)
    while head and kinds[head - 1] == pb.OPERAND_KIND_INT:
        head -= 1
    if 0 < head <= len(kinds) - 2:  # as for a slice's bounds
        return _reader_with_ints(_reader(kinds[:head]), len(kinds) - head)

    def read(words: Iterator[int], values: dict[int, Any]) -> tuple[list[Any], Signature]:
        operands = []
        signature: list[Any] = []
        for read_scalar in scalar_readers:
            if read_scalar is None:
                x = values.get(next(words), UNKNOWN)
                signature += (x.shape, x.dtype)
                operands.append(x)
            else:
                operands.append(read_scalar(words))
        return operands, tuple(signature)

    return read


def _reader_with_ints(read_head: Reader, count: int) -> Reader:
    def read(words: Iterator[int], values: dict[int, Any]) -> tuple[list[Any], Signature]:
        head = operands, _ = read_head(words, values)
        operands += wire.read_ints(words, count)
        return head

    return read


def _read_one(words: Iterator[int], values: dict[int, Any]) -> tuple[list[Any], Signature]:
    x = values.get(next(words), UNKNOWN)
    return [x], (x.shape, x.dtype)


def _read_two(words: Iterator[int], values: dict[int, Any]) -> tuple[list[Any], Signature]:
    x = values.get(next(words), UNKNOWN)
    y = values.get(next(words), UNKNOWN)
    return [x, y], (x.shape, x.dtype, y.shape, y.dtype)
