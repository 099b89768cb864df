"""The slope of a norm along a split axis."""

from __future__ import annotations

import math
from typing import Any

from farhand._sharding.builder import Builder, Sharded
from farhand._sharding.planning import algorithm
from farhand_core.ops.base.promotion import accumulator, axes_of, inexact
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.norms import DIRECTION


@algorithm(DIRECTION)
def direction(plan: Builder, op: OpDef, x: Sharded, *, axis: tuple[int, ...]) -> Any:
    """Divides by the largest magnitude first, since the length itself may overflow."""
    if not set(axes_of(x.shape, axis)) & set(x.layout.cut_axes) or not x.spec.size:
        return NotImplemented
    xp, dtype = plan.xp, inexact(x.dtype)
    x = x.astype(accumulator(dtype))
    peak = xp.vector_norm(x, axis=axis, keepdims=True, ord=math.inf)
    scaled = x / xp.where(xp.isfinite(peak) & (peak > 0), peak, 1)
    x = xp.where(xp.isinf(peak), xp.sign(x) * xp.isinf(x), scaled)
    length = xp.vector_norm(x, axis=axis, keepdims=True, ord=2.0)
    return (x / xp.maximum(length, 0.5)).astype(dtype)  # zeros stay zeros
