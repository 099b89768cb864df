"""An array as bytes in a file: reading all or a region of it, and writing it piece by piece."""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, NamedTuple, Protocol, TypeAlias

import numpy as np

from farhand_core.dtypes import Array
from farhand_core.files.roots import Source
from farhand_core.specs import TensorSpec

Advance: TypeAlias = Callable[[int], None]
"""Takes the number of bytes that have just been moved."""

Region: TypeAlias = tuple[range, ...]
"""The positions along each of a tensor's first axes. The other axes are whole."""

Outline: TypeAlias = Callable[
    [Mapping[str, TensorSpec], Iterable[memoryview] | None], tuple[bytes, dict[str, int]]
]
"""Returns a file's header, and where each tensor starts after it. It may read the data that it is
given, and without any returns a header of the same length."""

_PIECE = 32 << 20
_SMALL_GAP = 4096  # a disk reads whole pages, so skipping less than one saves nothing


class Reader(Protocol):
    """An open file of some format. `spec` raises `InvalidTypeError` for what is not a tensor.

    Attributes:
        is_checked: Whether any region is compared with checksums as it is read.
    """

    is_checked: bool

    def keys(self) -> list[str]: ...

    def spec(self, key: str) -> TensorSpec: ...

    def read(self, key: str, region: Region, advance: Advance) -> Array: ...


class Contents(NamedTuple):
    """A tensor to write. Each call of `pieces` yields its bytes in C order."""

    spec: TensorSpec
    pieces: Callable[[], Iterator[memoryview]]

    @classmethod
    def of(cls, array: Array) -> Contents:
        return cls(TensorSpec(array.shape, array.dtype), functools.partial(pieces, array))


class Window(Source):
    """A part of a source."""

    def __init__(self, source: Source, start: int, size: int) -> None:
        self.size = size
        self._source = source
        self._start = start

    def read_into(self, offset: int, target: memoryview) -> None:
        self._source.read_into(self._start + offset, target)


@dataclass(frozen=True)
class Layout:
    """Where and how an array is stored.

    Attributes:
        is_fortran: Whether the first axis varies fastest.
        is_swapped: Whether the byte order is not this machine's.
    """

    spec: TensorSpec
    offset: int
    is_fortran: bool = False
    is_swapped: bool = False

    def read(self, source: Source, region: Region, advance: Advance) -> Array:
        """Returns a new array of a region."""
        order = -1 if self.is_fortran else 1
        shape = self.spec.shape[::order]
        region = (*region, *map(range, self.spec.shape[len(region) :]))[::order]
        array = np.empty(list(map(len, region)), self.spec.dtype)
        if array.size:
            _fill(_bytes_of(array), source, self.offset, shape, region, array.itemsize, advance)
        array = array.T if self.is_fortran else array
        return array.byteswap(inplace=True) if self.is_swapped else array


def is_whole(region: Region, shape: tuple[int, ...]) -> bool:
    return region == tuple(map(range, shape[: len(region)]))


def bands(spec: TensorSpec) -> Iterator[Region]:
    """Cuts a tensor into regions that follow each other in C order, and fit in memory."""
    steps, room = [], max(1, _PIECE // spec.dtype.itemsize)
    for size in reversed(spec.shape):
        steps.append(step := max(1, min(size, room)))
        room = room // step if step == size else 1
    return itertools.product(*map(_ranges, spec.shape, reversed(steps)))


def write_pieces(file: IO[bytes], contents: Contents, advance: Advance) -> None:
    for piece in contents.pieces():
        file.write(piece)
        advance(len(piece))


def pieces(array: Array) -> Iterator[memoryview]:
    """Yields an array's bytes in C order, without copying more than a piece at a time."""
    if array.nbytes <= _PIECE:
        if array.size:
            yield _bytes_of(np.ascontiguousarray(array)).data
    elif len(array) == 1:
        yield from pieces(array[0])
    else:
        step = max(1, _PIECE * len(array) // array.nbytes)
        for start in range(0, len(array), step):
            yield from pieces(array[start : start + step])


def checksum(array: Array, crc: int = 0) -> int:
    """Returns the CRC-32 of an array's bytes in C order, going on from `crc`."""
    for piece in pieces(array):
        crc = zlib.crc32(piece, crc)
    return crc


def _bytes_of(contiguous: Array) -> Array:
    return contiguous.reshape(-1).view(np.uint8)


def _ranges(size: int, step: int) -> list[range]:
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


def _fill(
    target: Array,
    source: Source,
    offset: int,
    shape: tuple[int, ...],
    region: Region,
    item_bytes: int,
    advance: Advance,
) -> None:
    """Reads a region of an array in C order, in runs that are as long as can be."""
    strides = [math.prod(shape[axis + 1 :]) * item_bytes for axis in range(len(shape))]
    axes = list(zip(region, strides, strict=True))
    length = item_bytes
    while axes and axes[-1][1] == length and (axes[-1][0].step == 1 or len(axes[-1][0]) == 1):
        positions, stride = axes.pop()
        offset += positions[0] * stride
        length *= len(positions)
    *outer, (rows, stride) = axes or [(range(1), length)]
    offset += min(rows[0], rows[-1]) * stride
    starts = itertools.product(*([at * step for at in positions] for positions, step in outer))
    for start, runs in zip(starts, target.reshape(-1, len(rows), length), strict=True):
        ordered = runs if rows.step > 0 else runs[::-1]
        _read_runs(source, offset + sum(start), abs(rows.step) * stride, ordered, advance)


def _read_run(source: Source, offset: int, target: Array, advance: Advance) -> None:
    for start in range(0, len(target), _PIECE):
        piece = target[start : start + _PIECE]
        source.read_into(offset + start, piece.data)
        advance(len(piece))


def _read_runs(source: Source, offset: int, stride: int, runs: Array, advance: Advance) -> None:
    """Fills each row of `runs` with bytes that start `stride` after those of the one before."""
    count, length = runs.shape
    if count == 1 or stride - length >= _SMALL_GAP or stride > _PIECE:
        for number, run in enumerate(runs):
            _read_run(source, offset + number * stride, run, advance)
        return
    at_once = _PIECE // stride
    for start in range(0, count, at_once):
        part = runs[start : start + at_once]
        window = np.empty((len(part), stride), np.uint8)
        source.read_into(offset + start * stride, _bytes_of(window)[: length - stride or None].data)
        part[...] = window[:, :length]
        advance(part.size)
