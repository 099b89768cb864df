"""QR of a tall matrix, and what stands on it. Only triangles pass between workers, up a tree.

Each slab of rows is factored where it is, and then each stack of triangles. A wide matrix is the
transpose of a tall one.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from farhand._sharding.algorithms.slabs import conjugated, slabs, swapped, tiles_in_turn
from farhand._sharding.algorithms.tiling import rows_of
from farhand._sharding.builder import Builder, Piece, Sharded
from farhand._sharding.combining import spread
from farhand._sharding.layouts import Box, whole
from farhand._sharding.movement import joined, scattered, take
from farhand._sharding.planning import algorithm
from farhand_core.ops.base.promotion import accumulator, inexact
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.decompositions import QR, SVD, SVDVALS
from farhand_core.ops.matrices import PINV
from farhand_core.ops.panels import QR_TRIANGLE

_SKINNY = 2  # times as long as wide. A worker holds a stack of two triangles.
_THIN_SLAB = 8  # rows for each column, up to which neighbours are factored as one


class _Node(NamedTuple):
    """`q @ r` is some rows of the matrix, or the stack of other nodes' `r`.

    Attributes:
        q: Or `None`, for rows that are their own `r`.
    """

    q: Piece | None
    r: Piece
    box: Box = ()
    children: Sequence[_Node] = ()


class _Tree:
    """The factors of a tall matrix. Without `has_basis`, only `r` is found, but for its signs."""

    def __init__(self, x: Sharded, *, has_basis: bool = True) -> None:
        self._plan, self._has_basis = x.plan, has_basis
        wide, columns = accumulator(inexact(x.dtype)), x.shape[1]
        layout = slabs(x, 0).coarsened(_THIN_SLAB * columns**2).refined(0, [columns])
        # Householder's signs depend on the top square, and on the rest only through its triangle.
        # So the top square joins last, and the signs are those that one device would give.
        top: list[_Node] = []
        leaves: dict[int, list[_Node]] = {}
        for box, piece in tiles_in_turn(x, layout):
            if box[0][0] < columns:
                top.append(_Node(None, piece.astype(wide), box))
                continue
            own = leaves.setdefault(piece.worker, [])
            own.append(_Node(*self._factored(piece.astype(wide)), box))
            if len(own) == _THIN_SLAB:
                own[:] = [self._merged(own)]
        level = [self._merged(own) for _, own in sorted(leaves.items())]
        while len(level) > 1:
            level = [self._merged(level[n : n + 2]) for n in range(0, len(level), 2)]
        self._root = self._merged([*sorted(top, key=lambda node: node.box), *level])
        self.r = self._root.r

    def basis(self, factor: Piece | None, dtype: Any) -> Sharded:
        """Returns Q, or `Q @ factor`."""
        return joined((box, piece.astype(dtype)) for box, piece in self._expanded(factor))

    def _factored(self, rows: Piece) -> tuple[Piece | None, Piece]:
        if self._has_basis:
            return self._plan.run(QR, rows, mode="reduced")  # type: ignore[no-any-return]
        return None, self._plan.run(QR_TRIANGLE, rows)

    def _merged(self, nodes: Sequence[_Node]) -> _Node:
        if len(nodes) == 1:
            return nodes[0]
        triangles = [self._plan.move(node.r, nodes[0].r.worker) for node in nodes]
        return _Node(*self._factored(self._plan.xp.concat(*triangles, axis=0)), (), tuple(nodes))

    def _expanded(self, factor: Piece | None) -> Iterator[tuple[Box, Piece]]:
        """Goes down the tree. The long products come last, so that no worker waits behind one."""
        leaves: list[Any] = []
        inner = [(self._root, factor)]
        for node, given in inner:
            assert node.q is not None
            mixed = node.q if given is None else node.q @ given
            edges = itertools.accumulate([x.r.shape[0] for x in node.children], initial=0)
            for child, span in zip(node.children, itertools.pairwise(edges), strict=True):
                rows = self._plan.move(rows_of(mixed, *span), child.r.worker)
                (inner if child.children else leaves).append((child, rows))
        for leaf, rows in leaves:
            yield leaf.box, self._plan.xp.copy(rows) if leaf.q is None else leaf.q @ rows


def _is_skinny(x: Sharded) -> bool:
    is_one = x.ndim == 2 and bool(x.layout.cut_axes)
    return is_one and max(x.shape) > _SKINNY * min(x.shape) > 0


def _is_wide(x: Sharded) -> bool:
    return x.shape[0] < x.shape[1]


@algorithm(QR)
def qr(plan: Builder, op: OpDef, x: Sharded, *, mode: str) -> Any:
    if not _is_skinny(x) or not (mode == "reduced" or _is_wide(x)):
        return NotImplemented
    dtype = inexact(x.dtype)
    if not _is_wide(x):
        tree = _Tree(x)
        return tree.basis(None, dtype), scattered(tree.r.astype(dtype))
    # The first square fixes Q, by which the rest is only multiplied.
    square = take(x, whole((x.shape[0],) * 2), x.layout.owners[0][0])
    q, _ = plan.run(op, square.astype(accumulator(dtype)), mode=mode)
    adjoints = spread([conjugated(swapped(q))], plan.crew.workers)
    parts = [
        (box, adjoints[p.worker] @ p.astype(q.dtype)) for box, p in tiles_in_turn(x, slabs(x, 1))
    ]
    r = joined((box, plan.xp.triu(p, -box[1][0]).astype(dtype)) for box, p in parts)
    return scattered(q.astype(dtype)), r


@algorithm(SVD)
def svd(plan: Builder, op: OpDef, x: Sharded, *, full_matrices: bool) -> Any:
    if not _is_skinny(x) or full_matrices:
        return NotImplemented
    spec: Any = op.infer(x.spec, full_matrices=False)
    tree = _Tree(swapped(x) if _is_wide(x) else x)
    u, s, vh = plan.run(op, swapped(tree.r) if _is_wide(x) else tree.r, full_matrices=False)
    values, dtype = scattered(s.astype(spec[1].dtype)), spec[0].dtype
    if _is_wide(x):
        return scattered(u.astype(dtype)), values, swapped(tree.basis(swapped(vh), dtype))
    return tree.basis(u, dtype), values, scattered(vh.astype(dtype))


@algorithm(SVDVALS)
def svdvals(plan: Builder, op: OpDef, x: Sharded) -> Any:
    if not _is_skinny(x):
        return NotImplemented
    spec: Any = op.infer(x.spec)
    tree = _Tree(swapped(x) if _is_wide(x) else x, has_basis=False)
    return scattered(plan.run(op, tree.r).astype(spec.dtype))


@algorithm(PINV)
def pinv(plan: Builder, op: OpDef, x: Sharded, rtol: Any) -> Any:
    """`pinv(Q @ R)` is the adjoint of `Q @ adjoint(pinv(R))`."""
    if not _is_skinny(x):
        return NotImplemented
    if _is_wide(x):
        return swapped(plan.apply(op, swapped(x), rtol))
    tree = _Tree(x)
    if isinstance(rtol, Sharded):
        rtol = take(rtol, (), tree.r.worker)
    factor = conjugated(swapped(plan.run(op, tree.r, rtol)))
    return swapped(conjugated(tree.basis(factor, inexact(x.dtype))))
