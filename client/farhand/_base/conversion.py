"""Turns what users pass into arrays and integers, refusing what would come out wrong."""

from __future__ import annotations

import operator
import sys
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from farhand._base import dlpack
from farhand._base.trees import leaf_types
from farhand_core.dtypes import BUILTIN, Array, DType, NotNumbersError, as_dtype
from farhand_core.errors import InvalidTypeError, NumericOverflowError, translate
from farhand_core.ops.base.operands import check_castable

Ints: TypeAlias = SupportsIndex | tuple[SupportsIndex, ...] | list[int]
"""One integer or several, such as a shape or some axes."""

_INTEGER_RANGES = {
    dtype: range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
    for dtype in BUILTIN.values()
    if dtype.kind in "iu"
}


def to_array(data: Any, dtype: DType | None = None) -> Array:
    """Returns `data` as an array of a supported dtype. It may share memory with `data`."""
    refuse_masked(data)
    if dlpack.is_foreign_bfloat16(data):
        data = dlpack.imported(data)
    try:
        # Asked for floats at once, NumPy would parse strings and turn None into NaN.
        array = np.asarray(data)
        if array.dtype.kind in "OSU":
            _check_numbers(array, dtype)
        elif dtype is not None and array.dtype.kind not in "biufc":
            as_dtype(array.dtype)
        if dtype is not None and dtype != array.dtype:
            check_castable(array.dtype, dtype)
            array = np.asarray(data, dtype=dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise translate(error) from None
    as_dtype(array.dtype)
    return array


def refuse_masked(data: Any) -> None:
    masked = sys.modules.get("numpy.ma")
    if masked and any(issubclass(kind, masked.MaskedArray) for kind in leaf_types(data)):
        raise InvalidTypeError("a masked array would lose its mask; call .filled(value) first")


def _check_numbers(array: Array, dtype: DType | None) -> None:
    """Lets only Python numbers through, which NumPy keeps as objects if one is a huge int."""
    if array.dtype.kind != "O":
        raise NotNumbersError("tensors hold numbers, not strings")
    for item in array.flat:
        if not isinstance(item, int | float | complex | np.number | np.bool_):
            raise NotNumbersError(f"tensors hold numbers, not objects of type {_name(item)}")
    if dtype is None and any(
        isinstance(item, int) and item >> 63 not in (0, -1) for item in array.flat
    ):
        raise NumericOverflowError("a Python int is too large for int64; pass a floating dtype")


def check_storable(value: object, dtype: DType) -> None:
    """Raises for a Python number that `dtype` can't hold, before a worker has to find that out."""
    if dtype in _INTEGER_RANGES and isinstance(value, int | float):
        try:
            fits = int(value) in _INTEGER_RANGES[dtype]
        except (ValueError, OverflowError) as error:
            raise translate(error) from None
        if not fits:
            raise NumericOverflowError(f"the Python number {value} is out of bounds for {dtype}")


def to_int(value: Any, role: str) -> int:
    try:
        return operator.index(value)
    except TypeError as error:
        if isinstance(error, InvalidTypeError):  # an open size, or a tensor, has told why
            raise InvalidTypeError(f"{role} must be an integer, but {error}") from None
        raise InvalidTypeError(f"{role} must be an integer, not a {_name(value)}") from None


def to_optional_int(value: Any, role: str) -> int | None:
    return None if value is None else to_int(value, role)


def to_ints(values: Any, role: str) -> tuple[int, ...]:
    """Returns one integer, or a sequence of them, as a tuple."""
    if isinstance(values, tuple | list | range):
        return tuple([x if type(x) is int else to_int(x, role) for x in values])
    if getattr(values, "ndim", 0):
        return to_ints(values.tolist(), role)
    return (to_int(values, role),)


def _name(value: object) -> str:
    return type(value).__name__
