"""The GELU that estimates the normal distribution by a tanh, and its slope."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from farhand_core.dtypes import Array, is_half
from farhand_core.ops.base.broadcasting import Loop, Partial, by_float32, elementwise
from farhand_core.ops.base.calculus import times, widened
from farhand_core.ops.base.copying import cast
from farhand_core.ops.base.promotion import accumulator, inexact, real_inexact
from farhand_core.ops.base.registry import RESULT, Namespace
from farhand_core.specs import TensorSpec

# `(1 + tanh(u)) / 2` is `sigmoid(2 * u)`, and an exponential takes under half the time of a tanh.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_FLAT = 30  # from there on, the sigmoid is exactly 0 or 1


def _divisor(xp: Namespace, x: Array, squares: Array) -> Any:
    """Returns the sigmoid's reciprocal, in the memory of `squares`."""
    squares *= -_CUBIC
    squares -= _LINEAR
    squares *= x
    xp.exp(squares, out=squares)
    squares += 1
    return squares


def _gelu_tanh(xp: Namespace, spec: TensorSpec) -> Loop:
    dtype = inexact(spec.dtype)
    wide = accumulator(dtype)

    def loop(x: Any, out: Any = None) -> Any:
        x = xp.asarray(x, wide)
        is_room = out is not None and dtype == wide and out.flags.c_contiguous
        divisor = _divisor(xp, x, xp.asarray(xp.multiply(x, x, out=out if is_room else None)))
        return xp.divide(x, divisor, out=divisor if out is None else out).astype(dtype, copy=False)

    return loop


def _slope(xp: Namespace, spec: TensorSpec) -> Loop:
    wide = accumulator(inexact(spec.dtype))

    def loop(x: Any, out: Any = None) -> Any:
        x = xp.asarray(xp.clip(cast(xp, x, wide), -_FLAT, _FLAT))
        squares = xp.asarray(x * x)
        slope = xp.asarray(squares * (3 * _CUBIC))
        slope += _LINEAR
        slope *= x
        share = xp.divide(1, _divisor(xp, x, squares), out=squares)
        slope *= xp.subtract(1, share, out=x)
        slope += 1
        return xp.multiply(slope, share, out=slope if out is None else out)

    return loop


def _slope_given(xp: Namespace, spec: TensorSpec, result: TensorSpec) -> Loop:
    from_scratch, wide = _slope(xp, spec), accumulator(inexact(spec.dtype))
    least, most = float(np.finfo(wide).tiny), 1e6

    def loop(x: Any, y: Any, out: Any = None) -> Any:
        x, y = xp.asarray(x, wide), xp.asarray(y, wide)
        if x.shape != y.shape:
            x, y = xp.broadcast_arrays(x, y)
        factor = xp.asarray(x * x)
        is_usual = not x.size or least <= factor.min() <= factor.max() <= most
        unusual = None if is_usual else ~((factor >= least) & (factor <= most))
        factor *= 3 * _CUBIC
        factor += _LINEAR
        out = xp.asarray(xp.subtract(x, y, out=out))
        factor *= out
        factor += 1
        xp.divide(y, x, out=out)  # the sigmoid, unless `x` is next to 0 or not finite
        out *= factor
        if unusual is not None:
            out[unusual] = from_scratch(x[unusual])
        return out

    return loop


def _times_slope(xp: Namespace, v: Any, out: Any, x: Any) -> Any:
    if is_half(out.dtype):  # too coarse to tell the sigmoid
        return times(xp, v, xp.apply_op("gelu_tanh_slope", x))
    return times(xp, v, xp.apply_op("gelu_tanh_slope_given", x, out))


def _curvature(xp: Namespace, v: Any, out: Any, x: Any, *_: Any) -> Any:
    x = xp.clip(widened(xp, x), -_FLAT, _FLAT)
    cubic = x * x * _CUBIC
    share, rate = xp.apply_op("sigmoid", x * (cubic + _LINEAR)), 3 * cubic + _LINEAR
    bend = 2 * rate + 6 * cubic + x * rate * rate * (1 - 2 * share)
    return times(xp, v, share * (1 - share) * bend)


GELU_TANH_SLOPE = elementwise(
    "gelu_tanh_slope",
    Partial(_curvature, (0,)),
    dtype=lambda x: accumulator(real_inexact(x)),
    loop=_slope,
)

GELU_TANH_SLOPE_GIVEN = elementwise(
    "gelu_tanh_slope_given",
    Partial(_curvature, (0,)),
    None,
    dtype=lambda x, y: accumulator(real_inexact(x)),
    loop=_slope_given,
)
"""The same function of `x`. Its second operand is `gelu_tanh(x)`, which saves the exponential."""

GELU_TANH = elementwise(
    "gelu_tanh", Partial(_times_slope, (0, RESULT)), dtype=real_inexact, loop=by_float32(_gelu_tanh)
)
