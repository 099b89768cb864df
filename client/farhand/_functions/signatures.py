"""Taking a call's nested arguments and results apart, and putting them together again."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from farhand._device import TensorHandle
from farhand._open_sizes import OpenSize
from farhand._tensor import Tensor
from farhand._trees import map_leaves
from farhand._variable import Variable
from farhand_core.errors import InvalidTypeError
from farhand_core.specs import TensorSpec


def signature(tree: Any, arguments: list[Any]) -> object:
    """Returns what a trace depends on, and appends the tensors and arrays to `arguments`."""
    if isinstance(tree, Variable):
        return Variable, id(tree)  # the trace keeps it alive
    if isinstance(tree, Tensor):
        arguments.append(handle := tree.handle)
        return handle.spec
    if isinstance(tree, list | tuple):
        return type(tree), *[signature(item, arguments) for item in tree]
    if isinstance(tree, dict):
        return type(tree), *[(_exact(key), signature(x, arguments)) for key, x in tree.items()]
    if isinstance(tree, np.ndarray | np.number | np.bool_):
        arguments.append(array := np.asarray(tree))
        return TensorSpec(array.shape, array.dtype)
    if isinstance(tree, TensorSpec):
        arguments.append(tree)
        return tree
    if isinstance(tree, OpenSize):
        tree.refuse()
    if not _is_hashable(tree):
        raise InvalidTypeError(
            f"a traced function can't take a {type(tree).__name__}, which is not hashable. "
            "It takes tensors, arrays and hashable values, in any nest of lists, tuples and dicts"
        )
    return _exact(tree)


def _exact(value: Any) -> object:
    """Returns a key that tells 1 from 1.0 and True, and 0.0 from -0.0, and where NaN is NaN."""
    if isinstance(value, str | int):
        return type(value), value
    if isinstance(value, float | complex | np.inexact):
        return type(value), repr(value)
    if isinstance(value, tuple | frozenset):
        return type(value), *map(_exact, value)
    kind: Any = type(value)
    if dataclasses.is_dataclass(kind) and kind.__eq__ is not object.__eq__:
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        if all(map(_is_hashable, fields)):
            return type(value), *map(_exact, fields)
    return type(value), value


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def is_traced(leaf: Any) -> bool:
    """Tells whether a leaf becomes a parameter, in the order in which `signature` finds them."""
    kinds = Tensor | TensorSpec | np.ndarray | np.number | np.bool_
    return isinstance(leaf, kinds) and not isinstance(leaf, Variable)


class _Slot:
    """The place of a tensor in a `Form`."""

    def __repr__(self) -> str:
        return "tensor"


_SLOT = _Slot()


class Form:
    """A nest without its tensors.

    Attributes:
        tree: The nest, with a marker for each tensor.
    """

    def __init__(self, tree: Any, handles: list[TensorHandle]) -> None:
        """Appends the handle of each tensor in `tree` to `handles`."""

        def emptied(leaf: Any) -> Any:
            if isinstance(leaf, OpenSize):
                leaf.refuse()
            if not isinstance(leaf, Tensor):
                return leaf
            handles.append(leaf.handle)
            return _SLOT

        self.tree = map_leaves(emptied, tree)

    def filled(self, handles: Sequence[TensorHandle]) -> Any:
        if self.tree is _SLOT:
            return Tensor(handles[0])
        remaining = iter(handles)
        return map_leaves(lambda x: Tensor(next(remaining)) if x is _SLOT else x, self.tree)
