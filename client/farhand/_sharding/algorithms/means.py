"""A mean and its transpose, which divide by the length of the whole."""

from __future__ import annotations

import math
from typing import Any

from farhand._sharding.algorithms.tiling import is_cut_along
from farhand._sharding.builder import Builder, Sharded
from farhand._sharding.planning import algorithm
from farhand_core.ops.base.promotion import Axes, accumulator, axes_of, inexact
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.reductions import MEAN, SPREAD, SUM


@algorithm(MEAN)
def mean(plan: Builder, op: OpDef, x: Sharded, *, axis: Axes = None, keepdims: bool = False) -> Any:
    """Divides once, at the end. A weighted mean of means would round where one device doesn't."""
    axes, dtype = axes_of(x.shape, axis), inexact(x.dtype)
    if not is_cut_along(x, axes):
        return NotImplemented
    total = plan.apply(SUM, x, axis=axis, keepdims=keepdims, dtype=accumulator(dtype))
    return (total / math.prod([x.shape[each] for each in axes])).astype(dtype)


@algorithm(SPREAD)
def spread(plan: Builder, op: OpDef, g: Any, *, mean: bool, **attrs: Any) -> Any:
    if not mean or not isinstance(g, Sharded):
        return NotImplemented
    shape, dtype = attrs["shape"], inexact(g.dtype)
    length = math.prod([shape[each] for each in axes_of(shape, attrs["axis"])])
    return plan.apply(
        op, (g.astype(accumulator(dtype)) / length).astype(dtype), mean=False, **attrs
    )
