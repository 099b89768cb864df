"""NumPy's namespace, with its arrays on Farhand's devices: `import farhand.numpy as np`.

Any name that is not listed here is NumPy's own, such as `dtype`, `finfo` or `ma`.
"""

# ruff: noqa: I001, RUF022
# fmt: off

import typing as _typing

import numpy as _numpy
from numpy import e, euler_gamma, inf, nan, newaxis, pi

from farhand.numpy import fft, lib, linalg, random, testing
from farhand.numpy._bits import packbits, unpackbits
from farhand.numpy._creation import (
    arange, array, asanyarray, asarray, asarray_chkfinite, ascontiguousarray, asfortranarray,
    astype, copy, diag, diagflat, empty, empty_like, eye, from_dlpack, frombuffer, fromfile,
    fromfunction, fromiter, fromstring, full, full_like, genfromtxt, geomspace, identity, indices,
    linspace, load, loadtxt, logspace, meshgrid, ones, ones_like, require, tri, tril, triu, vander,
    zeros, zeros_like,
)
from farhand.numpy._errstate import errstate, geterr, seterr
from farhand.numpy._fetching import (
    apply_along_axis, array2string, array_repr, array_str, save, savetxt, savez, savez_compressed,
    vectorize,
)
from farhand.numpy._grids import c_, mgrid, ogrid, r_
from farhand.numpy._histograms import (
    bincount, digitize, histogram, histogram2d, histogram_bin_edges, histogramdd,
)
from farhand.numpy._indexing import (
    argwhere, choose, compress, copyto, diag_indices, diag_indices_from, diagonal, extract,
    fill_diagonal, flatnonzero, ix_, mask_indices, nonzero, piecewise, place, put, put_along_axis,
    putmask, ravel_multi_index, select, take, take_along_axis, tril_indices, tril_indices_from,
    triu_indices, triu_indices_from, unravel_index, where,
)
from farhand.numpy._joining import (
    append, block, column_stack, concat, concatenate, delete, dstack, hstack, insert, pad,
    row_stack, stack, vstack,
)
from farhand.numpy._math import (
    allclose, angle, around, array_equal, array_equiv, clip, fix, i0, imag, isclose, iscomplex,
    isneginf, isposinf, isreal, nan_to_num, real, real_if_close, round, sinc,
)
from farhand.numpy._polynomials import (
    poly, polyadd, polyder, polydiv, polyfit, polyint, polymul, polysub, polyval, roots,
)
from farhand.numpy._products import (
    cross, dot, einsum, einsum_path, inner, kron, outer, tensordot, trace, vdot,
)
from farhand.numpy._reductions import (
    all, amax, amin, any, apply_over_axes, argmax, argmin, count_nonzero, cumprod, cumsum,
    cumulative_prod, cumulative_sum, max, mean, min, nanargmax, nanargmin, nancumprod, nancumsum,
    nanmax, nanmean, nanmin, nanprod, nanstd, nansum, nanvar, prod, ptp, std, sum, var,
)
from farhand.numpy._samples import (
    bartlett, blackman, convolve, correlate, diff, ediff1d, gradient, hamming, hanning, interp,
    kaiser, trapezoid, unwrap,
)
from farhand.numpy._shapes import (
    array_split, atleast_1d, atleast_2d, atleast_3d, broadcast_arrays, broadcast_to, dsplit,
    expand_dims, flip, fliplr, flipud, hsplit, matrix_transpose, may_share_memory, moveaxis,
    permute_dims, ravel, repeat, reshape, resize, roll, rollaxis, rot90, shares_memory, split,
    squeeze, swapaxes, tile, transpose, trim_zeros, unstack, vsplit,
)
from farhand.numpy._sorting import (
    argpartition, argsort, intersect1d, isin, lexsort, partition, searchsorted, setdiff1d, setxor1d,
    sort, sort_complex, union1d, unique, unique_all, unique_counts, unique_inverse, unique_values,
)
from farhand.numpy._statistics import (
    average, corrcoef, cov, median, nanmedian, nanpercentile, nanquantile, percentile, quantile,
)
from farhand.numpy._types import (
    ScalarType, bool_, byte, can_cast, cdouble, common_type, complex64, complex128, complexfloating,
    csingle, double, float16, float32, float64, floating, generic, half, inexact, int8, int16,
    int32, int64, int_, intc, integer, intp, iscomplexobj, isdtype, isfortran, isrealobj, isscalar,
    long, longlong, min_scalar_type, ndarray, ndim, number, result_type, shape, short,
    signedinteger, single, size, ubyte, uint, uint8, uint16, uint32, uint64, uintc, uintp, ulong,
    ulonglong, unsignedinteger, ushort,
)
from farhand.numpy._ufunc import ufunc
from farhand.numpy._ufuncs import (
    abs, absolute, acos, acosh, add, arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh,
    asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_count, bitwise_invert, bitwise_left_shift,
    bitwise_not, bitwise_or, bitwise_right_shift, bitwise_xor, cbrt, ceil, conj, conjugate,
    copysign, cos, cosh, deg2rad, degrees, divide, divmod, equal, exp, exp2, expm1, fabs,
    float_power, floor, floor_divide, fmax, fmin, fmod, frexp, gcd, greater, greater_equal,
    heaviside, hypot, invert, isfinite, isinf, isnan, lcm, ldexp, left_shift, less, less_equal, log,
    log10, log1p, log2, logaddexp, logaddexp2, logical_and, logical_not, logical_or, logical_xor,
    matmul, matvec, maximum, minimum, mod, modf, multiply, negative, nextafter, not_equal, positive,
    pow, power, rad2deg, radians, reciprocal, remainder, right_shift, rint, sign, signbit, sin,
    sinh, spacing, sqrt, square, subtract, tan, tanh, true_divide, trunc, vecdot, vecmat,
)
from farhand.numpy._types import bool_ as bool
from farhand.numpy.lib import scimath as emath

