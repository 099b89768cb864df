"""Which saves belong together, so that one of them may drop the others."""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Sequence

from farhand._tensor.tensor import Tensor
from farhand_core.files.manifests import Entry


class Run:
    """One model's saves in one folder, from its start or from the checkpoint that it restored."""

    def __init__(self) -> None:
        self._name = secrets.token_hex(8)
        self._origin: tuple[str, int] | None = None
        self._watched: list[weakref.ref[Tensor]] = []

    def note_restore(self, entry: Entry) -> None:
        self._origin = entry.run, entry.step

    def name_at(self, step: int) -> str:
        """Returns the run that a save is part of. Counting again from less starts another."""
        if self._origin is not None and step >= self._origin[1]:
            return self._origin[0]
        return self._name

    def note_save(self, entry: Entry) -> None:
        self._name, self._origin = entry.run, None


_runs: dict[tuple[str, frozenset[int]], Run] = {}


def run_of(folder: str, variables: Sequence[Tensor]) -> Run:
    """Returns the same run for the same variables, since a loop may make a `Checkpoint` anew."""
    key, new, runs = (folder, frozenset(map(id, variables))), Run(), _runs
    if (run := runs.setdefault(key, new)) is new:
        new._watched = [weakref.ref(each, lambda _: runs.pop(key, None)) for each in variables]
    return run
