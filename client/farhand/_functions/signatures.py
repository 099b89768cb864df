"""Taking a call's nested arguments and results apart, and putting them together again."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from farhand._base.trees import (
    CONTAINERS,
    SEQUENCES,
    fold,
    is_builtin,
    is_container,
    leaves,
    map_leaves,
    statics_of,
)
from farhand._functions.outside import is_library
from farhand._runtime.device import TensorHandle
from farhand._runtime.open_sizes import OpenSize
from farhand._tensor.sparse import SparseGradient
from farhand._tensor.tensor import Tensor
from farhand._tensor.variable import Variable
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.specs import TensorSpec


def _opens(value: Any) -> bool:
    """A dataclass that is hashable has no tensor to pass, or else goes by its identity."""
    if isinstance(value, CONTAINERS):
        return True
    return type(value) is not Tensor and is_container(value) and not _is_hashable(value)


def signature(tree: Any, arguments: list[Any]) -> object:
    """Returns what a trace depends on, and appends the tensors and arrays to `arguments`."""
    return fold(functools.partial(_leaf_key, arguments), _container_key, tree, _opens)


def _leaf_key(arguments: list[Any], leaf: Any) -> object:
    if type(leaf) is not Tensor:
        if isinstance(leaf, Variable):
            return Variable, id(leaf)  # the trace keeps it alive
        if isinstance(leaf, SparseGradient):
            return SparseGradient, leaf.shape, signature((leaf.indices, leaf.values), arguments)
    if isinstance(leaf, Tensor):
        arguments.append(handle := leaf._handle or leaf.handle)
        return handle.spec
    if isinstance(leaf, np.ndarray | np.number | np.bool_):
        arguments.append(array := np.asarray(leaf))
        return TensorSpec(array.shape, array.dtype)
    if isinstance(leaf, TensorSpec):
        arguments.append(leaf)
        return leaf
    if isinstance(leaf, OpenSize):
        leaf.refuse()
    return _constant_key(leaf)


def _constant_key(value: Any) -> object:
    if not _is_hashable(value):
        raise InvalidTypeError(
            f"a traced function can't take a {type(value).__name__}, which is not hashable. It "
            "takes tensors, arrays and hashable values, in any nest of lists, tuples, dicts and "
            "fields of dataclasses that aren't static"
        )
    return _exact(value)


def _container_key(container: Any, keys: list[object]) -> object:
    if isinstance(container, SEQUENCES):
        return type(container), *keys
    if isinstance(container, dict):
        return type(container), *map(_exact, container), *keys
    statics = statics_of(container)
    return type(container), *statics, *map(_constant_key, statics.values()), *keys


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


def map_traced(function: Callable[[Any], Any], tree: Any) -> Any:
    """Replaces what becomes a parameter, in order. A sparse gradient becomes two."""

    def replaced(leaf: Any) -> Any:
        if isinstance(leaf, SparseGradient):
            return SparseGradient(function(leaf.indices), function(leaf.values), leaf.shape)
        return function(leaf) if is_traced(leaf) else leaf

    return map_leaves(replaced, tree, _opens)


def traced_leaves(tree: Any) -> list[Any]:
    """Returns what becomes a parameter, in order."""
    given = leaves(tree, _opens)
    parts = ((x.indices, x.values) if isinstance(x, SparseGradient) else (x,) for x in given)
    return [x for part in parts for x in part if is_traced(x)]


def constants_of(tree: Any) -> list[Any]:
    """Returns all else that a nest holds."""

    def gathered(container: Any, parts: list[list[Any]]) -> list[Any]:
        own = [] if is_builtin(container) else [type(container), *statics_of(container).values()]
        return [*own, *itertools.chain.from_iterable(parts)]

    return list(fold(lambda x: [] if is_traced(x) else [x], gathered, tree, _opens))


def without_twins(arguments: list[Any]) -> tuple[list[Any], tuple[int, ...]]:
    """Returns each argument once, and if any came twice, where each first came.

    A tape tells tensors by their handles, so it must see one that is passed twice as one.
    """
    if len(set(map(id, arguments))) == len(arguments):
        return arguments, ()
    firsts: dict[int, int] = {}
    twins = tuple([firsts.setdefault(id(x), position) for position, x in enumerate(arguments)])
    return [arguments[position] for position in firsts.values()], twins


def identifier(name: str) -> str:
    """Returns the nearest thing to `name` that a graph or a value can be called."""
    name = re.sub(r"[^A-Za-z0-9_]", "_", name.strip("<>"))[:128]
    return name if re.match(r"[A-Za-z_]", name) else f"_{name}"


class _Slot:
    """The place of a tensor in a `Form`. A sparse gradient's has a shape, and two handles."""

    def __init__(self, sparse: tuple[int, ...] | None = None) -> None:
        self.sparse = sparse


_SLOT = _Slot()


class _Fresh:
    """An object that the traced code made, of which each call returns a copy."""

    def __init__(self, value: Any, outside: Mapping[int, Any]) -> None:
        self._outside = {} if isinstance(value, np.ndarray) else dict(outside)
        self._value = copy.deepcopy(value, self._outside.copy())

    def copy(self) -> Any:
        return copy.deepcopy(self._value, self._outside.copy())


def _is_mutable(value: Any) -> bool:
    if isinstance(value, np.ndarray | set | bytearray | collections.deque | SimpleNamespace):
        return True
    return not is_library(type(value).__module__) and not isinstance(value, type | ModuleType)


class Form:
    """A nest without its tensors."""

    def __init__(self, tree: Any, handles: list[TensorHandle], outside: Mapping[int, Any]) -> None:
        """Appends the handle of each tensor in `tree` to `handles`.

        `outside` has, by id, the objects that were there before the code that made `tree` ran.
        """

        def opens(value: Any) -> bool:
            if is_builtin(value) or not is_container(value) or id(value) in outside:
                return is_builtin(value)
            with contextlib.suppress(InvalidArgumentError):  # it holds itself
                return any(isinstance(x, Tensor) for x in leaves(value))
            return False

        def emptied(leaf: Any) -> Any:
            if isinstance(leaf, OpenSize):
                leaf.refuse()
            if isinstance(leaf, Tensor):
                return slot(leaf)
            # A view of an array from outside is that array's, whoever made it.
            owner = leaf.base if isinstance(leaf, np.ndarray) else None
            if _is_mutable(leaf) and id(leaf) not in outside and id(owner) not in outside:
                with contextlib.suppress(Exception):  # what can't be copied is returned as it is
                    return _Fresh(leaf, outside).copy
            return lambda: leaf

        def slot(x: Tensor) -> _Slot:
            parts = (x.indices, x.values) if isinstance(x, SparseGradient) else (x,)
            handles.extend([part.handle for part in parts])
            return _Slot(x.shape) if isinstance(x, SparseGradient) else _SLOT

        self._tree = map_leaves(emptied, tree, opens)

    def filled(self, handles: Sequence[TensorHandle]) -> Any:
        if self._tree is _SLOT:
            return Tensor(handles[0])
        tensors = map(Tensor, handles)

        def fill(slot: _Slot | Callable[[], Any]) -> Any:
            if not isinstance(slot, _Slot):
                return slot()
            x = next(tensors)
            return x if slot.sparse is None else SparseGradient(x, next(tensors), slot.sparse)

        return map_leaves(fill, self._tree)
