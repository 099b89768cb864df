"""The pass that gathers chains of large elementwise ops into fused nodes."""

from __future__ import annotations

from farhand_core.graphs import ir
from farhand_core.graphs.blocks import BLOCK_BYTES
from farhand_core.graphs.ir import Graph, Node, Value
from farhand_core.ops.base.broadcasting import ElementwiseOp
from farhand_core.ops.base.registry import OPS

_MAX_GROUP = 64


def fuse_elementwise(graph: Graph) -> Graph:
    """An op joins the group that all its consumers are in, so no work is done twice."""
    consumers = graph.consumers()
    roots: dict[Node | None, Node] = {}
    groups: dict[Node, list[Node]] = {}
    for node in reversed(graph.nodes):
        if not _is_fusible(node):
            continue
        joined = {roots.get(consumer) for consumer in consumers[node.results[0]]}
        root = joined.pop() if len(joined) == 1 else None
        if root is None or not _belong_together(node, root) or len(groups[root]) >= _MAX_GROUP:
            root = node
        roots[node] = root
        groups.setdefault(root, []).insert(0, node)
    kept = (node for node in graph.nodes if roots.get(node, node) is node)
    return graph.with_nodes(_fused(groups.get(node, [node])) for node in kept)


def _is_fusible(node: Node) -> bool:
    specs = [value.spec for value in (*node.values, *node.results)]
    if not isinstance(OPS.get(node.op), ElementwiseOp) or not all(spec.known for spec in specs):
        return False
    # What fits in the cache whole gains nothing.
    return max(spec.nbytes for spec in specs) > BLOCK_BYTES


def _belong_together(node: Node, root: Node) -> bool:
    return node.device == root.device and node.results[0].spec.shape == root.results[0].spec.shape


def _fused(group: list[Node]) -> Node:
    root = group[-1]
    if len(group) == 1:
        return root
    inner = {node.results[0] for node in group}
    outer: dict[Value, None] = {x: None for node in group for x in node.values if x not in inner}
    body = Graph("chain", tuple(outer), tuple(group), root.results)
    return root.replace(op=ir.FUSED, inputs=body.parameters, attrs={}, bodies=(body,))
