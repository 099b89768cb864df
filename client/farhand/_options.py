"""Puts the options of mathematical functions into the one form that their ops cache and send."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from farhand._tensor import Tensor, as_operand
from farhand_core.dtypes import Array, Scalar
from farhand_core.errors import InvalidTypeError
from farhand_core.ops.promotion import Axes

TensorLike: TypeAlias = Tensor | Array | np.generic | Scalar | Sequence[Any]
AxesLike: TypeAlias = int | Sequence[int] | None


def as_int(value: Any, role: str) -> int:
    try:
        return int(operator.index(value))
    except TypeError:
        raise InvalidTypeError(f"{role} must be an integer, not {value!r}") from None


def as_ints(values: Any, role: str) -> tuple[int, ...]:
    """Returns one integer, or a sequence of them, as a tuple."""
    several = isinstance(values, Sequence) or getattr(values, "ndim", 0) > 0
    return tuple([as_int(value, role) for value in (values if several else [values])])


def as_axes(axis: AxesLike) -> Axes:
    return axis if axis is None or type(axis) is int else as_ints(axis, "an axis")


def as_float(value: Any, role: str) -> float:
    if not isinstance(value, float | numbers.Real):
        raise InvalidTypeError(f"{role} must be a real number, not {value!r}")
    return float(value)


def as_tensor(x: TensorLike) -> Tensor:
    """Returns `x` as a tensor, for a function that looks at its shape or takes several ops."""
    if isinstance(x, Tensor):
        return x
    operand: Any = as_operand(np.asarray(x) if isinstance(x, int | float | complex) else x)
    return Tensor(operand)
