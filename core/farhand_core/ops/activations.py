"""Activations and losses whose plain formulas would overflow, lose precision or take many ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand_core.dtypes import Array, DType
from farhand_core.errors import InvalidArgumentError, OutOfRangeError
from farhand_core.ops.base.broadcasting import Loop, blockwise, by_float32, with_out
from farhand_core.ops.base.calculus import over, times, times_tail, widened
from farhand_core.ops.base.copying import cast
from farhand_core.ops.base.labels import along, subscripts
from farhand_core.ops.base.libraries import scipy_for
from farhand_core.ops.base.operands import agreed, check_integers, common_dtype
from farhand_core.ops.base.promotion import (
    accumulator,
    axes_of,
    inexact,
    real_inexact,
    require_real,
)
from farhand_core.ops.base.registry import (
    RESULT,
    Cut,
    Namespace,
    Pullback,
    Specialized,
    define,
)
from farhand_core.ops.base.scratch import copies
from farhand_core.ops.chain import careful_divide, careful_multiply, tail_multiply
from farhand_core.ops.norms import is_in_range, scale_of
from farhand_core.specs import TensorSpec

_SHORT_ROW = 4096


def _float_infer(x: TensorSpec) -> TensorSpec:
    return TensorSpec(x.shape, real_inexact(x))


def _in_floats(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Has `kernel` work on floats of at least single precision."""

    def run(xp: Namespace, x: Any, *rest: Any, **attrs: Any) -> Any:
        x = xp.asarray(x)
        dtype = inexact(x.dtype)
        result = kernel(xp, x.astype(accumulator(dtype), copy=False), *rest, **attrs)
        return xp.asarray(result).astype(dtype, copy=False)

    return run


def _along_axes(kernel: Callable[..., Any]) -> Specialized:
    """Like `_in_floats`, for a kernel that keeps the shape and mixes elements along `axis`.

    It takes `out`, and its operands all have one dtype.
    """

    def choose(xp: Namespace, *operands: TensorSpec, **attrs: Any) -> Any:
        dtype = inexact(common_dtype(*operands))
        wide, bound = accumulator(dtype), functools.partial(kernel, xp, **attrs)
        if dtype == wide and all(x.ndim and x.dtype == wide for x in operands):
            return bound
        return lambda *xs, out=None: cast(xp, bound(*[cast(xp, x, wide) for x in xs]), dtype)

    return Specialized(choose)


def _symmetric(rule: Callable[..., Any], reads: tuple[int, ...] = (RESULT,)) -> dict[str, Any]:
    """Returns the derivatives of a unary op whose Jacobian is symmetric: one rule serves both."""
    return {
        "vjp": [Pullback(rule, reads)],
        "jvp": lambda xp, tangents, out, x, **attrs: rule(xp, tangents[0], out, x, **attrs),
    }


def _float_loop(kernel: Callable[..., Any]) -> Callable[..., Loop]:
    return by_float32(lambda xp, x: with_out(functools.partial(_in_floats(kernel), xp)))


def _relu_infer(x: TensorSpec) -> TensorSpec:
    require_real(x)
    return TensorSpec(x.shape, x.dtype)


def _relu(xp: Namespace, spec: TensorSpec) -> Loop:
    zero = spec.dtype.type(0)
    return lambda x, out=None: xp.maximum(xp.asarray(x), zero, out=out)


RELU = blockwise(
    "relu",
    _relu_infer,
    by_float32(_relu),
    **_symmetric(lambda xp, g, out, x: xp.where(out > 0, g, 0)),
)


def _sigmoid(xp: Namespace, x: Array) -> Any:
    return 1 / (1 + xp.exp(-x))  # where the exponential is infinite, the quotient is rightly 0


SIGMOID = blockwise(
    "sigmoid",
    _float_infer,
    _float_loop(_sigmoid),
    **_symmetric(lambda xp, g, out, x: times_tail(xp, g, out * (1 - out))),
)


def _normal_cdf(xp: Namespace, x: Array) -> Any:
    return scipy_for(xp, "special").ndtr(x)


NORMAL_CDF = blockwise(
    "normal_cdf",
    _float_infer,
    _float_loop(_normal_cdf),
    **_symmetric(
        lambda xp, g, out, x: times(xp, g, xp.exp(-0.5 * x * x) / math.sqrt(math.tau)),
        reads=(0,),
    ),
)


