"""Writing a file so that it appears whole or not at all, and outlasts a power cut.

The bytes go to a draft beside the file, which takes the file's name once they are on the disk.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import os
import secrets
import stat
import sys
from collections.abc import Callable, Iterator
from typing import BinaryIO

_ACL = "system.posix_acl_access"
_RENAME_EXCHANGE = 2

last_check: contextvars.ContextVar[Callable[[], object]]
last_check = contextvars.ContextVar("farhand_last_check", default=bool)
"""Is called just before a whole file takes its name, and may raise to prevent that."""


@contextlib.contextmanager
def whole_file(
    path: str | os.PathLike[str], *, mode: int = 0o666, replace: bool = True
) -> Iterator[BinaryIO]:
    """Gives a file that appears at `path` if the `with` block succeeds, and else leaves no trace.

    It keeps the permissions of the file that it replaces. As with `open`, a link is followed, and
    a device or a pipe is written to.

    Args:
        mode: The permissions of a new file, before the umask.
        replace: If false, a file that is there by the end stays, and `FileExistsError` is raised.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as stream:
            yield stream
        return
    real = os.path.realpath(path)
    with whole_file_in(None, real, mode=mode, replace=replace) as file:
        yield file


@contextlib.contextmanager
def whole_file_in(
    folder: int | None, path: str, *, mode: int = 0o666, replace: bool = True, token: str = ""
) -> Iterator[BinaryIO]:
    """Like `whole_file`, for a path from an open folder. It follows no link at its end.

    With a `token`, it goes on with the draft that `open_draft` has begun.
    """
    parent, name = os.path.split(path)
    draft = os.path.join(parent, draft_name(name, token or secrets.token_hex(4)))
    old = _status(folder, path)
    # Whoever opens the draft while it is more public than the old file can go on reading it.
    opener = functools.partial(_open, mode=mode if old is None else 0o600, folder=folder)
    try:
        with open(draft, "r+b" if token else "xb", opener=opener) as file:
            yield file
            file.flush()
            if old := _status(folder, path) or old:
                _inherit(file.fileno(), old, _acl(folder, path))
            sync(file.fileno())
        last_check.get()()
        (os.replace if replace else os.link)(draft, path, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft, dir_fd=folder)
    sync_folder(folder, parent)


def draft_name(name: str, token: str) -> str:
    return f".{name[:50]}.{token}.tmp"


def open_draft(folder: int, name: str, token: str, *, is_new: bool) -> BinaryIO:
    """Opens a draft that several processes write. NFS then sends only what each has written.

    One that `is_new` may be there already, if the worker that began it was lost.
    """
    mode = 0o600 if _status(folder, name) else 0o666
    flags = os.O_WRONLY | (os.O_CREAT if is_new else 0)
    return open(_open(draft_name(name, token), flags, mode, folder), "wb")


def exchange(origin: int, draft: str, folder: int, name: str) -> None:
    """Renames a draft folder. One that is in its way leaves it its mode, and takes its name."""
    places = {"src_dir_fd": origin, "dst_dir_fd": folder}
    if not os.access(name, os.F_OK, dir_fd=folder):
        os.rename(draft, name, **places)
        return
    with contextlib.suppress(OSError):
        os.chmod(draft, stat.S_IMODE(os.stat(name, dir_fd=folder).st_mode), dir_fd=origin)
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if swap and not swap(origin, os.fsencode(draft), folder, os.fsencode(name), _RENAME_EXCHANGE):
        return
    # Where no one call does it, as on NFS, the name leads nowhere for a moment.
    os.rename(name, aside := f"{draft}.old", src_dir_fd=folder, dst_dir_fd=origin)
    try:
        os.rename(draft, name, **places)
    except OSError:
        os.rename(aside, name, **places)
        raise
    os.rename(aside, draft, src_dir_fd=origin, dst_dir_fd=origin)


def sync(descriptor: int) -> None:
    """Waits until what was written to a file is on the disk."""
    if sys.platform == "darwin":  # where `fsync` leaves it in the drive's cache
        import fcntl

        with contextlib.suppress(OSError):  # network file systems have no such call
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_folder(folder: int | None, path: str = "") -> None:
    """Makes a folder's new entries outlast a power cut, on the file systems that can."""
    with contextlib.suppress(OSError), readable(folder, path) as descriptor:
        sync(descriptor)


@contextlib.contextmanager
def readable(folder: int | None, path: str = "") -> Iterator[int]:
    descriptor = os.open(path or ".", os.O_RDONLY, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _open(path: str, flags: int, mode: int, folder: int | None) -> int:
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), mode, dir_fd=folder)


def _status(folder: int | None, path: str) -> os.stat_result | None:
    """Returns the status of the regular file at `path`, if there is one."""
    try:
        status = os.stat(path, dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def _acl(folder: int | None, path: str) -> bytes | None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            full = path if folder is None else f"/proc/self/fd/{folder}/{path}"
            return os.getxattr(full, _ACL, follow_symlinks=False)
    return None


def _inherit(draft: int, old: os.stat_result, acl: bytes | None) -> None:
    """Lets the same people use a draft as could use the old file, and in no case more."""
    if sys.platform == "win32":  # where a file has no mode, and its folder decides
        return
    for owner in (old.st_uid, -1):  # only root may give a file away
        with contextlib.suppress(OSError):
            os.fchown(draft, owner, old.st_gid)
            break
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if acl is None:
                os.removexattr(draft, _ACL)  # which it may have from its folder
            else:
                os.setxattr(draft, _ACL, acl)
    mode = stat.S_IMODE(old.st_mode)
    if os.fstat(draft).st_gid != old.st_gid:  # this group gets only what everyone had
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with contextlib.suppress(OSError):  # FAT and some mounted buckets have no modes
        os.fchmod(draft, mode)
