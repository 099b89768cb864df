"""Cutting a part out of a function: that between some values, or that which changes nothing."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Sequence

from farhand._functions.definition import Definition, state_key
from farhand_core.errors import InvalidArgumentError, NotFoundError, UnsupportedError
from farhand_core.graphs import checks, ir
from farhand_core.graphs.ir import Graph, Node, Value
from farhand_core.graphs.passes import keep_ancestors
from farhand_core.ops.rows import TAKE_ROWS
from farhand_core.specs import TensorSpec


def extract(
    whole: Definition, inputs: Sequence[str], outputs: Sequence[str], name: str
) -> Definition:
    values = {value.name: value for value in whole.graph.values()}
    if unknown := [each for each in (*inputs, *outputs) if each not in values]:
        raise NotFoundError(f"extract: {whole.graph.name} has no value named {unknown[0]!r}")
    if len(set(inputs)) < len(inputs):
        raise InvalidArgumentError(f"extract: the inputs {list(inputs)} name a value twice")
    taken = {value: dataclasses.replace(value) for value in map(values.__getitem__, inputs)}
    nodes = [_renaming(node.substitute(taken), taken) for node in whole.graph.nodes]
    wanted = tuple(taken.get(values[each], values[each]) for each in outputs)
    graph = _pruned(Graph(name, (), tuple(nodes), wanted), whole)
    used = {*wanted, *(value for node in graph.nodes for value in node.values)}
    if missing := [value.name for value in whole.arguments if value in used]:
        raise InvalidArgumentError(f"extract: the outputs need {missing}, which aren't inputs")
    captures = {value: handle for value, handle in whole.captures.items() if value in used}
    numbers = whole.graph.parameters[len(whole.arguments) + len(whole.captures) :]
    graph = graph.replace(parameters=(*taken.values(), *captures, *numbers))
    checks.check(graph)
    kept = {value: value for value in captures} | taken
    descendants = [_descendants(whole.graph, source) for source in whole.sources]
    sources = [[kept[value] for value in each if value in kept] for each in descendants]
    watched = [kept[value] for value in whole.watched if value in kept]
    return dataclasses.replace(
        whole, graph=graph, captures=captures, sources=sources, watched=watched
    )


def _renaming(node: Node, given: Collection[Value]) -> Node:
    """Frees the names of those results of a node that are now parameters."""
    results = [Value(f"{x.name}.unused", x.spec) if x in given else x for x in node.results]
    return node.replace(results=tuple(results))


def _pruned(graph: Graph, whole: Definition) -> Graph:
    """Keeps what the outputs need, with the custom gradients that belong to it.

    A read of a variable needs the updates that come before it.
    """
    needed = set(graph.outputs)
    touched: set[Hashable] = set()
    kept = set()
    for node in reversed(graph.nodes):
        cells = [whole.captures.get(value, value) for value in node.values if value.is_variable]
        states = set(map(state_key, cells))
        if not needed.isdisjoint(node.results) or (node.has_effects and states & touched):
            kept.add(node)
            needed.update(node.values)
            touched |= states
    made = {value for node in kept for value in node.results}

    def is_kept(node: Node) -> bool:
        explains = node.op == ir.CUSTOM_GRADIENT and not made.isdisjoint(ir.explained_by(node))
        return explains or node in kept

    return keep_ancestors(graph, is_kept)


def _descendants(graph: Graph, values: Collection[Value]) -> set[Value]:
    found = set(values)
    for node in graph.nodes:
        if not found.isdisjoint(node.values):
            found.update(node.results)
    return found


def without_updates(graph: Graph, name: str) -> Graph:
    """Returns a graph that computes the same outputs again, and changes nothing."""

    def pure(node: Node) -> Node:
        if node.op in (ir.COND, ir.WHILE_LOOP):
            return node.replace(bodies=tuple(without_updates(body, name) for body in node.bodies))
        if node.op != ir.CUSTOM_GRADIENT and any(value.is_variable for value in node.values):
            raise UnsupportedError(
                f"inside a function, {name} has no derivative if it reads a variable that it also "
                "updates. Carry that value as a tensor, or put the tape around the call"
            )
        return node

    needed = keep_ancestors(graph, lambda node: node.op == ir.CUSTOM_GRADIENT)
    return needed.with_nodes(map(pure, needed.nodes))


def looked_up(bodies: Sequence[Graph]) -> set[TensorSpec]:
    """Returns the specs of the tables that get sparse gradients from some bodies."""
    nodes = ir.walk(node for body in bodies for node in body.nodes)
    return {x.values[0].spec for x in nodes if x.op == TAKE_ROWS.name and x.attrs.get("sparse")}
