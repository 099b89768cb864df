"""A folder under the data root, as a store of zarr's."""

from __future__ import annotations

import asyncio
import posixpath
from collections.abc import AsyncIterator, Iterable
from typing import Any

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

from farhand_core.errors import InvalidArgumentError
from farhand_core.files.foreign.members import check_chunk
from farhand_core.files.roots import Root, clean

DOCUMENTS = "zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata"


class RootStore(Store):  # type: ignore[misc]
    """One that is written to keeps its metadata in `documents`, to be published last."""

    supports_writes = supports_deletes = supports_listing = True

    def __init__(self, root: Root, folder: str, *, read_only: bool) -> None:
        super().__init__(read_only=read_only)
        self._root, self._folder = root, folder
        self.documents: dict[str, bytes] = {}

    def __eq__(self, other: object) -> bool:
        return self is other

    def __str__(self) -> str:
        return "zarr:"

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        data: bytes | bytearray | None
        if self.read_only:
            data = await asyncio.to_thread(self._read, key, byte_range)
        else:
            data = self.documents.get(key)
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[Any]) -> Any:
        return [await self.get(key, prototype, part) for key, part in key_ranges]

    async def exists(self, key: str) -> bool:
        return self._root.has(self._path(key)) if self.read_only else key in self.documents

    async def set(self, key: str, value: Any) -> None:
        self._check_writable()
        if posixpath.basename(key) in DOCUMENTS:
            self.documents[key] = value.to_bytes()
        else:
            await asyncio.to_thread(self.write, key, value.as_numpy_array().data)

    async def delete(self, key: str) -> None:
        """zarr deletes a chunk that has only the fill value. In a new store there is none yet."""

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        if self.read_only:
            names = await asyncio.to_thread(self._root.names, self._path(prefix))
        else:
            start = posixpath.join(prefix, "")
            below = [key.removeprefix(start) for key in self.documents if key.startswith(start)]
            names = [key.partition("/")[0] for key in below]
        for name in sorted({*names}):
            yield name

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        raise NotImplementedError

    def list(self) -> AsyncIterator[str]:
        raise NotImplementedError

    def write(self, key: str, data: bytes | memoryview) -> None:
        with self._root.create(self._path(key)) as file:
            file.write(data)

    def _read(self, key: str, part: Any) -> bytearray | None:
        try:
            with self._root.open(self._path(key)) as source:
                span = range(source.size)
                if isinstance(part, RangeByteRequest):
                    span = span[part.start : part.end]
                elif part is not None:
                    span = span[
                        part.offset if isinstance(part, OffsetByteRequest) else -part.suffix :
                    ]
                check_chunk(key, len(span) // 2)  # compressing noise makes it longer
                data = bytearray(len(span))
                source.read_into(span.start, memoryview(data))
                return data
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _path(self, key: str) -> str:
        if ".." in key.split("/"):
            raise InvalidArgumentError(f"it names {key!r}, which is outside it")
        return posixpath.join(self._folder, clean(f"./{key}"))
