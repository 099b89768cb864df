"""The supported dtypes. They are NumPy's own objects, and promote as in NumPy 2."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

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
float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")

BUILTIN: dict[str, DType] = {
    dtype.name: dtype
    for dtype in (
        *(bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64),
        *(float16, float32, float64, complex64, complex128),
    )
}
"""All but bfloat16, whose module takes longer to import than a cluster takes to start."""

FLOATING: set[DType] = {float16, float32, float64, complex64, complex128}
"""The real and complex floating dtypes. bfloat16 joins before any tensor can have it."""

_NAMES = {dtype: name for name, dtype in BUILTIN.items()}


class NotNumbersError(InvalidTypeError):
    """Data is of a kind that NumPy holds and tensors don't, such as strings or objects."""


@functools.cache
def load_bfloat16() -> DType:
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    FLOATING.add(dtype)
    _NAMES[dtype] = "bfloat16"
    return dtype


def is_bfloat16(dtype: DType) -> bool:
    return dtype.kind == "V" and dtype.name == "bfloat16"


def is_half(dtype: DType) -> bool:
    """Tells whether `dtype` is one of the two 16-bit floats."""
    return dtype == float16 or is_bfloat16(dtype)


def as_dtype(like: Any) -> DType:
    """Returns the supported dtype that `like` stands for, in native byte order."""
    if isinstance(like, str) and like == "bfloat16":
        return load_bfloat16()
    try:
        dtype = np.dtype(like)
    except (TypeError, ValueError):
        raise InvalidTypeError(f"{like!r} is not a dtype") from None
    return from_name(_NAMES.get(dtype) or dtype.name)


def from_name(name: str) -> DType:
    if name in BUILTIN:
        return BUILTIN[name]
    if name == "bfloat16":
        return load_bfloat16()
    raise NotNumbersError(f"tensors can't hold {name!r}; use {', '.join(BUILTIN)} or bfloat16")


def name_of(dtype: DType) -> str:
    """Returns `dtype.name`, which NumPy takes microseconds to work out."""
    return _NAMES[dtype]


def finfo(dtype: DType) -> Any:
    """Returns NumPy's `finfo`, or its like for bfloat16."""
    if is_bfloat16(dtype):
        import ml_dtypes

        return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return np.finfo(dtype)
