"""NumPy's `out=`: checks that a result fits, and writes it there."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

import numpy as np

from farhand._base import late
from farhand_core.dtypes import DType, float16, is_bfloat16
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops.base.operands import agreed, broadcast

_Tensor: TypeAlias = "late.xp.Tensor"
_Casting = Literal["same_kind", "unsafe"]


def stored(
    name: str, result: _Tensor, out: Any, casting: _Casting = "unsafe", *, broadcasts: bool = False
) -> _Tensor:
    """Returns `out` with `result` written over it, or `result` if `out` is `None`."""
    if out is None:
        return result
    if isinstance(out, late.xp.Tensor) and out._spec is result._spec:
        out[...] = result
        return out
    # NumPy doesn't know that bfloat16 is of the same kind as the other floats.
    source, target = (float16 if is_bfloat16(x) else x for x in (result.dtype, dtype_of(name, out)))
    if not np.can_cast(source, target, casting):
        raise InvalidTypeError(f"{name}: a result of {result.dtype} can't be stored in {out.dtype}")
    shape, room = result._spec.shape, getattr(out, "_spec", out).shape
    if agreed(broadcast(shape, room) if broadcasts else shape, room) is None:
        raise InvalidArgumentError(f"{name}: a result of shape {shape} can't be stored in {room}")
    result = result.astype(out.dtype, copy=False)
    out[...] = result if isinstance(out, late.xp.Tensor) else np.asarray(result)
    return out  # type: ignore[no-any-return]


def dtype_of(name: str, out: Any) -> DType:
    if not isinstance(out, late.xp.Tensor | np.ndarray):
        raise InvalidTypeError(f"{name}: out is a tensor or an array, not a {type(out).__name__}")
    return out.dtype
