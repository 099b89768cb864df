"""Keeps the copies of small tensors and variables equal, though each is updated by itself.

Copies fail alike, except for a cancellation or a lack of memory. Making workers agree on every
small update would cost a hundred times the update, so instead the first copy is passed on again
after any error.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from farhand._sharding.builder import Builder, Sharded
from farhand._sharding.combining import spread
from farhand._sharding.crew import Crew
from farhand._sharding.handles import MeshHandle
from farhand_core.ops.variables import ASSIGN, READ


class Replicas:
    """They may differ once `link.doubt` has moved on from `doubt`."""

    def __init__(self, crew: Crew) -> None:
        self._links = [device._link for device in crew.devices]
        self.link = self._links[0]
        self.doubt = self.link.doubt
        self._handles: dict[int, tuple[weakref.ref[MeshHandle], bool, object]] = {}

    def add(self, handle: MeshHandle, *, is_cell: bool) -> None:
        # The callback runs no bytecode, in which a Ctrl-C would be swallowed.
        forget = functools.partial(self._handles.pop, handle.id)
        self._handles[handle.id] = weakref.ref(handle, forget), is_cell, None

    def discard(self, cell: MeshHandle) -> None:
        self._handles.pop(cell.id, None)

    def equalize(self, run: Callable[[Callable[[Builder], Any]], MeshHandle]) -> None:
        doubt = self.link.doubt
        if not any(link.failure for link in self._links):
            for key, (reference, is_cell, _) in self._handles.copy().items():
                if (handle := reference()) is None:
                    continue
                new = run(functools.partial(_assigned if is_cell else _copied, handle))
                if not is_cell:
                    handle.id, handle.__del__, new.__del__ = new.id, new.__del__, handle.__del__
                    # It now holds the old id, which another thread may be about to queue.
                    self._handles[key] = reference, False, new
        self.doubt = doubt


def _copied(handle: MeshHandle, plan: Builder) -> Sharded:
    return _from_first(plan.tensor(handle))


def _assigned(handle: MeshHandle, plan: Builder) -> Any:
    cell = plan.tensor(handle)
    return plan.apply(ASSIGN, cell, _from_first(plan.apply(READ, cell)))


def _from_first(x: Sharded) -> Sharded:
    return Sharded(x.layout, [spread([x.tiles()[0][1]], x.layout.owners[0])])
