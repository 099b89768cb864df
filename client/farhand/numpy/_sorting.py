"""Functions that sort, search and treat arrays as sets. Each sort is stable, for every `kind`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from farhand._array import searching, sets, sorting
from farhand._array.manipulation import concat, moveaxis
from farhand._base.conversion import to_ints
from farhand._tensor.tensor import Tensor
from farhand.numpy._operands import (
    axis_in,
    cast,
    counting,
    filled,
    flat_or_along,
    require,
    tensor,
    tensors,
)
from farhand.numpy._routing import implements, numpys
from farhand_core.dtypes import bool_, complex64, complex128
from farhand_core.errors import InvalidTypeError


def _sortable(a: Any, order: Any) -> Tensor:
    x = tensor(a)
    require(order is None, "`order` names fields, and a tensor has none")
    return x


@numpys
def sort(
    a: Any, axis: int | None = -1, kind: Any = None, order: Any = None, *, stable: Any = None
) -> Tensor:
    return sorting.sort(_sortable(a, order), axis)


@numpys
def argsort(
    a: Any, axis: int | None = -1, kind: Any = None, order: Any = None, *, stable: Any = None
) -> Tensor:
    return sorting.argsort(_sortable(a, order), axis)


def _partitionable(a: Any, kth: Any, axis: int | None, order: Any) -> tuple[Tensor, int]:
    x, axis = flat_or_along(_sortable(a, order), axis)
    size = x.shape[axis]
    are_places = all(-size <= place < size for place in to_ints(kth, "kth"))
    require(are_places or not x.size, f"kth={kth} is out of bounds for an axis of size {size}")
    return x, axis


@numpys
def partition(
    a: Any, kth: Any, axis: int | None = -1, kind: Any = "introselect", order: Any = None
) -> Tensor:
    """NumPy's `partition`. It sorts, which partitions at every place."""
    return sorting.sort(*_partitionable(a, kth, axis, order), stable=False)


@numpys
def argpartition(
    a: Any, kth: Any, axis: int | None = -1, kind: Any = "introselect", order: Any = None
) -> Tensor:
    return sorting.argsort(*_partitionable(a, kth, axis, order), stable=False)


@numpys
def sort_complex(a: Any) -> Tensor:
    x = sorting.sort(tensor(a))
    if x.dtype.kind == "c":
        return x
    return cast(x, complex64 if x.dtype.char in "bhBH" else complex128)


@numpys
def lexsort(keys: Any, axis: int = -1) -> Tensor:
    if not len(keys):
        raise InvalidTypeError("lexsort: needs at least one key")
    first, *others = tensors(*keys)
    require(all(key.shape == first.shape for key in others), "lexsort: the keys differ in shape")
    if first.ndim == 0:
        return first.argsort()[0]
    order = sorting.argsort(first, axis)
    for key in others:
        refined = sorting.argsort(searching.take_along_axis(key, order, axis), axis)
        order = searching.take_along_axis(order, refined, axis)
    return order


@numpys
def searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Tensor:
    x, values = tensors(a, v)
    return searching.searchsorted(x, values, side, sorter)


@numpys
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    x, wanted = tensor(ar), (True, return_index, return_inverse, return_counts)
    if axis is not None and (axis_in(x, axis) or x.ndim > 1):
        found: Any = _unique_slices(x, axis)
    elif equal_nan:
        return sets.unique(x, *wanted[1:])
    else:
        found = sets.unique_all(x)
    parts = tuple(part for part, keep in zip(found, wanted, strict=True) if keep)
    return parts if parts[1:] else parts[0]


def _unique_slices(x: Tensor, axis: int) -> tuple[Tensor, ...]:
    slices = moveaxis(x, axis, 0)
    rows = slices.reshape(len(slices), math.prod(slices.shape[1:]))
    order = lexsort(rows.T[::-1]) if rows.shape[1] else counting(len(rows), x)
    rows = rows[order]
    is_new = concat([filled(min(len(rows), 1), True, x, bool_), (rows[1:] != rows[:-1]).any(1)])
    (starts,) = is_new.nonzero()
    inverse = (is_new.cumsum() - 1)[sorting.argsort(order, stable=False)]
    counts = concat([starts[1:], [len(rows)]])[: len(starts)] - starts
    return moveaxis(slices[order[starts]], 0, axis), order[starts], inverse, counts


def _standard(function: Callable[[Tensor], Any]) -> Callable[..., Any]:
    return implements(name=function.__name__)(lambda x: function(tensor(x)))


unique_all, unique_counts = _standard(sets.unique_all), _standard(sets.unique_counts)
unique_inverse, unique_values = _standard(sets.unique_inverse), _standard(sets.unique_values)


@numpys
def isin(
    element: Any,
    test_elements: Any,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: Any = None,
) -> Tensor:
    require(kind in (None, "sort", "table"), f"isin: the kind is 'sort' or 'table', not {kind!r}")
    x, candidates = tensors(element, test_elements)
    return sets.isin(x, candidates, invert=invert)


def _members(x: Tensor, assume_unique: bool) -> Tensor:
    return x.reshape(-1) if assume_unique else sets.unique(x)


@numpys
def union1d(ar1: Any, ar2: Any) -> Tensor:
    return _members(concat(tensors(ar1, ar2), None), False)


@numpys
def intersect1d(
    ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False
) -> Any:
    x, y = tensors(ar1, ar2)
    if not return_indices:
        both = sorting.sort(concat([_members(x, assume_unique), _members(y, assume_unique)]))
        return both[:-1][both[1:] == both[:-1]]
    (x, in_x), (y, in_y) = sets.unique(x, True), sets.unique(y, True)
    order = sorting.argsort(both := concat([x, y]))
    both, origins = both[order], concat([in_x, in_y])[order]
    (pairs,) = (both[1:] == both[:-1]).nonzero()
    return both[pairs], origins[pairs], origins[pairs + 1]


@numpys
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Tensor:
    x, y = tensors(ar1, ar2)
    x = _members(x, assume_unique)
    return x[sets.isin(x, y, invert=True)]


@numpys
def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Tensor:
    both = concat([_members(x, assume_unique) for x in tensors(ar1, ar2)])
    values, counts = sets.unique_counts(both)
    return values[counts == 1]
