"""A progress bar on standard error, for work that turns out to be long."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from queue import SimpleQueue

from farhand._base import background
from farhand_core.errors import FarhandError

_DELAY_SECONDS = 0.5
_REFRESH_SECONDS = 0.2


@contextlib.contextmanager
def showing(label: str, total: int, measure: Callable[[], int]) -> Iterator[None]:
    """Shows `measure()` out of `total` bytes while the block runs, if someone is watching."""
    if not (sys.stderr and sys.stderr.isatty()) or os.environ.get("FARHAND_PROGRESS") == "0":
        yield
        return
    ended: SimpleQueue[None] = SimpleQueue()
    wait = background.start(lambda: _draw(label, total, measure, ended))
    try:
        yield
    finally:
        ended.put(None)
        with contextlib.suppress(Exception):  # a terminal that has gone must not fail the work
            wait()


def _draw(label: str, total: int, measure: Callable[[], int], ended: SimpleQueue[None]) -> None:
    if background.arrives(ended, _DELAY_SECONDS):
        return
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task(label, total=total)
    with bar:
        while not background.arrives(ended, _REFRESH_SECONDS):
            with contextlib.suppress(FarhandError):  # whoever waits for the work will hear of it
                bar.update(task, completed=measure(), refresh=True)
