"""Gradients inside a trace in which some sizes are unknown.

Derivative rules need sizes: to undo a broadcast, to divide a mean. So instead of a backward pass,
the trace gets one node that holds the part of the graph that the tape recorded. Once a call
brings the sizes, that part is replayed under a new tape. The optimiser then merges what this
computes twice.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from farhand._autodiff import graph as taped
from farhand._autodiff.contingent import condition_of, grouped, of_rows, only_if, presence
from farhand._autodiff.rules import DIFFERENTIABLE
from farhand._autodiff.tape import GradientTape
from farhand._autodiff.values import as_tensor, followed_handle
from farhand._functions.extraction import looked_up, without_updates
from farhand._functions.symbols import HERE, Builder, NestedOp
from farhand._runtime.device import Operand, TensorHandle
from farhand._runtime.dispatch import dispatch
from farhand._tensor.sparse import SparseGradient
from farhand._tensor.tensor import Tensor
from farhand._tensor.variable import Variable
from farhand_core.errors import UnsupportedError
from farhand_core.graphs import checks, ir
from farhand_core.graphs.ir import Graph, Node, Value
from farhand_core.ops.base.registry import Pullback
from farhand_core.ops.variables import READ, READ_ROWS

_READS = (READ.name, READ_ROWS.name)


def defer_gradient(
    tracer: Builder,
    tape: GradientTape,
    targets: list[Tensor],
    sources: list[Tensor],
    seeds: list[Any],
) -> list[Tensor | None] | None:
    """Returns the gradients, or `None` if the tape can work them out as usual."""
    pairs = zip(targets, seeds, strict=True)
    seeded = [(followed_handle(y), seed) for y, seed in pairs if y.dtype in DIFFERENTIABLE]
    starts = [tape._follow(handle) for handle, _ in seeded]
    ends = [tape._source_node(source) for source in sources]
    needed = taped.BackwardPass(starts, set(filter(None, ends))).needed
    recording = _Recording(tracer, tape, needed)
    if not recording.has_unknown_sizes():
        return None
    seeded = [pair for pair, start in zip(seeded, starts, strict=True) if start in needed]
    parts = [
        recording.reads_of(source) if isinstance(source, Variable) else recording.value_of(end)
        for source, end in zip(sources, ends, strict=True)
    ]
    wanted = list(dict.fromkeys(value for part in parts for value in part))
    found = dict(zip(wanted, recording.emit(seeded, wanted), strict=True))
    return [recording.total(x, part, found) for x, part in zip(sources, parts, strict=True)]


class _Recording:
    """The nodes of a trace that lie, by a tape's account, between sources and targets."""

    def __init__(self, tracer: Builder, tape: GradientTape, needed: Collection[taped.Node]) -> None:
        self._tracer = tracer
        self._handles: dict[Value, TensorHandle] = dict(tracer.handles)
        followed = {node: key() for key, node in tape._nodes.items() if node in needed}
        self._values = {n: tracer.capture(h) for n, h in followed.items() if h is not None}
        self._handles.update((value, handle) for handle, value in tracer.captures.items())
        inner = [node for node in self._values if any(x in needed for x, _ in node.edges)]
        computed = {self._values[node] for node in inner}
        backwards = [getattr(node, "backward", None) for node in needed]
        self._is_whole = computed.isdisjoint(tracer.captures.values()) and not any(
            isinstance(backward, taped.Recomputation) for backward in backwards
        )
        self._reads: dict[Value, Node] = {}
        self._nodes: list[Node] = []
        for node in tracer.nodes:
            if not computed.isdisjoint(ir.explained_by(node)):
                if node.op in _READS:
                    self._reads[node.results[0]] = node
                else:
                    self._nodes.append(node)

    def has_unknown_sizes(self) -> bool:
        nodes = (*self._nodes, *self._reads.values())
        if any(node.op == ir.GRADIENT for node in nodes):  # which has such sizes within
            return True
        touched = [value for node in nodes for value in (*node.values, *node.results)]
        return not all(value.spec.known for value in (*touched, *self._values.values()))

    def value_of(self, node: taped.Node | None) -> list[Value]:
        return [self._values[node]] if node in self._values else []

    def reads_of(self, variable: Variable) -> list[Value]:
        cell = self._tracer.captures.get(variable._cell)
        return [value for value, node in self._reads.items() if node.inputs[0] is cell]

    def emit(
        self, seeded: Sequence[tuple[TensorHandle, Any]], sources: Sequence[Value]
    ) -> list[Tensor]:
        """Adds the node, and returns the gradient of each source."""
        outputs = (*(self._tracer.capture(handle) for handle, _ in seeded), *sources)
        made = {value for node in self._nodes for value in node.results}
        used = [*(value for node in self._nodes for value in node.values), *outputs]
        parameters = tuple(dict.fromkeys(value for value in used if value not in made))
        custom = [node for node in self._nodes if node.op == ir.CUSTOM_GRADIENT]
        has_custom_variables = any(value.is_variable for node in custom for value in node.values)
        if not self._is_whole or has_custom_variables or any(x.is_variable for x in outputs):
            raise UnsupportedError("this gradient needs to know every size")
        body = without_updates(Graph("taped", parameters, tuple(self._nodes), outputs), "a loop")
        operands: list[Operand] = [self._handles[value] for value in parameters]
        operands += [1 if seed is None else as_tensor(seed).handle for _, seed in seeded]
        watched = tuple(i for i, value in enumerate(parameters) if value in sources)
        attrs: dict[str, Any] = {"watched": watched}
        specs = looked_up([body])
        is_in_doubt = any(map(_may_give_none, self._nodes))
        is_in_doubt |= any(condition_of(seed) is not None for _, seed in seeded)
        if specs or is_in_doubt:
            operands += [presence(1 if seed is None else seed).handle for _, seed in seeded]
            attrs["tables"] = tuple(i for i, value in enumerate(sources) if value.spec in specs)
        op = NestedOp(
            name=ir.GRADIENT,
            infer=lambda: tuple(checks.gradient_specs([x.spec for x in sources], attrs)),
            kernel=_deferred_too,
            bodies=(body,),
            vjp=[Pullback(_deferred_too)] * len(operands),
        )
        results: Sequence[TensorHandle] = dispatch(op, operands, attrs)
        if "tables" not in attrs:
            return list(map(Tensor, results))
        places = range(len(sources))
        found, has, masks = grouped(results, places, places, attrs["tables"])
        found |= {i: of_rows(found[i], mask) for i, mask in masks.items()}
        return [only_if(g, has[i] if is_in_doubt else None) for i, g in found.items()]

    def total(
        self, source: Tensor, parts: Sequence[Value], found: dict[Value, Tensor]
    ) -> Tensor | None:
        """Returns the gradient of a source. That of a variable is the sum of those of its reads."""
        if not isinstance(source, Variable):
            return found[parts[0]] if parts else None
        walk, node = taped.BackwardPass([], ()), taped.Node("watch", source._spec, HERE)
        for value in parts:
            term, read = found[value], self._reads[value]
            if read.op == READ_ROWS.name:
                rows = SparseGradient(Tensor(self._handles[read.values[1]]), term, source.shape)
                term = only_if(rows, condition_of(term))
            walk.add(node, term, read.op)
        if (total := walk.pending.get(node)) is None:
            return None
        return only_if(total.astype(source.dtype, copy=False), walk.conditions.get(node))


def _may_give_none(node: Node) -> bool:
    if node.op == ir.CUSTOM_GRADIENT:
        return bool(len(node.attrs["positions"]) < node.attrs["differentiable"])
    return node.op in (ir.COND, ir.WHILE_LOOP, ir.GRADIENT)


def _deferred_too(*arguments: Any, **attrs: Any) -> None:
    raise UnsupportedError("this gradient of a gradient needs to know every size")