def _softmax_infer(x: TensorSpec, *, axis: tuple[int, ...]) -> TensorSpec:
    axes_of(x.shape, axis)
    return _float_infer(x)


def _pullback_infer(g: TensorSpec, x: TensorSpec, *, axis: tuple[int, ...]) -> TensorSpec:
    require_real(g, x)
    if (shape := agreed(g.shape, x.shape)) is None:
        raise InvalidArgumentError(f"the gradient has the shape {g.shape}, not {x.shape}")
    return _softmax_infer(TensorSpec(shape, common_dtype(g, x)), axis=axis)


def _has_short_rows(x: Array, axis: tuple[int, ...]) -> bool:
    """Tells whether BLAS can add up the rows, as exactly as `sum` and in a third of the time."""
    is_last = type(x) is np.ndarray and x.ndim > 0 and axis in ((-1,), (x.ndim - 1,))
    return is_last and x.shape[-1] <= _SHORT_ROW and x.strides[-1] == x.itemsize


@functools.cache
def _ones(dtype: DType) -> Array:
    return np.ones(_SHORT_ROW, dtype)


def _totals(x: Array, axis: tuple[int, ...]) -> Any:
    if _has_short_rows(x, axis):
        return np.vecdot(x, _ones(x.dtype)[: x.shape[-1]])[..., None]
    return x.sum(axis=axis, keepdims=True)


def _dots(a: Array, b: Array, axis: tuple[int, ...]) -> Any:
    if _has_short_rows(a, axis) and _has_short_rows(b, axis):
        return np.vecdot(a, b)[..., None]
    return (a * b).sum(axis=axis, keepdims=True)


def _shifted(xp: Namespace, x: Array, axis: tuple[int, ...], out: Any = None) -> Any:
    greatest: Any
    if x.size > _SHORT_ROW and _has_short_rows(x, axis) and x.flags.c_contiguous:
        starts = np.arange(0, x.size, x.shape[-1])  # `max` pays twice as much for each row
        greatest = np.maximum.reduceat(x.ravel(), starts).reshape(*x.shape[:-1], 1)
    else:
        greatest = x.max(axis=axis, keepdims=True) if x.size else 0
    return xp.asarray(xp.subtract(x, greatest, out=out))


def _softmax(xp: Namespace, x: Array, *, axis: tuple[int, ...], out: Any = None) -> Any:
    weights = _shifted(xp, x, axis, out)
    xp.exp(weights, out=weights)
    weights /= _totals(weights, axis)
    return weights


def _log_softmax(xp: Namespace, x: Array, *, axis: tuple[int, ...], out: Any = None) -> Any:
    shifted = _shifted(xp, x, axis, out)
    shifted -= xp.log(_totals(xp.exp(shifted), axis))
    return shifted


def _softmax_pullback(
    xp: Namespace, g: Array, y: Array, *, axis: tuple[int, ...], out: Any = None
) -> Any:
    expected = _dots(g, y, axis)
    if xp.isfinite(expected).all():
        out = xp.subtract(g, expected, out=out)
        out *= y
        return out
    multiply = tail_multiply(xp)
    return multiply(g - _totals(multiply(g, y), axis), y)


def _softmax_rule(xp: Namespace, g: Any, out: Any, x: Any, *, axis: tuple[int, ...]) -> Any:
    return xp.apply_op("softmax_pullback", g, out, axis=axis)


def _softmax_pullback_by_result(
    xp: Namespace, h: Any, out: Any, g: Any, y: Any, *, axis: tuple[int, ...]
) -> Any:
    of_g, of_h = (xp.sum(times(xp, v, y), axis=axis, keepdims=True) for v in (g, h))
    return times(xp, h, g - of_g) - times(xp, g, of_h)


def _log_softmax_vjp(xp: Namespace, g: Any, out: Any, x: Any, *, axis: tuple[int, ...]) -> Any:
    return g - times(xp, xp.sum(widened(xp, g), axis=axis, keepdims=True), xp.exp(out))


def _log_softmax_jvp(
    xp: Namespace, tangents: Any, out: Any, x: Any, *, axis: tuple[int, ...]
) -> Any:
    return tangents[0] - xp.sum(times(xp, tangents[0], xp.exp(out)), axis=axis, keepdims=True)


SOFTMAX = define(
    name="softmax",
    infer=_softmax_infer,
    axes=along("axis"),
    kernel=_along_axes(_softmax),
    scratch=copies(1),
    cut=Cut(fills=True),
    **_symmetric(_softmax_rule),
)

