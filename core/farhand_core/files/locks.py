"""A lock on a folder, for storage that has none but lists a file as soon as it is written.

Whoever wants it writes a flag, and then lists the folder. Of two that overlap, at least one sees
the other's flag, takes its own away and tries again.
"""

from __future__ import annotations

import contextlib
import posixpath
import random
import re
import secrets
import time
from collections.abc import Iterator

from farhand_core.errors import FileError
from farhand_core.files.roots import Root

_FLAG = re.compile(r"\.farhand-lock-[0-9a-f]{16}")

# A flag that stays for this long is taken for a dead process's. No two clocks are compared.
_STALE_SECONDS = 30.0
_WAIT_SECONDS = 120.0
_LONGEST_PAUSE = 0.5


@contextlib.contextmanager
def flagged(root: Root, folder: str) -> Iterator[None]:
    """Does the work of `Root.locked`."""
    first_seen: dict[str, float] = {}
    deadline = time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < deadline:
        # Each attempt has a name of its own, so that a rival who is waiting never looks stale.
        own = f".farhand-lock-{secrets.token_hex(8)}"
        flag = posixpath.join(folder, own)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(_withdraw, root, flag)
            with root.create(flag) as file:
                file.write(b"A Farhand program is changing this folder's checkpoints.\n")
            rivals = set(filter(_FLAG.fullmatch, root.names(folder))) - {own}
            if not rivals:
                yield
                return
        now = time.monotonic()
        for rival in rivals:
            if now - first_seen.setdefault(rival, now) > _STALE_SECONDS:
                with contextlib.suppress(FileNotFoundError):
                    root.remove(posixpath.join(folder, rival))
        time.sleep(random.uniform(0, _LONGEST_PAUSE))
    raise FileError(f"other programs have kept its folder locked for {_WAIT_SECONDS:g} s")


def _withdraw(root: Root, flag: str) -> None:
    with contextlib.suppress(OSError):  # a flag that is left behind goes stale
        root.remove(flag)
