"""Which module `__array_namespace__` gives to a library that needs more than the standard's."""

from __future__ import annotations

from types import FrameType, ModuleType
from typing import Any

import numpy as np

from farhand._base import late

_SCIPY_HELPERS = ("scipy._lib.", "scipy._external.", "array_api_compat.")


def namespace_for(tensor: Any, caller: FrameType) -> ModuleType:
    module = caller.f_globals.get("__name__", "")
    if module.startswith("xarray."):  # which calls what it gets with NumPy's names and options
        return late.xp.numpy
    if module.startswith(_SCIPY_HELPERS) and tensor.ndim > 1 and _drops_nan_policy(caller):
        return np
    return late.xp


def _drops_nan_policy(frame: FrameType | None) -> bool:
    """SciPy's statistics ignore `nan_policy` along an axis, for any array but NumPy's."""
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_SCIPY_HELPERS):
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "axis_nan_policy_wrapper":
        return False
    names = frame.f_locals
    options = names.get("kwds", {})
    has_axis = options.get("axis", names.get("default_axis")) is not None
    return has_axis and options.get("nan_policy", "propagate") != "propagate"
