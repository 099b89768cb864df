"""A checksum for each block of a file's data, so that any part can be checked as it is read."""

from __future__ import annotations

import functools
import struct
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from farhand_core.errors import CorruptFileError
from farhand_core.files.roots import Source

_SMALLEST_BLOCK = 64 << 10
_MAX_BLOCKS = 16_384
_KEPT_BLOCKS = 5  # one for each width of item, since a file's tensors are grouped by that


class Checksums(NamedTuple):
    block_size: int
    crc32s: tuple[int, ...]

    @classmethod
    def of(cls, pieces: Iterable[memoryview], nbytes: int) -> Checksums:
        """Takes the data, in pieces of any size that come to `nbytes`."""
        size = _SMALLEST_BLOCK
        while size * _MAX_BLOCKS < nbytes:
            size *= 2
        crc32s = [0] * -(-nbytes // size)
        position = 0
        for piece in pieces:
            while piece:
                number, within = divmod(position, size)
                part, piece = piece[: size - within], piece[size - within :]
                crc32s[number] = zlib.crc32(part, crc32s[number])
                position += len(part)
        return cls(size, tuple(crc32s))

    @classmethod
    def parse(cls, text: str, nbytes: int) -> Checksums:
        """Undoes `str`, for data of `nbytes`."""
        size, _, digits = text.partition(":")
        data = bytes.fromhex(digits)
        if int(size) < 1 or len(data) != 4 * -(-nbytes // int(size)):
            raise ValueError("its checksums are not for data of this size")
        return cls(int(size), struct.unpack(f">{len(data) // 4}I", data))

    def check(self, start: int, block: bytes | memoryview) -> None:
        if zlib.crc32(block) != self.crc32s[start // self.block_size]:
            raise CorruptFileError(
                f"it doesn't match its checksum, in bytes {start} to {start + len(block)} "
                "of the file's data"
            )

    def __str__(self) -> str:
        return f"{self.block_size}:{struct.pack(f'>{len(self.crc32s)}I', *self.crc32s).hex()}"


class Checked(Source):
    """Gives a source's bytes only once the blocks that they are in match their checksums."""

    def __init__(self, source: Source, checksums: Checksums) -> None:
        self.size = source.size
        self._source = source
        self._checksums = checksums

        @functools.lru_cache(_KEPT_BLOCKS)
        def block(start: int) -> bytes:
            """Returns a block of which only a part is wanted, and keeps it for the next part."""
            data = source.read(start, min(checksums.block_size, source.size - start))
            checksums.check(start, data)
            return data

        self._block = block

    def read_into(self, offset: int, target: memoryview) -> None:
        self.check_holds(offset + len(target))
        size = self._checksums.block_size
        while target:
            within = offset % size
            if within or len(target) < size:
                count = min(len(target), size - within)
                target[:count] = self._block(offset - within)[within : within + count]
            else:
                count = len(target) - len(target) % size
                self._source.read_into(offset, target[:count])
                for start in range(0, count, size):
                    self._checksums.check(offset + start, target[start : start + size])
            offset, target = offset + count, target[count:]
