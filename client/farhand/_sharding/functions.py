"""A traced function on a mesh. Its ops make one plan, which each worker gets in one go.

Only where a value decides what comes next, as for a branch or the size of a mask, does the client
step in. The *stretches* between those nodes have a plan each, and so have their bodies.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from farhand._runtime.device import Operand, TensorHandle
from farhand._runtime.local import LOCAL
from farhand._sharding.builder import WouldWaitError
from farhand._sharding.counters import foreseen, is_counter
from farhand._sharding.handles import MeshHandle
from farhand._sharding.movement import reshard
from farhand._sharding.stretches import Stretch
from farhand_core.dtypes import Array
from farhand_core.graphs import ir
from farhand_core.graphs.ir import Graph, Node, Value
from farhand_core.ops.views import ASSIGN

_Body: TypeAlias = Callable[[Sequence[Operand]], Sequence[TensorHandle]]
Drive: TypeAlias = Callable[
    [Graph, Sequence[Operand], Mapping[Graph, _Body]], Sequence[TensorHandle]
]
"""Issues the ops of a graph one by one, as eager code would, but for the bodies given."""


class _Part(NamedTuple):
    """`graph` has the function's nodes from `start` on. Without a `stretch`, it is driven."""

    start: int
    graph: Graph
    stretch: Any
    expired: list[Value]


class Routine:
    """Runs a function's graph on a mesh.

    Args:
        is_step: Whether it is the step of a loop that keeps no history. It then uses up what it
            made the last time, so that writing one row of that costs only the row.
    """

    def __init__(self, mesh: Any, graph: Graph, drive: Drive, is_step: bool = False) -> None:
        self._mesh, self._graph, self._drive = mesh, graph, drive
        self._nodes = [node for node in graph.nodes if node.op != ir.CONSTANT]
        self._arrays: dict[Value, Array] = {
            x.results[0]: x.constant for x in ir.walk(graph.nodes) if x.constant is not None
        }
        self._constants: dict[Value, TensorHandle] = {}
        self._last_uses = {x: place for place, node in enumerate(self._nodes) for x in node.values}
        self._last_uses |= dict.fromkeys(graph.outputs, len(self._nodes))
        # A branch may give back the very handle that it was given.
        passed = {x for node in self._nodes if node.bodies for x in (*node.values, *node.results)}
        self._own = {x for node in self._nodes for x in node.results} - passed
        carried = zip(graph.parameters[1:], graph.outputs, strict=False) if is_step else ()
        self._reused = {
            x for x, new in carried if new in self._own and graph.outputs.count(new) == 1
        } - passed
        self._own |= self._reused
        self._bodies: dict[Graph, Routine] = {}
        self._parts = self._cut(0, len(self._nodes), ())

    def __call__(self, operands: Sequence[Operand]) -> tuple[TensorHandle, ...]:
        values: dict[Value, Any] = dict(zip(self._graph.parameters, operands, strict=True))
        if self._reused and operands[0] == 0:  # the first values are the caller's
            values |= {x: self._for_reuse(x, values[x]) for x in self._reused}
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
        return tuple([values[x] if x in values else self._constant(x) for x in self._graph.outputs])

    def _run(self, part: _Part, values: dict[Value, Any]) -> Any:
        given = [values[x] if x in values else self._constant(x) for x in part.graph.parameters]
        if part.stretch is None:
            (node,), bodies = part.graph.nodes, dict[Graph, _Body](self._bodies)
            if node.op == ir.WHILE_LOOP and not ir.effects_of(node.bodies[0].nodes):
                bodies[node.bodies[0]] = self._condition(part.graph, given)
            return self._drive(part.graph, given, bodies)
        given += map(self._constant, part.stretch.constants)
        return self._mesh._execute(part.stretch, given, {}, False)

    def _condition(self, graph: Graph, given: list[Any]) -> _Body:
        """Reads a loop's counters once. If they decide its length, no step is waited for."""
        (loop,), pairs = graph.nodes, zip(graph.parameters, given, strict=True)
        scalars = {x: y for x, y in pairs if x.spec.shape == () and not x.is_variable}
        counters = {x: y for x, y in scalars.items() if not x.spec.weak and is_counter(x.spec)}
        known: dict[Any, Any] = {x: y for x, y in scalars.items() if x.spec.weak}
        known.update(zip(counters, self._mesh._download([*counters.values()])(), strict=True))
        verdicts = foreseen(loop, [known.get(x) if type(x) is Value else x for x in loop.inputs])

        def condition(given: Sequence[Operand]) -> Sequence[TensorHandle]:
            if (verdict := next(verdicts, None)) is None:
                return self._bodies[loop.bodies[0]](given)
            return [LOCAL._upload(np.asarray(verdict))]

        return condition

    def _for_reuse(self, x: Value, handle: MeshHandle) -> Any:
        """Returns another handle. If the loop writes its rows, each worker gets a part of each."""
        crew, layout = handle.form.crew, handle.layout
        writes = (node for node in self._nodes if node.op == ASSIGN.name and node.inputs[0] is x)
        if 0 in layout.cut_axes and x.spec.ndim > 1 and any(w.inputs[2:] for w in writes):
            layout = crew.split(handle.spec, crew.long_axis(handle.spec, range(1, x.spec.ndim)))
        return self._mesh._run(lambda plan: reshard(plan.tensor(handle), layout))

    def _constant(self, x: Value) -> TensorHandle:
        if x not in self._constants or not self._mesh._is_sound(self._constants[x]):
            self._constants[x] = self._mesh._upload(self._arrays[x])
        return self._constants[x]

    def _cut(self, start: int, stop: int, driven: Collection[Node]) -> list[_Part]:
        for node in driven:
            for body in node.bodies if node.op in (ir.COND, ir.WHILE_LOOP) else ():
                is_step = node.op == ir.WHILE_LOOP and body is node.bodies[1]
                is_step = is_step and not node.attrs.get("history")
                self._bodies[body] = Routine(self._mesh, body, self._drive, is_step)
        alone = {place for place in range(start, stop) if self._nodes[place] in driven}
        edges = sorted({start, stop, *alone, *(place + 1 for place in alone)})
        return [self._part(a, b, a in alone) for a, b in itertools.pairwise(edges)]

    def _part(self, start: int, stop: int, is_driven: bool) -> _Part:
        nodes = self._nodes[start:stop]
        made = dict.fromkeys(x for node in nodes for x in node.results)
        inputs = dict.fromkeys(x for node in nodes for x in node.values if x not in made)
        outputs = tuple([x for x in made if self._last_uses.get(x, 0) >= stop])
        varying = [x for x in inputs if x not in self._arrays]
        expired = [x for x in varying if self._last_uses[x] < stop]
        graph = Graph(self._graph.name, tuple(inputs if is_driven else varying), (*nodes,), outputs)
        if is_driven:
            return _Part(start, graph, None, expired)
        named = (x for node in ir.walk(nodes) for x in (*node.values, *node.results))
        constants = {x: self._arrays[x] for x in named if x in self._arrays}
        stretch = Stretch(graph, constants, self._own.intersection(expired))
        return _Part(start, graph, stretch, expired)
