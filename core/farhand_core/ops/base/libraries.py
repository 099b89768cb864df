"""SciPy for kernels. It loads on first use, so neither start-up nor an idle worker pays for it."""

from __future__ import annotations

import functools
import importlib

import numpy as np

from farhand_core.ops.base.registry import Namespace


@functools.cache
def scipy_for(xp: Namespace, module: str) -> Namespace:
    """Returns a module of SciPy, such as "special", or CuPy's version of it for CuPy's arrays."""
    return importlib.import_module(f"scipy.{module}" if xp is np else f"cupyx.scipy.{module}")
