"""The two questions that a reader asks of a store: which version is there, and what is in it."""

from __future__ import annotations

import io
import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import fsspec.asyn

from farhand_core.errors import FileError
from farhand_core.files.retries import status
from farhand_core.files.roots import changed

# What each kind of store calls the things that are sure to change along with a file's bytes.
_EXACT_MARKS = (
    *("ETag", "etag", "generation", "VersionId", "md5Hash", "blob_id", "xet_hash"),
    *("sha", "content_hash"),
)
# Two versions that are written within one tick of the clock have the same time.
_TIMES = ("LastModified", "last_modified", "mtime", "modify", "created")


@dataclass(frozen=True)
class Version:
    """What a store tells of a file.

    Attributes:
        marks: Names and values of what changes along with the file.
        is_exact: Whether any other bytes would have other marks. It can become so with time.
    """

    size: int | None
    marks: tuple[tuple[str, Any], ...]
    is_exact: bool = field(compare=False)


class Body(Protocol):
    def read(self, count: int, /) -> bytes: ...

    def close(self) -> None: ...


class Reply(NamedTuple):
    """The bytes that were asked for, or at least the first of them, or else the whole file."""

    body: Body
    is_whole: bool


class Origin:
    """Any file system of fsspec's."""

    def __init__(self, fs: Any) -> None:
        self._fs = fs
        self._looking = threading.Lock()

    def look(self, path: str) -> Version:
        info = self._info(path)
        if info.get("type") == "directory":
            raise FileError("it is not a regular file")
        marks = tuple((name, info[name]) for name in (*_EXACT_MARKS, *_TIMES) if info.get(name))
        return Version(info.get("size"), marks, any(map(info.get, _EXACT_MARKS)))

    def get(self, path: str, version: Version, span: range | None) -> Reply:
        """Asks for a span of bytes, or for all. It raises if it sees that `version` has gone."""
        if span is None:
            return Reply(self._fs.open(path, "rb"), is_whole=True)
        data = self._fs.cat_file(path, start=span.start, end=span.stop)
        return Reply(io.BytesIO(data), is_whole=len(span) != len(data) == version.size)

    def _info(self, path: str) -> dict[str, Any]:
        # Hugging Face's keeps listings though it is told not to, and tells less of a file if
        # another thread drops the listing in the middle.
        with self._looking:
            self._fs.invalidate_cache(path)
            return dict(self._fs.info(path))


class S3Origin(Origin):
    """Has the server refuse a request for any other version, which `cat_file` can't."""

    def get(self, path: str, version: Version, span: range | None) -> Reply:
        etag = dict(version.marks).get("ETag")
        if span is None or etag is None:
            return super().get(path, version, span)
        bucket, key, _ = self._fs.split_path(path)
        wanted = {"Range": f"bytes={span.start}-{span.stop - 1}", "IfMatch": etag}

        async def fetch() -> Any:
            reply = await self._fs._call_s3("get_object", Bucket=bucket, Key=key, **wanted)
            try:
                return await reply["Body"].read()
            finally:
                reply["Body"].close()

        try:
            data = fsspec.asyn.sync(self._fs.loop, fetch)
        except OSError as error:
            if status(error) == 412:
                raise changed() from None
            raise
        return Reply(io.BytesIO(data), is_whole=len(span) != len(data) == version.size)

    def _info(self, path: str) -> dict[str, Any]:
        return dict(self._fs.info(path))
