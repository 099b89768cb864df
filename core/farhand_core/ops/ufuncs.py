"""The elementwise ops that NumPy has beyond the Array API."""

from __future__ import annotations

import math
from typing import Any

from farhand_core.dtypes import DType, int32
from farhand_core.ops.base.broadcasting import Loop, Partial, elementwise, ufunc_dtype
from farhand_core.ops.base.calculus import over, times
from farhand_core.ops.base.libraries import scipy_for
from farhand_core.ops.base.promotion import complex_of, inexact, require_real
from farhand_core.ops.base.registry import RESULT, Namespace
from farhand_core.specs import TensorSpec

_LOG2 = math.log(2)


def _if_chosen(position: int) -> Partial:
    """Operands that tie get half each, and a NaN that was passed over gets nothing."""

    def rule(xp: Namespace, v: Any, out: Any, *operands: Any) -> Any:
        mine, other = operands[position], operands[1 - position]
        return xp.where(out == mine, xp.where(out == other, v / 2, v), 0)

    return Partial(rule, (0, 1, RESULT))


def _share_of_sum(position: int) -> Partial:
    def rule(xp: Namespace, v: Any, out: Any, *operands: Any) -> Any:
        mine, other = operands[position], operands[1 - position]
        lead = xp.where(mine == other, 0, mine - other)
        return times(xp, v, xp.apply_op("sigmoid", lead * _LOG2))

    return Partial(rule, (0, 1))


def _into(out: Any, values: Any) -> Any:
    if out is None:
        return values
    out[...] = values
    return out


def _exponent_dtype(x: TensorSpec) -> DType:
    require_real(x)
    return int32


def _complex_dtype(real: TensorSpec, imaginary: TensorSpec) -> DType:
    require_real(real, imaginary)
    return complex_of(ufunc_dtype("add", real, imaginary))


def _complex(xp: Namespace, *parts: TensorSpec) -> Loop:
    dtype = _complex_dtype(*parts)

    def loop(real: Any, imaginary: Any, out: Any = None) -> Any:
        values = xp.empty(xp.broadcast(xp.asarray(real), xp.asarray(imaginary)).shape, dtype)
        values.real, values.imag = real, imaginary
        return _into(out, values)

    return loop


def _bessel_dtype(order: TensorSpec, x: TensorSpec) -> DType:
    require_real(order, x)
    return inexact(x.dtype)


def _bessel(xp: Namespace, *specs: TensorSpec) -> Loop:
    special, dtype = scipy_for(xp, "special"), _bessel_dtype(*specs)

    def loop(order: Any, x: Any, out: Any = None) -> Any:
        x = xp.asarray(x, xp.float64)
        is_quick = type(order) is int and order in (0, 1)
        values = (special.i0, special.i1)[order](x) if is_quick else special.iv(order, x)
        return _into(out, xp.asarray(values, dtype))

    return loop


def _bessel_slope(xp: Namespace, v: Any, out: Any, order: Any, x: Any) -> Any:
    below, above = (xp.apply_op("bessel_i", order + step, x) for step in (-1, 1))
    return times(xp, v, (below + above) / 2)


CBRT = elementwise("cbrt", Partial(lambda xp, v, out, x: over(xp, v, 3 * out * out), (RESULT,)))
EXP2 = elementwise("exp2", Partial(lambda xp, v, out, x: times(xp, v * _LOG2, out), (RESULT,)))
LOGADDEXP2 = elementwise("logaddexp2", _share_of_sum(0), _share_of_sum(1))
FMAX = elementwise("fmax", _if_chosen(0), _if_chosen(1))
FMIN = elementwise("fmin", _if_chosen(0), _if_chosen(1))
FMOD = elementwise(
    "fmod",
    Partial(lambda xp, v, *_: v),
    Partial(lambda xp, v, out, x, y: times(xp, v, xp.round((out - x) / y)), (0, 1, RESULT)),
)
HEAVISIDE = elementwise(
    "heaviside", None, Partial(lambda xp, v, out, x, middle: xp.where(x == 0, v, 0), (0,))
)
LDEXP = elementwise(
    "ldexp", Partial(lambda xp, v, out, x, power: xp.apply_op("ldexp", v, power), (1,)), None
)
EXPONENT = elementwise(
    "exponent",
    None,
    dtype=_exponent_dtype,
    loop=lambda xp, x: lambda x, out=None: _into(out, xp.frexp(x)[1]),
)
"""The second result of `frexp`. `ldexp` gives the first from it."""

SPACING = elementwise("spacing", None)
GCD = elementwise("gcd", None, None)
LCM = elementwise("lcm", None, None)
BITWISE_COUNT = elementwise("bitwise_count", None)

COMPLEX = elementwise(
    "complex",
    Partial(lambda xp, v, *_: v, transposed=lambda xp, g, *_: xp.real(g)),
    Partial(lambda xp, v, *_: v * 1j, transposed=lambda xp, g, *_: xp.imag(g)),
    dtype=_complex_dtype,
    loop=_complex,
)
"""Joins two parts. `real + imaginary * 1j` would turn an infinity into NaN."""

BESSEL_I = elementwise(
    "bessel_i", None, Partial(_bessel_slope, (0, 1)), dtype=_bessel_dtype, loop=_bessel
)
"""`bessel_i(order, x)` is the modified Bessel function of the first kind."""
