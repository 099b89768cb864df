"""Ops that make a tensor from a few numbers, so that no data has to travel."""

from __future__ import annotations

import math
import operator
from typing import Any, TypeAlias

import numpy as np

from farhand_core.dtypes import Array, DType, Scalar
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.memory import recycling
from farhand_core.ops.base.copying import LARGE, copy_into
from farhand_core.ops.base.labels import Specs, Unlabelled, pointwise, subscripts
from farhand_core.ops.base.operands import (
    check_assignable,
    check_castable,
    check_python_ints,
    check_tensor,
)
from farhand_core.ops.base.promotion import accumulator
from farhand_core.ops.base.registry import Cut, Namespace, OpDef, Pullback, define
from farhand_core.specs import TensorSpec

_Part: TypeAlias = tuple[int, int] | None
"""The positions from which and up to which to make values, if not all of them."""

_BY_POSITION = Unlabelled("each value depends on its position in the whole")


def _full_infer(fill: TensorSpec, *, shape: tuple[int, ...], dtype: DType) -> TensorSpec:
    result = TensorSpec(map(operator.index, shape), dtype)
    check_assignable(fill, shape, result.dtype)
    return result


def _full(xp: Namespace, fill: Any, *, shape: tuple[int, ...], dtype: DType) -> Any:
    if isinstance(fill, int) and fill == 0:
        return recycling.zeros(shape, dtype) if xp is np else xp.zeros(shape, dtype=dtype)
    result = xp.empty(shape, dtype=dtype)
    if xp is np and result.size >= LARGE and not isinstance(fill, np.ndarray):
        fill = _full(np, fill, shape=(), dtype=dtype)
    if getattr(fill, "ndim", 0) > len(shape):  # an assignment lets it have more axes of size 1
        fill = fill.reshape(fill.shape[fill.ndim - len(shape) :])
    return copy_into(result, fill)


FULL = define(
    name="full",
    infer=_full_infer,
    axes=pointwise,
    kernel=_full,
    vjp=[Pullback(lambda xp, g, out, fill, **attrs: g)],
    linear=True,
)


def _full_like_infer(x: TensorSpec, fill: TensorSpec, *, dtype: DType) -> TensorSpec:
    check_tensor(x)
    check_assignable(fill, x.shape, dtype)
    return TensorSpec(x.shape, dtype)


# For a shape that a trace doesn't know. Elsewhere `full` does, without depending on `x`.
FULL_LIKE = define(
    name="full_like",
    infer=_full_like_infer,
    axes=pointwise,
    kernel=lambda xp, x, fill, *, dtype: _full(xp, fill, shape=x.shape, dtype=dtype),
    vjp=[None, Pullback(lambda xp, g, out, x, fill, **attrs: g)],
    linear=True,
)


def arange_length(start: float, stop: float, step: float) -> int:
    """Returns how many values NumPy's `arange` gives."""
    if step == 0:
        raise InvalidArgumentError("arange: the step can't be zero")
    steps = (stop - start) / step
    if not math.isfinite(steps):
        raise InvalidArgumentError(f"arange: can't count from {start} to {stop} by {step}")
    if steps == 0 and stop != start:  # the quotient underflowed, and kept only its sign
        return int(math.copysign(1, steps) > 0)
    return max(math.ceil(steps), 0)


def _part_length(length: int, part: _Part) -> int:
    start, stop = map(operator.index, part or (0, length))
    if part and not 0 <= start <= stop <= length:
        raise InvalidArgumentError(f"{start} to {stop} is no part of {length} values")
    return stop - start


def _arange_infer(*bounds: TensorSpec, length: int, dtype: DType, part: _Part = None) -> TensorSpec:
    if len(bounds) != 3 or any(bound.weak not in (int, float) for bound in bounds):
        raise InvalidTypeError(f"needs three real Python numbers, not {bounds}")
    if dtype.kind == "b" and length > 2:
        raise InvalidTypeError(f"bool has two values, not {length}")
    return TensorSpec((_part_length(length, part),), dtype)


