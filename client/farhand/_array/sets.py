"""Functions that treat a tensor as a set.

The `unique_*` functions wait for the number of distinct values. They give those in ascending
order, and count each NaN as distinct.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from farhand._array.elementwise import isnan, minimum
from farhand._array.statistics import cumulative_sum
from farhand._tensor.tensor import Tensor, apply, apply_many, as_tensor
from farhand_core.ops.sorting import ISIN, UNIQUE


class UniqueAllResult(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def unique_all(x: Any, /) -> UniqueAllResult:
    """Returns the distinct values, their first flat positions, the inverse and their counts."""
    values, indices, inverse, counts = apply_many(UNIQUE, as_tensor(x), inverse=True, counts=True)
    return UniqueAllResult(values, indices, inverse._as_array(), counts)


def unique_counts(x: Any, /) -> UniqueCountsResult:
    """Returns the distinct values, and how often each occurs."""
    return UniqueCountsResult(*apply_many(UNIQUE, as_tensor(x), inverse=False, counts=True))


def unique_inverse(x: Any, /) -> UniqueInverseResult:
    """Returns the distinct values, and the indices into them that rebuild `x`."""
    values, _, inverse = apply_many(UNIQUE, as_tensor(x), inverse=True, counts=False)
    return UniqueInverseResult(values, inverse._as_array())


def unique_values(x: Any, /) -> Tensor:
    """Returns the distinct values, in ascending order."""
    return apply_many(UNIQUE, as_tensor(x), inverse=False, counts=False)[0]


def unique(
    x: Any, /, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    """Returns the distinct values, or a tuple of them and the other parts of `unique_all`.

    As in NumPy, and unlike in the `unique_*` functions, all NaNs count as one value.
    """
    x = as_tensor(x)
    wanted = True, return_index, return_inverse, return_counts
    if not any(wanted[1:]):
        values = unique_values(x)
        return values if x.dtype.kind in "biu" else values[_to_first_nan(values)]
    found = unique_all(x) if x.dtype.kind in "biu" else _with_one_nan(unique_all(x))
    return tuple(part for part, keep in zip(found, wanted, strict=True) if keep)


def _to_first_nan(values: Tensor) -> Tensor:
    """Returns a mask that drops all but the first of the NaNs that sorted values end in."""
    return cumulative_sum(isnan(values)) <= 1


def _with_one_nan(found: UniqueAllResult) -> UniqueAllResult:
    kept = _to_first_nan(found.values)
    values = found.values[kept]
    return UniqueAllResult(
        values,
        found.indices[kept],
        minimum(found.inverse_indices, kept.sum() - 1)._as_array(),
        found.counts[kept] + isnan(values) * (~kept).sum(),
    )


def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Tensor:
    """Tells for each element of `x1` whether it is in `x2`, or with `invert`, whether it isn't."""
    return apply(ISIN, x1, x2, invert=bool(invert))._as_array()
