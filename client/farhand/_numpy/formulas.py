"""NumPy's mathematical functions that `farhand` lacks, as formulas over those that it has.

Each stands in for NumPy's of its name, or returns `NotImplemented` to leave a case to that.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from farhand import linalg
from farhand._array import distributions, elementwise, manipulation, products, searching, statistics
from farhand._array.data_types import result_type
from farhand._array.manipulation import with_axes
from farhand._tensor.arguments import as_tensors, scalar_if_0d, to_axes
from farhand._tensor.fetch import confirmed
from farhand._tensor.tensor import Tensor, apply
from farhand_core.ops.base.calculus import sliced
from farhand_core.ops.base.operands import axis_index
from farhand_core.ops.base.promotion import accumulator, axes_of, inexact, is_integral, real_of
from farhand_core.ops.identities import TOTAL_WEIGHT

# Statistics


def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return statistics.mean(a, axis, keepdims=keepdims)
    a, weights = as_tensors(a, weights)
    if weights.shape != a.shape:
        if type(axis) is not int or weights.shape != (a.shape[axis_index(axis, a.ndim)],):
            return NotImplemented
        weights = weights.reshape([-1 if one == axis % a.ndim else 1 for one in range(a.ndim)])
    weights = weights.astype(result_type(inexact(a.dtype), weights), copy=False)
    total = confirmed(apply(TOTAL_WEIGHT, weights.sum(axis, keepdims=keepdims)))
    return (a * weights).sum(axis, keepdims=keepdims) / total


def ptp(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    covariance = distributions.cov(x, y, rowvar)
    if covariance.ndim == 0:
        return covariance / covariance
    deviations = elementwise.sqrt(covariance.diagonal().real)
    correlation = covariance / deviations[:, None] / deviations
    return correlation if correlation.dtype.kind == "c" else correlation.clip(-1, 1)


def _without_nans(a: Tensor, fill: float) -> Tensor:
    return a if is_integral(a.dtype) else searching.where(elementwise.isnan(a), fill, a)


def nansum(a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return _without_nans(a, 0).sum(axis, dtype, keepdims=keepdims)


def nanmean(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    wide = a.astype(accumulator(inexact(a.dtype)), copy=False)
    count = (~elementwise.isnan(a)).sum(axis, keepdims=keepdims)
    return (nansum(wide, axis, keepdims=keepdims) / count).astype(inexact(a.dtype), copy=False)


def nanvar(a: Tensor, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    wide = a.astype(accumulator(inexact(a.dtype)), copy=False)
    missing = elementwise.isnan(a)
    deviations = searching.where(missing, 0, wide - nanmean(wide, axis, keepdims=True))
    squares = elementwise.square(abs(deviations)).sum(axis, keepdims=keepdims)
    freedom = (~missing).sum(axis, keepdims=keepdims) - ddof
    variance = squares / searching.where(freedom > 0, freedom, math.nan)
    return variance.astype(real_of(inexact(a.dtype)), copy=False)


def nanstd(a: Tensor, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    return elementwise.sqrt(nanvar(a, axis, ddof=ddof, keepdims=keepdims))


def _nan_extreme(reduce: Callable[..., Tensor], fill: float) -> Callable[..., Tensor]:
    def extreme(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
        found = reduce(_without_nans(a, fill), axis, keepdims=keepdims)
        if is_integral(a.dtype):
            return found
        return scalar_if_0d(
            searching.where(elementwise.isnan(a).all(axis, keepdims=keepdims), math.nan, found)
        )

    return extreme


nanmax = _nan_extreme(statistics.max, -math.inf)
nanmin = _nan_extreme(statistics.min, math.inf)

# Products


def inner(a: Any, b: Any, /) -> Tensor:
    x, y = as_tensors(a, b)
    return scalar_if_0d(products.tensordot(x, y, axes=(-1, -1))) if x.ndim and y.ndim else x * y


def vdot(a: Any, b: Any, /) -> Tensor:
    x, y = as_tensors(a, b)
    return products.vecdot(x.reshape(-1), y.reshape(-1))


def cross(a: Any, b: Any) -> Any:
    x, y = as_tensors(a, b)
    return linalg.cross(x, y) if x.shape[-1:] == y.shape[-1:] == (3,) else NotImplemented


def kron(a: Any, b: Any) -> Tensor:
    x, y = as_tensors(a, b)
    x, y = with_axes(x, y.ndim), with_axes(y, x.ndim)
    blocks = x[(slice(None), None) * x.ndim] * y[(None, slice(None)) * y.ndim]
    return blocks.reshape([m * n for m, n in zip(x.shape, y.shape, strict=True)])


# Sampled functions


def gradient(f: Any, *spacings: Any, axis: Any = None) -> Any:
    """Takes one number for each axis's spacing, or one for all, but no coordinates."""
    if not isinstance(f, Tensor) or any(type(h) not in (int, float) for h in spacings):
        return NotImplemented
    axes = axes_of(f.shape, to_axes(axis))
    if len(spacings) <= 1:
        spacings = (spacings or (1,)) * len(axes)
    if len(spacings) != len(axes) or f.dtype.kind == "b" or any(f.shape[one] < 2 for one in axes):
        return NotImplemented
    f = f.astype(inexact(f.dtype), copy=False)
    slopes = []
    for one, h in zip(axes, spacings, strict=True):
        first = (sliced(f, one, 1, 2) - sliced(f, one, 0, 1)) / h
        central = (sliced(f, one, 2, None) - sliced(f, one, None, -2)) / (2 * h)
        last = (sliced(f, one, -1, None) - sliced(f, one, -2, -1)) / h
        slopes.append(manipulation.concat([first, central, last], one))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y, *points = as_tensors(y, *(() if x is None else (x,)))
    if points and points[0].ndim not in (1, y.ndim):
        return NotImplemented
    axis = axis_index(axis, y.ndim)
    if points and points[0].ndim == 1:
        dx = statistics.diff(points[0])[:, *(None,) * (y.ndim - 1 - axis)]
    elif points:
        dx = statistics.diff(points[0], axis=axis)
    return statistics.sum(
        dx * (sliced(y, axis, 1, None) + sliced(y, axis, None, -1)) / 2.0, axis - y.ndim
    )


def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = (t.astype(result_type(t, float), copy=False) for t in as_tensors(x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape or xp.size < 2 or "c" in (x.dtype.kind, xp.dtype.kind):
        return NotImplemented
    below = (searching.searchsorted(xp, x, "right") - 1).clip(0, xp.size - 2)
    start, end, value, next_value = xp[below], xp[below + 1], fp[below], fp[below + 1]
    slope = (next_value - value) / (end - start)
    result = value + slope * (x - start)
    # Beside an infinity, NumPy tries again from the other end, and then for a level stretch.
    result = searching.where(elementwise.isnan(result), next_value + slope * (x - end), result)
    result = searching.where(
        elementwise.isnan(result) & (value == next_value) & ~elementwise.isnan(x), value, result
    )
    # At a sample, the result is that sample even beside an infinite or a repeated one.
    result = searching.where(x == xp[-1], fp[-1], searching.where(x == start, value, result))
    result = searching.where(x < xp[0], fp[0] if left is None else left, result)
    return scalar_if_0d(searching.where(x > xp[-1], fp[-1] if right is None else right, result))


def angle(z: Tensor, deg: bool = False) -> Tensor:
    radians = elementwise.atan2(z.imag, z.real) if z.dtype.kind == "c" else elementwise.atan2(0, z)
    return radians * (180 / math.pi) if deg else radians
