"""What a worker remembers of a stream, which passes from one of its sessions to the next."""

from __future__ import annotations

import secrets
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from farhand_core.ops.base.cells import Cell
from farhand_core.ops.base.shelf import Shelf
from farhand_core.transfer.errands import Route
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.recovery.snapshots import Image
from farhand_server.recovery.vault import Part, Vault


class Parked(NamedTuple):
    """What a session had when it was replaced, at the end of a batch.

    Attributes:
        unrun: The results of the ops in that batch that it had not got to.
    """

    batch: int
    unrun: frozenset[int]
    image: Image | None


class Record(NamedTuple):
    """An outcome, and the batch of its op. Some are of use only in this process.

    Attributes:
        effect: For an op on shared variables, its results and what it left in other variables.
    """

    batch: int
    nbytes: int
    outcome: pb.Outcome | None = None
    effect: Any = None


class Claim(NamedTuple):
    """A stream's hold on shared variables, as those pass to another process.

    Attributes:
        batch: The last that ran on them. A session that starts earlier would repeat updates.
        cells: By their keys in the stream's snapshots.
    """

    batch: int
    cells: dict[int, Cell]


class History:
    """One stream's.

    Attributes:
        records: Of the ops since the last cut that can't simply run again, by first result.
        nbytes: What those take.
        is_kept: Whether a replay may come. If not, nothing is recorded.
        agreed: The id of the latest agreed write that has been made.
        variables: The shared ones of the stream's task, if this process has them.
    """

    def __init__(self, stream: str, vault: Vault) -> None:
        self.stream = stream
        self.vault = vault
        self.records: dict[int, Record] = {}
        self.nbytes = self.agreed = 0
        self.is_kept = True
        self.parked: Parked | None = None
        self.variables: Shelf | None = None
        self._lock = threading.Lock()
        self._request = 0  # of the latest cut, made or not
        self._cuts: dict[int, int] = {}  # the batch of each yet to be accepted, by its first part
        self._held: dict[str, tuple[int, dict[int, Part]]] = {}  # by stream, as of which request
        self._keys: weakref.WeakKeyDictionary[Cell, int] = weakref.WeakKeyDictionary()
        self._shared: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()
        self._is_over = False

    def record(self, id: int, record: Record) -> None:
        with self._lock:
            if self.is_kept:
                self.records[id] = record
                self.nbytes += record.nbytes

    def begin_cut(self, request: int) -> None:
        with self._lock:
            self._request, self.is_kept = request, True

    def finish_cut(self, batch: int, parts: dict[int, Part]) -> None:
        self.hold(self.stream, parts, self._request)
        with self._lock:
            self._cuts[next(iter(parts))] = batch

    def share(self, cell: Cell) -> None:
        """Notes a variable that other sessions may use too."""
        self._shared[self._keys.setdefault(cell, 1 + secrets.randbits(62))] = cell

    def key_of(self, value: Any) -> int:
        """Returns what names a shared variable in a snapshot, and 0 for any other value."""
        return self._keys.get(value, 0) if type(value) is Cell else 0

    def shared(self, key: int) -> Cell | None:
        return self._shared.get(key)

    def renounce(self) -> dict[int, Cell]:
        """Forgets the shared variables, which are going elsewhere, and returns them by key."""
        cells, self._shared = dict(self._shared), weakref.WeakValueDictionary()
        return cells

    def honour(self, claim: Claim, terms: pb.Replay) -> None:
        """Has a session that starts on these terms go on with variables from elsewhere."""
        if claim.batch == terms.cut:
            self._shared.update(claim.cells)
            self._keys.update({cell: key for key, cell in claim.cells.items()})
        else:
            terms.visited_until = max(terms.visited_until, claim.batch)

    def keep(self, custody: pb.Custody, dial: Callable[[pb.Peer], Route]) -> None:
        """Raises if a part can't be had."""
        parts = self.vault.gather(custody.copy, dial, is_spare=True)
        self.hold(custody.stream, parts, custody.request, is_all=custody.is_all)
        if not (custody.is_all and custody.stream == self.stream):
            return
        with self._lock:
            if custody.is_forgone and custody.request >= self._request:
                self.records, self.nbytes, self.is_kept, self._cuts = {}, 0, False, {}
            elif cut := self._cuts.get(next(iter(parts), 0)):
                self._cuts = {index: batch for index, batch in self._cuts.items() if batch > cut}
                for id in [id for id, record in self.records.items() if record.batch <= cut]:
                    self.nbytes -= self.records.pop(id).nbytes

    def hold(
        self, stream: str, parts: dict[int, Part], request: int = 0, *, is_all: bool = False
    ) -> None:
        """Keeps files for a stream. With `is_all` it drops the others, unless some are newer."""
        with self._lock:
            latest, held = self._held.get(stream, (0, {}))
            if not self._is_over:
                kept = parts if is_all and request >= latest else held | parts
                self._held[stream] = max(request, latest), kept

    def end(self) -> None:
        with self._lock:
            self._is_over, self._held, self.records, self.parked = True, {}, {}, None
