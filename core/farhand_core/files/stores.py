"""A data root at a URL, reached through fsspec and read through the block cache."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import posixpath
import time
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar

from farhand_core.errors import (
    FailedPreconditionError,
    FarhandError,
    FileError,
    UnsupportedError,
)
from farhand_core.files import locks
from farhand_core.files.cache import BlockCache
from farhand_core.files.roots import Root, Source, outside

Result = TypeVar("Result")

_PAUSES = (0.1, 0.3, 0.9, 2.7)  # seconds between the attempts at one request
_TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_UNMET_CONDITION = (404, 409, 412)
_UNKNOWN_HEADER = (400, 501)
_SILENCE_SECONDS = 30
_FETCHES_AT_ONCE = 16
_UNCACHED_PIECE = 4 << 20
_CHANGED = "it changed while it was being read"

# What each kind of store calls the things that change along with a file.
_SIGNATURE_FIELDS = (
    *("size", "ETag", "etag", "Last-Modified", "LastModified", "last_modified"),
    *("mtime", "created", "generation", "VersionId", "Content-MD5", "Digest"),
)


class Store(Root):
    """Any file system of fsspec's. Its credentials come from the environment, as usual for it.

    Args:
        is_confined: Whether to refuse an HTTP redirect to outside `url`.
    """

    def __init__(self, url: str, cache: BlockCache, *, is_confined: bool = True) -> None:
        self.cache = cache
        self._is_http = url.startswith(("http://", "https://"))
        try:
            import fsspec

            options = _http_options(url, is_confined) if self._is_http else {}
            self.fs, base = fsspec.url_to_fs(
                url, skip_instance_cache=True, use_listings_cache=False, **options
            )
        except ImportError as error:
            raise FailedPreconditionError(
                f"files at a URL need more packages: install Farhand's extra `io` ({error})"
            ) from None
        self._base: str = base.rstrip("/")
        self._conditional: bool | None = None  # found out at the first lock

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[Source]:
        file = _RemoteFile(self, self._full(path))
        try:
            yield file
        except FarhandError:
            file.check_unchanged()  # which would be the better explanation
            self.cache.remove(file.key)  # the bytes may have been damaged on their way
            raise
        file.check_unchanged()

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[BinaryIO]:
        if self._is_http:
            raise UnsupportedError("files can be read over HTTP, but not written")
        full = self._full(path)
        if not self.fs.async_impl:  # those are object stores, where this would make a bucket
            self.fs.makedirs(posixpath.dirname(full), exist_ok=True)
        file = self.fs.open(full, "wb", autocommit=False)
        try:
            yield file
            file.close()
            file.commit()
        except BaseException as error:
            with contextlib.suppress(Exception):
                file.discard()
            with contextlib.suppress(Exception):
                file.closed = True  # or its finalizer would upload the rest
            if isinstance(error, Exception) and not isinstance(error, FarhandError):
                raise FileError(_describe(error)) from None
            raise
        finally:
            self.cache.remove(self.fs.unstrip_protocol(full))

    def names(self, folder: str) -> list[str]:
        paths = _retried(functools.partial(self.fs.ls, self._full(folder), detail=False))
        return [posixpath.basename(path) for path in paths]

    def remove(self, path: str) -> None:
        _retried(functools.partial(self.fs.rm_file, self._full(path)))
        self.cache.remove(self.fs.unstrip_protocol(self._full(path)))

    def locked(self, folder: str) -> contextlib.AbstractContextManager[None]:
        if self._conditional is None:
            self._conditional = self._honours_conditions(folder)
        return contextlib.nullcontext() if self._conditional else locks.flagged(self, folder)

    def has_conditional_writes(self) -> bool:
        return bool(self._conditional)

    def replace(self, path: str, make: Callable[[], bytes]) -> bool:
        if not self._conditional:
            return super().replace(path, make)
        full = self._full(path)
        try:
            condition = {"IfMatch": _retried(functools.partial(self.fs.info, full))["ETag"]}
        except FileNotFoundError:
            condition = {"IfNoneMatch": "*"}
        try:
            return self._put_if(full, make(), condition)
        finally:
            self.cache.remove(self.fs.unstrip_protocol(full))

    def _honours_conditions(self, folder: str) -> bool:
        """Tries a write that must fail. Some stores that speak S3 refuse conditions, or skip them.

        It is made in the folder, since that may be the only place where this process may write.
        """
        if "s3" not in self.fs.protocol:
            return False
        path = posixpath.join(folder, ".farhand-probe")
        try:
            is_written = self._put_if(self._full(path), b"", {"IfMatch": '"0"'})
        except FileError as error:
            if _status(error.__cause__) in _UNKNOWN_HEADER:
                return False
            raise
        if is_written:
            self.remove(path)
        return not is_written

    def _put_if(self, full: str, data: bytes, condition: dict[str, str]) -> bool:
        bucket, key, _ = self.fs.split_path(full)
        try:
            self.fs.call_s3("put_object", Bucket=bucket, Key=key, Body=data, **condition)
        except Exception as error:
            cause = error.__cause__ or error
            if _status(cause) in _UNMET_CONDITION:
                return False
            raise FileError(_describe(cause)) from cause
        return True

    def _full(self, path: str) -> str:
        # Quoted, so that a server can't read "%2e%2e", "?" or "#" as more than a part of a name.
        return f"{self._base}/{urllib.parse.quote(path) if self._is_http else path}"


class _RemoteFile(Source):
    def __init__(self, store: Store, path: str) -> None:
        self.key: str = store.fs.unstrip_protocol(path)
        self._store = store
        self._path = path
        self._whole: bytes | None = None
        self._signature = self._look()
        self.size = self._signature[0]

    def read_into(self, offset: int, target: memoryview) -> None:
        end = offset + len(target)
        self.check_holds(end)
        cache = self._store.cache
        is_cached = cache.admits(len(target))
        piece = cache.block_size if is_cached else _UNCACHED_PIECE
        edges = [offset, *range(offset - offset % piece + piece, end, piece), end]

        def fill(start: int, stop: int) -> None:
            if is_cached:
                data = cache.read(self.key, start, stop - start, self._fetch)
            else:
                data = self._fetch(start, stop - start)
            target[start - offset : stop - offset] = data

        if len(edges) > 2:
            with concurrent.futures.ThreadPoolExecutor(_FETCHES_AT_ONCE, "farhand-fetch") as pool:
                list(pool.map(fill, edges[:-1], edges[1:]))
        elif target:
            fill(offset, end)

    def check_unchanged(self) -> None:
        """Raises if what was read may be a mix of two versions of the file."""
        # Even with no fetch of its own, it may have read a newer block that another had fetched.
        if self._look() != self._signature:
            raise FileError(_CHANGED)

    def _look(self) -> tuple[Any, ...]:
        """Asks for the file's signature, and has the cache drop any other version."""
        info = _retried(functools.partial(self._store.fs.info, self._path))
        if info.get("type") == "directory":
            raise FileError("it is not a regular file")
        if info.get("size") is None:
            raise FileError("the server doesn't tell its size")
        signature = tuple(map(info.get, _SIGNATURE_FIELDS))
        self._store.cache.validate(self.key, signature)
        return signature

    def _fetch(self, offset: int, count: int) -> bytes:
        # What this reader knows of an old version must not be cached for readers of the new one.
        if not self._store.cache.is_current(self.key, self._signature):
            raise FileError(_CHANGED)
        return _retried(functools.partial(self._fetch_once, offset, min(offset + count, self.size)))

    def _fetch_once(self, start: int, end: int) -> bytes:
        if self._whole is None:
            data: bytes = self._store.fs.cat_file(self._path, start=start, end=end)
            count = len(data)
            self._store.bytes_read += count  # with no call in it, no other thread comes between
            if count == end - start:
                return data
            if count != self.size:
                raise ConnectionError(f"asked for {end - start} bytes, and got {count}")
            self._whole = data  # this server ignores ranges, so once is enough
        return self._whole[start:end]


