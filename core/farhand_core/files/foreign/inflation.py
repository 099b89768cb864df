"""Decompression that stops at a limit, since a few bytes can stand for gigabytes."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable
from typing import Any

from farhand_core.errors import CorruptFileError

_ZSTD_BLOCK = 128 << 10


def _unzlib(data: memoryview, most: int, _: Any) -> bytes:
    stream = zlib.decompressobj()
    plain = stream.decompress(data, most)
    if not stream.eof and len(plain) < most:
        raise CorruptFileError("a chunk is cut short")
    return plain


def _unxz(data: memoryview, most: int, options: dict[str, Any]) -> bytes:
    raw = options.get("format") == lzma.FORMAT_RAW
    settings = {"format": lzma.FORMAT_RAW, "filters": options["filters"]} if raw else {}
    return lzma.LZMAFile(io.BytesIO(data), **settings).read(most)


def _zstd_size(data: memoryview) -> int:
    """Returns what the frames say that they hold, or where they don't, what their blocks can."""
    at = total = 0
    while at < len(data):
        if data[at] & 0xF0 == 0x50:  # a frame to skip
            at += 8 + _number(data, at + 4, 4)
            continue
        flags = data[at + 4]
        is_single = flags >> 5 & 1
        width = (is_single, 2, 4, 8)[flags >> 6]
        at += 6 - is_single + (0, 1, 2, 4)[flags & 3]
        total += _number(data, at, width)
        at, block = at + width, 0
        while not block & 1 and at < len(data):
            block = _number(data, at, 3)
            at += 3 + (1 if block >> 1 & 3 == 1 else block >> 3)
            total += 0 if width else _ZSTD_BLOCK if block >> 1 & 3 == 2 else block >> 3
        at += flags & 4
    return total


def _number(data: memoryview, at: int, width: int) -> int:
    return int.from_bytes(data[at : at + width], "little")


STREAMS: dict[str, Callable[[memoryview, int, dict[str, Any]], bytes]] = {
    "bz2": lambda data, most, _: bz2.BZ2File(io.BytesIO(data)).read(most),
    "gzip": lambda data, most, _: gzip.GzipFile(fileobj=io.BytesIO(data)).read(most),
    "lzma": _unxz,
    "zlib": _unzlib,
}
"""These tell no size beforehand. Each returns at most so many bytes, given the codec's options."""

SIZES: dict[str, Callable[[memoryview], int]] = {
    "blosc": lambda data: _number(data, 4, 4),
    "lz4": lambda data: _number(data, 0, 4),
    "zstd": _zstd_size,
}


def inflated(name: str, options: dict[str, Any], data: memoryview, limit: int) -> bytes | None:
    """Returns the plain bytes, or `None` if it is safe to leave them to the codec itself."""
    if name == "blosc" and _number(data, 12, 4) != len(data):  # it would read past the end
        raise CorruptFileError("a chunk is cut short")
    plain = STREAMS[name](data, limit + 1, options) if name in STREAMS else None
    if (SIZES[name](data) if plain is None else len(plain)) > limit:
        raise CorruptFileError("a chunk unpacks to far more than its shape holds")
    return plain
