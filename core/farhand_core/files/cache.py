"""Blocks of remote files, kept in memory."""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeAlias

from farhand_core.errors import InternalError, OutOfRangeError

Fetcher: TypeAlias = Callable[[int, int], bytes]
"""`fetch(offset, count)` returns that part of one file. Fewer bytes mean that the file ends."""

DEFAULT_BLOCK_SIZE = 1 << 20
DEFAULT_MAX_BYTES = 256 << 20
DEFAULT_MAX_STALENESS = 3600.0

_MAX_SIGNATURES = 65_536


def default_budget(memory_limit: int) -> int:
    """The cache is beside a worker's memory limit, so it has to fit in what that leaves over."""
    return min(DEFAULT_MAX_BYTES, memory_limit // 8)


@dataclass(eq=False)
class _Block:
    fetched_at: float
    data: bytes | None = None
    is_fetching: bool = False


@dataclass(eq=False)
class BlockCache:
    """Keeps the blocks that were used last, by file and offset. Any thread may use it.

    Args:
        block_size: Reads fetch whole, aligned blocks of this size. 0 turns the cache off.
        max_bytes: The budget. A read of more than this goes straight to the fetcher.
        max_staleness: A file with a block older than this many seconds is dropped. 0 is never.

    Attributes:
        hits: Blocks that were read without a fetch of the reader's own.
        misses: Blocks that had to be fetched.
        nbytes: The size of the blocks that it holds.
    """

    block_size: int = DEFAULT_BLOCK_SIZE
    max_bytes: int = DEFAULT_MAX_BYTES
    max_staleness: float = DEFAULT_MAX_STALENESS
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self.hits = self.misses = self.nbytes = 0
        self._changed = threading.Condition()
        self._files: dict[str, dict[int, _Block]] = {}
        self._by_use: collections.OrderedDict[tuple[str, int], None] = collections.OrderedDict()
        self._signatures: collections.OrderedDict[str, Hashable] = collections.OrderedDict()

    def admits(self, count: int) -> bool:
        """Tells whether a read of `count` bytes goes through the cache."""
        return self.block_size > 0 and count <= self.max_bytes

    def read(self, file: str, offset: int, count: int, fetch: Fetcher, run: int = 0) -> bytes:
        """Returns `count` bytes, or as many as there are before the end of the file.

        Args:
            run: One fetch takes neighbouring blocks, up to this many bytes. It also reads ahead,
                by as many blocks as lie right before it, since those tell of a pass over the file.
        """
        if count == 0:
            return b""
        if not self.admits(count):
            return fetch(offset, count)
        parts = []
        start, end = offset - offset % self.block_size, offset + count
        while start < end:
            for data in self._blocks(file, start, end, min(run, self.max_bytes // 2), fetch):
                if offset >= start + len(data):
                    raise OutOfRangeError(f"{file} ends before byte {offset}")
                parts.append(memoryview(data)[max(offset - start, 0) : max(end - start, 0)])
                if len(data) < self.block_size:
                    return b"".join(parts)
                start += self.block_size
        return b"".join(parts)

    def validate(self, file: str, signature: Hashable) -> bool:
        """Notes a file's signature. If it had another, drops its blocks and returns false."""
        with self._changed:
            is_same = self._signatures.pop(file, signature) == signature
            self._signatures[file] = signature
            if not is_same:
                self.remove(file)
            if len(self._signatures) > _MAX_SIGNATURES:
                self.remove(self._signatures.popitem(last=False)[0])
            return is_same

    def is_current(self, file: str, signature: Hashable) -> bool:
        """Tells whether `signature` is the last that was noted for a file."""
        with self._changed:
            return self._signatures.get(file) == signature

    def remove(self, file: str) -> None:
        """Drops a file's blocks, and keeps its signature."""
        with self._changed:
            for start in list(self._files.get(file, ())):
                self._evict(file, start)

    def prune(self) -> None:
        """Drops the files that have a stale block."""
        with self._changed:
            for file, blocks in list(self._files.items()):
                if any(map(self._is_stale, blocks.values())):
                    self.remove(file)

    def _blocks(self, file: str, start: int, end: int, run: int, fetch: Fetcher) -> list[bytes]:
        """Returns the block at `start`, and any that were fetched along with it."""
        size = self.block_size
        with self._changed:
            while (block := self._look_up(file, start)).is_fetching:
                self._changed.wait_for(lambda: not block.is_fetching)
                if block.data is not None:  # it serves its readers even if it was evicted
                    break
            if block.data is not None:
                self.hits += 1
                return [block.data]
            claimed = {start: block}
            for following in self._worth_fetching(file, start, end, run):
                claimed[following] = self._look_up(file, following)
            for each in claimed.values():
                each.is_fetching = True
        fetched: dict[int, bytes] = {}
        try:
            data = fetch(start, len(claimed) * size)
            fetched = {start + n: data[n : n + size] for n in range(0, len(data) or 1, size)}
        finally:
            # Each block is ended, even if ending another raises.
            with self._changed, contextlib.ExitStack() as endings:
                self.misses += len(fetched)
                for at, each in reversed(claimed.items()):
                    endings.callback(self._finish, file, at, each, fetched.get(at))
        return list(fetched.values())

    def _worth_fetching(self, file: str, start: int, end: int, run: int) -> list[int]:
        """Returns the blocks after the one at `start` that its fetch should also take."""
        size, known = self.block_size, self._files[file]
        earlier = range(start - size, start - run - 1, -size)
        before = itertools.takewhile(known.__contains__, earlier)
        wanted = max(end - start, size * len(list(before)))
        after = range(start + size, start + min(wanted, run - run % size), size)
        return list(itertools.takewhile(lambda at: at not in known, after))

    def _look_up(self, file: str, start: int) -> _Block:
        block = self._files.get(file, {}).get(start)
        if block is not None and self._is_stale(block):
            self.remove(file)
            block = None
        if block is None:
            block = self._files.setdefault(file, {})[start] = _Block(self.clock())
            self._by_use[file, start] = None
        self._by_use.move_to_end((file, start))
        return block

    def _finish(self, file: str, start: int, block: _Block, data: bytes | None) -> None:
        """Ends a fetch. After one that failed, with no `data`, a waiting reader tries again."""
        with self._changed:
            blocks = self._files.get(file, {})
            is_kept = blocks.get(start) is block
            block.is_fetching = False
            self._changed.notify_all()
            if data is None:
                if is_kept:
                    self._evict(file, start)
                return
            is_last = len(data) < self.block_size
            if is_kept and is_last and any(o > start and b.data for o, b in blocks.items()):
                self.remove(file)
                raise InternalError(f"{file} now ends before a block of it that was cached")
            block.data = data
            if is_kept:
                block.fetched_at = self.clock()
                self.nbytes += len(data)
                while self.nbytes > self.max_bytes:
                    self._evict(*next(iter(self._by_use)))

    def _is_stale(self, block: _Block) -> bool:
        return block.data is not None and 0 < self.max_staleness < self.clock() - block.fetched_at

    def _evict(self, file: str, start: int) -> None:
        blocks = self._files[file]
        self.nbytes -= len(blocks.pop(start).data or b"")
        del self._by_use[file, start]
        if not blocks:
            del self._files[file]
