"""NumPy's ufuncs on tensors, which is also how `ndarray + tensor` gets here."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand._array import data_types, elementwise
from farhand._base import late
from farhand._numpy.fallback import on_host
from farhand._numpy.functions import follow
from farhand._tensor.arguments import as_tensors
from farhand._tensor.indexing import parse
from farhand._tensor.outputs import stored
from farhand._tensor.tensor import Tensor, as_tensor
from farhand._tensor.variable import Variable
from farhand_core.dtypes import float16
from farhand_core.ops.base.broadcasting import ElementwiseOp
from farhand_core.ops.base.promotion import require_real
from farhand_core.ops.base.registry import OPS
from farhand_core.specs import SCALAR_SPECS

# NumPy 2 has all of these under their Array API names too.
_SHARED_NAMES = """
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_invert bitwise_left_shift
    bitwise_or bitwise_right_shift bitwise_xor ceil conj copysign cos cosh divide equal exp expm1
    floor floor_divide greater greater_equal hypot isfinite isinf isnan less less_equal log log10
    log1p log2 logaddexp logical_and logical_not logical_or logical_xor matmul maximum minimum
    multiply negative nextafter not_equal positive pow reciprocal remainder sign signbit sin sinh
    sqrt square subtract tan tanh trunc vecdot
"""

_CALLS: dict[np.ufunc, Callable[..., Any]] = {
    **{getattr(np, name): getattr(late.xp, name) for name in _SHARED_NAMES.split()},
    **dict.fromkeys((np.deg2rad, np.radians), lambda x: _real(x) * (math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), lambda x: _real(x) * (180 / math.pi)),
    np.divmod: lambda x1, x2: (elementwise.floor_divide(x1, x2), elementwise.remainder(x1, x2)),
    np.exp2: lambda x: elementwise.pow(2, _inexact(x)),
    np.fabs: lambda x: elementwise.abs(_real(x)),
    np.rint: lambda x: elementwise.round(_inexact(x)),
}

_METHODS: dict[tuple[np.ufunc, str], Callable[..., Tensor]] = {
    (np.add, "reduce"): Tensor.sum,
    (np.multiply, "reduce"): Tensor.prod,
    (np.maximum, "reduce"): Tensor.max,
    (np.minimum, "reduce"): Tensor.min,
    (np.logical_and, "reduce"): Tensor.all,
    (np.logical_or, "reduce"): Tensor.any,
    (np.add, "accumulate"): Tensor.cumsum,
    (np.multiply, "accumulate"): Tensor.cumprod,
}

# Whether Python scalars adapt to the other operand of `outer`, which depends on NumPy's version.
_OUTER_IS_WEAK = np.add.outer(np.int8(0), 0).dtype == np.int8


def _inexact(x: Tensor) -> Tensor:
    return x.astype(data_types.result_type(x, float16)) if x.dtype.kind in "biu" else x


def _real(x: Tensor) -> Tensor:
    require_real(x._spec)
    return _inexact(x)


def call_ufunc(
    ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """Implements `Tensor.__array_ufunc__`."""
    outputs = options.get("out", ())
    for value in (*inputs, *outputs):
        if hasattr(value, "__array_ufunc__") and not isinstance(value, Tensor | np.ndarray):
            return NotImplemented
    if method == "at":
        return _at(ufunc, *inputs)
    result = _on_device(ufunc, method, inputs, options) if len(outputs) <= 1 else NotImplemented
    if result is NotImplemented:
        return on_host(getattr(ufunc, method), inputs, options, outputs)
    return result


def _on_device(
    ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """Returns the result, or `NotImplemented` if Farhand has no such function or option."""
    rest = {name: value for name, value in options.items() if name != "dtype" or value is not None}
    (out,) = rest.pop("out", (None,))
    if (ufunc, method) in _METHODS:
        (x,), rest = map(as_tensor, inputs), {"axis": 0, **rest, "out": out}
        # Unlike the methods, a ufunc doesn't flatten a tensor to run along it.
        if x.ndim == 0 or (method == "accumulate" and type(rest["axis"]) is not int):
            return NotImplemented
        return follow(_METHODS[ufunc, method], (x,), rest)
    if ufunc not in _CALLS or rest:
        return NotImplemented
    if method == "outer" and ufunc.signature is None:
        if not (_OUTER_IS_WEAK and any(type(x) in SCALAR_SPECS for x in inputs)):
            rows, columns = as_tensors(*inputs)
            inputs = rows[..., *(None,) * columns.ndim], columns
    elif method != "__call__":
        return NotImplemented
    elif isinstance(out, Variable) and out is inputs[0] and ufunc.nin == 2:
        # This is NumPy's other spelling of `v += x`, so it has to be as atomic.
        op = OPS.get(_CALLS[ufunc].__name__)
        if isinstance(op, ElementwiseOp):
            return out._apply(op, [out._operand(inputs[1])], {})
    result = follow(_CALLS[ufunc], inputs, {})
    if result is NotImplemented:
        return result
    return stored(ufunc.__name__, result, out, "same_kind", broadcasts=ufunc.signature is None)


def _at(ufunc: np.ufunc, target: Any, key: Any, *values: Any) -> None:
    # Our scatter casts the values and then adds, which for floats into integers isn't NumPy's way.
    if (
        ufunc is np.add
        and isinstance(target, Tensor)
        and (target.dtype.kind not in "biu" or as_tensor(values[0]).dtype.kind in "biu")
    ):
        pattern, indices, _ = parse(key, target.shape)
        target._scatter(pattern, indices, values[0], accumulate=True)
    else:
        on_host(ufunc.at, (target, key, *values), {}, written=target)
