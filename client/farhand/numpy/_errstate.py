"""NumPy's settings for floating-point errors, extended to tensors where a program asks for that."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand._array.float_errors import KINDS, CheckedInTrace, watch_for, watched
from farhand._runtime.scope import Block, Scope
from farhand._runtime.tracing import current_trace


class _Unasked(str):
    """One of NumPy's settings that tensors don't follow. Putting it back leaves that so."""


def _kinds_after(modes: dict[str, Any]) -> set[str]:
    asked = {kind: modes.get(kind) or modes.get("all") for kind in KINDS}
    kept = {kind for kind in watched() if asked[kind] is None}
    added = {kind for kind, mode in asked.items() if type(mode) is str and mode != "ignore"}
    if added and current_trace():
        raise CheckedInTrace("a graph can't hold an errstate that reports; put it around the call")
    return kept | added


def geterr() -> dict[str, str]:
    """NumPy's `geterr`."""
    modes: Any = np.geterr()
    return {kind: mode if kind in watched() else _Unasked(mode) for kind, mode in modes.items()}


def seterr(
    all: Any = None, divide: Any = None, over: Any = None, under: Any = None, invalid: Any = None
) -> dict[str, str]:
    """NumPy's `seterr`, which tensors follow too. See `errstate`."""
    old, modes = geterr(), {"all": all, "divide": divide, "over": over, "invalid": invalid}
    with np.errstate(under=under, **modes):  # which refuses a mode that there isn't
        watch_for(_kinds_after(modes))
    np.seterr(under=under, **modes)
    return old


class errstate(Block):
    """NumPy's `errstate`, which tensors follow too. It is a `with` block or a decorator.

    While `divide`, `over` or `invalid` is set to anything but "ignore", each op waits and is
    checked. So are the ops of backward passes, and a traced function runs eagerly.
    """

    def __init__(self, **modes: Any) -> None:
        self._modes = modes
        self._undo = contextlib.ExitStack()

    def _begin(self, scope: Scope) -> None:
        self._undo.enter_context(np.errstate(**self._modes))
        self._undo.callback(watch_for, watched())
        watch_for(_kinds_after(self._modes))

    def _end(self) -> None:
        self._undo.close()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with errstate(**self._modes):
                return function(*args, **kwargs)

        return call