__all__ = [
    "ScalarType", "abs", "absolute", "acos", "acosh", "add", "all", "allclose", "amax", "amin",
    "angle", "any", "append", "apply_along_axis", "apply_over_axes", "arange", "arccos", "arccosh",
    "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "argmax", "argmin", "argpartition",
    "argsort", "argwhere", "around", "array", "array2string", "array_equal", "array_equiv",
    "array_repr", "array_split", "array_str", "asanyarray", "asarray", "asarray_chkfinite",
    "ascontiguousarray", "asfortranarray", "asin", "asinh", "astype", "atan", "atan2", "atanh",
    "atleast_1d", "atleast_2d", "atleast_3d", "average", "bartlett", "bincount", "bitwise_and",
    "bitwise_count", "bitwise_invert", "bitwise_left_shift", "bitwise_not", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "blackman", "block", "bool", "bool_", "broadcast_arrays",
    "broadcast_to", "byte", "c_", "can_cast", "cbrt", "cdouble", "ceil", "choose", "clip",
    "column_stack", "common_type", "complex128", "complex64", "complexfloating", "compress",
    "concat", "concatenate", "conj", "conjugate", "convolve", "copy", "copysign", "copyto",
    "corrcoef", "correlate", "cos", "cosh", "count_nonzero", "cov", "cross", "csingle", "cumprod",
    "cumsum", "cumulative_prod", "cumulative_sum", "deg2rad", "degrees", "delete", "diag",
    "diag_indices", "diag_indices_from", "diagflat", "diagonal", "diff", "digitize", "divide",
    "divmod", "dot", "double", "dsplit", "dstack", "e", "ediff1d", "einsum", "einsum_path", "emath",
    "empty", "empty_like", "equal", "errstate", "euler_gamma", "exp", "exp2", "expand_dims",
    "expm1", "extract", "eye", "fabs", "fft", "fill_diagonal", "fix", "flatnonzero", "flip",
    "fliplr", "flipud", "float16", "float32", "float64", "float_power", "floating", "floor",
    "floor_divide", "fmax", "fmin", "fmod", "frexp", "from_dlpack", "frombuffer", "fromfile",
    "fromfunction", "fromiter", "fromstring", "full", "full_like", "gcd", "generic", "genfromtxt",
    "geomspace", "geterr", "gradient", "greater", "greater_equal", "half", "hamming", "hanning",
    "heaviside", "histogram", "histogram2d", "histogram_bin_edges", "histogramdd", "hsplit",
    "hstack", "hypot", "i0", "identity", "imag", "indices", "inexact", "inf", "inner", "insert",
    "int16", "int32", "int64", "int8", "int_", "intc", "integer", "interp", "intersect1d", "intp",
    "invert", "isclose", "iscomplex", "iscomplexobj", "isdtype", "isfinite", "isfortran", "isin",
    "isinf", "isnan", "isneginf", "isposinf", "isreal", "isrealobj", "isscalar", "ix_", "kaiser",
    "kron", "lcm", "ldexp", "left_shift", "less", "less_equal", "lexsort", "lib", "linalg",
    "linspace", "load", "loadtxt", "log", "log10", "log1p", "log2", "logaddexp", "logaddexp2",
    "logical_and", "logical_not", "logical_or", "logical_xor", "logspace", "long", "longlong",
    "mask_indices", "matmul", "matrix_transpose", "matvec", "max", "maximum", "may_share_memory",
    "mean", "median", "meshgrid", "mgrid", "min", "min_scalar_type", "minimum", "mod", "modf",
    "moveaxis", "multiply", "nan", "nan_to_num", "nanargmax", "nanargmin", "nancumprod",
    "nancumsum", "nanmax", "nanmean", "nanmedian", "nanmin", "nanpercentile", "nanprod",
    "nanquantile", "nanstd", "nansum", "nanvar", "ndarray", "ndim", "negative", "newaxis",
    "nextafter", "nonzero", "not_equal", "number", "ogrid", "ones", "ones_like", "outer",
    "packbits", "pad", "partition", "percentile", "permute_dims", "pi", "piecewise", "place",
    "poly", "polyadd", "polyder", "polydiv", "polyfit", "polyint", "polymul", "polysub", "polyval",
    "positive", "pow", "power", "prod", "ptp", "put", "put_along_axis", "putmask", "quantile", "r_",
    "rad2deg", "radians", "random", "ravel", "ravel_multi_index", "real", "real_if_close",
    "reciprocal", "remainder", "repeat", "require", "reshape", "resize", "result_type",
    "right_shift", "rint", "roll", "rollaxis", "roots", "rot90", "round", "row_stack", "save",
    "savetxt", "savez", "savez_compressed", "searchsorted", "select", "setdiff1d", "seterr",
    "setxor1d", "shape", "shares_memory", "short", "sign", "signbit", "signedinteger", "sin",
    "sinc", "single", "sinh", "size", "sort", "sort_complex", "spacing", "split", "sqrt", "square",
    "squeeze", "stack", "std", "subtract", "sum", "swapaxes", "take", "take_along_axis", "tan",
    "tanh", "tensordot", "testing", "tile", "trace", "transpose", "trapezoid", "tri", "tril",
    "tril_indices", "tril_indices_from", "trim_zeros", "triu", "triu_indices", "triu_indices_from",
    "true_divide", "trunc", "ubyte", "ufunc", "uint", "uint16", "uint32", "uint64", "uint8",
    "uintc", "uintp", "ulong", "ulonglong", "union1d", "unique", "unique_all", "unique_counts",
    "unique_inverse", "unique_values", "unpackbits", "unravel_index", "unsignedinteger", "unstack",
    "unwrap", "ushort", "vander", "var", "vdot", "vecdot", "vecmat", "vectorize", "vsplit",
    "vstack", "where", "zeros", "zeros_like",
]


def __getattr__(name: str) -> _typing.Any:
    if name not in _numpy.__all__:
        raise AttributeError(f"module 'farhand.numpy' has no attribute {name!r}")
    return getattr(_numpy, name)


def __dir__() -> list[str]:
    return sorted({*__all__, *_numpy.__all__})
