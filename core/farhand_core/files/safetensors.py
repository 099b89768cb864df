"""The safetensors format: a JSON header after its length, and then each tensor's bytes.

The library of that name wants a local file or all of the bytes at once, and this needs neither.
It refuses whatever the library does. The format has no checksums, so ours go in its metadata.
"""

from __future__ import annotations

import itertools
import json
import math
import operator
import zlib
from collections.abc import Iterable, Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from farhand_core import dtypes, errors
from farhand_core.dtypes import Array
from farhand_core.files.checksums import Checked, Checksums
from farhand_core.files.layouts import Advance, Contents, Layout, Region, Window, write_pieces
from farhand_core.files.roots import Source
from farhand_core.specs import TensorSpec

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MAX_DEPTH = 127  # that of the library's JSON parser
_MAX_NUMBER = 2**64 - 1
_METADATA = "__metadata__"

# The format has no complex128. Such a tensor is stored as pairs of F64, and listed under this key.
_PAIRS = "farhand.v1.complex128"
_DATA_CHECKSUMS = "farhand.v1.data_crc32"
_HEADER_CHECKSUM = "farhand.v1.header_crc32"

# A program that changes the tensors may copy the metadata, checksums and all. It won't copy the
# white space, so the checksums count only in a header that starts with this.
_OWN_START = b"{ \t \t"


class _Type(NamedTuple):
    name: str
    bits: int


