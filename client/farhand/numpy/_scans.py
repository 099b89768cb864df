"""Folds and scans along the first axis, by any binary function.

An associative one takes a number of ops that grows with the logarithm of the length. Each pairs
up neighbours, so a shard's elements stay where they are.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from farhand._array.manipulation import concat, stack
from farhand._array.searching import where
from farhand._tensor.tensor import Tensor

Binary: TypeAlias = Callable[[Tensor, Tensor], Tensor]
_Parts: TypeAlias = Sequence[Tensor]


def fold(function: Binary, x: Tensor, is_associative: bool) -> Tensor:
    """Combines the rows of `x`, of which there is at least one."""
    if not is_associative:
        return functools.reduce(function, x).copy()
    while len(x) > 1:
        pairs = function(x[:-1:2], x[1::2])
        x = concat([pairs, x[-1:]]) if len(x) % 2 else pairs
    return x[0].copy()


def scan(function: Binary, x: Tensor, is_associative: bool) -> Tensor:
    """Returns the fold of each run of rows that starts at the first."""
    if len(x) < 2:
        return x.copy()
    if not is_associative:
        return stack(itertools.accumulate(x, function))
    return _scan(lambda left, right: [function(left[0], right[0])], [x])[0]


def scan_groups(function: Binary, x: Tensor, groups: Tensor) -> Tensor:
    """Like `scan` by an associative function, but starts afresh wherever sorted `groups` change."""

    def combine(left: _Parts, right: _Parts) -> _Parts:
        return where(left[1] == right[1], function(left[0], right[0]), right[0]), right[1]

    return _scan(combine, [x, groups[:, *(None,) * (x.ndim - 1)]])[0]


def _scan(combine: Callable[[_Parts, _Parts], _Parts], parts: _Parts) -> _Parts:
    length = len(parts[0])
    if length < 2:
        return parts
    odds = _scan(combine, combine([x[:-1:2] for x in parts], [x[1::2] for x in parts]))
    evens = combine([x[: (length - 1) // 2] for x in odds], [x[2::2] for x in parts])
    results = [x.copy() for x in parts]
    for result, odd, even in zip(results, odds, evens, strict=True):
        result[1::2], result[2::2] = odd, even
    return results
