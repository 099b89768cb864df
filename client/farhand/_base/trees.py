"""Nested lists, tuples and dicts, treated as containers of leaves."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

_CONTAINERS = (dict, list, tuple)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Returns a tree of the same form, with `function` applied to each leaf in order."""
    if not isinstance(tree, _CONTAINERS):
        return function(tree)
    if isinstance(tree, dict):
        mapped = copy.copy(tree)  # keeps a subclass's own state, such as a default factory
        for key, value in tree.items():
            mapped[key] = map_leaves(function, value)
        return mapped
    items = [map_leaves(function, item) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, _CONTAINERS):
        return [tree]
    found = []
    for item in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(item, _CONTAINERS):
            found += leaves(item)
        else:
            found.append(item)
    return found


def with_leaves(tree: Any, replacements: Iterable[Any]) -> Any:
    """Returns a tree of the same form whose leaves are `replacements`, in order."""
    remaining = iter(replacements)
    return map_leaves(lambda _: next(remaining), tree)
