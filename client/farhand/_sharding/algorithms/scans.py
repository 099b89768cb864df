"""Running sums, products and extremes along a split axis. Each tile hands the next one a carry."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from farhand._sharding.algorithms.tiling import counting, is_cut_along, run_of
from farhand._sharding.builder import Builder, Piece, Sharded
from farhand._sharding.layouts import Box, with_span
from farhand._sharding.movement import joined
from farhand._sharding.planning import algorithm
from farhand_core.dtypes import DType
from farhand_core.ops.base.promotion import accumulator
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.cumulative import CUMULATIVE_PROD, CUMULATIVE_SUM, total_dtype
from farhand_core.ops.folds import ACCUMULATE, FOLD_RUNS


@algorithm(CUMULATIVE_SUM, CUMULATIVE_PROD)
def running(
    plan: Builder,
    op: OpDef,
    x: Sharded,
    *,
    axis: int,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Any:
    """A carry is exactly the last value before it, so sums of positive terms never fall.

    Tiles are summed all at once. They are multiplied in turn, because a tile's own product may
    overflow where that of the whole doesn't.
    """
    axis %= x.ndim
    if not x.spec.size or not is_cut_along(x, [axis]):
        return NotImplemented
    dtype = total_dtype(x.spec, dtype)
    wide, shift = accumulator(dtype), int(include_initial)

    def scanned(piece: Piece, before: Piece | None) -> tuple[Piece, Piece]:
        if before is None:
            own = plan.run(op, piece, axis=axis, dtype=wide, include_initial=include_initial)
        elif op is CUMULATIVE_SUM:
            own = plan.run(op, piece, axis=axis, dtype=wide)
            carry = (
                _last(own, axis) + before
            )  # which is on its way while the tile is being added to
            return own + before, carry
        else:
            seeded = plan.run("concat", before, piece.astype(wide), axis=axis)
            own = run_of(plan.run(op, seeded, axis=axis, dtype=wide), axis, 1, piece.shape[axis])
        return own, _last(own, axis)

    parts = []
    for box, own in _carried(x, axis, scanned):
        start, stop = box[axis]
        parts.append(
            (with_span(box, axis, start and start + shift, stop + shift), own.astype(dtype))
        )
    return joined(parts)


@algorithm(ACCUMULATE)
def accumulate(plan: Builder, op: OpDef, x: Sharded, *, axis: int, ufunc: str) -> Any:
    axis %= x.ndim
    if not x.spec.size or not is_cut_along(x, [axis]):
        return NotImplemented

    def scanned(piece: Piece, before: Piece | None) -> tuple[Piece, Piece]:
        own = plan.run(op, piece, axis=axis, ufunc=ufunc)
        if before is None:
            return own, _last(own, axis)
        carry = plan.run(ufunc, before, _last(own, axis))
        return plan.run(ufunc, before, own), carry

    return joined(_carried(x, axis, scanned))


def _carried(
    x: Sharded, axis: int, scanned: Callable[[Piece, Piece | None], tuple[Piece, Piece]]
) -> Iterator[tuple[Box, Piece]]:
    """`scanned` takes a piece and the carry before it, if any. It gives a result and the next."""
    carries: dict[Box, list[Piece]] = {}
    for (box, _), copies in zip(x.layout.tiles, x.copies, strict=True):
        line = with_span(box, axis, 0, 0)
        earlier, carries[line] = carries.get(line), []
        for rank, (worker, piece) in enumerate(copies.items()):
            before = x.plan.move(earlier[rank % len(earlier)], worker) if earlier else None
            own, carry = scanned(piece, before)
            carries[line].append(carry)
            yield box, own


def _last(piece: Piece, axis: int) -> Any:
    return run_of(piece, axis, piece.shape[axis] - 1, 1)


@algorithm(FOLD_RUNS)
def fold_runs(plan: Builder, op: OpDef, x: Sharded, starts: Sharded, *, ufunc: str) -> Any:
    """A run may span tiles, so each row is told its group."""
    if not x.spec.size or not is_cut_along(x, [0]):
        return NotImplemented
    rows = counting(plan, x.shape[0])
    groups = plan.apply("searchsorted", starts, rows, side="right") - 1
    return plan.apply("fold_groups", x, groups, ufunc=ufunc, length=starts.shape[0])
