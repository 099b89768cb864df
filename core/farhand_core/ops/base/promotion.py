"""Rules for dtypes, sizes and axes that the mathematical ops share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from farhand_core.dtypes import DType, complex64, float32, float64, is_half
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops.base.operands import axis_indices
from farhand_core.specs import TensorSpec

Axes: TypeAlias = int | tuple[int, ...] | None


def is_integral(dtype: DType) -> bool:
    """Tells whether `dtype` is bool or an integer."""
    return dtype.kind in "biu"


def inexact(dtype: DType) -> DType:
    """Returns the dtype of a mean or an inverse: float64 for bools and integers."""
    return float64 if is_integral(dtype) else dtype


def accumulator(dtype: DType) -> DType:
    """Returns the dtype to compute in. Added up in bfloat16, a thousand ones make 256."""
    return float32 if is_half(dtype) else dtype


def real_of(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def complex_of(dtype: DType) -> DType:
    return np.result_type(accumulator(inexact(dtype)), complex64)


def require_real(*operands: TensorSpec) -> None:
    for x in operands:
        if x.dtype.kind == "c":
            raise InvalidTypeError(f"needs real numbers, not {x.dtype}")


def real_inexact(x: TensorSpec) -> DType:
    """The dtype rule of a function of real numbers."""
    require_real(x)
    return inexact(x.dtype)


def require_tensors(*operands: TensorSpec, ndim: int) -> None:
    for x in operands:
        if x.ndim < ndim:
            axes = "1 axis" if ndim == 1 else f"{ndim} axes"
            raise InvalidArgumentError(f"needs at least {axes}, but got the shape {x.shape}")


def listed(items: Iterable[Any]) -> str:
    """Returns "a, b and c"."""
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last


def require_count(expected: int, given: int) -> None:
    if given != expected:
        operands = "1 operand" if expected == 1 else f"{expected} operands"
        raise InvalidArgumentError(f"takes {operands}, not {given}")


def smaller(size: int | None, other: int | None) -> int | None:
    return None if size is None or other is None else min(size, other)


def grown(size: int | None, change: int) -> int | None:
    """Returns `size + change`, but no less than 0."""
    return None if size is None else max(size + change, 0)


def axes_of(shape: tuple[int, ...], axis: Axes) -> tuple[int, ...]:
    """Returns the axes that `axis` names, counted from the front. `None` names them all."""
    if axis is None:
        return tuple(range(len(shape)))
    return axis_indices(axis if isinstance(axis, tuple) else (axis,), len(shape))
