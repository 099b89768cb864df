"""Targets of updates that failed. Each reads as the failure until its client has been told."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

from farhand_core.ops.base.cells import Cell
from farhand_core.transfer.wire import KIN, topic
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.values import UNKNOWN, Failed, detached


class Damaged(Failed):
    """A tensor whose update failed, or a view of one. It holds what the tensor was before."""

    def __init__(self, failure: pb.Failure, last_good: Any) -> None:
        super().__init__(failure)
        self.last_good = last_good


class Damage:
    """One session's. Later updates inherit a target's failure, so it skips those too.

    Args:
        report: Hears of each update that is skipped, since nobody may ever read its target.
    """

    def __init__(self, values: dict[int, Any], report: Callable[[pb.Failure], None]) -> None:
        self._values = values
        self._report = report
        self._tensors: weakref.WeakValueDictionary[int, Damaged] = weakref.WeakValueDictionary()
        self._cells: weakref.WeakKeyDictionary[Cell, pb.Failure] = weakref.WeakKeyDictionary()

    def replace(self, new: int, old: int) -> None:
        """Notes that the tensor `new`, which has failed, was to take the place of `old`."""
        before = self._values.get(old, UNKNOWN)
        if isinstance(before, Damaged):
            self.keep(new, self.reported(before.failure, new), before.last_good)
        elif not isinstance(before, Failed):
            self.keep(new, self.reported(self._values[new].failure, new), before)

    def keep(self, id: int, failure: pb.Failure, last_good: Any) -> None:
        self._values[id] = self._tensors[id] = Damaged(failure, last_good)

    def block(self, targets: Iterable[Any], failure: pb.Failure, update: int) -> None:
        """Has the variables among `targets` fail, for this session alone."""
        if cells := [x for x in targets if type(x) is Cell]:
            failure = self.reported(failure, update)
            for cell in cells:
                self.block_again(cell, failure)

    def block_again(self, cell: Cell, failure: pb.Failure) -> None:
        """Has a variable fail for a reason that has been reported."""
        cell.block(functools.partial(Failed, self._cells.setdefault(cell, failure)))

    def failure_of(self, cell: Cell) -> pb.Failure | None:
        return self._cells.get(cell)

    def mend(self, topics: Collection[str] | None) -> None:
        """Gives back their values to the targets of these failures, or with `None` to all."""
        for id, damaged in list(self._tensors.items()):
            if self._values.get(id) is damaged and _is_among(damaged.failure, topics):
                self._values[id] = damaged.last_good
        for cell, failure in list(self._cells.items()):
            if _is_among(failure, topics):
                cell.unblock()
                del self._cells[cell]

    def reported(self, cause: pb.Failure, update: int) -> pb.Failure:
        failure = detached(cause)
        failure.update = update % KIN
        self._report(failure)
        return failure


def _is_among(failure: pb.Failure, topics: Collection[str] | None) -> bool:
    return topics is None or topic(failure) in topics
