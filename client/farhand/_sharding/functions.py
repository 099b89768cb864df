"""A traced function on a mesh. Its ops make one plan, which each worker gets in one go.

Only where a value decides what comes next, as for a branch or the size of a mask, does the client
step in. The *stretches* between those nodes have a plan each.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._sharding import steps
from farhand._sharding.builder import Argument, Builder, Sharded, WouldWaitError
from farhand._sharding.overlap import overlapped
from farhand._sharding.planning import planned
from farhand._sharding.programs import Program
from farhand._sharding.steps import Agreed, Number, Step
from farhand_core.dtypes import Scalar, bool_
from farhand_core.graphs import ir
from farhand_core.graphs.ir import Graph, Node, Value
from farhand_core.ops import optimizers
from farhand_core.ops.base.registry import lookup
from farhand_core.ops.creation import FULL
from farhand_core.ops.variables import DELETE
from farhand_core.specs import SCALAR_SPECS
from farhand_core.transfer.wire import SCALAR_WRITERS

Drive: TypeAlias = Callable[[Graph, Sequence[Operand]], Sequence[TensorHandle]]

_OPTIMIZER_STEPS = optimizers.SGD_STEP, optimizers.MOMENTUM_STEP, optimizers.ADAM_STEP


class Stretch:
    """Nodes that are planned as if they were one op.

    Args:
        spent: The parameters that nothing needs afterwards. Each is freed after its last use.
    """

    def __init__(self, graph: Graph, spent: Collection[Value]) -> None:
        self.name = graph.name
        self._graph = graph
        self._spent = spent

    def compile(self, plan: Builder, arguments: Sequence[Argument], least_gather: int) -> Program:
        """Raises `WouldWaitError` with the first node whose plan depends on values."""
        values: dict[Value, Any] = dict(zip(self._graph.parameters, arguments, strict=True))
        for _, piece in itertools.chain(*[values[x] for x in self._spent]):
            piece.value.holder = self
        plan.may_wait = False
        groups: list[list[Step]] = []
        gathers = [(0, "")]
        for node in self._graph.nodes:
            op = lookup(node.op)
            operands = [values[x] if isinstance(x, Value) else _fixed(x) for x in node.inputs]
            try:
                made = planned(plan, op, operands, node.attrs)
            except WouldWaitError:
                raise WouldWaitError(node) from None
            results = made if isinstance(made, tuple) else (made,)
            values.update(zip(node.results, results, strict=True))
            gathers.append((plan.take_gathered([*operands, *results], least_gather), op.label))
            groups.append(plan.take_steps())
            for step in groups[-1] if node.site else ():
                for each in (step, *getattr(step, "runs", ())):
                    each.site = node.site
        outputs: list[Sharded] = [values[x] for x in self._graph.outputs]
        # Temporaries take their ids from the last result, so there has to be one.
        outputs = outputs or [plan.apply(FULL, 0, shape=(0,), dtype=bool_)]
        groups.append(plan.take_steps())
        wanted = [piece.value for x in outputs for _, piece in x]
        needed = set(steps.needed(list(itertools.chain(*groups)), wanted))
        groups = [
            steps.with_early_moves([x for x in group if x in needed], plan.crew.tile_bytes)
            for group in groups
        ]
        program = plan.finish(outputs, list(_agreed_together(overlapped(groups, wanted, plan.crew))))
        program.gathered, program.gatherer = max(gathers)
        return program


class _Part(NamedTuple):
    """`graph` has the function's nodes from `start` on. Without a `stretch`, it is driven."""

    start: int
    graph: Graph
    stretch: Any
    expired: list[Value]


class Routine:
    """Runs a function's graph on a mesh.

    Args:
        drive: Issues the ops of a graph one by one, as eager code would.
    """

    def __init__(self, mesh: Device, graph: Graph, drive: Drive) -> None:
        self._mesh, self._graph, self._drive = mesh, graph, drive
        self._nodes = [node for node in graph.nodes if node.op != ir.CONSTANT]
        self._arrays = {x.results[0]: x.constant for x in graph.nodes if x.constant is not None}
        self._constants: dict[Value, TensorHandle] = {}
        self._last_uses = {x: place for place, node in enumerate(self._nodes) for x in node.values}
        self._last_uses |= dict.fromkeys(graph.outputs, len(self._nodes))
        # A branch may give back the very handle that it was given.
        passed = {x for node in self._nodes if node.bodies for x in (*node.values, *node.results)}
        self._own = {x for node in self._nodes for x in node.results} - passed
        driven = {node for node in self._nodes if node.bodies or node.op == DELETE.name}
        self._parts = self._cut(0, len(self._nodes), driven)

    def __call__(self, operands: Sequence[Operand]) -> tuple[TensorHandle, ...]:
        for value, array in self._arrays.items():
            if value not in self._constants or not self._mesh._is_sound(self._constants[value]):
                self._constants[value] = self._mesh._upload(array)
        values: dict[Value, Any] = dict(zip(self._graph.parameters, operands, strict=True))
        values |= self._constants
        parts, place = self._parts, 0
        while place < len(parts):
            part = parts[place]
            try:
                values.update(zip(part.graph.outputs, self._run(part, values), strict=False))
            except WouldWaitError as error:
                finer = self._cut(part.start, part.start + len(part.graph.nodes), error.args)
                parts = self._parts = [*parts[:place], *finer, *parts[place + 1 :]]
                continue
            for value in part.expired:
                del values[value]
            place += 1
        return tuple([values[x] for x in self._graph.outputs])

    def _run(self, part: _Part, values: dict[Value, Any]) -> Any:
        given = [values[x] for x in part.graph.parameters]
        if part.stretch is None:
            return self._drive(part.graph, given)
        return self._mesh._execute(part.stretch, given, {}, False)

    def _cut(self, start: int, stop: int, driven: Collection[Node]) -> list[_Part]:
        alone = {place for place in range(start, stop) if self._nodes[place] in driven}
        edges = sorted({start, stop, *alone, *(place + 1 for place in alone)})
        return [self._part(a, b, a in alone) for a, b in itertools.pairwise(edges)]

    def _part(self, start: int, stop: int, is_driven: bool) -> _Part:
        nodes = self._nodes[start:stop]
        made = dict.fromkeys(x for node in nodes for x in node.results)
        inputs = dict.fromkeys(x for node in nodes for x in node.values if x not in made)
        outputs = [x for x in made if self._last_uses.get(x, 0) >= stop]
        graph = Graph(self._graph.name, tuple(inputs), tuple(nodes), tuple(outputs))
        expired = [x for x in inputs if self._last_uses[x] < stop]
        stretch = None if is_driven else Stretch(graph, self._own.intersection(expired))
        return _Part(start, graph, stretch, expired)


def _fixed(x: Scalar) -> Number:
    return Number(x, SCALAR_SPECS[type(x)], list(SCALAR_WRITERS[type(x)](x)))


def _agreed_together(order: Sequence[Step]) -> Iterator[Step]:
    """Has the workers agree once on an optimiser's steps, and not once for each variable."""

    def is_optimizing(step: Step) -> bool:
        return type(step) is Agreed and step.runs[0].op in _OPTIMIZER_STEPS

    group: Any
    for is_joint, group in itertools.groupby(order, is_optimizing):
        if is_joint:
            first, *others = group
            yield Agreed([run for step in (first, *others) for run in step.runs], first.site)
        else:
            yield from group
