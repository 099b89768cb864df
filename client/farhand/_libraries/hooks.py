"""Adapts a library once it is imported, before Farhand or after, and never imports one."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

from farhand._tensor.tensor import Tensor

_Ours = TypeVar("_Ours", bound=Callable[..., Any])

_ADAPTERS = {"pandas": "farhand._libraries.pandas", "xarray": "farhand._libraries.xarray"}


class UnreadTensor:
    """The base of what xarray holds in place of a tensor that is still in its file."""


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _ADAPTERS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        others = [x for x in later if hasattr(x, "find_spec")]  # Python 3.11 admits an older kind
        spec = next(filter(None, (x.find_spec(name, path, target) for x in others)), None)
        if spec is not None and spec.loader is not None and hasattr(spec.loader, "exec_module"):
            load = spec.loader.exec_module

            def load_and_adapt(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name:
                    importlib.import_module(_ADAPTERS[name])

            spec.loader.exec_module = load_and_adapt  # type: ignore[method-assign]
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    for name in _ADAPTERS.keys() & sys.modules.keys():
        importlib.import_module(_ADAPTERS[name])


def for_tensors(name: str, parameters: str, data: str) -> Callable[[_Ours], _Ours]:
    """Has `ours(theirs, *arguments)` stand in for a function, in the calls that bring a tensor.

    Every other call is the library's alone. So are all, in a version where the function is missing
    or has other `parameters`.

    Args:
        data: The parameter that may be a tensor, or its attribute that may, as in "self.array".
    """
    owner_name, _, attribute = name.rpartition(".")
    parameter, _, field = data.partition(".")
    position = parameters.split().index(parameter)

    def replace(ours: _Ours) -> _Ours:
        try:
            owner = pkgutil.resolve_name(owner_name)
            theirs = vars(owner)[attribute]
        except Exception:  # nothing that another version does may fail the library's import
            return ours
        if not inspect.isfunction(theirs) or _parameters(theirs) != parameters:
            return ours

        @functools.wraps(theirs)
        def call(*args: Any, **kwargs: Any) -> Any:
            given = args[position] if len(args) > position else None
            kind = type(getattr(given, field, None) if field else given)
            if issubclass(kind, Tensor | UnreadTensor):
                return ours(theirs, *args, **kwargs)
            return theirs(*args, **kwargs)

        setattr(owner, attribute, call)
        return ours

    return replace


def _parameters(function: Callable[..., Any]) -> str:
    return " ".join(inspect.signature(function).parameters)
