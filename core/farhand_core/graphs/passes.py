"""The built-in passes but fusion. Each takes a graph and returns one with the same results."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from farhand_core.graphs import ir
from farhand_core.graphs.ir import Graph, Input, Node, Value
from farhand_core.ops.base.plan import Plan
from farhand_core.ops.base.quiet import quietly
from farhand_core.ops.base.registry import OPS, Effects, lookup
from farhand_core.specs import spec_of


def remove_dead_code(graph: Graph) -> Graph:
    """Drops the nodes that no output, effect or check depends on."""
    graph = keep_ancestors(graph, _has_effects)
    if not any(node.op == ir.WHILE_LOOP for node in graph.nodes):
        return graph
    consumers = graph.consumers()

    def pruned(node: Node) -> Node:
        if node.op != ir.WHILE_LOOP or node.attrs.get("history"):
            return node
        condition, step = node.bodies
        unwanted = [i for i, value in enumerate(node.results) if not consumers[value]]
        return node.replace(bodies=(condition, without_idle_values(condition, step, unwanted)))

    return graph.with_nodes(map(pruned, graph.nodes))


def _has_effects(node: Node) -> bool:
    return node.has_effects or any(x.op == "checked" for x in ir.walk([node]))


def without_idle_values(condition: Graph, step: Graph, unwanted: Collection[int]) -> Graph:
    """Returns a loop's step that leaves alone the unwanted values on which nothing else depends."""
    carried = step.parameters[1 : 1 + len(step.outputs)]
    tested = condition.consumers()
    idle = {i for i in unwanted if not tested[condition.parameters[1 + i]]}
    while idle and not any(node.op == ir.CUSTOM_GRADIENT for node in step.nodes):
        outputs = tuple(carried[i] if i in idle else y for i, y in enumerate(step.outputs))
        pruned = keep_ancestors(step.replace(outputs=outputs), _has_effects)
        uses = pruned.consumers()
        if not (used := {i for i in idle if uses[carried[i]] != [None]}):
            return pruned
        idle -= used
    return step


def keep_ancestors(graph: Graph, is_kept: Callable[[Node], bool]) -> Graph:
    """Keeps the nodes that `is_kept` picks, and all that they or the outputs depend on."""
    needed = set(graph.outputs)
    nodes = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.results) or is_kept(node):
            needed.update(node.values)
            nodes.append(node)
    return graph.with_nodes(reversed(nodes))


def merge_common_subexpressions(graph: Graph) -> Graph:
    """Computes once what several pure nodes compute from the same inputs."""
    seen: dict[Any, Node] = {}
    replacements: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        node = node.substitute(replacements)
        first = seen.setdefault(_identity(node), node) if _is_repeatable(node) else node
        if first is node:
            nodes.append(node)
        else:
            replacements.update(zip(node.results, first.results, strict=True))
    return graph.with_nodes(nodes, replacements)


def _is_repeatable(node: Node) -> bool:
    """Tells whether a node is known to give the same results, whenever and wherever it runs.

    A user's own kernel may draw random numbers, or need what only the workers have.
    """
    return not ir.effects_of([node]) & (Effects.STATEFUL | Effects.CUSTOM)


def _identity(node: Node) -> tuple[Any, ...]:
    # `repr` tells 1 from 1.0 and 0.0 from -0.0, which `==` doesn't.
    inputs = tuple(x if isinstance(x, Value) else (repr(x), _sign(x)) for x in node.inputs)
    data = None if node.constant is None else node.constant.tobytes()
    specs = tuple(value.spec for value in node.results)
    return node.op, inputs, repr(sorted(node.attrs.items())), node.device, node.bodies, specs, data


def _sign(number: Any) -> float:
    """Tells the two NaNs apart, which `repr` doesn't."""
    return math.copysign(1, number) if isinstance(number, float) else 1


def fold_constants(graph: Graph) -> Graph:
    """Computes now the small values that depend on no parameter."""
    known: dict[Value, Any] = {}
    nodes = []
    for node in graph.nodes:
        for folded in _folded(node, known) or [node]:
            if folded.constant is not None:
                known[folded.results[0]] = folded.constant
            nodes.append(folded)
    return graph.with_nodes(nodes)


