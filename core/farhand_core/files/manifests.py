"""The manifest of a checkpoint folder, which says what has been saved, and by which run.

A version grows by optional fields. Those that this code doesn't know stay as they were stored.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import json
import re
import secrets
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from farhand_core import dtypes
from farhand_core.errors import CorruptFileError, FileError, UnsupportedError
from farhand_core.specs import TensorSpec

NAME = "checkpoint.json"
VERSION = 2
INLINE = 3
"""Only so many of the last checkpoints list their variables in the manifest itself."""

MAX_BYTES = 256 << 20
SHARD = re.compile(r"step-\d+-[0-9a-f]{8}-\d+\.safetensors")

_FORMAT = "farhand-checkpoint"

# Each checkpoint has a line to itself, so that only new ones have to be parsed.
_OPENING, _BETWEEN, _CLOSING = b', "checkpoints": [\n', b",\n", b"\n]}\n"
_latest: dict[bytes, Entry] = {}  # those of the last manifest that was read


class Part(NamedTuple):
    """A variable's value, or the shard of it that starts at `offset`.

    A value's shards are listed in C order. Only a variable on a parallel device has several values.
    """

    file: str
    key: str
    spec: TensorSpec
    crc32: int
    offset: tuple[int, ...] = ()


class Stream(NamedTuple):
    """How far a process had got in its random stream."""

    key: int
    draws: int
    rank: int


@dataclasses.dataclass(frozen=True)
class Entry:
    """One checkpoint.

    Attributes:
        run: What tells the checkpoints of one run from those of others.
        keep: How many of its run's checkpoints were to stay when it was saved.
        optimizer: The kind of optimiser whose state it holds.
        settings: For each of its numbers that the run had changed, the first and the last value.
        generators: How far each had got, by name.
        index: If set, the file that has its `variables`, which are then empty here.
        stored: The JSON that it was read from.
    """

    step: int
    variables: dict[str, list[Part]]
    run: str
    keep: int | None
    optimizer: str | None
    settings: dict[str, tuple[float, float]]
    random: Stream | None
    generators: dict[str, Stream] = dataclasses.field(default_factory=dict)
    index: str | None = None
    stored: Any = dataclasses.field(default=None, compare=False, repr=False)

    @functools.cached_property
    def files(self) -> set[str]:
        """Those that the manifest itself names."""
        named = {part.file for parts in self.variables.values() for part in parts}
        return {self.index} if self.index else named

    @functools.cached_property
    def stems(self) -> set[str]:
        """What the names of all its files start with."""
        return {*map(stem, self.files), *(self.stored["stems"] if self.index else ())}

    @functools.cached_property
    def line(self) -> bytes:
        """What the manifest has for it."""
        return _canonical(self.stored or _as_json(self))

    def as_index(self) -> bytes:
        return json.dumps((self.stored or _as_json(self))["variables"]).encode()

    def with_index(self, file: str) -> Entry:
        """Returns what stays in the manifest once `file` has `as_index()`."""
        stored = self.stored or _as_json(self)
        return _as_entry({**stored, "variables": {}, "index": file, "stems": sorted(self.stems)})

    def with_variables(self, index: bytes) -> Entry:
        return _as_entry({**self.stored, "variables": json.loads(index), "index": None})


def stem(file: str) -> str:
    return file.rpartition("-")[0]


def shard_name(step: int, attempt: int, number: int) -> str:
    """Returns a name that no earlier save has used, even of the same step."""
    return f"step-{step}-{attempt:08x}-{number}.safetensors"


def with_entry(entries: Sequence[Entry], new: Entry) -> list[Entry]:
    """Returns a folder's checkpoints after a save, which drops the old ones of its own run.

    One stays for as long as either it or the new one asks, and never goes for a lower step.
    """
    kept, later = [new], 1
    for entry in reversed(entries):
        if entry.step == new.step:
            continue
        if entry.run == new.run and entry.step < new.step:
            if entry.keep and new.keep and later >= max(entry.keep, new.keep):
                continue
            later += 1
        kept.append(entry)
    return kept[::-1]


def encode(entries: Sequence[Entry]) -> bytes:
    """Returns bytes that differ each time, since a bucket tells revisions apart by their hash."""
    lines = [entry.line for entry in entries]
    manifest = {
        "format": _FORMAT,
        "version": VERSION,
        "revision": secrets.token_hex(8),
        "crc32": _checksum(lines),
    }
    data = json.dumps(manifest).encode()[:-1] + _OPENING + _BETWEEN.join(lines) + _CLOSING
    if len(data) > MAX_BYTES:  # it could never be read again
        raise FileError(
            f"the manifest would be over {MAX_BYTES} bytes with {len(entries)} checkpoints. "
            "Keep fewer, or go on in another folder"
        )
    return data


def decode(data: bytes) -> list[Entry]:
    """Returns the checkpoints, oldest first."""
    global _latest
    try:
        manifest, lines = _taken_apart(data)
        if manifest["format"] != _FORMAT:
            raise ValueError(f"its format is {manifest['format']!r}")
        if manifest["version"] not in range(1, VERSION + 1):
            raise UnsupportedError(
                f"it is of version {manifest['version']!r}, and this Farhand reads up to {VERSION}"
            )
        if manifest["crc32"] != _checksum(lines):
            raise ValueError("it doesn't match its checksum")
        if manifest["version"] == 1:
            return list(map(_as_entry, _with_runs(manifest["checkpoints"])))
        entries = [_latest.get(line) or _as_entry(json.loads(line)) for line in lines]
        _latest = dict(zip(lines, entries, strict=True))
        return entries
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise CorruptFileError(f"it is not a sound manifest: {error}") from None


def _taken_apart(data: bytes) -> tuple[Any, list[bytes]]:
    """Returns a manifest's fields, and the `line` of each checkpoint."""
    head, _, rest = data.partition(_OPENING)
    if rest.endswith(_CLOSING):
        body = rest.removesuffix(_CLOSING)
        return json.loads(head + b"}"), body.split(_BETWEEN) if body else []
    manifest = json.loads(data)
    return manifest, list(map(_canonical, manifest.get("checkpoints", ())))


