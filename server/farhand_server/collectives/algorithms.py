"""Who reads what from whom, in a collective of large tensors.

A rank offers pieces in numbered slots, and reads the others'. Rank r reads from r + 1 first, then
from r + 2 and so on, so that at any time each rank is sending to one other. No byte crosses the
network twice to the same rank: an all-reduce sends 2 (n - 1) / n of the tensor from each.

Each algorithm is one rank's part. It yields after making offers that others may wait for, so that
ranks which share a process can take turns on its one thread.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol, TypeAlias

import numpy as np

from farhand_core.dtypes import Array
from farhand_core.ops.collectives import UFUNCS, Pattern, cut
from farhand_core.specs import TensorSpec
from farhand_core.transfer import chunks

_SEGMENT_BYTES = 4 << 20

Consumer: TypeAlias = Callable[[int, memoryview], None]


class Slots(Protocol):
    """An exchange among `count` ranks, as the algorithms see it."""

    count: int
    allocate: Callable[[TensorSpec], Array]

    def offer(self, rank: int, slot: int, piece: Array) -> None: ...

    def read(self, rank: int, slot: int, target: Array, consume: Consumer | None = ...) -> None: ...


def run(
    exchange: Slots,
    pattern: Pattern,
    inputs: Mapping[int, Array],
    specs: Sequence[TensorSpec],
    results: Sequence[TensorSpec],
) -> dict[int, Array]:
    """Returns the results of this process's ranks. `specs` and `results` are those of all."""
    outputs, parts = {}, []
    for rank in sorted(inputs, key=lambda rank: (rank - (pattern.root or 0)) % exchange.count):
        x = inputs[rank]
        out = outputs[rank] = x if rank == pattern.root else exchange.allocate(results[rank])
        if pattern.root is not None:
            parts.append(_relay(exchange, rank, pattern.root, out))
        elif pattern.reduction is None:
            parts.append(_join(exchange, pattern, rank, x, out, specs))
        elif pattern.split is None:
            parts.append(_all_reduce(exchange, pattern, rank, x, out))
        else:
            parts.append(_reduce_scatter(exchange, pattern, pattern.split, rank, x, out))
    for _ in itertools.zip_longest(*parts):
        pass
    return outputs


def hand_over(piece: Array, target: Array, consume: Consumer | None) -> None:
    """Does what a `Transfer` would, for a piece that is in this process."""
    offset = 0
    for data in chunks.views(piece, 0, piece.nbytes):
        if consume is None:
            chunks.write(chunks.bytes_of(target), offset, data)
        else:
            consume(offset, data)
        offset += len(data)


def _others(rank: int, count: int) -> list[int]:
    return [(rank + step) % count for step in range(1, count)]


def _all_reduce(
    exchange: Slots, pattern: Pattern, rank: int, x: Array, out: Array
) -> Iterator[None]:
    """Each element is reduced by one rank and copied to the rest, so all have the same bits."""
    count, flat = exchange.count, out.reshape(-1)
    own = cut(flat, 0, rank, count)
    yield from _reduce_scatter(exchange, pattern, 0, rank, x.reshape(-1), own)
    exchange.offer(rank, count, own)
    yield
    for other in _others(rank, count):
        exchange.read(other, count, cut(flat, 0, other, count))


def _reduce_scatter(
    exchange: Slots, pattern: Pattern, axis: int, rank: int, x: Array, out: Array
) -> Iterator[None]:
    """Reduces each block as it arrives, while the next is on its way."""
    count = exchange.count
    for other in _others(rank, count):
        exchange.offer(rank, other, cut(x, axis, other, count))
    yield
    assert pattern.reduction is not None
    combine, dtype = getattr(np, UFUNCS[pattern.reduction]), pattern.accumulator(x.dtype)
    own, flat = cut(x, axis, rank, count).reshape(-1), out.reshape(-1)
    total = flat if dtype == out.dtype else exchange.allocate(TensorSpec(flat.shape, dtype))
    so_far = own

    def consume(offset: int, data: memoryview) -> None:
        block = np.frombuffer(data, x.dtype)
        where = slice(offset // x.itemsize, offset // x.itemsize + block.size)
        combine(so_far[where], block, out=total[where], dtype=type(dtype))

    for other in _others(rank, count):
        exchange.read(other, rank, own, consume)
        so_far = total
    if so_far is not total:
        total[...] = so_far
    if pattern.reduction == "mean":
        total /= count
    if total is not flat:
        flat[...] = total


def _join(
    exchange: Slots,
    pattern: Pattern,
    rank: int,
    x: Array,
    out: Array,
    specs: Sequence[TensorSpec],
) -> Iterator[None]:
    """An all-gather or an all-to-all."""
    assert pattern.join is not None
    count, axis = exchange.count, pattern.join % x.ndim
    for other in _others(rank, count):
        exchange.offer(rank, other, pattern.piece(x, other, count))
    yield
    stand_ins = [np.broadcast_to(False, spec.shape) for spec in specs]
    lengths = [pattern.piece(stand_in, rank, count).shape[axis] for stand_in in stand_ins]
    places = np.split(out, list(itertools.accumulate(lengths[:-1])), axis)
    places[rank][...] = pattern.piece(x, rank, count)
    for other in _others(rank, count):
        place = places[other]
        if place.flags.c_contiguous:
            exchange.read(other, rank, place)
        else:
            piece = exchange.allocate(TensorSpec(place.shape, place.dtype))
            exchange.read(other, rank, piece)
            place[...] = piece
            del piece  # so that the next can have its memory


def _relay(exchange: Slots, rank: int, root: int, out: Array) -> Iterator[None]:
    """A broadcast passes along a chain of ranks, each forwarding a segment once it has it."""
    flat, length = out.reshape(-1), _SEGMENT_BYTES // out.itemsize
    for slot, start in enumerate(range(0, flat.size, length)):
        segment = flat[start : start + length]
        if rank != root:
            exchange.read((rank - 1) % exchange.count, slot, segment)
        exchange.offer(rank, slot, segment)
        yield
