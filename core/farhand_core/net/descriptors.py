"""Running out of file descriptors, which otherwise looks like a peer that doesn't answer."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import socket
import threading
import time

_WORDS = os.strerror(errno.EMFILE)
_WANTED = 65_536
_SPARE = 8  # so that callers can still connect, and be told why they are refused
_LOOK_SECONDS = 1.0


def is_shortage(problem: object) -> bool:
    """Tells whether an error, or its text, comes from a lack of descriptors."""
    return _WORDS in str(problem)


def shortage() -> str:
    """Returns the words for this process's lack, which may be read in another."""
    return (
        f"{_WORDS}: process {os.getpid()} on {socket.gethostname()} has run out of file "
        "descriptors. Raise its limit, as with `ulimit -n`"
    )


def are_scarce() -> bool:
    """Tells whether this process has only a few left, or none."""
    with contextlib.ExitStack() as opened:
        try:
            for _ in range(_SPARE):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            return is_shortage(error)
    return False


def look_after(log: logging.Logger) -> None:
    """Gives a daemon as many as it may have, and logs each time that it runs out of them.

    Every connection takes one, and the usual soft limit is 1,024. Past the limit, gRPC leaves
    callers waiting and says nothing.
    """
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

    def watch() -> None:
        were_scarce = False
        while True:
            time.sleep(_LOOK_SECONDS)
            if (scarce := are_scarce()) and not were_scarce:
                log.warning("new connections will fail. %s", shortage())
            were_scarce = scarce

    threading.Thread(target=watch, name="farhand-descriptors", daemon=True).start()
