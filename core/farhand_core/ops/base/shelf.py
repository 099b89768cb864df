"""What this process keeps under names, beyond any session: shared variables and published data."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from farhand_core.dtypes import Array
from farhand_core.errors import (
    InvalidArgumentError,
    InvalidTypeError,
    LimitExceededError,
    NotFoundError,
)
from farhand_core.mutexes import RLock
from farhand_protos.v1.sharing_pb2 import Owner

MAX_NAMES = 65_536
"""Shared variables and published trees on one worker."""

MAX_NAME_LENGTH = 1024

VARIABLE = 0
"""The version of a shared variable, whose value changes in place."""


class _Thread(threading.local):
    owner = Owner()
    variables: Shelf | None = None


_thread = _Thread()


def work_for(owner: Owner) -> None:
    """Says whose the items are that the calling thread makes."""
    _thread.owner = owner


def share_on(variables: Shelf | None) -> None:
    """Gives the calling thread another task's shared variables, in place of this process's."""
    _thread.variables = variables


def of_variables() -> Shelf:
    """Returns the shelf that has the calling thread's shared variables."""
    return shelf if _thread.variables is None else _thread.variables


def check_name(name: str) -> None:
    if not isinstance(name, str):
        raise InvalidTypeError(f"a name is a string, not a {type(name).__name__}")
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise InvalidArgumentError(f"a name has 1 to {MAX_NAME_LENGTH} characters, not {len(name)}")


class Share(NamedTuple):
    """One worker's part of a published tree. Nothing in it says which worker that is.

    Its references are what keeps every session from overwriting the tiles.
    """

    description: bytes
    tiles: dict[int, Array]


@dataclasses.dataclass(eq=False)
class Item:
    """One version of a name.

    Attributes:
        thing: A variable's `Cell`, or a `Share`.
        session: Until the item is committed, the one that it ends with.
        settle: If another worker decides, what finds out its fate once that session has ended.
    """

    name: str
    version: int
    thing: Any
    owner: Owner = dataclasses.field(default_factory=lambda: _thread.owner)
    since: float = dataclasses.field(default_factory=time.monotonic)
    session: str | None = None
    settle: Callable[[], object] | None = None


class Shelf:
    """Whoever decides on a change by what is there holds `lock` for both."""

    def __init__(self) -> None:
        self.lock = RLock()
        self.variable_count = 0
        self._names: dict[str, dict[int, Item]] = {}

    def __len__(self) -> int:
        return len(self._names)

    def items(self, name: str | None = None) -> list[Item]:
        """Returns the versions of one name, or of all."""
        names = self._names.copy().values() if name is None else [self._names.get(name, {})]
        return [item for versions in names for item in versions.copy().values()]

    def find(self, name: str, version: int) -> Item | None:
        return self._names.get(name, {}).get(version)

    def open(self, name: str, version: int, tile: int) -> Any:
        """Returns a variable's cell or a tile's array, or raises if it is gone."""
        if item := self.find(name, version):
            found = item.thing if version == VARIABLE else item.thing.tiles.get(tile)
            if found is not None:
                return found
        raise NotFoundError(f"{name!r} has been replaced or deleted, or was lost with its worker")

    def add(self, item: Item) -> Item:
        """Keeps `item`, unless its version is here already. Returns the one that is kept."""
        with self.lock:
            if item.name not in self._names and len(self._names) >= MAX_NAMES:
                raise LimitExceededError(
                    f"a worker has at most {MAX_NAMES} shared variables and published names; "
                    "delete some"
                )
            kept = self._names.setdefault(item.name, {}).setdefault(item.version, item)
            self.variable_count += kept is item and item.version == VARIABLE
            return kept

    def orphan(self, name: str, session: str) -> None:
        """Sees to what a session has staged under a name, now that it has ended."""
        self.remove(name, lambda item: item.session == session and not item.settle)
        for item in self.items(name):
            if item.session == session and item.settle:
                threading.Thread(target=item.settle, name="farhand-settle", daemon=True).start()

    def remove(self, name: str, is_chosen: Callable[[Item], bool]) -> bool:
        """Drops some versions of a name, and tells whether there were any."""
        with self.lock:
            chosen = list(filter(is_chosen, self.items(name)))
            for item in chosen:
                del self._names[name][item.version]
                self.variable_count -= item.version == VARIABLE
            if chosen and not self._names[name]:
                del self._names[name]
            return bool(chosen)


shelf = Shelf()
