"""Sending a graph's nodes through `dispatch` one by one.

That is how a call is inlined into another trace, how a tape gets to see inside it, and how a
graph with unknown sizes becomes one for the sizes at hand.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from farhand._array.creation import asarray
from farhand._array.float_errors import site_in_graph
from farhand._autodiff.contingent import only_if, packed
from farhand._autodiff.tape import GradientTape
from farhand._autodiff.values import renamed
from farhand._base.call_sites import as_if_at
from farhand._functions.tracer import Tracer
from farhand._runtime import scope
from farhand._runtime.checking import is_checking
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.dispatch import dispatch
from farhand._runtime.recorder import record_call
from farhand._runtime.scope import resolve
from farhand._runtime.tracing import current_trace
from farhand._tensor.tensor import Tensor
from farhand._tensor.variable import variable_of
from farhand_core.errors import InvalidArgumentError
from farhand_core.graphs import ir
from farhand_core.graphs.ir import Graph, Node, Value
from farhand_core.ops import variables
from farhand_core.ops.base.registry import lookup
from farhand_core.timeline import timing

Handles: TypeAlias = Sequence[TensorHandle]


@dataclass(frozen=True)
class Replay:
    """Runs graphs whose nodes name `devices`. Other nodes follow the scope and their operands.

    `control.replayer` makes one, and gives it the functions that run nodes with bodies.
    """

    devices: Mapping[str, Device]
    branch: Callable[..., Handles]
    loop: Callable[..., Handles]

    def __call__(self, graph: Graph, operands: Sequence[Operand]) -> list[TensorHandle]:
        values: dict[Value, Any] = dict(zip(graph.parameters, operands, strict=True))
        expired = ir.last_uses(graph)
        tracer = current_trace()
        for node in graph.nodes:
            inputs = [values[x] if isinstance(x, Value) else x for x in node.inputs]
            with contextlib.ExitStack() as stack:
                if node.device:
                    device = resolve(self.devices.get(node.device, node.device))
                    stack.enter_context(scope.device(device))
                if isinstance(tracer, Tracer):
                    stack.callback(setattr, tracer, "site", tracer.site)
                    tracer.site = node.site
                elif is_checking():
                    stack.callback(site_in_graph.reset, site_in_graph.set(node.site))
                if node.site and timing.observer:
                    results = as_if_at(node.site, self._run, node, inputs)
                else:
                    results = self._run(node, inputs)
                values.update(zip(node.results, results, strict=True))
                del results
            for value in expired[node]:
                del values[value]
        return [values[value] for value in graph.outputs]

    def _run(self, node: Node, inputs: list[Any]) -> Sequence[TensorHandle]:
        match node.op:
            case ir.CONSTANT:
                assert node.constant is not None
                return [asarray(node.constant).handle]
            case ir.COND:
                return self.branch(
                    inputs[0],
                    lambda: self(node.bodies[0], inputs[1:]),
                    lambda: self(node.bodies[1], inputs[1:]),
                )
            case ir.WHILE_LOOP:
                condition, step = node.bodies
                others = inputs[len(step.outputs) :]
                return self.loop(
                    lambda number, carried: self(condition, [number, *carried, *others])[0],
                    lambda number, carried: self(step, [number, *carried, *others]),
                    inputs[: len(step.outputs)],
                    **node.attrs,
                )
            case ir.FUSED:
                return self(node.bodies[0], inputs)
            case ir.GRADIENT:
                return self._gradient(node, inputs)
            case ir.CUSTOM_GRADIENT:
                self._custom_gradient(node, inputs)
                return []
        return _run_op(node, inputs)

    def _gradient(self, node: Node, inputs: list[Any]) -> list[TensorHandle]:
        (body,) = node.bodies
        operands, seeds = inputs[: len(body.parameters)], inputs[len(body.parameters) :]
        with GradientTape(watch_accessed_variables=False) as tape:
            for position in node.attrs["watched"]:
                source = renamed(Tensor(operands[position]))
                tape.watch(source)
                operands[position] = source.handle
            outputs = list(map(Tensor, self(body, operands)))
        weights = [Tensor(seed) if isinstance(seed, TensorHandle) else None for seed in seeds]
        count = ir.target_count(node)
        targets, sources = outputs[:count], outputs[count:]
        if "tables" not in node.attrs:
            found = tape.gradient(targets, sources, weights, unconnected_gradients="zero")
            return [gradient.handle for gradient in found]
        pairs = zip(weights[:count], weights[count:], strict=True)
        found = tape._backward(
            targets, sources, [g if g is None else only_if(g, c) for g, c in pairs]
        )
        tables = {i: len(sources[i]) for i in node.attrs["tables"]}
        return packed(dict(enumerate(found)), [x.handle for x in sources], tables)

    def _custom_gradient(self, node: Node, inputs: list[Any]) -> None:
        attrs = node.attrs
        operands, rest = inputs[: attrs["operands"]], inputs[attrs["operands"] :]
        results, captures = rest[: attrs["results"]], rest[attrs["results"] :]

        def backward(seeds: Sequence[Tensor], positions: Sequence[int]) -> list[Tensor | None]:
            if max(positions, default=-1) >= attrs["differentiable"]:
                raise InvalidArgumentError(attrs["objection"])
            gradients = self(node.bodies[0], [*(seed.handle for seed in seeds), *captures])
            found = dict(zip(attrs["positions"], map(Tensor, gradients), strict=True))
            return [found.get(position) for position in positions]

        record_call(attrs["name"], operands, results, backward)


def _run_op(node: Node, inputs: list[Any]) -> Sequence[TensorHandle]:
    op = lookup(node.op)
    variable = variable_of(inputs[0]) if inputs else None
    if variable is not None and op is variables.READ_ROWS and not variable._can_take(inputs[1]):
        return [variable._read_rows(Tensor(inputs[1])).handle]
    if variable is not None and op in (variables.READ, variables.READ_ROWS):
        return [variable._snapshot(op, inputs)]
    result = dispatch(op, inputs, node.attrs, None if variable is None else variable.device)
    return result if isinstance(result, tuple) else [result]
