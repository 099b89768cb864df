"""What a graph is made of. Nothing here is ever changed: a pass builds a new graph."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

import numpy as np

from farhand_core.dtypes import Array, Scalar
from farhand_core.ops.base.registry import OPS, Attrs, Effects, OpDef
from farhand_core.specs import SCALAR_SPECS, TensorSpec

CONSTANT = "constant"
"""Gives `Node.constant`."""

COND = "cond"
"""Takes a predicate and then the parameters of its two bodies. Runs the first if it is true."""

WHILE_LOOP = "while_loop"
"""Takes the carried values and then any others. Its bodies are the condition and the step.

Both take the iteration's number and then the node's inputs. With the attribute `history`, the
results are the number of iterations, and for each carried value a stack of what it was before
each iteration. The stack has no rows for a value whose position is in the attribute `unkept`.
"""

FUSED = "fused"
"""Runs a body block by block: elementwise ops of one shape, and perhaps what closes them."""

GRADIENT = "gradient"
"""A backward pass that can't be written out until sizes are known.

It takes its body's parameters and then a seed for each target. The body gives the targets and
then the sources. The attribute `watched` has the positions of the parameters that are sources.
With the attribute `tables`, the seeds and the gradients are each followed by whether eager code
would have them. Last comes a mask of the rows that it would have, for the sources in `tables`.
"""

CUSTOM_GRADIENT = "custom_gradient"
"""Computes nothing, but tells a tape that some of its inputs came from others.

Its inputs are `operands` many, then `results` many, then what else the body needs. The body
takes a gradient for each result and gives one for each operand in the attribute `positions`.
"""

STRUCTURAL = frozenset({CONSTANT, COND, WHILE_LOOP, FUSED, GRADIENT, CUSTOM_GRADIENT})

INTEGER = SCALAR_SPECS[int]

MAX_CONSTANT_BYTES = 64 << 10
"""Tracing and folding keep larger values out of a graph, which is copied and sent whole."""

_INDENT = "    "
_SHOWN_ELEMENTS = 6


@dataclass(frozen=True, eq=False)
class Value:
    """A parameter, or the result of a node. Values are compared by identity.

    Attributes:
        name: No other value of the graph has it.
        spec: Its shape and dtype, as far as they are known.
        is_variable: Whether this is a parameter that only the variable ops can take.
    """

    name: str
    spec: TensorSpec
    is_variable: bool = False


Input: TypeAlias = Value | Scalar


@dataclass(frozen=True, eq=False)
class Node:
    """One op.

    Attributes:
        op: The name of a registered op, or "constant", "cond" or "while_loop".
        inputs: Values and Python numbers.
        results: The values that it makes.
        attrs: The op's static arguments.
        device: A device's full name, or "" for wherever the call is placed.
        site: Stands for the user's line, in a form that only Farhand reads.
        bodies: The graphs that the op runs. They see only their own parameters.
        constant: The array that a "constant" gives.
        overwrites: Whether the op may reuse the memory of its first input.
    """

    op: str
    inputs: tuple[Input, ...]
    results: tuple[Value, ...]
    attrs: Attrs = field(default_factory=dict)
    _: KW_ONLY
    device: str = ""
    site: int = 0
    bodies: tuple[Graph, ...] = ()
    constant: Array | None = None
    overwrites: bool = False

    @property
    def values(self) -> list[Value]:
        """The inputs that are not Python numbers."""
        return [x for x in self.inputs if isinstance(x, Value)]

    @property
    def is_stateful(self) -> bool:
        """Whether the node must keep its place among other such nodes, and can't be merged."""
        return bool(effects_of([self]) & Effects.STATEFUL)

    @property
    def has_effects(self) -> bool:
        """Whether the node must run even if nothing uses its results."""
        ops = _ops_in([self])
        return any(op.effects & Effects.EXTERNAL or getattr(op, "updates", False) for op in ops)

    def replace(self, **changes: Any) -> Node:
        """Returns this node with other values for some fields."""
        return dataclasses.replace(self, **changes)

    def substitute(self, replacements: Mapping[Value, Input]) -> Node:
        """Returns this node with other inputs in place of the keys of `replacements`."""
        if not any(value in replacements for value in self.values):
            return self
        inputs = [replacements.get(x, x) if isinstance(x, Value) else x for x in self.inputs]
        return self.replace(inputs=tuple(inputs))


