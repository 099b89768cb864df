"""Several large ops as one sweep. A worker's queue and a traced function both come here."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from farhand_core.dtypes import Array, DType
from farhand_core.ops.base import sweeps, threads
from farhand_core.ops.base.broadcasting import ElementwiseOp, cost_of
from farhand_core.ops.base.cells import Ledger
from farhand_core.ops.base.copying import copy_into
from farhand_core.ops.base.parts import scratch_of
from farhand_core.ops.base.registry import Attrs, OpDef, bind
from farhand_core.ops.base.sweeps import Fold, Instruction, Loop, Order, Sweep
from farhand_core.ops.elementwise import POW
from farhand_core.ops.manipulation import CONCAT
from farhand_core.ops.reductions import SUM, ReductionOp
from farhand_core.ops.views import ASSIGN, spec_at, view_at
from farhand_core.specs import TensorSpec
from farhand_core.timeline import clock

MAX_STEPS = 96

_MAX_COURSES = 16


class Role(enum.Enum):
    """What an op does in a sweep. All but the first close it."""

    MAP = enum.auto()
    REDUCE = enum.auto()
    JOIN = enum.auto()
    WRITE = enum.auto()


@dataclass(frozen=True, eq=False)
class Step:
    """An op that can be part of a sweep, for operands of one signature.

    Attributes:
        kernel: The `Loop` of a map, or the `Fold` of a reduction.
    """

    role: Role
    operands: Sequence[TensorSpec]
    attrs: Attrs
    result: TensorSpec
    kernel: Any = None
    may_fail_midway: bool = False

    def can_take(self, position: int, producer: Step) -> bool:
        """Tells whether that operand can come block by block from `producer`."""
        if self.role is Role.MAP:
            return producer.role is Role.MAP and producer.result.shape == self.result.shape
        if self.role is Role.JOIN:
            is_alike = producer.result.dtype == self.result.dtype
            return is_alike and producer.role in (Role.MAP, Role.JOIN)
        return producer.role is Role.MAP and position == (1 if self.role is Role.WRITE else 0)


def step_of(
    op: OpDef, operands: Sequence[TensorSpec], attrs: Attrs, result: TensorSpec
) -> Step | None:
    """Returns the step for a valid call on the CPU, if it is large and of a kind that fuses."""
    specs = (*operands, result)
    if max(x.size for x in specs) < sweeps.MIN_SIZE or not all(x.known for x in specs):
        return None
    if isinstance(op, ElementwiseOp) and result.size:
        is_partial = op is POW and result.dtype.kind in "iu" and not operands[1].weak
        return Step(Role.MAP, operands, attrs, result, op.loop(np, *operands, **attrs), is_partial)
    if isinstance(op, ReductionOp) and type(fold := bind(op.kernel, np, operands, attrs)) is Fold:
        return Step(Role.REDUCE, operands, attrs, result, fold)
    if op is CONCAT:
        return Step(Role.JOIN, operands, attrs, result)
    if op is ASSIGN and spec_at(attrs["path"], result, operands[2:]).shape == operands[1].shape:
        return Step(Role.WRITE, operands, attrs, result)
    return None


class Call(NamedTuple):
    """Values are numbered: the operands from outside, and then the result of each call."""

    step: Step
    inputs: tuple[int, ...]


class Spoiled(Exception):
    """A sweep met `error` after it had begun to overwrite those operands, which are now lost."""

    def __init__(self, error: Exception, operands: Collection[int]) -> None:
        self.error = error
        self.operands = operands


class _Course(NamedTuple):
    """How a run goes, for operands of one layout.

    Attributes:
        homes: The results that take an operand's memory, each with that operand.
        fresh: The results that need memory of their own.
        nbytes: That memory, and what the reductions need.
        steps: The operands' strides in elements, if the sweep can run flat.
    """

    order: Order
    homes: dict[int, int]
    fresh: list[int]
    nbytes: int
    steps: sweeps.Shape | None


class Fused:
    """Maps of one shape, and the ops that close them. Its reductions are over the same axes.

    Whoever runs it must be ready to run the ops one by one. That is also the way to learn which
    of them fails, since an error here belongs to none.
    """

    def __init__(self, operand_count: int, calls: Sequence[Call], outputs: Sequence[int]) -> None:
        self._count = operand_count
        self._calls = dict(enumerate(calls, operand_count))
        self._outputs = outputs
        self._maps, self._reductions, self._joins, self._writes = (
            {value: call for value, call in self._calls.items() if call.step.role is role}
            for role in Role
        )
        self._shape = next(iter(self._maps.values())).step.result.shape
        self._mapped = {x for _, inputs in self._maps.values() for x in inputs if x < operand_count}
        self._stored = [x for x in outputs if x in self._maps or x in self._joins]
        self._is_safe = not any(call.step.may_fail_midway for call in calls)
        self._takes_ints = any(x.weak is int for s, _ in self._maps.values() for x in s.operands)
        self._heirs = {x: self._operands_over_by(x) for x in self._stored if x in self._maps}
        self._places = self._count_places()
        self._sweep, self._owners = self._compile(is_flat=False)
        self._courses: dict[tuple[Any, ...], _Course] = {}

    def run(
        self,
        operands: list[Any],
        spent: Collection[int],
        ledger: Ledger,
        check: Callable[[], None],
        times: list[int] | None = None,
        origins: sweeps.Origins | None = None,
    ) -> list[Array] | None:
        """Returns the outputs, or `None` if the operands' layouts don't suit one sweep.

        Whatever it raises but `Spoiled`, the operands are as they were.

        Args:
            spent: The operands that may be overwritten. Each is C-contiguous.
            check: Raises if it should stop. It is not asked once an operand is at stake.
            times: Gains the nanoseconds of each call, added up over the threads.
            origins: What the caller knows of where operands lie, which saves finding out.
        """
        layout = (*spent, *[x.strides for x in operands if type(x) is np.ndarray])
        if (course := self._courses.get(layout)) is None:
            if len(self._courses) >= _MAX_COURSES:
                self._courses.clear()
            if (course := self._course(operands, spent)) is None:
                return None
            self._courses[layout] = course
        order, homes, fresh, nbytes, steps = course
        arrays = [x if value in self._mapped else None for value, x in enumerate(operands)]
        spans = steps and sweeps.spans(arrays, self._shape, steps, origins or {})
        sweep, owners = self._flat if spans else (self._sweep, self._owners)
        nbytes += sweep.scratch_bytes * (threads.count() if sweep.is_shared else 1)
        if times is not None:
            sweep = _timed(sweep, owners, [x - self._count for x in self._reductions], times)
        with (ledger.reserved if homes else ledger.reading)(nbytes, operands):
            results = {value: operands[home] for value, home in homes.items()}
            for value in fresh:
                results[value] = self._allocate(value, operands, order)
            targets = self._targets(operands, results)
            arrays += targets
            if homes and self._takes_ints:
                self._rehearse(arrays)
            try:
                if steps and spans:
                    sweep.run_flat(spans, targets, steps, None if homes else check)
                else:
                    folded = sweep.run(arrays, order, None if homes else check)
                    results.update(zip(self._reductions, folded, strict=True))
            except Exception as error:
                if homes:
                    raise Spoiled(error, homes.values()) from None
                raise
        return [ledger.track(results[value], bool(homes)) for value in self._outputs]

    # What is decided once

    def _operands_over_by(self, value: int) -> list[int]:
        """Returns the operands that are like a map's result, and whose last use has come by it."""
        step, inputs = self._maps[value]
        alike = {
            x
            for call in self._maps.values()
            for x, spec in zip(call.inputs, call.step.operands, strict=True)
            if x < self._count and spec is step.result
        }
        later = {x for other, call in self._maps.items() if other > value for x in call.inputs}
        return sorted(alike - later - set(() if type(step.kernel) is np.ufunc else inputs))

    def _count_places(self) -> dict[int, int]:
        """Returns to how many arrays each value goes, as `_targets` will find."""
        places = {value: int(value in self._stored) for value in self._calls}
        for call in self._writes.values():
            places[call.inputs[1]] += 1
        for value, call in reversed(self._joins.items()):
            for part in call.inputs:
                if part in places:
                    places[part] += places[value]
        return places

    @property
    def _may_run_flat(self) -> bool:
        dtypes = [x.dtype for s, _ in self._maps.values() for x in (*s.operands, s.result)]
        is_native = all(dtype.kind in "biufc" for dtype in dtypes)
        return is_native and self._is_safe and len(self._shape) > 1 and len(self._maps) > 1

    @functools.cached_property
    def _flat(self) -> tuple[Sweep, list[int]]:
        return self._compile(is_flat=True)

    def _compile(self, *, is_flat: bool) -> tuple[Sweep, list[int]]:
        """Returns the sweep, and the call that each of its instructions belongs to."""
        last_use = {x: value for value, call in self._maps.items() for x in call.inputs}
        # These are read once all the loops have run.
        kept = {call.inputs[0] for call in self._reductions.values()}
        kept |= {value for value in self._maps if is_flat and self._places[value]}
        cast = {
            x for s, (_, x, *_) in self._writes.values() if s.operands[1].dtype != s.result.dtype
        }
        registers = {value: value for value in range(self._count)}
        next_target = self._count
        first_scratch = self._count + sum(self._places[value] for value in self._maps)
        scratch: list[DType] = []
        free: dict[DType, list[int]] = {}
        instructions, owners = [], []

        def give_up(values: Collection[int]) -> None:
            for register in (registers[x] for x in values if x not in kept):
                if register >= first_scratch:
                    free.setdefault(scratch[register - first_scratch], []).append(register)

        for value, (step, inputs) in self._maps.items():
            ended = {x for x in inputs if last_use[x] == value}
            # Any loop but a ufunc may read an operand after it has begun to write.
            if type(step.kernel) is np.ufunc:
                give_up(ended)
                ended.clear()
            targets = list(range(next_target, next_target := next_target + self._places[value]))
            if targets and not is_flat and value not in cast:
                registers[value] = targets.pop(0)
            elif free.get(step.result.dtype):
                registers[value] = free[step.result.dtype].pop()
            else:
                registers[value] = first_scratch + len(scratch)
                scratch.append(step.result.dtype)
            own = registers[value]
            instructions.append(Instruction(step.kernel, [registers[x] for x in inputs], own))
            instructions += [Instruction(sweeps.copy, [own], target) for target in targets]
            owners += [value - self._count] * (1 + len(targets))
            give_up(ended if value in last_use else {*ended, value})
        steps = [call.step for call in self._maps.values()]
        return Sweep(
            self._shape,
            self._count,
            instructions,
            scratch,
            folds=[(step.kernel, [registers[x]]) for step, (x,) in self._reductions.values()],
            itemsize=max(
                x.dtype.itemsize for s in steps for x in (*s.operands, s.result) if x.ndim
            ),
            cost=1 + sum(cost_of(step.kernel) for step in steps) + len(self._reductions),
        ), owners

    # What is decided for each layout

    def _course(self, operands: list[Any], spent: Collection[int]) -> _Course | None:
        orders = self._orders(operands)
        if len(orders) > 1 or (self._joins and orders != {None}):
            return None
        order, steps = sweeps.agreed(orders), None
        if order is None and self._may_run_flat:
            steps = self._sweep.common_steps(operands[x] for x in self._mapped)
        homes = self._homes(spent if self._is_safe else (), order)
        fresh = [x for x in (*self._stored, *self._writes) if x not in homes]
        nbytes = sum(self._calls[x].step.result.nbytes for x in (*fresh, *self._reductions))
        nbytes += sum(
            scratch_of(SUM, step.operands, [step.result], {})  # all folds keep the same partials
            for step, _ in self._reductions.values()
        )
        return _Course(order, homes, fresh, nbytes, steps)

    def _orders(self, operands: list[Any]) -> set[Order]:
        """Returns the layouts that the values which leave the sweep would have, op by op."""
        orders: dict[int, Order] = {}
        for value, (_, inputs) in self._maps.items():
            outer = sweeps.orders_of([operands[x] for x in inputs if x < self._count], self._shape)
            orders[value] = sweeps.agreed(outer | {orders[x] for x in inputs if x in orders})
        reduced = [call.inputs[0] for call in self._reductions.values()]
        found = {orders[x] for x in self._maps if self._places[x] or x in reduced}
        parts = [x for call in self._joins.values() for x in call.inputs if x < self._count]
        return found | {sweeps.order_of(operands[x]) for x in parts}

    def _homes(self, spent: Collection[int], order: Order) -> dict[int, int]:
        """Returns the results that can take an operand's memory, each with that operand."""
        targets = {inputs[0]: value for value, (_, inputs) in self._writes.items()}
        homes = {value: x for x, value in targets.items() if x in spent and x not in self._mapped}
        if spent and order is None:
            for value, heirs in self._heirs.items():
                for x in heirs:
                    if x in spent and x not in homes.values():
                        homes[value] = x
                        break
        return homes

    # What is done at each run

    def _allocate(self, value: int, operands: list[Any], order: Order) -> Array:
        step, inputs = self._calls[value]
        if step.role is Role.WRITE:
            return copy_into(np.empty(step.result.shape, step.result.dtype), operands[inputs[0]])
        return sweeps.empty(step.result.shape, step.result.dtype, order)

    def _targets(self, operands: list[Any], results: dict[int, Array]) -> list[Array]:
        """Returns the arrays that the maps fill. The other parts of joins are copied here."""
        places = {value: [results[value]] for value in self._stored}
        for value, (step, (_, source, *positions)) in self._writes.items():
            view = view_at(np, step.attrs["path"], results[value], [operands[x] for x in positions])
            places.setdefault(source, []).append(view)
        for value, (step, parts) in reversed(self._joins.items()):
            axis, stop = step.attrs["axis"] % step.result.ndim, 0
            for part, spec in zip(parts, step.operands, strict=True):
                key = (*(slice(None),) * axis, slice(stop, stop := stop + spec.shape[axis]))
                for whole in places.get(value, ()):
                    if part < self._count:
                        copy_into(whole[key], operands[part])
                    else:
                        places.setdefault(part, []).append(whole[key])
        return [place for value in self._maps for place in places.get(value, ())]

    def _rehearse(self, arrays: list[Any]) -> None:
        """Runs the loops on one element, so that an int which they refuse raises before a write."""
        registers = [np.ones(1, x.dtype) if getattr(x, "ndim", 0) else x for x in arrays]
        registers += [np.empty(1, dtype) for dtype in self._sweep.scratch]
        sweeps.evaluate(self._sweep.instructions, registers)


def _timed(sweep: Sweep, owners: list[int], reducers: list[int], times: list[int]) -> Sweep:
    def timed(loop: Loop, owner: int) -> Loop:
        def run(*operands: Any, **options: Any) -> Any:
            start = clock()
            result = loop(*operands, **options)
            elapsed = clock() - start
            times[owner] += elapsed
            return result

        return run

    loops = zip(sweep.instructions, owners, strict=True)
    folds = zip(sweep.folds, reducers, strict=True)
    return replace(
        sweep,
        instructions=[
            x if x.loop is sweeps.copy else x._replace(loop=timed(x.loop, owner))
            for x, owner in loops
        ],
        folds=[(replace(x, reduce=timed(x.reduce, owner)), at) for (x, at), owner in folds],
    )
