"""Moments, positions of extremes and normalisations along a split axis. Only totals move."""

from __future__ import annotations

import math
from typing import Any

from farhand._sharding.algorithms.tiling import (
    beside,
    broadcast_box,
    counting,
    is_cut_along,
    per_tile,
    reshaped,
)
from farhand._sharding.builder import Builder, Piece, Sharded
from farhand._sharding.layouts import Box, whole
from farhand._sharding.movement import scattered, take
from farhand._sharding.planning import algorithm
from farhand_core.dtypes import bool_, int64
from farhand_core.ops import activations
from farhand_core.ops.base.operands import common_dtype
from farhand_core.ops.base.promotion import Axes, accumulator, axes_of, inexact
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.norms import DIRECTION
from farhand_core.ops.reductions import STD, VAR
from farhand_core.ops.searching import ARGMAX, ARGMIN

_HUGE = 2.0**50  # above this, values are scaled down before they are added up


def _widened(x: Any) -> Any:
    return x.astype(accumulator(inexact(x.dtype)))


def _split_axes(x: Sharded, axis: Axes) -> tuple[int, ...]:
    """Returns the axes that an op mixes, or none if it can be left to its labels."""
    axes = axes_of(x.shape, axis)
    return axes if x.spec.size and is_cut_along(x, axes) else ()


@algorithm(VAR, STD)
def variance(
    plan: Builder,
    op: OpDef,
    x: Sharded,
    *,
    axis: Axes = None,
    keepdims: bool = False,
    correction: float = 0.0,
) -> Any:
    """Takes two passes. Merging the tiles' own moments would let in the rounding of their means."""
    if not (axes := _split_axes(x, axis)):
        return NotImplemented
    xp, length = plan.xp, math.prod([x.shape[each] for each in axes])
    mean = xp.sum(x, axis=axes, keepdims=True, dtype=accumulator(inexact(x.dtype))) / length
    centres = beside(x, mean, lambda box: broadcast_box(mean.shape, box))

    def squares(box: Box, piece: Piece) -> Any:
        deviations = _widened(piece) - centres[piece]
        deviations = xp.abs(deviations) if x.dtype.kind == "c" else deviations
        return xp.sum(xp.square(deviations), axis=axes, keepdims=True)

    total = xp.sum(per_tile(x, axes, squares), axis=axes, keepdims=keepdims)
    result = total / (length - correction if length > correction else math.nan)
    spec: Any = op.infer(x.spec)
    return (xp.sqrt(result) if op is STD else result).astype(spec.dtype)


@algorithm(ARGMAX, ARGMIN)
def position(plan: Builder, op: OpDef, x: Sharded, *, axis: int | None, keepdims: bool) -> Any:
    """Of the tiles that have the extreme, or a NaN, the one with the earliest position wins."""
    if not (axes := _split_axes(x, axis)):
        return NotImplemented
    xp = plan.xp

    def champion(box: Box, piece: Piece) -> tuple[Piece, Piece]:
        at = plan.run(op, piece, axis=axis, keepdims=True)
        if len(axes) == 1:
            return xp.take_along_axis(piece, at, axis=axes[0]), at + box[axes[0]][0]
        point = [
            xp.remainder(xp.floor_divide(at, math.prod(piece.shape[n + 1 :])), piece.shape[n])
            for n in axes
        ]
        place: Any = sum([(point[n] + box[n][0]) * math.prod(x.shape[n + 1 :]) for n in axes])
        return xp.gather(piece, *point, pattern=("index",) * x.ndim), place

    found = {piece: champion(box, piece) for box, piece in x}
    values = per_tile(x, axes, lambda _, piece: found[piece][0])
    places = per_tile(x, axes, lambda _, piece: found[piece][1])
    extreme = plan.apply(op.name.removeprefix("arg"), values, axis=axes, keepdims=True)
    wins = xp.equal(values, extreme) | xp.isnan(values)
    return xp.min(xp.where(wins, places, x.spec.size), axis=axes, keepdims=keepdims)


@algorithm(activations.SOFTMAX, activations.LOG_SOFTMAX)
def softmax(plan: Builder, op: OpDef, x: Sharded, *, axis: Axes) -> Any:
    if not (axes := _split_axes(x, axis)):
        return NotImplemented
    xp, wide = plan.xp, _widened(x)
    shifted = wide - xp.max(wide, axis=axes, keepdims=True)
    total = xp.sum(weights := xp.exp(shifted), axis=axes, keepdims=True)
    result = weights / total if op is activations.SOFTMAX else shifted - xp.log(total)
    return result.astype(inexact(x.dtype))


