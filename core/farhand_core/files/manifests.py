"""A checkpoint folder: files of tensors, and the manifest that says which of them count.

Replacing the manifest is the one step that commits a save. No file that it names is ever changed.
"""

from __future__ import annotations

import contextlib
import json
import posixpath
import re
import secrets
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from farhand_core import dtypes
from farhand_core.errors import CorruptFileError, MissingFileError, UnsupportedError
from farhand_core.files import access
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
    """Returns a folder's checkpoints, which are none if it has no manifest."""
    try:
        with access.located(posixpath.join(folder, NAME)) as (root, path), root.open(path) as file:
            return decode(file.read(0, min(file.size, _MAX_BYTES)))
    except MissingFileError:
        return []


def commit(folder: str, entries: Sequence[Entry]) -> None:
    """Makes `entries` the folder's checkpoints, once it is sure that the newest is all there."""
    for name in entries[-1].files:
        try:
            with access.located(posixpath.join(folder, name)) as (root, path), root.open(path):
                pass
        except MissingFileError as error:
            raise MissingFileError(
                f"{error}, though another worker has just written it. "
                "The workers of a checkpoint need the same storage as their --data-root"
            ) from None
    with access.located(posixpath.join(folder, NAME)) as (root, path), root.create(path) as file:
        file.write(encode(entries))


def sweep(folder: str) -> None:
    """Removes the files of dropped checkpoints and unfinished saves, and nothing else."""
    kept = {name for entry in read(folder) for name in entry.files}
    with access.located(folder) as (root, path), contextlib.suppress(FileNotFoundError):
        for name in root.names(path):
            if name not in kept and re.fullmatch(f"{_SHARD}|{_DRAFT}", name):
                with contextlib.suppress(FileNotFoundError):
                    root.remove(posixpath.join(path, name))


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
