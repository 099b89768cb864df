"""Checks the sizes, bounds and weights of random draws, and fits draws to them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from farhand._array.creation import asarray
from farhand._array.data_types import astype
from farhand._array.manipulation import broadcast_shapes
from farhand._base import late
from farhand._base.conversion import to_array, to_int
from farhand._runtime.status import is_deferred
from farhand._runtime.tracing import current_trace
from farhand._tensor.tensor import Tensor, holds_tensors
from farhand_core import dtypes
from farhand_core.errors import InvalidArgumentError, translate
from farhand_core.ops.base.calculus import widened
from farhand_core.ops.base.promotion import is_integral


def sized(size: int | Sequence[int] | None, *parameters: Any) -> Any:
    """Returns `size`, or without one, the shape that the parameters broadcast to."""
    return broadcast_shapes(*map(np.shape, parameters)) if size is None else size


def sized_by(out: Any, size: Any) -> Any:
    """Returns `size`, or without one, the shape of what is to take the draw."""
    return size if out is None or size is not None else out.shape


def checked_seed(seed: Any) -> int:
    """Returns a seed as one number. NumPy's other kinds of seed give their first random bytes."""
    if np.ndim(seed) or type(seed).__module__.startswith("numpy.random"):
        try:
            return int.from_bytes(np.random.default_rng(seed).bytes(16))
        except (TypeError, ValueError) as error:
            raise translate(error, "a seed") from None
    if (number := to_int(seed, "a seed")) < 0:
        raise InvalidArgumentError(f"a seed can't be negative, but is {number}")
    return number


def other_than_numbers(items: Any) -> Any:
    """Returns strings or objects as an array, since only their positions can be drawn."""
    if not isinstance(items, list | tuple | np.ndarray) or holds_tensors(items):
        return None
    array = np.asarray(items)
    return array if array.dtype.kind in "OSUMm" else None


def as_numpys(drawn: Tensor, size: int | Sequence[int] | None) -> Tensor:
    """Without a size, one number is a scalar and no 0-d array, so `+=` changes no other name."""
    return Tensor(drawn.handle) if size is None else drawn


def parameter(value: Any) -> Any:
    """Returns a list as a tensor, and no integers of a dtype, whose difference could wrap."""
    if isinstance(value, list | tuple):
        value = asarray(value)
    is_integer = hasattr(value, "dtype") and is_integral(value.dtype)
    return value.astype(dtypes.float64) if is_integer else value


def is_number(value: Any, number: int) -> bool:
    return isinstance(value, int | float) and value == number


def stretched(unit: Tensor, start: Any, scale: Any) -> Tensor:
    if is_number(start, 0) and is_number(scale, 1):
        return unit
    result = widened(late.xp, unit)
    if not is_number(scale, 1):
        result = result * scale
    if not is_number(start, 0):
        result = result + start
    return in_shape(astype(result, unit.dtype, copy=False), unit)


def in_shape(result: Tensor, unit: Tensor) -> Tensor:
    """Refuses parameters that broadcast the draw, since elements would then share their numbers."""
    if result._spec.shape != unit._spec.shape:
        raise InvalidArgumentError(
            f"parameters that broadcast to {result.shape} don't fit a draw of shape {unit.shape}"
        )
    return result._as_array()


def checked_weights(p: Any, count: int, needed: int) -> Tensor:
    weights = p if isinstance(p, Tensor) else to_array(p)
    if weights.shape != (count,):
        raise InvalidArgumentError(f"choice: p needs the shape ({count},), not {weights.shape}")
    if not (isinstance(weights, Tensor) and (is_deferred(weights.device) or current_trace())):
        are_chances = ((weights >= 0) & (weights < math.inf)).all()
        if not are_chances & ((weights > 0).sum() >= needed):
            raise InvalidArgumentError(
                f"choice: p must be finite and not negative, with at least {needed} above 0"
            )
    return asarray(weights, dtypes.float64)
