"""Turns what users pass as data into NumPy arrays, refusing what would come out wrong."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from farhand_core.dtypes import Array, DType, as_dtype
from farhand_core.errors import InvalidTypeError, translate


def to_array(data: Any, dtype: DType | None = None) -> Array:
    """Returns `data` as an array of a supported dtype. It may share memory with `data`."""
    masked = sys.modules.get("numpy.ma")
    if masked and isinstance(data, masked.MaskedArray):
        raise InvalidTypeError("a masked array would lose its mask; call .filled(value) first")
    try:
        array = np.asarray(data, dtype=dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise translate(error) from None
    as_dtype(array.dtype)
    return array
