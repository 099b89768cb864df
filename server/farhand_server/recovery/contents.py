"""All that a session holds, as the entries of a snapshot, and back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from farhand_core.ops.base.cells import Cell
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.execution.damage import Damage, Damaged
from farhand_server.hardware.devices import Device
from farhand_server.recovery.history import History
from farhand_server.recovery.snapshots import Entry, Image, Snapshots, device_of
from farhand_server.transfer.rendezvous import Rendezvous, Upload
from farhand_server.values import Arriving, Failed


def is_halt(failure: pb.Failure) -> bool:
    """Tells whether a failure only stands for an op that a session was stopped short of."""
    return failure.error.kind == "WorkerLostError" and not failure.origin


class Contents:
    """Only the executor's thread may use it.

    Args:
        lost_variable: Gives the value of an id that named a shared variable of another process.
    """

    def __init__(
        self,
        values: dict[int, Any],
        exports: Rendezvous,
        damage: Damage,
        history: History,
        devices: Sequence[Device],
        lost_variable: Callable[[int], Failed],
    ) -> None:
        self.snapshots = Snapshots(history.vault, devices)
        self._values = values
        self._exports = exports
        self._damage = damage
        self._history = history
        self._devices = devices
        self._lost_variable = lost_variable

    def entries(self) -> list[Entry]:
        cells: dict[Cell, list[int]] = {}
        entries = []
        for id, value in self._values.items():
            if type(value) is Cell:
                cells.setdefault(value, []).append(id)
            elif type(value) is not Arriving:
                entries.append(_entry(id, value))
        for cell, ids in cells.items():
            key = 0 if cell.is_deleted else self._history.key_of(cell)
            failure = self._damage.failure_of(cell)
            entries.append(Entry(ids, None if key else cell.peek(), failure, True, key))
        for export, value in self._exports.entries.copy().items():
            if type(export) is int and export > 0 and not isinstance(value, Upload):
                entries.append(_entry(export, value)._replace(is_export=True))
        return entries

    def restore(self, image: Image, values: Sequence[pb.Snapshot.Value]) -> None:
        for entry in self.snapshots.load(image, values):
            self._store(entry)

    def merge(self, image: Image) -> None:
        """Puts what an earlier session had at this point in place of what the replay has made.

        So a worker that was not lost loses nothing, and no value changes in its last bits.
        """
        chosen, losses = [], {}
        for value in image.snapshot.values:
            if value.is_export or value.shared or not all(id in self._values for id in value.ids):
                continue
            present = self._values[value.ids[0]]
            if not is_halt(value.failure):
                if not self.snapshots.has(image, value) or isinstance(present, Failed):
                    chosen.append(value)
            elif value.HasField("array") and type(present) is Failed and present.failure.is_final:
                chosen.append(value)  # it has missed an update, which has now failed for good
                losses[value.ids[0]] = present.failure
        for entry in self.snapshots.load(image, chosen):
            if loss := losses.get(entry.ids[0]):
                entry = entry._replace(failure=self._damage.reported(loss, entry.ids[0]))
            self._store(entry)

    def _store(self, entry: Entry) -> None:
        (id, *_), array, failure = entry.ids, entry.array, entry.failure
        value: Any = array
        if entry.is_variable:
            value = self._history.shared(entry.shared) if entry.shared else self._cell(array)
            if value is None:
                value = self._lost_variable(id)
            elif failure:
                self._damage.block_again(value, failure)
        elif failure and array is not None and not entry.is_export:
            self._damage.keep(id, failure, array)
            return
        elif failure:
            value = Failed(failure)
        if entry.is_export:
            self._exports.offer(id, value)
        else:
            self._values.update(dict.fromkeys(entry.ids, value))

    def _cell(self, array: Any) -> Cell:
        if array is None:
            cell = Cell(self._devices[0].xp.zeros(0), self._devices[0].memory)
            cell.delete()
            return cell
        return Cell(array, self._devices[device_of(array)].memory)


def _entry(id: int, value: Any) -> Entry:
    if isinstance(value, Failed):
        return Entry([id], value.last_good if isinstance(value, Damaged) else None, value.failure)
    return Entry([id], value)
