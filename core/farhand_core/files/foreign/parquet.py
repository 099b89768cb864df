"""Parquet's columns of numbers, through pyarrow."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from farhand_core.dtypes import Array, DType
from farhand_core.errors import CorruptFileError, FileError, InvalidArgumentError
from farhand_core.files.foreign import members
from farhand_core.files.foreign.members import Library, Member, Site, Slices, unreadable
from farhand_core.files.layouts import Advance, Contents, Region
from farhand_core.files.roots import SourceFile

NAME = "Parquet"

_BATCH_BYTES = 4 << 20
_GROUP_BYTES = 32 << 20


class ParquetReader(Library):
    """The files of a folder follow each other, in the order of their names."""

    def __init__(self, files: list[Any]) -> None:
        self._files = files
        self._schema = files[0].schema_arrow
        if not all(file.schema_arrow.equals(self._schema) for file in files):
            raise InvalidArgumentError("the files in it have different columns")
        self.member = functools.cache(self.member)  # type: ignore[method-assign]

    def keys(self) -> list[str]:
        return list(dict.fromkeys(self._schema.names))

    def member(self, key: str) -> Member:
        if self._schema.names.count(key) > 1:
            raise unreadable(key, "names several columns")
        stored = kind = self._schema.field(key).type
        shape = [sum(count for *_, count in self._groups())]
        while pa.types.is_fixed_size_list(kind):
            shape.append(kind.list_size)
            kind = kind.value_type
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()):
            raise unreadable(key, f"holds {stored}, which no tensor can")
        dtype = np.dtype(kind.to_pandas_dtype())
        members.check_chunk(key, math.prod(shape[1:]) * dtype.itemsize)
        if (dtype.kind != "f" or shape[1:]) and self._has_nulls(key, shape):
            if dtype.kind == "b" or shape[1:]:
                raise unreadable(key, f"holds {stored} with nulls, which no tensor can")
            dtype = np.dtype(float)  # with NaN for a null, as pyarrow has it
        return Member(tuple(shape), dtype, lambda at: NotImplemented)

    def read(self, key: str, region: Region, advance: Advance) -> Array:
        """A column can only be decoded from the start of a row group, so this takes one pass."""
        spec = self.spec(key)
        rows, *others = (*region, *map(range, spec.shape[len(region) :]))
        array = np.empty([len(rows), *map(len, others)], spec.dtype)
        if not array.size:
            return array
        rows, target = (rows, array) if rows.step > 0 else (rows[::-1], array[::-1])
        inner: Slices = tuple([slice(x[0], None, x.step) for x in others])
        done = 0
        for start, column in self._batches(key, list(spec.shape), rows):
            count = len(range(rows.start, min(rows.stop, start + len(column)), rows.step)) - done
            if count:
                values = _as_numpy(column, spec.dtype).reshape(-1, *spec.shape[1:])
                part = values[rows[done] - start :: rows.step, *inner]
                target[done : done + count] = part[:count, *map(slice, map(len, others))]
                advance(target[done : done + count].nbytes)
                done += count
        if done < len(rows):
            raise CorruptFileError(f"{key!r} has fewer rows than its header says")
        return array

    def _groups(self) -> Iterator[tuple[Any, int, int]]:
        for file in self._files:
            for number in range(file.num_row_groups):
                yield file, number, file.metadata.row_group(number).num_rows

    def _batches(self, key: str, shape: list[int], rows: range) -> Iterator[tuple[int, Any]]:
        """Yields the parts of a column that may have some rising `rows`, each after its first."""
        size, end = max(1, _BATCH_BYTES // (8 * max(1, math.prod(shape[1:])))), 0
        for file, number, count in self._groups():
            start, end = end, end + count
            if end <= rows.start:
                continue
            for batch in file.iter_batches(size, [number], [key], use_threads=False):
                if start >= rows.stop:
                    return
                yield start, batch.column(key)
                start += len(batch)
            if start != end:
                raise CorruptFileError(f"{key!r} has other rows than its header says")

    def _has_nulls(self, key: str, shape: list[int]) -> bool:
        if not self._schema.field(key).nullable and not shape[1:]:
            return False
        paths = [column.path for column in self._files[0].schema]
        if key in paths:
            groups = [file.metadata.row_group(number) for file, number, _ in self._groups()]
            known = [group.column(paths.index(key)).statistics for group in groups]
            if all(x is not None and x.has_null_count for x in known):
                return any(x.null_count for x in known)
        batches = self._batches(key, shape, range(shape[0]))
        return any(level.null_count for _, column in batches for level in _levels(column))


def read(site: Site, files: contextlib.ExitStack) -> Library:
    try:
        sources = [files.enter_context(site.open())]
    except (FileError, FileNotFoundError) as error:
        try:
            names = sorted(x for x in site.root.names(site.path) if not x.startswith(("_", ".")))
        except OSError:
            names = []
        if not names:
            raise error from None
        if any("=" in name for name in names):
            raise InvalidArgumentError(
                f"it is partitioned by a column. Load its folders, such as {names[0]!r}, one by one"
            ) from None
        sources = [files.enter_context(site.inside(name).open()) for name in names]
    options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
    return ParquetReader([pq.ParquetFile(SourceFile(source), **options) for source in sources])


def write(file: IO[bytes], tensors: Mapping[str, Contents], advance: Advance) -> None:
    specs = {key: contents.spec for key, contents in tensors.items()}
    lengths = {
        spec.shape[0] if spec.ndim and all(spec.shape[1:]) else -1 for spec in specs.values()
    }
    if len(lengths) != 1 or -1 in lengths:
        shapes = ", ".join([str(spec.shape) for spec in specs.values()])
        raise InvalidArgumentError(
            f"a table needs columns of one length, unlike {shapes or 'none'}"
        )
    for key, spec in specs.items():
        members.check_storable(NAME, key, spec.dtype, ("complex64", "complex128"))
    kinds = {key: _as_arrow(np.empty((0, *x.shape[1:]), x.dtype)).type for key, x in specs.items()}
    schema = pa.schema([pa.field(key, kind, nullable=False) for key, kind in kinds.items()])
    step = max(1, _GROUP_BYTES * lengths.pop() // max(1, sum(x.nbytes for x in specs.values())))
    with pq.ParquetWriter(file, schema, use_dictionary=False, write_page_checksum=True) as writer:
        for group in zip(*(_rows(contents, step) for contents in tensors.values()), strict=True):
            writer.write_table(pa.table(list(map(_as_arrow, group)), schema=schema))
            advance(sum(rows.nbytes for rows in group))


def _rows(contents: Contents, count: int) -> Iterator[Array]:
    """Yields a tensor so many rows at a time."""
    spec, pieces, piece = contents.spec, contents.pieces(), memoryview(b"")
    for start in range(0, spec.shape[0], count):
        rows = np.empty((min(count, spec.shape[0] - start), *spec.shape[1:]), spec.dtype)
        target = rows.reshape(-1).view(np.uint8).data
        while target:
            piece = piece or next(pieces)
            size = min(len(piece), len(target))
            target[:size] = piece[:size]
            target, piece = target[size:], piece[size:]
        yield rows


def _as_arrow(array: Array) -> Any:
    column = pa.array(array.reshape(-1))
    for size in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def _levels(column: Any) -> list[Any]:
    return [
        column,
        *(_levels(column.flatten()) if pa.types.is_fixed_size_list(column.type) else ()),
    ]


def _as_numpy(column: Any, dtype: DType) -> Array:
    values = _levels(column)[-1]
    if values.null_count and dtype.kind != "f":
        raise CorruptFileError("a column has nulls, though its statistics say that it has none")
    values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    return np.asarray(values.to_numpy(zero_copy_only=False))
