"""Reductions and running totals, and their twins that skip NaN."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand._array import elementwise, searching, sorting, statistics
from farhand._array.creation import ones_like
from farhand._array.data_types import result_type
from farhand._array.manipulation import expand_dims
from farhand._tensor.arguments import scalar_if_0d, to_axes
from farhand._tensor.outputs import dtype_of, stored
from farhand._tensor.tensor import Tensor, apply
from farhand.numpy._operands import cast, checked, require, tensor
from farhand.numpy._routing import implements, numpys
from farhand_core.dtypes import as_dtype
from farhand_core.errors import InvalidTypeError
from farhand_core.ops.base.promotion import accumulator, inexact, is_integral, real_of
from farhand_core.ops.folds import NANMAX, NANMIN


def _without_nans(a: Any, fill: float | None) -> Tensor:
    """Returns `a` with `fill` for each NaN, unless that is `None`."""
    x = a if isinstance(a, Tensor) else tensor(a)
    if fill is None or is_integral(x.dtype):
        return x
    return searching.where(elementwise.isnan(x), fill, x)


def _total(
    name: str, method: Callable[..., Tensor], fill: int | None = None
) -> Callable[..., Tensor]:
    def total(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        if type(a) is tuple and {int}.issuperset(map(type, a)) and out is None and initial is None:
            # A shape's product is wanted as a size, which must not cost a wait.
            return getattr(np, name)(a, axis, dtype, keepdims=keepdims, where=where)
        return method(_without_nans(a, fill), axis, dtype, out, keepdims, initial, where)

    return implements(name=name)(total)


def _extreme(
    name: str, method: Callable[..., Tensor], fill: float | None = None
) -> Callable[..., Tensor]:
    def extreme(
        a: Any,
        axis: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Tensor:
        if fill is None or is_integral((a := tensor(a)).dtype):
            return method(tensor(a), axis, out, keepdims, initial, where)
        if initial is None and where is True and a.dtype.kind == "f":
            op = NANMAX if fill < 0 else NANMIN
            return stored(name, apply(op, a, axis=to_axes(axis), keepdims=bool(keepdims)), out)
        start = fill if initial is not None and initial != initial else initial
        found = method(_without_nans(a, fill), axis, None, keepdims, start, where)
        if start is not initial or initial is None:
            is_void = elementwise.isnan(a).all(axis, keepdims=keepdims, where=where)
            found = scalar_if_0d(searching.where(is_void, math.nan, found))
        return stored(name, found, out)

    return implements(name=name)(extreme)


def _position(
    name: str, method: Callable[..., Tensor], fill: float | None = None
) -> Callable[..., Tensor]:
    def position(
        a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False
    ) -> Tensor:
        found = method(_without_nans(a := tensor(a), fill), axis, keepdims=keepdims)
        if fill is not None and not is_integral(a.dtype):
            has_numbers = ~elementwise.isnan(a).all(axis)
            found = checked(found, has_numbers, f"{name}: All-NaN slice encountered")
        return stored(name, found, out)

    return implements(name=name)(position)


def _running(
    name: str, method: Callable[..., Tensor], fill: int | None = None
) -> Callable[..., Tensor]:
    def running(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
        return method(_without_nans(a, fill), axis, dtype, out)

    return implements(name=name)(running)


def _cumulative(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def running(
        x: Any,
        /,
        *,
        axis: int | None = None,
        dtype: Any = None,
        out: Any = None,
        include_initial: bool = False,
    ) -> Tensor:
        totals = function(tensor(x), axis=axis, dtype=dtype, include_initial=include_initial)
        return stored(function.__name__, totals, out)

    return implements(name=function.__name__)(running)


sum, nansum = _total("sum", Tensor.sum), _total("nansum", Tensor.sum, 0)
prod, nanprod = _total("prod", Tensor.prod), _total("nanprod", Tensor.prod, 1)
max, amax = _extreme("max", Tensor.max), _extreme("amax", Tensor.max)
min, amin = _extreme("min", Tensor.min), _extreme("amin", Tensor.min)
nanmax = _extreme("nanmax", Tensor.max, -math.inf)
nanmin = _extreme("nanmin", Tensor.min, math.inf)
argmax, argmin = _position("argmax", Tensor.argmax), _position("argmin", Tensor.argmin)
nanargmax = _position("nanargmax", Tensor.argmax, -math.inf)
nanargmin = _position("nanargmin", Tensor.argmin, math.inf)
cumsum, nancumsum = _running("cumsum", Tensor.cumsum), _running("nancumsum", Tensor.cumsum, 0)
cumprod = _running("cumprod", Tensor.cumprod)
nancumprod = _running("nancumprod", Tensor.cumprod, 1)
cumulative_sum = _cumulative(statistics.cumulative_sum)
cumulative_prod = _cumulative(statistics.cumulative_prod)


@numpys
def all(
    a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Tensor:
    return tensor(a).all(axis, out, keepdims, where=where)


@numpys
def any(
    a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Tensor:
    return tensor(a).any(axis, out, keepdims, where=where)


@numpys
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return searching.count_nonzero(tensor(a), axis, keepdims=keepdims)


@numpys
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Tensor:
    x = tensor(a)
    x = x if out is None else cast(x, result_type(x, dtype_of("ptp", out)))
    spread = x.max(axis, keepdims=keepdims) - x.min(axis, keepdims=keepdims)
    return stored("ptp", spread, out, "same_kind")


def minmax(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> tuple[Tensor, Tensor]:
    x, outs = tensor(a), (None, None) if out is None else out
    initials = initial if isinstance(initial, tuple) else (initial, initial)
    require(isinstance(outs, tuple) and len(outs) == 2, "minmax: out is a tuple of two arrays")
    require(len(initials) == 2, "minmax: initial is a number or a tuple of two")
    # The first `out` may be a part of `x`.
    largest = x.max(axis, None, keepdims, initials[1], where)
    least = x.min(axis, outs[0], keepdims, initials[0], where)
    return least, stored("minmax", largest, outs[1], "unsafe")


def top_k(
    a: Any, k: int, /, *, axis: int | None = -1, mode: Any = "largest", sorted: bool = True
) -> tuple[Tensor, Tensor]:
    x = tensor(a).ravel() if axis is None else tensor(a)
    axis = -1 if axis is None else axis
    if mode != "largest" or is_integral(x.dtype):
        return sorting.top_k(x, k, axis=axis, mode=mode)
    negated, positions = sorting.top_k(-x, k, axis=axis, mode="smallest")  # so NaN comes last
    return -negated, positions


for _recent in minmax, top_k:
    if hasattr(np, _recent.__name__):
        numpys(_recent)


@numpys
def mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Tensor:
    return tensor(a).mean(axis, dtype, out, keepdims, where=where)


def _numbers(name: str, x: Tensor, where: Any, dtype: Any, out: Any) -> Any:
    """Returns which elements count, and checks that the dtypes of the result can hold NaN."""
    if is_integral(x.dtype):
        return where
    for kind in dtype, getattr(out, "dtype", None):
        if kind is not None and is_integral(as_dtype(kind)):
            raise InvalidTypeError(f"{name}: of {x.dtype}, needs a floating dtype and out")
    return x == x if where is True else (x == x) & where


@numpys
def nanmean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Tensor:
    x = tensor(a)
    return x.mean(axis, dtype, out, keepdims, where=_numbers("nanmean", x, where, dtype, out))


def _spread(name: str, method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def spread(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        mean: Any = None,
        correction: float | None = None,
    ) -> Tensor:
        require(correction is None or not ddof, f"{name}: takes ddof or correction, but not both")
        x, ddof = tensor(a), correction or ddof
        if name.startswith("nan"):
            where = _numbers(name, x, where, dtype, out)
        if mean is None:
            return method(x, axis, dtype, out, ddof, keepdims, where=where)
        squares = elementwise.square(abs(cast(x, accumulator(inexact(x.dtype))) - mean))
        count = ones_like(x, bool).sum(axis, keepdims=keepdims, where=where) - ddof
        result = squares.sum(axis, keepdims=keepdims, where=where) / searching.where(
            count > 0, count, math.nan
        )
        result = elementwise.sqrt(result) if method is Tensor.std else result
        return stored(
            name, cast(result, real_of(inexact(x.dtype)) if dtype is None else dtype), out
        )

    return implements(name=name)(spread)


var, nanvar = _spread("var", Tensor.var), _spread("nanvar", Tensor.var)
std, nanstd = _spread("std", Tensor.std), _spread("nanstd", Tensor.std)


@numpys
def apply_over_axes(func: Any, a: Any, axes: Any) -> Tensor:
    x = tensor(a)
    for axis in np.ravel(axes).tolist():
        result = tensor(func(x, axis % x.ndim))
        require(x.ndim - result.ndim in (0, 1), "apply_over_axes: the function lost several axes")
        x = result if result.ndim == x.ndim else expand_dims(result, axis)
    return x
