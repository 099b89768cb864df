"""Runs a NumPy call that Farhand has no counterpart for, on fetched values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from farhand._fetch import fetch
from farhand._tensor import Tensor
from farhand._trees import leaves, map_leaves


def on_host(
    function: Callable[..., Any], args: Any, kwargs: dict[str, Any], written: Any = ()
) -> Any:
    """Calls `function` with arrays for tensors, and stores back those among `written` and `out=`.

    The other arrays are read-only, so a write that would be lost raises instead.
    """
    given = leaves((args, kwargs))
    tensors = {id(leaf): leaf for leaf in given if isinstance(leaf, Tensor)}
    arrays = fetch(tensors)
    targets = {id(leaf) for leaf in leaves((written, kwargs.get("out")))} & tensors.keys()
    for key, array in arrays.items():
        array.flags.writeable = key in targets
    args, kwargs = map_leaves(lambda leaf: arrays.get(id(leaf), leaf), (args, kwargs))
    result = function(*args, **kwargs)
    for key in targets:
        tensors[key][...] = arrays[key]
    originals = {id(arrays[key]): tensors[key] for key in targets}
    if type(result) is tuple:
        return tuple(originals.get(id(item), item) for item in result)
    return originals.get(id(result), result) if isinstance(result, np.ndarray) else result
