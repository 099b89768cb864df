"""Who is asking: the user's own line, and the installed libraries between it and Farhand."""

from __future__ import annotations

import sys
from types import FrameType
from typing import NamedTuple

from farhand._base.call_sites import is_installed, is_own


class Callers(NamedTuple):
    """The stack, as far as the user's code, or to the nearest library's if there is none.

    Attributes:
        level: The `stacklevel` of `line`, for the function that asked.
        functions: The full names of the libraries' functions on the way, outermost first.
    """

    line: tuple[str, int]
    level: int
    functions: list[str]


def callers() -> Callers:
    frame: FrameType | None = sys._getframe(1)
    level, nearest = 1, None
    functions: list[str] = []
    while frame is not None:
        if not is_own(code := frame.f_code):
            line = code.co_filename, frame.f_lineno
            if not is_installed(code.co_filename):
                return Callers(line, level, functions[::-1])
            functions.append(f"{frame.f_globals.get('__name__')}.{code.co_qualname}")
            nearest = nearest or Callers(line, level, functions[:])
        frame, level = frame.f_back, level + 1
    return nearest or Callers(("", 0), 1, [])
