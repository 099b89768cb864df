"""A data root at a URL, reached through fsspec and read through the block cache."""

from __future__ import annotations

import contextlib
import functools
import posixpath
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import fsspec

from farhand_core.errors import CorruptFileError, FarhandError, FileError, UnsupportedError
from farhand_core.files import http, locks
from farhand_core.files.cache import BlockCache
from farhand_core.files.drafts import last_check
from farhand_core.files.origins import Origin, S3Origin
from farhand_core.files.remote_files import RemoteFile
from farhand_core.files.retries import Retrier, describe, status
from farhand_core.files.roots import Root, Source, is_http, split_query

_UNMET_CONDITION = (404, 409, 412)
_UNKNOWN_HEADER = (400, 501)


class Store(Root):
    """Any file system of fsspec's. Its credentials come from the environment, as usual for it.

    Args:
        url: Over HTTP, its query goes with the request for each file.
        is_confined: Whether a path is a plain name under `url`, which no HTTP redirect may leave.
            If not, it is a part of a URL, as the user wrote it.
    """

    is_remote = True

    def __init__(self, url: str, cache: BlockCache, *, is_confined: bool = True) -> None:
        self.cache = cache
        self._is_http = is_http(url)
        self.has_listings = not self._is_http
        self._quotes = self._is_http and is_confined
        self._retried = Retrier()
        url, self._query = split_query(url)
        options: dict[str, Any] = {}
        origin = Origin
        if self._is_http:
            origin, options = http.HttpOrigin, http.options(url, is_confined)
        elif url.startswith(("s3://", "s3a://")):
            # Cloudflare R2 refuses an upload unless its parts, but for the last, are of one size.
            origin, options = S3Origin, {"fixed_upload_size": True}
        self.fs, base = fsspec.url_to_fs(
            url, skip_instance_cache=True, use_listings_cache=False, **options
        )
        self._origin = origin(self.fs)
        self._base: str = base.rstrip("/")
        self._conditional: bool | None = None  # found out at the first lock

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[Source]:
        full = self._full(path)
        key = self.fs.unstrip_protocol(full)
        file = RemoteFile(self._origin, full, key, self.cache, self._retried, self._count)
        with contextlib.closing(file):
            try:
                yield file
            except BaseException as error:
                self.cache.remove(key)  # its blocks may be damaged, or of another version
                if isinstance(error, CorruptFileError):
                    file.check_unchanged()  # which would be the better explanation
                raise
            file.check_unchanged()

    @contextlib.contextmanager
    def create(self, path: str, *, is_private: bool = False) -> Iterator[BinaryIO]:
        if self._is_http:
            raise UnsupportedError("files can be read over HTTP, but not written")
        full = self._full(path)
        if not self.fs.async_impl:  # those are object stores, where this would make a bucket
            self.fs.makedirs(posixpath.dirname(full), exist_ok=True)
        file = self.fs.open(full, "wb", autocommit=False)
        try:
            yield file
            file.close()
            last_check.get()()
            file.commit()
        except BaseException as error:
            with contextlib.suppress(Exception):
                file.discard()
            with contextlib.suppress(Exception):
                file.closed = True  # or its finalizer would upload the rest
            if isinstance(error, Exception) and not isinstance(error, FarhandError):
                raise FileError(describe(error)) from None
            raise
        finally:
            self.cache.remove(self.fs.unstrip_protocol(full))

    def names(self, folder: str) -> list[str]:
        paths = self._retried(functools.partial(self.fs.ls, self._full(folder), detail=False))
        return [posixpath.basename(path.rstrip("/")) for path in paths]

    def remove(self, path: str) -> None:
        self._retried(functools.partial(self.fs.rm_file, self._full(path)))
        self.cache.remove(self.fs.unstrip_protocol(self._full(path)))

    def remove_folder(self, path: str) -> None:
        for file in self._retried(functools.partial(self.fs.find, self._full(path))):
            self._retried(functools.partial(self.fs.rm_file, file))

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
            condition = {"IfMatch": self._retried(functools.partial(self.fs.info, full))["ETag"]}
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
            if status(error.__cause__) in _UNKNOWN_HEADER:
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
            if status(cause) in _UNMET_CONDITION:
                return False
            raise FileError(describe(cause)) from cause
        return True

    def _full(self, path: str) -> str:
        # Quoted, so that a server can't read "%2e%2e", "?" or "#" as more than a part of a name.
        return f"{self._base}/{urllib.parse.quote(path) if self._quotes else path}{self._query}"

    def _count(self, nbytes: int) -> None:
        self.bytes_read += nbytes  # with no call in it, no other thread comes between
