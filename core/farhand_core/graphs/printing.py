"""A graph as text that reads like the Python it came from."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from farhand_core.graphs.ir import Graph, Input, Node, Value

_INDENT = "    "
_SHOWN_ELEMENTS = 6


def show(graph: Graph) -> str:
    return "\n".join(_lines(graph))


def _lines(graph: Graph) -> Iterator[str]:
    yield f"def {graph.name}({', '.join(map(_declared, graph.parameters))}):"
    for node in graph.nodes:
        yield _INDENT + _statement(node)
        for body in node.bodies:
            yield from (2 * _INDENT + line for line in _lines(body))
    yield f"{_INDENT}return {', '.join(value.name for value in graph.outputs)}".rstrip()


def _statement(node: Node) -> str:
    arguments = list(map(_operand, node.inputs))
    arguments += [f"{name}={_attribute(value)}" for name, value in node.attrs.items()]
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


def _operand(x: Input) -> str:
    return x.name if isinstance(x, Value) else repr(x)


def _attribute(value: Any) -> str:
    return value.name if isinstance(value, np.dtype) else repr(value)
