"""What a data root offers, and the paths that it takes."""

from __future__ import annotations

import abc
import contextlib
import io
import posixpath
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from farhand_core import errors

_MAX_PATH_LENGTH = 4096


class Source(abc.ABC):
    """Bytes that can be read in any order: an open file, or a part of one.

    Attributes:
        stamp: Differs between the versions of a file in a folder.
    """

    size: int
    stamp = 0

    @abc.abstractmethod
    def read_into(self, offset: int, target: memoryview) -> None:
        """Fills `target`, or raises if the bytes aren't there."""

    def read(self, offset: int, count: int) -> bytes:
        self.check_holds(offset + count)
        target = bytearray(count)
        self.read_into(offset, memoryview(target))
        return bytes(target)

    def check_holds(self, end: int) -> None:
        if end > self.size:
            raise errors.CorruptFileError(
                f"it is cut short: it needs {end} bytes, and has {self.size}"
            )


class SourceFile(io.RawIOBase):
    """A source as the file object that libraries take."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError("a position before the start")  # how zipfile learns that a file is small
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        """Allocates no more than is left, whatever size a damaged file has named."""
        left = max(self._source.size - self._position, 0)
        return super().read(left if size < 0 else min(size, left)) or b""

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")[: max(0, self._source.size - self._position)]
        if target:
            self._source.read_into(self._position, target)
        self._position += len(target)
        return len(target)


class Root(abc.ABC):
    """A folder or a URL, under which paths that have passed `clean` name files.

    Attributes:
        bytes_read: What has come from the disk or the network, so without a cache's hits.
        is_remote: Whether opening a file takes requests to a server.
        has_drafts: Whether several processes can write to one file, with `draft`.
        has_listings: Whether `names` can be trusted, which over HTTP it can't.
    """

    bytes_read = 0
    is_remote = False
    has_drafts = False
    has_listings = True

    @abc.abstractmethod
    def open(self, path: str) -> contextlib.AbstractContextManager[Source]: ...

    @abc.abstractmethod
    def create(
        self, path: str, *, is_private: bool = False
    ) -> contextlib.AbstractContextManager[BinaryIO]:
        """Writes a file that appears whole if the `with` block succeeds, and else not at all."""

    @abc.abstractmethod
    def names(self, folder: str) -> list[str]:
        """Returns the names of what is in a folder."""

    @abc.abstractmethod
    def remove(self, path: str) -> None: ...

    @abc.abstractmethod
    def locked(self, folder: str) -> contextlib.AbstractContextManager[None]:
        """Lets those who ask for the same folder take turns. A holder that stalls is passed."""

    def draft(
        self, path: str, token: str, *, is_new: bool = False
    ) -> contextlib.AbstractContextManager[BinaryIO]:
        """Opens for writing what is to become `path`."""
        raise NotImplementedError

    def finish(self, path: str, token: str) -> contextlib.AbstractContextManager[BinaryIO]:
        """Like `create`, but the file starts as that draft, and can be read."""
        raise NotImplementedError

    def discard(self, path: str, token: str) -> None:
        raise NotImplementedError

    def exchange(self, draft: str, path: str) -> None:
        """Gives a folder the name of another beside it. Whatever had that name is gone."""
        raise NotImplementedError

    @abc.abstractmethod
    def remove_folder(self, path: str) -> None: ...

    def has_conditional_writes(self) -> bool:
        return False

    def replace(self, path: str, make: Callable[[], bytes]) -> bool:
        """Writes the bytes that `make` returns, or returns false if someone came between.

        They do that by removing the file's draft, or with conditional writes by changing the file.
        """
        try:
            with self.create(path) as file:
                file.write(make())
        except errors.FarhandError:
            raise
        except FileNotFoundError:
            return False
        return True

    def has(self, path: str) -> bool:
        try:
            with self.open(path):
                return True
        except FileNotFoundError:
            return False


def clean(path: str) -> str:
    """Returns `path` in its plain form, if it can only name something under a root."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if path.startswith("/") or "://" in path or ".." in parts:
        raise outside("a path is relative to it, and has no '..' and no URL")
    if path.startswith("~") and "/" in path:
        raise outside(
            "a path is relative to it, and '~' leads to no home folder. "
            "For a folder of that very name, start with './'"
        )
    if "\\" in path or "\0" in path or len(path) > _MAX_PATH_LENGTH:
        raise errors.InvalidArgumentError(
            f"a path has at most {_MAX_PATH_LENGTH} characters, and no backslash or NUL"
        )
    return "/".join(parts)


def is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def split_query(location: str) -> tuple[str, str]:
    """Returns a path or URL without its query, which only HTTP has, and that with its '?'."""
    if not is_http(location):
        return location, ""
    plain, mark, query = location.partition("#")[0].partition("?")
    return plain, mark + query


def joined(folder: str, name: str) -> str:
    """Returns the path or URL of a file in a folder."""
    plain, query = split_query(folder)
    return posixpath.join(plain, name) + query


def suffix_of(path: str) -> str:
    return posixpath.splitext(split_query(path)[0].rstrip("/"))[1].lower()


def changed() -> errors.FileError:
    return errors.FileError("it changed while it was being read")


def outside(why: str) -> errors.InvalidArgumentError:
    return errors.InvalidArgumentError(f"it is outside the worker's --data-root: {why}")


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Puts `path` in whatever error the block raises. Where the root is stays the worker's own."""
    try:
        yield
    except errors.FarhandError as error:
        raise errors.translate(error, repr(path)) from None
    except FileNotFoundError:
        raise errors.MissingFileError(f"{path!r}: there is no such file") from None
    except OSError as error:
        raise errors.FileError(f"{path!r}: {error.strerror or error}") from None
    except Exception as error:
        raise errors.translate(error, repr(path)) from error
