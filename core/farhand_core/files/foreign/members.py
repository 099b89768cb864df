"""What these formats share: named arrays that a library slices, and files that it can't choose.

No library is given a path. It gets open files, or a store that opens them under the data root.
"""

from __future__ import annotations

import abc
import contextlib
import itertools
import math
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from farhand_core import dtypes, errors
from farhand_core.dtypes import Array, DType
from farhand_core.files import access
from farhand_core.files.layouts import Advance, Region
from farhand_core.files.roots import Root, Source, clean
from farhand_core.specs import TensorSpec

Slices: TypeAlias = tuple[slice, ...]

_BLOCK_BYTES = 16 << 20
_BLOCK_CHUNKS = 1024


class Site(NamedTuple):
    """Where a file is. `sources` collects the files whose stamps tell its version."""

    root: Root
    path: str
    sources: list[Source]

    @contextlib.contextmanager
    def open(self) -> Iterator[Source]:
        with self.root.open(self.path) as source:
            self.sources.append(source)
            yield source

    def inside(self, name: str) -> Site:
        """Follows a name that a file gives, which may go up but not out of the root."""
        if "://" in name:
            clean(name)
        path = posixpath.normpath(posixpath.join(self.path, name))
        return self._replace(path=clean(path.lstrip("/") if access.is_own() else path))

    def beside(self, name: str) -> Site:
        return self._replace(path=posixpath.dirname(self.path)).inside(name)


class Member(NamedTuple):
    """An array in a file.

    Attributes:
        get: Reads slices, one for each axis, whose steps are positive.
        chunks: The shape of what is decoded at once, if it is stored in such parts.
        notes: Returns the names of its axes, and its attributes.
    """

    shape: tuple[int, ...]
    dtype: DType
    get: Callable[[Slices], Any]
    chunks: tuple[int, ...] | None = None
    notes: Callable[[], tuple[Sequence[str], dict[str, Any]]] | None = None

    def blocks(self, region: Region) -> Iterator[tuple[Slices, Array]]:
        """Yields a region in bounded parts, each after its place in it. No chunk is read twice."""
        region = (*region, *map(range, self.shape[len(region) :]))
        if not all(region):
            return
        units = self.chunks or (1,) * len(region)
        room = max(1, _BLOCK_BYTES // max(1, math.prod(units) * self.dtype.itemsize))
        room = min(room, _BLOCK_CHUNKS) if self.chunks else room
        runs = []
        for span, unit in zip(reversed(region), reversed(units), strict=True):
            count = abs(span[-1] // unit - span[0] // unit) + 1
            runs.append(_runs(span, unit * room if count > room else None))
            room = max(1, room // count)
        for places in itertools.product(*reversed(runs)):
            spans = [span[place] for span, place in zip(region, places, strict=True)]
            rising = [span if span.step > 0 else span[::-1] for span in spans]
            block = np.asarray(self.get(tuple([slice(x[0], x[-1] + 1, x.step) for x in rising])))
            if block.shape != tuple(map(len, spans)):
                raise errors.CorruptFileError("an array has other sizes than its header says")
            falling = tuple([axis for axis, span in enumerate(spans) if span.step < 0])
            yield places, np.flip(block, falling)


class Library(abc.ABC):
    """A `Reader` of members. `member` raises `InvalidTypeError` for one that can't be read."""

    is_checked = False

    @abc.abstractmethod
    def keys(self) -> list[str]: ...

    @abc.abstractmethod
    def member(self, key: str) -> Member: ...

    def attributes(self, group: str) -> dict[str, Any]:
        raise errors.InvalidArgumentError("it has no named axes; read it with fh.io.load")

    def spec(self, key: str) -> TensorSpec:
        member = self.member(key)
        if member.dtype.name not in dtypes.BUILTIN:
            raise unreadable(key, f"holds {_kind(member.dtype)}, which no tensor can")
        return TensorSpec(member.shape, dtypes.BUILTIN[member.dtype.name])

    def read(self, key: str, region: Region, advance: Advance) -> Array:
        spec = self.spec(key)
        array = np.empty([*map(len, region), *spec.shape[len(region) :]], spec.dtype)
        for places, block in self.member(key).blocks(region):
            array[places] = block
            advance(block.nbytes)
        return array


def part_of(array: Array, at: Iterable[slice]) -> Array:
    """Returns a view, even of an array that has no axes."""
    key: Any = (..., *at)
    view: Array = array[key]
    return view


def unreadable(key: str, why: str) -> errors.InvalidTypeError:
    return errors.InvalidTypeError(f"{repr(key) if key else 'it'} {why}")


def check_chunk(key: str, nbytes: int) -> None:
    """A chunk is decoded whole, outside the memory that its tensor has reserved."""
    if nbytes > access.max_chunk_bytes:
        raise errors.LimitExceededError(
            f"{key or 'the array'!r} is stored in chunks of {nbytes:,} bytes, and this worker "
            f"decodes at most {access.max_chunk_bytes:,} at once. Raise its --memory-limit"
        )


def check_storable(format_name: str, key: str, dtype: DType, lacks: Sequence[str] = ()) -> None:
    if dtype.name in ("bfloat16", *lacks):
        raise unreadable(key, f"is {dtype.name}, which {format_name} lacks. Convert it first")


def check_keys(keys: Sequence[str]) -> None:
    """Raises unless the keys can be the paths of arrays in a tree of groups."""
    groups = {key[:end] for key in keys for end, letter in enumerate(key) if letter == "/"}
    for key in keys:
        if key in groups or {"", ".", ".."} & set(key.split("/")):
            raise errors.InvalidArgumentError(
                f"{key!r} can't name an array here, where '/' parts the names of groups"
            )


@contextlib.contextmanager
def blaming(format_name: str) -> Iterator[None]:
    """Takes whatever a library raises for a fault of the file's."""
    try:
        yield
    except (errors.FarhandError, MemoryError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        cause = str(error).strip() or type(error).__name__
        raise errors.CorruptFileError(f"it is damaged, or not {format_name}: {cause}") from None


def _runs(span: range, width: int | None) -> list[slice]:
    """Cuts the places in `span` wherever its positions cross a multiple of `width`."""
    edges = [0]
    while width and edges[-1] < len(span):
        offset = span[edges[-1]] % width
        left = width - 1 - offset if span.step > 0 else offset
        edges.append(edges[-1] + left // abs(span.step) + 1)
    return list(itertools.starmap(slice, itertools.pairwise(edges))) or [slice(None)]


def _kind(dtype: DType) -> str:
    kinds = {"SUT": "strings", "O": "strings or objects", "V": "records", "Mm": "times"}
    return next((name for codes, name in kinds.items() if dtype.kind in codes), dtype.name)