@dataclass(frozen=True, eq=False)
class Graph:
    """A function's body.

    Attributes:
        name: What it is printed as.
        parameters: The values that it takes.
        nodes: The ops in running order, so each comes after those that it uses.
        outputs: The values that it gives.
    """

    name: str
    parameters: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    def producers(self) -> dict[Value, Node]:
        """Returns the node that makes each value. Parameters have none."""
        return {result: node for node in self.nodes for result in node.results}

    def consumers(self) -> dict[Value, list[Node | None]]:
        """Returns the nodes that use each value, once for each use. `None` is an output."""
        found: dict[Value, list[Node | None]] = {value: [] for value in self.values()}
        for node in self.nodes:
            for value in node.values:
                found[value].append(node)
        for value in self.outputs:
            found[value].append(None)
        return found

    def values(self) -> Iterator[Value]:
        """Yields the parameters, and then each node's results."""
        yield from self.parameters
        for node in self.nodes:
            yield from node.results

    def replace(self, **changes: Any) -> Graph:
        """Returns this graph with other values for some fields."""
        return dataclasses.replace(self, **changes)

    def with_nodes(
        self, nodes: Iterable[Node], replacements: Mapping[Value, Value] | None = None
    ) -> Graph:
        """Returns this graph with other nodes, and other outputs in place of `replacements`."""
        outputs = tuple((replacements or {}).get(value, value) for value in self.outputs)
        return Graph(self.name, self.parameters, tuple(nodes), outputs)

    def __str__(self) -> str:
        """Returns text that reads like the Python it came from."""
        return "\n".join(_lines(self))

    def __repr__(self) -> str:
        return f"<Graph {self.name} with {len(self.nodes)} nodes>"


class Names:
    """Hands out names that differ from each other and from those that are `taken`."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._counts = dict.fromkeys(taken, 0)

    def new(self, stem: str) -> str:
        """Returns `stem`, with a number after it if need be."""
        name = stem
        while name in self._counts:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._counts[name] = 0
        return name


def effects_of(nodes: Iterable[Node]) -> Effects:
    """Returns the effects of all the ops in `nodes` and their bodies."""
    return functools.reduce(operator.or_, (op.effects for op in _ops_in(nodes)), Effects.PURE)


def _ops_in(nodes: Iterable[Node]) -> list[OpDef]:
    return [OPS[node.op] for node in walk(nodes) if node.op in OPS]


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yields each node, and after it those of its bodies."""
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from walk(body.nodes)


def last_uses(graph: Graph) -> dict[Node, list[Value]]:
    """Returns, for each node, the values that nothing needs once it has run."""
    needed = set(graph.outputs)
    expired = {}
    for node in reversed(graph.nodes):
        touched = dict.fromkeys([*node.results, *node.values])
        expired[node] = [value for value in touched if value not in needed]
        needed.update(touched)
    return expired


def unplaced(node: Node, devices: Collection[str] | None = None) -> Node:
    """Returns a node in which nothing names one of `devices`, or by default any device."""
    bodies = [body.with_nodes(unplaced(x, devices) for x in body.nodes) for body in node.bodies]
    device = "" if devices is None or node.device in devices else node.device
    return node.replace(device=device, bodies=tuple(bodies))


def explained_by(node: Node) -> tuple[Input, ...]:
    """Returns the values whose gradients pass through `node`."""
    if node.op != CUSTOM_GRADIENT:
        return node.results
    return node.inputs[node.attrs["operands"] :][: node.attrs["results"]]


def target_count(gradient: Node) -> int:
    extra = len(gradient.inputs) - len(gradient.bodies[0].parameters)
    return extra // 2 if "tables" in gradient.attrs else extra


def _lines(graph: Graph) -> Iterator[str]:
    yield f"def {graph.name}({', '.join(map(_declared, graph.parameters))}):"
    for node in graph.nodes:
        yield _INDENT + _statement(node)
        for body in node.bodies:
            yield from (2 * _INDENT + line for line in _lines(body))
    yield f"{_INDENT}return {', '.join(value.name for value in graph.outputs)}".rstrip()


def _statement(node: Node) -> str:
    arguments = [x.name if isinstance(x, Value) else repr(x) for x in node.inputs]
    for name, value in node.attrs.items():
        arguments.append(f"{name}={value.name if isinstance(value, np.dtype) else repr(value)}")
    if node.constant is not None:
        small = node.constant.size <= _SHOWN_ELEMENTS
        arguments.append(str(node.constant.tolist()) if small else "...")
    text = f"{node.op}({', '.join(arguments)})"
    if node.results:
        text = f"{', '.join(map(_declared, node.results))} = {text}"
    notes = [f"on {node.device}"] * bool(node.device) + ["in place"] * node.overwrites
    return f"{text}  # {', '.join(notes)}" if notes else text


def _declared(value: Value) -> str:
    spec = value.spec
    if spec.weak:
        return f"{value.name}: {spec.weak.__name__}"
    if spec.shape is None:
        sizes = "..."
    else:
        sizes = ", ".join("?" if size is None else str(size) for size in spec.shape)
    return f"{value.name}: {'variable ' * value.is_variable}{spec.dtype.name}[{sizes}]"
