"""Ops that find, choose and count elements."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from farhand_core.dtypes import Array, bool_, float64, int64, is_bfloat16
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.base import threads
from farhand_core.ops.base.broadcasting import Loop, blockwise, with_out
from farhand_core.ops.base.copying import LARGE
from farhand_core.ops.base.labels import (
    SUM,
    Labels,
    Specs,
    Unlabelled,
    reduced,
    subscripts,
)
from farhand_core.ops.base.operands import (
    agreed,
    axis_index,
    axis_indices,
    broadcast,
    check_castable,
    check_integers,
    common_dtype,
)
from farhand_core.ops.base.promotion import accumulator
from farhand_core.ops.base.registry import Cut, Namespace, OpDef, Pullback, define
from farhand_core.specs import TensorSpec

_MIN_MASKED = 1024
"""Elements from which `where` with a zero is quicker as a product."""

_SHORT_ROW_BYTES = 64
"""Up to this length, NumPy's `argmin` spends longer on reaching each row than on searching it."""

_MIN_ROWS = 256


def comparable(xp: Namespace, x: Any) -> Array:
    """Returns `x` in a dtype that NumPy can order, which it can't always do for bfloat16."""
    array: Array = xp.asarray(x)
    return array.astype(xp.float32) if is_bfloat16(array.dtype) else array


def _counts_spec(x: TensorSpec, axes: tuple[int, ...] | None, keepdims: bool) -> TensorSpec:
    reduced = range(x.ndim) if axes is None else axis_indices(axes, x.ndim)
    sizes = list(enumerate(x.shape))
    if keepdims:
        return TensorSpec([1 if axis in reduced else size for axis, size in sizes], int64)
    return TensorSpec([size for axis, size in sizes if axis not in reduced], int64)


def _position_of_extreme(name: str) -> OpDef:
    def infer(x: TensorSpec, *, axis: int | None, keepdims: bool) -> TensorSpec:
        if 0 in (x.shape if axis is None else [x.shape[axis_index(axis, x.ndim)]]):
            raise InvalidArgumentError(f"the shape {x.shape} leaves nothing to choose from")
        return _counts_spec(x, None if axis is None else (axis,), keepdims)

    def axes(operands: Specs, results: Specs, *, axis: int | None, keepdims: bool) -> Labels:
        return reduced(operands[0], results[0], axis, None)

    def kernel(xp: Namespace, x: Array, *, axis: int | None, keepdims: bool) -> Any:
        if xp is np and type(x) is np.ndarray and x.size >= 8 * _MIN_ROWS:
            if x.size >= LARGE and (axis is None or x.ndim == 1):
                return np.full((1,) * x.ndim if keepdims else (), _in_whole(x, name))
            if axis is not None and (found := _across_rows(x, name, axis % x.ndim)) is not None:
                return np.expand_dims(found, axis) if keepdims else found
        return getattr(comparable(xp, x), name)(axis=axis, keepdims=keepdims)

    def scratch(operands: Specs, results: Specs, *, axis: int | None, keepdims: bool) -> int:
        """NumPy copies what it searches, unless that lies in order."""
        (x,) = operands
        size = math.prod(n or 0 for n in x.shape[1:]) if axis is None or x.ndim == 1 else x.size
        return size * (x.dtype.itemsize + 2 + 6 * is_bfloat16(x.dtype))

    return define(
        name=name, infer=infer, axes=axes, kernel=kernel, scratch=scratch, cut=Cut(), vjp=[None]
    )


