"""Adapts a library once it is imported, before Farhand or after, and never imports one."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

from farhand._tensor.tensor import Tensor

_Ours = TypeVar("_Ours", bound=Callable[..., Any])

_ADAPTERS = {"pandas": "farhand._libraries.pandas", "xarray": "farhand._libraries.xarray"}


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _ADAPTERS:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (x.find_spec(name, path, target) for x in others)), None)
        if spec is not None and spec.loader is not None:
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


def for_tensors(name: str, position: int = 0) -> Callable[[_Ours], _Ours]:
    """Has `ours(theirs, *arguments)` stand in for a function, where one argument holds a tensor.

    Every other call is the library's alone. So are all, in a version without that function.
    """
    owner_name, _, attribute = name.rpartition(".")

    def replace(ours: _Ours) -> _Ours:
        try:
            owner = pkgutil.resolve_name(owner_name)
            theirs = getattr(owner, attribute)
        except (AttributeError, ImportError):
            return ours

        @functools.wraps(theirs)
        def call(*args: Any, **kwargs: Any) -> Any:
            if len(args) > position and _holds_a_tensor(args[position]):
                return ours(theirs, *args, **kwargs)
            return theirs(*args, **kwargs)

        setattr(owner, attribute, call)
        return ours

    return replace


def _holds_a_tensor(x: Any) -> bool:
    if type(x).__module__.startswith("xarray."):  # a variable, or what indexes one
        x = x._data if hasattr(x, "_data") else getattr(x, "array", None)
    return isinstance(x, Tensor) or getattr(type(x), "is_tensor", False) is True  # or will be one
