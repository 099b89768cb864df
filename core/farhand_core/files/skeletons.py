"""A file without its tensors' bytes, which anyone can then put in their places."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import IO, Any, NamedTuple, TypeAlias

from farhand_core.files.layouts import Advance, Contents, write_pieces
from farhand_core.specs import TensorSpec

Notes: TypeAlias = Mapping[str, Any]
"""What a file holds besides tensors, as JSON: `axes`, `attributes` and `texts` by key, where ""
is the file itself, and for Zarr `chunks` by key and `zarr_format`."""

_PAGE = 4096


class Skeleton(NamedTuple):
    """`offsets` is where each tensor starts, and `gaps` has all the other bytes, by offset."""

    offsets: dict[str, int]
    gaps: dict[int, bytes]
    size: int

    def write(self, file: IO[bytes], tensors: Mapping[str, Contents], advance: Advance) -> None:
        """Writes the whole file from front to back."""
        filled = {self.offsets[key]: x for key, x in tensors.items() if x.spec.size}
        for offset in sorted([*filled, *self.gaps]):
            if offset in filled:
                write_pieces(file, filled[offset], advance)
            else:
                file.write(self.gaps[offset])


class SparseFile(io.RawIOBase):
    """A file in memory, in which what is never written takes no room."""

    def __init__(self) -> None:
        self._pages: dict[int, bytearray] = {}
        self._position = self._size = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        return self._size

    def write(self, data: Any) -> int:
        data = memoryview(data).cast("B")
        for page, start in self._passing(len(data)):
            page[:] = data[start : start + len(page)]
        self._size = max(self._size, self._position)
        return len(data)

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        for page, start in self._passing(len(target)):
            target[start : start + len(page)] = page
        return len(target)

    def skeleton(self, offsets: dict[str, int], specs: Mapping[str, TensorSpec]) -> Skeleton:
        spans = sorted((offsets[key], spec.nbytes) for key, spec in specs.items() if spec.size)
        gaps, start = {}, 0
        for offset, nbytes in [*spans, (self._size, 0)]:
            if offset > start:
                self.seek(start)
                gaps[start] = self.read(offset - start) or b""
            start = offset + nbytes
        return Skeleton(offsets, gaps, self._size)

    def _passing(self, count: int) -> list[tuple[memoryview, int]]:
        """Moves on, and returns the part of each page on the way, with its distance."""
        parts, done = [], 0
        while done < count:
            number, start = divmod(self._position + done, _PAGE)
            page = memoryview(self._pages.setdefault(number, bytearray(_PAGE)))
            parts.append((part := page[start : start + count - done], done))
            done += len(part)
        self._position += count
        return parts
