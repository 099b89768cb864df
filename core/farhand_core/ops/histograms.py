"""Ops that count values into bins, and find the bins' edges where the values are."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from farhand_core.dtypes import Array, DType, float64, int64, is_bfloat16
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.base.labels import SUM, Specs, Unlabelled, subscripts
from farhand_core.ops.base.operands import agreed
from farhand_core.ops.base.promotion import accumulator, inexact, require_real
from farhand_core.ops.base.registry import Cut, Namespace, Pullback, define
from farhand_core.specs import TensorSpec

_BLOCK = 1 << 14
"""Values that are sorted at a time, unless there are more bins than that."""

_WEIGHTED_BLOCK = 1 << 16
"""Weighing takes many short passes, between which threads hand the GIL around."""


def edge_dtype(dtype: DType) -> DType:
    """Returns the dtype of equal bins for values of `dtype`."""
    return accumulator(dtype) if is_bfloat16(dtype) else inexact(dtype)


def _edges_infer(low: TensorSpec, high: TensorSpec, *, bins: int) -> TensorSpec:
    require_real(low, high)
    if low is not high or low.ndim or operator.index(bins) < 1:
        raise InvalidArgumentError(f"can't make {bins} bins from a {low} to a {high}")
    return TensorSpec((bins + 1,), edge_dtype(low.dtype))


def _edges(xp: Namespace, low: Any, high: Any, *, bins: int) -> Any:
    extremes = np.array([float(low), float(high)], edge_dtype(xp.asarray(low).dtype))
    return xp.asarray(np.histogram_bin_edges(extremes, bins))


BIN_EDGES = define(
    name="bin_edges",
    infer=_edges_infer,
    axes=Unlabelled("each edge depends on its position in the whole"),
    kernel=_edges,
    scratch=lambda operands, results, *, bins: 9 * bins,
    vjp=[None, None],
)
"""The edges of equal bins, given the least and the greatest of the values."""


def _infer(x: TensorSpec, edges: TensorSpec, weights: TensorSpec | None = None) -> TensorSpec:
    require_real(x, edges, weights or x)
    if x.ndim != 1 or edges.ndim != 1 or not edges.size:
        raise InvalidArgumentError(f"needs vectors of values and edges, not {x} and {edges}")
    if weights is not None and agreed(weights.shape, x.shape) is None:
        raise InvalidArgumentError(f"weights of shape {weights.shape} don't match {x.shape}")
    return TensorSpec((edges.size - 1,), int64 if weights is None else float64)


def _histogram(xp: Namespace, x: Array, edges: Array, weights: Array | None = None) -> Any:
    dtype = np.result_type(accumulator(x.dtype), accumulator(edges.dtype))
    edges = edges.astype(dtype, copy=False)
    totals = xp.zeros(len(edges) - 1, int64 if weights is None else float64)
    step = max(
        _BLOCK if weights is None else _WEIGHTED_BLOCK, len(edges), 0 if xp is np else len(x)
    )
    for start in range(0, len(x) if len(totals) else 0, step):
        values = x[start : start + step].astype(dtype)
        if weights is None:
            values.sort()
            below = values.searchsorted(edges)
            below[-1:] = values.searchsorted(edges[-1:], "right")
            totals += below[1:] - below[:-1]
        else:
            shares = weights[start : start + step].astype(float64, copy=False)
            totals += xp.bincount(_slots(xp, values, edges), shares, len(edges) + 1)[1:-1]
    return totals


def _slots(xp: Namespace, values: Array, edges: Array) -> Any:
    """Numbers the bins from 1. The slots before and after them take what lies outside, and NaN.

    It guesses that the bins are equal, and searches only for the values that prove it wrong.
    """
    low, high, bins = edges[:1].astype(float64), edges[-1:].astype(float64), len(edges) - 1
    slots = ((values - low) * (bins / (high - low))).astype(int64).clip(0, bins - 1)
    is_right = edges.take(slots) <= values
    slots += 1
    is_right &= values < edges.take(slots)
    (wrong,) = (~is_right).nonzero()
    others = values[wrong]
    slots[wrong] = edges.searchsorted(others, "right") - (others == edges[-1:])
    return slots


def _scratch(operands: Specs, results: Specs) -> int:
    return 80 * operands[1].size


def _by_weights(xp: Namespace, g: Any, out: Any, x: Any, edges: Any, weights: Any) -> Any:
    return xp.pad(g, 1)[xp.searchsorted(edges, x, side="right") - (x == edges[-1:])]


HISTOGRAM = define(
    name="histogram",
    infer=_infer,
    axes=subscripts("n,_,n->_", SUM),
    kernel=_histogram,
    scratch=_scratch,
    cut=Cut(),
    vjp=lambda position, count: Pullback(_by_weights, reads=(0, 1)) if position == 2 else None,
    linear=True,
)
"""How many values, or how much of their weights, each bin has. The last includes its upper edge."""
