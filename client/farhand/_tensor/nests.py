"""Naming the entries of a nest so that separate processes agree on them, whatever their order."""

from __future__ import annotations

import collections
import enum
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from farhand._base.trees import SEQUENCES, fold, is_container, keys_of
from farhand._tensor.tensor import Tensor

_SHOWN = 6


def is_record(value: Any) -> bool:
    """Tells whether `value` is a container whose items have names."""
    return hasattr(value, "_fields") if isinstance(value, SEQUENCES) else is_container(value)


def named_leaves(tree: Any) -> list[tuple[str, Any]]:
    """Returns each leaf with its path, such as "['layers'][0]", in the order of `trees.leaves`."""

    def prefixed(node: Any, items: list[Any]) -> list[tuple[str, Any]]:
        pairs = zip(_distinct(map(_name, keys_of(node))), items, strict=True)
        return [(f"[{name}]{path}", leaf) for name, item in pairs for path, leaf in item]

    return list(fold(lambda leaf: [("", leaf)], prefixed, tree))


def outline(entries: Sequence[tuple[str, Any]]) -> str:
    """Returns a short text that is the same only for nests with the same paths and `None`s."""
    holes = sorted(f"{path}=None" for path, leaf in entries if leaf is None)
    paths = holes + sorted(path for path, leaf in entries if leaf is not None)
    if len(paths) > _SHOWN:
        digest = hashlib.sha256(repr(paths).encode()).hexdigest()[:16]
        paths[_SHOWN:] = [f"and {len(paths) - _SHOWN} more, with the digest {digest}"]
    return "{" + ", ".join(paths) + "}"


def _name(key: Any) -> str:
    """Returns one text for all keys that are equal, in any process."""
    if isinstance(key, np.number | np.bool_):
        key = key.item()
    match key:
        case str():
            return str.__repr__(key)
        case bytes():
            return bytes.__repr__(key)
        case int():
            return str(int(key))
        case float() if key.is_integer():
            return str(int(key))
        case tuple():
            return f"({', '.join(map(_name, key))})"
        case frozenset():
            return f"{{{', '.join(sorted(map(_name, key)))}}}"
        case None | enum.Enum():
            return str(key)
    if isinstance(name := getattr(key, "__qualname__", None), str):
        return name
    # An object that equals only itself has no counterpart in another process, except by its place.
    kind: Any = type(key)
    has_value = not isinstance(key, Tensor) and kind.__eq__ is not object.__eq__
    return repr(key) if has_value and " at 0x" not in repr(key) else f"<{kind.__name__}>"


def _distinct(names: Iterable[str]) -> Iterator[str]:
    """Numbers the repeats, so that keys which have no name of their own match by their order."""
    seen: collections.Counter[str] = collections.Counter()
    for name in names:
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name} #{seen[name]}"
