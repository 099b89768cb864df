"""An array as bytes in a file: reading all or some of its rows, and writing it piece by piece."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from farhand_core.dtypes import Array
from farhand_core.files.roots import Source
from farhand_core.specs import TensorSpec

Advance: TypeAlias = Callable[[int], None]
"""Takes the number of bytes that have just been moved."""

_PIECE = 32 << 20
_SMALL_GAP = 4096  # a disk reads whole pages, so skipping less than one saves nothing


class Reader(Protocol):
    """An open file of some format. `spec` raises `InvalidTypeError` for what is not a tensor."""

    def keys(self) -> list[str]: ...

    def spec(self, key: str) -> TensorSpec: ...

    def read(self, key: str, rows: range | None, advance: Advance) -> Array: ...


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

    def read(self, source: Source, rows: range | None, advance: Advance) -> Array:
        """Returns a new array of `rows`, which are within the first axis, or else of everything."""
        shape = self.spec.shape if rows is None else (len(rows), *self.spec.shape[1:])
        array = np.empty(shape, self.spec.dtype, order="F" if self.is_fortran else "C")
        if array.size:
            self._fill(_bytes_of(array.T if self.is_fortran else array), source, rows, advance)
        return array.byteswap(inplace=True) if self.is_swapped else array

    def _fill(self, target: Array, source: Source, rows: range | None, advance: Advance) -> None:
        if rows is None:
            _read_run(source, self.offset, target, advance)
            return
        # In Fortran order, each column is a little array of its own, whose rows are single items.
        columns = math.prod(self.spec.shape[1:]) if self.is_fortran else 1
        column_bytes = self.spec.nbytes // columns
        row_bytes = column_bytes // self.spec.shape[0]
        first = self.offset + min(rows[0], rows[-1]) * row_bytes
        if rows.step == 1:
            _read_runs(source, first, column_bytes, target.reshape(columns, -1), advance)
            return
        for number, column in enumerate(target.reshape(columns, len(rows), row_bytes)):
            runs = column if rows.step > 0 else column[::-1]
            stride = abs(rows.step) * row_bytes
            _read_runs(source, first + number * column_bytes, stride, runs, advance)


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


def checksum(array: Array) -> int:
    """Returns the CRC-32 of an array's bytes in C order."""
    crc = 0
    for piece in pieces(array):
        crc = zlib.crc32(piece, crc)
    return crc


def _bytes_of(contiguous: Array) -> Array:
    return contiguous.reshape(-1).view(np.uint8)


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
