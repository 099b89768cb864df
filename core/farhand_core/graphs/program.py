"""Running a graph on one device. The local device and the workers share this."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy import ndarray

from farhand_core.errors import InvalidArgumentError, UnsupportedError
from farhand_core.graphs import ir
from farhand_core.graphs.fused import Spoiled
from farhand_core.graphs.fusion import compile_body
from farhand_core.graphs.inference import covers
from farhand_core.graphs.ir import Graph, Node, Value
from farhand_core.memory.ownership import is_writable
from farhand_core.ops.base.cells import Ledger, StatefulOp
from farhand_core.ops.base.labels import Unlabelled
from farhand_core.ops.base.plan import Plan
from farhand_core.ops.base.registry import OPS, Effects, Namespace, Specialized, lookup
from farhand_core.ops.views import GETITEM, SELECT
from farhand_core.specs import TensorSpec, actual_spec, spec_of
from farhand_core.timeline import NodeTimer, node_timer

_SMALL_BYTES = 64 << 10  # results up to this size are accounted for together, not one by one
_MAX_PLANS = 64

_Run: TypeAlias = Callable[[list[Any]], Sequence[Any]]
_Work: TypeAlias = tuple[Callable[..., Any], int | None, int | None, int]
"""A bare kernel, with the slots of its one or two operands and of its result.

Any other work has no such slots, and is a function that reads and fills what it needs of them all.
"""

_Step: TypeAlias = tuple[*_Work, list[int], Node]  # with the slots that nothing reads after it


class Host(Protocol):
    """What a running graph needs from its device."""

    @property
    def ledger(self) -> Ledger: ...

    def check_cancelled(self) -> None:
        """Raises if the call should stop. Loops and large ops ask before they go on."""

    def blame(self, error: Exception, node: Node) -> Exception:
        """Returns what to raise for `error`. One that is blamed already comes back as it is."""


@dataclass(frozen=True, eq=False, kw_only=True)
class FunctionOp(StatefulOp):
    """A whole graph as one op, whose operands are its parameters. It is not registered."""

    graph: Graph

    def targets(self, count: int) -> Sequence[int]:
        updated: set[Value] = set()
        for node in self.graph.nodes:
            if any(getattr(OPS.get(x.op), "updates", False) for x in ir.walk([node])):
                updated.update(node.values)
        return [position for position, x in enumerate(self.graph.parameters) if x in updated]


def function_op(graph: Graph, host: Host, definition: bytes = b"") -> FunctionOp:
    """Returns the op that runs a valid graph. `definition` is the graph's encoded form."""

    def infer(*operands: TensorSpec) -> tuple[TensorSpec, ...]:
        expected = [parameter.spec for parameter in graph.parameters]
        if len(operands) != len(expected) or not all(map(covers, expected, operands)):
            raise InvalidArgumentError(f"takes {expected}, not {list(operands)}")
        return tuple(value.spec for value in graph.outputs)

    @functools.cache
    def compiled(xp: Namespace) -> Callable[..., Sequence[Any]]:
        program = Program(graph, xp, host)
        return lambda *operands: program.run(list(operands))

    return FunctionOp(
        name=graph.name,
        infer=infer,
        kernel=Specialized(lambda xp, *operands: compiled(xp)),
        aliases=True,  # a program accounts for its own memory
        axes=Unlabelled("each of its ops has a rule of its own"),
        effects=ir.effects_of(graph.nodes),
        graph=graph,
        definition=definition,
    )


