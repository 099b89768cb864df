"""What Windows lacks. A client does without it, and the rest says that it can't."""

from __future__ import annotations

import os

from farhand_core.errors import UnsupportedError

IS_POSIX = hasattr(os, "register_at_fork")


def require_posix(what: str, instead: str) -> None:
    if not IS_POSIX:
        raise UnsupportedError(f"{what} needs Linux or macOS. On Windows, use WSL, or {instead}")


def require_daemons() -> None:
    require_posix("running a worker or a coordinator", "connect to a cluster on other machines")
