"""The pass that gathers chains of large elementwise ops, and what closes them, into fused nodes."""

from __future__ import annotations

from farhand_core.graphs import ir
from farhand_core.graphs.fused import MAX_STEPS, Call, Fused, Role, Step, step_of
from farhand_core.graphs.ir import Graph, Node, Value
from farhand_core.ops.base.registry import OPS
from farhand_core.specs import spec_of


def fuse_elementwise(graph: Graph) -> Graph:
    """An op joins the group that all its consumers are in, so no work is done twice."""
    consumers, producers = graph.consumers(), graph.producers()
    steps = {node: step for node in graph.nodes if (step := _step(node))}
    roots: dict[Node | None, Node] = {}
    groups: dict[Node, list[Node]] = {}

    def may_join(node: Node, root: Node) -> bool:
        group = groups[root]
        if root.device != node.device or len(group) >= MAX_STEPS:
            return False
        if steps[root].role is Role.WRITE:
            # Unfused, the write is in place. Fused, it would have to copy what the others read.
            target = _origin(root.values[0], producers)
            if any(_origin(x, producers) is target for x in node.values):
                return False
        return _fits([steps[x] for x in (node, *group)]) and all(
            steps[consumer].can_take(position, steps[node])
            for consumer in consumers[node.results[0]]
            if consumer
            for position, x in enumerate(consumer.inputs)
            if x is node.results[0]
        )

    for node in reversed(steps):
        joined = {roots.get(consumer) for consumer in consumers[node.results[0]]}
        root = joined.pop() if len(joined) == 1 else None
        if root is None or not may_join(node, root):
            root = node
        roots[node] = root
        groups.setdefault(root, []).insert(0, node)
    nodes: list[Node] = []
    for node in graph.nodes:
        if group := groups.get(node):
            nodes += _fused(group) if any(steps[x].role is Role.MAP for x in group) else group
        elif node not in roots:
            nodes.append(node)
    return graph.with_nodes(nodes)


def compile_body(body: Graph) -> tuple[Fused, list[ir.Input]] | None:
    """Returns a fused node's kernel and the numbers that follow its operands, if it has one."""
    scalars = [x for node in body.nodes for x in node.inputs if not isinstance(x, Value)]
    numbers = {value: number for number, value in enumerate(body.parameters)}
    count = len(body.parameters) + len(scalars)
    next_scalar = iter(range(len(body.parameters), count))
    calls: list[Call] = []
    for node in body.nodes:
        if (step := _step(node)) is None:
            return None
        inputs = [numbers[x] if isinstance(x, Value) else next(next_scalar) for x in node.inputs]
        inner = [(position, x - count) for position, x in enumerate(inputs) if x >= count]
        if not all(step.can_take(position, calls[index].step) for position, index in inner):
            return None
        if not inner and step.role in (Role.REDUCE, Role.WRITE):
            return None
        numbers[node.results[0]] = count + len(calls)
        calls.append(Call(step, tuple(inputs)))
    roles = [call.step.role for call in calls]
    if Role.MAP not in roles or Role.REDUCE in roles[:-1] or not _fits([c.step for c in calls]):
        return None
    return Fused(count, calls, [count + len(calls) - 1]), list(scalars)


def _step(node: Node) -> Step | None:
    if (op := OPS.get(node.op)) is None or len(node.results) != 1:
        return None
    return step_of(op, list(map(spec_of, node.inputs)), node.attrs, node.results[0].spec)


def _fits(steps: list[Step]) -> bool:
    return len({step.result.shape for step in steps if step.role is Role.MAP}) <= 1


def _origin(value: Value, producers: dict[Value, Node]) -> Value:
    """Returns the value whose memory `value` may be a view of."""
    while (node := producers.get(value)) and node.values:
        if node.op not in OPS or not OPS[node.op].aliases:
            break
        value = node.values[0]
    return value


def _fused(group: list[Node]) -> list[Node]:
    root = group[-1]
    if len(group) == 1:
        return group
    inner = {node.results[0] for node in group}
    outer: dict[Value, None] = {x: None for node in group for x in node.values if x not in inner}
    body = Graph("chain", tuple(outer), tuple(group), root.results)
    return [root.replace(op=ir.FUSED, inputs=body.parameters, attrs={}, bodies=(body,))]
