"""Functions in their explicit form, and what an optimiser plugin works with."""

from farhand._functions.explicit import FunctionBuilder, call, register, registered, remove
from farhand._functions.function import Function
from farhand._functions.graph_function import GraphFunction, load
from farhand_core.graphs.ir import Graph, Names, Node, Value
from farhand_core.graphs.optimizer import OPTIMIZER_API_VERSION, PASSES

__all__ = [
    "OPTIMIZER_API_VERSION",
    "PASSES",
    "Function",
    "FunctionBuilder",
    "Graph",
    "GraphFunction",
    "Names",
    "Node",
    "Value",
    "call",
    "load",
    "register",
    "registered",
    "remove",
]
