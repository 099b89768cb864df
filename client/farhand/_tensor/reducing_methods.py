"""The methods of NumPy's arrays that reduce or accumulate, with all of their options.

`out` takes the result, which is computed in a dtype that holds both it and the tensor. `where`
picks the elements that count, and `initial` is one more that always does.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from farhand._base import late
from farhand._base.conversion import to_ints
from farhand._tensor.outputs import dtype_of, stored
from farhand_core.dtypes import DType, as_dtype, bool_
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops.base.operands import agreed
from farhand_core.ops.base.promotion import Axes, accumulator, axes_of, inexact, real_of

if TYPE_CHECKING:
    from farhand._tensor.tensor import Tensor


class ReducingMethods:
    """A part of `Tensor`."""

    __slots__ = ()

    def sum(
        self: Any,
        axis: Axes = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Tensor:
        """Returns the sum over `axis`, or else over all axes."""
        dtype = _working_dtype("sum", self, dtype, out)
        total = late.xp.sum(_picked(self, where, False), axis, dtype, keepdims=keepdims)
        return stored("sum", total if initial is None else total + _start(initial, total), out)

    def prod(
        self: Any,
        axis: Axes = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Tensor:
        """Returns the product over `axis`, or else over all axes."""
        dtype = _working_dtype("prod", self, dtype, out)
        total = late.xp.prod(_picked(self, where, True), axis, dtype, keepdims=keepdims)
        return stored("prod", total if initial is None else total * _start(initial, total), out)

    def max(
        self: Any,
        axis: Axes = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Tensor:
        """Returns the largest value over `axis`, or else over all axes."""
        return _extreme(late.xp.max, late.xp.maximum, self, axis, out, keepdims, initial, where)

    def min(
        self: Any,
        axis: Axes = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Tensor:
        """Returns the smallest value over `axis`, or else over all axes."""
        return _extreme(late.xp.min, late.xp.minimum, self, axis, out, keepdims, initial, where)

    def all(
        self: Any, axis: Axes = None, out: Any = None, keepdims: bool = False, *, where: Any = True
    ) -> Tensor:
        """Tells whether every value over `axis` is true."""
        return stored("all", late.xp.all(_picked(self, where, True), axis, keepdims=keepdims), out)

    def any(
        self: Any, axis: Axes = None, out: Any = None, keepdims: bool = False, *, where: Any = True
    ) -> Tensor:
        """Tells whether some value over `axis` is true."""
        return stored("any", late.xp.any(_picked(self, where, False), axis, keepdims=keepdims), out)

    def mean(
        self: Any,
        axis: Axes = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        *,
        where: Any = True,
    ) -> Tensor:
        """Returns the mean over `axis`, or else over all axes."""
        x = _cast(self, _working_dtype("mean", self, dtype, out))
        if where is True:
            mean = late.xp.mean(x, axis, keepdims=keepdims)
        else:
            total = _widened(x).sum(axis, keepdims=keepdims, where=where)
            mean = _cast(_divided(total, _count(x, axis, keepdims, where)), inexact(x.dtype))
        return stored("mean", _cast(mean, dtype), out)

    def var(
        self: Any,
        axis: Axes = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
    ) -> Tensor:
        """Returns the variance over `axis`, dividing by the count less `ddof`."""
        return _spread(late.xp.var, self, axis, dtype, out, ddof, keepdims, where)

    def std(
        self: Any,
        axis: Axes = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
    ) -> Tensor:
        """Returns the standard deviation over `axis`, dividing by the count less `ddof`."""
        return _spread(late.xp.std, self, axis, dtype, out, ddof, keepdims, where)

    def cumsum(self: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
        """Returns the running sum along `axis`, or else of the flat tensor."""
        dtype = _working_dtype("cumsum", self, dtype, out)
        return stored("cumsum", late.xp.cumsum(self, axis, dtype), out)

    def cumprod(self: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
        """Returns the running product along `axis`, or else of the flat tensor."""
        dtype = _working_dtype("cumprod", self, dtype, out)
        return stored("cumprod", late.xp.cumprod(self, axis, dtype), out)

    def argmax(
        self: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False
    ) -> Tensor:
        """Returns the position of the largest value along `axis`, or else in the flat tensor."""
        return stored("argmax", late.xp.argmax(self, axis, keepdims=keepdims), out)

    def argmin(
        self: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False
    ) -> Tensor:
        """Returns the position of the smallest value along `axis`, or else in the flat tensor."""
        return stored("argmin", late.xp.argmin(self, axis, keepdims=keepdims), out)


def _working_dtype(name: str, x: Tensor, dtype: Any, out: Any) -> DType | None:
    if dtype is not None:
        return as_dtype(dtype)
    return None if out is None else late.xp.result_type(x, dtype_of(name, out))


def _cast(x: Tensor, dtype: Any) -> Tensor:
    return x if dtype is None else late.xp.astype(x, dtype, copy=False)


def _widened(x: Tensor) -> Tensor:
    return _cast(x, accumulator(inexact(x.dtype)))


def _start(initial: Any, like: Tensor) -> Tensor:
    return late.xp.full((), initial, like.dtype, device=like.device)


def _picked(x: Tensor, where: Any, otherwise: Any) -> Tensor:
    """Returns `x` with `otherwise` in place of the elements that don't count."""
    if where is True:
        return x
    if getattr(where, "dtype", bool_) != bool_:
        raise InvalidTypeError(f"where is a mask of bools, not of {where.dtype}")
    picked = late.xp.where(where, x, otherwise)
    if agreed(picked._spec.shape, x._spec.shape) is None:
        raise InvalidArgumentError(f"where doesn't broadcast to the shape {x.shape}")
    return picked


