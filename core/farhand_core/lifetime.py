"""When a daemon stops: on a signal, or when the process that launched it is gone."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable


def on_stop_signal(stop: Callable[[], None]) -> None:
    """Calls `stop`, on the main thread, for SIGTERM and SIGINT."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop())


def end_with_parent() -> None:
    """Sends this process SIGTERM once its standard input, a pipe from its parent, closes."""

    def watch() -> None:
        while os.read(sys.stdin.fileno(), 4096):
            pass
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="farhand-lifeline", daemon=True).start()