class Program:
    """A graph with its kernels chosen, and a slot for each value until its last use."""

    def __init__(self, graph: Graph, xp: Namespace, host: Host) -> None:
        self._xp = xp
        self._host = host
        self._plans: dict[Any, Plan] = {}  # since an unrolled loop repeats a few signatures
        slots = {value: slot for slot, value in enumerate(graph.values())}
        self._initial: list[Any] = [None] * len(slots)
        self._outputs = [slots[value] for value in graph.outputs]
        self._steps: list[_Step] = []
        expired = ir.last_uses(graph)
        for node in graph.nodes:
            if node.op == ir.CONSTANT:
                self._initial[slots[node.results[0]]] = xp.asarray(node.constant)
            elif node.op != ir.CUSTOM_GRADIENT:
                inputs = [slots[x] if isinstance(x, Value) else self._hold(x) for x in node.inputs]
                results = [slots[value] for value in node.results]
                ended = [slots[value] for value in expired[node]]
                over = [index for index, x in enumerate(node.inputs) if x in expired[node]]
                self._steps.append((*self._work(node, inputs, results, over), ended, node))
        self._rest = self._initial[len(graph.parameters) :]
        self._small_bytes = _peak_of_small_values(graph, expired)

    def run(self, operands: list[Any]) -> list[Any]:
        """Returns the outputs. It empties `operands`, so that each can be freed or reused."""
        slots = operands + self._rest
        operands.clear()
        if self._small_bytes <= _SMALL_BYTES:
            return self._run(slots)
        with self._host.ledger.reserved(self._small_bytes):
            return self._run(slots)

    def _run(self, slots: list[Any]) -> list[Any]:
        timer, asarray = node_timer.get(), self._xp.asarray
        steps = self._steps if timer is None else self._timed(timer)
        try:
            # No variable may hold a value, or its next update would take it for shared.
            for run, first, second, result, expired, node in steps:  # noqa: B007
                if first is None:
                    run(slots)
                else:
                    slots[result] = (
                        run(slots[first]) if second is None else run(slots[first], slots[second])
                    )
                    if type(slots[result]) is not ndarray:  # NumPy's 0-d results are scalars
                        slots[result] = asarray(slots[result])
                for slot in expired:
                    slots[slot] = None
        except Exception as error:
            slots.clear()  # the traceback would keep them all alive
            raise self._host.blame(error, node) from error.__cause__
        return [*map(slots.__getitem__, self._outputs)]

    def _timed(self, timer: NodeTimer) -> Iterator[_Step]:
        """Yields the steps, and times each. A branch or a loop leaves that to its bodies."""
        for step in self._steps:
            *_, node = step
            if node.op in (ir.COND, ir.WHILE_LOOP):
                yield step
                continue
            names = dict.fromkeys(x.op for x in ir.walk([node]) if x.op not in ir.STRUCTURAL)
            stop = timer(" + ".join(names), node.site)
            yield step
            stop()

    def _hold(self, number: Any) -> int:
        self._initial.append(number)
        return len(self._initial) - 1

    def _work(self, node: Node, inputs: list[int], results: list[int], over: list[int]) -> _Work:
        """`over` has the positions of the inputs that nothing reads afterwards."""
        # A small op runs bare: allocating is quicker than asking who else holds a buffer.
        if _is_small_op(node) or _is_view(node):
            specs = tuple(map(spec_of, node.inputs))
            key = node.op, specs, repr(node.attrs), *(value.spec for value in node.results)
            plan = self._plans.get(key) or self._plans.setdefault(key, self._plan(node, specs))
            if plan.single and inputs and _gives_what_it_says(node):
                return _bare(plan.kernel, inputs, results[0], self._xp.asarray)
        return _on_slots(self._compile(node, over), inputs, results)

    def _compile(self, node: Node, over: list[int]) -> _Run:
        programs = [Program(body, self._xp, self._host) for body in node.bodies]
        match node.op:
            case ir.COND:
                return lambda operands: programs[0 if operands.pop(0) else 1].run(operands)
            case ir.WHILE_LOOP:
                return self._loop(node, *programs)
            case ir.FUSED:
                return self._fused(node.bodies[0], programs[0], over)
            case ir.GRADIENT:
                raise UnsupportedError("a gradient over unknown sizes can't run as one op")
        specs, reuses = tuple(map(spec_of, node.inputs)), node.overwrites and 0 in over
        if all(spec.known for spec in specs):
            return self._planned(node, specs, reuses)
        plan = functools.lru_cache(_MAX_PLANS)(lambda specs: self._planned(node, specs, reuses))
        return lambda operands: plan(tuple(map(actual_spec, operands)))(operands)

    def _plan(self, node: Node, specs: tuple[TensorSpec, ...]) -> Plan:
        plan = Plan(lookup(node.op), specs, node.attrs, self._xp, self._host.ledger)
        for value, spec in zip(node.results, plan.results, strict=True):
            if not covers(value.spec, spec):
                raise InvalidArgumentError(f"gives {spec}, but the graph expects {value.spec}")
        return plan

    def _planned(self, node: Node, specs: tuple[TensorSpec, ...], reuses: bool) -> _Run:
        plan, host = self._plan(node, specs), self._host
        only_writes = not plan.scratch and all(map(_is_small, specs[1:]))

        def run_large(operands: list[Any]) -> Sequence[Any]:
            host.check_cancelled()
            if reuses and plan.can_overwrite(operands):
                if only_writes:
                    return list(host.ledger.overwrite(plan.run, operands))
                with host.ledger.reserved(plan.scratch, operands):
                    return list(map(host.ledger.track, plan.run(operands, True)))
            with host.ledger.reading(plan.needs(operands), plan.reads(operands)):
                arrays = plan.run(operands)
            return list(map(host.ledger.track, arrays))

        if all(map(_is_small, [*specs, *(value.spec for value in node.results)])):
            return plan.run
        return run_large

    def _fused(self, body: Graph, op_by_op: Program, over: list[int]) -> _Run:
        if self._xp is not np or not (compiled := compile_body(body)):
            return op_by_op.run
        (kernel, numbers), host = compiled, self._host

        def run(operands: list[Any]) -> Sequence[Any]:
            spent = [x for x in over if is_writable(operator.itemgetter(x), operands, holders=2)]
            try:
                host.check_cancelled()
                arrays = kernel.run(operands + numbers, spent, host.ledger, host.check_cancelled)
            except Spoiled as spoiled:
                raise spoiled.error from None
            except Exception:  # op by op, it will show whose fault it is
                arrays = None
            return arrays or op_by_op.run(operands)

        return run

    def _loop(self, node: Node, condition: Program, step: Program) -> _Run:
        count, keeps_history = len(node.bodies[1].outputs), node.attrs.get("history", False)
        xp, host = self._xp, self._host
        kept = [i for i in range(count) if keeps_history and i not in node.attrs.get("unkept", ())]

        def stack(rows: list[Any], last: Any) -> Any:
            with host.ledger.reading(sum(row.nbytes for row in rows), rows):
                stacked = xp.stack(rows) if rows else xp.zeros((0, *last.shape), last.dtype)
            return host.ledger.track(stacked)

        def run(operands: list[Any]) -> Sequence[Any]:
            carried, others = operands[:count], operands[count:]
            operands.clear()
            history: list[list[Any]] = [[] for _ in carried]
            iteration = 0
            while condition.run([iteration, *carried, *others]).pop():
                host.check_cancelled()
                for position in kept:
                    history[position].append(host.ledger.track(carried[position]))
                # Only the step holds what is carried, so that it can work in place.
                carried = [iteration, *carried, *others]
                carried = step.run(carried)
                iteration += 1
            if not keeps_history:
                return carried
            stacks = list(map(stack, history, carried))
            return [xp.asarray(iteration, "int64"), *stacks]

        return run


