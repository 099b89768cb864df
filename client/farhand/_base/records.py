"""Dataclasses as nests. Each is opened into a dict on the way in, and closed on the way out."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from farhand._base.trees import MAX_DEPTH, fold, leaves, parts_like, refilled, too_deep, with_leaves


class _Fields(dict[str, Any]):
    """The fields of an instance of `kind`, but for the static ones, which are in `fixed`."""

    kind: type
    fixed: dict[str, Any]


def opened(tree: Any, depth: int = 0) -> Any:
    """Returns a nest with a dict in place of each dataclass."""

    def open_leaf(leaf: Any) -> Any:
        if not hasattr(type(leaf), "__dataclass_fields__"):
            return leaf
        if depth == MAX_DEPTH // 4:  # each level takes several frames
            raise too_deep()
        fields = _Fields()
        fields.kind, fields.fixed = type(leaf), copy.copy(getattr(leaf, "__dict__", {}))
        for field in dataclasses.fields(leaf):
            value = fields.fixed[field.name] = getattr(leaf, field.name)
            if not field.metadata.get("static"):
                fields[field.name] = opened(fields.fixed.pop(field.name, value), depth + 1)
        return fields

    return fold(open_leaf, refilled, tree)


def closed(tree: Any) -> Any:
    """Undoes `opened`. No `__post_init__` runs, since it may not expect the new leaves."""

    def close(container: Any, items: list[Any]) -> Any:
        if type(container) is not _Fields:
            return refilled(container, items)
        record: Any = object.__new__(container.kind)
        for name, value in (*container.fixed.items(), *zip(container, items, strict=True)):
            object.__setattr__(record, name, value)
        return record

    return fold(lambda leaf: leaf, close, tree)


def closing(f: Callable[..., Any], kwargs: Mapping[str, Any]) -> Callable[..., Any]:
    """Returns `f` as a function from open nests to an open nest."""
    return lambda *args: opened(f(*closed(args), **kwargs))


def tree_map(f: Callable[..., Any], tree: Any, /, *others: Any) -> Any:
    """Returns a nest like `tree`, with `f(leaf, *the others' parts at that place)` for each leaf.

    >>> tree_map(lambda w, g: w - g, {"w": [3, 4]}, {"w": [1, 1]})
    {'w': [2, 3]}

    A nest is made of lists, tuples, dicts and dataclasses. `None` stays `None`, and a field stays
    as it is if it is declared with `metadata={"static": True}`.
    """
    form = opened(tree)
    columns = [leaves(form), *(parts_like("tree_map", form, opened(x)) for x in others)]
    rows = zip(*columns, strict=True)
    return closed(with_leaves(form, [None if x[0] is None else f(*closed(x)) for x in rows]))


def tree_leaves(tree: Any, /) -> list[Any]:
    """Returns the leaves that `tree_map` would visit, in that order."""
    return [leaf for leaf in leaves(opened(tree)) if leaf is not None]