def _retried(request: Callable[[], Result]) -> Result:
    for attempt in itertools.count():
        try:
            return request()
        except Exception as error:
            cause = _cause(error)
            if isinstance(cause, FarhandError | FileNotFoundError):
                raise cause from None
            if attempt == len(_PAUSES) or not _is_transient(cause):
                again = f", {attempt + 1} times" if attempt else ""
                raise FileError(f"{_describe(cause)}{again}") from None
        time.sleep(_PAUSES[attempt])
    raise AssertionError("unreachable")


def _cause(error: Exception) -> Exception:
    """fsspec reports every failure to look up an HTTP file as a missing file. This finds which."""
    cause = error.__cause__
    if not isinstance(error, FileNotFoundError) or not isinstance(cause, Exception):
        return error
    return error if _status(cause) in (404, 410) else cause


def _status(error: BaseException | None) -> int | None:
    """Returns the HTTP status behind an error of aiohttp's or botocore's."""
    if isinstance(response := getattr(error, "response", None), dict):
        status: int | None = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return status
    return getattr(error, "status", None)


def _is_transient(error: Exception) -> bool:
    if status := _status(error) or _status(error.__cause__):
        return status in _TRANSIENT_STATUSES
    # By name, since each client library has classes of its own, and most are not imported.
    kinds = " ".join(kind.__name__ for kind in type(error).__mro__)
    return any(word in kinds for word in ("Connection", "Timeout", "Payload"))


def _describe(error: Exception) -> str:
    # aiohttp's own text has the URL, which may hold a secret of the worker's.
    if status := _status(error):
        return f"the server answered {status}"
    return f"{type(error).__name__}: {error}"


def _http_options(root: str, is_confined: bool) -> dict[str, Any]:
    import aiohttp
    import yarl

    base = yarl.URL(root.rstrip("/") + "/")

    async def check_redirect(session: Any, context: Any, event: Any) -> None:
        headers = event.response.headers
        target = event.url.join(yarl.URL(headers.get("Location") or headers.get("URI", "")))
        is_inside = target.origin() == base.origin() and target.path.startswith(base.path)
        if not is_inside or ".." in target.path.split("/"):
            event.response.close()
            raise outside("the server redirects to elsewhere")

    redirects = aiohttp.TraceConfig()
    if is_confined:
        redirects.on_request_redirect.append(check_redirect)
    timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
    return {
        "headers": {"Accept-Encoding": "identity"},  # offsets are into the file as it is stored
        "client_kwargs": {"timeout": timeout, "trace_configs": [redirects], "trust_env": True},
    }
