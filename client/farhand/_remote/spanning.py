"""Work that spans workers: copies, collectives and the parts of a split function.

Each worker runs its stream in order, and may wait there for another. No set of waits can form a
cycle if all the workers see such work in one order, which `lock` gives.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, TypeAlias

from farhand._remote.link import Link
from farhand_core.mutexes import RLock
from farhand_protos.v1 import worker_pb2 as pb

lock = RLock()
"""Held while such work is queued, and never while waiting for anything."""

drain = collections.deque[Any](maxlen=0).extend
"""Runs an iterator to its end. Over C callables, no other thread and no Ctrl-C gets in between."""

Part: TypeAlias = tuple[Link, pb.Command, int]
"""A link, its command, and the bytes that the command counts for."""


def acquaint(first: Link, second: Link) -> None:
    """Notes that two workers are to pass values, before either is told where the other is.

    From then on, the loss of one takes the other back to their last cut.
    """
    if first is not second and (second not in first.partners or first not in second.partners):
        with lock:
            first.partners.add(second)
            second.partners.add(first)


def submit_together(parts: Sequence[Part]) -> None:
    """Queues a command on each of several links: on all, or after a Ctrl-C on none.

    A worker that had its part alone would wait for ever. Call `attend` on each link afterwards.
    """
    for link, *_ in parts:
        link._check_process()
    with lock:
        _stage(parts, [], [])


def _stage(
    parts: Sequence[Part], codes: list[list[int]], instructions: list[tuple[int, int]]
) -> None:
    """Takes each batch's lock in turn. Only nested `with`s let go of them all whatever happens."""
    if len(codes) == len(parts):
        drain(map(list.extend, codes, instructions))
        return
    link, command, nbytes = parts[len(codes)]
    with link.batches.lock:
        instructions.append(link.batches.stage(command, nbytes))
        codes.append(link.batches.code)
        _stage(parts, codes, instructions)
