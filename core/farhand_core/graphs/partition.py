"""Splitting a graph that spans devices into one part for each.

A part is cut into stages wherever it needs a value from another part. Each stage is one op for
its worker, and values pass between stages as ordinary worker-to-worker copies. Every stage thus
waits only for work that was queued before it, so calls from any threads can't deadlock.

Stages come in waves. Each waits for all those of earlier waves, if need be by way of an empty
tensor, and so does each output. A failure is inherited like any other, which means that no later
stage runs and that every output holds that first error.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from farhand_core.dtypes import bool_
from farhand_core.graphs import ir
from farhand_core.graphs.ir import Graph, Names, Node, Value
from farhand_core.ops.cells import StatefulOp
from farhand_core.ops.registry import OPS
from farhand_core.specs import TensorSpec

DRIVEN = "client"
"""In place of a device, for a node that the client has to take through its steps."""

_DONE = TensorSpec((0,), bool_)


@dataclass(frozen=True)
class Stage:
    """A graph for `device` alone, which takes the values `inputs` and gives `results`."""

    device: str
    graph: Graph
    inputs: tuple[Value, ...]
    results: tuple[Value, ...]


def place(graph: Graph, here: str, homes: Mapping[Value, str]) -> Graph:
    """Gives each node a device. `homes` has that of each variable, and `here` is the call's."""

    def placed(node: Node) -> Node:
        pinned = _pinned(node, homes)
        is_one_op = len(pinned) <= 1 and DRIVEN not in pinned
        return node.replace(device=next(iter(pinned), here) if is_one_op else node.device or here)

    return graph.with_nodes(map(placed, graph.nodes))


def _pinned(node: Node, homes: Mapping[Value, str]) -> set[str]:
    """Returns the devices on which a node, or a part of it, has to run."""
    found = {homes[value] for value in node.values if value.is_variable}
    for inner in ir.walk([node]):
        has_variable = any(value.is_variable for value in inner.values)
        is_external = isinstance(OPS.get(inner.op), StatefulOp) and not has_variable
        if is_external or inner.op in (ir.GRADIENT, ir.DEFERRED):
            found.add(DRIVEN)
        # A constant is made wherever it is used.
        elif inner.device and (inner is node or inner.op != ir.CONSTANT):
            found.add(inner.device)
    return found


@dataclass(eq=False)
class _Draft:
    wave: int
    device: str
    nodes: list[Node] = field(default_factory=list)
    inputs: dict[Value, None] = field(default_factory=dict)
    results: dict[Value, None] = field(default_factory=dict)
    awaited: set[_Draft] = field(default_factory=set)  # directly or not
    done: Value | None = None


def split(
    graph: Graph, destinations: Sequence[str], homes: Mapping[Value, str]
) -> tuple[list[Stage], list[Value]]:
    """Returns the stages of a placed graph, in order, and the value that is each output.

    `destinations` has the device on which each output is wanted.
    """
    splitter = _Splitter(graph)
    for node in graph.nodes:
        if node.op != ir.CONSTANT:
            pinned = _pinned(node, homes)
            splitter.add(node, node.device if pinned == {node.device} else DRIVEN)
    outputs = splitter.deliver(graph.outputs, destinations)
    return splitter.stages(), outputs


