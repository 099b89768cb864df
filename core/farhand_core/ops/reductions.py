"""Ops that reduce axes away: sums, extremes, moments and medians."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from farhand_core.dtypes import Array, DType, as_dtype, bool_, float16
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops.base import halves, labels, threads
from farhand_core.ops.base.calculus import conj, real, reshaped, times, widened
from farhand_core.ops.base.copying import copy_into
from farhand_core.ops.base.labels import Combine, Labels, Specs
from farhand_core.ops.base.promotion import (
    Axes,
    accumulator,
    axes_of,
    inexact,
    real_inexact,
    real_of,
)
from farhand_core.ops.base.registry import (
    RESULT,
    Cut,
    Namespace,
    OpDef,
    Pullback,
    Specialized,
    define,
    register,
)
from farhand_core.ops.base.sweeps import Fold
from farhand_core.ops.cumulative import product_of_others, total_dtype
from farhand_core.specs import TensorSpec

_SHORT_ROW_BYTES = 64
_PAIRWISE_ROW = 128  # up to which NumPy adds in one run too
_LONG_ROW = 1024


@dataclass(frozen=True, eq=False, kw_only=True)
class ReductionOp(OpDef):
    """Its kernel for a large operand may be a `Fold`, which can close a sweep."""


class Extent(NamedTuple):
    """What a reduction covers.

    Attributes:
        axes: The reduced axes, counted from the front.
        length: How many elements go into each one of the result, if the sizes are known.
        kept: The result's shape, with the reduced axes kept as 1.
        shape: The result's shape.
    """

    axes: tuple[int, ...]
    length: Any
    kept: tuple[int, ...]
    shape: tuple[int, ...]


class _ByUfunc(NamedTuple):
    """A reduction that is one call of NumPy's. On a small array, any wrapper costs as much."""

    reduce: Callable[..., Any]
    axes: tuple[int, ...]
    dtype: DType
    divisor: int | None = None  # of a mean

    def __call__(self, values: Array) -> Any:
        result = self.reduce(values, self.axes, self.dtype, None, True)
        return result if self.divisor is None else result / self.divisor


@functools.lru_cache(maxsize=1024)
def _extent(shape: tuple[Any, ...], axis: Axes, keepdims: bool) -> Extent:
    axes = axes_of(shape, axis)
    kept = tuple(1 if index in axes else size for index, size in enumerate(shape))
    dropped = tuple(size for index, size in enumerate(shape) if index not in axes)
    sizes = [shape[index] for index in axes]
    length = None if None in sizes else math.prod(sizes)
    return Extent(axes, length, kept, kept if keepdims else dropped)


def _partials(operands: Specs, results: Specs, **_: Any) -> int:
    """The results of a reduction's blocks, and what joins them before it is scaled or cast."""
    itemsize = max(accumulator(x.dtype).itemsize for x in (*operands, *results))
    return 2 * results[0].size * itemsize


def reduction(
    name: str,
    dtype_rule: Callable[..., DType],
    choose: Callable[..., Callable[[Array], Array]],
    combine: Combine | Callable[..., Combine] | None = None,
    scratch: Callable[..., int] = _partials,
    **derivatives: Any,
) -> OpDef:
    """Registers an op with the attributes `axis`, `keepdims` and any options of its own.

    Args:
        dtype_rule: `dtype_rule(x, extent, **options)` checks the call and gives the dtype.
        choose: `choose(xp, x, extent, result_dtype, **options)` returns a function that reduces
            an array. It keeps the reduced axes, and may leave its result in a wider dtype.
        combine: What merges the results of parts, or a function of the options that returns it.
            Without one, the reduced axes stay whole.
    """

    def infer(
        x: TensorSpec, *, axis: Axes = None, keepdims: bool = False, **options: Any
    ) -> TensorSpec:
        extent = _extent(x.shape, axis, keepdims)
        return TensorSpec(extent.shape, dtype_rule(x, extent, **options))

    def axes(
        operands: Specs,
        results: Specs,
        *,
        axis: Axes = None,
        keepdims: bool = False,
        **options: Any,
    ) -> Labels:
        chosen = combine(**options) if callable(combine) else combine
        return labels.reduced(operands[0], results[0], axis, chosen)

    def choose_kernel(
        xp: Namespace, x: TensorSpec, *, axis: Axes = None, keepdims: bool = False, **options: Any
    ) -> Callable[[Any], Array]:
        extent = _extent(x.shape, axis, keepdims)
        dtype = as_dtype(dtype_rule(x, extent, **options))
        reduce = choose(xp, x, extent, dtype, **options)
        dropped = () if keepdims else extent.axes

        if isinstance(reduce, Fold):
            return reduce.then(lambda kept: np.asarray(kept, dtype).squeeze(dropped))
        if isinstance(reduce, _ByUfunc) and reduce.dtype == dtype and not x.weak:
            run, axes = reduce.reduce, extent.axes
            if (divisor := reduce.divisor) is None:
                return lambda values: run(values, axes, dtype, None, keepdims)
            return lambda values: run(values, axes, dtype, None, keepdims) / divisor

        def kernel(values: Any) -> Any:
            return xp.asarray(reduce(xp.asarray(values, x.dtype)), dtype).squeeze(dropped)

        return kernel

    kernel = Specialized(choose_kernel)
    return register(
        ReductionOp(
            name=name, infer=infer, axes=axes, kernel=kernel, scratch=scratch, **derivatives
        )
    )


