"""Ops that must not run twice, or might not end the same: what is noted, and used in a replay."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xxhash

from farhand_core import errors
from farhand_core.ops import files
from farhand_core.ops.base.cells import SMALL_BYTES, Cell
from farhand_core.ops.base.copying import on_host
from farhand_core.transfer import chunks, wire
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.execution.templates import Template
from farhand_server.hardware.devices import Device
from farhand_server.recovery.history import History, Record
from farhand_server.recovery.snapshots import Entry, Image, Snapshots

_READS = {
    op.name
    for op in (
        *(files.LOAD, files.LOAD_ROWS, files.LOAD_TILE, files.READ_MANIFEST),
        *(files.DESCRIBE, files.MATCH_FILES, files.CATALOG_FILES, files.STAMP_FILES),
    )
}
_INLINE_BYTES = 4096  # a read of more is made again, and checked
_RECORD_BYTES = 300

_REPEATABLE = {
    kind.__name__
    for kind in (
        errors.InvalidArgumentError,
        errors.InvalidTypeError,
        errors.OutOfRangeError,
        errors.NumericOverflowError,
        errors.DivisionByZeroError,
    )
} | {"LinAlgError"}

Run: TypeAlias = Callable[[], Sequence[Any]]


class Unrepeatable(Exception):
    """Says why an op can't give again what it gave before."""


def is_repeatable(failure: pb.Failure) -> bool:
    """Tells whether the operands alone decide that an op fails so."""
    return failure.error.kind in _REPEATABLE


class _Effect(NamedTuple):
    results: list[Any]
    variables: dict[int, Any]  # the session's own that the op may have changed, by position


class Journal:
    """One session's.

    Attributes:
        failures: Of the ops that are to fail as they did before, by first result.
    """

    def __init__(
        self,
        history: History,
        known: Iterable[pb.Outcome],
        devices: Sequence[Device],
        tell: Callable[[pb.Outcome], None],
    ) -> None:
        """The client has `known` already, and hears of all other outcomes through `tell`."""
        self.batch = 0
        self._history = history
        self._tell = tell
        self._snapshots = Snapshots(history.vault, devices)
        self._outcomes = {outcome.id: outcome for outcome in known}
        self._told = set(self._outcomes)
        self._recalled: set[int] = set()
        self._plain = Record(0, 0, effect=_Effect([None], {}))  # all updates have one empty result
        self.failures: set[int] = set()

    def inherit(self) -> None:
        """Takes in what earlier sessions on this process have noted."""
        for id, record in self._history.records.copy().items():
            if record.outcome is not None:
                self._outcomes.setdefault(id, record.outcome)
        self.failures = {id for id, each in self._outcomes.items() if each.HasField("failure")}

    def recall(self, id: int) -> pb.Outcome | None:
        """Returns what came of an op before, if that was noted."""
        if (outcome := self._outcomes.get(id)) is not None:
            self._recalled.add(id)
            if id not in self._told:
                self._told.add(id)
                self._tell(outcome)
        return outcome

    def note(self, outcome: pb.Outcome) -> None:
        if outcome.id not in self.failures:
            nbytes = outcome.ByteSize() + _RECORD_BYTES
            self._history.record(outcome.id, Record(self.batch, nbytes, outcome))
            self._tell(outcome)

    def finish_batch(self) -> None:
        while self._recalled:
            del self._outcomes[id := self._recalled.pop()]
            self.failures.discard(id)

    def run_file_op(self, template: Template, id: int, run: Run) -> Any:
        """What is small is told to the client whole, and so a save is never repeated."""
        device, before = template.device, self.recall(id)
        if before is not None and not before.digest:
            return [device.xp.asarray(wire.decode_array(tensor)) for tensor in before.tensors]
        results = run()
        if template.name in _READS and sum(x.nbytes for x in results) > _INLINE_BYTES:
            outcome = pb.Outcome(id=id, digest=_digest(results))
        else:
            outcome = pb.Outcome(id=id, tensors=[wire.encode_array(on_host(x)) for x in results])
        if before is None:
            self.note(outcome)
        elif outcome.digest != before.digest:
            raise Unrepeatable("a file that it was loaded from has changed")
        return results

    def run_code(self, id: int, run: Run, likeness: object) -> Any:
        """A client's code runs again, and on a worker of the same `likeness` must give the same."""
        before, results = self.recall(id), run()
        place = xxhash.xxh3_64_digest(str(likeness).encode())
        digest = place + _digest(results)
        if before is None:
            self.note(pb.Outcome(id=id, digest=digest))
        elif before.digest != digest and before.digest.startswith(place):
            raise Unrepeatable("the function of map_blocks gives other values than it did before")
        return results

    def repeat_effect(self, template: Template, operands: list[Any], id: int) -> Any:
        """Returns the results of an op on shared variables that has run here, or else `None`."""
        record = self._history.records.get(id)
        if record is None or record.effect is None:
            return None
        for position, frozen in record.effect.variables.items():
            if type(cell := operands[position]) is Cell:
                cell.replace(self._thaw(frozen, template.device))
        return [self._thaw(frozen, template.device) for frozen in record.effect.results]

    def run_effect(self, template: Template, operands: list[Any], id: int, run: Run) -> Any:
        """Others may change the variables, so what was read is kept until the next cut."""
        results = run()
        own = {
            position: x.peek()
            for position in template.changes
            if type(x := operands[position]) is Cell and not self._history.key_of(x)
        }
        if not own and len(results) == 1 and results[0] is self._plain.effect.results[0]:
            if self._plain.batch != self.batch:
                self._plain = self._plain._replace(batch=self.batch)
            self._history.record(id, self._plain)
            return results
        for result in results:
            if type(result) is Cell:
                self._history.share(result)
        if not self._history.is_kept:
            return results
        effect = _Effect(
            list(map(self._freeze, results)),
            {position: self._freeze(x) for position, x in own.items() if x is not None},
        )
        nbytes = sum(getattr(x, "nbytes", 0) for x in (*results, *own.values()))
        self._history.record(id, record := Record(self.batch, nbytes + _RECORD_BYTES, None, effect))
        if not (nbytes or own) and len(results) == 1 and type(results[0]) is not Cell:
            self._plain = record
        return results

    def opened(self, id: int) -> Cell | None:
        """Returns the shared variable that an earlier session here has opened as `id`."""
        record = self._history.records.get(id)
        return record.effect.results[0] if record and record.effect else None

    def note_opened(self, id: int, cell: Cell) -> None:
        self._history.share(cell)
        self._history.record(id, Record(self.batch, _RECORD_BYTES, effect=_Effect([cell], {})))

    def _freeze(self, value: Any) -> Any:
        if type(value) is Cell or not value.size:
            return value
        if value.nbytes > SMALL_BYTES:
            try:
                return self._snapshots.save([Entry((), value)])
            except OSError:
                pass
        return np.array(on_host(value))

    def _thaw(self, frozen: Any, device: Device) -> Any:
        if isinstance(frozen, Image):
            return next(self._snapshots.load(frozen, frozen.snapshot.values)).array
        if type(frozen) is Cell or not frozen.size:
            return frozen
        return device.memory.track(device.xp.array(frozen))


def _digest(arrays: Iterable[Any]) -> bytes:
    digest = xxhash.xxh3_128()
    for array in map(on_host, arrays):
        for data in chunks.views(array, 0, array.nbytes):
            digest.update(data)
    return digest.digest()
