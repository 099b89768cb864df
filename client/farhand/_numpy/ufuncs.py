"""NumPy's ufuncs on tensors, which is also how `ndarray + tensor` gets here."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import farhand
from farhand._indexing import parse
from farhand._numpy.fallback import on_host
from farhand._tensor import Tensor, as_tensor
from farhand_core.errors import InvalidTypeError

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
    **{getattr(np, name): getattr(farhand, name) for name in _SHARED_NAMES.split()},
    **dict.fromkeys((np.deg2rad, np.radians), lambda x: _inexact(x) * (math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), lambda x: _inexact(x) * (180 / math.pi)),
    np.divmod: lambda x1, x2: (farhand.floor_divide(x1, x2), farhand.remainder(x1, x2)),
    np.exp2: lambda x: farhand.pow(2, _inexact(x)),
    np.fabs: lambda x: farhand.abs(_inexact(x)),
    np.rint: lambda x: farhand.round(_inexact(x)),
}

_REDUCTIONS: dict[np.ufunc, Callable[..., Tensor]] = {
    np.add: farhand.sum,
    np.multiply: farhand.prod,
    np.maximum: farhand.max,
    np.minimum: farhand.min,
    np.logical_and: farhand.all,
    np.logical_or: farhand.any,
}

_ACCUMULATIONS: dict[np.ufunc, Callable[..., Tensor]] = {
    np.add: farhand.cumulative_sum,
    np.multiply: farhand.cumulative_prod,
}


def _inexact(x: Tensor) -> Tensor:
    return x.astype(farhand.result_type(x, farhand.float16)) if x.dtype.kind in "biu" else x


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
    rest = {name: value for name, value in options.items() if name != "out"}
    result = _on_device(ufunc, method, inputs, rest) if len(outputs) <= 1 else None
    if result is None:
        return on_host(getattr(ufunc, method), inputs, options)
    return _stored(ufunc, result, outputs[0]) if outputs else result


def _on_device(
    ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """Returns the result, or `None` if Farhand has no such function or no such option."""
    if options.get("dtype", ...) is None:
        del options["dtype"]
    if method == "__call__" and ufunc in _CALLS and not options:
        return _CALLS[ufunc](*inputs)
    if method == "outer" and ufunc in _CALLS and ufunc.signature is None and not options:
        rows, columns = map(as_tensor, inputs)
        return _CALLS[ufunc](rows[..., *(None,) * columns.ndim], columns)
    if method == "reduce" and ufunc in _REDUCTIONS and options.keys() <= {"axis", "keepdims"}:
        return _REDUCTIONS[ufunc](*inputs, **{"axis": 0, **options})
    if method == "accumulate" and ufunc in _ACCUMULATIONS and options.keys() <= {"axis", "dtype"}:
        return _ACCUMULATIONS[ufunc](*inputs, **{"axis": 0, **options})
    return None


def _stored(ufunc: np.ufunc, result: Tensor, out: Any) -> Any:
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise InvalidTypeError(
            f"{ufunc.__name__}: a result of {result.dtype} can't be stored in {out.dtype}"
        )
    out[...] = result if isinstance(out, Tensor) else result.numpy()
    return out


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
