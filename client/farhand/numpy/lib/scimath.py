"""Functions that give complex numbers if any real operand lies outside their real domain.

Each waits to learn whether one does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from farhand._array import elementwise
from farhand._tensor.tensor import Tensor
from farhand.numpy._operands import cast, tensor, tensors
from farhand.numpy._routing import implements
from farhand_core.dtypes import complex64, complex128

__all__ = ["arccos", "arcsin", "arctanh", "log", "log2", "log10", "logn", "power", "sqrt"]


def _is_negative(x: Tensor) -> Tensor:
    return x < 0


def _in_domain(x: Tensor, is_outside: Callable[[Tensor], Tensor] = _is_negative) -> Tensor:
    if x.dtype.kind == "c" or not is_outside(x).any():
        return x
    return cast(x, complex64 if x.dtype.char in "fbBhH" else complex128)


def _extended(
    name: str, function: Any, is_outside: Callable[[Tensor], Tensor] = _is_negative
) -> Callable[..., Tensor]:
    def extended(x: Any) -> Any:
        return function(_in_domain(tensor(x), is_outside))

    return implements(np.emath, name)(extended)


sqrt = _extended("sqrt", elementwise.sqrt)
log = _extended("log", elementwise.log)
log2 = _extended("log2", elementwise.log2)
log10 = _extended("log10", elementwise.log10)
arccos = _extended("arccos", elementwise.acos, lambda x: abs(x) > 1)
arcsin = _extended("arcsin", elementwise.asin, lambda x: abs(x) > 1)
arctanh = _extended("arctanh", elementwise.atanh, lambda x: abs(x) > 1)


@implements(np.emath)
def logn(n: Any, x: Any) -> Tensor:
    base, values = tensors(n, x)
    return log(values) / log(base)


@implements(np.emath)
def power(x: Any, p: Any) -> Tensor:
    base, exponent = tensors(x, p)
    is_fraction = exponent.dtype.kind == "i" and (exponent < 0).any()
    return _in_domain(base) ** (exponent * 1.0 if is_fraction else exponent)
