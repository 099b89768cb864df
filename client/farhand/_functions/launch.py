"""A graph made ready for one set of shapes and devices: optimised, split, and turned into ops."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from farhand._array.manipulation import concat
from farhand._base.call_sites import called_at
from farhand._functions.control import branch, loop
from farhand._functions.replay import Replay
from farhand._remote.ties import tie
from farhand._runtime import composites, scope
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.dispatch import dispatch
from farhand._tensor.tensor import Tensor
from farhand_core.errors import FarhandError, LimitExceededError, UnsupportedError, translate
from farhand_core.graphs import checks, encoding, ir, partition
from farhand_core.graphs.ir import Graph, Node, Value
from farhand_core.graphs.optimizer import Optimizer
from farhand_core.graphs.partition import DRIVEN, Stage
from farhand_core.graphs.program import FunctionOp, function_op
from farhand_core.limits import MAX_FUNCTION_BYTES
from farhand_core.ops.base.cells import UNLIMITED
from farhand_core.ops.copies import TO_DEVICE
from farhand_core.ops.variables import READ_ROWS
from farhand_core.specs import DONE


class _Step(NamedTuple):
    stage: Stage
    op: FunctionOp | None  # none for a stage that this process drives
    device: Device
    inputs: list[int]
    results: list[int]
    expired: list[int]  # the values that no later stage needs


class Launch:
    """Starts the stages of one graph. Values are numbered, with the parameters first.

    Args:
        here: Where the call is placed.
        devices: The devices that nodes name.
        homes: The device of each variable among the parameters.
        residents: The devices of the parameters that ops are to follow.
        passes: The user's choices.
    """

    def __init__(
        self,
        graph: Graph,
        here: Device,
        devices: Mapping[str, Device],
        homes: Mapping[Value, Device],
        residents: Mapping[Value, Device],
        passes: Mapping[str, bool],
    ) -> None:
        self._steps: list[_Step] = []
        checks.check_size(graph)
        self._devices = dict(devices)
        labels = {value: self._label(device) for value, device in homes.items()}
        followed = {value: self._label(device) for value, device in residents.items()}
        graph = partition.place(graph, self._label(here), labels, followed)
        # The devices that would get several values for one that the call has.
        has_shares = len(composites.leaves(here)) > 1
        self._apart = [d for d in self._devices.values() if has_shares and not here._reaches(d)]
        if plain := {value for value, device in homes.items() if device in self._apart}:
            graph = _with_driven_lookups(graph, plain, self._label(here))
        unwanted = {name: False for x in self._devices.values() for name in x._unwanted_passes}
        kinds = {_kind(device) for device in self._devices.values()}
        optimizer = Optimizer(kinds, {**passes, **unwanted})
        simplified = optimizer.simplify(graph)
        stages, outputs = partition.split(simplified, graph, self._label(here), labels)
        made = [value for stage in stages for value in stage.graph.outputs]
        numbers = {value: number for number, value in enumerate([*graph.parameters, *made])}
        self._first_result = len(graph.parameters)
        self._outputs = [numbers[value] for value in outputs]
        for stage in stages:
            op, device = None, here
            if stage.device != DRIVEN:
                device = self._devices[stage.device]
                op = _as_op(optimizer.finish(stage.graph, _kind(device)))
                device._expect(op, functools.partial(_drive, self._devices, device))
            inputs = [numbers[value] for value in stage.graph.parameters]
            results = [numbers[value] for value in stage.graph.outputs]
            self._steps.append(_Step(stage, op, device, inputs, results, []))
        widths = collections.Counter(step.stage.wave for step in self._steps if step.op)
        self._shared_waves = {wave for wave, width in widths.items() if width > 1}
        needed = set(self._outputs)
        for step in reversed(self._steps):
            own = {n for n in (*step.inputs, *step.results) if n >= self._first_result}
            step.expired.extend(own - needed)
            needed.update(step.inputs)

    def parts(self) -> list[tuple[Device, Graph]]:
        return [(s.device, s.op.graph if s.op else s.stage.graph) for s in self._steps]

    def run(self, operands: Sequence[Operand]) -> list[TensorHandle]:
        values: dict[int, Any] = dict(enumerate(operands))
        copies: dict[int, dict[int, TensorHandle]] = {}  # by value, and the id of the device
        waves: dict[int, list[Sequence[TensorHandle]]] = {}
        for stage, op, device, inputs, results, expired in self._steps:
            given = [values[number] for number in inputs]
            if op is None:
                made = _drive(self._devices, device, stage.graph, given, {})
            else:
                if self._apart and device in self._apart:
                    _refuse_shares(stage.graph, given, device)
                # The function's own copies are explicit, so no copy policy objects to them.
                for position, number in enumerate(inputs):
                    if number >= self._first_result and given[position].device is not device:
                        passed = copies.setdefault(number, {})
                        if id(device) not in passed:
                            passed[id(device)] = _passed(given[position], device)
                        given[position] = passed[id(device)]
                made = dispatch(op, given, {}, device)
                if stage.wave in self._shared_waves:
                    waves.setdefault(stage.wave, []).append(made)
            values.update(zip(results, made, strict=True))
            for number in expired:
                del values[number]
                copies.pop(number, None)
        for wave in waves.values():
            tie(wave)
        return [values[number] for number in self._outputs]

    def __del__(self) -> None:
        """Has the workers drop their copies of the graph."""
        for step in self._steps:
            if step.op is not None:
                step.device._forget(step.op)

    def _label(self, device: Device) -> str:
        """Returns a name for `device`. One from before a restart is not the same as its heir."""
        label = str(device)
        while self._devices.setdefault(label, device) is not device:
            label += "'"
        return label


class _LocalHost:
    """The calling process, where Ctrl-C does the cancelling."""

    ledger = UNLIMITED

    def check_cancelled(self) -> None:
        pass

    def blame(self, error: Exception, node: Node) -> Exception:
        if node.bodies and isinstance(error, FarhandError):
            return error
        blamed = translate(error)
        blamed.args = (f"{blamed}\n  in {node.op}{called_at(node.site)}",)
        return blamed


@dataclass(frozen=True)
class _Driver(Replay):
    """Leaves some bodies to a device, which has a better way to run them than op by op."""

    bodies: Mapping[Graph, Callable[[Sequence[Operand]], Sequence[TensorHandle]]]

    def __call__(self, graph: Graph, operands: Sequence[Operand]) -> list[TensorHandle]:
        run = self.bodies.get(graph)
        return list(run(operands)) if run else super().__call__(graph, operands)


def _drive(
    devices: Mapping[str, Device],
    here: Device,
    graph: Graph,
    operands: Sequence[Operand],
    bodies: Mapping[Graph, Any],
) -> list[TensorHandle]:
    with scope.device(here):
        return _Driver(devices, branch, loop, bodies)(graph, operands)


def _with_driven_lookups(graph: Graph, plain: Collection[Value], here: str) -> Graph:
    """Has this process look up each component's rows in the `plain` variables, as eager code does.

    A node that is placed `here`, away from its variable, is one that the client drives.
    """
    constants = {node.results[0] for node in graph.nodes if node.op == ir.CONSTANT}

    def placed(node: Node) -> Node:
        looks_up = any(inner.op == READ_ROWS.name for inner in ir.walk([node]))
        may_differ = any(not x.is_variable and x not in constants for x in node.values)
        if looks_up and may_differ and any(x in plain for x in node.values):
            return node.replace(device=here)
        return node

    return graph.with_nodes(map(placed, graph.nodes))


def _refuse_shares(graph: Graph, operands: Sequence[Operand], device: Device) -> None:
    """Raises if a stage for an ordinary device is given a value that each component has apart."""
    for value, x in zip(graph.parameters, operands, strict=True):
        if not isinstance(x, TensorHandle) or x.spec is DONE:
            continue
        if not x.device._reaches(device):
            op = next((node.op for node in ir.walk(graph.nodes) if value in node.values), "an op")
            raise UnsupportedError(
                f"{graph.name}: {op} runs on {device}, because of a variable or a device scope, "
                f"but its operand has a value for each component of {x.device}. Make the variable "
                "on the parallel device, or do this outside the function"
            )


def _passed(handle: TensorHandle, device: Device) -> TensorHandle:
    """Copies one stage's result to the device of another."""
    if handle.spec is DONE and not handle.device._reaches(device):
        # It has no values to differ, so it can leave a composite, with any part's failure.
        with scope.device(device):
            parts = [part.to_device(device) for part in composites.split(Tensor(handle))]
            return concat(parts).handle
    copy: TensorHandle = dispatch(TO_DEVICE, [handle], {}, device)
    return copy


def _as_op(graph: Graph) -> FunctionOp:
    definition = encoding.encode(graph, with_sites=True)
    if len(definition) > MAX_FUNCTION_BYTES:
        raise LimitExceededError(
            f"{graph.name} takes {len(definition)} bytes, but a function has at most "
            f"{MAX_FUNCTION_BYTES}. Make its constants outside it, or pass them as arguments"
        )
    return function_op(graph, _LocalHost(), definition)


def _kind(device: Device) -> str:
    return composites.leaves(device)[0]._name.type or ""
