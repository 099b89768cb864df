"""`profile`. The rest of this package is imported only when it is called."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from farhand_core.errors import FailedPreconditionError

if TYPE_CHECKING:
    from farhand._profiling.summary import Profile

_only_one = threading.Lock()


@contextlib.contextmanager
def profile(path: str | os.PathLike[str] | None = None) -> Iterator[Profile]:
    """Times what this process, and the workers on its behalf, do within a `with` block.

    It waits for queued work on the way in and on the way out. The block's value then prints as
    a table of the costliest ops, and of the lines that waited.

    Args:
        path: Where to write a timeline, which Perfetto and chrome://tracing can open.
    """
    from farhand._profiling import trace
    from farhand._profiling.recording import Recording
    from farhand._profiling.summary import Profile

    destination = None if path is None else trace.check_path(path)
    summary, recording = Profile(), Recording()
    if not _only_one.acquire(blocking=False):
        raise FailedPreconditionError("a profile is on already, and covers all threads")
    try:
        with recording:
            yield summary
    finally:  # a run that fails, or is interrupted for being slow, is worth a look too
        _only_one.release()
        summary._fill(recording)
        if destination is not None:
            trace.write(destination, recording)
