"""The safetensors format: a JSON header after its length, and then each tensor's bytes.

The library of that name wants a local file or all of the bytes at once, and this needs neither.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping
from typing import IO, Any

from farhand_core import dtypes
from farhand_core.dtypes import Array
from farhand_core.errors import CorruptFileError, InvalidArgumentError, InvalidTypeError
from farhand_core.files.layouts import Advance, Layout, pieces
from farhand_core.files.roots import Source
from farhand_core.specs import TensorSpec

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_METADATA = "__metadata__"

# The format has no complex128. Such a tensor is stored as pairs of F64, and listed under this key.
_PAIRS = "farhand.v1.complex128"

_CODES = {
    "bool": "BOOL",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "uint8": "U8",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
}
_NAMES = {code: name for name, code in _CODES.items()}


class SafetensorsReader:
    def __init__(self, source: Source) -> None:
        length = int.from_bytes(source.read(0, 8), "little")
        if length > _MAX_HEADER_BYTES:
            raise CorruptFileError(f"its header claims to be {length} bytes long")
        self._source = source
        self._start = 8 + length
        header = source.read(8, length)
        try:
            self._entries: dict[str, Any] = json.loads(header)
            metadata = self._entries.pop(_METADATA, None) or {}
            self._pairs = set(json.loads(metadata.get(_PAIRS, "[]")))
            end = max(map(_checked_end, self._entries.values()), default=0)
            spans = sorted(entry["data_offsets"] for entry in self._entries.values())
            spans = [span for span in spans if span[0] < span[1]]
            if any(first[1] > second[0] for first, second in itertools.pairwise(spans)):
                raise ValueError("two tensors claim the same bytes")
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise CorruptFileError(f"its header is not valid: {error}") from None
        source.check_holds(self._start + end)

    def keys(self) -> list[str]:
        return list(self._entries)

    def spec(self, key: str) -> TensorSpec:
        entry = self._entries[key]
        shape, (begin, end) = entry["shape"], entry["data_offsets"]
        if entry["dtype"] not in _NAMES:
            raise InvalidTypeError(f"{key!r} is of {entry['dtype']!r}, which tensors can't hold")
        spec = TensorSpec(shape, _NAMES[entry["dtype"]])
        if key in self._pairs and spec.dtype == dtypes.float64 and shape[-1:] == [2]:
            spec = TensorSpec(shape[:-1], dtypes.complex128)
        if spec.nbytes != end - begin:
            raise CorruptFileError(
                f"{key!r} claims to be {spec.dtype} of shape {spec.shape}, "
                f"but has {end - begin} bytes"
            )
        return spec

    def read(self, key: str, rows: range | None, advance: Advance) -> Array:
        layout = Layout(self.spec(key), self._start + self._entries[key]["data_offsets"][0])
        return layout.read(self._source, rows, advance)


def write_safetensors(file: IO[bytes], arrays: Mapping[str, Array], advance: Advance) -> None:
    if _METADATA in arrays:
        raise InvalidArgumentError(f"safetensors keeps the key {_METADATA!r} for itself")
    # With the widest items first, each tensor is aligned for a reader that maps the file.
    order = sorted(arrays, key=lambda key: -arrays[key].itemsize)
    pairs = [key for key in arrays if arrays[key].dtype == dtypes.complex128]
    entries: dict[str, Any] = dict.fromkeys(arrays)
    end = 0
    for key in order:
        array = arrays[key]
        is_pairs = array.dtype == dtypes.complex128
        entries[key] = {
            "dtype": "F64" if is_pairs else _CODES[dtypes.name_of(array.dtype)],
            "shape": [*array.shape, 2] if is_pairs else array.shape,
            "data_offsets": [end, end + array.nbytes],
        }
        end += array.nbytes
    if pairs:
        entries[_METADATA] = {_PAIRS: json.dumps(pairs)}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    file.write(len(header).to_bytes(8, "little") + header)
    for key in order:
        for piece in pieces(arrays[key]):
            file.write(piece)
            advance(len(piece))


def _checked_end(entry: Any) -> int:
    """Returns where an entry's bytes end, having checked the types of its fields."""
    begin, end = entry["data_offsets"]
    numbers = [begin, end, *entry["shape"]]
    if not isinstance(entry["dtype"], str) or not isinstance(entry["shape"], list):
        raise ValueError("a tensor's dtype is not a string, or its shape is not a list")
    if any(type(number) is not int or number < 0 for number in numbers) or begin > end:
        raise ValueError("a tensor's sizes and offsets are not whole numbers in order")
    return int(end)
