"""Vector norms and directions, which are right even where the elements' squares would overflow."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand_core.dtypes import Array, DType
from farhand_core.ops.base.calculus import conj, nonzero, over, real, times, widened
from farhand_core.ops.base.labels import MAX, MIN, SUM, Combine, along
from farhand_core.ops.base.promotion import accumulator, axes_of, inexact, real_of
from farhand_core.ops.base.registry import RESULT, Cut, Namespace, Pullback, define
from farhand_core.ops.base.scratch import copies
from farhand_core.ops.reductions import (
    Extent,
    extreme_dtype,
    folded,
    reduction,
    require_number,
    shared_among_ties,
    squares,
    with_slope,
)
from farhand_core.specs import TensorSpec

_PLAIN_ORDERS = (0, 1, math.inf, -math.inf)


def is_in_range(totals: Array) -> Any:
    """Tells whether sums of powers have neither overflowed nor lost a term to underflow."""
    least, greatest = _sound_range(totals.dtype)
    if totals.size == 1:
        return least <= totals.item() <= greatest
    return not totals.size or least <= totals.min() <= totals.max() <= greatest


@functools.cache
def _sound_range(dtype: DType) -> tuple[float, float]:
    limits = np.finfo(dtype)
    return float(limits.tiny / limits.eps), float(limits.max)


def scale_of(xp: Namespace, x: Array, axes: tuple[int, ...], extreme: str = "max") -> Any:
    """Returns the extreme magnitude over `axes`, or 1 where that would be no use as a divisor."""
    found = getattr(xp.abs(x), extreme)(axis=axes, keepdims=True)
    return xp.where(xp.isfinite(found) & (found > 0), found, 1)


def _norm_dtype(x: TensorSpec, extent: Extent, ord: float = 2.0) -> DType:
    require_number("ord", ord)
    if ord == -math.inf:
        extreme_dtype(x, extent)
    return real_of(inexact(x.dtype))


def _vector_norm(
    xp: Namespace, x: TensorSpec, extent: Extent, result: DType, ord: float = 2.0
) -> Callable[[Array], Any]:
    wide = accumulator(inexact(x.dtype))
    if x.size == 0:
        return lambda values: xp.full(extent.kept, 0 if ord >= 0 else math.inf)

    def partial(values: Array, **where: Any) -> Any:
        values = xp.asarray(values, wide)
        if ord == 2:
            return combine(squares(values), **where)
        if ord == 0:
            return combine(values != 0, **where)
        return combine(xp.abs(values) if ord in _PLAIN_ORDERS else xp.abs(values) ** ord, **where)

    def root(values: Array) -> Any:
        if is_in_range(totals := reduce(values)):
            return totals ** (1 / ord)
        values = xp.asarray(values, wide)
        scale = scale_of(xp, values, extent.axes, "max" if ord > 0 else "min")
        return reduce(xp.abs(values) / scale) ** (1 / ord) * scale

    combine = {math.inf: xp.max, -math.inf: xp.min}.get(ord, xp.sum)
    reduce = folded(xp, x, extent, partial, combine)
    return reduce if ord in _PLAIN_ORDERS else root


def _norm_slope(xp: Namespace, out: Any, x: Any, extent: Extent, ord: float = 2.0) -> Any:
    if ord == 0:
        return xp.zeros_like(x)
    if ord == 1:
        return xp.sign(x)
    if ord == 2:
        return xp.apply_op("direction", x, axis=extent.axes)
    if math.isinf(ord):
        return xp.sign(x) * shared_among_ties(xp, out, xp.abs(x), extent)
    if (wide := widened(xp, x)) is not x:
        x, out = wide, xp.linalg.vector_norm(wide, axis=extent.axes, keepdims=True, ord=ord)
    # Below the order 0, a single zero holds the norm at 0 whatever the other elements do.
    signs = xp.sign(x) if ord > 0 else xp.sign(x) * (out != 0)
    return times(xp, signs, (nonzero(xp, xp.abs(x)) / nonzero(xp, out)) ** (ord - 1))


def _norm_combine(ord: float = 2.0) -> Combine:
    def merge(xp: Namespace, a: Any, b: Any, share: float) -> Any:
        scale = xp.maximum(a, b) if ord > 0 else xp.minimum(a, b)
        scale = xp.where(xp.isfinite(scale) & (scale > 0), scale, 1)
        return ((a / scale) ** ord + (b / scale) ** ord) ** (1 / ord) * scale

    return {0: SUM, 1: SUM, math.inf: MAX, -math.inf: MIN}.get(ord, Combine(merge))


VECTOR_NORM = reduction(
    "vector_norm", _norm_dtype, _vector_norm, _norm_combine, **with_slope(_norm_slope)
)


def _direction_infer(x: TensorSpec, *, axis: tuple[int, ...]) -> TensorSpec:
    axes_of(x.shape, axis)
    return TensorSpec(x.shape, inexact(x.dtype))


def _direction(xp: Namespace, x: Any, *, axis: tuple[int, ...]) -> Any:
    x = xp.asarray(x)
    dtype = inexact(x.dtype)
    x = x.astype(accumulator(dtype), copy=False)
    totals = squares(x).sum(axis=axis, keepdims=True)
    if x.size and not is_in_range(totals):
        is_infinite = xp.isinf(x)
        x = xp.where(is_infinite.any(axis=axis, keepdims=True), xp.sign(x) * is_infinite, x)
        x = x / scale_of(xp, x, axis)
        totals = xp.maximum(squares(x).sum(axis=axis, keepdims=True), 0.5)  # zeros stay zeros
    return xp.asarray(x / xp.sqrt(totals), dtype)


def _direction_rule(xp: Namespace, v: Any, out: Any, x: Any, *, axis: tuple[int, ...]) -> Any:
    along = xp.sum(real(xp, times(xp, v, conj(xp, out))), axis=axis, keepdims=True)
    length = xp.linalg.vector_norm(widened(xp, x), axis=axis, keepdims=True)
    return over(xp, v - times(xp, along, out), nonzero(xp, length))


DIRECTION = define(
    name="direction",
    infer=_direction_infer,
    axes=along("axis"),
    kernel=_direction,
    scratch=copies(2),
    cut=Cut(),
    vjp=[Pullback(_direction_rule, (0, RESULT))],
    jvp=lambda xp, tangents, out, x, *, axis: _direction_rule(xp, tangents[0], out, x, axis=axis),
)
"""`x` over its length, and 0 where that is 0: the slope of a norm."""
