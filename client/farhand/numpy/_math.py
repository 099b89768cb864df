"""Elementwise functions that are not ufuncs, and comparisons."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from farhand._array import comparison, elementwise
from farhand._array.data_types import finfo
from farhand._array.searching import where
from farhand._tensor.arguments import scalar_if_0d
from farhand._tensor.outputs import stored
from farhand._tensor.tensor import Tensor, apply
from farhand.numpy._operands import floating, require, tensor, tensors
from farhand.numpy._routing import ABSENT, LeftToNumPy, implements, numpys
from farhand.numpy._ufuncs import positive
from farhand_core.errors import InvalidTypeError
from farhand_core.ops.base.promotion import is_integral, require_real
from farhand_core.ops.ufuncs import BESSEL_I
from farhand_core.specs import SCALAR_SPECS

# Whether `i0` of an infinity is one, or else NaN, which depends on NumPy's version.
with np.errstate(invalid="ignore"):
    _I0_HAS_LIMIT = np.isinf(np.i0(math.inf))


@numpys
def clip(
    a: Any,
    a_min: Any = ABSENT,
    a_max: Any = ABSENT,
    out: Any = None,
    *,
    min: Any = ABSENT,
    max: Any = ABSENT,
    **kwargs: Any,
) -> Tensor:
    if (a_min is ABSENT) != (a_max is ABSENT):
        raise InvalidTypeError("clip: needs both a_min and a_max, of which either may be None")
    require(a_min is ABSENT or min is max is ABSENT, "clip: takes its bounds under one name only")
    bounds = [
        None if x is ABSENT else x for x in ((min, max) if a_min is ABSENT else (a_min, a_max))
    ]
    x = a if isinstance(a, Tensor) or any(isinstance(one, Tensor) for one in bounds) else tensor(a)
    if kwargs:
        return positive(elementwise.clip(x, *bounds), out, **kwargs)  # type: ignore[no-any-return]
    return Tensor.clip(x, bounds[0], bounds[1], out)


@numpys
def round(a: Any, decimals: int = 0, out: Any = None) -> Any:
    if out is None and (type(a) in SCALAR_SPECS or isinstance(a, np.generic)):
        return np.round(a, decimals)
    return tensor(a).round(decimals, out)


around = implements(name="around")(round)


@numpys
def fix(x: Any, out: Any = None) -> Tensor:
    return stored("fix", elementwise.trunc(tensor(x)), out, "same_kind", broadcasts=True)


@numpys
def real(val: Any) -> Any:
    return val.real if hasattr(val, "real") else tensor(val).real


@numpys
def imag(val: Any) -> Any:
    return val.imag if hasattr(val, "imag") else tensor(val).imag


@numpys
def angle(z: Any, deg: bool = False) -> Tensor:
    z = tensor(z)
    radians = elementwise.atan2(z.imag, z.real) if z.dtype.kind == "c" else elementwise.atan2(0, z)
    return radians * (180 / math.pi) if deg else radians


@numpys
def real_if_close(a: Any, tol: float = 100) -> Tensor:
    x = tensor(a)._as_array()
    if x.dtype.kind != "c":
        return x
    return x.real if (abs(x.imag) < (tol * finfo(x.dtype).eps if tol > 1 else tol)).all() else x


@numpys
def nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Tensor:
    if not copy and isinstance(x, np.ndarray):
        raise LeftToNumPy
    result = elementwise.nan_to_num(x := tensor(x), nan=nan, posinf=posinf, neginf=neginf)
    if copy or x._is_scalar:
        return result
    if not is_integral(x.dtype):
        x[...] = result
    return x if x.ndim else result


@numpys
def sinc(x: Any) -> Tensor:
    x = tensor(x)
    turns = math.pi * where(x == 0, 1, x)
    return scalar_if_0d(where(x == 0, 1, elementwise.sin(turns) / turns))


@numpys
def i0(x: Any) -> Tensor:
    result = apply(BESSEL_I, 0, x := tensor(x))
    return (where(elementwise.isinf(x), math.inf, result) if _I0_HAS_LIMIT else result)._as_array()


def _is_infinity(name: str, x: Any, sign: int, out: Any) -> Tensor:
    require_real((x := tensor(x))._spec)
    return stored(name, floating(x) == sign * math.inf, out, "same_kind", broadcasts=True)


@numpys
def isposinf(x: Any, out: Any = None) -> Tensor:
    return _is_infinity("isposinf", x, 1, out)


@numpys
def isneginf(x: Any, out: Any = None) -> Tensor:
    return _is_infinity("isneginf", x, -1, out)


@numpys
def iscomplex(x: Any) -> Tensor:
    return tensor(x).imag != 0


@numpys
def isreal(x: Any) -> Tensor:
    return tensor(x).imag == 0


@numpys
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tensor:
    rtol, atol = (x if type(x) in SCALAR_SPECS else tensors(a, b, x)[2] for x in (rtol, atol))
    return comparison.isclose(a, b, rtol, atol, equal_nan)


@numpys
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> bool:
    return bool(isclose(a, b, rtol, atol, equal_nan).all())


def _comparable(a1: Any, a2: Any) -> list[Tensor]:
    try:
        return tensors(a1, a2)
    except (TypeError, ValueError):  # as for ragged lists, which equal nothing
        raise LeftToNumPy from None


@numpys
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    first, second = _comparable(a1, a2)
    return comparison.array_equal(first, second, equal_nan)


@numpys
def array_equiv(a1: Any, a2: Any) -> bool:
    first, second = _comparable(a1, a2)
    sizes = zip(first.shape[::-1], second.shape[::-1], strict=False)
    return all(m == n or 1 in (m, n) for m, n in sizes) and bool((first == second).all())