def _with_runs(checkpoints: list[Any]) -> list[Any]:
    """Version 1 names no runs. Those of one model count as one, which kept as many as it has."""
    runs = [f"{zlib.crc32(_canonical(sorted(each['variables']))):08x}" for each in checkpoints]
    counts = collections.Counter(runs)
    pairs = zip(checkpoints, runs, strict=True)
    return [{**each, "run": run, "keep": counts[run]} for each, run in pairs]


def _canonical(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def _checksum(lines: Sequence[bytes]) -> int:
    return zlib.crc32(b"[%b]" % b",".join(lines))


def _as_json(entry: Entry) -> dict[str, Any]:
    return {
        "step": entry.step,
        "run": entry.run,
        "keep": entry.keep,
        "optimizer": entry.optimizer,
        "settings": entry.settings,
        "random": entry.random and entry.random._asdict(),
        "generators": {name: stream._asdict() for name, stream in entry.generators.items()},
        "variables": {
            name: list(map(_part_as_json, parts)) for name, parts in entry.variables.items()
        },
    }


def _part_as_json(part: Part) -> dict[str, Any]:
    spec = {"shape": part.spec.shape, "dtype": dtypes.name_of(part.spec.dtype)}
    offset = {"offset": part.offset} if part.offset else {}
    return {"file": part.file, "key": part.key, **spec, "crc32": part.crc32, **offset}


def _as_entry(stored: Any) -> Entry:
    keep, random = stored["keep"], stored.get("random")
    return Entry(
        step=int(stored["step"]),
        variables={name: list(map(_as_part, parts)) for name, parts in stored["variables"].items()},
        run=str(stored["run"]),
        keep=None if keep is None else int(keep),
        optimizer=stored.get("optimizer"),
        settings={
            name: (first, last) for name, (first, last) in stored.get("settings", {}).items()
        },
        random=_as_stream(random) if random else None,
        generators={name: _as_stream(x) for name, x in stored.get("generators", {}).items()},
        index=_as_file(stored["index"]) if stored.get("index") else None,
        stored=stored,
    )


def _as_stream(stream: Any) -> Stream:
    return Stream(int(stream["key"]), int(stream["draws"]), int(stream["rank"]))


def _as_file(name: str) -> str:
    if not SHARD.fullmatch(name):
        raise ValueError(f"{name!r} is not the name of a checkpoint's file")
    return name


def _as_part(part: Any) -> Part:
    spec = TensorSpec(map(int, part["shape"]), dtypes.from_name(part["dtype"]))
    offset = tuple(map(int, part.get("offset", ())))
    return Part(_as_file(part["file"]), str(part["key"]), spec, int(part["crc32"]), offset)
