"""NumPy's `testing`, whose assertions are given fetched values."""

from typing import Any

import numpy as np

from farhand.numpy._routing import on_fetched


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module 'farhand.numpy.testing' has no attribute {name!r}")
    theirs = getattr(np.testing, name)
    compares = name.endswith(("equal", "close", "less", "ulp", "compare"))
    return on_fetched(theirs) if compares else theirs