@algorithm(activations.SOFTMAX_PULLBACK)
def softmax_pullback(plan: Builder, op: OpDef, g: Sharded, y: Sharded, *, axis: Axes) -> Any:
    if not (axes := _split_axes(y, axis) or _split_axes(g, axis)):
        return NotImplemented
    xp, wide = plan.xp, _widened(g)
    expected = xp.sum(xp.tail_multiply(wide, y), axis=axes, keepdims=True)
    return xp.tail_multiply(wide - expected, y).astype(inexact(common_dtype(g.spec, y.spec)))


@algorithm(activations.CROSS_ENTROPY)
def cross_entropy(plan: Builder, op: OpDef, logits: Sharded, labels: Any) -> Any:
    if not _split_axes(logits, -1):
        return NotImplemented
    xp, classes = plan.xp, logits.shape[-1]
    if not isinstance(labels, Sharded):
        labels = xp.full(labels, shape=(), dtype=int64)
    # The kernel is shown the extreme labels, so that it raises as on one device.
    extremes = take(xp.stack(xp.min(labels), xp.max(labels), axis=0), whole((2,)), 0)
    trial = plan.run(op, plan.run("full", 0, on=0, shape=(2, classes), dtype=bool_), extremes)
    is_right = xp.equal(reshaped(labels, *labels.shape, 1), counting(plan, classes))
    losses = xp.where(is_right, xp.log_softmax(_widened(logits), axis=(-1,)), 0)
    return xp.after(0 - xp.sum(losses, axis=-1), scattered(trial)).astype(inexact(logits.dtype))


@algorithm(activations.STANDARDIZE, activations.DEVIATION)
def standardize(plan: Builder, op: OpDef, x: Sharded, *, axis: Axes, epsilon: float) -> Any:
    if not (axes := _split_axes(x, axis)):
        return NotImplemented
    xp, wide, length = plan.xp, _widened(x), math.prod([x.shape[each] for each in axes])
    greatest = xp.vector_norm(wide, axis=axes, keepdims=True, ord=math.inf)
    scale = xp.where(xp.isfinite(greatest) & (greatest > _HUGE), greatest, 1)
    scaled = wide / scale
    centred = scaled - xp.mean(scaled, axis=axes, keepdims=True)
    spread = xp.vector_norm(centred, axis=axes, keepdims=True) / math.sqrt(length)
    if op is activations.DEVIATION:
        return xp.hypot(spread * scale, math.sqrt(epsilon)).astype(inexact(x.dtype))
    return (centred / xp.hypot(spread, math.sqrt(epsilon) / scale)).astype(inexact(x.dtype))


@algorithm(activations.STANDARDIZE_PULLBACK)
def standardize_pullback(plan: Builder, op: OpDef, g: Sharded, x: Sharded, **attrs: Any) -> Any:
    if not (axes := _split_axes(x, attrs["axis"]) or _split_axes(g, attrs["axis"])):
        return NotImplemented
    xp, wide = plan.xp, _widened(g)
    y = xp.standardize(_widened(x), **attrs)
    shift, stretch = (
        xp.mean(v, axis=axes, keepdims=True) for v in (wide, xp.chain_multiply(wide, y))
    )
    rest = wide - shift - xp.chain_multiply(stretch, y)
    result = xp.chain_divide(rest, xp.deviation(_widened(x), **attrs))
    return result.astype(inexact(common_dtype(g.spec, x.spec)))


@algorithm(DIRECTION)
def direction(plan: Builder, op: OpDef, x: Sharded, *, axis: Axes) -> Any:
    """Divides by the largest magnitude first, since the length itself may overflow."""
    if not (axes := _split_axes(x, axis)):
        return NotImplemented
    xp, wide = plan.xp, _widened(x)
    peak = xp.vector_norm(wide, axis=axes, keepdims=True, ord=math.inf)
    scaled = wide / xp.where(xp.isfinite(peak) & (peak > 0), peak, 1)
    scaled = xp.where(xp.isinf(peak), xp.sign(wide) * xp.isinf(wide), scaled)
    length = xp.vector_norm(scaled, axis=axes, keepdims=True, ord=2.0)
    return (scaled / xp.maximum(length, 0.5)).astype(inexact(x.dtype))  # zeros stay zeros
