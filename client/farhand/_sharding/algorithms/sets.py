"""Distinct values, searches, membership and bins, all by way of sorted tensors."""

from __future__ import annotations

from typing import Any

from farhand._sharding.algorithms.masks import selected, settled
from farhand._sharding.algorithms.routes import Route
from farhand._sharding.algorithms.sorts import sample_sort
from farhand._sharding.algorithms.tiling import (
    flat,
    in_line,
    reshaped,
    run_of,
    shares,
    zeros,
)
from farhand._sharding.builder import Builder, Sharded
from farhand._sharding.combining import reduce
from farhand._sharding.layouts import Layout, whole
from farhand._sharding.movement import Want, reshard, scattered, take_all
from farhand._sharding.planning import algorithm
from farhand_core.dtypes import bool_, int64
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.histograms import HISTOGRAM
from farhand_core.ops.searching import SEARCHSORTED
from farhand_core.ops.sorting import FIRST_OCCURRENCES, ISIN, UNIQUE
from farhand_core.specs import TensorSpec, spec_of


def _is_large(x: Any) -> bool:
    """Tells whether an operand is too large to bring together."""
    return isinstance(x, Sharded) and bool(x.layout.cut_axes) and x.plan.crew.is_large(x.spec)


def _firsts(values: Sharded) -> Any:
    """Tells which of some sorted values differ from the one before."""
    xp, (size,) = values.plan.xp, values.shape
    start = xp.full(True, shape=(1,), dtype=bool_)
    if size == 1:
        return start
    differs = xp.not_equal(run_of(values, 0, 1, size - 1), run_of(values, 0, 0, size - 1))
    return reshard(xp.concat(start, differs, axis=0), values.layout)


def _distinct_by_tile(x: Sharded) -> Sharded:
    pieces = [x.plan.run(UNIQUE, piece, inverse=False, counts=False)[0] for _, piece in x.tiles()]
    x.plan.measure(*pieces)
    return in_line(pieces)


@algorithm(UNIQUE)
def unique(plan: Builder, op: OpDef, x: Sharded, *, inverse: bool, counts: bool) -> Any:
    if not _is_large(x):
        return NotImplemented
    xp, line = plan.xp, flat(x)
    if inverse or counts:
        values, *orders = sample_sort(line, with_order=inverse)
    else:
        values, *orders = sample_sort(_distinct_by_tile(line), with_order=False, in_runs=True)
    is_first = _firsts(values)
    results = [selected(each, is_first, 0) for each in (values, *orders)]
    if inverse:
        ranks, blank = xp.cumulative_sum(is_first, axis=0) - 1, xp.full_like(line, 0, dtype=int64)
        ranks = xp.scatter(blank, ranks, *orders, path=(), pattern=("index",), accumulate=False)
        results.append(reshaped(ranks, *x.shape))
    if counts:
        end = xp.full(x.spec.size, shape=(1,), dtype=int64)
        results.append(settled(xp.diff(xp.concat(*xp.nonzero(is_first), end, axis=0), axis=0, n=1)))
    return tuple(results)


@algorithm(FIRST_OCCURRENCES)
def first_occurrences(plan: Builder, op: OpDef, x: Sharded, *, length: int) -> Any:
    return plan.apply(UNIQUE, x, inverse=True, counts=False)[1] if _is_large(x) else NotImplemented


@algorithm(SEARCHSORTED)
def searchsorted(
    plan: Builder, op: OpDef, x: Sharded, values: Any, sorter: Any = None, *, side: str
) -> Any:
    """Every tile counts for a few values. Many are each sent to the tile that can place them."""
    if not _is_large(x) and not _is_large(sorter):
        return NotImplemented
    xp, result = plan.xp, TensorSpec(spec_of(values).shape, int64)
    if not result.size:
        return zeros(plan, result)
    x = x if sorter is None else xp.gather(x, sorter, pattern=("index",))
    tiles = x.tiles()
    if not plan.crew.is_large(result):
        given = [values] * len(tiles)
        if isinstance(values, Sharded):
            given = take_all([Want(values, whole(values.shape), p.worker) for _, p in tiles])
        found = [plan.run(op, p, own, side=side) for (_, p), own in zip(tiles, given, strict=True)]
        return scattered(reduce(found, xp.add))
    line = reshard(flat(values), shares(plan, TensorSpec((result.size,), int64)))
    sources = [piece for _, piece in line]
    heads = in_line([run_of(piece, 0, 0, 1) for _, piece in tiles])
    heads = reshard(heads, Layout.uncut(heads.shape, line.layout.loads))
    stops = [plan.run(op, heads.copies[0][p.worker], p, side=side) for p in sources]
    stops = [xp.maximum(each - 1, 0) for each in stops]
    places = Route(stops, len(tiles)).answers(
        [sources],
        [piece.worker for _, piece in tiles],
        lambda stop, asked: plan.run(op, tiles[stop][1], asked, side=side) + tiles[stop][0][0][0],
    )
    return reshaped(in_line(places), *result.shape)


@algorithm(ISIN)
def isin(plan: Builder, op: OpDef, x: Any, candidates: Any, *, invert: bool) -> Any:
    """Where either is small, the labels take that one to the other's tiles."""
    if not _is_large(x) or not _is_large(candidates):
        return NotImplemented
    xp = plan.xp
    (known,) = plan.apply(UNIQUE, candidates, inverse=False, counts=False)
    places = xp.minimum(xp.searchsorted(known, x, side="left"), known.shape[0] - 1)
    nearest = xp.gather(known, places, pattern=("index",))
    return xp.not_equal(nearest, x) if invert else xp.equal(nearest, x)


@algorithm(HISTOGRAM)
def histogram(plan: Builder, op: OpDef, x: Sharded, edges: Sharded, *weights: Sharded) -> Any:
    """With few bins, the labels have each worker count into all of them."""
    if not _is_large(edges) or not x.spec.size:
        return NotImplemented
    xp, (count,) = plan.xp, edges.shape
    is_last = xp.equal(x, run_of(edges, 0, count - 1, 1))
    slots = xp.searchsorted(edges, x, side="right") - is_last
    return run_of(xp.bincount(slots, *weights, length=count + 1), 0, 1, count - 1)
