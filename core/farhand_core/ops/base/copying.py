"""Copies and casts of large arrays: on all threads, and in tiles where the layout changes."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand_core.dtypes import Array, DType
from farhand_core.ops.base import halves, threads
from farhand_core.ops.base.registry import Namespace

LARGE = 1 << 19
"""Elements from which a copy is worth sharing out."""

_TILE = 256
"""The side of a tile that is transposed in the cache."""


def cast(xp: Namespace, x: Any, dtype: DType) -> Any:
    """Returns `xp.asarray(x, dtype)`."""
    if type(x) is not np.ndarray or x.dtype == dtype or x.size < 2 * halves.MIN_SIZE:
        return xp.asarray(x, dtype)
    return copy_into(np.empty_like(x, dtype), x)


def on_host(x: Any) -> Array:
    """Returns an operand as NumPy's array, which for a card's is a copy."""
    return np.asarray(x.get() if hasattr(x, "get") else x)


def copy_into(out: Array, x: Any) -> Array:
    """Does `out[...] = x`, for an `x` that shares no memory with `out`, and returns `out`."""
    if type(out) is not np.ndarray or type(x) is not np.ndarray or out.size < 2 * halves.MIN_SIZE:
        out[...] = x
        return out
    if (
        out.size < LARGE
        and x.dtype == out.dtype
        and x.strides[-1:] == out.strides[-1:] == (x.itemsize,)
    ):
        out[...] = x  # one tile, in the order of both
        return out
    source = np.broadcast_to(x, out.shape)
    order = sorted(range(out.ndim), key=lambda axis: -abs(out.strides[axis]))
    target, source = out.transpose(order).squeeze(), source.transpose(order).squeeze()
    fastest, last = fastest_axis(source), target.ndim - 1
    copy: Callable[[Array, Array], Any]
    sides = [1] * target.ndim
    if fastest != last and source.strides[last] and target.shape[fastest] >= _TILE // 8:
        copy, room = _transpose_into, _TILE * _TILE
        sides[fastest] = min(max(_TILE, room // target.shape[last]), target.shape[fastest])
        room //= sides[fastest]
    else:
        copy, room = halves.assign, LARGE // 2
    for axis in reversed(range(target.ndim)):
        if sides[axis] == 1:
            sides[axis] = max(min(room, target.shape[axis]), 1)
            room //= sides[axis]
    cuts = [
        threads.even_blocks(n, -(-n // side)) for n, side in zip(target.shape, sides, strict=True)
    ]
    threads.share_out(lambda box: copy(target[box], source[box]), list(itertools.product(*cuts)))
    return out


def fastest_axis(x: Array) -> int:
    """Returns the axis along which the elements of `x` lie closest together."""
    moving = [axis for axis in range(x.ndim) if x.strides[axis] and x.shape[axis] > 1]
    return min(moving, key=lambda axis: abs(x.strides[axis]), default=x.ndim - 1)


def _transpose_into(out: Array, x: Array) -> None:
    """Goes by a padded buffer, since rows a power of two apart compete for one set of the cache."""
    axis = fastest_axis(x)
    rows = x.swapaxes(axis, -1)
    buffer = np.empty((*rows.shape[:-1], rows.shape[-1] + 16), x.dtype)[..., :-16]
    buffer[...] = rows
    out[...] = buffer.swapaxes(axis, -1)