SOFTMAX_PULLBACK = define(
    name="softmax_pullback",
    infer=_pullback_infer,
    axes=along("axis"),
    kernel=_along_axes(_softmax_pullback),
    scratch=copies(3),
    cut=Cut(fills=True),
    vjp=[
        Pullback(lambda xp, h, out, g, y, *, axis: _softmax_rule(xp, h, y, None, axis=axis), (1,)),
        Pullback(_softmax_pullback_by_result, (0, 1)),
    ],
)
"""`(g - sum(g * y)) * y`: the gradient of a softmax's operand, given its result `y`."""

LOG_SOFTMAX = define(
    name="log_softmax",
    infer=_softmax_infer,
    axes=along("axis"),
    kernel=_along_axes(_log_softmax),
    scratch=copies(2),
    cut=Cut(fills=True),
    vjp=[Pullback(_log_softmax_vjp, (RESULT,))],
    jvp=_log_softmax_jvp,
)


def _centred(xp: Namespace, x: Array, axis: tuple[int, ...], out: Any = None) -> tuple[Any, int]:
    """Returns the deviations from the mean, and how many elements share one mean."""
    totals = _totals(x, axis)
    count = x.size // max(totals.size, 1)
    return xp.asarray(xp.subtract(x, totals / count, out=out)), count


def _standardized(
    xp: Namespace, x: Array, axis: tuple[int, ...], epsilon: float, out: Any = None
) -> tuple[Any, Any, Any]:
    """Returns two arrays whose quotient is the result, and the deviation."""
    centred, count = _centred(xp, x, axis, out)
    variance = _dots(centred, centred, axis) / count + epsilon
    if not x.size or is_in_range(variance):
        return centred, (deviation := xp.sqrt(variance)), deviation
    scale = scale_of(xp, x, axis)
    centred, count = _centred(xp, x / scale, axis, out)
    spread, least = xp.sqrt(_dots(centred, centred, axis) / count), math.sqrt(epsilon)
    return centred, xp.hypot(spread, least / scale), xp.hypot(spread * scale, least)


def _standardize(
    xp: Namespace, x: Array, *, axis: tuple[int, ...], epsilon: float, out: Any = None
) -> Any:
    centred, divisor, _ = _standardized(xp, x, axis, epsilon, out)
    centred /= divisor
    return centred


def _standardize_pullback(
    xp: Namespace, g: Array, x: Array, *, axis: tuple[int, ...], epsilon: float, out: Any = None
) -> Any:
    # Neither a shift of all elements nor a stretch of them changes the result.
    y, divisor, deviation = _standardized(xp, x, axis, epsilon)
    y /= divisor
    out, count = _centred(xp, g, axis, out)
    stretch = _dots(g, y, axis) / count
    if xp.isfinite(stretch / deviation).all():
        y *= stretch
        out -= y
        out /= deviation
        return out
    multiply = careful_multiply(xp)
    out -= multiply(_totals(multiply(g, y), axis) / count, y)
    return careful_divide(xp)(out, deviation)


def _standardize_rule(xp: Namespace, g: Any, out: Any, x: Any, **attrs: Any) -> Any:
    return xp.apply_op("standardize_pullback", g, x, **attrs)


def _standardize_pullback_by_operand(
    xp: Namespace, h: Any, out: Any, g: Any, x: Any, **attrs: Any
) -> Any:
    def mean(a: Any, b: Any) -> Any:
        return xp.mean(times(xp, a, b), axis=attrs["axis"], keepdims=True)

    y, of_h = xp.apply_op("standardize", x, **attrs), _standardize_rule(xp, h, None, x, **attrs)
    bend = times(xp, mean(h, out), y) + times(xp, mean(g, y), of_h) + times(xp, mean(h, y), out)
    return over(xp, -bend, xp.apply_op("deviation", x, **attrs))


def _deviation_infer(x: TensorSpec, *, axis: tuple[int, ...], epsilon: float) -> TensorSpec:
    axes = axes_of(x.shape, axis)
    shape = [1 if index in axes else size for index, size in enumerate(x.shape)]
    return TensorSpec(shape, _float_infer(x).dtype)


def _deviation(xp: Namespace, x: Array, *, axis: tuple[int, ...], epsilon: float) -> Any:
    return _standardized(xp, x, axis, epsilon)[2]


