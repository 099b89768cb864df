"""The bases that an array can have and still be the only way to its memory."""

from __future__ import annotations

import ctypes
import importlib
from collections.abc import Callable
from pickle import PickleBuffer
from typing import Any

_SET_BASE = 282  # the place of `PyArray_SetBaseObject` in NumPy's C API, which never changes


class LastWish:
    """Calls a function when it is dropped, and keeps `memory` until then."""

    __slots__ = ("_call", "_memory")

    def __init__(self, call: Callable[[], object], memory: object) -> None:
        self._call, self._memory = call, memory

    def __del__(self) -> None:
        self._call()

    def leave_with(self, array: Any) -> None:
        """Becomes the base of an array that has none, and so is dropped just before its memory.

        A weak reference would not do: recent NumPys free the memory before they call one back.
        """
        pointer, python = ctypes.c_void_p, ctypes.py_object
        open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(pointer), python, ctypes.c_char_p)
        capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
        table = open_capsule(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
        ctypes.pythonapi.Py_IncRef(python(self))  # the array takes over a reference
        ctypes.PYFUNCTYPE(ctypes.c_int, python, python)(table[_SET_BASE])(array, self)


def owns_memory(array: Any) -> bool:
    """Tells whether every other user of the array's memory holds a reference to the array.

    A `PickleBuffer` is the base of recycled memory.
    """
    return array.base is None or type(array.base) in (PickleBuffer, LastWish)
