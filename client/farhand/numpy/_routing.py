"""Pairs each of our functions with NumPy's, so that either name reaches the same code."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from farhand._array.float_errors import as_one
from farhand._runtime.checking import is_checking
from farhand._tensor.tensor import Tensor
from farhand.numpy._client import in_client
from farhand_core.dtypes import NotNumbersError

_Function = TypeVar("_Function", bound=Callable[..., Any])

ABSENT: Any = inspect.signature(np.sum).parameters["keepdims"].default
"""What NumPy's own functions pass on for an option that they were not given."""

ROUTES: dict[Callable[..., Any], Callable[..., Any]] = {}
"""Ours, for each of NumPy's functions."""

# The arguments that NumPy's functions write to, besides `out`.
_TARGETS: dict[Callable[..., Any], str] = {
    np.copyto: "dst",
    np.fill_diagonal: "a",
    np.place: "arr",
    np.put: "a",
    np.put_along_axis: "arr",
    np.putmask: "a",
}

_MAKERS = """
    arange array asanyarray asarray ascontiguousarray asfortranarray empty eye frombuffer fromfile
    fromfunction fromiter fromstring full genfromtxt identity loadtxt ones require tri zeros
"""
_TAKE_LIKE = frozenset(getattr(np, name) for name in _MAKERS.split())


class LeftToNumPy(Exception):
    """Raised, before anything is written, by a function that has met a case for the client."""


def implements(
    module: Any = np, name: str | None = None, *, converts: bool = False
) -> Callable[[_Function], _Function]:
    """Makes a function stand for the one of its name in `module`, whose parameters it must have.

    Strings, objects and dtypes that tensors can't hold are left to NumPy. So is another library's
    array, such as a `DataArray`, unless the function's job is that it `converts` to a tensor.
    """

    def decorate(ours: _Function) -> _Function:
        theirs = getattr(module, name or ours.__name__)

        def route(*args: Any, **kwargs: Any) -> Any:
            try:
                if is_checking():
                    return as_one(lambda: ours(*args, **kwargs), (args, kwargs))
                return ours(*args, **kwargs)
            except (LeftToNumPy, NotNumbersError):
                pass
            return _left_to_numpy(theirs, args, kwargs)

        @functools.wraps(ours)
        def call(*args: Any, **kwargs: Any) -> Any:
            if args and type(args[0]) is not Tensor and not converts and is_foreign(args[0]):
                return theirs(*args, **kwargs)
            return route(*args, **kwargs)

        call.__name__ = call.__qualname__ = name or ours.__name__
        call.__doc__ = ours.__doc__ or f"NumPy's `{call.__name__}`, on the device."
        call.__module__ = f"farhand.{module.__name__}"
        ROUTES[theirs] = route
        return cast(_Function, call)

    return decorate


numpys = implements()


def is_foreign(value: Any) -> bool:
    """Tells whether `value` is an array that knows more than its numbers, such as its labels."""
    is_plain = isinstance(value, Tensor | type) or type(value) in (np.ndarray, np.memmap)
    return not is_plain and hasattr(value, "__array_ufunc__")


def call_function(
    function: Callable[..., Any], args: Any, kwargs: dict[str, Any], like: Tensor
) -> Any:
    """Implements `Tensor.__array_function__`. NumPy takes `like` out of the arguments."""
    if function not in ROUTES:
        return _left_to_numpy(function, args, kwargs)
    if kwargs:
        kwargs = {name: value for name, value in kwargs.items() if value is not ABSENT}
    if function in _TAKE_LIKE:
        kwargs = {**kwargs, "like": like}
    return ROUTES[function](*args, **kwargs)


def on_fetched(function: _Function) -> _Function:
    """Returns a function of NumPy's that has to run in the client, as one that takes tensors."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return _left_to_numpy(function, args, kwargs)

    return cast(_Function, call)


def _left_to_numpy(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    named = dict(zip(_parameters(function), args, strict=False)) | kwargs
    written = [named.get("out"), named.get(_TARGETS.get(function, "out"))]
    if named.get("overwrite_input"):
        written.append(named["a"])
    kwargs = {name: value for name, value in kwargs.items() if name != "like"}
    # Without its dispatcher, the function can't send a tensor that we missed back here.
    return in_client(getattr(function, "_implementation", function), args, kwargs, written)


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    """Returns the names of the arguments that a NumPy function takes by position."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # before NumPy 2.4, its compiled functions don't tell
        known = {np.concatenate: ("arrays", "axis", "out"), np.dot: ("a", "b", "out")}
        return known.get(function, (_TARGETS.get(function, ""),))
    return tuple(one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD)