class _Splitter:
    def __init__(self, graph: Graph) -> None:
        self._name = graph.name
        self._names = Names(value.name for value in graph.values())
        self._constants = {n.results[0]: n for n in graph.nodes if n.op == ir.CONSTANT}
        self._drafts: list[_Draft] = []
        self._by_wave: dict[tuple[int, str], _Draft] = {}
        self._makers: dict[Value, _Draft] = {}
        self._stateful: dict[str, int] = {}  # the wave of each device's latest stateful node
        self._copied: set[tuple[Value, _Draft]] = set()

    def add(self, node: Node, device: str) -> None:
        makers = [self._makers[value] for value in node.values if value in self._makers]
        wave = max((m.wave + (m.device != device or device == DRIVEN) for m in makers), default=0)
        if node.is_stateful:
            # A driven node may touch any device's state.
            for other, latest in self._stateful.items():
                if device == other or DRIVEN in (device, other):
                    wave = max(wave, latest + (DRIVEN in (device, other)))
            self._stateful[device] = wave
        self._put(node, self._draft(wave, device))

    def deliver(self, outputs: Sequence[Value], destinations: Sequence[str]) -> list[Value]:
        """Returns a value for each output that is on its device once every stage has run."""
        self._order()
        working = {draft for draft in self._drafts if draft.device != DRIVEN}
        last_wave = max((draft.wave for draft in self._drafts), default=0)
        closing = {d.device: d for d in working if working <= d.awaited | {d}}
        closing = {device: d for device, d in closing.items() if d.wave == last_wave}
        delivered = []
        for value, device in zip(outputs, destinations, strict=True):
            maker = self._makers.get(value)
            if maker is not None and maker.device == DRIVEN:
                delivered.append(value)
                continue
            if device not in closing or (maker and maker.wave == last_wave != closing[device].wave):
                closing[device] = self._draft(last_wave + 1, device)
            draft = closing[device]
            if maker is not draft or value in draft.results:
                # Each output has a value, and so a handle, of its own.
                copy = Value(self._names.new(value.name), value.spec)
                self._put(Node("identity", (value,), (copy,)), draft)
                value = copy
            draft.results[value] = None
            delivered.append(value)
        self._order()
        return delivered

    def stages(self) -> list[Stage]:
        stages = []
        for draft in self._drafts:
            if draft.device == DRIVEN:
                draft.results = dict.fromkeys(draft.nodes[-1].results)
            elif not draft.results:
                self._done(draft)  # a failure needs a result to be stored in
            nodes = draft.nodes if draft.device == DRIVEN else map(_anywhere, draft.nodes)
            graph = Graph(self._name, tuple(draft.inputs), tuple(nodes), tuple(draft.results))
            stages.append(Stage(draft.device, graph, graph.parameters, graph.outputs))
        return stages

    def _draft(self, wave: int, device: str) -> _Draft:
        if device == DRIVEN or (wave, device) not in self._by_wave:
            self._by_wave[wave, device] = _Draft(wave, device)
            self._drafts.append(self._by_wave[wave, device])
        return self._by_wave[wave, device]

    def _put(self, node: Node, draft: _Draft) -> None:
        for value in node.values:
            if value not in self._constants:
                self._pass(value, draft)
            elif (value, draft) not in self._copied:
                self._copied.add((value, draft))
                draft.nodes.append(self._constants[value])
        draft.nodes.append(node)
        self._makers.update(dict.fromkeys(node.results, draft))

    def _pass(self, value: Value, draft: _Draft) -> None:
        maker = self._makers.get(value)
        if maker is not draft:
            draft.inputs[value] = None
            if maker is not None:
                maker.results[value] = None

    def _order(self) -> None:
        """Sorts the drafts by wave, and has each wait for those of the earlier waves."""
        self._drafts.sort(key=lambda draft: draft.wave)
        working = [draft for draft in self._drafts if draft.device != DRIVEN]
        for position, draft in enumerate(working):
            for value in draft.inputs:
                if maker := self._makers.get(value):
                    draft.awaited |= {maker, *maker.awaited}
            for earlier in reversed(working[:position]):
                if earlier.wave < draft.wave and earlier not in draft.awaited:
                    self._pass(self._done(earlier), draft)
                    draft.awaited |= {earlier, *earlier.awaited}

    def _done(self, draft: _Draft) -> Value:
        """Returns an empty result of the draft's, which says only that it has run."""
        if draft.done is None:
            draft.done = Value(self._names.new("done"), _DONE)
            empty = np.zeros(_DONE.shape, _DONE.dtype)
            self._put(Node(ir.CONSTANT, (), (draft.done,), constant=empty), draft)
            draft.results[draft.done] = None
        return draft.done


def _anywhere(node: Node) -> Node:
    bodies = tuple(body.with_nodes(map(_anywhere, body.nodes)) for body in node.bodies)
    return node.replace(device="", bodies=bodies)
