"""Running a kernel on a user's thread without NumPy's floating-point warnings."""

from __future__ import annotations

import contextvars
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

Result = TypeVar("Result")

_call = np.errstate(all="ignore")(operator.call)


def quietly(function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls it in a copy of the context, where Ctrl-C can't leave the user's warnings off."""
    return contextvars.copy_context().run(_call, function, *arguments)