def _folded(node: Node, known: dict[Value, Any]) -> list[Node] | None:
    if node.op in ir.STRUCTURAL or any(x not in known for x in node.values):
        return None
    op = lookup(node.op)
    is_small = all(x.spec.known and x.spec.nbytes <= ir.MAX_CONSTANT_BYTES for x in node.results)
    if not is_small or not _is_repeatable(node):
        return None
    operands = [known[x] if isinstance(x, Value) else x for x in node.inputs]
    try:
        arrays = quietly(Plan(op, list(map(spec_of, node.inputs)), node.attrs, np).run, operands)
    except Exception:
        return None  # it will fail when it runs, and say where
    return [
        Node(ir.CONSTANT, (), (value,), device=node.device, site=node.site, constant=array.copy())
        for value, array in zip(node.results, arrays, strict=True)
    ]


def simplify_algebra(graph: Graph) -> Graph:
    """Drops ops that give back an operand, for every value: NaN, infinity and -0.0 too.

    So `x * 1` goes, but `x * 0`, `x - x` and, for floats, `x + 0` stay.
    """
    producers: dict[Value, Node] = {}
    replacements: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        node = node.substitute(replacements)
        node = _without_needless_copy(node, producers)
        same = _same_value(node, producers)
        if isinstance(same, Value) and same.spec.known and same.spec is node.results[0].spec:
            replacements[node.results[0]] = same
        else:
            producers.update(dict.fromkeys(node.results, node))
            nodes.append(node)
    return graph.with_nodes(nodes, replacements)


def _without_needless_copy(node: Node, producers: dict[Value, Node]) -> Node:
    """A write makes its own copy if it has to, so an earlier one only keeps it out of place."""
    if node.op in ("assign", "scatter") and isinstance(target := node.inputs[0], Value):
        maker = producers.get(target)
        if maker and maker.op == "copy" and spec_of(maker.inputs[0]) is target.spec:
            return node.replace(inputs=(maker.inputs[0], *node.inputs[1:]))
    return node


def _same_value(node: Node, producers: dict[Value, Node]) -> Input | None:
    """Returns an earlier value that equals the node's result, provided that their specs agree."""
    if not node.values or len(node.results) != 1:
        return None
    first = node.inputs[0]
    inner = producers.get(first) if isinstance(first, Value) else None
    match node.op:
        case "identity" | "stop_gradient" | "to_device" | "positive":
            return first
        case "astype" | "reshape" | "broadcast_to":
            return first
        case "negative" | "conj" | "bitwise_invert" if inner and inner.op == node.op:
            return inner.inputs[0]
        case "permute_dims":
            order = list(node.attrs["axes"])
            if order != sorted(order) and inner and inner.op == node.op:
                first, order = inner.inputs[0], [inner.attrs["axes"][axis] for axis in order]
            return first if order == sorted(order) else None
        case "add" | "subtract" | "multiply" | "divide" | "pow":
            left, right = node.inputs
            if _is_neutral(node, _number(right, producers)):
                return left
            if node.op in ("add", "multiply") and _is_neutral(node, _number(left, producers)):
                return right
    return None


def _number(x: Input, producers: dict[Value, Node]) -> Any:
    """Returns the one number that an input is known to hold, if there is one."""
    if not isinstance(x, Value):
        return x
    constant = producers[x].constant if x in producers else None
    return constant.item() if constant is not None and constant.size == 1 else None


def _is_neutral(node: Node, number: Any) -> bool:
    kind = node.results[0].spec.dtype.kind
    if number is None or kind == "c":  # (inf + 0j) * 1 has a NaN in it
        return False
    if node.op not in ("add", "subtract"):
        return bool(number == 1)
    # -0.0 + 0.0 is 0.0, so the neutral zero is the negative one to add, the positive to subtract.
    wanted = -1 if node.op == "add" else 1
    return bool(number == 0) and (kind in "biu" or math.copysign(1, number) == wanted)


def reuse_buffers(graph: Graph) -> Graph:
    """Lets an op write its result over its first input, where that is the input's last use."""
    consumers = graph.consumers()

    def can_reuse(node: Node) -> bool:
        op, first = OPS.get(node.op), node.inputs[0] if node.inputs else None
        if op is None or op.in_place is None or not isinstance(first, Value):
            return False
        return first.spec is node.results[0].spec and consumers[first][-1] is node

    return graph.with_nodes(
        node.replace(overwrites=True) if can_reuse(node) else node for node in graph.nodes
    )
