"""The one place where a call of NumPy's runs in this process, on fetched values."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from farhand._base.trees import is_builtin, leaves, map_leaves
from farhand._runtime.recorder import require_constants
from farhand._tensor.downloads import admit
from farhand._tensor.fetch import fetch
from farhand._tensor.layouts import arranged_like
from farhand._tensor.tensor import Tensor


def in_client(
    function: Callable[..., Any], args: Any, kwargs: dict[str, Any], written: Any = ()
) -> Any:
    """Calls `function` with arrays for tensors, and stores back those among `written`.

    The other arrays are read-only, and so is any view of them that `function` returns, so a write
    that would be lost raises instead.
    """
    given = leaves((args, kwargs), is_builtin)
    tensors = {id(leaf): leaf for leaf in given if isinstance(leaf, Tensor)}
    if tensors and not (getattr(function, "__module__", "") or "").startswith("numpy.testing"):
        admit(tensors.values(), _name(function))
    arrays = {key: arranged_like(tensors[key], array) for key, array in fetch(tensors).items()}
    targets = {id(leaf) for leaf in leaves(written)} & tensors.keys()
    for key in tensors.keys() - targets:
        arrays[key].flags.writeable = False
        if tensors[key]._is_scalar:
            arrays[key] = arrays[key][()]

    def fetched(value: Any) -> Any:
        """A list without tensors stays the same object, since `function` may append to it."""
        if not any(id(leaf) in arrays for leaf in leaves(value, is_builtin)):
            return value
        return map_leaves(lambda leaf: arrays.get(id(leaf), leaf), value, is_builtin)

    result = function(*map(fetched, args), **{name: fetched(x) for name, x in kwargs.items()})
    changed = [arrays[key] for key in targets]
    changed += [leaf for leaf in leaves(written) if isinstance(leaf, np.ndarray)]
    if not all(map(_is_discrete, leaves([result, changed]))):
        require_constants(_name(function), tensors.values())
    for key in targets:
        tensors[key][...] = arrays[key]
    originals = {id(arrays[key]): tensors[key] for key in targets}
    if type(result) is tuple:
        return tuple(originals.get(id(item), item) for item in result)
    return originals.get(id(result), result) if isinstance(result, np.ndarray) else result


def _is_discrete(value: Any) -> bool:
    """Tells whether `value` is known to have no derivative."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuSU"
    return value is None or isinstance(value, int | str | type | np.dtype)


def _name(function: Callable[..., Any]) -> str:
    owner = getattr(function, "__self__", None)
    prefix = "" if owner is None or isinstance(owner, ModuleType) else _label(owner) + "."
    return f"NumPy's {prefix}{_label(function)}".removesuffix(".__call__")


def _label(value: object) -> str:
    return getattr(value, "__name__", type(value).__name__)
