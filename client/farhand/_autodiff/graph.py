"""What a tape records, and the backward pass over it."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

from farhand._array.data_types import astype
from farhand._array.elementwise import add
from farhand._array.float_errors import as_one
from farhand._autodiff.contingent import condition_of, only_if, sparse_if_absent
from farhand._autodiff.rules import (
    MISSING,
    as_gradient,
    moved,
    moved_back,
    no_rule_error,
    zeros,
)
from farhand._base import late
from farhand._base.call_sites import as_if_at, call_site
from farhand._runtime import scope
from farhand._runtime.checking import is_checking
from farhand._runtime.device import Device
from farhand._runtime.dispatch import dispatch
from farhand._runtime.recorder import Backward, running_on
from farhand._runtime.scope import Interpreter
from farhand._tensor.sparse import SparseGradient
from farhand._tensor.tensor import Tensor
from farhand_core.errors import UnsupportedError
from farhand_core.ops.base.calculus import widened
from farhand_core.ops.base.registry import Attrs
from farhand_core.ops.elementwise import ADD

_next_number = itertools.count().__next__
_by_number = operator.attrgetter("number")


class Node:
    """A value that a tape follows. A plain `Node` is one that was watched rather than computed.

    Attributes:
        number: Higher than that of every parent.
        site: The line that made it. It is 0 unless a profile, a trace or `errstate` was on.
        spec: The value's spec, or a tuple of them for an op with several results.
        edges: Each parent, with whatever the subclass needs to work out its gradient.
    """

    __slots__ = ("device", "edges", "name", "number", "site", "spec")

    overwrites = False
    """Whether it would write to its gradient, if nobody else had that."""

    def __init__(
        self, name: str, spec: Any, device: Device, edges: Sequence[tuple[Node, Any]] = ()
    ) -> None:
        self.number = _next_number()
        self.name = name
        self.spec = spec
        self.device = device
        self.edges = edges
        self.site = 0

    def pull(self, g: Any, walk: BackwardPass) -> None:
        """Hands the parents their shares of this value's gradient."""

    def refusal(self) -> UnsupportedError:
        """Returns the error for a path that takes an edge without a rule."""
        return no_rule_error(self.name)


class Obstacle(Node):
    """A value that no gradient can pass. Its name says why."""

    __slots__ = ()

    def refusal(self) -> UnsupportedError:
        return UnsupportedError(self.name)


class OpNode(Node):
    """An op's result. Each edge has that operand's rule.

    Attributes:
        arguments: The result and then the operands, as tensors if a rule reads them.
        has_guests: Whether any of those tensors is on another device than the result.
    """

    __slots__ = ("arguments", "attrs", "has_guests")

    def __init__(
        self,
        name: str,
        spec: Any,
        device: Device,
        edges: Sequence[tuple[Node, Any]],
        arguments: list[Any],
        attrs: Attrs,
    ) -> None:
        # This runs for every recorded op, so it does the base class's work itself.
        self.number = _next_number()
        self.name = name
        self.spec = spec
        self.device = device
        self.edges = edges
        self.site = 0
        self.arguments = arguments
        self.attrs = attrs
        self.has_guests = False

    def pull(self, g: Any, walk: BackwardPass) -> None:
        arguments, attrs = self.arguments, self.attrs
        if self.has_guests:
            arguments = [moved(x, self.device) if type(x) is Tensor else x for x in arguments]
        for parent, rule in self.edges:
            if parent in walk.needed:
                if walk.is_checked:
                    rule = functools.partial(self._checked, rule)
                walk.add(parent, rule(late.xp, g, *arguments, **attrs), self.name)

    def _checked(self, rule: Any, /, *arguments: Any, **attrs: Any) -> Any:
        work = functools.partial(rule, *arguments, **attrs)
        name = f"the derivative of {self.name}"
        return as_one(work, (arguments[1], arguments[3:]), name, self.site)


class SparingBackward(functools.partial[Sequence[Tensor | None]]):
    """A backward function that takes `None`, not zeros, for a result that has no gradient."""


class Recomputation(SparingBackward):
    """The backward function of ops that `remat` has kept from the tape.

    Attributes:
        feeds: Tells whether one result went into another, given their indices.
    """

    feeds: Callable[[int, int], bool]