def _extreme(
    reduce: Callable[..., Tensor],
    choose: Callable[..., Tensor],
    x: Tensor,
    axis: Axes,
    out: Any,
    keepdims: bool,
    initial: Any,
    where: Any,
) -> Tensor:
    name = reduce.__name__
    if initial is None:
        if where is not True:
            raise InvalidArgumentError(f"{name}: where may pick nothing, so it needs an initial")
        return stored(name, reduce(x, axis, keepdims=keepdims), out)
    x = _cast(x, _working_dtype(name, x, None, out))
    start, shape = _start(initial, x), x._spec.shape
    x = _picked(x, where, start)
    axes = axes_of(shape, None if axis is None else to_ints(axis, "an axis"))
    if any(shape[one] == 0 for one in axes):
        return stored(name, late.xp.sum(x, axis, x.dtype, keepdims=keepdims) + start, out)
    return stored(name, choose(reduce(x, axis, keepdims=keepdims), start), out)


def _count(x: Tensor, axis: Axes, keepdims: bool, where: Any) -> Tensor:
    is_whole = isinstance(where, late.xp.Tensor) and where._spec.shape == x._spec.shape
    picks = where if is_whole else _picked(late.xp.ones_like(x, bool_), where, False)
    return late.xp.sum(picks, axis, keepdims=keepdims)


def _divided(total: Tensor, count: Tensor) -> Tensor:
    return total / _cast(late.xp.where(count > 0, count, math.nan), real_of(total.dtype))


def _spread(
    measure: Callable[..., Tensor],
    x: Tensor,
    axis: Axes,
    dtype: Any,
    out: Any,
    ddof: float,
    keepdims: bool,
    where: Any,
) -> Tensor:
    """Returns `measure`, which is `var` or `std`."""
    name = measure.__name__
    if dtype is not None and as_dtype(dtype).kind in "biu":
        raise InvalidTypeError(f"{name}: needs a floating dtype, not {as_dtype(dtype)}")
    x = _cast(x, _working_dtype(name, x, dtype, out))
    if where is True:
        result = measure(x, axis, correction=ddof, keepdims=keepdims)
    else:
        wide = _widened(x)
        total, count = wide.sum(axis, keepdims=True, where=where), _count(x, axis, True, where)
        deviations = _picked(wide - _divided(total, count), where, False)
        squares = late.xp.square(abs(deviations) if x.dtype.kind == "c" else deviations)
        count = count if keepdims else late.xp.sum(count, axis)
        result = _divided(late.xp.sum(squares, axis, keepdims=keepdims), count - ddof)
        result = late.xp.sqrt(result) if measure is late.xp.std else result
        result = _cast(result, real_of(inexact(x.dtype)))
    return stored(name, _cast(result, dtype), out)