def folded(
    xp: Namespace,
    x: TensorSpec,
    extent: Extent,
    reduce: Callable[..., Array],
    combine: Callable[..., Array] | None = None,
) -> Callable[..., Array]:
    """Returns `reduce`, bound to the axes, and run in blocks if `x` is large."""
    if threads.is_large(xp, x):
        return Fold(reduce, combine or reduce, extent.axes)
    return functools.partial(reduce, axis=extent.axes, keepdims=True)


def _fold(method: str, ufunc: np.ufunc) -> Callable[..., Callable[[Array], Array]]:
    """The kernel of a reduction that arrays have as a method."""

    def choose(xp: Namespace, x: TensorSpec, extent: Extent, result: DType, **_: Any) -> Any:
        is_total = method in ("sum", "prod")
        if xp is np and not threads.is_large(xp, x):
            return _ByUfunc(ufunc.reduce, extent.axes, accumulator(result) if is_total else result)
        reduce = getattr(xp.ndarray, method)
        if xp is np and method == "sum":
            reduce = np.add.reduce  # which the method reaches only through a wrapper in Python
        if is_total:
            reduce = functools.partial(reduce, dtype=accumulator(result))
        if threads.is_large(xp, x):
            is_float_sum = method == "sum" and result == x.dtype and result.char in "fd"
            of_block = functools.partial(_in_long_rows, reduce, is_float_sum)
            return Fold(of_block, reduce, extent.axes)
        return folded(xp, x, extent, reduce)

    return choose


