"""A large array as a series of `Chunk` messages.

Protobuf would copy each chunk twice more at each end, so those that hold data are framed by hand.
On the wire they are ordinary `Chunk`s.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from farhand_core.dtypes import Array
from farhand_core.errors import InvalidArgumentError
from farhand_core.net import traffic
from farhand_protos.v1 import worker_pb2 as pb

CHUNK_BYTES = 1 << 20


def split(array: Array, offset: int = 0) -> Iterator[bytes]:
    """Yields serialised chunks of `array` from byte `offset` on, never copying all of it."""
    for block in _blocks(array):
        if offset < block.nbytes:
            native = np.ascontiguousarray(block, block.dtype.newbyteorder("="))
            data = bytes_of(native)[offset:]
            traffic.count_sent(len(data))
            yield b"".join((header(len(data)), data))
        offset = max(0, offset - block.nbytes)


def views(array: Array, start: int, end: int) -> Iterator[memoryview]:
    """Yields the bytes of `array` from `start` to `end`, copying only if its layout needs it."""
    if start == end:
        return
    if array.flags.c_contiguous and array.dtype.isnative:
        yield bytes_of(array)[start:end]
        return
    for block in _blocks(array):
        if start < block.nbytes:
            yield bytes_of(np.ascontiguousarray(block, block.dtype.newbyteorder("=")))[start:end]
        start, end = max(0, start - block.nbytes), end - block.nbytes
        if end <= 0:
            return


def parse(message: bytes) -> memoryview | pb.Chunk:
    """Returns the data in a serialised chunk, without copying it, or else the chunk."""
    traffic.count_received(len(message))
    if message[:1] == header(0)[:1]:
        for start in range(2, 7):
            if message[:start] == header(max(0, len(message) - start)):
                return memoryview(message)[start:]
    chunk = pb.Chunk.FromString(message)
    return memoryview(chunk.data) if chunk.HasField("data") else chunk


def header(length: int, field: int = pb.Chunk.DATA_FIELD_NUMBER) -> bytes:
    """Returns what protobuf puts before that many bytes of a field, numbered up to 15."""
    start = bytearray([field << 3 | 2])
    while length > 0x7F:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*start, length])


def bytes_of(array: Array) -> memoryview:
    """Returns the memory of a C-contiguous array. Not every dtype can be a buffer by itself."""
    return array.reshape(-1).view(np.uint8).data


def write(target: memoryview, offset: int, data: memoryview) -> int:
    """Copies `data` to `offset` and returns the offset after it."""
    end = offset + len(data)
    if end > len(target):
        raise InvalidArgumentError(f"{end} bytes came for a tensor of {len(target)}")
    # NumPy lets go of the GIL for this, where a slice assignment would not.
    np.copyto(np.asarray(target[offset:end]), np.asarray(data))
    return end


def _blocks(array: Array) -> Iterator[Array]:
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    row_bytes = array.itemsize * math.prod(array.shape[1:])
    if row_bytes > CHUNK_BYTES:
        for row in array:
            yield from _blocks(row)
    else:
        rows = CHUNK_BYTES // row_bytes
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
