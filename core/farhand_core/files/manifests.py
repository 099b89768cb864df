"""A checkpoint folder: files of tensors, and the manifest that says which of them count.

Replacing the manifest is the one step that commits a save. No file that it names is ever changed.
A folder has a manifest before it has any tensors, so one that has gone can be told from a new run.
"""

from __future__ import annotations

import contextlib
import json
import posixpath
import re
import secrets
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from farhand_core import dtypes
from farhand_core.errors import (
    AlreadyExistsError,
    CorruptFileError,
    FileError,
    MissingFileError,
    UnsupportedError,
)
from farhand_core.files import access
from farhand_core.files.roots import Root
from farhand_core.specs import TensorSpec

NAME = "checkpoint.json"
VERSION = 1

_FORMAT = "farhand-checkpoint"
_MAX_BYTES = 256 << 20
_SHARD = r"step-\d+-[0-9a-f]{8}-\d+\.safetensors"
_DRAFT = rf"\.(step-\d+-[0-9a-f]{{8}}-.*|{re.escape(NAME)})\.[0-9a-f]{{8}}\.tmp"


class Part(NamedTuple):
    """A variable's value on one device. Only one on a parallel device has several."""

    file: str
    key: str
    spec: TensorSpec
    crc32: int


class Entry(NamedTuple):
    """One checkpoint."""

    step: int
    variables: dict[str, list[Part]]

    @property
    def files(self) -> set[str]:
        return {part.file for parts in self.variables.values() for part in parts}


def shard_names(step: int, count: int) -> list[str]:
    """Returns names that no earlier save has used, even of the same step."""
    attempt = secrets.token_hex(4)
    return [f"step-{step}-{attempt}-{number}.safetensors" for number in range(count)]


def encode(entries: Sequence[Entry]) -> bytes:
    checkpoints = [
        {
            "step": step,
            "variables": {name: list(map(_as_json, parts)) for name, parts in variables.items()},
        }
        for step, variables in entries
    ]
    manifest = {"format": _FORMAT, "version": VERSION, "crc32": _checksum(checkpoints)}
    return json.dumps({**manifest, "checkpoints": checkpoints}, indent=1).encode() + b"\n"


def decode(data: bytes) -> list[Entry]:
    """Returns the checkpoints, oldest first."""
    try:
        manifest = json.loads(data)
        if manifest["format"] != _FORMAT:
            raise ValueError(f"its format is {manifest['format']!r}")
        if manifest["version"] != VERSION:
            raise UnsupportedError(
                f"it is of version {manifest['version']!r}, and this Farhand reads {VERSION}"
            )
        if manifest["crc32"] != _checksum(manifest["checkpoints"]):
            raise ValueError("it doesn't match its checksum")
        return list(map(_as_entry, manifest["checkpoints"]))
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise CorruptFileError(f"it is not a sound manifest: {error}") from None


def read(folder: str) -> list[Entry]:
    """Returns a folder's checkpoints, which are none if nothing has been saved there."""
    with _located(folder) as (root, place):
        return _read(root, place)


def commit(folder: str, new: Sequence[Entry], keep: int | None, *, replace: bool) -> None:
    """Adds checkpoints, once it is sure that they are all there, and drops all but `keep`.

    `replace` lets one take the place of another of the same step.
    """
    with _located(folder) as (root, place), root.locked(place) as check_held:
        for name in {name for entry in new for name in entry.files}:
            _check_present(root, place, name)
        steps, old = {entry.step for entry in new}, _read(root, place)
        if not replace and (taken := steps.intersection(entry.step for entry in old)):
            raise AlreadyExistsError(
                f"it already has a step {min(taken)}. To replace that, pass the step to save(). "
                "One program at a time may save in a folder"
            )
        entries = [entry for entry in old if entry.step not in steps] + [*new]
        data = encode(entries[-keep:] if keep else entries)
        if len(data) > _MAX_BYTES:  # it could never be read again
            raise FileError(
                f"it would be over {_MAX_BYTES} bytes with {len(entries)} checkpoints. "
                "Keep fewer, or go on in another folder"
            )
        check_held()
        with root.create(posixpath.join(place, NAME)) as file:
            file.write(data)


def sweep(folder: str) -> None:
    """Removes the files of dropped checkpoints and unfinished saves, and nothing else."""
    with _located(folder) as (root, place), root.locked(place) as check_held:
        names = root.names(place)  # first, so that what is committed meanwhile counts as kept
        kept = {name for entry in _read(root, place) for name in entry.files}
        for name in names:
            if name not in kept and re.fullmatch(f"{_SHARD}|{_DRAFT}", name):
                check_held()
                with contextlib.suppress(FileNotFoundError):
                    root.remove(posixpath.join(place, name))


@contextlib.contextmanager
def _located(folder: str) -> Iterator[tuple[Root, str]]:
    """Gives a folder's root and the way from there, and names the manifest in any error."""
    with access.located(posixpath.join(folder, NAME)) as (root, path):
        yield root, posixpath.dirname(path)


def _read(root: Root, place: str) -> list[Entry]:
    try:
        with root.open(posixpath.join(place, NAME)) as file:
            return decode(file.read(0, min(file.size, _MAX_BYTES)))
    except FileNotFoundError:
        names = []
    with contextlib.suppress(OSError):  # there is no folder yet, or its server lists nothing
        names = root.names(place)
    if NAME not in names and any(re.fullmatch(_SHARD, name) for name in names):
        raise MissingFileError(
            "there is no such file, though its folder has the tensors of a checkpoint. "
            "Put it back, or start afresh in another folder"
        )
    return []


def _check_present(root: Root, place: str, name: str) -> None:
    if not root.has(posixpath.join(place, name)):
        raise MissingFileError(
            f"it can't list {name!r}, which has just been written and is not there. "
            "The workers of a checkpoint need the same storage as their --data-root, "
            "and one program at a time may save in a folder"
        )


def _checksum(checkpoints: Any) -> int:
    return zlib.crc32(json.dumps(checkpoints, sort_keys=True, separators=(",", ":")).encode())


def _as_json(part: Part) -> dict[str, Any]:
    spec = {"shape": part.spec.shape, "dtype": dtypes.name_of(part.spec.dtype)}
    return {"file": part.file, "key": part.key, **spec, "crc32": part.crc32}


def _as_entry(checkpoint: Any) -> Entry:
    variables = checkpoint["variables"].items()
    return Entry(
        int(checkpoint["step"]), {name: list(map(_as_part, parts)) for name, parts in variables}
    )


def _as_part(part: Any) -> Part:
    if not re.fullmatch(_SHARD, part["file"]):
        raise ValueError(f"{part['file']!r} is not the name of a checkpoint's file")
    spec = TensorSpec(map(int, part["shape"]), dtypes.from_name(part["dtype"]))
    return Part(part["file"], str(part["key"]), spec, int(part["crc32"]))
