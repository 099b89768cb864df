"""Changing a checkpoint folder, so that a process may freeze or die at any point of it.

Replacing the manifest is the one step that commits a save. No file that it names is ever changed.
A folder has a manifest before it has any tensors, so one that has gone can be told from a new run.

A save leaves a *claim*, an empty file, before it writes tensors, and commits only while that is
there. It starts by removing all other claims. So it waits for no earlier save, none can commit
after it has read the manifest, and the files that they have left can go at any later time.
"""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence

from farhand_core.errors import FileError, MissingFileError
from farhand_core.files import access, manifests
from farhand_core.files.manifests import NAME, SHARD, Entry
from farhand_core.files.roots import Root, joined

_CLAIM = re.compile(r"\.farhand-save-[0-9a-f]{8}")
_MANIFEST_DRAFT = re.compile(rf"\.{re.escape(NAME)}\.[0-9a-f]{{8}}\.tmp")
_DRAFT = re.compile(rf"\.(step-\d+-[0-9a-f]{{8}}-.*|{_CLAIM.pattern})\.[0-9a-f]{{8}}\.tmp")
_TRIES = 5


def read(folder: str) -> bytes:
    """Returns a folder's manifest, which lists nothing if nothing has been saved there."""
    with _located(folder) as place:
        place.entries()
        return place.manifest


def begin(folder: str, attempt: int) -> bytes:
    """Claims a folder and sweeps it. Returns its manifest, which lasts as long as the claim."""
    with _located(folder) as place, place.root.locked(place.path):
        with place.root.create(place.file(claim := _claim(attempt))):
            pass
        if not place.sweep(claim):
            place.publish(claim, manifests.encode([]))
        return place.manifest


def commit(folder: str, attempt: int, manifest: bytes) -> None:
    """Replaces the manifest, once it is sure that the files are there, and ends the claim."""
    entries = manifests.decode(manifest)
    files = {name for entry in entries for name in entry.files}
    with _located(folder) as place, place.root.locked(place.path):
        names = place.names()
        if not place.root.has(place.file(_claim(attempt))) and place.entries() == entries:
            return  # it has been done, by a worker that was lost before it could say so
        place.check_claim(claim := _claim(attempt))
        for name in files.difference(names):
            # A listing may be behind. And an earlier checkpoint's damage shouldn't stop this one.
            if f"-{attempt:08x}-" in name and not place.root.has(place.file(name)):
                raise MissingFileError(
                    f"it can't list {name!r}, which has just been written and is not there. "
                    "The workers of a checkpoint need the same storage as their --data-root"
                )
        place.publish(claim, manifest)
        place.discard([claim, *_leftovers(names, entries)])


def abandon(folder: str, attempt: int) -> bool:
    """Removes what a failed save has left. Returns false if another save has taken over."""
    with _located(folder) as place, place.root.locked(place.path):
        if is_claimed := place.root.has(place.file(claim := _claim(attempt))):
            try:
                place.sweep(claim)
            finally:
                place.discard([claim])
        return is_claimed


class _Place:
    """A folder under a root. `manifest` is what `entries` has read last."""

    def __init__(self, root: Root, path: str) -> None:
        self.root = root
        self.path = path
        self.manifest = manifests.encode([])

    def file(self, name: str) -> str:
        return posixpath.join(self.path, name)

    def names(self) -> list[str]:
        return self.root.names(self.path)

    def entries(self) -> list[Entry]:
        try:
            with self.root.open(self.file(NAME)) as file:
                self.manifest = file.read(0, min(file.size, manifests.MAX_BYTES))
                return manifests.decode(self.manifest)
        except FileNotFoundError:
            names = []
        with contextlib.suppress(OSError):  # there is no folder yet, or its server lists nothing
            names = self.names()
        if NAME not in names and any(map(SHARD.fullmatch, names)):
            raise MissingFileError(
                "there is no such file, though its folder has the tensors of a checkpoint. "
                "Put it back, or start afresh in another folder"
            )
        return []

    def sweep(self, claim: str) -> list[Entry]:
        """Ends all other saves, and removes what the manifest doesn't name. Returns the rest."""
        # Each listing follows the step before it. A save whose tensors are in the first has its
        # claim in the second. If it has checked that already, its draft is in the third.
        names = self.names()
        rivals = [name for name in self.names() if _CLAIM.fullmatch(name) and name != claim]
        self._remove(rivals)
        self._remove(filter(_MANIFEST_DRAFT.fullmatch, self.names()))
        entries = self.entries()
        # A bucket shows no drafts. There a new revision is what stops a write that is on its way.
        if self.root.has_conditional_writes() and (rivals or _leftovers(names, entries)):
            self.root.replace(self.file(NAME), lambda: manifests.encode(self.entries()))
            entries = self.entries()
        self.discard(_leftovers(names, entries))
        return entries

    def check_claim(self, claim: str) -> None:
        if not self.root.has(self.file(claim)):
            raise FileError("another program is saving in its folder. Give each its own")

    def publish(self, claim: str, manifest: bytes) -> None:
        def if_claimed() -> bytes:
            self.check_claim(claim)
            return manifest

        if not any(self.root.replace(self.file(NAME), if_claimed) for _ in range(_TRIES)):
            raise FileError("another program keeps changing it")

    def discard(self, names: Iterable[str]) -> None:
        """What can't be removed now goes at the next save, and is no reason to fail this one."""
        self._remove(names, ignoring=OSError)

    def _remove(self, names: Iterable[str], ignoring: type[OSError] = FileNotFoundError) -> None:
        for name in names:
            with contextlib.suppress(ignoring):
                self.root.remove(self.file(name))


@contextlib.contextmanager
def _located(folder: str) -> Iterator[_Place]:
    """Names the manifest in any error."""
    with access.located(joined(folder, NAME)) as (root, path):
        yield _Place(root, posixpath.dirname(path))


def _claim(attempt: int) -> str:
    return f".farhand-save-{attempt:08x}"


def _leftovers(names: Iterable[str], entries: Sequence[Entry]) -> list[str]:
    """Returns the files of dropped checkpoints and unfinished saves, and nothing else."""
    kept = {stem for entry in entries for stem in entry.stems}
    others = [name for name in names if manifests.stem(name) not in kept]
    return [name for name in others if SHARD.fullmatch(name) or _DRAFT.fullmatch(name)]
