"""Ops that run along one axis: cumulative sums and products, and differences."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from farhand_core.dtypes import DType, as_dtype, int64, uint64
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops.base.calculus import conj, filled, sliced, times, widened
from farhand_core.ops.base.labels import Specs, along
from farhand_core.ops.base.operands import axis_index
from farhand_core.ops.base.promotion import accumulator, grown, require_tensors
from farhand_core.ops.base.registry import RESULT, Cut, Namespace, Pullback, define
from farhand_core.ops.base.scratch import casts
from farhand_core.specs import TensorSpec


def total_dtype(x: TensorSpec, dtype: DType | None) -> DType:
    """Returns the dtype of a sum or product: `dtype`, or else that of `x` with integers widened."""
    if dtype is None:
        return {"b": int64, "i": int64, "u": uint64}.get(x.dtype.kind, x.dtype)
    dtype = as_dtype(dtype)
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        raise InvalidTypeError(f"the dtype {dtype} would drop the imaginary parts of {x.dtype}")
    return dtype


def _cumulative_infer(
    x: TensorSpec, *, axis: int, dtype: DType | None = None, include_initial: bool = False
) -> TensorSpec:
    shape = list(x.shape)
    shape[axis] = grown(shape[axis_index(axis, x.ndim)], bool(include_initial))
    return TensorSpec(shape, total_dtype(x, dtype))


def _cumulative(method: str, initial: int) -> Callable[..., Any]:
    def kernel(
        xp: Namespace, x: Any, *, axis: int, dtype: Any = None, include_initial: bool = False
    ) -> Any:
        dtype = total_dtype(x, dtype)
        result = getattr(x, method)(axis, accumulator(dtype)).astype(dtype, copy=False)
        if not include_initial:
            return result
        shape = list(x.shape)
        shape[axis] = 1
        return xp.concatenate([xp.full(shape, initial, dtype), result], axis)

    return kernel


def _cumulative_scratch(
    operands: Specs, results: Specs, *, include_initial: bool = False, **_: Any
) -> int:
    return casts(operands, results) + results[0].nbytes * bool(include_initial)


def _cumulative_sum_vjp(
    xp: Namespace, g: Any, out: Any, x: Any, *, axis: int, include_initial: bool = False, **_: Any
) -> Any:
    g = sliced(g, axis, 1, None) if include_initial else g
    return xp.flip(xp.cumulative_sum(xp.flip(g, axis=axis), axis=axis), axis=axis)


CUMULATIVE_SUM = define(
    name="cumulative_sum",
    infer=_cumulative_infer,
    axes=along("axis"),
    kernel=_cumulative("cumsum", 0),
    scratch=_cumulative_scratch,
    cut=Cut(),
    vjp=[Pullback(_cumulative_sum_vjp)],
    linear=True,
)


def _delayed(xp: Namespace, x: Any, axis: int, steps: int, fill: int) -> Any:
    """Returns `x` moved `steps` along `axis`, with `fill` in the places that it leaves."""
    joined = xp.concat([filled(xp, x, axis, steps, fill), x], axis=axis)
    return sliced(joined, axis, 0, x.shape[axis])


def _recurrence(xp: Namespace, factors: Any, terms: Any, axis: int) -> Any:
    """Solves `y[i] = factors[i] * y[i - 1] + terms[i]`, doubling the reach of each step.

    Unlike the usual formula for a product's derivative, this divides by nothing, so zeros are fine.
    """
    factors, terms = widened(xp, factors), widened(xp, terms)
    reach = 1
    while reach < terms.shape[axis]:
        terms = terms + times(xp, factors, _delayed(xp, terms, axis, reach, 0))
        factors = times(xp, factors, _delayed(xp, factors, axis, reach, 0))
        reach *= 2
    return terms


def _products_before(xp: Namespace, out: Any, axis: int, include_initial: bool) -> Any:
    return sliced(out, axis, 0, -1) if include_initial else _delayed(xp, out, axis, 1, 1)


def _cumulative_prod_vjp(
    xp: Namespace, g: Any, out: Any, x: Any, *, axis: int, include_initial: bool = False, **_: Any
) -> Any:
    g = sliced(g, axis, 1, None) if include_initial else g
    factors = _delayed(xp, xp.flip(conj(xp, x), axis=axis), axis, 1, 0)
    later = xp.flip(_recurrence(xp, factors, xp.flip(g, axis=axis), axis), axis=axis)
    return times(xp, later, conj(xp, _products_before(xp, out, axis, include_initial)))


def _cumulative_prod_jvp(
    xp: Namespace,
    tangents: Sequence[Any],
    out: Any,
    x: Any,
    *,
    axis: int,
    include_initial: bool = False,
    **_: Any,
) -> Any:
    terms = times(xp, tangents[0], _products_before(xp, out, axis, include_initial))
    tangent = _recurrence(xp, x, terms, axis)
    if include_initial:
        return xp.concat([filled(xp, tangent, axis, 1, 0), tangent], axis=axis)
    return tangent


CUMULATIVE_PROD = define(
    name="cumulative_prod",
    infer=_cumulative_infer,
    axes=along("axis"),
    kernel=_cumulative("cumprod", 1),
    scratch=_cumulative_scratch,
    cut=Cut(),
    vjp=[Pullback(_cumulative_prod_vjp, (0, RESULT))],
    jvp=_cumulative_prod_jvp,
)


def product_of_others(xp: Namespace, x: Any, axes: tuple[int, ...]) -> Any:
    """Returns, for each element, the product of all the others over `axes`, without dividing."""

    def before(rows: Any) -> Any:
        return xp.cumulative_prod(rows, axis=-1, include_initial=True)[..., :-1]

    rest = [axis for axis in range(x.ndim) if axis not in axes]
    order = (*rest, *axes)
    moved = xp.permute_dims(widened(xp, x), order)
    length = math.prod(moved.shape[len(rest) :])
    rows = xp.reshape(moved, (*moved.shape[: len(rest)], length))
    others = times(xp, before(rows), xp.flip(before(xp.flip(rows, axis=-1)), axis=-1))
    # A run of factors may have overflowed before it met a zero.
    meets_zero = xp.sum(rows == 0, axis=-1, keepdims=True) > (rows == 0)
    others = xp.where(xp.isnan(others) & meets_zero, 0, others)
    return xp.permute_dims(xp.reshape(others, moved.shape), tuple(map(order.index, range(x.ndim))))


def _diff_infer(x: TensorSpec, *, axis: int, n: int) -> TensorSpec:
    require_tensors(x, ndim=1)
    if n < 0:
        raise InvalidArgumentError(f"n counts differences, so it can't be {n}")
    shape = list(x.shape)
    shape[axis] = grown(shape[axis_index(axis, x.ndim)], -n)
    return TensorSpec(shape, x.dtype)


def _diff(xp: Namespace, x: Any, *, axis: int, n: int) -> Any:
    if n >= x.shape[axis] or x.size == 0:
        return xp.zeros(_diff_infer(x, axis=axis, n=n).shape, x.dtype)
    return xp.diff(x, n, axis) if n else x.copy()


def _diff_vjp(xp: Namespace, g: Any, out: Any, x: Any, *, axis: int, n: int) -> Any:
    if n >= x.shape[axis]:
        return filled(xp, g, axis, x.shape[axis], 0)
    margin = filled(xp, g, axis, n, 0)
    differences = xp.diff(xp.concat([margin, g, margin], axis=axis), axis=axis, n=n)
    return -differences if n % 2 else differences


DIFF = define(
    name="diff",
    infer=_diff_infer,
    axes=along("axis"),
    kernel=_diff,
    scratch=lambda operands, results, *, axis, n: operands[0].nbytes * min(max(n - 1, 0), 2),
    cut=Cut(),
    vjp=[Pullback(_diff_vjp)],
    linear=True,
)
