"""Functions that reshape, turn and split arrays. Most give views."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand._array import manipulation
from farhand._array.manipulation import with_axes
from farhand._base.conversion import to_int, to_ints
from farhand._tensor.layouts import layout
from farhand._tensor.tensor import Tensor
from farhand.numpy._operands import axis_in, filled, placed, require, tensor, tensors
from farhand.numpy._routing import implements, numpys
from farhand_core.dtypes import Array
from farhand_core.numpy_errors import AxisError
from farhand_core.ops.base.operands import axis_indices


@numpys
def reshape(a: Any, /, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Tensor:
    return tensor(a).reshape(shape, order=order or "C", copy=copy)


@numpys
def ravel(a: Any, order: Any = "C") -> Tensor:
    return tensor(a).ravel(order or "C")


@numpys
def transpose(a: Any, axes: Any = None) -> Tensor:
    return manipulation.transpose(tensor(a), axes)


@numpys
def matrix_transpose(x: Any, /) -> Tensor:
    return tensor(x).mT


@numpys
def swapaxes(a: Any, axis1: int, axis2: int) -> Tensor:
    return tensor(a).swapaxes(axis1, axis2)


@numpys
def moveaxis(a: Any, source: Any, destination: Any) -> Tensor:
    return manipulation.moveaxis(tensor(a), source, destination)


@numpys
def rollaxis(a: Any, axis: int, start: int = 0) -> Tensor:
    axis = axis_in(a := tensor(a), axis)
    if not -a.ndim <= start <= a.ndim:
        raise AxisError(f"rollaxis: the start {start} is out of bounds for {a.ndim} axes")
    start += a.ndim if start < 0 else 0
    return manipulation.moveaxis(a, axis, start - 1 if axis < start else start)


@numpys
def expand_dims(a: Any, axis: Any) -> Tensor:
    return manipulation.expand_dims(tensor(a), axis)


@numpys
def squeeze(a: Any, axis: Any = None) -> Tensor:
    return manipulation.squeeze(tensor(a), axis)


def _at_least(name: str, view: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    def views(*arys: Any) -> Any:
        found = tuple(view(x._as_array()) for x in tensors(*arys))
        return found[0] if len(found) == 1 else found

    return implements(name=name)(views)


atleast_1d = _at_least("atleast_1d", lambda x: with_axes(x, 1))
atleast_2d = _at_least("atleast_2d", lambda x: with_axes(x, 2))
atleast_3d = _at_least("atleast_3d", lambda x: with_axes(x, 2)[..., None] if x.ndim < 3 else x)


@numpys
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Tensor:
    return manipulation.broadcast_to(tensor(array), shape)


@numpys
def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Tensor, ...]:
    return manipulation.broadcast_arrays(*tensors(*args))


@numpys
def flip(m: Any, axis: Any = None) -> Tensor:
    return manipulation.flip(tensor(m), axis)


@numpys
def fliplr(m: Any) -> Tensor:
    return manipulation.flip(tensor(m), 1)


@numpys
def flipud(m: Any) -> Tensor:
    return manipulation.flip(tensor(m), 0)


@numpys
def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Tensor:
    require(len(axes) == 2, f"rot90: turns in the plane of two axes, not of {axes}")
    first, second = axis_indices(axes, (m := tensor(m)).ndim)
    flips: list[tuple[int, ...]] = [(), (second,), (first, second), (first,)]
    turned = manipulation.flip(m, flips[k % 4])
    return turned.swapaxes(first, second) if k % 2 else turned


@numpys
def roll(a: Any, shift: Any, axis: Any = None) -> Tensor:
    return manipulation.roll(tensor(a), shift, axis)


@numpys
def tile(A: Any, reps: Any) -> Tensor:
    return manipulation.tile(tensor(A), reps)._as_array()


@numpys
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Tensor:
    return manipulation.repeat(placed(a, repeats), repeats, axis)


@numpys
def resize(a: Any, new_shape: Any) -> Tensor:
    flat, shape = tensor(a).reshape(-1), to_ints(new_shape, "a size")
    require(min(shape, default=0) >= 0, f"resize: the shape {shape} has a negative size")
    if not flat.size:
        return filled(shape, 0, flat)
    count = math.prod(shape)
    return manipulation.tile(flat[:count], -(-count // flat.size))[:count].reshape(shape)


@numpys
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    return manipulation.split(tensor(ary), indices_or_sections, axis)


@numpys
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    return manipulation.array_split(tensor(ary), indices_or_sections, axis)


def _splitter(name: str, axis: int, ndim: int) -> Callable[..., list[Tensor]]:
    def cut(ary: Any, indices_or_sections: Any) -> list[Tensor]:
        x = tensor(ary)
        require(x.ndim >= ndim, f"{name}: needs at least {ndim} axes, but got the shape {x.shape}")
        return manipulation.split(x, indices_or_sections, min(axis, x.ndim - 1))

    return implements(name=name)(cut)


vsplit = _splitter("vsplit", 0, 2)
hsplit = _splitter("hsplit", 1, 1)
dsplit = _splitter("dsplit", 2, 3)


@numpys
def unstack(x: Any, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    return manipulation.unstack(tensor(x), axis=axis)


@numpys
def trim_zeros(filt: Any, trim: Any = "fb", axis: Any = None) -> Any:
    """NumPy's `trim_zeros`, which waits for the ends. A list or a tuple stays one."""
    if not isinstance(filt, Tensor):
        return np.trim_zeros(filt, trim, axis)
    trim = trim.lower()
    require(trim in ("f", "b", "fb", "bf"), f"trim_zeros: can't trim the sides {trim!r}")
    every = range(filt.ndim)
    key = [slice(None)] * filt.ndim
    for one in every if axis is None else axis_indices(to_ints(axis, "an axis"), filt.ndim):
        used = filt.any(tuple(other for other in every if other != one))
        first = to_int(used.argmax(), "a position") if used.any() else None
        stop = 0 if first is None else len(used) - int(used[::-1].argmax()) if "b" in trim else None
        key[one] = slice(first if "f" in trim else None, stop)
    return filt[*key] if key else filt


@numpys
def shares_memory(a: Any, b: Any, /, max_work: Any = -1) -> bool:
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        return np.shares_memory(a, b, max_work)
    test = functools.partial(np.shares_memory, max_work=max_work)
    return isinstance(a, Tensor) and isinstance(b, Tensor) and _overlap(a, b, test)


@numpys
def may_share_memory(a: Any, b: Any, /, max_work: Any = 0) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return _overlap(a, b, functools.partial(np.may_share_memory, max_work=max_work))
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        return np.may_share_memory(a, b, max_work)
    # A read-only array may be `np.asarray(tensor)`. NumPy's `permutation` asks, then copies.
    return any(isinstance(x, np.ndarray) and not x.flags.writeable for x in (a, b))


def _overlap(a: Tensor, b: Tensor, test: Callable[[Array, Array], bool]) -> bool:
    """Applies NumPy's `shares_memory` or `may_share_memory` to two tensors."""
    if a._root is not b._root:
        return False
    paths = [x._step.path() if x._step else ((), []) for x in (a, b)]
    first, second = (layout(a._root._spec, *path, exact=True) for path in paths)
    return a is b if first is None or second is None else bool(test(first, second))


permute_dims = transpose
