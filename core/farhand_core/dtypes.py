"""The supported dtypes. They are NumPy's own objects, and promote as in NumPy 2."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from farhand_core.errors import InvalidTypeError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, DType]
Scalar: TypeAlias = bool | int | float | complex

bool_: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")

SUPPORTED: dict[str, DType] = {
    dtype.name: dtype
    for dtype in (
        *(bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64),
        *(bfloat16, float16, float32, float64, complex64, complex128),
    )
}

_NAMES = {dtype: name for name, dtype in SUPPORTED.items()}


def as_dtype(like: Any) -> DType:
    """Returns the supported dtype that `like` stands for, in native byte order."""
    try:
        dtype = np.dtype(like)
    except (TypeError, ValueError):
        raise InvalidTypeError(f"{like!r} is not a dtype") from None
    return from_name(_NAMES.get(dtype) or dtype.name)


def from_name(name: str) -> DType:
    if name not in SUPPORTED:
        raise InvalidTypeError(f"tensors can't hold {name!r}; use one of {', '.join(SUPPORTED)}")
    return SUPPORTED[name]


def name_of(dtype: DType) -> str:
    """Returns `dtype.name`, which NumPy takes microseconds to work out."""
    return _NAMES[dtype]
