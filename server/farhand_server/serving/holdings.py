"""Who holds what of a worker: memory, and time on its processors."""

from __future__ import annotations

import contextlib
import math
import operator
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from farhand_core.memory.sizes import format_size
from farhand_core.ops.base import cells, threads
from farhand_core.ops.base.shelf import VARIABLE, Item, shelf
from farhand_server.execution.session import Session
from farhand_server.hardware.buffers import Account

_NAMED = 3  # holders in an error
_TRIFLE = 1 / 20  # of the limit, which is not worth naming anybody for
_WORK_PER_CENSUS = 20

Entry: TypeAlias = tuple[int, tuple[int, ...], Any, type]
"""A value's bytes, shape, dtype and class."""

_facts = operator.attrgetter("nbytes", "shape", "dtype", "__class__")


def census(values: Mapping[int, Any]) -> list[Entry]:
    """Describes a session's tensors and its own variables, at one instant.

    The pass is one call into C, during which the executor can't run. A copy of `values` would do
    harm: while anything else refers to an array, a write to it must copy it first.
    """
    while True:
        # Only the garbage collector, by running Python code, can let the executor in.
        with contextlib.suppress(RuntimeError):
            facts = dict(zip(values, map(_facts, values.values()), strict=False))
            break
    entries = [entry for entry in facts.values() if entry[0]]
    for id in [id for id, entry in facts.items() if entry[3] is cells.Cell]:
        if isinstance(cell := values.get(id), cells.Cell) and cell.shared_name is None:
            entries.append(cell_entry(cell))
    return entries


def cell_entry(cell: cells.Cell) -> Entry:
    nbytes = 0 if cell.is_deleted else math.prod(cell.shape) * cell.dtype.itemsize
    return nbytes, cell.shape, cell.dtype, cells.Cell


def memory_of(session: Session) -> int:
    """Large buffers are charged as they are made. The small ones have to be looked for."""
    sizes = [entry[0] for entry in census(session.executor.values)]
    return session.executor.account.nbytes + sum(n for n in sizes if n <= cells.SMALL_BYTES)


def size_of(item: Item) -> int:
    if item.version == VARIABLE:
        return cell_entry(item.thing)[0]
    return sum(tile.nbytes for tile in item.thing.tiles.copy().values())


class Holdings:
    def __init__(self, sessions: Callable[[], Collection[Session]]) -> None:
        self._sessions = sessions
        self._lock = threading.Lock()
        self._process_seconds = time.process_time()
        self._holders: list[tuple[int, str, Account | None]] = []
        self._next_census = 0.0

    def share_out_time(self) -> None:
        """Brings each session's `cpu_seconds` up to date.

        Nothing tells for whom the threads of BLAS or of the kernels have worked. So their time
        goes to the sessions whose own threads were busy meanwhile, in proportion.
        """
        with self._lock:
            before, self._process_seconds = self._process_seconds, time.process_time()
            own = {x: x.executor.account.take_seconds() for x in self._sessions()}
            if total := sum(own.values()):
                factor = min(max(1, (self._process_seconds - before) / total), threads.count())
                for session, seconds in own.items():
                    session.cpu_seconds += seconds * factor

    def rivals(self, account: Account, limit: int) -> str:
        """Returns what to add to a refusal of memory, if much of it is not that session's."""
        if (began := time.monotonic()) >= self._next_census:
            self._holders = self._count()
            self._next_census = began + _WORK_PER_CENSUS * (time.monotonic() - began)
        others = [(n, who) for n, who, theirs in self._holders if n and theirs is not account]
        if (total := sum(n for n, _ in others)) < _TRIFLE * limit:
            return ""
        named = "; ".join(f"{format_size(n)} by {who}" for n, who in others[:_NAMED])
        return (
            f". {format_size(total)} is not this session's, but held: {named}. "
            "`farhand sessions` lists all, and can free it"
        )

    def _count(self) -> list[tuple[int, str, Account | None]]:
        sessions = self._sessions()
        holders: list[tuple[int, str, Account | None]]
        holders = [(memory_of(x), str(x), x.executor.account) for x in sessions]
        present = {x.owner.id for x in sessions}  # these are still charged for what they've named
        for item in shelf.items():
            if item.owner.id not in present:
                kind = "shared variable" if item.version == VARIABLE else "published data"
                holders.append((size_of(item), f"the {kind} {item.name[:80]!r}", None))
        return sorted(holders, key=operator.itemgetter(0), reverse=True)