class CallNode(Node):
    """The results of a call with one backward function. Each edge has that operand's position."""

    __slots__ = ("backward",)

    backward: Backward

    def pull(self, g: Any, walk: BackwardPass) -> None:
        edges = [edge for edge in self.edges if edge[0] in walk.needed]
        if (whole := walk.conditions.get(self)) is not None:  # which each share is given anyway
            g = [only_if(x, None) if condition_of(x) is whole else x for x in g]
        with scope.calling_back():
            gradients = self.backward(g, [position for _, position in edges])
        for (parent, _), gradient in zip(edges, gradients, strict=True):
            walk.add(parent, gradient, self.name)


class PartNode(Node):
    """One result among several. Its one edge has the node of them all, and its index there."""

    __slots__ = ()

    def pull(self, g: Any, walk: BackwardPass) -> None:
        ((whole, index),) = self.edges
        if walk.conditions:
            condition = walk.note_condition(whole, g)
            if isinstance(getattr(whole, "backward", None), SparingBackward):
                g = only_if(g, condition)
        walk.pending.setdefault(whole, [None] * len(whole.spec))[index] = g


class BackwardPass:
    """One walk from targets to sources. It issues ops and reads no value.

    Attributes:
        needed: The nodes that lie on a path from a source to a target, parents first.
        pending: The sum so far of the gradients of each node that is yet to be visited.
        conditions: For a node that only traced branches and loops lead to, whether any runs.
        uses: How many of the products that have been visited a node was a factor of. It goes by
            number, since a node would keep all that it came from.
        cuts: From the first slice on, which others make up a whole with each, by number too.
    """

    def __init__(self, targets: Sequence[Node], sources: Collection[Node]) -> None:
        needed: dict[Node, None] = {}
        missing = MISSING.rule
        reached = ancestors(targets)
        if parts := [node for node in sources if type(node) is PartNode]:
            _refuse_hidden_paths(parts, reached)
        for node in reached:
            for parent, rule in node.edges:
                if parent in needed:
                    if rule is missing:
                        raise node.refusal()
                    needed[node] = None
            if node in sources:
                needed[node] = None
        self.needed = needed
        self.is_checked = bool(is_checking())
        self.pending: dict[Node, Any] = {}
        self.conditions: dict[Node, Tensor] = {}
        self._condition: Tensor | None = None  # that of the node being visited
        self.sources = sources
        self.uses: dict[int, int] = {}
        self.cuts: dict[int, Any] | None = None
        self._put_off: dict[Node, dict[tuple[Any, Any], list[Any]]] = {}
        self._widened: set[Node] = set()  # those of half precision whose sum so far is float32

    def add(self, node: Node, g: Tensor | None, name: str) -> None:
        """Adds to the gradient of `node` what the rule of the op `name` gave."""
        if g is None:
            return
        if self.conditions or type(g) is not Tensor:
            g = self._as_term(node, g)
        if (g._handle or g._source).spec is not node.spec:
            g = as_gradient(name, g, node.spec)
        if (earlier := self.pending.get(node)) is not None:
            first, second = earlier._handle, g._handle
            if first and second and first.device is second.device and node.spec.dtype.itemsize > 2:
                g = Tensor(dispatch(ADD, [first, second], {}, first.device))
            elif (g := _sum(earlier, g, node.device)).dtype != node.spec.dtype:
                self._widened.add(node)
        self.pending[node] = g

    def put_off(
        self, node: Node, total: Callable[..., Tensor], kind: Any, term: Any, most: int
    ) -> None:
        """Has `total(node, kind, terms)` add up at `most` that many terms for `node`, later."""
        terms = self._put_off.setdefault(node, {}).setdefault((total, kind), [])
        terms.append(term)
        if len(terms) == most:
            self._catch_up(node)

    def _catch_up(self, node: Node) -> None:
        self._condition = None
        for (total, kind), terms in self._put_off.pop(node).items():
            self.add(node, total(node, kind, terms), node.name)

    def _as_term(self, node: Node, g: Tensor) -> Tensor:
        """Returns `g` without its condition. Only terms that exist give a sparse sum its rows."""
        earlier, before = self.pending.get(node), self.conditions.get(node)
        condition = self.note_condition(node, g)
        g = only_if(g, None)
        terms = (earlier, before), (g, condition)
        if (
            earlier is not None
            and before is not condition
            and any(isinstance(x, SparseGradient) for x, _ in terms)
            and all(isinstance(x, SparseGradient) or doubt is not None for x, doubt in terms)
        ):
            self.pending[node], g = (sparse_if_absent(*term) for term in terms)
        return g

    def note_condition(self, node: Node, g: Tensor) -> Tensor | None:
        """Hears that `g` is about to be added for `node`. Returns its condition, if any."""
        condition = self._condition
        if (own := condition_of(g)) is not None:
            condition = own if condition is None else condition & own
        earlier = self.conditions.pop(node, None)
        if condition is not None and (earlier is not None or node not in self.pending):
            is_same = earlier is None or earlier is condition
            self.conditions[node] = condition if is_same else condition | earlier
        return condition

    def can_add_part(self, node: Node, g: Tensor) -> bool:
        """Tells whether `node` has a dense sum so far, which a part's gradient `g` can join."""
        total = self.pending.get(node)
        return type(total) is Tensor and total.device is g.device and not self.is_checked

    def take_sum(self, node: Node) -> Tensor:
        """Gives up the sum so far of `node`, as a tensor that nobody else has."""
        total = widened(late.xp, self.pending.pop(node))
        if total.dtype != node.spec.dtype:
            self._widened.add(node)
        return Tensor(total.handle)

    def run(self, interpreter: Interpreter | None) -> dict[Node, Tensor]:
        """Returns the gradient of each source that has one, and lets go of each node it passes."""
        found: dict[Node, Tensor] = {}
        while self.needed:
            device = next(reversed(self.needed)).device
            with running_on(device, interpreter), device._backward_pass:
                site = call_site(0)
                as_if_at(site, self._run_on, device, site, found)
        return found

    def _run_on(self, device: Device, site: int, found: dict[Node, Tensor]) -> None:
        """Visits nodes, children first, until the next one is on another device."""
        needed, pending, sources, put_off = self.needed, self.pending, self.sources, self._put_off
        own = scope.current_scope()
        own.site = site  # which spares each op a search of the stack
        while needed:
            node, _ = needed.popitem()
            if node.device is not device:
                needed[node] = None
                return
            if node in put_off:
                self._catch_up(node)
            g = pending.pop(node, None)
            if g is None:
                continue
            if self._widened and node in self._widened:
                self._widened.remove(node)
                g = astype(moved_back(g, device), node.spec.dtype)
            if type(g) is list:
                if not isinstance(getattr(node, "backward", None), SparingBackward):
                    pairs = zip(g, node.spec, strict=True)
                    g = tuple(zeros(spec) if part is None else part for part, spec in pairs)
            elif (g._handle or g._source).device is not device:
                g = moved_back(g, device)
            self._condition = self.conditions.get(node)
            if node in sources:
                found[node] = g
            if node.overwrites:
                g = Tensor(g.handle)  # so that whoever else has the tensor shows as a holder
            if node.site:
                own.site = node.site
                as_if_at(node.site, node.pull, g, self)
                own.site = site
            elif node.edges:
                node.pull(g, self)


