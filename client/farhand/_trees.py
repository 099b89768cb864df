"""Nested lists, tuples and dicts, treated as containers of leaves."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Returns a tree of the same form, with `function` applied to each leaf in order."""
    if isinstance(tree, dict):
        mapped = copy.copy(tree)  # keeps a subclass's own state, such as a default factory
        for key, value in tree.items():
            mapped[key] = map_leaves(function, value)
        return mapped
    if isinstance(tree, list | tuple):
        items = [map_leaves(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def with_leaves(tree: Any, replacements: Iterable[Any]) -> Any:
    """Returns a tree of the same form whose leaves are `replacements`, in order."""
    remaining = iter(replacements)
    return map_leaves(lambda _: next(remaining), tree)
