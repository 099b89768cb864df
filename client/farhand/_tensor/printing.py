"""`repr` and `str` of a tensor, which fetch only the values that they show."""

from __future__ import annotations

import contextlib
import math
from typing import Protocol

import numpy as np

from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.dispatch import execute
from farhand_core.dtypes import Array, DType, is_bfloat16
from farhand_core.ops.gathers import GATHER

_MAX_CORNER_VALUES = 10_000


class Printable(Protocol):
    """A tensor, as far as showing it goes."""

    handle: TensorHandle
    shape: tuple[int, ...]
    size: int
    dtype: DType
    device: Device


def describe(tensor: Printable) -> str:
    """Returns the values, shape, dtype and device. An error takes the place of the values."""
    opening = f"{type(tensor).__name__}("
    values = values_or_error(tensor, prefix=opening)
    facts = f"shape={tensor.shape}, dtype={tensor.dtype.name}, device={str(tensor.device)!r}"
    layout, picture = sketch(tensor, as_svg=False)
    facts += f", layout={layout})" if layout else ")"
    below = f"\n{picture}" if picture else ""
    if "\n" in values or len(opening + values + facts) > np.get_printoptions()["linewidth"] + 40:
        return f"{opening}{values},\n{' ' * len(opening)}{facts}{below}"
    return f"{opening}{values}, {facts}{below}"


def sketch(tensor: Printable, *, as_svg: bool) -> tuple[str, str]:
    """Returns a sharded tensor's layout and a picture of it. Any other has neither."""
    with contextlib.suppress(Exception):  # which takes the place of the values
        if tensor.device not in tensor.device._hosts():
            return tensor.handle._sketch(as_svg=as_svg)
    return "", ""


def values_or_error(tensor: Printable, *, prefix: str) -> str:
    try:
        return _format(tensor.handle, separator=", ", prefix=prefix)
    except Exception as error:  # debuggers and notebooks call `repr` on whatever they meet
        return f"<{type(error).__name__}: {error}>"


def show_values(tensor: Printable) -> str:
    """Returns the values as NumPy prints them, or else what `repr` has to say."""
    try:
        handle = tensor.handle
        if handle.spec.ndim == 0 and handle.summarize() is None:
            return str(handle.device._download([handle])()[0])
        return _format(handle, separator=" ", prefix="")
    except Exception:
        return repr(tensor)


def _format(handle: TensorHandle, *, separator: str, prefix: str) -> str:
    if (summary := handle.summarize()) is not None:
        return summary
    options = np.get_printoptions()
    if handle.spec.size <= options["threshold"]:
        return np.array2string(_fetch(handle), separator=separator, prefix=prefix)
    for edge in range(max(options["edgeitems"], 1), 0, -1):
        kept = [_corner_positions(size, edge) for size in handle.shape]
        if math.prod(map(len, kept)) <= _MAX_CORNER_VALUES:
            corners = _fetch_at(handle, np.ix_(*kept))
            break
    else:  # with this many axes even the corners are too many, so show the flat tensor's ends
        edge = 3
        ends = _corner_positions(handle.spec.size, edge)
        corners = _fetch_at(handle, np.unravel_index(ends, handle.shape))
    return np.array2string(corners, separator=separator, prefix=prefix, threshold=0, edgeitems=edge)


def _corner_positions(size: int, edge: int) -> list[int]:
    """Returns both ends of an axis, and between them one position for NumPy to print as "..."."""
    if size <= 2 * edge:
        return list(range(size))
    return [*range(edge + 1), *range(size - edge, size)]


def _fetch_at(handle: TensorHandle, indices: tuple[Array, ...]) -> Array:
    # Going straight to `execute` keeps this op off any tape, and out of any device scope.
    device = handle.device
    operands: list[Operand] = [handle, *map(device._upload, indices)]
    return _fetch(execute(GATHER, operands, {"pattern": ("index",) * len(indices)}, device, False))


def _fetch(handle: TensorHandle) -> Array:
    array = handle.device._download([handle])()[0]
    return array.astype(np.float32) if is_bfloat16(array.dtype) else array
