"""Planning many nodes of a traced function as if they were one op.

Counters and flags that follow from constants alone are worked out meanwhile. So a branch on one
is just its body, and a loop of fixed length, such as a `scan` or its gradient, is unrolled.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from farhand._sharding import steps
from farhand._sharding.builder import Argument, Builder, Sharded, WouldWaitError
from farhand._sharding.counters import foreseen, worked_out
from farhand._sharding.overlap import overlapped
from farhand._sharding.planning import planned
from farhand._sharding.programs import Program
from farhand._sharding.steps import Agreed, Number, Step
from farhand_core.dtypes import Array, Scalar, bool_, int64
from farhand_core.graphs import ir
from farhand_core.graphs.ir import Graph, Node, Value
from farhand_core.ops import optimizers
from farhand_core.ops.base.registry import Attrs, OpDef, lookup
from farhand_core.ops.creation import FULL
from farhand_core.ops.manipulation import STACK
from farhand_core.ops.variables import DELETE
from farhand_core.specs import DONE
from farhand_core.transfer.wire import SCALAR_WRITERS

MAX_UNROLLED = 4096
"""The most ops that one loop may add to a plan. Making a plan takes far longer than running it."""

_OPTIMIZER_STEPS = optimizers.SGD_STEP, optimizers.MOMENTUM_STEP, optimizers.ADAM_STEP


class Stretch:
    """Its operands are the graph's parameters, and then the constants.

    Args:
        constants: Those that the nodes use, in their bodies too.
        spent: The parameters that nothing needs afterwards. Each is freed after its last use.
    """

    def __init__(
        self, graph: Graph, constants: Mapping[Value, Array], spent: Collection[Value]
    ) -> None:
        self.name = graph.name
        self.constants = constants
        self._graph = graph
        self._spent = spent

    def compile(self, plan: Builder, arguments: Sequence[Argument], least_gather: int) -> Program:
        """Raises `WouldWaitError` with the first node whose plan depends on values."""
        names = *self._graph.parameters, *self.constants
        values: dict[Value, Any] = dict(zip(names, arguments, strict=True))
        for _, piece in itertools.chain(*[values[x] for x in self._spent]):
            piece.value.holder = self
        plan.may_wait = False
        walk = _Walk(plan, {x: values[x] for x in self.constants}, least_gather)
        for x, array in self.constants.items():
            walk.note(values[x], array)
        for node in self._graph.nodes:
            try:
                walk.add(node, values)
            except WouldWaitError:
                raise WouldWaitError(node) from None
        outputs: list[Sharded] = [values[x] for x in self._graph.outputs]
        # Temporaries take their ids from the last result, so there has to be one.
        outputs = outputs or [plan.apply(FULL, 0, shape=(0,), dtype=bool_)]
        groups = [*walk.groups, plan.take_steps()]
        wanted = [piece.value for x in outputs for _, piece in x]
        needed = set(steps.needed(list(itertools.chain(*groups)), wanted))
        groups = [
            steps.with_early_moves(own, plan.crew.tile_bytes)
            for group in groups
            if (own := [x for x in group if x in needed])
        ]
        order = _agreed_together(overlapped(groups, wanted, plan.crew))
        program = plan.finish(outputs, list(order))
        program.gathered, program.gatherer = walk.largest_gather
        return program


@functools.lru_cache(maxsize=16)
def in_a_row(calls: tuple[tuple[Any, ...], ...]) -> Stretch:
    """Returns a stretch of updates, each given as its op, its operand count and its attributes."""

    def values(count: int) -> tuple[Value, ...]:
        return tuple([Value("", DONE) for _ in range(count)])  # plans go by the operands' specs

    nodes = tuple([Node(op.name, values(n), values(1), dict(attrs)) for op, n, *attrs in calls])
    parameters = tuple([x for node in nodes for x in node.values])
    return Stretch(Graph(nodes[0].op, parameters, nodes, ()), {}, ())


class _Walk:
    """Adds nodes to a plan.

    Attributes:
        groups: The steps of each op so far.
        largest_gather: Its bytes, and the op that needs it.
    """

    def __init__(self, plan: Builder, constants: dict[Value, Sharded], least_gather: int) -> None:
        self.groups: list[list[Step]] = []
        self.largest_gather = 0, ""
        self._plan = plan
        self._constants = constants
        self._least_gather = least_gather
        self._known: dict[Argument, Array | Scalar] = {}

    def add(self, node: Node, values: dict[Value, Any]) -> None:
        """Enters its results in `values`."""
        operands = [values[x] if isinstance(x, Value) else self._fixed(x) for x in node.inputs]
        results: Sequence[Sharded]
        match node.op:
            case ir.CONSTANT:
                results = [self._constants[node.results[0]]]
            case ir.CUSTOM_GRADIENT:
                results = []
            case ir.FUSED:
                results = self._body(node.bodies[0], operands)
            case ir.COND:
                results = self._body(node.bodies[not self._truth(operands[0])], operands[1:])
            case ir.WHILE_LOOP:
                results = self._loop(node, operands)
            case ir.GRADIENT | DELETE.name:
                raise WouldWaitError
            case name:
                results = self._op(lookup(name), operands, node.attrs, node.site)
        values.update(zip(node.results, results, strict=True))

    def note(self, x: Sharded, array: Array) -> None:
        self._known[x] = array
        if not x.layout.cut_axes:
            self._plan.known.update({piece.value: array for _, piece in x})

    def _fixed(self, x: Scalar) -> Number:
        number = Number(x, list(SCALAR_WRITERS[type(x)](x)))
        self._known[number] = x
        return number

    def _truth(self, x: Argument) -> bool:
        if x not in self._known:
            raise WouldWaitError
        return bool(self._known[x])

    def _body(self, graph: Graph, operands: Sequence[Argument]) -> list[Sharded]:
        values: dict[Value, Any] = dict(zip(graph.parameters, operands, strict=True))
        for node in graph.nodes:
            self.add(node, values)
        return [values[x] for x in graph.outputs]

    def _loop(self, node: Node, operands: list[Any]) -> list[Sharded]:
        condition, step = node.bodies
        rows, others = [operands[: len(step.outputs)]], operands[len(step.outputs) :]
        most = len(self.groups) + 2 * MAX_UNROLLED  # which loops within it might pass
        verdicts = foreseen(node, list(map(self._known.get, operands)))
        is_short = False in itertools.islice(verdicts, MAX_UNROLLED // len([*ir.walk([node])]) + 1)
        while is_short and len(self.groups) <= most:
            given = [self._fixed(len(rows) - 1), *rows[-1], *others]
            if not self._truth(self._body(condition, given)[0]):
                return self._history(node, rows) if node.attrs.get("history") else rows[-1]
            rows.append(self._body(step, given))
        raise WouldWaitError

    def _history(self, node: Node, rows: list[list[Sharded]]) -> list[Sharded]:
        def full(number: int, shape: tuple[int, ...], dtype: Any) -> Sharded:
            attrs = {"shape": shape, "dtype": dtype}
            return self._op(FULL, [self._fixed(number)], attrs, node.site)[0]

        made = [full(len(rows) - 1, (), int64)]
        for position, (*kept, last) in enumerate(zip(*rows, strict=True)):
            if kept and position not in node.attrs.get("unkept", ()):
                made += self._op(STACK, kept, {"axis": 0}, node.site)
            else:
                made.append(full(0, (0, *last.shape), last.dtype))
        return made

    def _op(self, op: OpDef, operands: list[Any], attrs: Attrs, site: int) -> Sequence[Sharded]:
        made = planned(self._plan, op, operands, attrs)
        results = made if isinstance(made, tuple) else (made,)
        gathered = self._plan.take_gathered([*operands, *results], self._least_gather)
        self.largest_gather = max(self.largest_gather, (gathered, op.label))
        self.groups.append(self._plan.take_steps())
        for step in self.groups[-1] if site else ():
            for each in (step, *getattr(step, "runs", ())):
                each.site = site
        specs = [x.spec for x in results]
        arrays = worked_out(op, list(map(self._known.get, operands)), attrs, specs)
        for x, array in zip(results, arrays, strict=False):
            self.note(x, array)
        return results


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
