"""Nests: lists, tuples, dicts and dataclasses that hold leaves. Only this module walks them."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from farhand_core.errors import InvalidArgumentError

MAX_DEPTH = 200
"""Well within Python's own limit on recursion. A nest that holds itself reaches it too."""

SEQUENCES = (list, tuple)
CONTAINERS = (dict, *SEQUENCES)

Opens: TypeAlias = Callable[[Any], bool]
"""Tells whether a value is a container, and not a leaf."""


def is_container(value: Any) -> bool:
    return isinstance(value, CONTAINERS) or (
        hasattr(value, "__dataclass_fields__") and dataclasses.is_dataclass(type(value))
    )


def is_builtin(value: Any) -> bool:
    """Leaves a dataclass closed, for callers that must pass such an object on as it is."""
    return isinstance(value, CONTAINERS)


def is_sequence(value: Any) -> bool:
    return isinstance(value, SEQUENCES)


def keys_of(container: Any) -> Iterable[Any]:
    """Returns what each item goes by: a key, the name of a field, or else its position."""
    if isinstance(container, SEQUENCES):
        return getattr(type(container), "_fields", range(len(container)))
    return container if isinstance(container, Mapping) else fields_of(container)


def fields_of(record: Any) -> dict[str, Any]:
    """Returns the fields of a dataclass that are not static."""
    fields = _set_fields(record)
    return {x.name: getattr(record, x.name) for x in fields if not x.metadata.get("static")}


def statics_of(record: Any) -> dict[str, Any]:
    """Returns the other attributes of a dataclass."""
    declared = {x.name: getattr(record, x.name) for x in _set_fields(record)}
    nested, every = fields_of(record), getattr(record, "__dict__", {}) | declared
    return {name: value for name, value in every.items() if name not in nested}


def _set_fields(record: Any) -> list[dataclasses.Field[Any]]:
    """One that `__init__` leaves out may have no value yet."""
    return [x for x in dataclasses.fields(record) if hasattr(record, x.name)]


def _items(container: Any) -> Iterable[Any]:
    if isinstance(container, SEQUENCES):
        return container
    return (container if isinstance(container, (dict, Mapping)) else fields_of(container)).values()


def fold(
    on_leaf: Callable[[Any], Any],
    on_container: Callable[[Any, list[Any]], Any],
    tree: Any,
    opens: Opens = is_container,
    depth: int = 0,
) -> Any:
    """Reduces a tree from its leaves up, in order.

    `on_container` takes a container and its items' results.
    """
    if not opens(tree):
        return on_leaf(tree)
    if depth == MAX_DEPTH:
        raise too_deep()
    results = []
    for item in _items(tree):
        if opens(item):
            results.append(fold(on_leaf, on_container, item, opens, depth + 1))
        else:
            results.append(on_leaf(item))
    return on_container(tree, results)


def map_leaves(function: Callable[[Any], Any], tree: Any, opens: Opens = is_container) -> Any:
    """Returns a tree of the same form, with `function` applied to each leaf in order."""
    return fold(function, refilled, tree, opens)


def leaves(tree: Any, opens: Opens = is_container, depth: int = 0) -> list[Any]:
    """Is a `fold` written out, since every gradient and every update comes this way."""
    if not opens(tree):
        return [tree]
    if depth == MAX_DEPTH:
        raise too_deep()
    found = []
    for item in _items(tree):
        if opens(item):
            found += leaves(item, opens, depth + 1)
        else:
            found.append(item)
    return found


def with_leaves(tree: Any, replacements: Iterable[Any], opens: Opens = is_container) -> Any:
    """Returns a tree of the same form whose leaves are `replacements`, in order."""
    # Each leaf is only a default for `next`, which saves a Python call.
    return fold(functools.partial(next, iter(replacements)), refilled, tree, opens)


def with_present(form: Any, replacements: Iterable[Any]) -> Any:
    """Is `with_leaves` for the leaves that are not `None`."""
    remaining = iter(replacements)
    return map_leaves(lambda leaf: None if leaf is None else next(remaining), form)


def parts_like(role: str, form: Any, tree: Any, depth: int = 0) -> list[Any]:
    """Returns the parts of `tree` that lie where `form` has leaves, matching dicts by key."""
    if not is_container(form):
        return [tree]
    if depth == MAX_DEPTH:
        raise too_deep()
    if isinstance(form, SEQUENCES):
        if not isinstance(tree, SEQUENCES) or len(tree) != len(form):
            raise InvalidArgumentError(f"{role}: expected a list or tuple of {len(form)}")
    elif isinstance(form, dict):
        if not isinstance(tree, dict) or tree.keys() != form.keys():
            raise InvalidArgumentError(f"{role}: expected a dict with the keys {list(form)}")
        tree = [tree[key] for key in form]
    elif type(tree) is not type(form):
        raise InvalidArgumentError(f"{role}: expected a {type(form).__name__}")
    found = []
    for place, part in zip(_items(form), _items(tree), strict=True):
        found += parts_like(role, place, part, depth + 1) if is_container(place) else [part]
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
    """Returns a container's like with other items. A dataclass's `__post_init__` doesn't run."""
    kind: Any = type(container)
    if isinstance(container, SEQUENCES):
        return kind(*items) if hasattr(container, "_fields") else kind(items)
    if isinstance(container, dict):
        mapped = copy.copy(container)  # keeps a subclass's own state, such as a default factory
        for key, item in zip(container, items, strict=True):
            mapped[key] = item
        return mapped
    record = object.__new__(kind)
    fields = zip(fields_of(container), items, strict=True)
    for name, value in (*statics_of(container).items(), *fields):
        object.__setattr__(record, name, value)
    return record


def too_deep() -> InvalidArgumentError:
    return InvalidArgumentError(
        f"a nest of lists, tuples or dicts holds itself, or is more than {MAX_DEPTH} levels deep"
    )
