"""Ops that make random numbers.

Each is a pure function of its first two operands: a stream's key, and the number of the draw.
They may be integer tensors, so that a graph can take new ones at each call. The numbers come
from NumPy on the host even for a card, which makes them the same on every device.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand_core import dtypes
from farhand_core.dtypes import Array, DType, float32, float64, int64, is_bfloat16, is_half
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops.base.broadcasting import Loop, Partial, elementwise
from farhand_core.ops.base.calculus import times
from farhand_core.ops.base.labels import Unlabelled
from farhand_core.ops.base.operands import common_dtype
from farhand_core.ops.base.promotion import accumulator, require_real
from farhand_core.ops.base.registry import Effects, Namespace, OpDef, define
from farhand_core.specs import TensorSpec

_MAX_SHUFFLED = 1 << 20
"""Up to this many numbers, a sample is the start of the permutation with the same seed."""


def _register(**fields: Any) -> OpDef:
    axes = Unlabelled("each number depends on its position in the whole draw")
    return define(axes=axes, effects=Effects.RANDOM, **fields)


def _random_op(
    name: str, check_dtype: Callable[[DType], None], draw: Callable[..., Array], integers: int = 0
) -> OpDef:
    def infer(*operands: TensorSpec, shape: tuple[int, ...], dtype: DType) -> TensorSpec:
        if len(operands) != 2 + integers:
            raise InvalidTypeError(f"takes {2 + integers} operands, not {len(operands)}")
        for x in operands:
            if x.shape != () or x.dtype.kind not in "iu":
                raise InvalidTypeError(f"needs an integer, not a {x}")
        result = TensorSpec(map(operator.index, shape), dtype)
        check_dtype(result.dtype)
        return result

    def kernel(xp: Namespace, key: Any, number: Any, *rest: Any, **attrs: Any) -> Any:
        generator = np.random.Generator(np.random.PCG64([int(key), int(number)]))
        return xp.asarray(draw(generator, *map(int, rest), **attrs))

    return _register(name=name, infer=infer, kernel=kernel)


def _check_float(dtype: DType) -> None:
    if dtype.kind != "f" and not is_bfloat16(dtype):
        raise InvalidTypeError(f"needs a real floating-point dtype, not {dtype}")


def _check_integer(dtype: DType) -> None:
    if dtype.kind not in "iu":
        raise InvalidTypeError(f"needs an integer dtype, not {dtype}")


def _uniform(generator: Any, *, shape: tuple[int, ...], dtype: DType) -> Any:
    if dtype in (float32, float64):
        return generator.random(shape, dtype)
    # Rounding a finer number could give 1, so these are drawn at the dtype's own precision.
    steps = 2 << dtypes.finfo(dtype).nmant
    return (generator.integers(steps, size=shape, dtype="int16") / float32.type(steps)).astype(
        dtype
    )


def _normal(generator: Any, *, shape: tuple[int, ...], dtype: DType) -> Any:
    drawn = generator.standard_normal(shape, float64 if dtype == float64 else float32)
    return drawn.astype(dtype, copy=False)


def _integers(generator: Any, low: int, high: int, *, shape: tuple[int, ...], dtype: DType) -> Any:
    return generator.integers(low, high, shape, dtype)


def _permutation(generator: Any, *, shape: tuple[int, ...], dtype: DType) -> Any:
    if len(shape) != 1:
        raise InvalidArgumentError(f"a permutation has one axis, not the shape {shape}")
    return generator.permutation(np.arange(shape[0], dtype=int64)).astype(dtype, copy=False)


def _sample(generator: Any, count: int, *, shape: tuple[int, ...], dtype: DType) -> Any:
    """Draws distinct numbers below `count`. Of a large range, NumPy keeps only what it draws."""
    if count > _MAX_SHUFFLED:
        return generator.choice(count, shape, replace=False).astype(dtype, copy=False)
    order = _permutation(generator, shape=(count,), dtype=dtype)
    return order[: math.prod(shape)].reshape(shape).copy()


UNIFORM = _random_op("random_uniform", _check_float, _uniform)
NORMAL = _random_op("random_normal", _check_float, _normal)
INTEGERS = _random_op("random_integers", _check_integer, _integers, integers=2)
PERMUTATION = _random_op("random_permutation", _check_integer, _permutation)
SAMPLE = _random_op("random_sample", _check_integer, _sample, integers=1)


def _between_dtype(unit: TensorSpec, low: TensorSpec, high: TensorSpec) -> DType:
    _check_float(unit.dtype)
    require_real(low, high)
    return unit.dtype


def _between(xp: Namespace, unit: TensorSpec, *bounds: TensorSpec) -> Loop:
    dtype = unit.dtype
    wide = common_dtype(TensorSpec((), accumulator(dtype)), *bounds)

    def nearest_toward(bound: Any, other: Any, is_outside: Callable[..., Any]) -> Any:
        """Returns `bound` in the dtype, moved a step toward `other` if it has to be."""
        rounded, side = bound.astype(dtype), xp.sign(other - bound)
        inward = xp.nextafter(rounded, xp.asarray(side * math.inf).astype(dtype))
        must_move = (side != 0) & is_outside((rounded.astype(float64) - bound) * side, 0)
        return xp.where(must_move, inward, rounded)

    def loop(unit: Any, low: Any, high: Any, out: Any = None) -> Any:
        low, high = xp.asarray(low, float64), xp.asarray(high, float64)
        # In halves, since the width may overflow where neither bound does.
        exact = xp.asarray(unit, wide) * (high / 2 - low / 2).astype(wide) + (low / 2).astype(wide)
        exact *= 2
        values = xp.asarray(exact, dtype)
        if is_half(dtype):  # rounding ties to even would favour every other number
            lower = xp.nextafter(values, dtype.type(-math.inf))
            values = xp.where(values.astype(wide) > exact, lower, values)
        first, last = nearest_toward(low, high, xp.less), nearest_toward(high, low, xp.less_equal)
        floor, ceiling = xp.where(low <= high, first, last), xp.where(low <= high, last, first)
        return xp.minimum(xp.maximum(values, floor), ceiling, out=out)

    return loop


BETWEEN = elementwise(
    "between",
    Partial(lambda xp, v, out, unit, low, high: times(xp, v, high - low), (1, 2)),
    Partial(lambda xp, v, out, unit, low, high: times(xp, v, 1 - unit), (0,)),
    Partial(lambda xp, v, out, unit, low, high: times(xp, v, unit), (0,)),
    dtype=_between_dtype,
    loop=_between,
)
"""`low + unit * (high - low)` in the dtype of `unit`, which rounding never takes to `high`."""


def _order_infer(key: TensorSpec, number: TensorSpec, x: TensorSpec) -> TensorSpec:
    PERMUTATION.infer(key, number, shape=(0,), dtype=int64)
    if x.ndim == 0:
        raise InvalidArgumentError("a tensor without axes has no rows to shuffle")
    return TensorSpec(x.shape[:1], int64)


def _row_order(xp: Namespace, key: Any, number: Any, x: Any) -> Any:
    return PERMUTATION.kernel(xp, key, number, shape=x.shape[:1], dtype=int64)


ROW_ORDER = _register(
    name="random_row_order", infer=_order_infer, kernel=_row_order, vjp=[None] * 3
)
"""The numbers of `PERMUTATION`, for the rows of an operand whose length may not be known."""


def _like_infer(key: TensorSpec, number: TensorSpec, x: TensorSpec, *, dtype: DType) -> TensorSpec:
    UNIFORM.infer(key, number, shape=(), dtype=dtype)
    return TensorSpec(x.shape, dtype)


def _uniform_like(xp: Namespace, key: Any, number: Any, x: Any, *, dtype: DType) -> Any:
    return UNIFORM.kernel(xp, key, number, shape=np.shape(x), dtype=dtype)


UNIFORM_LIKE = _register(
    name="random_uniform_like", infer=_like_infer, kernel=_uniform_like, vjp=[None] * 3
)
"""The numbers of `UNIFORM`, in the shape of an operand whose sizes a trace may not know."""
