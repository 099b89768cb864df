"""Square matrices, in panels: Cholesky, LU with pivoting, and triangular solves.

Panels are dealt to the workers in turn, so that all have work until the end. Each is passed round
once it is factored. As on one device, the arithmetic is in double precision.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from farhand._sharding.algorithms.slabs import conjugated, is_slight, slabs, swapped, tiles_in_turn
from farhand._sharding.algorithms.tiling import end_to_end, rows_of
from farhand._sharding.builder import Builder, Piece, Sharded
from farhand._sharding.combining import reduce, spread
from farhand._sharding.layouts import Box, Cuts, Layout, cuts_at, even_edges
from farhand._sharding.movement import joined, redistributed, reshard, scattered
from farhand._sharding.planning import algorithm, generically
from farhand_core.dtypes import DType, complex128, float64
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.decompositions import CHOLESKY
from farhand_core.ops.matrices import CHAIN_SOLVE, COFACTORS, DET, INV, SLOGDET, SOLVE
from farhand_core.ops.panels import LU_PANEL, SUBSTITUTE

_PANELS_EACH = 4
_NARROWEST = 128  # columns, below which a panel's products are slow and its steps too many


def _is_blocked(a: Sharded) -> bool:
    return a.ndim == 2 and bool(a.layout.cut_axes) and not is_slight(a)


def _double(dtype: DType) -> DType:
    return complex128 if dtype.kind == "c" else float64


def _panels(x: Sharded, dtype: DType) -> tuple[Cuts, list[Piece]]:
    """Deals out the columns of a matrix. Returns the panels' edges, and the panels."""
    crew, columns = x.plan.crew, x.shape[1]
    workers = len(crew.workers)
    count = min(_PANELS_EACH * workers, max(columns // _NARROWEST, workers))
    count = max(count, math.ceil(x.spec.size * dtype.itemsize / crew.tile_bytes))
    edges = cuts_at(even_edges(0, columns, count if crew.is_large(x.spec) else 1), columns)
    layout = Layout.along(x.shape, 1, edges, [n % workers for n in range(len(edges) - 1)])
    return edges, [piece.astype(dtype) for _, piece in tiles_in_turn(x, layout)]


def _reassembled(panels: Sequence[Piece], edges: Cuts, spec: Any) -> Sharded:
    """Undoes `_panels`, and gives the layout of a new tensor."""
    boxes: list[Box] = [((0, spec.shape[0]), span) for span in itertools.pairwise(edges)]
    x = joined(zip(boxes, [panel.astype(spec.dtype) for panel in panels], strict=True))
    return redistributed(x, x.plan.crew.layout_for(x.spec))


def _zeros(like: Piece, rows: int) -> Piece:
    shape = rows, like.shape[1]
    return like.plan.run("full", 0, on=like.worker, shape=shape, dtype=like.dtype)  # type: ignore[no-any-return]


@algorithm(CHOLESKY)
def cholesky(plan: Builder, op: OpDef, a: Sharded, *, upper: bool) -> Any:
    """Finds the upper factor, each panel from the top down. The lower one is its transpose."""
    if not _is_blocked(a):
        return NotImplemented
    spec: Any = op.infer(a.spec)
    edges, panels = _panels(a if upper else swapped(a), _double(a.dtype))
    found: dict[int, Piece] = {}  # the rows of each panel so far

    def remainder(n: int, start: int, stop: int, left: Piece | None) -> Piece:
        block = rows_of(panels[n], start, stop)
        return block if left is None else block - conjugated(swapped(left)) @ found[n]

    def extend(n: int, block: Piece) -> None:
        found[n] = end_to_end([found[n], block]) if n in found else block

    def finish(n: int) -> dict[int, Piece]:
        extend(n, plan.run(op, remainder(n, edges[n], edges[n + 1], found.get(n)), upper=True))
        return spread([found[n]], [panel.worker for panel in panels[n + 1 :]])

    following = finish(0)
    for done, (start, stop) in enumerate(itertools.pairwise(edges[:-1])):
        copies = following
        for n in range(done + 1, len(panels)):
            pivot = copies[panels[n].worker]
            block = remainder(n, start, stop, rows_of(pivot, 0, start) if start else None)
            corner = conjugated(swapped(rows_of(pivot, start)))
            extend(n, plan.run(SUBSTITUTE, corner, block, has_ones=False))
            if n == done + 1:  # at once, since every other panel waits for it
                following = finish(n)
    size = a.shape[0]
    filled = [end_to_end([x, _zeros(x, size - x.shape[0])]) for _, x in sorted(found.items())]
    if upper:
        return _reassembled(filled, edges, spec)
    boxes = [(span, (0, size)) for span in itertools.pairwise(edges)]
    lower = joined(zip(boxes, [swapped(x).astype(spec.dtype) for x in filled], strict=True))
    return redistributed(lower, plan.crew.layout_for(spec))


def _eliminate(panels: list[Piece], edges: Cuts) -> list[Piece]:
    """Turns a matrix's panels into those of U, and returns the pivots.

    Panels after the matrix's own are right sides, and go through the same steps. Each of U's ends
    at its diagonal block.
    """
    plan, count = panels[0].plan, len(edges) - 1
    tops: list[list[Piece]] = [[] for _ in panels]
    pivots = []

    def factor(n: int) -> dict[int, tuple[Piece, Piece]]:
        packed, order, own = plan.run(LU_PANEL, panels[n])
        pivots.append(own)
        tops[n].append(plan.xp.triu(rows_of(packed, 0, packed.shape[1]), 0))
        return spread([(packed, order)], [panel.worker for panel in panels[n + 1 :]])

    following = factor(0)
    for done, (start, stop) in enumerate(itertools.pairwise(edges)):
        copies, width = following, stop - start
        for n in range(done + 1, len(panels)):
            packed, order = copies[panels[n].worker]
            rows = plan.run("gather", panels[n], order, pattern=("index",))
            top = plan.run(
                SUBSTITUTE, rows_of(packed, 0, width), rows_of(rows, 0, width), has_ones=True
            )
            tops[n].append(top)
            panels[n] = rows_of(rows, width) - rows_of(packed, width) @ top
            if n == done + 1 < count:  # at once, since every other panel waits for it
                following = factor(n)
    panels[:] = map(end_to_end, tops)
    return pivots


def _substituted(
    op: OpDef, panels: Sequence[Piece], edges: Cuts, sides: list[Piece], *, is_lower: bool
) -> list[Piece]:
    """Solves a triangular system. A lone right side visits the panels, and else they visit it."""
    plan, size = panels[0].plan, edges[-1]
    steps = list(zip(panels, itertools.pairwise(edges), strict=True))
    solved: list[list[Piece]] = [[] for _ in sides]
    for panel, (start, stop) in steps if is_lower else steps[::-1]:
        panel, width = rows_of(panel, *((start, size) if is_lower else (0, stop))), stop - start
        own, rest = ((0, width), (width, size - start)) if is_lower else ((start, stop), (0, start))
        if len(sides) == 1:
            sides = [plan.move(sides[0], panel.worker)]
        copies = spread([panel], [side.worker for side in sides])
        for n, side in enumerate(sides):
            near = copies[side.worker]
            solved[n].append(x := plan.run(op, rows_of(near, *own), rows_of(side, *own)))
            sides[n] = rows_of(side, *rest) - rows_of(near, *rest) @ x
    solved = [[plan.move(x, parts[-1].worker) for x in parts] for parts in solved]
    return [end_to_end(parts if is_lower else parts[::-1]) for parts in solved]


def _halves_in_use(a: Sharded) -> tuple[bool, bool]:
    """Waits to learn whether anything is below the diagonal, and above it."""
    xp, flags = a.plan.xp, dict[int, Piece]()
    for ((top, _), (left, _)), piece in a.tiles():
        used = xp.not_equal(piece, 0)
        below = xp.any(xp.tril(used, top - left - 1), axis=None, keepdims=False)
        above = xp.any(xp.triu(used, top - left + 1), axis=None, keepdims=False)
        both = xp.stack(below, above, axis=0)
        flags[piece.worker] = flags[piece.worker] | both if piece.worker in flags else both
    del used
    (found,) = a.plan.read(reduce(list(flags.values()), xp.bitwise_or))
    return bool(found[0]), bool(found[1])


def _solution(op: OpDef, a: Sharded, b: Sharded, halves: tuple[bool, bool]) -> Sharded:
    spec: Any = op.infer(a.spec, b.spec)
    edges, panels = _panels(a, _double(spec.dtype))
    places, sides = _panels(b, _double(spec.dtype))
    if all(halves):
        _eliminate(both := panels + sides, edges)
        panels, sides = both[: len(panels)], both[len(panels) :]
    return _reassembled(
        _substituted(op, panels, edges, sides, is_lower=not halves[1]), places, spec
    )


@algorithm(SOLVE, CHAIN_SOLVE)
def solve(plan: Builder, op: OpDef, a: Sharded, b: Sharded) -> Any:
    """A triangular matrix, such as a Cholesky factor, needs no elimination."""
    if a.ndim > 2 or b.ndim > 2 or not b.spec.size:
        return NotImplemented
    if is_slight(a, b.spec) or not a.layout.cut_axes:
        if b.ndim == 1 or is_slight(b) or b.shape[1] == 1:
            return NotImplemented
        return generically(
            plan, op, reshard(a, plan.crew.replicated(a.spec)), reshard(b, slabs(b, 1))
        )
    halves = _halves_in_use(a)
    columns = plan.xp.reshape(b, shape=(b.shape[0], math.prod(b.shape[1:])))
    x = _solution(op, a, columns, halves)
    if op is CHAIN_SOLVE:
        x = plan.xp.where(plan.xp.any(columns, axis=(0,), keepdims=True), x, 0)
    return plan.xp.reshape(x, shape=b.shape)


@algorithm(INV)
def inv(plan: Builder, op: OpDef, a: Sharded) -> Any:
    if not _is_blocked(a):
        return NotImplemented
    identity = plan.xp.eye(0, rows=a.shape[0], columns=a.shape[0], dtype=a.dtype)
    return _solution(SOLVE, a, identity, (True, True))


@algorithm(DET, SLOGDET)
def determinant(plan: Builder, op: OpDef, a: Sharded) -> Any:
    if not _is_blocked(a):
        return NotImplemented
    specs: Any = SLOGDET.infer(a.spec)
    edges, panels = _panels(a, _double(a.dtype))
    xp = plan.xp
    pivots = end_to_end([plan.move(x, 0) for x in _eliminate(panels, edges)])
    sign = xp.prod(xp.sign(pivots), axis=None, keepdims=False, dtype=None)
    logarithm = xp.sum(xp.log(xp.abs(pivots)), axis=None, keepdims=False, dtype=None)
    if op is DET:
        return scattered((sign * xp.exp(logarithm)).astype(specs[0].dtype))
    return scattered(sign.astype(specs[0].dtype)), scattered(logarithm.astype(specs[1].dtype))


@algorithm(COFACTORS)
def cofactors(plan: Builder, op: OpDef, a: Sharded) -> Any:
    """Waits for the determinant, since a singular matrix has no inverse, and is gathered."""
    if not _is_blocked(a):
        return NotImplemented
    total = plan.apply(DET, a)
    return (
        total * swapped(plan.apply(INV, a)) if plan.read(total.tiles()[0][1])[0] else NotImplemented
    )
