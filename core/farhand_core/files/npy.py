"""NumPy's formats: `.npy` for one array, and `.npz`, a zip file of those."""

from __future__ import annotations

import contextlib
import copy
import io
import math
import struct
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, cast

import numpy as np

from farhand_core import dtypes
from farhand_core.dtypes import Array
from farhand_core.errors import CorruptFileError, FarhandError, InvalidTypeError
from farhand_core.files.layouts import (
    Advance,
    Contents,
    Layout,
    Region,
    Window,
    is_whole,
    write_pieces,
)
from farhand_core.files.roots import Source, SourceFile, naming
from farhand_core.specs import TensorSpec

ONLY_KEY = ""
"""Stands for the name of the one array in a `.npy` file."""

_MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 10_000  # NumPy's own limit
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_LZMA_HEADER = struct.Struct("<4xBI")
_BEST_DEFLATE_RATIO = 1032
_DRAIN_BYTES = 1 << 20
_IS_ENCRYPTED = 0x1
_FINDER_FOLDER = "__MACOSX/"  # where macOS puts each file's attributes, under that file's name

# NumPy writes bfloat16 as two raw bytes. Truly raw bytes have no byte order, and are "|V2".
_BFLOAT16 = "<V2"


class NpyReader:
    is_checked = False

    def __init__(self, source: Source) -> None:
        self._source = source
        self._layout = _read_header(source)

    def keys(self) -> list[str]:
        return [ONLY_KEY]

    def spec(self, key: str) -> TensorSpec:
        return self._layout.spec

    def read(self, key: str, region: Region, advance: Advance) -> Array:
        return self._layout.read(self._source, region, advance)


class NpzReader:
    """Looks at a member only when it is asked for, so one that is pickled spoils no other."""

    is_checked = False

    def __init__(self, source: Source) -> None:
        self._source = source
        self._begun: dict[str, tuple[Source, Layout]] = {}
        with _zip_errors():
            self._archive = zipfile.ZipFile(SourceFile(source))
        self._members = {
            member.filename.removesuffix(".npy"): member
            for member in self._archive.infolist()
            if member.filename.endswith(".npy") and not member.filename.startswith(_FINDER_FOLDER)
        }
        # NumPy goes by what a member holds, and prefers one that has the very name that is asked.
        for member in self._archive.infolist():
            if not member.filename.endswith(".npy") and self._is_array(member):
                if namesake := self._members.get(member.filename):
                    self._members[namesake.filename] = namesake
                self._members[member.filename] = member

    def keys(self) -> list[str]:
        return list(self._members)

    def spec(self, key: str) -> TensorSpec:
        with naming(key):
            with self._opened(self._members[key], is_whole=False) as member:
                if _has_magic(member):
                    return _read_header(member).spec
            with self._opened(self._members[key], is_whole=True):
                pass  # its CRC tells a damaged array from what never was one
            raise InvalidTypeError("it holds no array")

    def read(self, key: str, region: Region, advance: Advance) -> Array:
        if not region or is_whole(region, self.spec(key).shape):
            with naming(key), self._opened(self._members[key], is_whole=True) as member:
                return _read_header(member).read(member, region, advance)
        with naming(key):
            if key not in self._begun:  # or each region would be inflated from the start
                self._closing = contextlib.ExitStack()
                member = self._closing.enter_context(
                    self._opened(self._members[key], is_whole=False)
                )
                self._begun = {key: (member, _read_header(member))}
            member, layout = self._begun[key]
            return layout.read(member, region, advance)

    def _is_array(self, member: zipfile.ZipInfo) -> bool:
        with contextlib.suppress(InvalidTypeError), self._opened(member, is_whole=False) as source:
            return _has_magic(source)
        return False

    @contextlib.contextmanager
    def _opened(self, member: zipfile.ZipInfo, *, is_whole: bool) -> Iterator[Source]:
        start = self._data_offset(member)
        if member.flag_bits & _IS_ENCRYPTED:
            raise InvalidTypeError("it is encrypted")
        if member.compress_type == zipfile.ZIP_STORED and not is_whole:
            yield Window(self._source, start, member.file_size)
            return
        # zipfile inflates it, and checks its CRC on reaching the end.
        with _zip_errors():
            try:
                opened = self._inflated(member, start)
            except (ImportError, NotImplementedError):
                raise InvalidTypeError("it is compressed in a way that Python can't read") from None
        with opened as stream:
            yield _Sequential(stream, member.file_size)
            # A damaged header can claim less than there is, and so stop short of the CRC.
            with _zip_errors():
                while is_whole and stream.read(_DRAIN_BYTES):
                    pass

    def _inflated(self, member: zipfile.ZipInfo, start: int) -> IO[bytes]:
        if (inflate := _UNBOUNDED.get(member.compress_type)) is None:
            return self._archive.open(member)
        stored = copy.copy(member)
        stored.compress_type, stored.compress_size = zipfile.ZIP_STORED, member.file_size
        packed = Window(self._source, start, member.compress_size)
        return cast(IO[bytes], zipfile.ZipExtFile(inflate(packed), "r", stored, close_fileobj=True))

    def _data_offset(self, member: zipfile.ZipInfo) -> int:
        ratios = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _BEST_DEFLATE_RATIO}
        if member.file_size > member.compress_size * ratios.get(member.compress_type, math.inf):
            raise CorruptFileError(f"it claims {member.file_size} bytes, more than it can hold")
        header = self._source.read(max(member.header_offset, 0), _LOCAL_HEADER.size)
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        if magic != b"PK\x03\x04" or member.header_offset < 0:
            raise CorruptFileError("it is not where the zip file's directory says")
        start: int = member.header_offset + len(header) + name_length + extra_length
        self._source.check_holds(start + member.compress_size)
        return start


