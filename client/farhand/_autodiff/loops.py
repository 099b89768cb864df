"""The nodes of ops that a loop repeats, whose rules alone would cost the loop far more."""

from __future__ import annotations

import functools
import itertools
import operator
from dataclasses import dataclass
from typing import Any

from farhand._array.elementwise import add
from farhand._autodiff.graph import BackwardPass, Node, OpNode
from farhand._autodiff.rules import pullbacks, zeros
from farhand._base import late
from farhand._runtime.device import Operand
from farhand._runtime.dispatch import dispatch
from farhand._tensor.tensor import Tensor, apply
from farhand_core.limits import MAX_OPERANDS
from farhand_core.memory.ownership import is_exclusive
from farhand_core.ops.base.cells import SMALL_BYTES
from farhand_core.ops.base.registry import OPS, Attrs, OpDef
from farhand_core.ops.gathers import SCATTER
from farhand_core.ops.manipulation import CONCAT, STACK
from farhand_core.ops.products import MATMUL
from farhand_core.ops.variables import READ
from farhand_core.ops.views import ASSIGN, GETITEM, SELECT
from farhand_core.specs import TensorSpec

_FEW = 8
_MAX_TERMS = 64
_MAX_JOINED_BYTES = 32 << 20  # since a join needs as much again, which adding in place does not
_BY_LEFT = MATMUL.vjp[0].rule  # type: ignore[index, union-attr]

_handle_of = operator.attrgetter("_handle")


class PartOfNode(OpNode):
    """A slice. Its gradient joins that of the whole at the cost of its own size."""

    __slots__ = ()

    def pull(self, g: Any, walk: BackwardPass) -> None:
        ((whole, _),) = self.edges
        if walk.cuts is None:
            walk.cuts = _cuts([self, *walk.needed])
        if (cut := walk.cuts.pop(self.number, None)) and type(g) is Tensor and not walk.conditions:
            return walk.put_off(whole, _joined, cut, (self.arguments[2], g), len(cut.parts))
        if not walk.can_add_part(whole, g):
            return super().pull(g, walk)
        positions = [_operand(x) for x in self.arguments[2:]]
        if walk.conditions:
            walk.note_condition(whole, g)
        total = walk.take_sum(whole)
        part = add(Tensor(dispatch(OPS[self.name], [total.handle, *positions], self.attrs)), g)
        attrs = {**self.attrs, "copy": False} if "copy" in self.attrs else self.attrs
        path = ((self.name, tuple(attrs.items()), len(positions)),)
        walk.pending[whole] = _written(total, ASSIGN, [part.handle, *positions], {"path": path})


@dataclass(frozen=True, eq=False)
class _Cut:
    """The slices that make up a whole, as after `split`. Their gradients are only to be joined."""

    join: OpDef
    axis: int
    parts: list[tuple[int, TensorSpec]]  # each with its start, in order


def _cuts(nodes: list[Node]) -> dict[int, _Cut]:
    """Returns the cut that a node is a part of, by its number, for those that are of any."""
    groups: dict[tuple[Node, OpDef, int], list[Any]] = {}
    for node in nodes:
        if type(node) is PartOfNode and node.name == GETITEM.name and len(node.arguments) == 3:
            whole, pattern = node.edges[0][0], node.attrs["pattern"]
            (axis, entry), *others = [pair for pair in enumerate(pattern) if pair[1] != "all"]
            is_plain = not others and node.device is whole.device and whole.spec.known
            if is_plain and type(node.arguments[2]) is int and (entry == "index" or entry[1] == 1):
                join = STACK if entry == "index" else CONCAT
                groups.setdefault((whole, join, axis), []).append(node)
    cuts: dict[int, _Cut] = {}
    for (whole, join, axis), group in groups.items():
        group.sort(key=lambda node: node.arguments[2])
        parts = [(node.arguments[2], node.spec) for node in group]
        sizes = [1 if join is STACK else spec.shape[axis] for _, spec in parts]
        edges = [*(start for start, _ in parts), whole.spec.shape[axis]]
        fits = whole.spec.nbytes <= _MAX_JOINED_BYTES and len(parts) <= MAX_OPERANDS
        if fits and all(sizes) and edges == [0, *itertools.accumulate(sizes)]:
            cuts.update(dict.fromkeys([node.number for node in group], _Cut(join, axis, parts)))
    return cuts


def _joined(whole: Node, cut: _Cut, terms: list[tuple[int, Tensor]]) -> Tensor:
    found = dict(terms)
    parts = [found[start] if start in found else zeros(spec) for start, spec in cut.parts]
    return apply(cut.join, *parts, axis=cut.axis)


