"""Ops that map elements to elements, with broadcasting.

In a derivative, `v` is the tangent or gradient to be scaled. An operand of a binary op may be a
Python scalar, which must meet a tensor before it meets `xp`: alone it would become a float64.
"""

from __future__ import annotations

import cmath
import functools
import math
from collections.abc import Callable
from typing import Any

from farhand_core.ops import chain, loops
from farhand_core.ops.base.broadcasting import Partial, elementwise
from farhand_core.ops.base.calculus import conj, is_complex, nonzero, over, times, times_tail
from farhand_core.ops.base.operands import common_dtype
from farhand_core.ops.base.promotion import real_of
from farhand_core.ops.base.registry import RESULT, Namespace, OpDef
from farhand_core.specs import SCALAR_SPECS


def _from_operand(rule: Callable[..., Any]) -> Partial:
    """The derivative of a unary op, as `rule(xp, v, x)`."""
    return Partial(lambda xp, v, out, x: rule(xp, v, x), (0,))


def _from_result(rule: Callable[..., Any]) -> Partial:
    """The derivative of a unary op, as `rule(xp, v, out)`."""
    return Partial(lambda xp, v, out, x: rule(xp, v, out), (RESULT,))


def _self_adjoint(rule: Callable[..., Any], reads: tuple[int, ...] = ()) -> Partial:
    """A derivative that is the same in both modes, for complex numbers too."""
    return Partial(rule, reads, transposed=rule)


def _over_unbounded(xp: Namespace, v: Any, divisor: Any) -> Any:
    """Is `over` for the slope of a function that flattens out, but still grows without bound."""
    return xp.apply_op("log_slope", v, divisor)


_ONE = _self_adjoint(lambda xp, v, *_: v)
_MINUS_ONE = _self_adjoint(lambda xp, v, *_: -v)

# Arithmetic


def _pow_by_base(xp: Namespace, v: Any, out: Any, x: Any, y: Any) -> Any:
    # `x ** 0` is constant even at 0, where the general formula gives 0 * inf.
    if not isinstance(y, int | float | complex):
        y = xp.astype(y, out.dtype, copy=False)
        return times(xp, times(xp, v, y), x ** (xp.where((y == 0) & (x == 0), 1, y) - 1))
    if y in (0, 1):
        return times(xp, v, y)
    if isinstance(y, float) and 0 < y < 1:
        return _over_unbounded(xp, times(xp, v, y), x ** (1 - y))
    return times(xp, times(xp, v, y), x if y == 2 else x ** (y - 1))


def _pow_by_exponent(xp: Namespace, v: Any, out: Any, x: Any, y: Any) -> Any:
    # `0 ** y` is constant too, so the logarithm of 0 counts as 0.
    if not isinstance(x, int | float | complex):
        logarithm = xp.log(nonzero(xp, xp.astype(x, out.dtype, copy=False)))
    elif not is_complex(out):
        logarithm = math.nan if x.real < 0 else math.log(x.real or 1)
    else:
        logarithm = cmath.log(x or 1)
    return times(xp, times_tail(xp, v, out), logarithm)


def _hypot_by(xp: Namespace, v: Any, side: Any, other: Any) -> Any:
    # As `side / hypot` this would be 0 or NaN where that is infinite.
    other = abs(other) if isinstance(other, int | float) else xp.where(other < 0, -other, other)
    return times(xp, v, xp.sin(xp.atan2(side, other)))