def _deviation_vjp(xp: Namespace, g: Any, out: Any, x: Any, **attrs: Any) -> Any:
    count = math.prod(x.shape[one] for one in attrs["axis"])
    return times(xp, g / count, xp.apply_op("standardize", x, **attrs))


DEVIATION = define(
    name="deviation",
    infer=_deviation_infer,
    axes=along("axis"),
    kernel=_in_floats(_deviation),
    scratch=copies(4),
    cut=Cut(),
    vjp=[Pullback(_deviation_vjp, (0,))],
)
"""`sqrt(var(x) + epsilon)`, which `standardize` divides by, even where the variance overflows."""

STANDARDIZE = define(
    name="standardize",
    infer=lambda x, *, axis, epsilon: _softmax_infer(x, axis=axis),
    axes=along("axis"),
    kernel=_along_axes(_standardize),
    scratch=copies(3),
    cut=Cut(fills=True),
    **_symmetric(_standardize_rule, reads=(0,)),
)

STANDARDIZE_PULLBACK = define(
    name="standardize_pullback",
    infer=lambda g, x, *, axis, epsilon: _pullback_infer(g, x, axis=axis),
    axes=along("axis"),
    kernel=_along_axes(_standardize_pullback),
    scratch=copies(5),
    cut=Cut(fills=True),
    vjp=[
        Pullback(lambda xp, h, out, g, x, **attrs: _standardize_rule(xp, h, out, x, **attrs), (1,)),
        Pullback(_standardize_pullback_by_operand, (0, 1, RESULT)),
    ],
)
"""The gradient of `x`, given that of `standardize(x)`."""


def _one_hot_infer(labels: TensorSpec, *, classes: int, dtype: DType) -> TensorSpec:
    check_integers(labels, "labels")
    return TensorSpec((*labels.shape, classes), dtype)


def _one_hot(xp: Namespace, labels: Any, *, classes: int, dtype: DType) -> Any:
    return (xp.asarray(labels)[..., None] == xp.arange(classes)).astype(dtype)


ONE_HOT = define(
    name="one_hot",
    infer=_one_hot_infer,
    axes=subscripts("...->..._"),
    kernel=_one_hot,
    scratch=lambda operands, results, *, classes, dtype: results[0].size + 8 * classes,
    cut=Cut(),
    vjp=[None],
)


def _cross_entropy_infer(logits: TensorSpec, labels: TensorSpec) -> TensorSpec:
    check_integers(labels, "labels")
    if logits.ndim == 0 or labels.shape != logits.shape[:-1]:
        raise InvalidArgumentError(
            f"needs a label for each row of logits, but got labels of shape {labels.shape} "
            f"for logits of shape {logits.shape}"
        )
    return TensorSpec(labels.shape, _float_infer(logits).dtype)


def _cross_entropy(xp: Namespace, logits: Array, labels: Any) -> Any:
    labels = xp.asarray(labels)
    classes = logits.shape[-1]
    for extreme in (int(labels.min()), int(labels.max())) if labels.size else ():
        if not 0 <= extreme < classes:
            raise OutOfRangeError(f"the label {extreme} is out of bounds for {classes} classes")
    shifted = _shifted(xp, logits, (-1,))
    chosen = xp.take_along_axis(shifted, labels.astype("int64")[..., None], axis=-1)
    return (xp.log(_totals(xp.exp(shifted, out=shifted), (-1,))) - chosen)[..., 0]


def _excess(xp: Namespace, logits: Any, labels: Any) -> Any:
    """Returns each class's probability, less 1 for the right class."""
    wanted = xp.apply_op("one_hot", labels, classes=logits.shape[-1], dtype=logits.dtype)
    return xp.apply_op("softmax", logits, axis=(-1,)) - wanted


def _cross_entropy_vjp(xp: Namespace, g: Any, out: Any, logits: Any, labels: Any) -> Any:
    return times(xp, g[..., None], _excess(xp, logits, labels))


def _cross_entropy_jvp(xp: Namespace, tangents: Any, out: Any, logits: Any, labels: Any) -> Any:
    return xp.sum(times(xp, tangents[0], _excess(xp, logits, labels)), axis=-1)


CROSS_ENTROPY = define(
    name="cross_entropy",
    infer=_cross_entropy_infer,
    axes=subscripts("..._,...->..."),
    kernel=_in_floats(_cross_entropy),
    scratch=copies(3),
    cut=Cut(),
    vjp=[Pullback(_cross_entropy_vjp, (0, 1)), None],
    jvp=_cross_entropy_jvp,
)
