"""Puts the arguments of array functions into the one form that their ops cache and send."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from farhand._base.conversion import to_array, to_ints
from farhand._tensor.tensor import Tensor, as_operand, as_tensor, holds_tensors
from farhand_core.dtypes import Array, Scalar
from farhand_core.errors import InvalidTypeError
from farhand_core.ops.base.promotion import Axes
from farhand_core.specs import SCALAR_SPECS

TensorLike: TypeAlias = Tensor | Array | np.generic | Scalar | Sequence[Any]
AxesLike: TypeAlias = int | Sequence[int] | None

_JUST_TENSOR = frozenset({Tensor})


def to_axes(axis: AxesLike) -> Axes:
    return axis if axis is None or type(axis) is int else to_ints(axis, "an axis")


def to_float(value: Any, role: str) -> float:
    if not isinstance(value, float | numbers.Real):
        raise InvalidTypeError(f"{role} must be a real number, not {value!r}")
    return float(value)


def scalar_if_0d(x: Tensor) -> Tensor:
    """Returns the last step of a formula, which may be a view or a `where`, as an op's result."""
    return x if x.ndim else Tensor(x.handle)


def optional(value: Any) -> tuple[Any, ...]:
    """Returns an operand that may be left out, as what to unpack among the others."""
    return () if value is None else (value,)


def as_given(x: Any) -> Tensor | Array:
    """Returns a tensor, or an array for data from this process, which costs no wait to check."""
    return as_tensor(x) if isinstance(x, Tensor) or holds_tensors(x) else to_array(x)


def as_tensors(*values: Any) -> list[Tensor]:
    """Returns arguments that several ops will combine. Data goes straight to where those run."""
    if _JUST_TENSOR.issuperset(map(type, values)):
        return list(values)
    data = [to_array(x) if type(x) in SCALAR_SPECS else x for x in values]
    return [x if isinstance(x, Tensor) else Tensor(as_operand(x, values)) for x in data]  # type: ignore[arg-type]
