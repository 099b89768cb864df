"""Functions that treat a tensor as a set.

The `unique_*` functions wait for the number of distinct values. They give those in ascending
order, and count each NaN as distinct.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from farhand._tensor import Tensor, apply, apply_many, as_tensor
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
    return UniqueAllResult(*apply_many(UNIQUE, as_tensor(x), inverse=True, counts=True))


def unique_counts(x: Any, /) -> UniqueCountsResult:
    """Returns the distinct values, and how often each occurs."""
    return UniqueCountsResult(*apply_many(UNIQUE, as_tensor(x), inverse=False, counts=True))


def unique_inverse(x: Any, /) -> UniqueInverseResult:
    """Returns the distinct values, and the indices into them that rebuild `x`."""
    values, _, inverse = apply_many(UNIQUE, as_tensor(x), inverse=True, counts=False)
    return UniqueInverseResult(values, inverse)


def unique_values(x: Any, /) -> Tensor:
    """Returns the distinct values, in ascending order."""
    return apply_many(UNIQUE, as_tensor(x), inverse=False, counts=False)[0]


def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Tensor:
    """Tells for each element of `x1` whether it is in `x2`, or with `invert`, whether it isn't."""
    return apply(ISIN, x1, x2, invert=bool(invert))
