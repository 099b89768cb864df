"""The files that a worker keeps for recovery.

They take none of its memory: the system caches them while it has room. Unlike spill files they
have names, so that another process on this machine can still find them when this one is dead.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import mmap
import os
import secrets
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from farhand_core.dtypes import Array
from farhand_core.errors import FarhandError, NotFoundError, from_proto
from farhand_core.transfer.errands import Route
from farhand_core.transfer.transfers import Transfer
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.hardware.disk import Disk
from farhand_server.transfer.mailbox import Mailbox
from farhand_server.values import Failed

MOURNING_SECONDS = 600.0  # for which the files of a dead process stay
_PULSE_SECONDS = 60.0
_MARGINS = 2  # so that a disk which fills up refuses copies well before it refuses to spill


class Part:
    """A file, which lasts as long as this object."""

    def __init__(self, id: int, path: Path) -> None:
        self.id = id
        self.path = path
        self.nbytes = path.stat().st_size

    def describe(self) -> pb.Part:
        return pb.Part(id=self.id, nbytes=self.nbytes)

    def read(self) -> Array:
        """Returns its bytes, which are read as they are touched."""
        if not self.nbytes:
            return np.empty(0, np.uint8)
        with self.path.open("rb") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


class Vault(Mailbox):
    """One process's parts, in a folder that it keeps locked. Peers read them as exports."""

    def __init__(self, disk: Disk, incarnation: int) -> None:
        super().__init__()
        self._disk = disk
        self._incarnation = incarnation
        self._parts: weakref.WeakValueDictionary[Hashable, Part] = weakref.WeakValueDictionary()
        self._opening = threading.Lock()
        self._folder: Path | None = None
        self._is_sealed = False
        self._lasting: list[Part] = []
        self._badge = "cluster"  # an empty file, which a process leaves behind only if it is killed

    def look_after(self, cluster: str) -> None:
        """Starts to remove what dead processes have left. `cluster` tells this one from others."""
        self._badge = f"cluster.{hashlib.sha256(cluster.encode()).hexdigest()[:32]}"
        threading.Thread(target=self._tend, name="farhand-vault", daemon=True).start()

    def check_room(self, nbytes: int) -> None:
        if nbytes:
            self._disk.check_room(nbytes, _MARGINS)

    def check_share(self, nbytes: int) -> None:
        """Comes before a copy that the stream can do without."""
        self._disk.check_share(nbytes)

    def write(self, pieces: Sequence[Any]) -> Part:
        """Makes a part of some buffers. Raises `OSError` if the disk has no room for it."""
        return self.write_stream(pieces, sum(memoryview(piece).nbytes for piece in pieces))

    def write_stream(self, pieces: Iterable[Any], nbytes: int) -> Part:
        id = -1 - secrets.randbits(62)  # a read of a negative id is not counted as a client's
        with self._draft(id, nbytes) as file:
            file.writelines(pieces)
        return self._adopt(id)

    def gather(
        self, copy: pb.Copy, dial: Callable[[pb.Peer], Route], *, is_spare: bool = False
    ) -> dict[int, Part]:
        """Returns the parts of a copy, having fetched those that were elsewhere."""
        holders = [peer for peer in copy.holders if peer.incarnation != self._incarnation]
        parts = {p.id: self._parts.get(p.id) or self._link(p.id, holders) for p in copy.parts}
        if is_spare and (nbytes := sum(x.nbytes for x in copy.parts if parts[x.id] is None)):
            self.check_share(nbytes)
        reasons = []
        for peer in reversed(holders):  # the later, the likelier to be alive
            if missing := [part for part in copy.parts if parts[part.id] is None]:
                try:
                    with contextlib.closing(dial(peer)) as route:
                        for part in missing:
                            parts[part.id] = self._fetch(part, peer, route)
                except FarhandError as error:
                    reasons.append(str(error))
        if None in parts.values():
            raise NotFoundError(f"every copy of its tensors is gone ({'; '.join(reasons)})")
        return {id: part for id, part in parts.items() if part}

    def leave_note(self, name: str, note: bytes, parts: Sequence[Part]) -> None:
        """Writes a file for a later process on this machine to find, and keeps `parts` for that."""
        part = self.write([note])
        part.path.rename(part.path.with_name(name))
        self._lasting += parts

    def take_notes(self, pattern: str) -> Iterator[tuple[float, bytes]]:
        """Yields other processes' notes, each with its time. No other process then gets them."""
        paths = []
        with contextlib.suppress(OSError):  # there may be no disk to write to
            paths = sorted(self._root().glob(f"*/{pattern}"))
        for path in paths:
            try:
                taken = path.rename(self._path(0))
            except OSError:
                continue
            written, note = taken.stat().st_mtime, taken.read_bytes()
            taken.unlink()
            yield written, note

    def seal(self, *, is_needed: bool) -> None:
        """Prepares for the process to end, leaving its files only if they may be needed."""
        self._is_sealed = True
        if self._folder and not (is_needed and self._parts):
            shutil.rmtree(self._folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            if not is_needed:  # the cluster is ending, so no worker may come to sweep later
                for badge in self._root().glob(f"*/{self._badge}"):
                    _remove_if_dead(badge.parent, 0)
            elif self._folder:
                (self._folder / self._badge).unlink()

    def _find(self, id: Hashable) -> Any:
        if part := self._parts.get(id):
            return part.read()
        return Failed.because(NotFoundError("a worker no longer has its copy"))

    def _link(self, id: int, holders: Sequence[pb.Peer]) -> Part | None:
        """Takes a share in the file of another process on this machine, dead or alive."""
        path = self._path(id)
        for peer in holders:
            with contextlib.suppress(OSError):
                os.link(path.parent.parent / str(peer.incarnation) / path.name, path)
                return self._adopt(id, is_linked=True)
        return None

    def _fetch(self, part: pb.Part, peer: pb.Peer, route: Route) -> Part:
        name = pb.Transfer(incarnation=peer.incarnation, id=part.id)
        size = np.broadcast_to(np.uint8(0), part.nbytes)
        errors: list[OSError] = []

        def consume(offset: int, data: memoryview) -> None:
            try:
                file.write(data)
            except OSError as error:  # which a transfer would take for a broken connection
                errors.append(error)

        with self._draft(part.id, part.nbytes) as file:
            if failure := Transfer(route, name, size, consume).read():
                raise from_proto(failure.error)
            if errors:
                raise errors[0]
        return self._adopt(part.id)

    @contextlib.contextmanager
    def _draft(self, id: int, nbytes: int) -> Iterator[IO[bytes]]:
        """Gives a file that gets the part's name only once it is whole."""
        self.check_room(nbytes)
        path = self._path(id)
        draft = path.with_suffix(f".{secrets.token_hex(4)}")
        try:
            with draft.open("wb") as file:
                yield file
            draft.rename(path)
        finally:
            draft.unlink(missing_ok=True)

    def _adopt(self, id: int, *, is_linked: bool = False) -> Part:
        with self._opening:
            if (part := self._parts.get(id)) is None:
                part = self._parts[id] = Part(id, self._path(id))
                self._disk.copied += (nbytes := 0 if is_linked else part.nbytes)
                weakref.finalize(part, self._remove, part.path, nbytes)
            return part

    def _remove(self, path: Path, nbytes: int) -> None:
        if not self._is_sealed:
            path.unlink(missing_ok=True)
        self._disk.copied -= nbytes

    def _path(self, id: int) -> Path:
        if self._folder is None:
            with self._opening:
                self._folder = self._folder or self._open()
        return self._folder / f"{-id:x}"

    def _root(self, *, create: bool = False) -> Path:
        root = Path(self._disk.folder, f"farhand-copies-{os.getuid()}")
        if create:
            root.mkdir(mode=0o700, exist_ok=True)
        if (status := root.lstat()).st_uid != os.getuid() or status.st_mode & 0o077:
            raise OSError(errno.EACCES, f"{root} is open to other users")
        return root

    def _open(self) -> Path:
        (folder := self._root(create=True) / str(self._incarnation)).mkdir(exist_ok=True)
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)  # until the process ends
        (folder / self._badge).touch()
        return folder

    def _tend(self) -> None:
        """The folder's time is a sign of life, also for machines that can't see its lock."""
        while not self._is_sealed:
            with contextlib.suppress(OSError):
                if self._folder:
                    os.utime(self._folder)
                for folder in list(self._root().iterdir()):
                    _remove_if_dead(folder, MOURNING_SECONDS + _PULSE_SECONDS)
            time.sleep(_PULSE_SECONDS)


def _remove_if_dead(folder: Path, seconds: float) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if time.time() - folder.stat().st_mtime >= seconds:
            shutil.rmtree(folder)
