"""Which files this process's ops may touch, and how far they have got.

Nothing is within reach until a worker is given a root, or a client opens up its own files.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import os
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path

from farhand_core.errors import FailedPreconditionError, InvalidArgumentError
from farhand_core.files.cache import BlockCache
from farhand_core.files.roots import Root, clean, is_http, naming, split_query
from farhand_core.platforms import require_posix

_PRUNE_SECONDS = 1.0

cache = BlockCache()

progress: dict[int, int] = {}
"""The bytes that each running load or save has moved, by the ticket that its client chose."""

max_chunk_bytes = 2 << 30
"""The most that a file may have this process decode at once. A worker sets it by its limit."""

_root: Root | None = None
_is_own = contextvars.ContextVar("farhand_own_files", default=False)


def set_root(location: str, blocks: BlockCache) -> None:
    """Gives a worker its data root: a folder, or a URL whose files are read through `blocks`."""
    global _root, cache
    if not location:
        raise InvalidArgumentError("the --data-root is empty; write '.' for the current folder")
    if not 0 <= blocks.max_staleness < math.inf:
        raise InvalidArgumentError(f"--cache-staleness is 0 or more, not {blocks.max_staleness}")
    cache = blocks
    _root = _store(location, is_confined=True) if _is_url(location) else _folder(location)


def is_own() -> bool:
    return _is_own.get()


def bytes_read() -> int:
    return _root.bytes_read if _root else 0


@contextlib.contextmanager
def own_files() -> Iterator[None]:
    """Lets the ops of this thread take any path or URL, as `open` and `numpy.load` would."""
    token = _is_own.set(True)
    try:
        yield
    finally:
        _is_own.reset(token)


@contextlib.contextmanager
def located(path: str) -> Iterator[tuple[Root, str]]:
    """Gives the root that `path` is under and the way from there, and names it in any error."""
    with naming(split_query(path)[0]):  # a query is often a signature, and so a secret
        if _is_own.get():
            yield _locate_own(path)
        elif _root is None:
            raise FailedPreconditionError(
                "this worker may touch no files. Start it with --data-root FOLDER_OR_URL, "
                "or use LocalCluster(data_root=...)"
            )
        else:
            yield _root, clean(path)


@contextlib.contextmanager
def counting(ticket: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that adds bytes to a ticket's progress."""

    def advance(nbytes: int) -> None:
        progress[ticket] = progress.get(ticket, 0) + nbytes

    try:
        yield advance
    finally:
        progress.pop(ticket, None)


def _locate_own(path: str) -> tuple[Root, str]:
    if not _is_url(path):
        # Not `abspath`, which takes "link/.." to another place than the system does.
        return _folder("/"), str(Path(os.path.expanduser(_plain(path))).absolute()).lstrip("/")
    if is_http(path):
        plain, query = split_query(path)
        url = urllib.parse.urlsplit(plain)
        return _store(f"{url.scheme}://{url.netloc}{query}", is_confined=False), url.path[1:]
    parent, _, name = path.rpartition("/")
    return _store(parent, is_confined=False), name


def _is_url(location: str) -> bool:
    return "://" in _plain(location)


def _plain(location: str) -> str:
    return location.removeprefix("file://").removeprefix("local://")


def _folder(location: str) -> Root:
    require_posix("a file on this machine", "a URL, or a worker's --data-root")
    from farhand_core.files.folders import Folder

    return Folder(_plain(location))


@functools.lru_cache(maxsize=16)
def _store(url: str, *, is_confined: bool) -> Root:
    try:
        from farhand_core.files.stores import Store

        store = Store(url, cache, is_confined=is_confined)
    except ImportError as error:
        raise FailedPreconditionError(
            f"files at a URL need more packages: install Farhand's extra `io` ({error})"
        ) from None
    _start_pruning()
    return store


@functools.cache
def _start_pruning() -> None:
    def prune() -> None:
        while True:
            time.sleep(_PRUNE_SECONDS)
            cache.prune()

    threading.Thread(target=prune, name="farhand-prune", daemon=True).start()