def _arange(
    xp: Namespace,
    start: float,
    stop: float,
    step: float,
    *,
    length: int,
    dtype: DType,
    part: _Part = None,
) -> Any:
    # The memory limit was checked against `length`, so the bounds must not ask for more.
    if arange_length(start, stop, step) != length:
        raise InvalidArgumentError(f"{start} to {stop} by {step} doesn't give {length} values")
    if part is None or length <= 2:
        values = xp.arange(start, stop, step, dtype=dtype)
        return values if part is None else values[slice(*part)]
    # NumPy goes on from the first two values, as they are in the dtype.
    head = xp.asarray(np.array([start, start + step], dtype), accumulator(dtype))
    values = xp.arange(*part).astype(head.dtype, copy=False)
    values *= head[1] - head[0]
    values += head[0]
    values[: len(head[slice(*part)])] = head[slice(*part)]
    return values.astype(dtype, copy=False)


ARANGE = define(
    name="arange", infer=_arange_infer, axes=_BY_POSITION, kernel=_arange, vjp=[None] * 3
)


def _linspace_infer(
    start: TensorSpec,
    stop: TensorSpec,
    *,
    num: int,
    endpoint: bool,
    dtype: DType,
    part: _Part = None,
) -> TensorSpec:
    for bound in start, stop:
        if bound.ndim:
            raise InvalidArgumentError(f"each bound is one number, not of shape {bound.shape}")
        check_castable(bound.dtype, dtype)
    return TensorSpec((_part_length(num, part),), dtype)


def _linspace(
    xp: Namespace, *bounds: Any, num: int, endpoint: bool, dtype: DType, part: _Part = None
) -> Any:
    start, stop = (xp.asarray(bound, dtype=_widest(bound)) for bound in bounds)
    if part is None or num <= 2:
        values = xp.linspace(start, stop, num, endpoint=endpoint, dtype=dtype)
        return values if part is None else values[slice(*part)]
    # These are NumPy's steps, so that the parts have the bits of the whole.
    width, steps = stop - start, num - endpoint
    values = xp.arange(*part, dtype=width.dtype)
    if width / steps == 0:
        values /= steps
        values *= width
    else:
        values *= width / steps
    values += start
    if endpoint and part[1] == num:
        values[-1:] = stop
    return (xp.floor(values, values) if dtype.kind in "iu" else values).astype(dtype, copy=False)


def _linspace_scratch(operands: Specs, results: Specs, *, dtype: DType, **_: Any) -> int:
    return 0 if dtype.char == "d" else results[0].size * (24 if dtype.kind in "cb" else 8)


def _widest(bound: Array | Scalar) -> type:
    kind = bound.dtype.kind if hasattr(bound, "dtype") else None
    return complex if kind == "c" or isinstance(bound, complex) else float


def _linspace_pullback(start: int, stop: int) -> Pullback:
    return Pullback(
        lambda xp, g, out, *bounds, **attrs: g * xp.apply_op("linspace", start, stop, **attrs)
    )


LINSPACE = define(
    name="linspace",
    infer=_linspace_infer,
    axes=_BY_POSITION,
    kernel=_linspace,
    scratch=_linspace_scratch,
    vjp=[_linspace_pullback(1, 0), _linspace_pullback(0, 1)],
    linear=True,
)


def _eye_infer(k: TensorSpec, *, rows: int, columns: int, dtype: DType) -> TensorSpec:
    check_python_ints(k)
    return TensorSpec(map(operator.index, (rows, columns)), dtype)


EYE = define(
    name="eye",
    infer=_eye_infer,
    axes=_BY_POSITION,
    kernel=lambda xp, k, *, rows, columns, dtype: xp.eye(rows, columns, k, dtype=dtype),
    vjp=[None],
)


def _triangle_infer(x: TensorSpec, k: TensorSpec) -> TensorSpec:
    check_python_ints(k)
    if x.ndim < 2:
        raise InvalidArgumentError(f"needs a matrix or a stack of them, not the shape {x.shape}")
    return x


def _triangle(name: str) -> OpDef:
    def kernel(xp: Namespace, x: Array, k: int) -> Any:
        if x.size == 0:  # NumPy would still build a mask as large as one matrix
            return x.copy()
        reach = max(x.shape[-2:])
        return getattr(xp, name)(x, min(max(k, -reach), reach))

    return define(
        name=name,
        infer=_triangle_infer,
        axes=subscripts("...__->...__"),
        kernel=kernel,
        scratch=lambda operands, results: math.prod(n or 0 for n in results[0].shape[-2:]) * 2,
        cut=Cut(),
        vjp=[Pullback(lambda xp, g, out, x, k: xp.apply_op(name, g, k)), None],
        linear=True,
    )


TRIL = _triangle("tril")
TRIU = _triangle("triu")
