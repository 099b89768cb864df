"""NumPy's `lib`. What takes no arrays is NumPy's own."""

from typing import Any

import numpy as np

from farhand.numpy.lib import scimath, stride_tricks

__all__ = ["scimath", "stride_tricks"]


def __getattr__(name: str) -> Any:
    if name not in np.lib.__all__:
        raise AttributeError(f"module 'farhand.numpy.lib' has no attribute {name!r}")
    return getattr(np.lib, name)