def outline(
    specs: Mapping[str, TensorSpec], data: Iterable[memoryview] | None
) -> tuple[bytes, dict[str, int]]:
    ((key, spec),) = specs.items()
    descr = _BFLOAT16 if dtypes.is_bfloat16(spec.dtype) else spec.dtype.str
    fields = {"descr": descr, "fortran_order": False, "shape": spec.shape}
    np.lib.format.write_array_header_1_0(header := io.BytesIO(), fields)
    return header.getvalue(), {key: 0}


def write_npy(file: IO[bytes], tensors: Mapping[str, Contents], advance: Advance) -> None:
    (contents,) = tensors.values()
    file.write(outline({ONLY_KEY: contents.spec}, None)[0])
    write_pieces(file, contents, advance)


def write_npz(file: IO[bytes], tensors: Mapping[str, Contents], advance: Advance) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for key, contents in tensors.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                write_npy(member, {key: contents}, advance)


def _has_magic(source: Source) -> bool:
    return source.read(0, min(source.size, len(_MAGIC))) == _MAGIC


def _read_header(source: Source) -> Layout:
    start = source.read(0, min(source.size, 12))
    if len(start) < 12 or not start.startswith(_MAGIC) or start[6] not in (1, 2, 3):
        raise CorruptFileError("it doesn't start as a .npy file of version 1, 2 or 3 does")
    width = 2 if start[6] == 1 else 4
    length = int.from_bytes(start[8 : 8 + width], "little")
    if 8 + width + length > source.size:
        raise CorruptFileError(f"it is cut short: its header claims to be {length} bytes long")
    if length > _MAX_HEADER_BYTES:
        raise InvalidTypeError("its header is as long as that of records, which tensors can't hold")
    header = (start + source.read(12, max(8 + width + length - 12, 0)))[8:]
    # Version 3 differs from 2 only in the names of fields, which no tensor has.
    npy = np.lib.format
    parse = npy.read_array_header_1_0 if width == 2 else npy.read_array_header_2_0
    try:
        shape, is_fortran, stored = parse(io.BytesIO(header))
        TensorSpec(shape, dtypes.bool_)
    except Exception as error:
        if isinstance(error.__cause__, TypeError):  # NumPy doesn't know it without a plug-in
            raise InvalidTypeError(f"tensors can't hold its dtype: {error}") from None
        raise CorruptFileError(f"its header is not valid: {error}") from None
    if stored.hasobject:
        raise InvalidTypeError("it holds pickled Python objects, which are never loaded")
    is_bfloat16 = stored == np.dtype("V2") and repr(_BFLOAT16).encode() in header
    spec = TensorSpec(shape, dtypes.load_bfloat16() if is_bfloat16 else stored)
    layout = Layout(spec, 8 + len(header), is_fortran, is_swapped=not stored.isnative)
    source.check_holds(layout.offset + spec.nbytes)
    return layout


def _bzip2(packed: Source) -> Any:
    import bz2  # which Python may be built without

    return bz2.BZ2File(SourceFile(packed))


def _lzma(packed: Source) -> Any:
    import lzma  # which Python may be built without

    settings, dict_size = _LZMA_HEADER.unpack(packed.read(0, _LZMA_HEADER.size))
    bits = {"lc": settings % 9, "lp": settings // 9 % 5, "pb": settings // 45}
    filters = [{"id": lzma.FILTER_LZMA1, "dict_size": dict_size, **bits}]
    data = Window(packed, _LZMA_HEADER.size, packed.size - _LZMA_HEADER.size)
    return lzma.LZMAFile(cast(IO[bytes], SourceFile(data)), format=lzma.FORMAT_RAW, filters=filters)


# With these, zipfile inflates all that it has read at once, and a few bytes can make gigabytes.
_UNBOUNDED = {zipfile.ZIP_BZIP2: _bzip2, zipfile.ZIP_LZMA: _lzma}


@contextlib.contextmanager
def _zip_errors() -> Iterator[None]:
    try:
        yield
    except (FarhandError, MemoryError):
        raise
    except Exception as error:  # each way of compressing has errors of its own
        if isinstance(error, OSError) and error.errno:
            raise
        if isinstance(error.__context__, FarhandError):  # zipfile hides a failure to read
            raise error.__context__ from None
        raise CorruptFileError(f"it is not a sound zip file: {error}") from None


class _Sequential(Source):
    """A stream that is best read from front to back."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self.size = size
        self._stream = stream

    def read_into(self, offset: int, target: memoryview) -> None:
        with _zip_errors():
            self._stream.seek(offset)
            data = self._stream.read(len(target))
        if len(data) < len(target):
            raise CorruptFileError(f"it is cut short at byte {offset + len(data)}")
        target[:] = data
