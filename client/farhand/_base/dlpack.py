"""bfloat16 over DLPack. NumPy has no such type, so it passes as uint16, under another label."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from farhand_core.dtypes import Array, is_bfloat16, load_bfloat16

# A DLDataType: its code, its bits, and one lane.
_UINT16, _BFLOAT16 = (bytes([code, 16]) + bytes(ctypes.c_uint16(1)) for code in (1, 4))

_POINTER = ctypes.sizeof(ctypes.c_void_p)
_TYPE_IN_TENSOR = _POINTER + 12  # after the data, the device and the rank
_TENSOR_IN_CAPSULE = {b"dltensor": 0, b"dltensor_versioned": 16 + 2 * _POINTER}

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelling:
    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.was_bfloat16 = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        self.was_bfloat16 = _relabel(capsule, _BFLOAT16, _UINT16)
        return capsule


def exported(array: Array, max_version: tuple[int, int] | None) -> Any:
    if not is_bfloat16(array.dtype):
        return array.__dlpack__(max_version=max_version)
    capsule = array.view(np.uint16).__dlpack__(max_version=max_version)
    _relabel(capsule, _UINT16, _BFLOAT16)
    return capsule


def imported(x: Any, **options: Any) -> Array:
    array = np.from_dlpack(producer := _Relabelling(x), **options)
    return array.view(load_bfloat16()) if producer.was_bfloat16 else array


def is_foreign_bfloat16(x: Any) -> bool:
    """Tells whether only DLPack can give the values, as for such a tensor of torch's."""
    dtype = getattr(x, "dtype", None)
    return (
        not isinstance(dtype, np.dtype | None)
        and str(dtype).endswith("bfloat16")
        and hasattr(x, "__dlpack__")
    )


def _relabel(capsule: Any, old: bytes, new: bytes) -> bool:
    name = _name_of(capsule)
    address = _address_of(capsule, name) + _TENSOR_IN_CAPSULE[name] + _TYPE_IN_TENSOR
    if is_old := ctypes.string_at(address, len(old)) == old:
        ctypes.memmove(address, new, len(new))
    return is_old
