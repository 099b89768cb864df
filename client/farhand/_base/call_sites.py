"""The user's calling line, noted for every op as one integer and spelled out only for an error."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import sysconfig
import threading
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

import farhand_coordination
import farhand_core

_CLIENT = os.path.dirname(os.path.dirname(__file__))
_PACKAGES = _CLIENT, *farhand_core.__path__, *farhand_coordination.__path__
_OWN_FOLDERS = tuple(folder + os.sep for folder in _PACKAGES)
_PACKAGE_FOLDERS = tuple(f"{os.sep}{name}-packages{os.sep}" for name in ("site", "dist"))
_OFFSET_BITS = 24
_MAX_CODES = 65_536
_AS_IF = -1  # in place of a base, for the code of `as_if_at`

# A site is a code object's base plus an offset into its bytecode. Farhand's own code has base 0,
# and so has a library's, whose real base is in `_library_bases`.
# Hashing a code object is slow, hence ids; `_codes` keeps those ids from being reused.
_bases: dict[int, int] = {}
_library_bases: dict[int, int] = {}
_codes: dict[int, CodeType] = {}
_numbers = itertools.count(1)

on_behalf_of = ContextVar("farhand_site", default=0)
"""For a thread of Farhand's own, whose stack has no line of the user's: the site that it serves."""


def call_site(skip: int) -> int:
    """Returns the nearest site of the user's. The first `skip` callers are known to be Farhand."""
    frame: Any = sys._getframe(skip + 1)
    while True:
        try:
            while not (base := _bases[id(frame.f_code)]):
                frame = frame.f_back
            site: int = frame.f_locals["site"] if base == _AS_IF else base + frame.f_lasti
            return site
        except KeyError:
            _learn(frame.f_code)
        except AttributeError:  # the stack has run out
            return on_behalf_of.get() or _library_site()


def as_if_at(site: int, work: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `work(*arguments)`, whose ops are charged to `site` in place of the caller's line."""
    return work(*arguments)


_bases[id(as_if_at.__code__)] = _AS_IF


def _library_site() -> int:
    """Returns the nearest site outside Farhand, for a program that is all installed."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if base := _library_bases.get(id(frame.f_code)):
            return base + frame.f_lasti
        frame = frame.f_back
    return 0


def describe(site: int) -> str | None:
    """Returns `file:line` for a site, unless it has been forgotten."""
    number, offset = divmod(site, 1 << _OFFSET_BITS)
    code = _codes.get(number)
    if code is None:
        return None
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return f"{code.co_filename}:{line or code.co_firstlineno}"


def called_at(site: int) -> str:
    """Returns what follows an op's name in an error, which is nothing for a forgotten site."""
    return f", called at {line}" if (line := describe(site)) else ""


def stack_level() -> int:
    """Returns the `stacklevel` with which the caller's warning points at the user's line."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and is_own(frame.f_code):
        frame, level = frame.f_back, level + 1
    return level


def is_own(code: CodeType) -> bool:
    return code.co_filename.startswith(_OWN_FOLDERS) or code.co_filename == threading.__file__


def is_installed(path: str) -> bool:
    """Tells whether a file came with Python or with a package, and so is not the user's."""
    return path.startswith(_pythons_own()) or any(x in path for x in _PACKAGE_FOLDERS)


@functools.cache
def _pythons_own() -> tuple[str, ...]:
    return "<frozen ", *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "scripts"))


def _learn(code: CodeType) -> None:
    number = next(_numbers)
    _codes[number] = code
    base = 0 if is_own(code) else number << _OFFSET_BITS
    if base and is_installed(code.co_filename):
        base, _library_bases[id(code)] = 0, base
    _bases[id(code)] = base
    if (oldest := _codes.pop(number - _MAX_CODES, None)) is not None:
        _bases.pop(id(oldest), None)
        _library_bases.pop(id(oldest), None)
