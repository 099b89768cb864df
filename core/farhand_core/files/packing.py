"""Attributes and small arrays as JSON, with their dtypes and without pickle."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np


def pack(value: Any) -> list[Any]:
    if isinstance(value, str) or not isinstance(value, np.ndarray | np.generic | bytes | complex):
        if isinstance(value, list | tuple):
            return ["list", list(map(pack, value))]
        is_plain = isinstance(value, bool | int | float | str | dict | None)
        return ["plain", value if is_plain else str(value)]
    array, is_scalar = np.asarray(value), not isinstance(value, np.ndarray)
    if array.dtype.kind in "OT" or array.dtype.names:
        return ["objects", array.shape, list(map(pack, array.ravel().tolist()))]
    return [
        "bytes",
        array.shape,
        array.dtype.str,
        base64.b64encode(array.tobytes()).decode(),
        is_scalar,
    ]


def unpack(packed: list[Any]) -> Any:
    match packed:
        case ["list", items]:
            return list(map(unpack, items))
        case ["objects", shape, items]:
            return np.fromiter(map(unpack, items), object, len(items)).reshape(shape)
        case ["bytes", shape, dtype, data, is_scalar]:
            array = np.frombuffer(bytearray(base64.b64decode(data)), dtype).reshape(shape)
            return array[()] if is_scalar else array
    return packed[1]


def pack_all(attributes: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(name): pack(value) for name, value in attributes.items()}


def unpack_all(packed: Mapping[str, Any]) -> dict[str, Any]:
    return {name: unpack(value) for name, value in packed.items()}
