"""Functions about dtypes. Farhand's dtypes are NumPy's own, and promote as in NumPy 2."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from farhand._array.creation import converted
from farhand._runtime.scope import DeviceLike
from farhand._tensor.tensor import Tensor, apply, as_tensor
from farhand_core import dtypes
from farhand_core.dtypes import DType, as_dtype, is_bfloat16
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops.base.operands import check_castable, common_dtype
from farhand_core.ops.copies import ASTYPE
from farhand_core.specs import SCALAR_SPECS, TensorSpec

# NumPy's letter for each kind of dtype. bfloat16 comes from outside NumPy, and has "V".
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "fV",
    "complex floating": "c",
    "numeric": "iufVc",
}


@dataclass(frozen=True)
class FloatInfo:
    """The limits of a floating dtype, or of the parts of a complex one."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        """NumPy's other name for `smallest_normal`."""
        return self.smallest_normal


@dataclass(frozen=True)
class IntegerInfo:
    """The limits of an integer dtype."""

    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(like: Any) -> DType:
    return as_dtype(like.dtype if isinstance(like, Tensor | np.ndarray | np.generic) else like)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: DeviceLike | None = None) -> Tensor:
    """Returns `x` cast to `dtype`. With `copy=False`, that is `x` itself if nothing changes."""
    tensor, dtype = as_tensor(x), as_dtype(dtype)
    if device is not None:
        return converted(tensor, dtype, device, copy or None)
    if not copy and dtype == tensor.dtype:
        return tensor
    check_castable(tensor.dtype, dtype)
    return tensor._alike(apply(ASTYPE, tensor, dtype=dtype))


def can_cast(from_: Any, to: Any, /) -> bool:
    """Tells whether promotion can take a dtype, or a tensor's dtype, to the dtype `to`."""
    target = as_dtype(to)
    return bool(result_type(_dtype_of(from_), target) == target)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """Returns the dtype that tensors, dtypes and Python scalars promote to together."""
    if not arrays_and_dtypes:
        raise InvalidArgumentError("result_type: needs at least one tensor or dtype")
    return common_dtype(
        *(SCALAR_SPECS.get(type(x)) or TensorSpec((), _dtype_of(x)) for x in arrays_and_dtypes)
    )


def finfo(type: Any, /) -> FloatInfo:
    """Returns the limits of a floating or complex dtype, or of a tensor's."""
    dtype = _dtype_of(type)
    if dtype.kind not in "fVc":
        raise InvalidArgumentError(f"finfo: {dtype} is not a floating dtype; try iinfo")
    info = dtypes.finfo(dtype)
    return FloatInfo(
        bits=info.bits,
        eps=float(info.eps),
        max=float(info.max),
        min=float(info.min),
        smallest_normal=float(info.smallest_normal),
        dtype=as_dtype(info.dtype),
    )


def iinfo(type: Any, /) -> IntegerInfo:
    """Returns the limits of an integer dtype, or of a tensor's."""
    dtype = _dtype_of(type)
    if dtype.kind not in "iu":
        raise InvalidArgumentError(f"iinfo: {dtype} is not an integer dtype; try finfo")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


def isdtype(dtype: Any, kind: Any) -> bool:
    """Tells whether `dtype` is of a kind: a dtype, a name such as "integral", or a tuple of those.

    The names are "bool", "signed integer", "unsigned integer", "integral", "real floating",
    "complex floating" and "numeric".
    """
    if not isinstance(dtype, np.dtype | type):
        raise InvalidTypeError(f"isdtype: needs a dtype, not a {type(dtype).__name__}")
    if isinstance(kind, tuple):
        return True in [isdtype(dtype, one) for one in kind]
    dtype = np.dtype(dtype)
    if not isinstance(kind, str):
        return bool(dtype == np.dtype(kind))
    if kind not in _KINDS:
        raise InvalidArgumentError(f"isdtype: the kind is one of {list(_KINDS)}, not {kind!r}")
    return dtype.kind in _KINDS[kind] and (dtype.kind != "V" or is_bfloat16(dtype))
