"""Functions that compare whole tensors, exactly or within a tolerance."""

from __future__ import annotations

from typing import Any

from farhand._array.elementwise import isfinite, isnan
from farhand._tensor.arguments import TensorLike, as_tensors
from farhand._tensor.tensor import Tensor
from farhand_core.ops.base.promotion import is_integral
from farhand_core.specs import SCALAR_SPECS


def isclose(
    a: TensorLike, b: TensorLike, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Tells where `abs(a - b) <= atol + rtol * abs(b)`, or both are the same infinity."""
    first, second = as_tensors(a, b)
    # A Python number stays one, so that it takes the precision of the other side.
    x: Any = a if type(a) in SCALAR_SPECS and type(b) not in SCALAR_SPECS else first
    y: Any = b if type(b) in SCALAR_SPECS else second
    if is_integral(second.dtype):
        y = y * 1.0  # or the difference would wrap around
    close: Tensor = (abs(x - y) <= atol + rtol * abs(y)) & isfinite(second) | (x == y)
    return close | isnan(first) & isnan(second) if equal_nan else close


def allclose(
    a: TensorLike, b: TensorLike, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Waits to tell whether `isclose` holds everywhere."""
    return bool(isclose(a, b, rtol, atol, equal_nan).all())


def array_equal(a: TensorLike, b: TensorLike, /, equal_nan: bool = False) -> bool:
    """Waits to tell whether two tensors have the same shape and values."""
    x, y = as_tensors(a, b)
    if x.shape != y.shape:
        return False
    same = (x == y) | isnan(x) & isnan(y) if equal_nan else x == y
    return bool(same.all())