class WriteNode(OpNode):
    """An array after a write. Its gradient, with a part zeroed in place, is that from before."""

    __slots__ = ()

    overwrites = True

    def pull(self, g: Any, walk: BackwardPass) -> None:
        (before, rule), *others = self.edges
        if self.has_guests or before not in walk.needed or rule is not self._rule_of_target():
            return super().pull(g, walk)
        for value, rule in others:
            if value in walk.needed:  # a copy, since a view would keep `g` from being overwritten
                walk.add(value, rule(late.xp, g, *self.arguments, **self.attrs).copy(), self.name)
        if not self.attrs.get("accumulate"):
            g = _written(g, OPS[self.name], [0, *map(_operand, self.arguments[3:])], self.attrs)
        walk.add(before, g, self.name)

    def _rule_of_target(self) -> Any:
        pullback = pullbacks(OPS[self.name], len(self.arguments) - 1)[0]
        return pullback and pullback.rule


class JoinNode(OpNode):
    """A stack or a concatenation. Each rule would go through all the parts to find its own."""

    __slots__ = ()

    def pull(self, g: Any, walk: BackwardPass) -> None:
        parts, axis = self.arguments[1:], self.attrs["axis"] % g.ndim
        if len(parts) < _FEW or not self.spec.known:
            return super().pull(g, walk)
        is_stack = self.name == STACK.name
        sizes = [1 if is_stack else part.shape[axis] for part in parts]
        starts, whole = [0, *itertools.accumulate(sizes)], g.handle
        for parent, rule in self.edges:
            if parent in walk.needed:
                place = rule.keywords["position"]
                entry = "index" if is_stack else (sizes[place], 1)
                attrs = {"pattern": ("all",) * axis + (entry,), "copy": False}
                part = dispatch(GETITEM, [whole, starts[place]], attrs)
                walk.add(parent, Tensor(part), self.name)


class ProductNode(OpNode):
    """A matrix product. The terms of many small ones with one matrix are a single large product."""

    __slots__ = ()

    def pull(self, g: Any, walk: BackwardPass) -> None:
        if self.has_guests or walk.conditions or walk.is_checked:
            return super().pull(g, walk)
        for parent, rule in self.edges:
            if parent not in walk.needed:
                continue
            matrix = _unread(parent, walk) if parent.name == READ.name else parent
            uses = walk.uses[matrix.number] = walk.uses.get(matrix.number, 0) + 1
            if uses > _FEW and matrix in walk.pending and matrix.device is self.device:
                other = self.arguments[2 if rule is _BY_LEFT else 1]
                kind = rule, other._handle.spec
                if (most := _capacity(matrix.spec, self.spec, *kind)) > 1:
                    walk.put_off(matrix, _gathered, kind, (other, g), most)
                    continue
            walk.add(parent, rule(late.xp, g, *self.arguments), self.name)


@functools.lru_cache(maxsize=1024)
def _capacity(matrix: TensorSpec, product: TensorSpec, rule: Any, other: TensorSpec) -> int:
    """Returns how many small terms to gather: together they are small, or the matrix's size."""
    if not (matrix.known and product.known and other.known) or matrix.ndim != 2:
        return 0
    largest = max(product.nbytes, other.nbytes, 1)
    if largest > SMALL_BYTES or (rule is _BY_LEFT and other.ndim > 2):
        return 0
    return min(max(SMALL_BYTES, matrix.nbytes) // largest, _MAX_TERMS)


def _unread(node: Any, walk: BackwardPass) -> Any:
    """Returns the variable of a read, if its gradient goes there unchanged."""
    is_read = type(node) is OpNode and node not in walk.sources
    return node.edges[0][0] if is_read and not node.attrs and len(node.edges) == 1 else node


def _gathered(matrix: Node, kind: tuple[Any, TensorSpec], terms: list[Any]) -> Any:
    """Returns the sum of a matrix's gradients, for some pairs of a factor and a gradient."""
    (rule, factor), is_left = kind, kind[0] is _BY_LEFT
    join = STACK if factor.ndim == 1 else CONCAT
    other, g = (apply(join, *column, axis=int(is_left)) for column in zip(*terms, strict=True))
    return rule(late.xp, g, None, *((matrix.spec, other) if is_left else (other, matrix.spec)))


NODE_KINDS: dict[OpDef, type[OpNode]] = {
    GETITEM: PartOfNode,
    SELECT: PartOfNode,
    ASSIGN: WriteNode,
    SCATTER: WriteNode,
    STACK: JoinNode,
    CONCAT: JoinNode,
    MATMUL: ProductNode,
}


def _operand(argument: Any) -> Operand:
    operand: Operand = argument.handle if isinstance(argument, Tensor) else argument
    return operand


def _written(target: Tensor, op: OpDef, operands: list[Operand], attrs: Attrs) -> Tensor:
    """Returns `op(target, *operands)`. The caller alone has `target`, and is done with it."""
    donate = is_exclusive(_handle_of, target)
    return Tensor(dispatch(op, [target.handle, *operands], attrs, None, donate))
