"""A data root on this machine's file system."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import PurePath
from typing import BinaryIO

from farhand_core.errors import CorruptFileError, FileError, InvalidArgumentError
from farhand_core.files.drafts import (
    draft_name,
    exchange,
    open_draft,
    readable,
    sync_folder,
    whole_file_in,
)
from farhand_core.files.roots import Root, Source, changed, outside

# With O_PATH, passing through a folder needs no right to list it.
_PASS_THROUGH = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY
_MAX_READ = 1 << 30
_LOCK_SECONDS = 1
_LOCK_PAUSE = 0.01


class Folder(Root):
    """Follows a link only if it ends inside the folder."""

    has_drafts = True

    def __init__(self, path: str) -> None:
        self._path = PurePath(os.path.realpath(os.path.expanduser(path)))
        if not os.path.isdir(self._path):
            raise InvalidArgumentError(f"the --data-root {path!r} is not a folder")

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[Source]:
        with self._beside(path) as (folder, name):
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        try:
            file = _File(descriptor, self)
            yield file
            file.check_unchanged()
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def create(self, path: str, *, is_private: bool = False) -> Iterator[BinaryIO]:
        with (
            self._beside(path, create=True) as (folder, name),
            whole_file_in(folder, name, mode=0o600 if is_private else 0o666) as file,
        ):
            yield file

    def draft(self, path: str, token: str, *, is_new: bool = False) -> BinaryIO:
        with self._beside(path, create=is_new) as (folder, name):
            return open_draft(folder, name, token, is_new=is_new)

    @contextlib.contextmanager
    def finish(self, path: str, token: str) -> Iterator[BinaryIO]:
        with self._beside(path) as (folder, name), whole_file_in(folder, name, token=token) as file:
            yield file

    def discard(self, path: str, token: str) -> None:
        with self._beside(path) as (folder, name):
            os.unlink(draft_name(name, token), dir_fd=folder)

    def exchange(self, draft: str, path: str) -> None:
        with self._beside(path) as (folder, name), self._beside(draft) as (origin, own):
            exchange(origin, own, folder, name)
            sync_folder(folder)
            shutil.rmtree(own, ignore_errors=True, dir_fd=origin)

    def remove_folder(self, path: str) -> None:
        parent, name = os.path.split(path)
        with self._entered(self._resolve(parent)) as folder:
            shutil.rmtree(name, dir_fd=folder)

    def names(self, folder: str) -> list[str]:
        with self._entered(self._resolve(folder)) as entered, readable(entered) as descriptor:
            return os.listdir(descriptor)

    def remove(self, path: str) -> None:
        parent, name = os.path.split(path)
        with self._entered(self._resolve(parent)) as folder:
            os.unlink(name, dir_fd=folder)

    @contextlib.contextmanager
    def locked(self, folder: str) -> Iterator[None]:
        steps = self._resolve(folder)
        with self._entered(steps, create=True) as entered, readable(entered) as descriptor:
            _lock(descriptor)
            try:
                yield
            finally:  # closing would not do, if the process has forked meanwhile
                with contextlib.suppress(OSError):
                    fcntl.flock(descriptor, fcntl.LOCK_UN)

    @contextlib.contextmanager
    def _beside(self, path: str, *, create: bool = False) -> Iterator[tuple[int, str]]:
        """Gives the folder of a file, and its name there."""
        *folders, name = self._resolve(path) or ["."]
        with self._entered(folders, create=create) as folder:
            yield folder, name

    def _resolve(self, path: str) -> list[str]:
        """Returns the steps from the root to `path`, none of which is a link."""
        real = PurePath(os.path.realpath(self._path / path))
        if not real.is_relative_to(self._path):
            raise outside("a link leads out of it")
        return list(real.relative_to(self._path).parts)

    @contextlib.contextmanager
    def _entered(self, folders: list[str], *, create: bool = False) -> Iterator[int]:
        """Walks down without following links, in case one has appeared since `_resolve`."""
        current = os.open(self._path, _PASS_THROUGH)
        try:
            for name in folders:
                if create and not os.access(name, os.F_OK, dir_fd=current):
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(name, dir_fd=current)
                    sync_folder(current)
                parent = current
                current = os.open(name, _PASS_THROUGH | os.O_NOFOLLOW, dir_fd=parent)
                os.close(parent)
            yield current
        finally:
            os.close(current)


class _File(Source):
    def __init__(self, descriptor: int, root: Root) -> None:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise FileError("it is not a regular file")
        self.size = status.st_size
        self._written_at = status.st_mtime_ns
        self.stamp = hash((status.st_ino, status.st_size, status.st_mtime_ns))
        self._descriptor = descriptor
        self._root = root

    def check_unchanged(self) -> None:
        """Raises if it was overwritten meanwhile, as `numpy.save` does it."""
        status = os.fstat(self._descriptor)
        if (status.st_size, status.st_mtime_ns) != (self.size, self._written_at):
            raise changed()

    def read_into(self, offset: int, target: memoryview) -> None:
        while target:
            count = os.preadv(self._descriptor, [target[:_MAX_READ]], offset)
            if not count:
                raise CorruptFileError(f"it is cut short at byte {offset}")
            self._root.bytes_read += count
            offset, target = offset + count, target[count:]


def _lock(descriptor: int) -> None:
    """Waits a moment for a lock, and then does without, since its holder may be frozen."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            time.sleep(_LOCK_PAUSE)
        except OSError:  # this file system has no locks
            return
