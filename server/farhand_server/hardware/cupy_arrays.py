"""CuPy, with NumPy's behaviour where the kernels need it and CuPy 14 lacks it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand_core.dtypes import DType, is_bfloat16
from farhand_core.ops.base.operands import common_dtype
from farhand_core.ops.base.promotion import accumulator, axes_of, inexact, is_integral
from farhand_core.ops.base.registry import Namespace
from farhand_core.specs import SCALAR_SPECS, TensorSpec

_ATOMIC = {"int32", "uint32", "uint64", "float16", "float32", "float64"}
_LOGICAL = ("logical_and", "logical_or", "logical_xor", "logical_not")


class CupyArrays:
    """The array module of a card's kernels. Whatever it doesn't define is CuPy's own."""

    def __init__(self, cupy: Namespace) -> None:
        self._cupy = cupy
        self.add = _Add(cupy)
        self.ufunc = cupy.ufunc, _Add
        for name in _LOGICAL:
            setattr(self, name, functools.partial(_on_truths, getattr(cupy, name)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cupy, name)

    def where(self, condition: Any, x: Any, y: Any) -> Any:
        """CuPy has no loop for bfloat16, and gives float32."""
        chosen = self._cupy.where(self._cupy.asarray(condition), x, y)
        dtype = _common_dtype(x, y)
        return chosen.astype(dtype) if is_bfloat16(dtype) else chosen

    def tril(self, x: Any, k: int = 0) -> Any:
        return self._cupy.tril(x, k).astype(x.dtype, copy=False)

    def triu(self, x: Any, k: int = 0) -> Any:
        return self._cupy.triu(x, k).astype(x.dtype, copy=False)

    def clip(self, x: Any, low: Any, high: Any) -> Any:
        """CuPy's needs both bounds for bools and bfloat16, an array for `x`, and skips NaNs."""
        dtype = getattr(x, "dtype", None)
        if dtype is not None and dtype.kind in "iu":  # a bound that no value can pass is none
            low = None if type(low) is int and low <= np.iinfo(dtype).min else low
            high = None if type(high) is int and high >= np.iinfo(dtype).max else high
        clipped = x if low is None else self._cupy.maximum(x, low)
        clipped = clipped if high is None else self._cupy.minimum(clipped, high)
        return self._cupy.array(x) if clipped is x else clipped

    def median(self, x: Any, axis: tuple[int, ...] | None = None, keepdims: bool = False) -> Any:
        """Sorts, since that takes every dtype and number of axes, and puts NaN last."""
        axes = axes_of(x.shape, axis)
        others = [each for each in range(x.ndim) if each not in axes]
        count = math.prod(x.shape[each] for each in axes)
        lanes = x.transpose((*others, *axes)).reshape(-1, count)
        lanes = self._cupy.sort(lanes.astype(inexact(x.dtype), copy=False), axis=1)
        middle = lanes[:, (count - 1) // 2 : count // 2 + 1].mean(axis=1)
        medians = self.where(self._cupy.isnan(lanes[:, -1]), lanes[:, -1], middle)
        medians = medians.reshape([1 if each in axes else n for each, n in enumerate(x.shape)])
        return medians if keepdims else medians.squeeze(axes)

    def arange(self, *bounds: Any, dtype: Any = None) -> Any:
        """CuPy casts the step, which fails for a negative one and rounds otherwise than NumPy."""
        if (dtype is None or dtype == np.int64) and all(type(bound) is int for bound in bounds):
            numbers = range(*bounds)
            return self._cupy.arange(len(numbers), dtype=np.int64) * numbers.step + numbers.start
        return self._cupy.asarray(np.arange(*bounds, dtype=dtype))

    def repeat(self, x: Any, counts: Any, axis: int | None = None) -> Any:
        """CuPy 14.0 takes no array of counts."""
        counts = counts.tolist() if isinstance(counts, self._cupy.ndarray) else counts
        return self._cupy.repeat(x, counts, axis)

    def power(self, x: Any, y: Any, out: Any = None) -> Any:
        """CuPy rounds a negative power of an integer, where NumPy raises."""
        if is_integral(_common_dtype(x, y)) and self._cupy.asarray(y < 0).any():
            raise ValueError("Integers to negative integer powers are not allowed.")
        return self._cupy.power(x, y, out=out)

    def floor_divide(self, x: Any, y: Any, out: Any = None) -> Any:
        """CuPy floors the rounded quotient, which makes `1 // 0.1` 10 and not 9."""
        return self._division(self._cupy.floor_divide, self._floored, x, y, out)

    def remainder(self, x: Any, y: Any, out: Any = None) -> Any:
        """CuPy derives it from that quotient."""
        return self._division(self._cupy.remainder, self._remainder, x, y, out)

    def _division(
        self, own: Callable[..., Any], of_floats: Callable[..., Any], x: Any, y: Any, out: Any
    ) -> Any:
        if is_integral(dtype := _common_dtype(x, y)):
            return own(x, y, out=out)
        x, y = (self._cupy.asarray(each, dtype).astype(accumulator(dtype)) for each in (x, y))
        result = of_floats(x, y, self._cupy.fmod(x, y)).astype(dtype, copy=False)
        if out is None:
            return result
        out[...] = result
        return out

    def _floored(self, x: Any, y: Any, rest: Any) -> Any:
        xp, quotient = self._cupy, x / y
        exact = (x - rest) / y - _has_other_sign(rest, y)
        floored = xp.floor(exact)
        floored = xp.where(
            exact == 0, xp.copysign(exact, quotient), floored + (exact - floored > 0.5)
        )
        return xp.where(y == 0, quotient, floored)

    def _remainder(self, x: Any, y: Any, rest: Any) -> Any:
        xp = self._cupy
        return xp.copysign(xp.where(_has_other_sign(rest, y), rest + y, rest), y)


class _Add:
    """CuPy's `add`, whose `at` takes only the dtypes for which CUDA has an atomic addition."""

    def __init__(self, cupy: Namespace) -> None:
        self._cupy = cupy

    def __call__(self, *operands: Any, **options: Any) -> Any:
        return self._cupy.add(*operands, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cupy.add, name)

    def at(self, target: Any, key: Any, values: Any) -> None:
        values = self._cupy.asarray(values, target.dtype)
        if target.dtype.name in _ATOMIC:
            self._cupy.add.at(target, key, values)
        elif target.dtype.kind == "c":
            self._at_in(target.real.dtype, target.real, key, values.real)
            self._at_in(target.imag.dtype, target.imag, key, values.imag)
        else:  # a sum of integers wraps around to the same low bits
            self._at_in(np.uint64 if is_integral(target.dtype) else np.float32, target, key, values)

    def _at_in(self, dtype: Any, target: Any, key: Any, values: Any) -> None:
        sums = target.astype(dtype)
        self._cupy.add.at(sums, key, values.astype(dtype))
        target[...] = sums.astype(target.dtype, copy=False)


def _common_dtype(*operands: Any) -> DType:
    return common_dtype(*(SCALAR_SPECS.get(type(x)) or TensorSpec((), x.dtype) for x in operands))


def _has_other_sign(rest: Any, divisor: Any) -> Any:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _on_truths(logical: Callable[..., Any], *operands: Any, out: Any = None) -> Any:
    """CuPy's logical functions take no complex numbers."""
    return logical(*(x != 0 if _common_dtype(x).kind == "c" else x for x in operands), out=out)
