"""Loading the modules that register custom ops."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from functools import partial

from farhand_core.errors import FailedPreconditionError

ENTRY_POINT_GROUP = "farhand.plugins"


def load_plugins(modules: Sequence[str]) -> None:
    """Imports `modules`, then whatever installed packages list under `farhand.plugins`.

    A plugin does its work as it is imported, so loading one twice changes nothing.
    """
    from importlib import metadata  # slow to import, and clients seldom need it

    for module in modules:
        _load(repr(module), partial(importlib.import_module, module))
    for entry in metadata.entry_points(group=ENTRY_POINT_GROUP):
        _load(f"{entry.name!r} (the entry point {entry.value})", entry.load)


def _load(description: str, load: Callable[[], object]) -> None:
    try:
        load()
    except (Exception, SystemExit) as error:
        raise FailedPreconditionError(
            f"the plugin {description} failed to load: {type(error).__name__}: {error}"
        ) from error
