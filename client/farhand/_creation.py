"""Functions that make tensors."""

from __future__ import annotations

from typing import Any

from farhand._conversion import to_array
from farhand._scope import DeviceLike, creation_device
from farhand._tensor import Tensor
from farhand_core.dtypes import as_dtype


def asarray(obj: Any, /, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    array = to_array(obj, None if dtype is None else as_dtype(dtype))
    return Tensor(creation_device(device)._upload(array))
