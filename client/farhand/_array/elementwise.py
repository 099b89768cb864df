"""Elementwise functions. Operands broadcast, and promote as in NumPy 2."""

from __future__ import annotations

import math

from farhand._array.data_types import finfo, result_type
from farhand._array.searching import where
from farhand._base.conversion import to_int
from farhand._tensor.arguments import TensorLike, as_tensors, scalar_if_0d
from farhand._tensor.tensor import Tensor, apply, as_tensor
from farhand_core.dtypes import float16
from farhand_core.ops import elementwise as ops
from farhand_core.ops.copies import COPY
from farhand_core.specs import SCALAR_SPECS


def abs(x: TensorLike, /) -> Tensor:
    """Returns the magnitude of each element. That of a complex number is real."""
    return apply(ops.ABS, x)


def acos(x: TensorLike, /) -> Tensor:
    """Returns the inverse cosine, in radians from 0 to pi."""
    return apply(ops.ACOS, x)


def acosh(x: TensorLike, /) -> Tensor:
    """Returns the inverse hyperbolic cosine. For real numbers below 1 it is NaN."""
    return apply(ops.ACOSH, x)


def add(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns `x1 + x2`."""
    return apply(ops.ADD, x1, x2)


def asin(x: TensorLike, /) -> Tensor:
    """Returns the inverse sine, in radians from -pi/2 to pi/2."""
    return apply(ops.ASIN, x)


def asinh(x: TensorLike, /) -> Tensor:
    """Returns the inverse hyperbolic sine."""
    return apply(ops.ASINH, x)


def atan(x: TensorLike, /) -> Tensor:
    """Returns the inverse tangent, in radians from -pi/2 to pi/2."""
    return apply(ops.ATAN, x)


def atan2(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns the angle of the point whose y is `x1` and x is `x2`, in radians from -pi to pi."""
    return apply(ops.ATAN2, x1, x2)


def atanh(x: TensorLike, /) -> Tensor:
    """Returns the inverse hyperbolic tangent. For real numbers outside [-1, 1] it is NaN."""
    return apply(ops.ATANH, x)


def bitwise_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns `x1 & x2`, for integers and bools."""
    return apply(ops.BITWISE_AND, x1, x2)


def bitwise_invert(x: TensorLike, /) -> Tensor:
    """Returns `~x`, for integers and bools."""
    return apply(ops.BITWISE_INVERT, x)


def bitwise_left_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns `x1 << x2`, for integers."""
    return apply(ops.BITWISE_LEFT_SHIFT, x1, x2)


def bitwise_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns `x1 | x2`, for integers and bools."""
    return apply(ops.BITWISE_OR, x1, x2)


def bitwise_right_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns `x1 >> x2`, for integers. The shift keeps the sign."""
    return apply(ops.BITWISE_RIGHT_SHIFT, x1, x2)


def bitwise_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns `x1 ^ x2`, for integers and bools."""
    return apply(ops.BITWISE_XOR, x1, x2)


def ceil(x: TensorLike, /) -> Tensor:
    """Rounds up to a whole number, in the same dtype."""
    return apply(ops.CEIL, x)


def clip(x: TensorLike, /, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """Limits `x` to the range from `min` to `max`. A bound of `None` is no bound.

    The result has the dtype that `x` and the bounds promote to.
    """
    given = [bound for bound in (min, max) if bound is not None]
    if not given:
        return apply(COPY, x)
    tensor, *typed = as_tensors(x, *(bound for bound in given if type(bound) not in SCALAR_SPECS))
    bounds = [bound if type(bound) in SCALAR_SPECS else typed.pop(0) for bound in given]
    # The op keeps a float's dtype, which would round a wider bound.
    tensor = tensor.astype(result_type(tensor, *bounds), copy=False)
    op = ops.CLIP_MAX if min is None else ops.CLIP_MIN if max is None else ops.CLIP
    return apply(op, tensor, *bounds)


def conj(x: TensorLike, /) -> Tensor:
    """Returns the complex conjugate."""
    return apply(ops.CONJ, x)


def copysign(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns the magnitude of `x1` with the sign of `x2`."""
    return apply(ops.COPYSIGN, x1, x2)


def cos(x: TensorLike, /) -> Tensor:
    """Returns the cosine of angles in radians."""
    return apply(ops.COS, x)


def cosh(x: TensorLike, /) -> Tensor:
    """Returns the hyperbolic cosine."""
    return apply(ops.COSH, x)


def divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns `x1 / x2`. Integers give float64."""
    return apply(ops.DIVIDE, x1, x2)


def equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns `x1 == x2`. NaN equals nothing, not even itself."""
    return apply(ops.EQUAL, x1, x2)


def exp(x: TensorLike, /) -> Tensor:
    """Returns e to the power of `x`."""
    return apply(ops.EXP, x)


def expm1(x: TensorLike, /) -> Tensor:
    """Returns `exp(x) - 1`, without losing precision near 0."""
    return apply(ops.EXPM1, x)


def floor(x: TensorLike, /) -> Tensor:
    """Rounds down to a whole number, in the same dtype."""
    return apply(ops.FLOOR, x)


def floor_divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns `x1 // x2`. Where either is infinite, that is the true quotient."""
    return apply(ops.FLOOR_DIVIDE, x1, x2)


def greater(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns `x1 > x2`."""
    return apply(ops.GREATER, x1, x2)


def greater_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns `x1 >= x2`."""
    return apply(ops.GREATER_EQUAL, x1, x2)


def hypot(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns `sqrt(x1**2 + x2**2)`, without overflowing on the way."""
    return apply(ops.HYPOT, x1, x2)


def imag(x: TensorLike, /) -> Tensor:
    """Returns a view of the imaginary parts. Those of real numbers are read-only zeros."""
    return as_tensor(x).imag


def isfinite(x: TensorLike, /) -> Tensor:
    """Tells which elements are neither infinite nor NaN."""
    return apply(ops.ISFINITE, x)


def isinf(x: TensorLike, /) -> Tensor:
    """Tells which elements are infinite, in either part if they are complex."""
    return apply(ops.ISINF, x)


def isnan(x: TensorLike, /) -> Tensor:
    """Tells which elements are NaN, in either part if they are complex."""
    return apply(ops.ISNAN, x)


def less(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns `x1 < x2`."""
    return apply(ops.LESS, x1, x2)


def less_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns `x1 <= x2`."""
    return apply(ops.LESS_EQUAL, x1, x2)


def log(x: TensorLike, /) -> Tensor:
    """Returns the natural logarithm."""
    return apply(ops.LOG, x)


def log1p(x: TensorLike, /) -> Tensor:
    """Returns `log(1 + x)`, without losing precision near 0."""
    return apply(ops.LOG1P, x)


def log2(x: TensorLike, /) -> Tensor:
    """Returns the logarithm to base 2."""
    return apply(ops.LOG2, x)


def log10(x: TensorLike, /) -> Tensor:
    """Returns the logarithm to base 10."""
    return apply(ops.LOG10, x)


def logaddexp(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns `log(exp(x1) + exp(x2))`, without overflowing on the way."""
    return apply(ops.LOGADDEXP, x1, x2)


def logical_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Tells where both operands are true. Any number but 0 counts as true."""
    return apply(ops.LOGICAL_AND, x1, x2)


def logical_not(x: TensorLike, /) -> Tensor:
    """Tells where `x` is false or 0."""
    return apply(ops.LOGICAL_NOT, x)


def logical_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Tells where either operand is true. Any number but 0 counts as true."""
    return apply(ops.LOGICAL_OR, x1, x2)


def logical_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Tells where exactly one operand is true. Any number but 0 counts as true."""
    return apply(ops.LOGICAL_XOR, x1, x2)


def maximum(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns the larger of each pair, or NaN if either is NaN."""
    return apply(ops.MAXIMUM, x1, x2)


def minimum(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns the smaller of each pair, or NaN if either is NaN."""
    return apply(ops.MINIMUM, x1, x2)


def multiply(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns `x1 * x2`."""
    return apply(ops.MULTIPLY, x1, x2)


def nan_to_num(
    x: TensorLike, /, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replaces NaN and the infinities, by default with 0 and the dtype's extremes."""
    x = as_tensor(x)
    if x.dtype.kind in "biu":
        return scalar_if_0d(x.copy())
    if x.dtype.kind == "c":
        # Part by part, since an infinity that is kept would put NaN into `real + imag * 1j`.
        result = x.copy()._as_array()
        result.real = nan_to_num(x.real, nan=nan, posinf=posinf, neginf=neginf)
        result.imag = nan_to_num(x.imag, nan=nan, posinf=posinf, neginf=neginf)
        return scalar_if_0d(result)
    limits = finfo(x.dtype)
    result = where(x == math.inf, limits.max if posinf is None else posinf, x)
    result = where(x == -math.inf, limits.min if neginf is None else neginf, result)
    return scalar_if_0d(where(isnan(x), nan, result).astype(x.dtype, copy=False))


def negative(x: TensorLike, /) -> Tensor:
    """Returns `-x`."""
    return apply(ops.NEGATIVE, x)


def nextafter(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns the float that comes next after `x1` in the direction of `x2`."""
    return apply(ops.NEXTAFTER, x1, x2)


def not_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns `x1 != x2`."""
    return apply(ops.NOT_EQUAL, x1, x2)


def positive(x: TensorLike, /) -> Tensor:
    """Returns `+x`, as a new tensor."""
    return apply(ops.POSITIVE, x)


def pow(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns `x1 ** x2`. An integer to a negative integer power is a `ValueError`."""
    return apply(ops.POW, x1, x2)


def power(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """NumPy's name for `pow`."""
    return apply(ops.POW, x1, x2)


def real(x: TensorLike, /) -> Tensor:
    """Returns a view of the real parts. A real tensor is its own."""
    return as_tensor(x).real


def reciprocal(x: TensorLike, /) -> Tensor:
    """Returns `1 / x`, in the dtype of `x` if that is an integer."""
    return apply(ops.RECIPROCAL, x)


def remainder(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns `x1 % x2`, which has the sign of `x2`, as in Python."""
    return apply(ops.REMAINDER, x1, x2)


def round(x: TensorLike, /, decimals: int = 0) -> Tensor:
    """Rounds to `decimals` places. Halves go to the even neighbour, and bools give float16."""
    if decimals == 0:
        x = as_tensor(x)
        return apply(ops.ROUND, x.astype(float16) if x.dtype.kind == "b" else x)
    return apply(ops.ROUND_DECIMALS, x, to_int(decimals, "decimals"))


def sign(x: TensorLike, /) -> Tensor:
    """Returns -1, 0 or 1, or for complex numbers `x / abs(x)`."""
    return apply(ops.SIGN, x)


def signbit(x: TensorLike, /) -> Tensor:
    """Tells where the sign bit is set, as it is in `-0.0`."""
    return apply(ops.SIGNBIT, x)


def sin(x: TensorLike, /) -> Tensor:
    """Returns the sine of angles in radians."""
    return apply(ops.SIN, x)


def sinh(x: TensorLike, /) -> Tensor:
    """Returns the hyperbolic sine."""
    return apply(ops.SINH, x)


def sqrt(x: TensorLike, /) -> Tensor:
    """Returns the square root. For negative real numbers it is NaN."""
    return apply(ops.SQRT, x)


def square(x: TensorLike, /) -> Tensor:
    """Returns `x * x`."""
    return apply(ops.SQUARE, x)


def subtract(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns `x1 - x2`."""
    return apply(ops.SUBTRACT, x1, x2)


def tan(x: TensorLike, /) -> Tensor:
    """Returns the tangent of angles in radians."""
    return apply(ops.TAN, x)


def tanh(x: TensorLike, /) -> Tensor:
    """Returns the hyperbolic tangent."""
    return apply(ops.TANH, x)


def trunc(x: TensorLike, /) -> Tensor:
    """Rounds toward zero, in the same dtype."""
    return apply(ops.TRUNC, x)
