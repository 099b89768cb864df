"""Ops that reduce axes away: sums, extremes, moments, medians and norms."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from farhand_core.dtypes import Array, DType, as_dtype, bool_
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops import threads
from farhand_core.ops.calculus import conj, nonzero, real, reshaped
from farhand_core.ops.cumulative import product_of_others, total_dtype
from farhand_core.ops.promotion import Axes, accumulator, axes_of, inexact, real_of, require_real
from farhand_core.ops.registry import RESULT, Namespace, OpDef, Pullback, Specialized, register
from farhand_core.specs import TensorSpec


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


@functools.lru_cache(maxsize=1024)
def _extent(shape: tuple[Any, ...], axis: Axes, keepdims: bool) -> Extent:
    axes = axes_of(shape, axis)
    kept = tuple(1 if index in axes else size for index, size in enumerate(shape))
    dropped = tuple(size for index, size in enumerate(shape) if index not in axes)
    sizes = [shape[index] for index in axes]
    length = None if None in sizes else math.prod(sizes)
    return Extent(axes, length, kept, kept if keepdims else dropped)


def _reduction(
    name: str,
    dtype_rule: Callable[..., DType],
    choose: Callable[..., Callable[[Array], Array]],
    **derivatives: Any,
) -> OpDef:
    """Registers an op with the attributes `axis`, `keepdims` and any options of its own.

    Args:
        dtype_rule: `dtype_rule(x, extent, **options)` checks the call and gives the dtype.
        choose: `choose(xp, x, extent, result_dtype, **options)` returns a function that reduces
            an array. It keeps the reduced axes, and may leave its result in a wider dtype.
    """

    def infer(
        x: TensorSpec, *, axis: Axes = None, keepdims: bool = False, **options: Any
    ) -> TensorSpec:
        extent = _extent(x.shape, axis, keepdims)
        return TensorSpec(extent.shape, dtype_rule(x, extent, **options))

    def choose_kernel(
        xp: Namespace, x: TensorSpec, *, axis: Axes = None, keepdims: bool = False, **options: Any
    ) -> Callable[[Any], Array]:
        extent = _extent(x.shape, axis, keepdims)
        dtype = as_dtype(dtype_rule(x, extent, **options))
        reduce = choose(xp, x, extent, dtype, **options)
        dropped = () if keepdims else extent.axes

        def kernel(values: Any) -> Any:
            return xp.asarray(reduce(xp.asarray(values, x.dtype)), dtype).squeeze(dropped)

        return kernel

    return register(OpDef(name=name, infer=infer, kernel=Specialized(choose_kernel), **derivatives))


def _folded(
    xp: Namespace,
    x: TensorSpec,
    extent: Extent,
    reduce: Callable[..., Array],
    combine: Callable[..., Array] | None = None,
) -> Callable[..., Array]:
    """Returns `reduce`, bound to the axes, and run in blocks if `x` is large."""
    if threads.is_large(xp, x):
        return functools.partial(threads.reduce_blocks, reduce, combine or reduce, extent.axes)
    return functools.partial(reduce, axis=extent.axes, keepdims=True)


def _fold(method: str) -> Callable[..., Callable[[Array], Array]]:
    """The kernel of a reduction that arrays have as a method."""

    def choose(xp: Namespace, x: TensorSpec, extent: Extent, result: DType, **_: Any) -> Any:
        reduce = getattr(xp.ndarray, method)
        if method not in ("sum", "prod"):
            return _folded(xp, x, extent, reduce)
        if xp is np and method == "sum":
            reduce = np.add.reduce  # which the method reaches only through a wrapper in Python
        wide = accumulator(result)
        return _folded(xp, x, extent, functools.partial(reduce, dtype=wide))

    return choose


def _with_slope(slope: Callable[..., Any]) -> dict[str, Any]:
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
        return g * slope(xp, out, x, extent, **options)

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
        tangent = xp.sum(tangents[0] * conj(xp, weights), axis=axis, keepdims=keepdims)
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


def _spread(xp: Namespace, g: TensorSpec, **attrs: Any) -> Callable[[Any], Array]:
    result = _spread_infer(g, **attrs)
    extent = _extent(result.shape, attrs["axis"], attrs["keepdims"])

    def kernel(g: Any) -> Any:
        if attrs["mean"]:
            g = xp.asarray(g, accumulator(result.dtype)) / extent.length
        kept = xp.asarray(g, result.dtype).reshape(extent.kept)
        if threads.is_large(xp, result):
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


def _mean(xp: Namespace, x: TensorSpec, extent: Extent, result: DType) -> Callable[[Array], Array]:
    add_up = _fold("sum")(xp, x, extent, result)
    return lambda values: add_up(values) / extent.length


SPREAD = register(
    OpDef(
        name="spread",
        infer=_spread_infer,
        kernel=Specialized(_spread),
        vjp=[Pullback(_spread_vjp)],
        linear=True,
    )
)
SUM = _reduction(
    "sum",
    lambda x, extent, dtype=None: total_dtype(x, dtype),
    _fold("sum"),
    **_spreading(mean=False),
)
MEAN = _reduction("mean", lambda x, extent: inexact(x.dtype), _mean, **_spreading(mean=True))
PROD = _reduction(
    "prod",
    lambda x, extent, dtype=None: total_dtype(x, dtype),
    _fold("prod"),
    **_with_slope(lambda xp, out, x, extent, **_: conj(xp, product_of_others(xp, x, extent.axes))),
)
ALL = _reduction("all", lambda x, extent: bool_, _fold("all"), vjp=[None])
ANY = _reduction("any", lambda x, extent: bool_, _fold("any"), vjp=[None])

# Extremes and medians


def _extreme_dtype(x: TensorSpec, extent: Extent) -> DType:
    if extent.length == 0:
        raise InvalidArgumentError(f"the axes {extent.axes} of the shape {x.shape} are empty")
    return x.dtype


def _shared_among_ties(xp: Namespace, out: Any, x: Any, extent: Extent) -> Any:
    chosen = xp.astype(x == out, accumulator(x.dtype))
    return chosen / xp.sum(chosen, axis=extent.axes, keepdims=True)


def _median_dtype(x: TensorSpec, extent: Extent) -> DType:
    require_real(x)
    return inexact(x.dtype)


def _median(xp: Namespace, x: TensorSpec, extent: Extent, result: DType) -> Callable[[Array], Any]:
    if x.size == 0:
        return lambda values: xp.full(extent.kept, math.nan)
    wide = accumulator(result)
    return lambda values: xp.median(xp.asarray(values, wide), axis=extent.axes, keepdims=True)


def _median_slope(xp: Namespace, out: Any, x: Any, extent: Extent) -> Any:
    if x.size == 0:
        return x
    below = xp.max(xp.where(x <= out, x, -math.inf), axis=extent.axes, keepdims=True)
    above = xp.min(xp.where(x >= out, x, math.inf), axis=extent.axes, keepdims=True)
    return (_shared_among_ties(xp, below, x, extent) + _shared_among_ties(xp, above, x, extent)) / 2


MAX = _reduction("max", _extreme_dtype, _fold("max"), **_with_slope(_shared_among_ties))
MIN = _reduction("min", _extreme_dtype, _fold("min"), **_with_slope(_shared_among_ties))
MEDIAN = _reduction("median", _median_dtype, _median, **_with_slope(_median_slope))

# Variances


def _require_number(name: str, value: Any) -> None:
    if not isinstance(value, int | float) or math.isnan(value):
        raise InvalidTypeError(f"{name} is a number, not {value!r}")


def _variance_dtype(x: TensorSpec, extent: Extent, correction: float = 0.0) -> DType:
    _require_number("correction", correction)
    return real_of(inexact(x.dtype))


def _freedom(extent: Extent, correction: float) -> float:
    """Returns the divisor of a variance. Without a degree of freedom, the standard wants NaN."""
    return extent.length - correction if extent.length > correction else math.nan


def _squares(x: Any) -> Any:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x


def _var(
    xp: Namespace, x: TensorSpec, extent: Extent, result: DType, correction: float = 0.0
) -> Callable[[Array], Any]:
    def deviations(values: Array, center: Array, **where: Any) -> Any:
        return _squares(values - center).sum(**where)

    mean = _mean(xp, x, extent, inexact(x.dtype))
    add_up = _folded(xp, x, extent, deviations, xp.sum)
    return lambda values: add_up(values, mean(values)) / _freedom(extent, correction)


def _std(xp: Namespace, *arguments: Any, **options: Any) -> Callable[[Array], Any]:
    variance = _var(xp, *arguments, **options)
    return lambda values: xp.sqrt(variance(values))


def _var_slope(xp: Namespace, out: Any, x: Any, extent: Extent, correction: float = 0.0) -> Any:
    return (x - xp.mean(x, axis=extent.axes, keepdims=True)) * (2 / _freedom(extent, correction))


def _std_slope(xp: Namespace, out: Any, x: Any, extent: Extent, correction: float = 0.0) -> Any:
    return _var_slope(xp, out, x, extent, correction) / (2 * nonzero(xp, out))


VAR = _reduction("var", _variance_dtype, _var, **_with_slope(_var_slope))
STD = _reduction("std", _variance_dtype, _std, **_with_slope(_std_slope))

# Norms


def _norm_dtype(x: TensorSpec, extent: Extent, ord: float = 2.0) -> DType:
    _require_number("ord", ord)
    if ord == -math.inf:
        _extreme_dtype(x, extent)
    return real_of(inexact(x.dtype))


def _vector_norm(
    xp: Namespace, x: TensorSpec, extent: Extent, result: DType, ord: float = 2.0
) -> Callable[[Array], Any]:
    wide = accumulator(inexact(x.dtype))
    if x.size == 0:
        return lambda values: xp.full(extent.kept, 0 if ord >= 0 else math.inf)

    def partial(values: Array, **where: Any) -> Any:
        values = xp.asarray(values, wide)
        if ord == 2:
            return combine(_squares(values), **where)
        if ord == 0:
            return combine(values != 0, **where)
        return combine(xp.abs(values) if plain else xp.abs(values) ** ord, **where)

    combine = {math.inf: xp.max, -math.inf: xp.min}.get(ord, xp.sum)
    plain = ord in (0, 1, math.inf, -math.inf)
    reduce = _folded(xp, x, extent, partial, combine)
    return reduce if plain else lambda values: reduce(values) ** (1 / ord)


def _norm_slope(xp: Namespace, out: Any, x: Any, extent: Extent, ord: float = 2.0) -> Any:
    if ord == 0:
        return xp.zeros_like(x)
    if ord == 1:
        return xp.sign(x)
    if ord == 2:
        return x / nonzero(xp, out)
    if math.isinf(ord):
        return xp.sign(x) * _shared_among_ties(xp, out, xp.abs(x), extent)
    return xp.sign(x) * (nonzero(xp, xp.abs(x)) / nonzero(xp, out)) ** (ord - 1)


VECTOR_NORM = _reduction("vector_norm", _norm_dtype, _vector_norm, **_with_slope(_norm_slope))
