"""Listing, loading and saving the tensors of a file, in the format that its name tells."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, NamedTuple, Protocol

from farhand_core.dtypes import Array
from farhand_core.errors import CorruptFileError, FileError, InvalidArgumentError, NotFoundError
from farhand_core.files import access, npy, safetensors
from farhand_core.files.layouts import Advance, checksum
from farhand_core.files.roots import Source
from farhand_core.specs import TensorSpec

_LISTED = 8


class Reader(Protocol):
    def keys(self) -> list[str]: ...

    def spec(self, key: str) -> TensorSpec: ...

    def read(self, key: str, rows: range | None, advance: Advance) -> Array: ...


class _Format(NamedTuple):
    reader: Callable[[Source], Reader]
    write: Callable[[IO[bytes], Mapping[str, Array], Advance], None]


_FORMATS = {
    ".npy": _Format(npy.NpyReader, npy.write_npy),
    ".npz": _Format(npy.NpzReader, npy.write_npz),
    ".safetensors": _Format(safetensors.SafetensorsReader, safetensors.write_safetensors),
}


class Wanted(NamedTuple):
    """A tensor to load. `spec` is of all its rows, and `crc32` of the rows that are loaded."""

    key: str
    spec: TensorSpec
    rows: range | None
    crc32: int | None


def describe(path: str, keys: Sequence[str] | None) -> dict[str, TensorSpec]:
    with _opened(path, keys or ()) as reader:
        return {key: reader.spec(key) for key in (reader.keys() if keys is None else keys)}


def load(path: str, wanted: Sequence[Wanted], ticket: int) -> list[Array]:
    arrays = []
    with _opened(path, [each.key for each in wanted]) as reader, access.counting(ticket) as advance:
        for key, spec, rows, crc32 in wanted:
            if (found := reader.spec(key)) is not spec:
                raise FileError(f"it has changed: {key!r} was {spec}, and is {found}")
            arrays.append(reader.read(key, rows, advance))
            if crc32 is not None and checksum(arrays[-1]) != crc32:
                raise CorruptFileError(f"{key!r} doesn't match its checksum")
    return arrays


def save(path: str, arrays: Mapping[str, Array], ticket: int) -> None:
    with access.located(path) as (root, place):
        write = _format(path).write
        with access.counting(ticket) as advance, root.create(place) as file:
            write(file, arrays, advance)


@contextlib.contextmanager
def _opened(path: str, keys: Sequence[str]) -> Iterator[Reader]:
    with access.located(path) as (root, place):
        make_reader = _format(path).reader
        with root.open(place) as source:
            reader = make_reader(source)
            known = reader.keys()
            missing = set(keys).difference(known)
            if not missing:
                yield reader
                return
        listed = ", ".join(map(repr, known[:_LISTED])) + (", ..." if len(known) > _LISTED else "")
        raise NotFoundError(f"it has no tensor {min(missing)!r}, only {listed or 'none'}")


def _format(path: str) -> _Format:
    suffix = posixpath.splitext(path)[1].lower()
    if suffix not in _FORMATS:
        raise InvalidArgumentError(f"a file of tensors ends in one of {', '.join(_FORMATS)}")
    return _FORMATS[suffix]
