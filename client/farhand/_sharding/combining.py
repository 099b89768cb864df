"""Patterns among many workers, in which each sends few messages: trees, butterflies and rings.

An *item* is a piece, or a tuple of pieces on one worker, among which may be plain Python values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from farhand._sharding.builder import Piece

Item = TypeVar("Item", bound=Piece | tuple[Any, ...])

Merge: TypeAlias = Callable[[Item, Item], Item]
"""Makes one item of two that are on one worker."""


def worker_of(item: Piece | tuple[Any, ...]) -> int:
    return (
        item.worker if isinstance(item, Piece) else next(x.worker for x in item if type(x) is Piece)
    )


def moved(item: Item, worker: int) -> Item:
    if isinstance(item, Piece):
        return item.plan.move(item, worker)  # type: ignore[return-value]
    return tuple([moved(x, worker) if type(x) is Piece else x for x in item])  # type: ignore[return-value]


def spread(copies: Iterable[Item], workers: Iterable[int]) -> dict[int, Item]:
    """Returns equal items by worker, with one on each of `workers`. Who has one passes it on."""
    held = {worker_of(item): item for item in copies}
    waiting = [worker for worker in dict.fromkeys(workers) if worker not in held]
    while waiting:
        for item, worker in zip(list(held.values()), waiting, strict=False):
            held[worker] = moved(item, worker)
        waiting = [worker for worker in waiting if worker not in held]
    return held


def reduce(items: Sequence[Item], merge: Merge[Item]) -> Item:
    """Merges items in a tree, in their order. The result is where the first one is."""
    while len(items) > 1:
        firsts, seconds = items[::2], items[1::2]
        seconds = [moved(b, worker_of(a)) for a, b in zip(firsts, seconds, strict=False)]
        items = [*map(merge, firsts, seconds), *firsts[len(seconds) :]]
    return items[0]


def all_reduce(items: Sequence[Item], merge: Merge[Item]) -> list[Item]:
    """Merges items in their order, and gives the worker of each the same bits, in log N rounds."""
    count = 1 << len(items).bit_length() - 1
    extra = len(items) - count
    hosts, guests = items[: 2 * extra : 2], items[1 : 2 * extra : 2]
    arrived = list(map(moved, guests, map(worker_of, hosts)))
    level = [*map(merge, hosts, arrived), *items[2 * extra :]]
    for bit in (1 << power for power in range(count.bit_length() - 1)):
        others = [moved(level[rank ^ bit], worker_of(own)) for rank, own in enumerate(level)]
        level = [
            merge(other, own) if rank & bit else merge(own, other)
            for rank, (own, other) in enumerate(zip(level, others, strict=True))
        ]
    returned = map(moved, level, map(worker_of, guests))
    return [*(x for pair in zip(level, returned, strict=False) for x in pair), *level[extra:]]


def reduce_scatter(
    workers: Sequence[int], make: Callable[[int, int], Item], merge: Merge[Item]
) -> list[Item]:
    """Returns part `i` of a total on `workers[i]`. `make(i, worker)` is one worker's term of it.

    The running totals go round a ring, so a worker holds two parts at a time, and not in order.
    """
    count = len(workers)
    totals = [make(part, workers[(part + 1) % count]) for part in range(count)]
    for distance in range(2, count + 1):
        stops = [workers[(part + distance) % count] for part in range(count)]
        totals = list(map(moved, totals, stops))
        totals = [merge(totals[part], make(part, stops[part])) for part in range(count)]
    return totals
