"""State in one SQLite file, for one coordinator at a time."""

from __future__ import annotations

import asyncio
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from farhand_coordination.machines.instructions import Save, Write
from farhand_coordination.stores import FORMAT_VERSION, Store, check_format
from farhand_core.errors import FailedPreconditionError

T = TypeVar("T")

FILE_NAME = "coordinator.sqlite3"

_APPLICATION_ID = int.from_bytes(b"FHco")
# Time for a coordinator that was just killed or stopped to let go of the file.
_LOCK_WAIT_SECONDS = 2.0


class SqliteStore(Store):
    _database: sqlite3.Connection
    _format: int

    def __init__(self, state_dir: str) -> None:
        self._path = Path(state_dir).expanduser() / FILE_NAME
        # Waiting for the disk happens off the event loop, so that the next group can gather.
        self._thread = ThreadPoolExecutor(1, "farhand-sqlite")

    async def open(self) -> None:
        await self._run(self._open)

    async def lead(self) -> dict[str, bytes]:
        return await self._run(lambda: dict(self._database.execute("SELECT * FROM records")))

    async def commit(self, saves: Sequence[Save]) -> None:
        if saves:
            await self._run(lambda: self._commit(saves))

    async def aclose(self) -> None:
        await self._run(self._close)
        self._thread.shutdown()

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except (sqlite3.Error, OSError) as error:
            in_use = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            reason = "another coordinator is using it" if in_use else error
            raise FailedPreconditionError(
                f"can't keep state in {self._path}: {reason}. --state-dir chooses the folder"
            ) from None

    def _open(self) -> None:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self._path.exists():
            self._path.touch(mode=0o600)
        database = self._database = sqlite3.connect(self._path, timeout=_LOCK_WAIT_SECONDS)
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        with database:
            database.execute("BEGIN EXCLUSIVE")
            if database.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
                database.execute(
                    "CREATE TABLE records (key TEXT PRIMARY KEY, record BLOB NOT NULL)"
                )
                database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        if database.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
            raise sqlite3.DatabaseError("the file belongs to some other program")
        (self._format,) = database.execute("PRAGMA user_version").fetchone()
        check_format(str(self._format), str(self._path))
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = FULL")
        database.execute("PRAGMA fullfsync = ON")  # or macOS leaves a commit in the drive's cache

    def _commit(self, saves: Sequence[Save]) -> None:
        if self._format != FORMAT_VERSION:  # not before, so that damaged state is left alone
            self._database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            self._format = FORMAT_VERSION
        with self._database as database:
            for save in saves:
                for change in save.changes:
                    if isinstance(change, Write):
                        database.execute("REPLACE INTO records VALUES (?, ?)", change)
                    else:
                        database.execute("DELETE FROM records WHERE key >= ? AND key < ?", change)

    def _close(self) -> None:
        if hasattr(self, "_database"):
            self._database.close()
