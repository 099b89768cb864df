"""Loading the modules that register custom ops, and running users' kernels."""

from __future__ import annotations

import importlib
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from farhand_core.errors import FailedPreconditionError, InternalError, translate

ENTRY_POINT_GROUP = "farhand.plugins"

_MAX_TRACEBACK = 6000  # characters, which a failure has room for

sends_tracebacks = False
"""A worker sets this. In a client, an error has its cause."""


def load_plugins(modules: Sequence[str]) -> None:
    """Imports `modules`, then whatever installed packages list under `farhand.plugins`.

    A plugin does its work as it is imported, so loading one twice changes nothing.
    """
    from importlib import metadata  # slow to import, and clients seldom need it

    for module in modules:
        _load(repr(module), partial(importlib.import_module, module))
    for entry in metadata.entry_points(group=ENTRY_POINT_GROUP):
        _load(f"{entry.name!r} (the entry point {entry.value})", entry.load)


def run_foreign(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a user's code, and has any error of a worker's say where in that code it arose."""
    try:
        return function(*args, **kwargs)
    except BaseException as error:
        if not sends_tracebacks:
            raise
        below = error.__traceback__ and error.__traceback__.tb_next
        lines = "".join(traceback.format_exception(type(error), error, below)).rstrip()
        # Not even `sys.exit` may end the session's thread.
        plain = translate(error) if isinstance(error, Exception) else InternalError(repr(error))
        raise type(plain)(f"{plain}\nOn the worker:\n{lines[-_MAX_TRACEBACK:]}") from None


def _load(description: str, load: Callable[[], object]) -> None:
    try:
        load()
    except (Exception, SystemExit) as error:
        raise FailedPreconditionError(
            f"the plugin {description} failed to load: {type(error).__name__}: {error}"
        ) from error
