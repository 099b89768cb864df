"""The commonest calls of NumPy's functions, which come to one op and can go straight to it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from farhand_core.dtypes import BUILTIN, DType, Scalar
from farhand_core.ops import reductions
from farhand_core.ops.base.registry import OPS, Attrs, OpDef

# NumPy 2 has all of these under their Array API names too.
_UFUNC_NAMES = """
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_invert bitwise_left_shift
    bitwise_or bitwise_right_shift bitwise_xor copysign cos cosh divide equal exp expm1
    floor_divide greater greater_equal hypot isfinite isinf isnan less less_equal log log10 log1p
    log2 logaddexp logical_and logical_not logical_or logical_xor matmul maximum minimum multiply
    negative not_equal pow reciprocal remainder sign sin sinh sqrt square subtract tan tanh
"""

UFUNCS: dict[np.ufunc, OpDef] = {getattr(np, name): OPS[name] for name in _UFUNC_NAMES.split()}

_UPDATE_NAMES = """
    add bitwise_and bitwise_or bitwise_xor divide floor_divide maximum minimum multiply remainder
    subtract
"""

UPDATES = frozenset(getattr(np, name) for name in _UPDATE_NAMES.split())
"""Those for which `ufunc(x, y, out=x)` follows the rules of an in-place operator."""

_ALL_AXES = {"axis": None, "keepdims": False}

REDUCTIONS: dict[Callable[..., Any], tuple[OpDef, Attrs]] = {
    np.all: (reductions.ALL, _ALL_AXES),
    np.any: (reductions.ANY, _ALL_AXES),
    np.max: (reductions.MAX, _ALL_AXES),
    np.mean: (reductions.MEAN, _ALL_AXES),
    np.min: (reductions.MIN, _ALL_AXES),
    np.prod: (reductions.PROD, {**_ALL_AXES, "dtype": None}),
    np.sum: (reductions.SUM, {**_ALL_AXES, "dtype": None}),
}
"""The op and attributes for a call with one argument."""

_ADAPTING = frozenset(
    (scalar.type, dtype)
    for dtype in BUILTIN.values()
    for scalar in BUILTIN.values()
    if scalar == dtype or (scalar.kind in "iuf" and dtype == np.float64)
)


def python_scalar(value: Any, dtype: DType) -> Scalar | None:
    """Returns a Python number that does what a NumPy scalar would beside a tensor of `dtype`.

    That travels within the op's instruction, where the NumPy scalar would have to be uploaded.
    """
    return value.item() if (type(value), dtype) in _ADAPTING else None
