"""What a tape records, and the backward pass over it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Sequence
from typing import Any

import farhand
from farhand._autodiff.recorder import Backward, running_on
from farhand._autodiff.rules import MISSING, as_gradient, moved, moved_back, no_rule_error, zeros
from farhand._device import Device
from farhand._scope import Interpreter
from farhand._sparse import SparseGradient
from farhand._tensor import Tensor
from farhand_core.ops.registry import Attrs

_next_number = itertools.count().__next__
_by_number = operator.attrgetter("number")


class Node:
    """A value that a tape follows. A plain `Node` is one that was watched rather than computed.

    Attributes:
        number: Higher than that of every parent.
        spec: The value's spec, or a tuple of them for an op with several results.
        edges: Each parent, with whatever the subclass needs to work out its gradient.
    """

    __slots__ = ("device", "edges", "name", "number", "spec")

    def __init__(
        self, name: str, spec: Any, device: Device, edges: Sequence[tuple[Node, Any]] = ()
    ) -> None:
        self.number = _next_number()
        self.name = name
        self.spec = spec
        self.device = device
        self.edges = edges

    def pull(self, g: Any, walk: BackwardPass) -> None:
        """Hands the parents their shares of this value's gradient."""


class OpNode(Node):
    """An op's result. Each edge has that operand's rule.

    Attributes:
        arguments: The result and then the operands, as tensors if a rule reads them.
    """

    __slots__ = ("arguments", "attrs")

    arguments: list[Any]
    attrs: Attrs

    def pull(self, g: Any, walk: BackwardPass) -> None:
        device = self.device
        arguments = self.arguments
        for argument in arguments:
            if type(argument) is Tensor and argument.device is not device:
                arguments = [moved(x, device) if type(x) is Tensor else x for x in arguments]
                break
        for parent, rule in self.edges:
            if parent in walk.needed:
                walk.add(parent, rule(farhand, g, *arguments, **self.attrs), self.name)


class CallNode(Node):
    """The results of a call with one backward function. Each edge has that operand's position."""

    __slots__ = ("backward",)

    backward: Backward

    def pull(self, g: Any, walk: BackwardPass) -> None:
        edges = [edge for edge in self.edges if edge[0] in walk.needed]
        gradients = self.backward(g, [position for _, position in edges])
        for (parent, _), gradient in zip(edges, gradients, strict=True):
            walk.add(parent, gradient, self.name)


class PartNode(Node):
    """One result among several. Its one edge has the node of them all, and its index there."""

    __slots__ = ()

    def pull(self, g: Any, walk: BackwardPass) -> None:
        ((whole, index),) = self.edges
        walk.pending.setdefault(whole, [None] * len(whole.spec))[index] = g


class BackwardPass:
    """One walk from targets to sources. It issues ops and reads no value.

    Attributes:
        needed: The nodes that lie on a path from a source to a target.
        pending: The sum so far of the gradients of each node that is yet to be visited.
    """

    def __init__(self, targets: Sequence[Node], sources: Collection[Node]) -> None:
        self.needed: set[Node] = set()
        self.pending: dict[Node, Any] = {}
        self._sources = sources
        self._order: list[Node] = []
        for node in _ancestors(targets):
            if self._leads_to_a_source(node) or node in sources:
                self.needed.add(node)
                self._order.append(node)

    def _leads_to_a_source(self, node: Node) -> bool:
        leads = False
        for parent, rule in node.edges:
            if parent in self.needed:
                if rule is MISSING.rule:
                    raise no_rule_error(node.name)
                leads = True
        return leads

    def add(self, node: Node, g: Tensor | None, name: str) -> None:
        """Adds to the gradient of `node` what the rule of the op `name` gave."""
        if g is None:
            return
        if (g._handle or g._source).spec is not node.spec:
            g = as_gradient(name, g, node.spec)
        earlier = self.pending.get(node)
        self.pending[node] = g if earlier is None else _sum(earlier, g, node.device)

    def run(self, interpreter: Interpreter | None) -> dict[Node, Tensor]:
        """Returns the gradient of each source that has one, and lets go of each node it passes."""
        found: dict[Node, Tensor] = {}
        order = self._order
        while order:
            device = order[-1].device
            with running_on(device, interpreter):
                while order and order[-1].device is device:
                    self._visit(order.pop(), found)
        return found

    def _visit(self, node: Node, found: dict[Node, Tensor]) -> None:
        self.needed.remove(node)  # or it would keep the node, and what that saved, alive
        g = self.pending.pop(node, None)
        if g is None:
            return
        if type(g) is list:
            pairs = zip(g, node.spec, strict=True)
            g = tuple(zeros(spec) if part is None else part for part, spec in pairs)
        elif (g._handle or g._source).device is not node.device:
            g = moved_back(g, node.device)
        if node in self._sources:
            found[node] = g
        if node.edges:
            node.pull(g, self)


def _ancestors(targets: Sequence[Node]) -> list[Node]:
    """Returns the targets and all that they came from, parents first."""
    seen = set(targets)
    nodes = list(seen)
    for node in nodes:
        for parent, _ in node.edges:
            if parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    nodes.sort(key=_by_number)
    return nodes


def _sum(first: Tensor, second: Tensor, home: Device) -> Tensor:
    """Adds two gradients where they both are, or else where their value lives."""
    device = first.device if first.device is second.device else home
    with farhand.device(device):
        if isinstance(first, SparseGradient) and isinstance(second, SparseGradient):
            return first + second
        return farhand.add(moved_back(first, device), moved_back(second, device))
