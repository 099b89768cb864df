"""The public functions over nests."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from farhand._base.trees import leaves, parts_like, with_leaves


def tree_map(f: Callable[..., Any], tree: Any, /, *others: Any) -> Any:
    """Returns a nest like `tree`, with `f(leaf, *the others' parts at that place)` for each leaf.

    >>> tree_map(lambda w, g: w - g, {"w": [3, 4]}, {"w": [1, 1]})
    {'w': [2, 3]}

    A nest is made of lists, tuples, dicts and dataclasses. `None` stays `None`, and a field stays
    as it is if it is declared with `metadata={"static": True}`.
    """
    rows = zip(leaves(tree), *(parts_like("tree_map", tree, x) for x in others), strict=True)
    return with_leaves(tree, [None if x[0] is None else f(*x) for x in rows])


def tree_leaves(tree: Any, /) -> list[Any]:
    """Returns the leaves that `tree_map` would visit, in that order."""
    return [leaf for leaf in leaves(tree) if leaf is not None]