def _in_whole(x: Array, name: str) -> int:
    """Returns the flat position of the extreme, which is the extreme of those of the blocks."""

    def search(rows: slice) -> tuple[int, Any]:
        block = comparable(np, x[rows]).reshape(-1)
        position = getattr(block, name)()
        return rows.start * (x.size // len(x)) + int(position), block[position]

    blocks = threads.even_blocks(len(x), 2 * x.size // LARGE)
    positions, values = zip(*threads.share_out(search, blocks), strict=True)
    return int(positions[getattr(np.array(values), name)()])


def _across_rows(x: Array, name: str, axis: int) -> Any:
    """Searches all rows at once by comparing them with their extremes, unless that is slower."""
    length, x = x.shape[axis], comparable(np, x)
    if x.dtype.kind == "c" or x.size < _MIN_ROWS // 4 * length:
        return None
    rows = np.moveaxis(x, axis, 0)
    if length * x.itemsize <= _SHORT_ROW_BYTES:
        rows = np.ascontiguousarray(rows)
    elif abs(x.strides[axis]) < _MIN_ROWS:
        return None
    extremes = getattr(rows, name.removeprefix("arg"))(axis=0)
    if x.dtype.kind == "f" and np.isnan(extremes).any():
        return None
    hits = rows == extremes
    if length > 255:
        return hits.argmax(axis=0)
    countdown = np.arange(length, 0, -1, dtype=np.uint8).reshape(-1, *(1,) * extremes.ndim)
    return np.subtract(length, (hits.view(np.uint8) * countdown).max(axis=0), dtype=int64)


ARGMAX = _position_of_extreme("argmax")
ARGMIN = _position_of_extreme("argmin")


def _count_nonzero(xp: Namespace, x: Array, *, axes: tuple[int, ...] | None, keepdims: bool) -> Any:
    if axes is None and not keepdims:
        return xp.count_nonzero(comparable(xp, x))
    return (xp.asarray(x) != 0).sum(axis=axes, dtype=int64, keepdims=keepdims)


def _count_scratch(operands: Specs, results: Specs, *, axes: Any, keepdims: bool) -> int:
    (x,) = operands
    return x.size * (4 if is_bfloat16(x.dtype) else axes is not None or keepdims)


COUNT_NONZERO = define(
    name="count_nonzero",
    infer=lambda x, *, axes, keepdims: _counts_spec(x, axes, keepdims),
    axes=lambda operands, results, *, axes, keepdims: reduced(operands[0], results[0], axes, SUM),
    kernel=_count_nonzero,
    scratch=_count_scratch,
    cut=Cut(),
    vjp=[None],
)


def _nonzero_infer(x: TensorSpec) -> tuple[TensorSpec, ...]:
    if x.ndim == 0:
        raise InvalidArgumentError("needs at least one axis, but the shape is ()")
    return (TensorSpec((None,), int64),) * x.ndim


NONZERO = define(
    name="nonzero",
    infer=_nonzero_infer,
    axes=Unlabelled("it gives positions in the whole, and its values decide how many"),
    kernel=lambda xp, x: comparable(xp, x).nonzero(),
    result_bytes=lambda xp, x: 8 * x.ndim * int(xp.count_nonzero(comparable(xp, x))),
    vjp=[None],
)


def _searchsorted_infer(
    x: TensorSpec, values: TensorSpec, sorter: TensorSpec | None = None, *, side: str
) -> TensorSpec:
    if side not in ("left", "right"):
        raise InvalidArgumentError(f"the side is 'left' or 'right', not {side!r}")
    if x.ndim != 1:
        raise InvalidArgumentError(f"searches a tensor with one axis, not the shape {x.shape}")
    if sorter is not None:
        check_integers(sorter, "the sorter")
        if agreed(sorter.shape, x.shape) is None:
            raise InvalidArgumentError(f"a sorter of shape {sorter.shape} can't sort {x.shape}")
    return TensorSpec(values.shape, int64)


def _searchsorted(
    xp: Namespace, x: Array, values: Any, sorter: Array | None = None, *, side: str
) -> Any:
    order = None if sorter is None else sorter.astype(int64, copy=False)
    return xp.searchsorted(comparable(xp, x), comparable(xp, values), side=side, sorter=order)


def _searchsorted_scratch(operands: Specs, results: Specs, *, side: str) -> int:
    """Both are copied if they have gaps or need a cast, but a sorted line seldom has gaps."""
    x, values, *sorter = operands
    dtype = np.result_type(accumulator(x.dtype), accumulator(values.dtype))
    order = sum(8 * each.size for each in sorter if each.dtype != int64)
    return (x.size * (x.dtype != dtype) + values.size) * dtype.itemsize + order


SEARCHSORTED = define(
    name="searchsorted",
    infer=_searchsorted_infer,
    axes=subscripts("_,...->..."),
    kernel=_searchsorted,
    scratch=_searchsorted_scratch,
    cut=Cut(rereads=False),
    vjp=[None, None, None],
)


def _where_infer(condition: TensorSpec, x1: TensorSpec, x2: TensorSpec) -> TensorSpec:
    return TensorSpec(broadcast(condition.shape, x1.shape, x2.shape), common_dtype(x1, x2))


def _where(xp: Namespace, condition: TensorSpec, x1: TensorSpec, x2: TensorSpec) -> Loop:
    result = _where_infer(condition, x1, x2)
    dtype = result.dtype

    @with_out
    def choose(condition: Any, x1: Any, x2: Any) -> Any:
        # Left to itself, NumPy's `where` wraps around a Python int that doesn't fit.
        return xp.where(xp.asarray(condition, bool_), xp.asarray(x1, dtype), xp.asarray(x2, dtype))

    kept = x1 if x2.weak is int else x2 if x1.weak is int else None
    if xp is not np or kept is not result or dtype.itemsize > 8 or result.size < _MIN_MASKED:
        return choose
    bits = np.dtype(f"u{dtype.itemsize}")

    # With a mask that the processor can't predict, as in the gradient of ReLU, NumPy's `where`
    # takes ten times as long as a product. That of the bits is exact even for NaN.
    def choose_or_zero(condition: Any, first: Any, second: Any, out: Any = None) -> Any:
        keeps_first = type(second) is int
        values, other = (first, second) if keeps_first else (second, first)
        if other != 0:
            return choose(condition, first, second, out=out)
        mask = np.asarray(condition, bool_)
        out = np.empty(values.shape, dtype) if out is None else out
        np.multiply(values.view(bits), mask if keeps_first else ~mask, out=out.view(bits))
        return out

    return choose_or_zero


WHERE = blockwise(
    "where",
    _where_infer,
    _where,
    vjp=[
        None,
        Pullback(lambda xp, g, out, condition, x1, x2: xp.where(condition, g, 0), reads=(0,)),
        Pullback(lambda xp, g, out, condition, x1, x2: xp.where(condition, 0, g), reads=(0,)),
    ],
    linear=True,
)


def _bincount_infer(x: TensorSpec, weights: TensorSpec | None = None, *, length: int) -> TensorSpec:
    if x.dtype != bool_:
        check_integers(x, "the values")
    if x.ndim != 1:
        raise InvalidArgumentError(f"counts a tensor with one axis, not the shape {x.shape}")
    if weights is not None:
        check_castable(weights.dtype, float64)
        if agreed(weights.shape, x.shape) is None:
            raise InvalidArgumentError(f"weights of shape {weights.shape} don't match {x.shape}")
    return TensorSpec((operator.index(length),), int64 if weights is None else float64)


def _bincount(xp: Namespace, x: Array, weights: Array | None = None, *, length: int) -> Any:
    if x.size == 0:
        return xp.zeros(length, dtype=int64 if weights is None else float64)
    # The memory limit was checked against `length`, and NumPy would grow the result past it.
    if int(x.max()) >= length:
        raise InvalidArgumentError(f"the value {x.max()} is past the last of {length} bins")
    weights = None if weights is None else weights.astype(float64, copy=False)
    return xp.bincount(x.astype(int64, copy=False), weights, minlength=length)


def _bincount_vjp(xp: Namespace, g: Any, out: Any, x: Any, weights: Any, *, length: int) -> Any:
    return g[xp.astype(x, int64, copy=False)]


BINCOUNT = define(
    name="bincount",
    infer=_bincount_infer,
    axes=subscripts("n,n->_", SUM),
    kernel=_bincount,
    scratch=lambda operands, results, *, length: 8 * sum(x.size for x in operands),
    cut=Cut(),
    vjp=lambda position, count: Pullback(_bincount_vjp, reads=(0,)) if position else None,
    linear=True,
)
