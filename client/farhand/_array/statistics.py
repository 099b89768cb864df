"""Reductions, and functions that run along an axis.

A reduction covers the axes in `axis`, or all of them for `None`. With `keepdims`, they stay in the
result with a size of 1.
"""

from __future__ import annotations

from typing import Any

from farhand._array.manipulation import broadcast_to, concat
from farhand._base.conversion import to_int
from farhand._tensor.arguments import AxesLike, TensorLike, as_tensors, to_axes, to_float
from farhand._tensor.tensor import Tensor, apply, as_tensor
from farhand_core.dtypes import DType, as_dtype
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops import cumulative, reductions
from farhand_core.ops.base.operands import axis_index
from farhand_core.ops.base.registry import OpDef


def sum(
    x: TensorLike, /, axis: AxesLike = None, dtype: Any = None, *, keepdims: bool = False
) -> Tensor:
    """Adds up elements, in `dtype` if given. Otherwise bools and integers widen to 64 bits."""
    return apply(
        reductions.SUM, x, axis=to_axes(axis), keepdims=bool(keepdims), dtype=_optional(dtype)
    )


def prod(
    x: TensorLike, /, axis: AxesLike = None, dtype: Any = None, *, keepdims: bool = False
) -> Tensor:
    """Multiplies elements, in `dtype` if given. Otherwise bools and integers widen to 64 bits."""
    return apply(
        reductions.PROD, x, axis=to_axes(axis), keepdims=bool(keepdims), dtype=_optional(dtype)
    )


def mean(x: TensorLike, /, axis: AxesLike = None, *, keepdims: bool = False) -> Tensor:
    """Returns the arithmetic mean. Integers give float64, and no elements give NaN."""
    return apply(reductions.MEAN, x, axis=to_axes(axis), keepdims=bool(keepdims))


def median(x: TensorLike, /, axis: AxesLike = None, *, keepdims: bool = False) -> Tensor:
    """Returns the middle value, or the mean of the middle two. Any NaN makes it NaN."""
    return apply(reductions.MEDIAN, x, axis=to_axes(axis), keepdims=bool(keepdims))


def max(x: TensorLike, /, axis: AxesLike = None, *, keepdims: bool = False) -> Tensor:
    """Returns the largest element, or NaN if there is one. An empty axis is a `ValueError`."""
    return apply(reductions.MAX, x, axis=to_axes(axis), keepdims=bool(keepdims))


def min(x: TensorLike, /, axis: AxesLike = None, *, keepdims: bool = False) -> Tensor:
    """Returns the smallest element, or NaN if there is one. An empty axis is a `ValueError`."""
    return apply(reductions.MIN, x, axis=to_axes(axis), keepdims=bool(keepdims))


def var(
    x: TensorLike,
    /,
    axis: AxesLike = None,
    *,
    correction: float = 0.0,
    keepdims: bool = False,
    ddof: float = 0.0,
) -> Tensor:
    """Returns the variance: the squared deviations of N elements, over `N - correction`.

    It is NaN unless that divisor is positive. `ddof` is NumPy's name for `correction`.
    """
    correction = _correction(correction, ddof)
    return apply(
        reductions.VAR, x, axis=to_axes(axis), keepdims=bool(keepdims), correction=correction
    )


def std(
    x: TensorLike,
    /,
    axis: AxesLike = None,
    *,
    correction: float = 0.0,
    keepdims: bool = False,
    ddof: float = 0.0,
) -> Tensor:
    """Returns the standard deviation, which is the square root of `var` with the same options."""
    correction = _correction(correction, ddof)
    return apply(
        reductions.STD, x, axis=to_axes(axis), keepdims=bool(keepdims), correction=correction
    )


def all(x: TensorLike, /, axis: AxesLike = None, *, keepdims: bool = False) -> Tensor:
    """Tells whether every element is true or nonzero. That holds for no elements."""
    return apply(reductions.ALL, x, axis=to_axes(axis), keepdims=bool(keepdims))


def any(x: TensorLike, /, axis: AxesLike = None, *, keepdims: bool = False) -> Tensor:
    """Tells whether at least one element is true or nonzero."""
    return apply(reductions.ANY, x, axis=to_axes(axis), keepdims=bool(keepdims))


def cumulative_sum(
    x: TensorLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """Returns the running totals along `axis`, which a vector may leave out.

    The dtype is that of `sum`. With `include_initial`, the totals start with a 0.
    """
    return _cumulative(cumulative.CUMULATIVE_SUM, x, axis, dtype, include_initial)


def cumulative_prod(
    x: TensorLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """Returns the running products along `axis`, which a vector may leave out.

    The dtype is that of `prod`. With `include_initial`, the products start with a 1.
    """
    return _cumulative(cumulative.CUMULATIVE_PROD, x, axis, dtype, include_initial)


def cumsum(x: TensorLike, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Returns the running totals along `axis`, or else of the flat tensor."""
    return cumulative_sum(as_tensor(x).reshape(-1) if axis is None else x, axis=axis, dtype=dtype)


def cumprod(x: TensorLike, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Returns the running products along `axis`, or else of the flat tensor."""
    return cumulative_prod(as_tensor(x).reshape(-1) if axis is None else x, axis=axis, dtype=dtype)


def diff(
    x: TensorLike,
    /,
    n: int = 1,
    axis: int = -1,
    *,
    prepend: TensorLike | None = None,
    append: TensorLike | None = None,
) -> Tensor:
    """Returns the differences of neighbours along `axis`, taken `n` times over.

    `prepend` and `append` are first joined to `x`. A scalar stands for one slice of that value.
    """
    n, axis = to_int(n, "n"), to_int(axis, "the axis")
    if n == 0:
        return as_tensor(x)
    if prepend is not None or append is not None:
        x = as_tensor(x)
        parts = [_edge(part, x, axis) for part in (prepend, x, append) if part is not None]
        x = concat(parts, axis=axis)
    return apply(cumulative.DIFF, x, axis=axis, n=n)


def _optional(dtype: Any) -> DType | None:
    return None if dtype is None else as_dtype(dtype)


def _correction(correction: float, ddof: float) -> float:
    if correction and ddof:
        raise InvalidArgumentError("correction and ddof are the same option; give only one")
    return to_float(correction or ddof, "correction")


def _cumulative(op: OpDef, x: TensorLike, axis: int | None, dtype: Any, initial: bool) -> Tensor:
    x = as_tensor(x)
    if axis is None and x.ndim > 1:
        raise InvalidArgumentError(f"{op.name}: the shape {x.shape} needs an axis to be named")
    axis = 0 if axis is None else to_int(axis, "the axis")
    vector = x if x.ndim else x[None]
    return apply(op, vector, axis=axis, dtype=_optional(dtype), include_initial=bool(initial))


def _edge(part: TensorLike, x: Tensor, axis: int) -> Tensor:
    """Returns something that `diff` is to join to `x`, with a scalar made into a slice."""
    shape = list(x.shape)
    shape[axis_index(axis, x.ndim)] = 1
    _, part = as_tensors(x, part)
    return part if part.ndim else broadcast_to(part, tuple(shape))
