"""Ops that join, repeat, shift and pad tensors. Those that give views are in `views`."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import Any

import numpy as np

from farhand_core.dtypes import Array, DType
from farhand_core.errors import InvalidArgumentError
from farhand_core.memory import recycling
from farhand_core.ops.base import threads
from farhand_core.ops.base.copying import LARGE, copy_into
from farhand_core.ops.base.labels import WHOLE, Labels, Specs, aligned, along
from farhand_core.ops.base.operands import (
    agreed,
    axis_index,
    check_assignable,
    check_integers,
    check_python_ints,
    check_tensor,
    common_dtype,
    on_axis,
    resized,
)
from farhand_core.ops.base.registry import Cut, Namespace, Pullback, define
from farhand_core.ops.gathers import scatter_into_zeros
from farhand_core.specs import TensorSpec

Widths = tuple[tuple[int, int], ...]

PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def _joined_dtype(parts: tuple[Any, ...]) -> DType:
    """Returns the dtype of a join, where a Python scalar counts as a tensor of its own dtype."""
    if not parts:
        raise InvalidArgumentError("needs at least one tensor")
    dtypes = {part.dtype for part in parts}
    if len(dtypes) == 1:
        dtype: DType = dtypes.pop()
        return dtype
    return common_dtype(*(TensorSpec((), dtype) for dtype in dtypes))


def _concat_infer(*parts: TensorSpec, axis: int) -> TensorSpec:
    dtype = _joined_dtype(parts)
    first = parts[0]
    axis = axis_index(axis, first.ndim)
    shape: Any = resized(first.shape, axis, None)
    for part in parts:
        if part.ndim != first.ndim or not (shape := agreed(shape, resized(part.shape, axis, None))):
            raise InvalidArgumentError(
                f"the shapes {first.shape} and {part.shape} may differ only along axis {axis}"
            )
    sizes = [part.shape[axis] for part in parts]
    return TensorSpec(resized(shape, axis, None if None in sizes else sum(sizes)), dtype)


def _concat(xp: Namespace, *parts: Array, axis: int) -> Any:
    dtype = _joined_dtype(parts)
    size = sum([part.size for part in parts])
    if xp is not np or size < LARGE or parts[0].flags.fnc:
        return xp.concatenate(parts, axis=axis, dtype=dtype, casting="unsafe")
    axis %= parts[0].ndim
    edges = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
    out = recycling.empty(resized(parts[0].shape, axis, edges[-1]), dtype)

    def join_rows(rows: slice) -> None:
        np.concatenate([part[rows] for part in parts], axis, out=out[rows], casting="unsafe")

    def place(index: int) -> None:
        copy_into(out[on_axis(axis, slice(edges[index], edges[index + 1]))], parts[index])

    # By rows, narrow parts are woven together in the cache.
    blocks = size // max(LARGE // 4, len(parts) << 12)
    if axis and len(out) >= blocks > 1:
        threads.share_out(join_rows, threads.even_blocks(len(out), blocks))
    elif size // len(parts) >= LARGE // 16:
        threads.share_out(place, range(len(parts)))
    else:
        join_rows(slice(None))
    return out


def _each_part(rule: Any) -> Any:
    """Returns the `vjp` of a join, whose rule is told the `position` of a part."""
    return lambda position, count: Pullback(functools.partial(rule, position=position))


def _concat_vjp(xp: Namespace, g: Any, out: Any, *parts: Any, axis: int, position: int) -> Any:
    start = sum(part.shape[axis] for part in parts[:position])
    return g[on_axis(axis % g.ndim, slice(start, start + parts[position].shape[axis]))]


CONCAT = define(
    name="concat",
    infer=_concat_infer,
    axes=along("axis"),
    kernel=_concat,
    vjp=_each_part(_concat_vjp),
    linear=True,
)


def _stack_infer(*parts: TensorSpec, axis: int) -> TensorSpec:
    dtype = _joined_dtype(parts)
    shape = parts[0].shape
    for part in parts:
        if (both := agreed(shape, part.shape)) is None:
            raise InvalidArgumentError(f"needs equal shapes, not {shape} and {part.shape}")
        shape = both
    axis = axis_index(axis, len(shape) + 1)
    return TensorSpec((*shape[:axis], len(parts), *shape[axis:]), dtype)


def _stack_axes(parts: Specs, results: Specs, *, axis: int) -> Labels:
    term, place = range(parts[0].ndim), axis % results[0].ndim
    return Labels([term] * len(parts), [[*term[:place], WHOLE, *term[place:]]])


def _stack(xp: Namespace, *parts: Any, axis: int) -> Any:
    arrays = tuple(xp.asarray(x, dtype=getattr(x, "dtype", type(x))) for x in parts)
    new_axis = on_axis(axis % (arrays[0].ndim + 1), None)
    return _concat(xp, *[x[new_axis] for x in arrays], axis=axis)


def _stack_vjp(xp: Namespace, g: Any, out: Any, *parts: Any, axis: int, position: int) -> Any:
    return g[on_axis(axis % g.ndim, position)]


STACK = define(
    name="stack",
    infer=_stack_infer,
    axes=_stack_axes,
    kernel=_stack,
    vjp=_each_part(_stack_vjp),
    linear=True,
)


def _roll_infer(x: TensorSpec, *shifts: TensorSpec, axes: tuple[int, ...] | None) -> TensorSpec:
    check_tensor(x)
    check_python_ints(*shifts)
    if len(shifts) != (1 if axes is None else len(axes)):
        raise InvalidArgumentError(f"{len(shifts)} shifts don't match the axes {axes}")
    for axis in axes or ():
        axis_index(axis, x.ndim)
    return x


def _roll(xp: Namespace, x: Array, *shifts: int, axes: tuple[int, ...] | None) -> Any:
    if xp is np and x.size >= LARGE and len(shifts) == 1 and (axes or x.flags.c_contiguous):
        out = np.empty_like(x)
        source, target = (y.swapaxes(0, axes[0]) if axes else y.reshape(-1) for y in (x, out))
        split = -shifts[0] % len(source)
        copy_into(target[: len(source) - split], source[split:])
        copy_into(target[len(source) - split :], source[:split])
        return out
    return xp.roll(x, shifts, axes) if shifts else x.copy()


def _roll_vjp(xp: Namespace, g: Any, out: Any, x: Any, *shifts: int, axes: Any) -> Any:
    return xp.apply_op("roll", g, *(-shift for shift in shifts), axes=axes)


ROLL = define(
    name="roll",
    infer=_roll_infer,
    axes=along("axes"),
    kernel=_roll,
    vjp=lambda position, count: None if position else Pullback(_roll_vjp),
    linear=True,
)


def _tile_infer(x: TensorSpec, *, repetitions: tuple[int, ...]) -> TensorSpec:
    if len(repetitions) < x.ndim or any(count < 0 for count in repetitions):
        raise InvalidArgumentError(f"can't tile the shape {x.shape} {repetitions} times")
    shape = (1,) * (len(repetitions) - x.ndim) + x.shape
    pairs = zip(shape, repetitions, strict=True)
    return TensorSpec([None if size is None else size * count for size, count in pairs], x.dtype)


def _tile_axes(operands: Specs, results: Specs, *, repetitions: tuple[int, ...]) -> Labels:
    ndim = operands[0].ndim
    repeated = [axis for axis, count in enumerate(repetitions) if count != 1]
    return aligned(operands, results, [*range(len(repetitions) - ndim), *repeated])


def _tile(xp: Namespace, x: Any, *, repetitions: tuple[int, ...]) -> Any:
    if xp is not np or np.size(x) * math.prod(repetitions) < LARGE:
        return xp.tile(x, repetitions)
    pairs = list(
        zip(repetitions, (1,) * (len(repetitions) - np.ndim(x)) + np.shape(x), strict=True)
    )
    x = np.asarray(x)
    out = np.empty([count * size for count, size in pairs], x.dtype)
    # Each axis becomes two, one for the repeat and one for the place within it.
    axes = [axis for count, size in pairs for axis in [(count, 1), (size, size)] if axis[0] > 1]
    tiled, single = zip(*axes, strict=True)
    copy_into(out.reshape(tiled), x.reshape(single))
    return out


def _tile_vjp(xp: Namespace, g: Any, out: Any, x: Any, *, repetitions: tuple[int, ...]) -> Any:
    shape = (1,) * (len(repetitions) - x.ndim) + x.shape
    tiles = xp.reshape(g, [size for pair in zip(repetitions, shape, strict=True) for size in pair])
    return xp.reshape(xp.sum(tiles, axis=tuple(range(0, tiles.ndim, 2))), x.shape)


TILE = define(
    name="tile",
    infer=_tile_infer,
    axes=_tile_axes,
    kernel=_tile,
    vjp=[Pullback(_tile_vjp)],
    linear=True,
)


def _repeat_infer(x: TensorSpec, counts: TensorSpec, *, axis: int, total: int) -> TensorSpec:
    axis = axis_index(axis, x.ndim)
    check_integers(counts, "the counts")
    if counts.shape not in ((), (1,), (x.shape[axis],)):
        raise InvalidArgumentError(
            f"counts of shape {counts.shape} don't match an axis of size {x.shape[axis]}"
        )
    return TensorSpec(resized(x.shape, axis, operator.index(total)), x.dtype)


def _repeat(xp: Namespace, x: Array, counts: Any, *, axis: int, total: int) -> Any:
    if type(counts) is int and counts * x.shape[axis] == total and 0 < counts <= total:
        return x.repeat(counts, axis)
    counts = xp.asarray(counts).astype(xp.int64, copy=False)
    # The memory limit was checked against `total`. Summing as floats can't wrap around.
    if xp.broadcast_to(counts, (x.shape[axis],)).sum(dtype=xp.float64) != total:
        raise InvalidArgumentError(f"the counts don't add up to {total}")
    return xp.repeat(x, int(counts) if counts.ndim == 0 else counts, axis=axis)


def _repeat_vjp(
    xp: Namespace, g: Any, out: Any, x: Any, counts: Any, *, axis: int, total: int
) -> Any:
    origins = xp.apply_op("repeat", xp.arange(x.shape[axis]), counts, axis=0, total=total)
    return _summed_by_origin(xp, g, origins, axis % x.ndim, x.shape[axis])


def _summed_by_origin(xp: Namespace, g: Any, origins: Any, axis: int, size: int) -> Any:
    """Adds up the slices of `g` along `axis` that are copies of one slice of the operand."""
    pattern: Any = ("all",) * axis + ("index",)
    return scatter_into_zeros(xp, resized(g.shape, axis, size), g, [origins], pattern)


REPEAT = define(
    name="repeat",
    infer=_repeat_infer,
    axes=lambda operands, results, *, axis, total: aligned(operands[:1], results, [axis]),
    kernel=_repeat,
    scratch=lambda operands, results, **attrs: 8 * operands[1].size,
    cut=Cut(),
    vjp=[Pullback(_repeat_vjp, reads=(1,)), None],
    linear=True,
)


def _pad_infer(x: TensorSpec, fill: TensorSpec, *, widths: Widths, mode: str) -> TensorSpec:
    check_tensor(x)
    check_assignable(fill, (), x.dtype)
    if mode not in PAD_MODES:
        raise InvalidArgumentError(f"the mode is one of {', '.join(PAD_MODES)}, not {mode!r}")
    if len(widths) != x.ndim or any(min(pair) < 0 for pair in widths):
        raise InvalidArgumentError(f"can't pad the shape {x.shape} by {widths}")
    shape = []
    for size, (before, after) in zip(x.shape, widths, strict=True):
        if size == 0 and before + after > 0 and mode != "constant":
            raise InvalidArgumentError(f"the mode {mode!r} can't extend an empty axis")
        shape.append(None if size is None else before + size + after)
    return TensorSpec(shape, x.dtype)


def _pad_axes(operands: Specs, results: Specs, *, widths: Widths, mode: str) -> Labels:
    return aligned(operands[:1], results, [axis for axis, pair in enumerate(widths) if any(pair)])


def _interior(shape: tuple[int, ...], widths: Widths) -> tuple[slice, ...]:
    pairs = zip(shape, widths, strict=True)
    return tuple(slice(before, before + size) for size, (before, _) in pairs)


def _pad(xp: Namespace, x: Array, fill: Any, *, widths: Widths, mode: str) -> Any:
    if mode != "constant" and x.ndim:
        return xp.pad(x, widths, mode=mode)
    shape = [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]
    padded = xp.empty(shape, dtype=x.dtype)
    inside = _interior(x.shape, widths)
    if padded.size < LARGE:
        padded[...] = fill
        padded[inside] = x
        return padded
    copy_into(padded[inside], x)  # first, so that all threads fault the pages in
    for axis, span in enumerate(inside):
        padded[on_axis(axis, slice(span.start))] = fill
        padded[on_axis(axis, slice(span.stop, None))] = fill
    return padded


def _pad_scratch(operands: Specs, results: Specs, *, widths: Widths, mode: str) -> int:
    """NumPy copies what it mirrors or wraps before it writes it."""
    return 0 if mode == "constant" else max(results[0].nbytes - operands[0].nbytes, 0)


def _pad_vjp(
    xp: Namespace, g: Any, out: Any, x: Any, fill: Any, *, widths: Widths, mode: str
) -> Any:
    if mode == "constant":
        return g[_interior(x.shape, widths)]
    for axis, (size, pair) in enumerate(zip(x.shape, widths, strict=True)):
        if any(pair):
            origins = xp.apply_op("pad", xp.arange(size), 0, widths=(pair,), mode=mode)
            g = _summed_by_origin(xp, g, origins, axis, size)
    return g


def _pad_fill_vjp(xp: Namespace, g: Any, out: Any, x: Any, fill: Any, **attrs: Any) -> Any:
    border = xp.apply_op("pad", xp.zeros(x.shape, dtype=xp.bool), True, **attrs)
    return xp.where(border, g, 0)


PAD = define(
    name="pad",
    infer=_pad_infer,
    axes=_pad_axes,
    kernel=_pad,
    scratch=_pad_scratch,
    vjp=[Pullback(_pad_vjp), Pullback(_pad_fill_vjp)],
    linear=True,
)
