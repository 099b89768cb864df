"""Activations and losses whose plain formulas would overflow, lose precision or take many ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from farhand_core.dtypes import Array, DType
from farhand_core.errors import InvalidArgumentError, OutOfRangeError
from farhand_core.ops.base.broadcasting import Loop, Partial, blockwise, elementwise, with_out
from farhand_core.ops.base.calculus import over, times, widened
from farhand_core.ops.base.labels import along, subscripts
from farhand_core.ops.base.libraries import scipy_for
from farhand_core.ops.base.operands import check_integers
from farhand_core.ops.base.promotion import accumulator, axes_of, inexact, require_real
from farhand_core.ops.base.registry import (
    RESULT,
    Cut,
    Namespace,
    Pullback,
    Specialized,
    define,
)
from farhand_core.ops.base.scratch import copies
from farhand_core.ops.norms import is_in_range, scale_of
from farhand_core.specs import TensorSpec


def _float_infer(x: TensorSpec) -> TensorSpec:
    require_real(x)
    return TensorSpec(x.shape, inexact(x.dtype))


def _in_floats(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Has `kernel` work on floats of at least single precision."""

    def run(xp: Namespace, x: Any, *rest: Any, **attrs: Any) -> Any:
        x = xp.asarray(x)
        dtype = inexact(x.dtype)
        result = kernel(xp, x.astype(accumulator(dtype), copy=False), *rest, **attrs)
        return xp.asarray(result).astype(dtype, copy=False)

    return run


def _along_axes(kernel: Callable[..., Any]) -> Specialized:
    """Like `_in_floats`, for a kernel that keeps the shape and mixes elements along `axis`."""

    def choose(xp: Namespace, x: TensorSpec, *, axis: tuple[int, ...], **attrs: Any) -> Any:
        is_ready = x.ndim and not x.weak and x.dtype == accumulator(inexact(x.dtype))
        return functools.partial(kernel if is_ready else _in_floats(kernel), xp, axis=axis, **attrs)

    return Specialized(choose)


def _symmetric(rule: Callable[..., Any], reads: tuple[int, ...] = (RESULT,)) -> dict[str, Any]:
    """Returns the derivatives of a unary op whose Jacobian is symmetric: one rule serves both."""
    return {
        "vjp": [Pullback(rule, reads)],
        "jvp": lambda xp, tangents, out, x, **attrs: rule(xp, tangents[0], out, x, **attrs),
    }


def _float_loop(kernel: Callable[..., Any]) -> Callable[..., Loop]:
    return lambda xp, x: with_out(functools.partial(_in_floats(kernel), xp))


def _relu_infer(x: TensorSpec) -> TensorSpec:
    require_real(x)
    return TensorSpec(x.shape, x.dtype)


def _relu(xp: Namespace, spec: TensorSpec) -> Loop:
    zero = spec.dtype.type(0)
    return lambda x, out=None: xp.maximum(xp.asarray(x), zero, out=out)


RELU = blockwise(
    "relu", _relu_infer, _relu, **_symmetric(lambda xp, g, out, x: xp.where(out > 0, g, 0))
)


def _sigmoid(xp: Namespace, x: Array) -> Any:
    return 1 / (1 + xp.exp(-x))  # where the exponential is infinite, the quotient is rightly 0


SIGMOID = blockwise(
    "sigmoid",
    _float_infer,
    _float_loop(_sigmoid),
    **_symmetric(lambda xp, g, out, x: times(xp, g, out * (1 - out))),
)


def _normal_cdf(xp: Namespace, x: Array) -> Any:
    return scipy_for(xp, "special").ndtr(x)


NORMAL_CDF = blockwise(
    "normal_cdf",
    _float_infer,
    _float_loop(_normal_cdf),
    **_symmetric(
        lambda xp, g, out, x: times(xp, g, xp.exp(-0.5 * x * x) / math.sqrt(math.tau)), reads=(0,)
    ),
)


# `(1 + tanh(u)) / 2` is `sigmoid(2 * u)`, and an exponential takes under half the time of a tanh.
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_GELU_FLAT = 30  # from there on, the sigmoid is exactly 0 or 1


def _gelu_divisor(xp: Namespace, x: Array, squares: Array) -> Any:
    """Returns the sigmoid's reciprocal, in the memory of `squares`."""
    squares *= -_GELU_CUBIC
    squares -= _GELU_LINEAR
    squares *= x
    xp.exp(squares, out=squares)
    squares += 1
    return squares


def _gelu_tanh(xp: Namespace, spec: TensorSpec) -> Loop:
    dtype = inexact(spec.dtype)
    wide = accumulator(dtype)

    def loop(x: Any, out: Any = None) -> Any:
        x = xp.asarray(x, wide)
        divisor = _gelu_divisor(xp, x, xp.asarray(x * x))
        return xp.divide(x, divisor, out=divisor if out is None else out).astype(dtype, copy=False)

    return loop


