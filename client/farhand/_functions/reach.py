"""What the graph of a branch or loop tells of its gradient, before that is traced."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from farhand._autodiff.rules import DIFFERENTIABLE, pullbacks
from farhand._runtime.device import TensorHandle
from farhand_core.dtypes import Array, int64
from farhand_core.graphs import ir
from farhand_core.graphs.ir import Graph, Node, Value
from farhand_core.graphs.passes import fold_constants
from farhand_core.ops.base.registry import OPS, RESULT, Attrs
from farhand_core.ops.views import ASSIGN, TO_A_ROW
from farhand_core.specs import TensorSpec

_COUNTER = TensorSpec((), int64)


def operands_behind(
    name: str, bodies: Sequence[Graph], attrs: Attrs, results: Collection[int]
) -> set[int]:
    """Returns the operands of a branch or loop that a gradient can reach from some results."""
    if name == ir.COND:
        return {1 + i for body in bodies for i in _parameters_behind(body, results)}
    return behind_steps(bodies[1], [i - attrs.get("history", False) for i in results])


def behind_steps(step: Graph, results: Collection[int]) -> set[int]:
    """Returns what a gradient can reach in any number of iterations, none included."""
    found = set(results)
    while True:
        carried = [i for i in found if i < len(step.outputs)]
        if (more := {i - 1 for i in _parameters_behind(step, carried)}) <= found:
            return found
        found |= more


def _parameters_behind(body: Graph, outputs: Collection[int]) -> set[int]:
    reached: set[ir.Input] = set()

    def reach(inputs: Iterable[ir.Input]) -> None:
        reached.update(x for x in inputs if isinstance(x, Value) and x.spec.dtype in DIFFERENTIABLE)

    reach(body.outputs[i] for i in outputs)
    for node in reversed(body.nodes):
        if not (results := [i for i, x in enumerate(ir.explained_by(node)) if x in reached]):
            continue
        if node.op in (ir.COND, ir.WHILE_LOOP):
            behind = operands_behind(node.op, node.bodies, node.attrs, results)
            reach(node.inputs[i] for i in behind)
        elif node.op in OPS:
            rules = pullbacks(OPS[node.op], len(node.inputs))
            reach(x for x, rule in zip(node.inputs, rules, strict=False) if rule is not None)
        else:
            reach(node.inputs)
    return {i for i, value in enumerate(body.parameters) if value in reached}


def read_by_derivatives(body: Graph) -> set[ir.Input]:
    """Returns the values that a body's backward pass may look at, and all that those come from."""
    if not all(x.spec.known for x in body.values()):
        return set(body.values())
    read: set[ir.Input] = set()
    for node in reversed(body.nodes):
        op = OPS.get(node.op)
        rules = pullbacks(op, len(node.inputs)) if op else []
        positions = {position for rule in rules if rule for position in rule.reads}
        # An op that is not linear may fail on other values than its own.
        is_harmless = op is not None and (op.linear or node.op in ("add", "subtract"))
        if not is_harmless or RESULT in positions or not read.isdisjoint(node.results):
            read.update(node.values)
        else:
            read.update(x for i, x in enumerate(node.inputs) if i in positions or not rules[i])
    return read


def surely_runs(condition: Graph, operands: Sequence[TensorHandle]) -> bool:
    """Tells whether constants alone say that a loop takes a step, as they do for a `scan`."""
    constants = [
        Node(ir.CONSTANT, (), (parameter,), constant=value)
        for parameter, value in zip(condition.parameters[1:], map(_constant, operands), strict=True)
        if value is not None
    ]
    folded = fold_constants(condition.with_nodes([*constants, *condition.nodes]))
    maker = folded.producers().get(folded.outputs[0])
    return maker is not None and maker.constant is not None and bool(maker.constant)


def written_once(step: Graph, operands: Sequence[TensorHandle]) -> set[int]:
    """Returns the carried values that only take a new row in each step, like a `scan`'s results."""
    carried = step.parameters[1 : 1 + len(step.outputs)]
    producers, consumers = step.producers(), step.consumers()
    updates = [producers.get(y) for y in step.outputs]
    counters = [
        x
        for x, node, first in zip(carried, updates, map(_constant, operands), strict=False)
        if node and (node.op, *node.inputs) == ("add", x, 1)
        if x.spec is _COUNTER and first is not None and first >= 0
    ]
    return {
        i
        for i, (x, node) in enumerate(zip(carried, updates, strict=True))
        if node and node.op == ASSIGN.name and node.attrs["path"] == TO_A_ROW
        if node.inputs[0] is x and node.inputs[2] in counters
        if consumers[x] == [node] and consumers[node.results[0]] == [None]
    }


def _constant(x: TensorHandle) -> Array | None:
    return getattr(getattr(x, "_node", None), "constant", None)


def surely_behind(step: Graph, results: Collection[int]) -> set[int]:
    """Returns what a gradient reaches in every run of a loop that takes a step."""
    if any(node.bodies for node in step.nodes):
        return set()
    found = {i - 1 for i in _parameters_behind(step, results)}
    return found if found.issuperset(results) else {i for i in found if i >= len(step.outputs)}


def worth_saving(step: Graph, read: Collection[ir.Input]) -> list[int]:
    """Returns the outputs of a step that a backward pass may read, and can find in the history."""
    if any(node.bodies for node in step.nodes) or not all(x.spec.known for x in step.values()):
        return []
    producers = step.producers()
    return [
        i
        for i, y in enumerate(step.outputs)
        if y in producers and y.spec.dtype in DIFFERENTIABLE
        if all(x in read for x in (step.parameters[1 + i], *producers[y].values))
    ]
