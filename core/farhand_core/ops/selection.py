"""Finding the few largest or smallest elements of each line, without sorting it."""

from __future__ import annotations

from typing import Any

from farhand_core.dtypes import Array, int64, is_half
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.base.labels import along
from farhand_core.ops.base.operands import axis_index, resized
from farhand_core.ops.base.promotion import require_real
from farhand_core.ops.base.registry import Cut, Namespace, define
from farhand_core.specs import TensorSpec


def _infer(x: TensorSpec, *, k: int, axis: int, largest: bool) -> TensorSpec:
    require_real(x)
    axis = axis_index(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise InvalidArgumentError(f"k must be from 0 to the length {x.shape[axis]}, not {k}")
    return TensorSpec(resized(x.shape, axis, k), int64)


def _top_positions(xp: Namespace, x: Array, *, k: int, axis: int, largest: bool) -> Any:
    x = xp.moveaxis(x.astype("float32") if is_half(x.dtype) else x, axis, -1)
    if not k or not x.size:
        return xp.moveaxis(xp.zeros((*x.shape[:-1], k), int64), -1, axis)
    place = x.shape[-1] - k if largest else k - 1
    bound = xp.partition(x, place, axis=-1)[..., place, None].copy()
    is_nan, bound_is_nan = x != x, bound != bound
    if largest:
        chosen = (x > bound) | (is_nan & ~bound_is_nan)
    else:
        chosen = (x < bound) | (bound_is_nan & ~is_nan)
    is_tied = (x == bound) | (is_nan & bound_is_nan)
    room = k - chosen.sum(axis=-1, keepdims=True)
    if is_tied.sum() > room.sum():
        is_tied &= is_tied.cumsum(axis=-1) <= room
    positions = xp.flatnonzero(chosen | is_tied) % x.shape[-1]
    return xp.moveaxis(positions.reshape(*x.shape[:-1], k), -1, axis)


TOP_POSITIONS = define(
    name="top_positions",
    infer=_infer,
    axes=along("axis"),
    kernel=_top_positions,
    scratch=lambda operands, results, **attrs: 24 * operands[0].size,
    cut=Cut(run=1),
    vjp=[None],
)
"""Gives them in the order of their positions. NaN is the largest, and the earlier of a tie wins."""
