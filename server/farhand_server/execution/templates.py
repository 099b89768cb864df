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
from farhand_core.memory.ownership import FIRST, is_writable
from farhand_core.ops.base.cells import SMALL_BYTES, StatefulOp
from farhand_core.ops.base.plan import Plan
from farhand_core.ops.base.registry import OPS, Attrs, Effects, OpDef, lookup
from farhand_core.ops.files import LOAD_ROWS
from farhand_core.ops.variables import READ
from farhand_core.specs import SCALAR_SPECS, TensorSpec, actual_spec
from farhand_core.transfer import wire
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.execution.families import Families
from farhand_server.execution.readers import Signature, reader
from farhand_server.hardware.devices import Device
from farhand_server.hardware.memory import Memory
from farhand_server.values import unwrap

_MAX_PLANS = 2048
_MAX_SIGNATURE_ITEMS = 8192  # in all plans of one template

_INWARD = Effects.RANDOM | Effects.VARIABLE
_INT = pb.OPERAND_KIND_INT
_EXCHANGES = {
    "send": ([pb.OPERAND_KIND_TENSOR, _INT, _INT], 0),
    "receive": ([_INT], 1),
    "agree": ([_INT] * 4, 0),
}

Runner: TypeAlias = Callable[[list[Any]], Sequence[Array]]

Shortcut: TypeAlias = Callable[..., Any]
"""A bare kernel, for a call whose result needs no room reserved. A 0-d result may be a scalar.

One that overwrites takes the list of operands, and returns `None` if the first is shared.
"""


class Template:
    """The op and its attributes are looked at only when it runs, so a bad one fails as a value.

    Attributes:
        read: Takes one instruction's operands from the words. Returns them and their signature.
        runners: What runs the op on operands of each signature that `prepare` has seen.
        shortcuts: What may stand in for some of those, while nothing is spilled.
        targets: The positions of the operands that it changes if they are variables.
        is_outward: Whether its ops may reach outside a session that has to know, for a replay or
            a prefetch.
        is_read: Whether it gives a variable's value.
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
        self.is_outward = define.op == LOAD_ROWS.name
        self.is_read = define.op == READ.name and not define.function
        self.name = define.op
        self.targets = define.targets[:]
        self.device = device
        self.result_count = define.results
        self.read = reader(tuple(define.operands))
        self.runners: dict[Signature, Runner] = {}
        self.shortcuts: dict[Signature, Shortcut] = {}
        self._families: Families[tuple[Runner, Shortcut | None]] = Families()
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
        """Making a variable or a view is not: it costs nothing, and would stay unusable.

        Nor is a read of a variable, whose value may have been sent ahead.
        """
        op = OPS.get(self.name)
        return not (self.is_view or self.is_read or (isinstance(op, StatefulOp) and op.makes_cell))

    def pass_over(self, words: Iterator[int], values: Any) -> None:
        """Takes an instruction's words from its site on, and looks its operands up in `values`."""
        next(words)
        self.read(words, values)
        for _ in range(self.result_count):
            next(words)

    def turn_outward(self) -> None:
        self.is_outward = True
        self.shortcuts.clear()

    def plan(self, operands: list[Any]) -> Plan:
        """Raises for operands that failed, or don't fit."""
        specs = _specs(operands)
        return Plan(self._op(), specs, self._attrs(), self.device.xp, self.device.memory)

    def prepare(self, operands: list[Any], signature: Signature) -> Runner:
        """Makes the runner for a new signature."""
        runner, shortcut = self._families.get(signature) or self._new_runner(operands, signature)
        count = len(self.runners)
        if count >= _MAX_PLANS or count * len(signature) > _MAX_SIGNATURE_ITEMS:
            self.runners.clear()
            self.shortcuts.clear()
        self.runners[signature] = runner
        if shortcut and not self.is_outward:
            self.shortcuts[signature] = shortcut
        return runner

    def _new_runner(
        self, operands: list[Any], signature: Signature
    ) -> tuple[Runner, Shortcut | None]:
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
        is_plain = not self.define.function and op.effects in _INWARD and plan.single
        is_plain &= not (isinstance(op, StatefulOp) and op.makes_cell)
        is_on_cpu = self.define.device == 0 and self.device.xp is np
        ways = runner, self._shortcut(plan, runner, operands) if is_plain and is_on_cpu else None
        self._families.add(signature, op, attrs, plan, ways)
        return ways

    def _shortcut(self, plan: Plan, runner: Runner, operands: list[Any]) -> Shortcut | None:
        large = runner if type(runner) is LargeRunner else None
        if self.donates:
            if not plan.in_place or plan.scratch or (large and large.may_wait):
                return None
            return _overwriting(plan.in_place, large.memory if large else None)
        (result,) = plan.results
        is_small = result.known and result.nbytes <= SMALL_BYTES
        if plan.always_aliases:
            is_small = is_small or self.is_view or not any(map(_is_large, operands))
        return plan.kernel if is_small and not large else None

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

    @property
    def may_wait(self) -> bool:
        return self.step is not None and self.step.role is Role.MAP

    def __call__(self, operands: list[Any]) -> Sequence[Array]:
        if self.may_wait:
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


def _overwriting(kernel: Callable[..., Array], memory: Memory | None) -> Shortcut:
    """Takes the memory only if the target is large enough to be spilled."""

    def run(operands: list[Any], _: bool) -> Array:
        return kernel(*operands)

    def overwrite(operands: list[Any]) -> Array | None:
        if not is_writable(FIRST, operands, 2):
            return None
        return kernel(*operands) if memory is None else memory.overwrite(run, operands)

    return overwrite


def _specs(operands: list[Any]) -> list[TensorSpec]:
    return [actual_spec(unwrap(x)) for x in operands]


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
