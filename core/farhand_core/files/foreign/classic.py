"""NetCDF's classic formats: CDF-1, 2 and 5. h5netcdf has none, and SciPy reads a file whole."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from farhand_core.dtypes import Array, DType
from farhand_core.errors import CorruptFileError, NotFoundError
from farhand_core.files.foreign.members import Library, Member, Slices, check_chunk
from farhand_core.files.layouts import Layout
from farhand_core.files.roots import Source
from farhand_core.specs import TensorSpec

_CODES = "i1", "S1", "i2", "i4", "f4", "f8", "u1", "u2", "u4", "i8", "u8"
_TYPES = {number: np.dtype(f">{code}") for number, code in enumerate(_CODES, 1)}
_AXES, _VARIABLES, _ATTRIBUTES = 10, 11, 12


class _Variable(NamedTuple):
    axes: list[str]
    attributes: dict[str, Any]
    dtype: DType
    offset: int


class _Header:
    """Reads the header's fields in turn."""

    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0
        self._version = self._take(4)[3]
        if self._version not in (1, 2, 5):
            raise CorruptFileError(f"classic NetCDF has no version {self._version}")

    def count(self) -> int:
        return int.from_bytes(self._take(8 if self._version == 5 else 4), signed=True)

    def names(self, tag: int) -> Iterator[str]:
        """Yields the name of each entry of a list, whose other fields the caller then reads."""
        if int.from_bytes(self._take(4)) not in (0, tag):
            raise CorruptFileError(f"its header is damaged at byte {self._position}")
        for _ in range(self.count()):
            yield self._take(self.count()).rstrip(b"\0").decode(errors="replace")

    def attributes(self) -> dict[str, Any]:
        return {name: self._value(name) for name in self.names(_ATTRIBUTES)}

    def variable(self, axes: list[str]) -> _Variable:
        own = [axes[self.count()] for _ in range(self.count())]
        attributes, dtype, _ = self.attributes(), self._dtype(), self.count()
        offset = int.from_bytes(self._take(4 if self._version == 1 else 8))
        return _Variable(own, attributes, dtype, offset)

    def _value(self, name: str) -> Any:
        dtype = self._dtype()
        data = self._take(self.count() * dtype.itemsize)
        if dtype.kind == "S":
            return data if name == "_FillValue" else data.rstrip(b"\0").decode(errors="replace")
        values = np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))
        return values[0] if len(values) == 1 else values

    def _dtype(self) -> DType:
        if (number := int.from_bytes(self._take(4))) not in _TYPES:
            raise CorruptFileError(f"its header is damaged at byte {self._position}")
        return _TYPES[number]

    def _take(self, count: int) -> bytes:
        self._source.check_holds(self._position + count)
        check_chunk("its header", self._position + count)
        data = self._source.read(self._position, count)
        self._position += count + -count % 4
        return data


class _Records(Source):
    """A variable's bytes in order. The file has one row of each such variable in turn."""

    def __init__(self, source: Source, offset: int, length: int, stride: int) -> None:
        self._source, self._offset, self._length, self._stride = source, offset, length, stride

    def read_into(self, offset: int, target: memoryview) -> None:
        while target:
            row, start = divmod(offset, self._length)
            part = target[: self._length - start]
            self._source.read_into(self._offset + row * self._stride + start, part)
            offset, target = offset + len(part), target[len(part) :]


class ClassicReader(Library):
    def __init__(self, source: Source) -> None:
        header = _Header(source)
        self._source, self._records = source, header.count()
        self._sizes = {name: header.count() for name in header.names(_AXES)}
        self._attributes = header.attributes()
        axes = list(self._sizes)
        self._variables = {name: header.variable(axes) for name in header.names(_VARIABLES)}
        growing = [x for x in self._variables.values() if self._grows(x)]
        lengths = list(map(self._length, growing))
        self._stride = sum(n + -n % 4 * (len(lengths) > 1) for n in lengths)
        if self._records < 0:  # it was streamed, so only its size tells
            self._records = (source.size - growing[0].offset) // self._stride if growing else 0

    def keys(self) -> list[str]:
        return list(self._variables)

    def member(self, key: str) -> Member:
        x = self._variables[key]
        shape = tuple([self._sizes[axis] or self._records for axis in x.axes])
        if rows := self._records if self._grows(x) else 1:
            self._source.check_holds(x.offset + (rows - 1) * self._stride + self._length(x))
        get = functools.partial(self._get, x, shape)
        return Member(shape, x.dtype, get, None, lambda: (x.axes, x.attributes))

    def attributes(self, group: str) -> dict[str, Any]:
        if group:
            raise NotFoundError(f"it has no group {group!r}")
        return self._attributes

    def _get(self, x: _Variable, shape: tuple[int, ...], at: Slices) -> Array:
        source = _Records(self._source, x.offset, self._length(x), self._stride)
        layout = Layout(TensorSpec(shape, np.dtype(f"u{x.dtype.itemsize}")), 0)
        region = tuple([range(size)[part] for size, part in zip(shape, at, strict=True)])
        return layout.read(source, region, lambda _: None).view(x.dtype)

    def _grows(self, x: _Variable) -> bool:
        return bool(x.axes) and not self._sizes[x.axes[0]]

    def _length(self, x: _Variable) -> int:
        """Returns the bytes of one row of a variable that grows, or of all of another."""
        return math.prod(self._sizes[axis] or 1 for axis in x.axes) * x.dtype.itemsize
