"""Splitting a graph that spans devices into one part for each.

A part is cut into stages wherever it needs a value from another part. Each stage is one op for
its worker, and values pass between stages as ordinary worker-to-worker copies. Every stage thus
waits only for work that was queued before it, so calls from any threads can't deadlock.

Stages come in waves. Each waits for all those of earlier waves, if need be by way of an empty
tensor, and so does each output. A failure is inherited like any other, which means that no later
stage runs and that every output holds that first error.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from farhand_core.graphs import ir
from farhand_core.graphs.ir import Graph, Names, Node, Value
from farhand_core.ops.base.registry import OPS, Effects
from farhand_core.ops.collectives import GroupOp
from farhand_core.ops.copies import TO_DEVICE
from farhand_core.specs import DONE

DRIVEN = "client"
"""In place of a device, for a node that the client has to take through its steps."""


@dataclass(frozen=True)
class Stage:
    """A graph for one device. Its parameters are outputs of earlier stages, or the function's."""

    wave: int
    device: str
    graph: Graph


def place(
    graph: Graph, here: str, homes: Mapping[Value, str], residents: Mapping[Value, str]
) -> Graph:
    """Gives each node a device. A node that names none follows the largest of its operands that
    are `residents` of a device, or derive from those, and else runs `here`.

    `homes` has the device of each variable.
    """
    residents = dict(residents)
    nodes = []
    for node in graph.nodes:
        pinned = _pinned(node, homes)
        followed = [value for value in node.values if value in residents]
        device = node.device or here
        if len(pinned) == 1 and DRIVEN not in pinned:
            (device,) = pinned
        elif followed and not node.device and node.op != TO_DEVICE.name:
            device = residents[max(followed, key=lambda value: value.spec.nbytes)]
        if isinstance(OPS.get(node.op), GroupOp):
            ranks = zip(node.results, node.values, strict=True)
            residents.update((y, residents[x]) for y, x in ranks if x in residents)
        elif followed:
            residents.update(dict.fromkeys(node.results, device))
        nodes.append(node.replace(device=device))
    return graph.with_nodes(nodes)


def locations(graph: Graph) -> dict[Value, str]:
    """Returns where each node of a placed graph leaves its results, as far as that is known."""
    found: dict[Value, str] = {}
    for node in graph.nodes:
        if isinstance(OPS.get(node.op), GroupOp):
            ranks = zip(node.results, node.values, strict=True)
            found.update({y: found[x] for y, x in ranks if x in found})
        else:
            found.update(dict.fromkeys(node.results, node.device))
    return found


def _pinned(node: Node, homes: Mapping[Value, str]) -> set[str]:
    """Returns the devices on which a node, or a part of it, has to run."""
    found = {homes[value] for value in node.values if value.is_variable}
    for inner in ir.walk([node]):
        is_external = inner.op in OPS and OPS[inner.op].effects & Effects.EXTERNAL
        if is_external or inner.op == ir.GRADIENT:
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
    done: Value | None = None


def split(
    graph: Graph, original: Graph, here: str, homes: Mapping[Value, str]
) -> tuple[list[Stage], list[Value]]:
    """Returns the stages of a placed graph, in order, and the value that is each output.

    `original` is the graph before it was simplified. Passes care nothing for where a value is, so
    it is the one to say where the outputs go, and which device is each rank of a collective.
    """
    located = locations(original)
    producers = original.producers()
    splitter = _Splitter(graph)
    for node in graph.nodes:
        if isinstance(OPS.get(node.op), GroupOp):
            splitter.add(node, DRIVEN, [located.get(x) for x in producers[node.results[0]].values])
        elif node.op != ir.CONSTANT:
            splitter.add(node, node.device if _pinned(node, homes) == {node.device} else DRIVEN)
    outputs = splitter.deliver(graph.outputs, [located.get(x) for x in original.outputs], here)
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

    def add(self, node: Node, device: str, ranks: Sequence[str | None] = ()) -> None:
        """Puts a node in the earliest stage that can have it. `ranks` pins its operands."""
        makers = [self._makers[value] for value in node.values if value in self._makers]
        wave = max((m.wave + (m.device != device or device == DRIVEN) for m in makers), default=0)
        if node.is_stateful:
            # A driven node may touch any device's state.
            for other, latest in self._stateful.items():
                if device == other or DRIVEN in (device, other):
                    wave = max(wave, latest + (DRIVEN in (device, other)))
            self._stateful[device] = wave
        draft = self._draft(wave, device)
        inputs = list(node.inputs)
        for position, (value, rank) in enumerate(zip(node.values, ranks, strict=False)):
            if rank is not None:
                inputs[position] = moved = Value(self._names.new(value.name), value.spec)
                self._put(Node(TO_DEVICE.name, (value,), (moved,), device=rank), draft)
        self._put(node.replace(inputs=tuple(inputs)), draft)

    def deliver(
        self, outputs: Sequence[Value], destinations: Sequence[str | None], here: str
    ) -> list[Value]:
        """Returns a value for each output that is on its device once every stage has run."""
        last_wave = max((draft.wave for draft in self._drafts), default=0)
        last = [d for d in self._drafts if d.wave == last_wave and d.device != DRIVEN]
        closing = {last[0].device: last[0]} if len(last) == 1 else {}  # it waits for all others
        delivered = []
        for value, device in zip(outputs, destinations, strict=True):
            maker = self._makers.get(value)
            if maker is not None and maker.device == DRIVEN and device is None:
                delivered.append(value)
                continue
            device = device or here
            draft = closing.get(device)
            if draft is None or (maker and maker is not draft and maker.wave >= draft.wave):
                draft = closing[device] = self._draft(last_wave + 1, device)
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
            nodes = draft.nodes if draft.device == DRIVEN else map(ir.unplaced, draft.nodes)
            graph = Graph(self._name, tuple(draft.inputs), tuple(nodes), tuple(draft.results))
            stages.append(Stage(draft.wave, draft.device, graph))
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
        """Sorts the drafts by wave, and has each wait for all those of the wave before."""
        self._drafts.sort(key=lambda draft: draft.wave)
        working = [draft for draft in self._drafts if draft.device != DRIVEN]
        waves = [list(wave) for _, wave in itertools.groupby(working, lambda draft: draft.wave)]
        for before, wave in itertools.pairwise(waves):
            for draft in wave:
                awaited = set(map(self._makers.get, draft.inputs))
                for earlier in reversed(before):
                    if earlier not in awaited:
                        self._pass(self._done(earlier), draft)

    def _done(self, draft: _Draft) -> Value:
        """Returns an empty result of the draft's, which says only that it has run."""
        if draft.done is None:
            draft.done = Value(self._names.new("done"), DONE)
            empty = np.zeros(DONE.shape, DONE.dtype)
            self._put(Node(ir.CONSTANT, (), (draft.done,), constant=empty), draft)
            draft.results[draft.done] = None
        return draft.done
