"""Taking a call's nested arguments and results apart, and putting them together again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from farhand._device import TensorHandle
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
        return type(tree), *[(key, signature(item, arguments)) for key, item in tree.items()]
    if isinstance(tree, np.ndarray | np.number | np.bool_):
        arguments.append(array := np.asarray(tree))
        return TensorSpec(array.shape, array.dtype)
    if isinstance(tree, TensorSpec):
        arguments.append(tree)
        return tree
    if isinstance(tree, float | complex):
        return type(tree), repr(tree)  # NaN must equal itself, and -0.0 must not equal 0.0
    try:
        hash(tree)
    except TypeError:
        raise InvalidTypeError(
            f"a traced function can't take a {type(tree).__name__}, which is not hashable. "
            "It takes tensors, arrays and hashable values, in any nest of lists, tuples and dicts"
        ) from None
    return type(tree), tree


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
