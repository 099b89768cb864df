"""Folds and scans by a ufunc in one pass, where composing them from other ops would take many."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farhand_core.dtypes import Array, DType
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.base.labels import WHOLE, Combine, Labels, Specs, along
from farhand_core.ops.base.operands import axis_index, check_integers
from farhand_core.ops.base.promotion import accumulator
from farhand_core.ops.base.registry import RESULT, Cut, Namespace, OpDef, Pullback, define
from farhand_core.ops.base.scratch import copies
from farhand_core.ops.gathers import scatter_into_zeros
from farhand_core.ops.reductions import Extent, extreme_dtype, folded, reduction, with_slope
from farhand_core.ops.ufuncs import FOLD_GROUPS
from farhand_core.specs import TensorSpec

_EXTREMES = ("maximum", "minimum", "fmax", "fmin")

ACCUMULATES = dict.fromkeys(_EXTREMES, "biuf") | {
    f"{family}_{name}": kinds
    for family, kinds in (("logical", "b"), ("bitwise", "biu"))
    for name in ("and", "or", "xor")
}
"""The ufuncs of `ACCUMULATE`, and the kinds of dtype that it takes for each."""

_WIDE_ROW = 256
"""Elements, from which a call for each row beats NumPy's walk down each column."""


def _skipping_nan(name: str, ufunc: str) -> OpDef:
    def choose(xp: Namespace, x: TensorSpec, extent: Extent, result: DType) -> Callable[..., Any]:
        return folded(xp, x, extent, getattr(np, ufunc).reduce if xp is np else getattr(xp, name))

    def slope(xp: Namespace, out: Any, x: Any, extent: Extent) -> Any:
        chosen = xp.astype(x == out, accumulator(x.dtype))
        return chosen / xp.maximum(xp.sum(chosen, axis=extent.axes, keepdims=True), 1)

    def merge(xp: Namespace, a: Any, b: Any, share: float) -> Any:
        return xp.where(xp.isnan(a) | (b > a if ufunc == "fmax" else b < a), b, a)

    return reduction(name, extreme_dtype, choose, Combine(merge), **with_slope(slope))


NANMAX, NANMIN = _skipping_nan("nanmax", "fmax"), _skipping_nan("nanmin", "fmin")


def _accumulate_infer(x: TensorSpec, *, axis: int, ufunc: str) -> TensorSpec:
    axis_index(axis, x.ndim)
    if x.dtype.kind not in ACCUMULATES.get(ufunc, ""):
        raise InvalidArgumentError(f"can't accumulate {x.dtype} by {ufunc!r}")
    return TensorSpec(x.shape, x.dtype)


def _accumulate(xp: Namespace, x: Array, *, axis: int, ufunc: str) -> Any:
    function = getattr(xp, ufunc)
    if xp is np and not (x.size >= _WIDE_ROW * x.shape[axis] and x.strides[axis] > x.itemsize):
        return function.accumulate(x, axis, x.dtype)
    result = x.copy()
    rows = xp.moveaxis(result, axis, 0)
    if xp is np:
        for row in range(1, len(rows)):
            function(rows[row - 1], rows[row], out=rows[row])
    else:
        for reach in (1 << power for power in range(max(len(rows) - 1, 0).bit_length())):
            rows[reach:] = function(rows[:-reach], rows[reach:])
    return result


def _positions(xp: Namespace, shape: Sequence[int], axis: int) -> Any:
    return xp.reshape(xp.arange(shape[axis]), (shape[axis], *(1,) * (len(shape) - 1 - axis)))


def _sources(xp: Namespace, out: Any, x: Any, axis: int) -> Any:
    """Returns where along `axis` each running extreme was last met."""
    met = xp.where(x == out, _positions(xp, x.shape, axis), 0)
    return xp.apply_op("accumulate", met, axis=axis, ufunc="maximum")


def _accumulate_vjp(xp: Namespace, g: Any, out: Any, x: Any, *, axis: int, ufunc: str) -> Any:
    indices = [_positions(xp, x.shape, one) for one in range(x.ndim)]
    indices[axis] = _sources(xp, out, x, axis % x.ndim)
    pattern: Any = ("index",) * x.ndim
    return scatter_into_zeros(xp, x.shape, xp.where(out == out, g, 0), indices, pattern)


def _accumulate_jvp(
    xp: Namespace, tangents: Sequence[Any], out: Any, x: Any, *, axis: int, ufunc: str
) -> Any:
    taken = xp.take_along_axis(tangents[0], _sources(xp, out, x, axis % x.ndim), axis=axis)
    return xp.where(out == out, taken, 0)


ACCUMULATE = define(
    name="accumulate",
    infer=_accumulate_infer,
    axes=along("axis"),
    kernel=_accumulate,
    cut=Cut(),
    vjp=[Pullback(_accumulate_vjp, (0, RESULT))],
    jvp=_accumulate_jvp,
)


def _runs_infer(x: TensorSpec, starts: TensorSpec, *, ufunc: str) -> TensorSpec:
    check_integers(starts, "the starts")
    if starts.ndim != 1:
        raise InvalidArgumentError(f"the starts are a vector, not of shape {starts.shape}")
    FOLD_GROUPS.infer(x, TensorSpec(x.shape[:1], starts.dtype), ufunc=ufunc, length=0)
    return TensorSpec((*starts.shape, *x.shape[1:]), x.dtype)


def _runs_axes(operands: Specs, results: Specs, *, ufunc: str) -> Labels:
    term = [WHOLE, *range(1, operands[0].ndim)]
    return Labels([term, [WHOLE]], [term])


def _groups(xp: Namespace, x: Any, starts: Any) -> Any:
    return xp.searchsorted(starts, xp.arange(x.shape[0]), side="right") - 1


def _runs(xp: Namespace, x: Array, starts: Array, *, ufunc: str) -> Any:
    if xp is np:
        return getattr(np, ufunc).reduceat(x, starts, 0, x.dtype)
    return FOLD_GROUPS.kernel(xp, x, _groups(xp, x, starts), ufunc=ufunc, length=len(starts))


def _runs_vjp(xp: Namespace, g: Any, out: Any, x: Any, starts: Any, *, ufunc: str) -> Any:
    rule = functools.partial(FOLD_GROUPS.vjp[0].rule, ufunc=ufunc, length=starts.shape[0])  # type: ignore[index,union-attr]
    return rule(xp, g, out, x, _groups(xp, x, starts))


FOLD_RUNS = define(
    name="fold_runs",
    infer=_runs_infer,
    axes=_runs_axes,
    kernel=_runs,
    scratch=copies(1),
    vjp=[Pullback(_runs_vjp, (0, 1, RESULT)), None],
)
"""Folds the rows of `x` from each of `starts`, which rise from 0, up to the next."""