def _in_long_rows(
    reduce: Callable[..., Array],
    is_float_sum: bool,
    block: Array,
    *,
    axis: tuple[int, ...],
    keepdims: bool,
) -> Array:
    """Reduces a contiguous block. NumPy pays for each row as for dozens of elements."""
    if block.dtype == float16:
        block = halves.widened(block)
    if len(axis) == block.ndim:
        return reduce(block, axis=None, keepdims=keepdims)
    kept = _extent(block.shape, axis, True).kept
    count = math.prod(kept)
    length = block.size // count
    axes = sorted(axis)
    if axes == list(range(block.ndim - len(axes), block.ndim)):
        if is_float_sum and 4 < length <= _PAIRWISE_ROW:
            sums: Array = np.einsum("ij->i", block.reshape(count, length))
            return sums.reshape(kept)
        if length <= min(_SHORT_ROW_BYTES // block.itemsize, 16):
            return reduce(block.reshape(count, length).T.copy(), axis=0).reshape(kept)
    together = _LONG_ROW // count
    if count == 1 or not 4 <= together <= length or axes != list(range(len(axes))):
        return reduce(block, axis=axis, keepdims=keepdims)
    rows, whole = block.reshape(length, count), length - length % together
    parts = [reduce(rows[:whole].reshape(-1, together * count), axis=0).reshape(together, count)]
    if whole < length:
        parts.append(reduce(rows[whole:], axis=0, keepdims=True))
    return reduce(np.concatenate(parts), axis=0).reshape(kept)


def with_slope(slope: Callable[..., Any]) -> dict[str, Any]:
    """Returns both derivative rules of a reduction.

    `slope(xp, out, x, extent, **options)` gives each element's gradient when the result's is 1.
    `out` comes with the reduced axes kept.
    """

    def vjp(
        xp: Namespace,
        g: Any,
        out: Any,
        x: Any,
        *,
        axis: Axes = None,
        keepdims: bool = False,
        **options: Any,
    ) -> Any:
        extent = _extent(x.shape, axis, keepdims)
        g, out = _aligned(xp, g, extent), _aligned(xp, out, extent)
        return times(xp, g, slope(xp, out, x, extent, **options))

    def jvp(
        xp: Namespace,
        tangents: Sequence[Any],
        out: Any,
        x: Any,
        *,
        axis: Axes = None,
        keepdims: bool = False,
        **options: Any,
    ) -> Any:
        extent = _extent(x.shape, axis, keepdims)
        weights = slope(xp, _aligned(xp, out, extent), x, extent, **options)
        tangent = xp.sum(times(xp, tangents[0], conj(xp, weights)), axis=axis, keepdims=keepdims)
        return tangent if out.dtype.kind == "c" else real(xp, tangent)

    return {"vjp": [Pullback(vjp, (0, RESULT))], "jvp": jvp}


def _aligned(xp: Namespace, reduced: Any, extent: Extent) -> Any:
    """Returns a reduction's result, in a shape that broadcasts against its operand."""
    return reshaped(xp, reduced, extent.kept) if reduced.ndim else reduced


# Sums and means, and `spread`, which is their transpose


def _spread_infer(
    g: TensorSpec, *, shape: tuple[int, ...], axis: Axes, keepdims: bool, mean: bool
) -> TensorSpec:
    if g.shape != _extent(shape, axis, keepdims).shape:
        raise InvalidArgumentError(f"{g.shape} is not the shape {shape}, reduced over {axis}")
    return TensorSpec(shape, inexact(g.dtype) if mean else g.dtype)


def _spread_axes(operands: Specs, results: Specs, *, axis: Axes, mean: bool, **_: Any) -> Labels:
    (spread,), (given,), _combine = labels.reduced(results[0], operands[0], axis, None)
    # A mean is divided by the length of the whole axis.
    return Labels([given], [[x if x in given or not mean else labels.WHOLE for x in spread]])


def _spread(xp: Namespace, g: TensorSpec, **attrs: Any) -> Callable[[Any], Array]:
    result = _spread_infer(g, **attrs)
    extent = _extent(result.shape, attrs["axis"], attrs["keepdims"])
    wide, is_large = accumulator(result.dtype), threads.is_large(xp, result)

    def kernel(g: Any) -> Any:
        if attrs["mean"]:
            g = xp.asarray(g, wide) / extent.length
        kept = xp.asarray(g, result.dtype).reshape(extent.kept)
        if is_large:
            return xp.broadcast_to(kept, result.shape)
        # Filling a small array is quicker than `broadcast_to`, and so are the ops that follow.
        out = xp.empty(result.shape, result.dtype)
        out[...] = kept
        return out

    return kernel


def _spread_vjp(
    xp: Namespace, g: Any, out: Any, x: Any, *, shape: Any, axis: Axes, keepdims: bool, mean: bool
) -> Any:
    return (xp.mean if mean else xp.sum)(g, axis=axis, keepdims=keepdims)


def _spreading(*, mean: bool) -> dict[str, Any]:
    def vjp(
        xp: Namespace,
        g: Any,
        out: Any,
        x: Any,
        *,
        axis: Axes = None,
        keepdims: bool = False,
        **_: Any,
    ) -> Any:
        return xp.apply_op("spread", g, shape=x.shape, axis=axis, keepdims=keepdims, mean=mean)

    return {"vjp": [Pullback(vjp)], "linear": True}


def _mean(xp: Namespace, x: TensorSpec, extent: Extent, result: DType) -> Any:
    add_up = _fold("sum", np.add)(xp, x, extent, result)
    if isinstance(add_up, Fold):
        return add_up.then(lambda total: total / extent.length)
    if isinstance(add_up, _ByUfunc):
        return add_up._replace(divisor=extent.length)
    return lambda values: add_up(values) / extent.length


SPREAD = define(
    name="spread",
    infer=_spread_infer,
    axes=_spread_axes,
    kernel=Specialized(_spread),
    vjp=[Pullback(_spread_vjp)],
    linear=True,
)
SUM = reduction(
    "sum",
    lambda x, extent, dtype=None: total_dtype(x, dtype),
    _fold("sum", np.add),
    labels.SUM,
    **_spreading(mean=False),
)
MEAN = reduction(
    "mean", lambda x, extent: inexact(x.dtype), _mean, labels.MEAN, **_spreading(mean=True)
)
PROD = reduction(
    "prod",
    lambda x, extent, dtype=None: total_dtype(x, dtype),
    _fold("prod", np.multiply),
    labels.PROD,
    **with_slope(lambda xp, out, x, extent, **_: conj(xp, product_of_others(xp, x, extent.axes))),
)
ALL = reduction(
    "all", lambda x, extent: bool_, _fold("all", np.logical_and), labels.ALL, vjp=[None]
)
ANY = reduction("any", lambda x, extent: bool_, _fold("any", np.logical_or), labels.ANY, vjp=[None])

# Extremes and medians


def extreme_dtype(x: TensorSpec, extent: Extent) -> DType:
    if extent.length == 0:
        raise InvalidArgumentError(f"the axes {extent.axes} of the shape {x.shape} are empty")
    return x.dtype


def shared_among_ties(xp: Namespace, out: Any, x: Any, extent: Extent) -> Any:
    chosen = xp.astype(x == out, accumulator(x.dtype))
    return chosen / xp.sum(chosen, axis=extent.axes, keepdims=True)


def _median(xp: Namespace, x: TensorSpec, extent: Extent, result: DType) -> Callable[[Array], Any]:
    if x.size == 0:
        return lambda values: xp.full(extent.kept, math.nan)
    wide = accumulator(result)
    if xp is not np:
        return lambda values: xp.median(xp.asarray(values, wide), axis=extent.axes, keepdims=True)
    order = (*(axis for axis in range(x.ndim) if axis not in extent.axes), *extent.axes)
    middle = extent.length // 2

    # NumPy partitions at several places at once, for which it has no vector code.
    def median(values: Array) -> Any:
        values = values.transpose(order)
        rows = copy_into(np.empty(values.shape, wide), values).reshape(-1, extent.length)
        rows.partition(middle)
        found = rows[:, middle]
        if extent.length % 2 == 0:
            found = (rows[:, :middle].max(axis=1) + found) / 2
        greatest = rows[:, middle:].max(axis=1)
        return np.where(np.isnan(greatest), greatest, found).reshape(extent.kept)

    return median


def _median_scratch(operands: Specs, results: Specs, **_: Any) -> int:
    return (operands[0].size + 4 * results[0].size) * accumulator(results[0].dtype).itemsize


def _median_slope(xp: Namespace, out: Any, x: Any, extent: Extent) -> Any:
    if x.size == 0:
        return x
    below = xp.max(xp.where(x <= out, x, -math.inf), axis=extent.axes, keepdims=True)
    above = xp.min(xp.where(x >= out, x, math.inf), axis=extent.axes, keepdims=True)
    return (shared_among_ties(xp, below, x, extent) + shared_among_ties(xp, above, x, extent)) / 2


MAX = reduction(
    "max", extreme_dtype, _fold("max", np.maximum), labels.MAX, **with_slope(shared_among_ties)
)
MIN = reduction(
    "min", extreme_dtype, _fold("min", np.minimum), labels.MIN, **with_slope(shared_among_ties)
)
MEDIAN = reduction(
    "median",
    lambda x, extent: real_inexact(x),
    _median,
    scratch=_median_scratch,
    cut=Cut(run=1),
    **with_slope(_median_slope),
)

# Variances


def require_number(name: str, value: Any) -> None:
    if not isinstance(value, int | float) or math.isnan(value):
        raise InvalidTypeError(f"{name} is a number, not {value!r}")


def _variance_dtype(x: TensorSpec, extent: Extent, correction: float = 0.0) -> DType:
    require_number("correction", correction)
    return real_of(inexact(x.dtype))


def _freedom(extent: Extent, correction: float) -> float:
    """Returns the divisor of a variance. Without a degree of freedom, the standard wants NaN."""
    return extent.length - correction if extent.length > correction else math.nan


def squares(x: Any) -> Any:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x


def _var(
    xp: Namespace, x: TensorSpec, extent: Extent, result: DType, correction: float = 0.0
) -> Callable[[Array], Any]:
    def deviations(values: Array, center: Array, **where: Any) -> Any:
        return squares(values - center).sum(**where)

    mean = _mean(xp, x, extent, inexact(x.dtype))
    add_up = folded(xp, x, extent, deviations, xp.sum)
    return lambda values: add_up(values, mean(values)) / _freedom(extent, correction)


def _std(xp: Namespace, *arguments: Any, **options: Any) -> Callable[[Array], Any]:
    variance = _var(xp, *arguments, **options)
    return lambda values: xp.sqrt(variance(values))


def _centred(xp: Namespace, x: Any, extent: Extent) -> Any:
    x = widened(xp, x)
    return x - xp.mean(x, axis=extent.axes, keepdims=True)


def _var_slope(xp: Namespace, out: Any, x: Any, extent: Extent, correction: float = 0.0) -> Any:
    return _centred(xp, x, extent) * (2 / _freedom(extent, correction))


def _std_slope(xp: Namespace, out: Any, x: Any, extent: Extent, correction: float = 0.0) -> Any:
    direction = xp.apply_op("direction", _centred(xp, x, extent), axis=extent.axes)
    return direction / math.sqrt(_freedom(extent, correction))


VAR = reduction("var", _variance_dtype, _var, **with_slope(_var_slope))
STD = reduction("std", _variance_dtype, _std, **with_slope(_std_slope))