ADD = elementwise("add", _ONE, _ONE)
SUBTRACT = elementwise("subtract", _ONE, _MINUS_ONE)
NEGATIVE = elementwise("negative", _MINUS_ONE)
POSITIVE = elementwise("positive", _ONE)
MULTIPLY = elementwise("multiply", *chain.PRODUCT_RULE)
DIVIDE = elementwise("divide", *chain.QUOTIENT_RULE)
FLOOR_DIVIDE = elementwise("floor_divide", None, None, loop=loops.floor_divide)
REMAINDER = elementwise(
    "remainder", _ONE, Partial(lambda xp, v, out, x, y: times(xp, -v, x // y), (0, 1))
)
POW = elementwise(
    "pow",
    Partial(_pow_by_base, (0, 1)),
    Partial(_pow_by_exponent, (0, RESULT)),
    ufunc="power",
    loop=loops.pow,
)
RECIPROCAL = elementwise(
    "reciprocal", _from_result(lambda xp, v, out: times(xp, times(xp, -v, out), out))
)
SQUARE = elementwise("square", _from_operand(lambda xp, v, x: xp.apply_op("square_slope", v, x)))
SQRT = elementwise("sqrt", _from_result(lambda xp, v, out: _over_unbounded(xp, v, 2 * out)))
HYPOT = elementwise(
    "hypot",
    Partial(lambda xp, v, out, x, y: _hypot_by(xp, v, x, y), (0, 1)),
    Partial(lambda xp, v, out, x, y: _hypot_by(xp, v, y, x), (0, 1)),
)

# `2 * g * x` as one op, since the backward pass of every squared error needs it.
SQUARE_SLOPE = elementwise(
    "square_slope",
    Partial(lambda xp, v, out, g, x: xp.apply_op("square_slope", v, x), (1,)),
    Partial(lambda xp, v, out, g, x: xp.apply_op("square_slope", v, g), (0,)),
    dtype=lambda g, x: common_dtype(g, x, SCALAR_SPECS[int]),
    loop=loops.square_slope,
)

# Exponentials and logarithms


def _share_of_sum(xp: Namespace, v: Any, mine: Any, other: Any) -> Any:
    # Not `exp(mine - out)`, since a large `out` has lost the digits that matter.
    lead = mine - other
    lead = xp.where(xp.isnan(lead) & (mine == other), 0, lead)
    return times_tail(xp, v, xp.apply_op("sigmoid", lead))


EXP = elementwise("exp", _from_result(times_tail))
EXPM1 = elementwise(
    "expm1", _from_operand(lambda xp, v, x: times_tail(xp, v, xp.exp(x))), loop=loops.expm1
)
LOG = elementwise("log", _from_operand(_over_unbounded))
LOG1P = elementwise("log1p", _from_operand(lambda xp, v, x: _over_unbounded(xp, v, 1 + x)))
LOG2 = elementwise("log2", _from_operand(lambda xp, v, x: _over_unbounded(xp, v / math.log(2), x)))
LOG10 = elementwise(
    "log10", _from_operand(lambda xp, v, x: _over_unbounded(xp, v / math.log(10), x))
)
LOGADDEXP = elementwise(
    "logaddexp",
    Partial(lambda xp, v, out, x, y: _share_of_sum(xp, v, x, y), (0, 1)),
    Partial(lambda xp, v, out, x, y: _share_of_sum(xp, v, y, x), (0, 1)),
)

# `g / x`, but NaN where `x` is infinite. A zero there would pass for a mask, and so hide the
# infinite slope of whatever overflowed, as in `log1p(exp(1000))`.
LOG_SLOPE = elementwise("log_slope", *chain.QUOTIENT_RULE, ufunc="divide", loop=loops.log_slope)

# Trigonometric and hyperbolic functions. Their slopes take no square, which would overflow far
# from 0 and lose digits next to 1.


def _over_squared_length(xp: Namespace, v: Any, side: Any, x: Any, y: Any) -> Any:
    length = xp.hypot(x, y)
    return over(xp, times(xp, v, over(xp, side, length)), length)


def _over_cosine(xp: Namespace, v: Any, x: Any) -> Any:
    return over(xp, v, xp.sqrt(1 - x) * xp.sqrt(1 + x))


def _hyperbolic_cosine(xp: Namespace, x: Any) -> Any:
    return xp.sqrt(1 + 1j * x) * xp.sqrt(1 - 1j * x) if is_complex(x) else xp.hypot(1, x)


def _atan_tangent(xp: Namespace, v: Any, x: Any) -> Any:
    root = _hyperbolic_cosine(xp, x)
    return over(xp, over(xp, v, root), root)


SIN = elementwise("sin", _from_operand(lambda xp, v, x: times(xp, v, xp.cos(x))))
COS = elementwise("cos", _from_operand(lambda xp, v, x: times(xp, -v, xp.sin(x))))
TAN = elementwise("tan", _from_result(lambda xp, v, out: times(xp, v, 1 + out * out)))
ASIN = elementwise("asin", _from_operand(_over_cosine), ufunc="arcsin")
ACOS = elementwise("acos", _from_operand(lambda xp, v, x: _over_cosine(xp, -v, x)), ufunc="arccos")
ATAN = elementwise("atan", _from_operand(_atan_tangent), ufunc="arctan")
ATAN2 = elementwise(
    "atan2",
    Partial(lambda xp, v, out, y, x: _over_squared_length(xp, v, x, x, y), (0, 1)),
    Partial(lambda xp, v, out, y, x: -_over_squared_length(xp, v, y, x, y), (0, 1)),
    ufunc="arctan2",
)
SINH = elementwise("sinh", _from_operand(lambda xp, v, x: times(xp, v, xp.cosh(x))))
COSH = elementwise("cosh", _from_operand(lambda xp, v, x: times(xp, v, xp.sinh(x))))
TANH = elementwise(
    "tanh", _from_result(lambda xp, v, out: xp.apply_op("tanh_slope", v, out)), loop=loops.tanh
)
ASINH = elementwise(
    "asinh",
    _from_operand(lambda xp, v, x: _over_unbounded(xp, v, _hyperbolic_cosine(xp, x))),
    ufunc="arcsinh",
)
ACOSH = elementwise(
    "acosh",
    _from_operand(lambda xp, v, x: _over_unbounded(xp, v, xp.sqrt(x - 1) * xp.sqrt(x + 1))),
    ufunc="arccosh",
)
ATANH = elementwise(
    "atanh", _from_operand(lambda xp, v, x: over(xp, over(xp, v, 1 - x), 1 + x)), ufunc="arctanh"
)

# `g * (1 - y * y)` as one op, since every tanh layer's backward pass needs it.
TANH_SLOPE = elementwise(
    "tanh_slope",
    Partial(lambda xp, v, out, g, y: xp.apply_op("tanh_slope", v, y), (1,)),
    Partial(lambda xp, v, out, g, y: times(xp, times(xp, v * -2, g), y), (0, 1)),
    dtype=lambda g, y: common_dtype(g, y, SCALAR_SPECS[int]),
    loop=loops.tanh_slope,
)

# Signs and the parts of complex numbers


def _abs_tangent(xp: Namespace, v: Any, out: Any, x: Any) -> Any:
    scaled = times(xp, v, conj(xp, xp.sign(x)))
    return xp.real(scaled) if is_complex(x) else scaled


def _sign_tangent(xp: Namespace, v: Any, out: Any, x: Any) -> Any:
    if not is_complex(x):
        return xp.zeros_like(v)
    # Only the part of `v` across the direction of `x` turns it.
    across = v - times(xp, xp.real(times(xp, v, xp.conj(out))), out)
    return over(xp, across, xp.where(x == 0, math.inf, xp.abs(x)))


ABS = elementwise(
    "abs",
    Partial(_abs_tangent, (0,), transposed=lambda xp, g, out, x: times(xp, g, xp.sign(x))),
    ufunc="absolute",
)
SIGN = elementwise("sign", _self_adjoint(_sign_tangent, (0, RESULT)))
COPYSIGN = elementwise(
    "copysign",
    Partial(lambda xp, v, out, x, y: times(xp, v, xp.sign(x) * xp.sign(out)), (0, RESULT)),
    None,
)
CONJ = elementwise("conj", _self_adjoint(lambda xp, v, out, x: conj(xp, v)), ufunc="conjugate")
REAL = elementwise(
    "real",
    Partial(lambda xp, v, out, x: xp.real(v), transposed=lambda xp, g, out, x: g),
    dtype=lambda x: real_of(x.dtype),
    loop=loops.real,
)
IMAG = elementwise(
    "imag",
    Partial(lambda xp, v, out, x: xp.imag(v), transposed=lambda xp, g, out, x: g * 1j),
    dtype=lambda x: real_of(x.dtype),
    loop=loops.imag,
)

# Rounding

CEIL = elementwise("ceil", None)
FLOOR = elementwise("floor", None)
TRUNC = elementwise("trunc", None)
ROUND = elementwise("round", None, dtype=lambda x: x.dtype, loop=loops.round)
ROUND_DECIMALS = elementwise(
    "round_decimals", None, None, dtype=loops.round_decimals_dtype, loop=loops.round_decimals
)
NEXTAFTER = elementwise("nextafter", _ONE, None)

# Choosing among operands


def _if_chosen(position: int) -> Partial:
    """The derivative of `maximum` or `minimum`. Operands that tie get half each."""

    def rule(xp: Namespace, v: Any, out: Any, *operands: Any) -> Any:
        mine, other = operands[position], operands[1 - position]
        return xp.where(out == other, xp.where(out == mine, v / 2, 0), v)

    return Partial(rule, (0, 1, RESULT))


def _clip(name: str, ends: str) -> OpDef:
    """Registers a `clip` with the bounds that `ends` lists: "min", "max" or "min max"."""
    count = 1 + len(ends.split())

    def partial(position: int) -> Partial:
        # The first operand that equals the result is the one that it varies with.
        def rule(xp: Namespace, v: Any, out: Any, *operands: Any) -> Any:
            for earlier in operands[:position]:
                v = xp.where(out == earlier, 0, v)
            return v if position == count - 1 else xp.where(out == operands[position], v, 0)

        return Partial(rule, (*range(min(position + 1, count - 1)), RESULT))

    loop = functools.partial(loops.clip, ends=ends)
    return elementwise(name, *map(partial, range(count)), dtype=loops.clip_dtype, loop=loop)


MAXIMUM = elementwise("maximum", _if_chosen(0), _if_chosen(1))
MINIMUM = elementwise("minimum", _if_chosen(0), _if_chosen(1))
CLIP = _clip("clip", "min max")
CLIP_MIN = _clip("clip_min", "min")
CLIP_MAX = _clip("clip_max", "max")

# Comparisons and tests

EQUAL = elementwise("equal", None, None)
NOT_EQUAL = elementwise("not_equal", None, None)
LESS = elementwise("less", None, None)
LESS_EQUAL = elementwise("less_equal", None, None)
GREATER = elementwise("greater", None, None)
GREATER_EQUAL = elementwise("greater_equal", None, None)
ISFINITE = elementwise("isfinite", None)
ISINF = elementwise("isinf", None)
ISNAN = elementwise("isnan", None)
SIGNBIT = elementwise("signbit", None)

# Logic and bits

LOGICAL_AND = elementwise("logical_and", None, None)
LOGICAL_OR = elementwise("logical_or", None, None)
LOGICAL_XOR = elementwise("logical_xor", None, None)
LOGICAL_NOT = elementwise("logical_not", None)
BITWISE_AND = elementwise("bitwise_and", None, None)
BITWISE_OR = elementwise("bitwise_or", None, None)
BITWISE_XOR = elementwise("bitwise_xor", None, None)
BITWISE_INVERT = elementwise("bitwise_invert", None, ufunc="invert")
BITWISE_LEFT_SHIFT = elementwise("bitwise_left_shift", None, None, ufunc="left_shift")
BITWISE_RIGHT_SHIFT = elementwise("bitwise_right_shift", None, None, ufunc="right_shift")