def _refuse_hidden_paths(sources: Sequence[Node], reached: Sequence[Node]) -> None:
    """Raises if a result of `remat` leads to the targets through another, as no edge shows."""
    indices: dict[Node, list[int]] = {}
    for source in sources:
        ((whole, index),) = source.edges
        indices.setdefault(whole, []).append(index)
    for whole, other in (node.edges[0] for node in reached if type(node) is PartNode):
        backward = getattr(whole, "backward", None)
        if isinstance(backward, Recomputation) and any(
            backward.feeds(index, other) for index in indices.get(whole, ())
        ):
            raise UnsupportedError(
                "a source of this gradient was both made and used inside remat, where the tape "
                "keeps nothing. Call tape.watch on it there, before its first use"
            )


def ancestors(targets: Sequence[Node], ends: Collection[int] = ()) -> list[Node]:
    """Returns the targets and all that they came from, parents first.

    It looks no further than the nodes whose numbers are among `ends`.
    """
    seen = set(targets)
    nodes = list(seen)
    for node in nodes:
        for parent, _ in () if node.number in ends else node.edges:
            if parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    nodes.sort(key=_by_number)
    return nodes


def _sum(first: Tensor, second: Tensor, home: Device) -> Tensor:
    """Adds two gradients where they both are, or else where their value lives."""
    device = first.device if first.device is second.device else home
    with scope.device(device):
        if isinstance(first, SparseGradient) and isinstance(second, SparseGradient):
            return first + second
        return add(widened(late.xp, moved_back(first, device)), moved_back(second, device))