def _gelu_tanh_slope(xp: Namespace, spec: TensorSpec) -> Loop:
    wide = accumulator(inexact(spec.dtype))

    def loop(x: Any, out: Any = None) -> Any:
        x = xp.asarray(xp.clip(xp.asarray(x, wide), -_GELU_FLAT, _GELU_FLAT))
        squares = xp.asarray(x * x)
        slope = xp.asarray(squares * (3 * _GELU_CUBIC))
        slope += _GELU_LINEAR
        slope *= x
        share = xp.divide(1, _gelu_divisor(xp, x, squares), out=squares)
        slope *= xp.subtract(1, share, out=x)
        slope += 1
        return xp.multiply(slope, share, out=slope if out is None else out)

    return loop


def _gelu_tanh_curvature(xp: Namespace, v: Any, out: Any, x: Any) -> Any:
    x = xp.clip(widened(xp, x), -_GELU_FLAT, _GELU_FLAT)
    cubic = x * x * _GELU_CUBIC
    share, rate = xp.apply_op("sigmoid", x * (cubic + _GELU_LINEAR)), 3 * cubic + _GELU_LINEAR
    bend = 2 * rate + 6 * cubic + x * rate * rate * (1 - 2 * share)
    return times(xp, v, share * (1 - share) * bend)


GELU_TANH_SLOPE = elementwise(
    "gelu_tanh_slope",
    Partial(_gelu_tanh_curvature, (0,)),
    dtype=lambda x: accumulator(_float_infer(x).dtype),
    loop=_gelu_tanh_slope,
)

GELU_TANH = elementwise(
    "gelu_tanh",
    Partial(lambda xp, v, out, x: times(xp, v, xp.apply_op("gelu_tanh_slope", x)), (0,)),
    dtype=lambda x: _float_infer(x).dtype,
    loop=_gelu_tanh,
)


def _softmax_infer(x: TensorSpec, *, axis: tuple[int, ...]) -> TensorSpec:
    axes_of(x.shape, axis)
    return _float_infer(x)


def _shifted(xp: Namespace, x: Array, axis: tuple[int, ...]) -> Any:
    return x - x.max(axis=axis, keepdims=True) if x.size else x


def _softmax(xp: Namespace, x: Array, *, axis: tuple[int, ...]) -> Any:
    weights = xp.asarray(_shifted(xp, x, axis))
    xp.exp(weights, out=weights)
    weights /= weights.sum(axis=axis, keepdims=True)
    return weights


def _log_softmax(xp: Namespace, x: Array, *, axis: tuple[int, ...]) -> Any:
    shifted = _shifted(xp, x, axis)
    return shifted - xp.log(xp.exp(shifted).sum(axis=axis, keepdims=True))


def _softmax_rule(xp: Namespace, g: Any, out: Any, x: Any, *, axis: tuple[int, ...]) -> Any:
    return times(xp, g - xp.sum(times(xp, g, out), axis=axis, keepdims=True), out)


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
    cut=Cut(),
    **_symmetric(_softmax_rule),
)

LOG_SOFTMAX = define(
    name="log_softmax",
    infer=_softmax_infer,
    axes=along("axis"),
    kernel=_along_axes(_log_softmax),
    scratch=copies(2),
    cut=Cut(),
    vjp=[Pullback(_log_softmax_vjp, (RESULT,))],
    jvp=_log_softmax_jvp,
)


def _moments(x: Array, axis: tuple[int, ...]) -> tuple[Array, Array]:
    """Returns the deviations from the mean, and the mean of their squares."""
    totals = x.sum(axis=axis, keepdims=True)
    count = x.size // max(totals.size, 1)
    centred = x - totals / count
    return centred, (centred * centred).sum(axis=axis, keepdims=True) / count


def _standardize(xp: Namespace, x: Array, *, axis: tuple[int, ...], epsilon: float) -> Any:
    centred, variance = _moments(x, axis)
    if not x.size or is_in_range(variance := variance + epsilon):
        centred /= xp.sqrt(variance)
        return centred
    scale = scale_of(xp, x, axis)
    centred, variance = _moments(x / scale, axis)
    return centred / xp.hypot(xp.sqrt(variance), math.sqrt(epsilon) / scale)


def _standardize_rule(
    xp: Namespace, g: Any, out: Any, x: Any, *, axis: tuple[int, ...], epsilon: float
) -> Any:
    # Neither a shift of all elements nor a stretch of them changes the result.
    shift, stretch = (xp.mean(y, axis=axis, keepdims=True) for y in (g, times(xp, g, out)))
    deviation = xp.apply_op("deviation", x, axis=axis, epsilon=epsilon)
    return over(xp, g - shift - times(xp, stretch, out), deviation)


def _deviation_infer(x: TensorSpec, *, axis: tuple[int, ...], epsilon: float) -> TensorSpec:
    axes = axes_of(x.shape, axis)
    shape = [1 if index in axes else size for index, size in enumerate(x.shape)]
    return TensorSpec(shape, _float_infer(x).dtype)


def _deviation(xp: Namespace, x: Array, *, axis: tuple[int, ...], epsilon: float) -> Any:
    if is_in_range(variance := _moments(x, axis)[1] + epsilon) or not x.size:
        return xp.sqrt(variance)
    scale = scale_of(xp, x, axis)
    return xp.hypot(xp.sqrt(_moments(x / scale, axis)[1]) * scale, math.sqrt(epsilon))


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
    cut=Cut(),
    **_symmetric(_standardize_rule, reads=(0, RESULT)),
)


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
    return xp.log(xp.exp(shifted).sum(axis=-1)) - chosen[..., 0]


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
