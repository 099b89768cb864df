"""Who holds what of a worker: memory, and time on its processors."""

from __future__ import annotations

import operator
import threading
import time
from collections.abc import Callable, Collection

from farhand_core.memory.sizes import format_size
from farhand_core.ops.base import cells, threads
from farhand_core.ops.base.shelf import VARIABLE, Item, shelf
from farhand_server.execution.session import Session
from farhand_server.hardware.buffers import Account
from farhand_server.serving import census

_NAMED = 3  # holders in an error
_TRIFLE = 1 / 20  # of the limit, which is not worth naming anybody for
_WORK_PER_CENSUS = 20


def memory_of(session: Session) -> int:
    """Large buffers are charged as they are made. The small ones have to be looked for."""
    sizes = [tile.nbytes for tile in census.buffers(session.executor.values).values()]
    return session.executor.account.nbytes + sum(n for n in sizes if n <= cells.SMALL_BYTES)


def size_of(item: Item) -> int:
    if item.version == VARIABLE:
        return sum(tile.nbytes for tile in census.of_variable(item.thing).values())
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
