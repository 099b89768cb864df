"""Elementwise loops for which NumPy has no ufunc, or one that departs from the standard.

Each function takes the namespace and the operands' specs, and returns a `Loop`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from farhand_core.dtypes import DType
from farhand_core.errors import InvalidTypeError
from farhand_core.ops.base.broadcasting import Loop, with_out
from farhand_core.ops.base.operands import check_python_ints, common_dtype
from farhand_core.ops.base.promotion import accumulator, is_integral, require_real
from farhand_core.ops.base.registry import Namespace
from farhand_core.ops.chain import either_is_zero, zero_where
from farhand_core.specs import TensorSpec


def real(xp: Namespace, x: TensorSpec) -> Loop:
    return with_out(lambda x: x.real.copy())


def imag(xp: Namespace, x: TensorSpec) -> Loop:
    return with_out(lambda x: x.imag.copy() if x.dtype.kind == "c" else xp.zeros_like(x))


def round(xp: Namespace, x: TensorSpec) -> Loop:
    loop: Loop = with_out(xp.copy) if is_integral(x.dtype) else xp.rint
    return loop


def round_decimals(xp: Namespace, x: TensorSpec, decimals: TensorSpec) -> Loop:
    wide = accumulator(x.dtype)
    return with_out(
        lambda x, decimals: xp.round(xp.asarray(x, wide), int(decimals)).astype(x.dtype)
    )


def round_decimals_dtype(x: TensorSpec, decimals: TensorSpec) -> DType:
    check_python_ints(decimals)
    if x.dtype.kind == "b":
        raise InvalidTypeError("not defined for bool")
    return x.dtype


def floor_divide(xp: Namespace, x: TensorSpec, y: TensorSpec) -> Loop:
    """With an infinite operand, the standard takes the true quotient: `inf // 2` is `inf`."""

    def of_floats(x: Any, y: Any) -> Any:
        floored = xp.floor_divide(x, y)
        # An infinite `x` shows as a NaN.
        if xp is np and not (
            np.isnan(floored).any() or np.isinf(np.asarray(y, floored.dtype)).any()
        ):
            return floored
        quotient = xp.divide(x, y)
        x, y = xp.asarray(x, quotient.dtype), xp.asarray(y, quotient.dtype)
        return xp.where(xp.isinf(x) | xp.isinf(y), quotient, floored)

    loop: Loop = xp.floor_divide if is_integral(common_dtype(x, y)) else with_out(of_floats)
    return loop


def expm1(xp: Namespace, x: TensorSpec) -> Loop:
    """NumPy's complex `expm1` is wrong at infinities and at `-0.0`, but its `exp` is right."""

    def of_complex(x: Any) -> Any:
        result = xp.expm1(x)
        ordinary = xp.isfinite(x) & xp.isfinite(result) & (x != 0)
        return result if ordinary.all() else xp.where(ordinary, result, xp.exp(x) - 1)

    loop: Loop = with_out(of_complex) if x.dtype.kind == "c" else xp.expm1
    return loop


def tanh(xp: Namespace, x: TensorSpec) -> Loop:
    """For `inf + yj`, the standard gives the imaginary zero the sign of y, not of `sin(2 * y)`."""

    def of_complex(x: Any) -> Any:
        result = xp.tanh(x)
        flipped = xp.isinf(x.real) & (xp.signbit(result.imag) != xp.signbit(x.imag))
        return xp.where(flipped, result.conj(), result) if flipped.any() else result

    loop: Loop = with_out(of_complex) if x.dtype.kind == "c" else xp.tanh
    return loop


def pow(xp: Namespace, x: TensorSpec, y: TensorSpec) -> Loop:
    """NumPy takes `x ** 0.5` for `sqrt(x)`, which is wrong for `-0.0` and `-inf`."""
    dtype = common_dtype(x, y)

    def power(x: Any, y: Any, out: Any = None) -> Any:
        if dtype.kind == "f" and xp.asarray(y == 0.5).any():
            x = xp.asarray(x, dtype)
            x = xp.where((y == 0.5) & ((x == 0) | xp.isinf(x)), xp.abs(x), x)
        return xp.power(x, y, out=out)

    def power_of_scalar(x: Any, y: Any, out: Any = None) -> Any:
        return power(x, y, out) if y == 0.5 else xp.power(x, y, out=out)

    return power_of_scalar if y.weak else power


def clip(xp: Namespace, x: TensorSpec, *bounds: TensorSpec, ends: str) -> Loop:
    """`ends` is "min", "max" or "min max": which bounds there are."""
    names = ends.split()

    def clipped(x: Any, *bounds: Any) -> Any:
        given = dict(zip(names, bounds, strict=True))
        return xp.clip(x, given.get("min"), given.get("max")).astype(dtype, copy=False)

    dtype = clip_dtype(x, *bounds)
    return with_out(clipped)


def clip_dtype(x: TensorSpec, *bounds: TensorSpec) -> DType:
    """Floats keep their dtype, as the standard says. Integers promote, lest a bound wrap around."""
    require_real(x, *bounds)
    return common_dtype(x, *bounds) if is_integral(x.dtype) or x.weak else x.dtype


def square_slope(xp: Namespace, v: TensorSpec, x: TensorSpec) -> Loop:
    return zero_where(xp, lambda v, x, out: xp.multiply(v * 2, x, out=out), either_is_zero)


def log_slope(xp: Namespace, *_: TensorSpec) -> Loop:
    def loop(v: Any, x: Any, out: Any = None) -> Any:
        if (overflows := xp.isinf(x)).any():
            v = xp.where(overflows, v * x, v)
        return xp.divide(v, x, out=out)

    return zero_where(xp, loop, lambda v, x: v == 0)


def tanh_slope(xp: Namespace, v: TensorSpec, y: TensorSpec) -> Loop:
    def loop(v: Any, y: Any, out: Any = None) -> Any:
        return xp.multiply(v, 1 - y * y, out=out)

    def in_one_buffer(v: Any, y: Any, out: Any = None) -> Any:
        slope = xp.square(y)
        xp.subtract(one, slope, slope)
        return xp.multiply(v, slope, slope if out is None else out)

    one = xp.ones((), y.dtype)
    is_plain = v is y and y.ndim and y.dtype.kind == "f"
    return zero_where(xp, in_one_buffer if is_plain else loop, lambda v, y: v == 0)
