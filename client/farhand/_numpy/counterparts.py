"""NumPy functions that rearrange or search, and that `farhand` lacks or defines otherwise.

Each stands in for NumPy's of its name, or returns `NotImplemented` to leave a case to that.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand import linalg
from farhand._array import (
    comparison,
    distributions,
    elementwise,
    manipulation,
    products,
    searching,
    sorting,
)
from farhand._array.manipulation import with_axes
from farhand._base.conversion import to_array, to_ints
from farhand._tensor.arguments import as_tensors
from farhand._tensor.layouts import layout
from farhand._tensor.tensor import Tensor
from farhand_core.dtypes import Array
from farhand_core.ops.base.operands import axis_index, axis_indices
from farhand_core.ops.base.promotion import is_integral
from farhand_core.ops.manipulation import PAD_MODES

_ABSENT: Any = object()


def _for_each(view: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    def views(*arys: Any) -> Any:
        found = tuple(
            view(x) if isinstance(x, Tensor) else getattr(np, view.__name__)(x) for x in arys
        )
        return found[0] if len(found) == 1 else found

    return views


@_for_each
def atleast_1d(x: Tensor) -> Tensor:
    return with_axes(x, 1)


@_for_each
def atleast_2d(x: Tensor) -> Tensor:
    return with_axes(x, 2)


@_for_each
def atleast_3d(x: Tensor) -> Tensor:
    return with_axes(x, 2)[..., None] if x.ndim < 3 else x


def reshape(a: Tensor, /, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Tensor:
    return a.reshape(shape, order=order or "C", copy=copy)


def rollaxis(a: Tensor, axis: int, start: int = 0) -> Any:
    if not -a.ndim <= start <= a.ndim:
        return NotImplemented
    axis, start = axis_index(axis, a.ndim), start + a.ndim if start < 0 else start
    return manipulation.moveaxis(a, axis, start - 1 if axis < start else start)


def rot90(m: Tensor, k: int = 1, axes: Any = (0, 1)) -> Tensor:
    first, second = axis_indices(axes, m.ndim)
    flips: list[tuple[int, ...]] = [(), (second,), (first, second), (first,)]
    turned = manipulation.flip(m, flips[k % 4])
    return turned.swapaxes(first, second) if k % 2 else turned


def shares_memory(a: Any, b: Any, /, max_work: Any = -1) -> bool:
    test = functools.partial(np.shares_memory, max_work=max_work)
    return isinstance(a, Tensor) and isinstance(b, Tensor) and _overlap(a, b, test)


def may_share_memory(a: Any, b: Any, /, max_work: Any = 0) -> bool:
    """A read-only array may be `np.asarray(tensor)`. NumPy's `permutation` asks, then copies."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return _overlap(a, b, functools.partial(np.may_share_memory, max_work=max_work))
    return any(isinstance(x, np.ndarray) and not x.flags.writeable for x in (a, b))


def nan_to_num(
    x: Tensor, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Tensor:
    result = elementwise.nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf)
    if copy or x._is_scalar:
        return result
    if not is_integral(x.dtype):
        x[...] = result
    return x if x.ndim else result


def column_stack(tup: Any) -> Tensor:
    parts = [with_axes(x, 1) for x in as_tensors(*tup)]
    return manipulation.concat([x[:, None] if x.ndim == 1 else x for x in parts], axis=1)


def dstack(tup: Any) -> Tensor:
    return manipulation.concat(map(atleast_3d, as_tensors(*tup)), axis=2)


def append(arr: Any, values: Any, axis: int | None = None) -> Tensor:
    return manipulation.concat(as_tensors(arr, values), axis=axis)


def hsplit(ary: Tensor, indices_or_sections: Any) -> list[Tensor]:
    return manipulation.split(ary, indices_or_sections, 1 if ary.ndim > 1 else 0)


def vsplit(ary: Tensor, indices_or_sections: Any) -> Any:
    return manipulation.split(ary, indices_or_sections) if ary.ndim > 1 else NotImplemented


def dsplit(ary: Tensor, indices_or_sections: Any) -> Any:
    return manipulation.split(ary, indices_or_sections, 2) if ary.ndim > 2 else NotImplemented


def pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in PAD_MODES or isinstance(pad_width, dict):
        return NotImplemented
    return manipulation.pad(array, pad_width, mode, constant_values=constant_values)


def clip(
    a: Any,
    a_min: Any = _ABSENT,
    a_max: Any = _ABSENT,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    if a_min is _ABSENT and a_max is _ABSENT:
        return Tensor.clip(a, min, max, out)
    if a_min is _ABSENT or a_max is _ABSENT or min is not None or max is not None:
        return NotImplemented  # for NumPy to refuse
    return Tensor.clip(a, a_min, a_max, out)


def fill_diagonal(a: Any, val: Any) -> Any:
    if not isinstance(a, Tensor) or a.ndim != 2:
        return NotImplemented
    count = min(a.shape)
    if as_tensors(val)[0].shape not in ((), (count,)):
        return NotImplemented
    a[range(count), range(count)] = val
    return None


def size(a: Tensor, axis: Any = None) -> int:
    if axis is None:
        return a.size
    return math.prod(a.shape[one] for one in axis_indices(to_ints(axis, "an axis"), a.ndim))


def sort(a: Tensor, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    return sorting.sort(a, axis)


def argsort(a: Tensor, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    return sorting.argsort(a, axis)


def partition(a: Tensor, kth: Any, axis: int | None = -1) -> Any:
    """What is sorted is partitioned at every place."""
    return sorting.sort(a, axis, stable=False) if _are_places(a, kth, axis) else NotImplemented


def argpartition(a: Tensor, kth: Any, axis: int | None = -1) -> Any:
    return sorting.argsort(a, axis, stable=False) if _are_places(a, kth, axis) else NotImplemented


def _are_places(a: Any, kth: Any, axis: int | None) -> bool:
    if not isinstance(a, Tensor):
        return False
    count = size(a, axis)
    return all(-count <= place < count for place in to_ints(kth, "kth"))


def where(condition: Any, /, *choices: Any) -> Any:
    """For NumPy, `None` is a value to choose."""
    is_ours = len(choices) <= 2 and all(choice is not None for choice in choices)
    return searching.where(condition, *choices) if is_ours else NotImplemented


def argwhere(a: Tensor) -> Any:
    return manipulation.stack(searching.nonzero(a), axis=1) if a.ndim else NotImplemented


def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges = bins if isinstance(bins, Tensor) else to_array(bins)  # checked here, they cost no wait
    x, bins = as_tensors(x, bins)
    if x.dtype.kind == "c" or edges.ndim != 1 or not (edges[1:] >= edges[:-1]).all():
        return NotImplemented
    return searching.searchsorted(bins, x, "left" if right else "right")


def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = False, weights: Any = None
) -> Any:
    if isinstance(bins, str) or np.iscomplexobj(weights):
        return NotImplemented
    return distributions.histogram(a, bins, range, density, weights)


def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    try:
        first, second = as_tensors(a1, a2)
    except (TypeError, ValueError):
        return NotImplemented
    return comparison.array_equal(first, second, equal_nan)


def einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Any:
    return products.einsum(subscripts, *operands) if isinstance(subscripts, str) else NotImplemented


def qr(a: Tensor, mode: Any = "reduced") -> Any:
    return linalg.qr(a, mode=mode) if mode in ("reduced", "complete") else NotImplemented


def svd(a: Tensor, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    return linalg.svd(a, full_matrices) if compute_uv else linalg.svdvals(a)


def pinv(a: Any, rcond: Any = 1e-15) -> Tensor:
    """NumPy's default tolerance is not the standard's."""
    return linalg.pinv(a, rtol=1e-15 if rcond is None else rcond)


def matrix_rank(a: Any, *, rtol: Any = None) -> Any:
    return linalg.matrix_rank(a, rtol=rtol) if np.ndim(a) > 1 else NotImplemented


def _overlap(a: Tensor, b: Tensor, test: Callable[[Array, Array], bool]) -> bool:
    """Applies NumPy's `shares_memory` or `may_share_memory` to two tensors."""
    if a._root is not b._root:
        return False
    paths = [x._step.path() if x._step else ((), []) for x in (a, b)]
    first, second = (layout(a._root._spec, *path, exact=True) for path in paths)
    return a is b if first is None or second is None else bool(test(first, second))
