"""NumPy's functions on tensors. Those listed here run where the tensors are."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np

from farhand import fft, linalg
from farhand._array import creation, manipulation, searching
from farhand._base import late
from farhand._numpy import counterparts, formulas
from farhand._numpy.fallback import on_host
from farhand._tensor.arguments import as_tensors
from farhand._tensor.tensor import Tensor
from farhand_core.dtypes import NotNumbersError, as_dtype

# NumPy's functions that are the `Tensor` methods of the same names.
_METHODS = """
    all any argmax argmin astype cumprod cumsum diagonal max mean min prod ravel round std sum
    swapaxes trace var
"""

# Those that are the `farhand` functions of the same names.
_FUNCTIONS = """
    allclose array_split bincount broadcast_arrays broadcast_to can_cast concatenate count_nonzero
    cov cumulative_prod cumulative_sum diag diff dot empty_like expand_dims flip full_like hstack
    isclose isin matrix_transpose median meshgrid moveaxis nonzero ones_like outer percentile
    quantile repeat result_type roll searchsorted split squeeze stack take take_along_axis tensordot
    tile transpose tril triu unique unique_all unique_counts unique_inverse unique_values unstack
    vstack zeros_like
"""


def _namesakes(theirs: Any, ours: Any, names: Iterable[str]) -> dict[Any, Any]:
    return {getattr(theirs, name): getattr(ours, name) for name in names}


def _stand_ins(module: ModuleType) -> dict[Any, Any]:
    """Routes to each public function that `module` defines, from `numpy` or `numpy.linalg`."""
    return {
        getattr(np if hasattr(np, name) else np.linalg, name): ours
        for name, ours in inspect.getmembers(module, inspect.isfunction)
        if ours.__module__ == module.__name__ and not name.startswith("_")
    }


# Each of ours takes NumPy's arguments in NumPy's order, though it may lack the later ones.
_ROUTES: dict[Callable[..., Any], Callable[..., Any]] = {
    **_namesakes(np, Tensor, _METHODS.split()),
    **_namesakes(np, late.xp, _FUNCTIONS.split()),
    **_namesakes(np.fft, fft, set(fft.__all__) - {"fftfreq", "rfftfreq"}),
    **_namesakes(np.linalg, linalg, set(linalg.__all__) - {"LinAlgError", "eig", "eigvals"}),
    **_stand_ins(counterparts),
    **_stand_ins(formulas),
    np.amax: Tensor.max,
    np.amin: Tensor.min,
    np.around: Tensor.round,
    np.copy: lambda a: creation.array(a),
    np.flatnonzero: lambda a: searching.nonzero(a.reshape(-1))[0],
    np.fliplr: lambda m: manipulation.flip(m, axis=1),
    np.flipud: lambda m: manipulation.flip(m, axis=0),
    np.imag: lambda val: val.imag,
    np.iscomplexobj: lambda x: x.dtype.kind == "c",
    np.isrealobj: lambda x: x.dtype.kind != "c",
    np.ndim: lambda a: a.ndim,
    np.real: lambda val: val.real,
    np.shape: lambda a: a.shape,
}

# The arguments that NumPy's functions write to, besides `out`.
_TARGETS: dict[Callable[..., Any], str] = {
    np.copyto: "dst",
    np.fill_diagonal: "a",
    np.place: "arr",
    np.put: "a",
    np.put_along_axis: "arr",
    np.putmask: "a",
}

# Before NumPy 2.4, its compiled functions don't tell their parameters.
_PARAMETERS: dict[Callable[..., Any], tuple[str, ...]] = {
    np.concatenate: ("arrays", "axis", "out"),
    np.copyto: ("dst",),
    np.dot: ("a", "b", "out"),
    np.putmask: ("a",),
}

_NOT_GIVEN = inspect.signature(np.sum).parameters["keepdims"].default


def call_function(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Implements `Tensor.__array_function__`."""
    if function in _ROUTES:
        result = follow(_ROUTES[function], args, kwargs)
        if result is not NotImplemented:
            return result
    named = dict(zip(_parameters(function), args, strict=False)) | kwargs
    written = [named.get("out"), named.get(_TARGETS.get(function, "out"))]
    if named.get("overwrite_input"):
        written.append(named["a"])
    # Without its dispatcher, the function can't send a tensor that we missed back here.
    return on_host(getattr(function, "__wrapped__", function), args, kwargs, written)


def follow(ours: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns our function's result, or `NotImplemented` if it can't take these arguments."""
    options = {name: value for name, value in kwargs.items() if value is not _NOT_GIVEN}
    if options.get("out", ...) is None:
        del options["out"]
    if not _takes(ours, len(args), tuple(options)) or not _can_hold(options.get("dtype")):
        return NotImplemented
    if getattr(Tensor, ours.__name__, None) is ours and not isinstance(args[0], Tensor):
        args = (*as_tensors(args[0]), *args[1:])  # as in `np.sum(array, out=tensor)`
    try:
        return ours(*args, **options)
    except NotNumbersError:  # as in `np.where(mask, "red", "blue")`
        return NotImplemented


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    """Returns the names of the arguments that a NumPy function takes by position."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return _PARAMETERS.get(function, ())
    return tuple(one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD)


def _can_hold(dtype: Any) -> bool:
    try:
        return dtype is None or as_dtype(dtype) is not None
    except TypeError:  # as in `np.empty_like(x, dtype=object)`
        return False


@functools.lru_cache(maxsize=1024)
def _takes(function: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
