"""The ufuncs that NumPy has beyond the Array API, and what their `at` and `reduceat` run."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from farhand_core.dtypes import DType, int32
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.base.broadcasting import Loop, Partial, elementwise, ufunc_dtype, with_out
from farhand_core.ops.base.calculus import over, times, times_tail
from farhand_core.ops.base.labels import MAX, MIN, SUM, WHOLE, Labels, Specs
from farhand_core.ops.base.libraries import scipy_for
from farhand_core.ops.base.operands import agreed, check_integers
from farhand_core.ops.base.promotion import accumulator, complex_of, inexact, require_real
from farhand_core.ops.base.registry import RESULT, Namespace, Pullback, define
from farhand_core.ops.base.scratch import copies
from farhand_core.ops.gathers import check_bounds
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
        return times_tail(xp, v, xp.apply_op("sigmoid", lead * _LOG2))

    return Partial(rule, (0, 1))


def _exponent_dtype(x: TensorSpec) -> DType:
    require_real(x)
    return int32


def _complex_dtype(real: TensorSpec, imaginary: TensorSpec) -> DType:
    require_real(real, imaginary)
    return complex_of(ufunc_dtype("add", real, imaginary))


def _complex(xp: Namespace, *parts: TensorSpec) -> Loop:
    dtype = _complex_dtype(*parts)

    def join(real: Any, imaginary: Any) -> Any:
        values = xp.empty(xp.broadcast(xp.asarray(real), xp.asarray(imaginary)).shape, dtype)
        values.real, values.imag = real, imaginary
        return values

    return with_out(join)


def _bessel_dtype(order: TensorSpec, x: TensorSpec) -> DType:
    require_real(order, x)
    return inexact(x.dtype)


def _bessel(xp: Namespace, *specs: TensorSpec) -> Loop:
    special, dtype = scipy_for(xp, "special"), _bessel_dtype(*specs)

    def bessel(order: Any, x: Any) -> Any:
        x = xp.asarray(x, xp.float64)
        is_quick = type(order) is int and order in (0, 1)
        values = (special.i0, special.i1)[order](x) if is_quick else special.iv(order, x)
        return xp.asarray(values, dtype)

    return with_out(bessel)


def _bessel_slope(xp: Namespace, v: Any, out: Any, order: Any, x: Any) -> Any:
    below, above = (xp.apply_op("bessel_i", order + step, x) for step in (-1, 1))
    return times(xp, v, (below + above) / 2)


CBRT = elementwise("cbrt", Partial(lambda xp, v, out, x: over(xp, v, 3 * out * out), (RESULT,)))
EXP2 = elementwise("exp2", Partial(lambda xp, v, out, x: times_tail(xp, v * _LOG2, out), (RESULT,)))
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
    loop=lambda xp, x: with_out(lambda x: xp.frexp(x)[1]),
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

GROUP_FOLDS = {"add": SUM, "maximum": MAX, "minimum": MIN}
"""The ufuncs of `FOLD_GROUPS`, and what merges the results of parts."""


def _fold_infer(x: TensorSpec, groups: TensorSpec, *, ufunc: str, length: int) -> TensorSpec:
    check_integers(groups, "the groups")
    if ufunc not in GROUP_FOLDS or x.dtype.kind not in "biuf":
        raise InvalidArgumentError(f"can't fold {x.dtype} by {ufunc!r}")
    if not x.ndim or agreed(groups.shape, x.shape[:1]) is None:
        raise InvalidArgumentError(f"groups of shape {groups.shape} don't match {x.shape}")
    return TensorSpec((operator.index(length), *x.shape[1:]), x.dtype)


def _fold_axes(operands: Specs, results: Specs, *, ufunc: str, length: int) -> Labels:
    term = range(operands[0].ndim)
    return Labels([term, [0]], [[WHOLE, *term[1:]]], GROUP_FOLDS[ufunc])


def _neutral(ufunc: str, dtype: DType) -> float:
    if ufunc == "add" or dtype.kind == "b":
        return ufunc == "minimum"
    if dtype.kind == "f":
        return math.inf if ufunc == "minimum" else -math.inf
    return np.iinfo(dtype).max if ufunc == "minimum" else np.iinfo(dtype).min


def _fold(xp: Namespace, x: Any, groups: Any, *, ufunc: str, length: int) -> Any:
    check_bounds(groups, 0, length)
    folds = xp.full((length, *x.shape[1:]), _neutral(ufunc, x.dtype), x.dtype)
    if xp is np and x.size and groups[0] >= 0 and (groups[1:] >= groups[:-1]).all():
        starts = np.append(0, np.flatnonzero(groups[1:] != groups[:-1]) + 1)
        folds[groups[starts]] = getattr(np, ufunc).reduceat(x, starts, 0, x.dtype)
    else:
        getattr(xp, ufunc).at(folds, groups, x)
    return folds


def _fold_vjp(
    xp: Namespace, g: Any, out: Any, x: Any, groups: Any, *, ufunc: str, length: int
) -> Any:
    if ufunc == "add":
        return g[groups]
    chosen = xp.astype(x == out[groups], accumulator(x.dtype))
    ties = xp.apply_op("fold_groups", chosen, groups, ufunc="add", length=length)
    return times(xp, g[groups], chosen / ties[groups])


FOLD_GROUPS = define(
    name="fold_groups",
    infer=_fold_infer,
    axes=_fold_axes,
    kernel=_fold,
    scratch=copies(3),
    vjp=[Pullback(_fold_vjp, (0, 1, RESULT)), None],
)
"""Folds the rows of `x` that have one number in `groups`. A group without rows is neutral."""
