"""Nested lists, tuples and dicts, treated as containers of leaves. Only this module walks them."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from farhand_core.errors import InvalidArgumentError

MAX_DEPTH = 200
"""Well within Python's own limit on recursion. A nest that holds itself reaches it too."""

SEQUENCES = (list, tuple)
CONTAINERS = (dict, *SEQUENCES)


def fold(
    on_leaf: Callable[[Any], Any],
    on_container: Callable[[Any, list[Any]], Any],
    tree: Any,
    kinds: tuple[type, ...] = CONTAINERS,
    depth: int = 0,
) -> Any:
    """Reduces a tree from its leaves up, in order.

    `on_container` takes a container, which is of one of the `kinds`, and its items' results.
    """
    if not isinstance(tree, kinds):
        return on_leaf(tree)
    if depth == MAX_DEPTH:
        raise too_deep()
    container: Any = tree
    results = []
    for item in container if isinstance(container, SEQUENCES) else container.values():
        if isinstance(item, kinds):
            results.append(fold(on_leaf, on_container, item, kinds, depth + 1))
        else:
            results.append(on_leaf(item))
    return on_container(container, results)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Returns a tree of the same form, with `function` applied to each leaf in order."""
    return fold(function, refilled, tree)


def leaves(tree: Any, depth: int = 0) -> list[Any]:
    """Is a `fold` written out, since every gradient and every update comes this way."""
    if not isinstance(tree, CONTAINERS):
        return [tree]
    if depth == MAX_DEPTH:
        raise too_deep()
    found = []
    for item in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(item, CONTAINERS):
            found += leaves(item, depth + 1)
        else:
            found.append(item)
    return found


def with_leaves(tree: Any, replacements: Iterable[Any]) -> Any:
    """Returns a tree of the same form whose leaves are `replacements`, in order."""
    remaining = iter(replacements)
    return fold(lambda _: next(remaining), refilled, tree)


def parts_like(role: str, form: Any, tree: Any, depth: int = 0) -> list[Any]:
    """Returns the parts of `tree` that lie where `form` has leaves, matching dicts by key."""
    if not isinstance(form, CONTAINERS):
        return [tree]
    if depth == MAX_DEPTH:
        raise too_deep()
    if isinstance(form, dict):
        if not isinstance(tree, dict) or tree.keys() != form.keys():
            raise InvalidArgumentError(f"{role}: expected a dict with the keys {list(form)}")
        form, tree = form.values(), [tree[key] for key in form]
    elif not isinstance(tree, SEQUENCES) or len(tree) != len(form):
        raise InvalidArgumentError(f"{role}: expected a list or tuple of {len(form)}")
    found = []
    for place, part in zip(form, tree, strict=True):
        found += parts_like(role, place, part, depth + 1)
    return found


def leaf_types(data: Any) -> set[type]:
    """Returns the types of what nested lists and tuples hold, or of `data` if it is neither.

    It takes a level at a time, so that a million numbers cost no Python call each.
    """
    if not isinstance(data, SEQUENCES):
        return {type(data)}
    found: set[type] = set()
    level: Iterable[Any] = [data]
    for _ in range(MAX_DEPTH):
        kinds = set(map(type, itertools.chain.from_iterable(level)))
        nested = {kind for kind in kinds if issubclass(kind, SEQUENCES)}
        found |= kinds - nested
        if not nested:
            return found
        # Each list once, or one that holds itself twice would double at every level.
        items = itertools.chain.from_iterable(level)
        level = {id(x): x for x in items if type(x) in nested}.values()
    raise too_deep()


def refilled(container: Any, items: list[Any]) -> Any:
    if isinstance(container, dict):
        mapped = copy.copy(container)  # keeps a subclass's own state, such as a default factory
        for key, item in zip(container, items, strict=True):
            mapped[key] = item
        return mapped
    return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)


def too_deep() -> InvalidArgumentError:
    return InvalidArgumentError(
        f"a nest of lists, tuples or dicts holds itself, or is more than {MAX_DEPTH} levels deep"
    )