_TYPES = {
    "BOOL": _Type("bool", 8),
    **{f"I{bits}": _Type(f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": _Type(f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": _Type(f"float{bits}", bits) for bits in (16, 32, 64)},
    "BF16": _Type("bfloat16", 16),
    "C64": _Type("complex64", 64),
    "F8_E4M3": _Type("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": _Type("float8_e4m3fnuz", 8),
    "F8_E5M2": _Type("float8_e5m2", 8),
    "F8_E5M2FNUZ": _Type("float8_e5m2fnuz", 8),
    "F8_E8M0": _Type("float8_e8m0fnu", 8),
    "F6_E2M3": _Type("float6_e2m3fn", 6),
    "F6_E3M2": _Type("float6_e3m2fn", 6),
    "F4": _Type("float4_e2m1fn", 4),
}
_CODES = {kind.name: code for code, kind in _TYPES.items()}


class SafetensorsReader:
    """Gives float8 tensors as bfloat16, which holds each of their values exactly."""

    def __init__(self, source: Source) -> None:
        length = int.from_bytes(source.read(0, 8), "little")
        if length > _MAX_HEADER_BYTES:
            raise errors.CorruptFileError(f"its header claims to be {length} bytes long")
        header = source.read(8, length)
        try:
            self._entries = _parse(header)
            metadata = _checked_metadata(self._entries.pop(_METADATA, None))
            self._pairs = set(json.loads(metadata.get(_PAIRS, "[]")))
            nbytes = _data_size(self._entries)
            self._data: Source = Window(source, 8 + length, nbytes)
            self.is_checked = header.startswith(_OWN_START)
            if self.is_checked:
                if metadata.pop(_HEADER_CHECKSUM, None) != _checksum(metadata, self._entries):
                    raise ValueError("it doesn't match its checksum")
                self._data = Checked(self._data, Checksums.parse(metadata[_DATA_CHECKSUMS], nbytes))
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise errors.CorruptFileError(f"its header is not valid: {error}") from None
        source.check_holds(end := 8 + length + nbytes)
        if source.size > end:
            raise errors.CorruptFileError(f"it has {source.size - end} bytes that no tensor claims")

    def keys(self) -> list[str]:
        return list(self._entries)

    def spec(self, key: str) -> TensorSpec:
        entry = self._entries[key]
        code, shape = entry["dtype"], entry["shape"]
        name, bits = _TYPES[code]
        if bits < 8:
            raise errors.InvalidTypeError(
                f"{key!r} is of {code} ({name}), which tensors can't hold"
            )
        try:
            if key in self._pairs and code == "F64" and shape[-1:] == [2]:
                return TensorSpec(shape[:-1], dtypes.complex128)
            return TensorSpec(shape, "bfloat16" if code.startswith("F8") else name)
        except errors.FarhandError as error:
            raise errors.InvalidTypeError(
                f"{key!r} has a shape that no tensor can: {error}"
            ) from None

    def read(self, key: str, region: Region, advance: Advance) -> Array:
        entry, spec = self._entries[key], self.spec(key)
        offset = entry["data_offsets"][0]
        try:
            if not entry["dtype"].startswith("F8"):
                return Layout(spec, offset).read(self._data, region, advance)
            layout = Layout(TensorSpec(spec.shape, dtypes.uint8), offset)
            narrow = layout.read(self._data, region, lambda count: advance(count * 2))
            return narrow.view(np.dtype(_TYPES[entry["dtype"]].name)).astype(spec.dtype)
        except errors.CorruptFileError as error:
            raise errors.translate(error, repr(key)) from None


def write(file: IO[bytes], tensors: Mapping[str, Contents], advance: Advance) -> None:
    specs = {key: contents.spec for key, contents in tensors.items()}
    ordered = [tensors[key] for key in _order(specs)]
    file.write(outline(specs, (piece for each in ordered for piece in each.pieces()))[0])
    for contents in ordered:
        write_pieces(file, contents, advance)


def outline(
    specs: Mapping[str, TensorSpec], data: Iterable[memoryview] | None
) -> tuple[bytes, dict[str, int]]:
    if _METADATA in specs:
        raise errors.InvalidArgumentError(f"safetensors keeps the key {_METADATA!r} for itself")
    entries: dict[str, Any] = dict.fromkeys(specs)
    end = 0
    for key in _order(specs):
        spec = specs[key]
        is_pairs = spec.dtype == dtypes.complex128
        entries[key] = {
            "dtype": "F64" if is_pairs else _CODES[dtypes.name_of(spec.dtype)],
            "shape": [*spec.shape, 2] if is_pairs else spec.shape,
            "data_offsets": [end, end + spec.nbytes],
        }
        end += spec.nbytes
    # `transformers` refuses metadata with no format, and takes a file without any for this one.
    metadata = {"format": "pt"}
    if pairs := [key for key in specs if specs[key].dtype == dtypes.complex128]:
        metadata[_PAIRS] = json.dumps(pairs)
    metadata[_DATA_CHECKSUMS] = str(Checksums.of(data or (), end))
    metadata[_HEADER_CHECKSUM] = _checksum(metadata, entries)
    header = _OWN_START + _encode({_METADATA: metadata, **entries}).removeprefix(b"{")
    header += b" " * (-len(header) % 8)
    if len(header) > _MAX_HEADER_BYTES:
        raise errors.InvalidArgumentError(
            f"its header would be over the format's limit of {_MAX_HEADER_BYTES} bytes. "
            "Spread the tensors over several files"
        )
    offsets = {key: entry["data_offsets"][0] for key, entry in entries.items()}
    return len(header).to_bytes(8, "little") + header, offsets


def _order(specs: Mapping[str, TensorSpec]) -> list[str]:
    """With the widest items first, each tensor is aligned for a reader that maps the file."""
    return sorted(specs, key=lambda key: -specs[key].dtype.itemsize)


def _encode(value: Any) -> bytes:
    """Returns strict JSON, which has no NaN, no infinity and no half of a surrogate pair."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()


def _checksum(metadata: Mapping[str, str], entries: Mapping[str, Any]) -> str:
    return f"{zlib.crc32(_encode([metadata, entries])):08x}"


def _parse(header: bytes) -> dict[str, Any]:
    """Reads JSON as strictly as the library does, which Python would not."""

    def as_number(text: str) -> int | float:
        return int(text) if text.isdigit() and len(text) <= 20 else float(text)

    def as_dict(items: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(items)) < len(items):
            raise ValueError("a name is in it twice")
        return fields

    entries = json.loads(header.decode(), parse_int=as_number, object_pairs_hook=as_dict)
    if not isinstance(entries, dict):
        raise ValueError("it is not a JSON object")
    _encode(entries)
    return entries


def _checked_metadata(metadata: Any) -> dict[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise ValueError("its metadata is not an object of strings")
    return metadata


def _data_size(entries: Mapping[str, Any]) -> int:
    """Returns how many bytes the tensors have, once it is sure that they lie end to end."""
    position = 0
    for begin, end, key in sorted((*_span(key, entry), key) for key, entry in entries.items()):
        if begin != position:
            raise ValueError(f"{key!r} starts at byte {begin} of the data, and not at {position}")
        position = end
    return position


def _span(key: str, entry: Any) -> tuple[int, int]:
    """Returns where an entry's bytes begin and end, having checked its fields."""
    code, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
    if code not in _TYPES:
        raise ValueError(f"{key!r} is of {code!r}, which is not a dtype of the format")
    if not isinstance(shape, list) or any(type(n) is not int for n in (begin, end, *shape)):
        raise ValueError(f"the sizes and offsets of {key!r} are not whole numbers")
    products = itertools.accumulate(shape, operator.mul)
    if any(n > _MAX_NUMBER for n in itertools.chain(shape, products)):
        raise ValueError(f"the shape of {key!r} is too large")
    if math.prod(shape) * _TYPES[code].bits != 8 * (end - begin):
        raise ValueError(f"{key!r} claims to be {code} of shape {shape}, in {end - begin} bytes")
    if len(entry) > 3 and _depth(entry) >= _MAX_DEPTH:
        raise ValueError(f"the fields of {key!r} are nested too deeply")
    return begin, end


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)
