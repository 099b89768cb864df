"""How a call learns which gradients are `None`, where a branch or a loop decides that.

Python code may do anything with a `None`, so a trace holds for only one *answer*. A *probe* is the
part of its graph that computes the answer. A call runs that first, and so finds its trace.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Collection, Sequence

from farhand._autodiff.contingent import UNFORESEEN
from farhand._functions.definition import Definition, state_key
from farhand._functions.graph_function import Argument, GraphFunction, uploaded
from farhand._runtime import composites, scope
from farhand._runtime.device import Operand, TensorHandle
from farhand._runtime.local import LOCAL
from farhand._runtime.recorder import recorders
from farhand._runtime.tracing import Answer
from farhand._tensor.tensor import Tensor
from farhand_core.graphs import ir
from farhand_core.graphs.ir import Graph, Node, Value
from farhand_core.mutexes import RLock
from farhand_core.ops.base.registry import OPS, Effects
from farhand_core.ops.collectives import CollectiveOp
from farhand_core.ops.identities import CHECKED, IDENTITY
from farhand_core.ops.optimizers import ADAM_STEP, MOMENTUM_STEP

_turns: weakref.WeakKeyDictionary[TensorHandle, RLock] = weakref.WeakKeyDictionary()  # by cell


class Unanswerable(BaseException):
    """Abandons a call before any of its ops has run, so that the Python function can make it."""


class Inquiry:
    """What one call has asked so far.

    Attributes:
        arguments: Those of the call, or `None` if a graph is wanted and no call.
        drawn: The positions of the random draws that its probes have taken for it.
        unanswered: How many questions ended in an exception.
        has_guessed: Whether it could neither ask nor be abandoned.
        has_turn: Whether it holds a lock from `turn_of`.
    """

    answers: tuple[Answer, ...] = ()
    unanswered = 0
    has_guessed = False
    has_turn = False

    def __init__(self, arguments: list[Argument] | None) -> None:
        self.arguments = arguments
        self.drawn: list[Operand] = []

    def has_to_wait(self) -> bool:
        """Tells whether this call, if its trace has a lock, has yet to take that."""
        return not self.has_turn and self.arguments is not None and not recorders()

    def ask(self, probe: GraphFunction | None, *, may_abandon: bool = True) -> None:
        """Adds the next answer. A guess is the empty one, and the graph checks it as it runs."""
        answer: Answer = ()
        self.unanswered += 1
        if self.arguments is None:
            pass
        elif probe and not recorders() and not probe._objection(self.arguments):
            self.arguments = [*uploaded(self.arguments, probe._place(self.arguments))]
            answer = _read(*probe._call(self.arguments, self.drawn))
        elif may_abandon and not self.drawn:
            raise Unanswerable
        else:
            self.has_guessed = True
        self.answers += (answer,)
        self.unanswered -= 1


def _read(conditions: TensorHandle) -> Answer:
    shares = [share.tolist() for share in composites.split(Tensor(conditions))]
    return tuple(x[0] if len(set(x)) == 1 else None for x in zip(*shares, strict=True))


def turn_of(function: GraphFunction, probes: Sequence[GraphFunction | None]) -> RLock | None:
    """Returns the lock of the first variable that a function's probes read.

    Without that, one thread's updates could come between another's probe and its launch. But the
    ranks of a group wait for each other, and so can't take turns.
    """
    values = (x for probe in filter(None, probes) for n in probe.graph.nodes for x in n.values)
    first = next((x for x in values if x.is_variable), None)
    nodes = ir.walk(function.graph.nodes)
    if first is None or any(isinstance(OPS.get(node.op), CollectiveOp) for node in nodes):
        return None
    return _turns.setdefault(function._definition.captures[first], RLock())


def standing_alone(function: GraphFunction) -> GraphFunction:
    """Returns a function that takes zeros for `None`, since it has no Python code to go back to.

    It still fails instead if it has an optimiser that would move a variable even so.
    """
    whole = function._definition
    nodes = list(ir.walk(whole.graph.nodes))
    decays = any(getattr(*x) for x in whole.settings.values() if x.name == "weight_decay")
    coasts = any(node.op in (MOMENTUM_STEP.name, ADAM_STEP.name) for node in nodes)
    if decays or coasts or not any(map(_checks_answer, nodes)):
        return function
    return GraphFunction._of(dataclasses.replace(whole, graph=_unchecked(whole.graph)))


def _checks_answer(node: Node) -> bool:
    return node.op == CHECKED.name and node.attrs["message"] == UNFORESEEN


def _unchecked(graph: Graph) -> Graph:
    return graph.with_nodes(
        node.replace(op=IDENTITY.name, inputs=node.inputs[:1], attrs={})
        if _checks_answer(node)
        else node.replace(bodies=tuple(map(_unchecked, node.bodies)))
        for node in graph.nodes
    )


def probe_of(whole: Definition) -> GraphFunction | Answer | None:
    """Returns the part of a function that gives its one output, or that itself if it is constant.

    There is none if running that part by itself, and first, could be noticed or give other values.
    """
    graph = _giving(whole.graph, [0])
    if ir.effects_of(graph.nodes) & (Effects.EXTERNAL | Effects.CUSTOM):
        return None
    if not _parameters_used([graph]):
        bare = graph.with_nodes(map(ir.unplaced, graph.nodes)).replace(parameters=())
        with scope.entered(scope.Scope(LOCAL._name, LOCAL, None)):
            return _read(*GraphFunction._of(Definition(bare))._call([], []))
    producers = graph.producers()
    read: set[Value] = set()
    for node in reversed(whole.graph.nodes):
        kept = {producers[y] for y in node.results if y in producers}
        read.update(x for part in kept for x in part.values if x.is_variable)
        if node.has_effects and not read.isdisjoint(node.values):
            return None
    if any(state_key(cell) is not cell for cell in map(whole.captures.get, read)):  # it is shared
        return None
    return GraphFunction._of(dataclasses.replace(whole, graph=graph))


def _giving(graph: Graph, wanted: Sequence[int]) -> Graph:
    """Keeps only what some outputs need, within branches and loops too, and so no update."""
    outputs = tuple(graph.outputs[i] for i in wanted)
    needed = set(outputs)
    nodes = []
    for node in reversed(graph.nodes):
        if results := [i for i, value in enumerate(node.results) if value in needed]:
            if node.op in (ir.COND, ir.WHILE_LOOP):
                node = (_branch_giving if node.op == ir.COND else _loop_giving)(node, results)
            needed.update(node.values)
            nodes.append(node)
    return graph.with_nodes(reversed(nodes)).replace(outputs=outputs)


def _branch_giving(node: Node, wanted: Sequence[int]) -> Node:
    bodies = [_giving(body, wanted) for body in node.bodies]
    taken = sorted(_parameters_used(bodies))
    return _narrowed(node, [0, *(1 + i for i in taken)], wanted, bodies, taken)


def _loop_giving(node: Node, wanted: Sequence[int]) -> Node:
    condition, step = _giving(node.bodies[0], [0]), node.bodies[1]
    first = int(node.attrs.get("history", False))  # a history starts with its length
    inputs = {i - first for i in wanted if i >= first}
    while True:
        carried = sorted(i for i in inputs if i < len(step.outputs))
        bodies = [condition, _giving(step, carried)]
        if (used := {i - 1 for i in _parameters_used(bodies) if i}) <= inputs:
            break
        inputs |= used
    if first:
        kept = {i - first for i in wanted}.difference(node.attrs.get("unkept", ()))
        unkept = tuple(n for n, i in enumerate(carried) if i not in kept)
        node = node.replace(attrs={"history": True, "unkept": unkept})
    results = [*range(first), *(first + i for i in carried)]
    return _narrowed(node, sorted(inputs), results, bodies, [0, *sorted(1 + i for i in inputs)])


def _parameters_used(graphs: Collection[Graph]) -> set[int]:
    pairs = [(graph.parameters, graph.consumers()) for graph in graphs]
    return {i for values, consumers in pairs for i, x in enumerate(values) if consumers[x]}


def _narrowed(
    node: Node,
    inputs: Sequence[int],
    results: Sequence[int],
    bodies: Sequence[Graph],
    parameters: Sequence[int],
) -> Node:
    """Returns a node with only the inputs, results and bodies' parameters at some positions."""
    return node.replace(
        inputs=tuple(node.inputs[i] for i in inputs),
        results=tuple(node.results[i] for i in results),
        bodies=tuple(
            x.replace(parameters=(*(x.parameters[i] for i in parameters),)) for x in bodies
        ),
    )