def _bare(
    kernel: Callable[..., Any], inputs: list[int], result: int, asarray: Callable[[Any], Any]
) -> _Work:
    if len(inputs) <= 2:
        return kernel, inputs[0], inputs[1] if len(inputs) == 2 else None, result
    operands = operator.itemgetter(*inputs)

    def step(slots: list[Any]) -> None:
        slots[result] = asarray(kernel(*operands(slots)))

    return step, None, None, 0


def _on_slots(run: _Run, inputs: list[int], results: list[int]) -> _Work:
    def step(slots: list[Any]) -> None:
        made = run([*map(slots.__getitem__, inputs)])
        if len(results) == 1:
            (slots[results[0]],) = made
            return
        for slot, value in zip(results, made, strict=True):
            slots[slot] = value

    return step, None, None, 0


def _gives_what_it_says(node: Node) -> bool:
    """Tells whether a result is an array of the promised spec, as a user's kernel's may not be."""
    op = lookup(node.op)
    return Effects.CUSTOM not in op.effects and not (isinstance(op, StatefulOp) and op.makes_cell)


def _is_small(spec: TensorSpec) -> bool:
    return spec.known and spec.nbytes <= _SMALL_BYTES


def _is_small_op(node: Node) -> bool:
    specs = map(spec_of, (*node.inputs, *node.results))
    return node.op not in ir.STRUCTURAL and all(map(_is_small, specs))


def _is_view(node: Node) -> bool:
    """Tells whether a node takes a row, say, which needs no room and looks at no values."""
    if node.op not in OPS or OPS[node.op].aliases is not True or node.attrs.get("copy"):
        return False
    if node.op in (GETITEM.name, SELECT.name):  # whose kernels go by no size
        return node.results[0].spec.known and spec_of(node.inputs[0]).shape is not None
    return all(spec_of(x).known for x in (*node.inputs, *node.results))


def _peak_of_small_values(graph: Graph, expired: dict[Node, list[Value]]) -> int:
    live: dict[Value, int] = {}
    total = peak = 0
    for node in graph.nodes:
        for value in node.results:
            if _is_small(value.spec):
                live[value] = value.spec.nbytes
                total += value.spec.nbytes
        peak = max(peak, total)
        for value in expired[node]:
            total -= live.pop(value, 0)
    return peak
