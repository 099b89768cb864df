"""A file at a URL, whose reader gets the version that was there when it was opened, or an error.

If the store's marks tell every version apart, blocks are shared through the cache, and the marks
are compared again at the end. If they don't, nothing outlasts the reader, and what it fetched in
several requests is fetched once more to see that it has stayed the same.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import operator
import threading
import zlib
from collections.abc import Callable, Sequence

from farhand_core.files.cache import BlockCache
from farhand_core.files.downloads import Download
from farhand_core.files.origins import Body, Origin, Version
from farhand_core.files.retries import Retrier
from farhand_core.files.roots import Source, changed

_REQUEST_BYTES = 8 << 20
_DOWNLOAD_BYTES = 1 << 20
_BYTES_AT_ONCE = 32 << 20


class RemoteFile(Source):
    """Its opener has to `close` it.

    Args:
        key: Its name in the cache.
        count: Takes the number of bytes that have just arrived.
    """

    def __init__(
        self,
        origin: Origin,
        path: str,
        key: str,
        cache: BlockCache,
        retried: Retrier,
        count: Callable[[int], None],
    ) -> None:
        self._origin = origin
        self._path = path
        self._key = key
        self._cache = cache
        self._retried = retried
        self._count = count
        self._download: Download | None = None
        self._has_ranges = False
        self._asking = threading.Lock()
        self._crc32s: list[tuple[range, int]] = []
        self.version = self._look()
        self._request_bytes = _REQUEST_BYTES
        # Bytes on their way are copied several times, and a small cache tells of little memory.
        self._bytes_at_once = min(_BYTES_AT_ONCE, cache.max_bytes // 2 or _BYTES_AT_ONCE)
        if not self.version.is_exact:
            self._request_bytes *= 2  # since each request will be made twice
            self._cache = BlockCache(cache.block_size, min(cache.max_bytes, _BYTES_AT_ONCE), 0)
            self._cache.validate(key, self.version)
        if self.version.size is None:
            self._download = Download(None, self._get_whole, retried, count)
            self.size = self._download.finish()
        else:
            self.size = self.version.size

    def read_into(self, offset: int, target: memoryview) -> None:
        end = offset + len(target)
        self.check_holds(end)
        is_cached = self.version.is_exact or len(target) < _REQUEST_BYTES
        block = max(self._cache.block_size, 1) if is_cached else 1
        piece = self._request_bytes if self._download is None else _DOWNLOAD_BYTES
        piece = max(piece - piece % block, block)
        edges = [offset, *range(offset - offset % block + piece, end, piece), end]

        def fill(start: int, stop: int) -> None:
            if is_cached:
                data = self._cache.read(self._key, start, stop - start, self._fetch, piece)
            else:
                data = self._fetch(start, stop - start)
            target[start - offset : stop - offset] = data

        self._run([functools.partial(fill, *span) for span in itertools.pairwise(edges)])

    def check_unchanged(self) -> None:
        """Ends the reading, and raises if what was read may be a mix of two versions."""
        try:
            if len(self._crc32s) + (self._download is not None) > 1:
                self._run([functools.partial(self._compare, *each) for each in self._crc32s])
            self.close()  # a server may answer only one request at a time
            # Even with no fetch of its own, it may have read a newer block from another's.
            if self._look() != self.version:
                raise changed()
        except BaseException:
            self._cache.remove(self._key)
            raise

    def close(self) -> None:
        if self._download is not None:
            self._download.close()

    def _look(self) -> Version:
        """Asks which version is there, and has the cache drop any other."""
        version = self._retried(functools.partial(self._origin.look, self._path))
        self._cache.validate(self._key, version)
        return version

    def _run(self, tasks: Sequence[Callable[[], None]]) -> None:
        if len(tasks) == 1 or self._download is not None:
            for task in tasks:
                task()
            return
        threads = max(1, self._bytes_at_once // self._request_bytes)
        with concurrent.futures.ThreadPoolExecutor(threads, "farhand-fetch") as pool:
            list(pool.map(operator.call, tasks))

    def _fetch(self, offset: int, count: int) -> bytes:
        # What this reader knows of an old version must not be cached for readers of the new one.
        if not self._cache.is_current(self._key, self.version):
            raise changed()
        span = range(offset, min(offset + count, self.size))
        return self._get(span, is_noted=not self.version.is_exact)

    def _compare(self, span: range, crc32: int) -> None:
        if zlib.crc32(self._get(span, is_noted=False)) != crc32:
            raise changed()

    def _get(self, span: range, *, is_noted: bool) -> bytes:
        parts = []
        while span:  # a server may send less than it was asked for
            part = self._retried(functools.partial(self._get_range, span))
            if self._download is not None and not part:
                part = self._download.read(span)
            elif is_noted:
                self._crc32s.append((span[: len(part)], zlib.crc32(part)))
            parts.append(part)
            span = span[len(part) :]
        return b"".join(parts)

    def _get_range(self, span: range) -> bytes:
        """Returns the start of a span, or nothing if it has to come from the download."""
        is_alone = not self._has_ranges  # until then, each request may bring the whole file
        with self._asking if is_alone else contextlib.nullcontext():
            if self._download is not None:
                return b""
            body, is_whole = self._origin.get(self._path, self.version, span)
            self._has_ranges = not is_whole
            if is_whole and is_alone:
                self._download = Download(body, self._get_whole, self._retried, self._count)
                return b""
        with contextlib.closing(body):
            if is_whole:
                raise ConnectionError("the server has stopped sending ranges")
            data = body.read(len(span) + 1)
        self._count(len(data))
        if not 0 < len(data) <= len(span):
            raise ConnectionError(f"asked for {len(span)} bytes, and got {len(data)}")
        return data

    def _get_whole(self) -> Body:
        return self._origin.get(self._path, self.version, None).body
