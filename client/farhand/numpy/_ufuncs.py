"""NumPy's ufuncs. Most are one op."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from farhand._array import elementwise
from farhand._array.data_types import result_type
from farhand._array.manipulation import expand_dims, moveaxis
from farhand._array.searching import where
from farhand._base.conversion import to_ints
from farhand._tensor.arguments import scalar_if_0d
from farhand._tensor.tensor import Tensor, apply
from farhand.numpy._operands import cast, require, tensor, tensors
from farhand.numpy._ufunc import ufunc
from farhand_core.dtypes import float16, float64
from farhand_core.ops import elementwise as standard
from farhand_core.ops import products, ufuncs
from farhand_core.ops.base.promotion import is_integral, require_real


def _inexact(x: Any) -> Tensor:
    """Returns integers in the narrowest float that holds them, as a ufunc takes them."""
    x = tensor(x)
    return cast(x, result_type(x, float16)) if is_integral(x.dtype) else x


def _real(x: Any) -> Tensor:
    require_real(tensor(x)._spec)
    return _inexact(x)


def _float_power(x1: Any, x2: Any) -> Tensor:
    base, exponent = tensors(x1, x2)
    dtype = result_type(base, exponent, float64)
    return cast(base, dtype) ** cast(exponent, dtype)


def _frexp(x: Any) -> tuple[Tensor, Tensor]:
    exponent = apply(ufuncs.EXPONENT, x := _real(x))
    return apply(ufuncs.LDEXP, x, -exponent), exponent


def _modf(x: Any) -> tuple[Tensor, Tensor]:
    whole = elementwise.trunc(x := _real(x))
    return elementwise.copysign(where(elementwise.isinf(x), 0, x - whole), x), whole


def _product(compute: Callable[..., Tensor], *ranks: int) -> Callable[..., Tensor]:
    """Adds the options that say which axes are multiplied. `ranks` counts them for each tensor."""

    def product(
        x1: Any, x2: Any, *, axes: Any = None, axis: Any = None, keepdims: bool = False
    ) -> Tensor:
        operands = tensors(x1, x2)
        if axis is not None or keepdims:
            if ranks[2] or (axes is not None and axis is not None):
                raise TypeError("axis and keepdims are for a product of vectors, without axes")
            axes = [-1 if axis is None else axis] * 2 if axes is None else axes
        if axes is None:
            return compute(*operands)
        require(len(axes) in (2 + bool(ranks[2]), 3), "axes needs an entry for each tensor")
        places = [to_ints(entry, "an axis") for entry in axes]
        result = compute(
            *(
                moveaxis(x, at, [*range(-len(at), 0)])
                for x, at in zip(operands, places, strict=False)
            )
        )
        if keepdims:
            result = expand_dims(result, places[2] if places[2:] else -1 if axis is None else axis)
        elif ranks[2]:
            result = moveaxis(result, [*range(-len(places[2]), 0)], places[2])
        return scalar_if_0d(result)

    return product


def _matvec(x1: Tensor, x2: Tensor) -> Tensor:
    require(x1.ndim > 1 and x2.ndim, f"matvec: can't multiply {x1.shape} and {x2.shape}")
    return (x1 @ x2[..., None])[..., 0]


def _vecmat(x1: Tensor, x2: Tensor) -> Tensor:
    require(x1.ndim and x2.ndim > 1, f"vecmat: can't multiply {x1.shape} and {x2.shape}")
    return (x1.conj()[..., None, :] @ x2)[..., 0, :]


absolute = abs = ufunc("absolute", standard.ABS)
add = ufunc("add", standard.ADD)
arccos = acos = ufunc("arccos", standard.ACOS)
arccosh = acosh = ufunc("arccosh", standard.ACOSH)
arcsin = asin = ufunc("arcsin", standard.ASIN)
arcsinh = asinh = ufunc("arcsinh", standard.ASINH)
arctan = atan = ufunc("arctan", standard.ATAN)
arctan2 = atan2 = ufunc("arctan2", standard.ATAN2)
arctanh = atanh = ufunc("arctanh", standard.ATANH)
bitwise_and = ufunc("bitwise_and", standard.BITWISE_AND)
bitwise_count = ufunc("bitwise_count", ufuncs.BITWISE_COUNT)
bitwise_or = ufunc("bitwise_or", standard.BITWISE_OR)
bitwise_xor = ufunc("bitwise_xor", standard.BITWISE_XOR)
cbrt = ufunc("cbrt", ufuncs.CBRT)
ceil = ufunc("ceil", standard.CEIL)
conjugate = conj = ufunc("conjugate", standard.CONJ)
copysign = ufunc("copysign", standard.COPYSIGN)
cos = ufunc("cos", standard.COS)
cosh = ufunc("cosh", standard.COSH)
deg2rad = ufunc("deg2rad", lambda x: _real(x) * (math.pi / 180))
degrees = ufunc("degrees", lambda x: _real(x) * (180 / math.pi))
divide = true_divide = ufunc("divide", standard.DIVIDE)
divmod = ufunc("divmod", lambda x, y: (elementwise.floor_divide(x, y), elementwise.remainder(x, y)))
equal = ufunc("equal", standard.EQUAL)
exp = ufunc("exp", standard.EXP)
exp2 = ufunc("exp2", ufuncs.EXP2)
expm1 = ufunc("expm1", standard.EXPM1)
fabs = ufunc("fabs", lambda x: elementwise.abs(_real(x)))
float_power = ufunc("float_power", _float_power)
floor = ufunc("floor", standard.FLOOR)
floor_divide = ufunc("floor_divide", standard.FLOOR_DIVIDE)
fmax = ufunc("fmax", ufuncs.FMAX)
fmin = ufunc("fmin", ufuncs.FMIN)
fmod = ufunc("fmod", ufuncs.FMOD)
frexp = ufunc("frexp", _frexp)
gcd = ufunc("gcd", ufuncs.GCD)
greater = ufunc("greater", standard.GREATER)
greater_equal = ufunc("greater_equal", standard.GREATER_EQUAL)
heaviside = ufunc("heaviside", ufuncs.HEAVISIDE)
hypot = ufunc("hypot", standard.HYPOT)
invert = bitwise_invert = bitwise_not = ufunc("invert", standard.BITWISE_INVERT)
isfinite = ufunc("isfinite", standard.ISFINITE)
isinf = ufunc("isinf", standard.ISINF)
isnan = ufunc("isnan", standard.ISNAN)
lcm = ufunc("lcm", ufuncs.LCM)
ldexp = ufunc("ldexp", ufuncs.LDEXP)
left_shift = bitwise_left_shift = ufunc("left_shift", standard.BITWISE_LEFT_SHIFT)
less = ufunc("less", standard.LESS)
less_equal = ufunc("less_equal", standard.LESS_EQUAL)
log = ufunc("log", standard.LOG)
log10 = ufunc("log10", standard.LOG10)
log1p = ufunc("log1p", standard.LOG1P)
log2 = ufunc("log2", standard.LOG2)
logaddexp = ufunc("logaddexp", standard.LOGADDEXP)
logaddexp2 = ufunc("logaddexp2", ufuncs.LOGADDEXP2)
logical_and = ufunc("logical_and", standard.LOGICAL_AND)
logical_not = ufunc("logical_not", standard.LOGICAL_NOT)
logical_or = ufunc("logical_or", standard.LOGICAL_OR)
logical_xor = ufunc("logical_xor", standard.LOGICAL_XOR)
matmul = ufunc("matmul", _product(Tensor.__matmul__, 2, 2, 2))
matvec = ufunc("matvec", _product(_matvec, 2, 1, 1))
maximum = ufunc("maximum", standard.MAXIMUM)
minimum = ufunc("minimum", standard.MINIMUM)
modf = ufunc("modf", _modf)
multiply = ufunc("multiply", standard.MULTIPLY)
negative = ufunc("negative", standard.NEGATIVE)
nextafter = ufunc("nextafter", standard.NEXTAFTER)
not_equal = ufunc("not_equal", standard.NOT_EQUAL)
positive = ufunc("positive", standard.POSITIVE)
power = pow = ufunc("power", standard.POW)
rad2deg = ufunc("rad2deg", lambda x: _real(x) * (180 / math.pi))
radians = ufunc("radians", lambda x: _real(x) * (math.pi / 180))
reciprocal = ufunc("reciprocal", standard.RECIPROCAL)
remainder = mod = ufunc("remainder", standard.REMAINDER)
right_shift = bitwise_right_shift = ufunc("right_shift", standard.BITWISE_RIGHT_SHIFT)
rint = ufunc("rint", lambda x: elementwise.round(_inexact(x)))
sign = ufunc("sign", standard.SIGN)
signbit = ufunc("signbit", standard.SIGNBIT)
sin = ufunc("sin", standard.SIN)
sinh = ufunc("sinh", standard.SINH)
spacing = ufunc("spacing", ufuncs.SPACING)
sqrt = ufunc("sqrt", standard.SQRT)
square = ufunc("square", standard.SQUARE)
subtract = ufunc("subtract", standard.SUBTRACT)
tan = ufunc("tan", standard.TAN)
tanh = ufunc("tanh", standard.TANH)
trunc = ufunc("trunc", standard.TRUNC)
vecdot = ufunc("vecdot", _product(lambda x, y: apply(products.VECDOT, x, y, axis=-1), 1, 1, 0))
vecmat = ufunc("vecmat", _product(_vecmat, 1, 2, 1))
