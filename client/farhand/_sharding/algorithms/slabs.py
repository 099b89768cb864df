"""Slabs: tiles that are cut along one axis only, for kernels that need the others whole."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from farhand._sharding.builder import Piece, Sharded
from farhand._sharding.combining import all_reduce
from farhand._sharding.crew import MIN_SHARD_BYTES
from farhand._sharding.layouts import Box, Layout, even_edges, whole, with_span
from farhand._sharding.movement import Want, joined, redistributed, sliced, take_all, waves
from farhand_core.ops.views import PERMUTE_DIMS
from farhand_core.specs import TensorSpec


def slabs(x: Sharded, axis: int) -> Layout:
    """Returns the tiles of `x` if they are slabs, and otherwise even ones. Each has one owner."""
    if x.layout.cut_axes == (axis,):
        owners = [(each[n % len(each)],) for n, each in enumerate(x.layout.owners)]
        return Layout(x.layout.cuts, tuple(owners))
    crew = x.plan.crew
    even = Layout.along(
        x.shape, axis, even_edges(0, x.shape[axis], len(crew.workers)), crew.workers
    )
    return even.subdivided(axis, crew.tile_size(x.spec))


def in_turn(jobs: Iterable[Sequence[Want]]) -> Iterator[tuple[int, list[Piece]]]:
    """Yields each job's number and pieces. A worker gets those of one job at a time."""
    for wave in waves((job[0].worker, (number, job)) for number, job in enumerate(jobs)):
        pieces = iter(take_all([want for _, job in wave for want in job]))
        for number, job in wave:
            yield number, [next(pieces) for _ in job]


def tiles_in_turn(x: Sharded, layout: Layout) -> Iterator[tuple[Box, Piece]]:
    """Is `reshard`, for a caller that is done with each tile before its worker gets the next."""
    for number, (piece,) in in_turn([Want(x, box, w)] for box, (w, *_) in layout.tiles):
        yield layout.tiles[number].box, piece


def summed(terms: Iterable[Piece], spec: Any) -> Sharded:
    """Adds up terms of the whole result, on each worker as they come and then among them."""
    sums: dict[int, Piece] = {}
    for term in terms:
        sums[term.worker] = sums[term.worker] + term if term.worker in sums else term
    totals = all_reduce(list(sums.values()), operator.add)
    x = joined((whole(spec.shape), total.astype(spec.dtype)) for total in totals)
    return redistributed(x, x.plan.crew.layout_for(spec))


def between(x: Sharded, axis: int, start: int, stop: int) -> Sharded:
    return sliced(x, with_span(whole(x.shape), axis, start, stop))


def swapped(x: Any, first: int = 0, second: int = 1) -> Any:
    """Returns a view of a piece or a whole tensor, with two axes swapped."""
    axes = [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)]
    return x.plan.call(PERMUTE_DIMS, x, axes=tuple(axes))


def conjugated(x: Any) -> Any:
    return x.plan.xp.conj(x) if x.dtype.kind == "c" else x


def is_slight(x: Sharded, *beside: TensorSpec) -> bool:
    """Tells whether a worker would hardly notice all of `x`, beside its share of other tensors."""
    crew = x.plan.crew
    share = max([spec.nbytes for spec in beside], default=0) / len(crew.workers)
    small = min(crew.min_shard_bytes, MIN_SHARD_BYTES)
    return x.spec.nbytes < min(max(small, share / 8), crew.tile_bytes)
