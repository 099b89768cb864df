"""Functions that join arrays, and that add or remove slices."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from farhand._array import creation, elementwise, manipulation, statistics
from farhand._array.manipulation import broadcast_to, moveaxis, with_axes
from farhand._array.searching import searchsorted
from farhand._array.sorting import argsort
from farhand._base.conversion import to_array
from farhand._tensor.arguments import as_given
from farhand._tensor.outputs import dtype_of, stored
from farhand._tensor.tensor import Tensor, meeting_place
from farhand.numpy._creation import linspace
from farhand.numpy._operands import (
    axis_in,
    cast,
    check_cast,
    counting,
    filled,
    flat_or_along,
    placed,
    require,
    tensor,
    tensors,
    with_scalars,
)
from farhand.numpy._routing import LeftToNumPy, implements, numpys
from farhand.numpy._shapes import atleast_3d
from farhand_core.dtypes import bool_, int64
from farhand_core.errors import InvalidTypeError, OutOfRangeError
from farhand_core.ops.base.operands import on_axis, resized
from farhand_core.ops.base.promotion import is_integral
from farhand_core.ops.gathers import check_bounds
from farhand_core.ops.manipulation import PAD_MODES

_STATISTICS: dict[str, Any] = {
    "maximum": statistics.max,
    "mean": statistics.mean,
    "median": statistics.median,
    "minimum": statistics.min,
}
_PAD_OPTIONS = {
    **dict.fromkeys(("edge", "empty", "wrap")),
    **dict.fromkeys(_STATISTICS, "stat_length"),
    **dict.fromkeys(("reflect", "symmetric"), "reflect_type"),
    "constant": "constant_values",
    "linear_ramp": "end_values",
}

_FEW_RUNS = 16


def _parts(
    name: str, arrays: Any, dtype: Any = None, casting: Any = "same_kind", out: Any = None
) -> list[Tensor]:
    """Returns what is to be joined, in the dtype that `dtype` or `out` asks for."""
    if not hasattr(arrays, "__getitem__") or isinstance(arrays, dict):
        raise InvalidTypeError(f"{name}: needs a sequence of arrays, not a {type(arrays).__name__}")
    if dtype is not None and out is not None:
        raise InvalidTypeError(f"{name}: takes dtype or out, but not both")
    parts = tensors(*arrays)
    if out is not None:
        dtype = dtype_of(name, out)
    elif dtype is None and casting != "same_kind" and parts:
        dtype = np.result_type(*(x.dtype for x in parts))
    for x in parts if dtype is not None else ():
        check_cast(name, x.dtype, dtype, casting)
    return [cast(x, dtype) for x in parts]


@numpys
def concatenate(
    arrays: Any,
    /,
    axis: int | None = 0,
    out: Any = None,
    *,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> Tensor:
    parts: list[Any] = _parts("concatenate", arrays, dtype, casting, out)
    if axis is None and dtype is None and out is None:
        parts = with_scalars(arrays, parts)
    return stored("concatenate", manipulation.concat(parts, axis), out)


@numpys
def stack(
    arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Tensor:
    parts = _parts("stack", arrays, dtype, casting, out)
    return stored("stack", manipulation.stack(parts, axis), out)


@numpys
def vstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Tensor:
    return manipulation.vstack(_parts("vstack", tup, dtype, casting))


@numpys
def hstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Tensor:
    return manipulation.hstack(_parts("hstack", tup, dtype, casting))


@numpys
def dstack(tup: Any) -> Tensor:
    return manipulation.concat(map(atleast_3d, _parts("dstack", tup)), 2)


@numpys
def column_stack(tup: Any) -> Tensor:
    parts = [with_axes(x, 1) for x in _parts("column_stack", tup)]
    return manipulation.concat([x[:, None] if x.ndim == 1 else x for x in parts], 1)


@numpys
def block(arrays: Any) -> Tensor:
    def leaves(nested: Any, depth: int) -> list[tuple[Any, int]]:
        if isinstance(nested, tuple):
            raise InvalidTypeError("block: arranges lists, and a tuple is neither one nor an array")
        if not isinstance(nested, list):
            return [(nested, depth)]
        require(nested, "block: a list is empty")
        return [leaf for item in nested for leaf in leaves(item, depth + 1)]

    given, depths = zip(*leaves(arrays, 0), strict=True)
    require(len(set(depths)) == 1, "block: the lists differ in depth")
    parts = tensors(*given)
    ndim, remaining = max(depths[0], *(x.ndim for x in parts)), iter(parts)
    return _joined(arrays, depths[0], remaining, ndim) if depths[0] else creation.array(parts[0])


def _joined(nested: Any, depth: int, parts: Iterator[Tensor], ndim: int) -> Tensor:
    """Concatenates the next `parts` as the lists in `nested` are arranged."""
    if not depth:
        return with_axes(next(parts), ndim)
    return manipulation.concat([_joined(item, depth - 1, parts, ndim) for item in nested], -depth)


@numpys
def append(arr: Any, values: Any, axis: int | None = None) -> Tensor:
    return manipulation.concat(tensors(arr, values), axis)


def _positions(name: str, obj: Any, size: int) -> Any:
    """Returns the positions that a slice, a mask or integers name."""
    found = np.arange(*obj.indices(size)) if isinstance(obj, slice) else as_given(obj)
    if found.dtype == bool_:
        require(found.ndim == 1, f"{name}: a mask has one axis, not the shape {found.shape}")
        require(name == "insert" or len(found) == size, f"{name}: the mask needs {size} elements")
        return found.nonzero()[0]
    if found.dtype.kind not in "iu" and (found.size or hasattr(obj, "dtype")):
        raise OutOfRangeError(f"{name}: indices must be integers or booleans, not {found.dtype}")
    return found.astype(int64)


@numpys
def delete(arr: Any, obj: Any, axis: int | None = None) -> Tensor:
    x, axis = flat_or_along(tensor(arr), axis)
    size = x.shape[axis]
    if isinstance(obj, slice) and abs((run := range(size)[obj]).step) == 1:
        start, stop = (min(run[0], run[-1]), max(run[0], run[-1]) + 1) if run else (0, 0)
        return manipulation.concat(
            [x[on_axis(axis, slice(start))], x[on_axis(axis, slice(stop, None))]], axis
        )
    gone = _positions("delete", obj, size)
    if isinstance(gone, Tensor):
        kept = filled(size, True, x, bool_)
        kept[gone] = False
        return x[on_axis(axis, kept)]
    check_bounds(gone, axis, size)
    gone = np.unique(gone % max(size, 1))
    if len(gone) <= _FEW_RUNS:  # copying a few long runs beats looking up each element
        runs = zip([0, *(gone + 1).tolist()], [*gone.tolist(), size], strict=True)
        return manipulation.concat([x[on_axis(axis, slice(*run))] for run in runs], axis)
    places = counting(size - len(gone), x)
    return x[on_axis(axis, places + searchsorted(gone - np.arange(len(gone)), places, "right"))]


@numpys
def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Tensor:
    x, axis = flat_or_along(placed(arr, values), axis)
    size = x.shape[axis]
    places = _positions("insert", obj, size)
    require(places.ndim < 2, f"insert: the indices are a vector, not of shape {places.shape}")
    if not ((places >= -size) & (places <= size)).all():
        raise OutOfRangeError(f"insert: an index is out of bounds for axis {axis} with size {size}")
    new = creation.asarray(values, x.dtype, device=meeting_place(x))
    if places.size == 1:
        at, new = int(places.item()), with_axes(new, x.ndim)
        new = moveaxis(new, 0, axis) if places.ndim == 0 else new
        middle = filled(resized(x.shape, axis, new.shape[axis]), new, x)
        return manipulation.concat(
            [x[on_axis(axis, slice(at))], middle, x[on_axis(axis, slice(at, None))]], axis
        )
    _, places = tensors(x, places + size * (places < 0))
    order = argsort(places)
    olds = counting(size, x)
    result = filled(resized(x.shape, axis, size + len(places)), 0, x)
    result[on_axis(axis, places + argsort(order))] = new
    result[on_axis(axis, olds + searchsorted(places[order], olds, "right"))] = x
    return result


@numpys
def pad(array: Any, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Tensor:
    if callable(mode):
        raise LeftToNumPy
    x = tensor(array)
    require(
        mode in _PAD_OPTIONS, f"pad: the mode is one of {', '.join(_PAD_OPTIONS)}, not {mode!r}"
    )
    require(kwargs.keys() <= {_PAD_OPTIONS[mode]}, f"pad: the mode {mode!r} can't take {[*kwargs]}")
    if isinstance(pad_width, dict):
        named = {axis_in(x, axis): np.broadcast_to(width, 2) for axis, width in pad_width.items()}
        pad_width = [named.get(axis, (0, 0)) for axis in range(x.ndim)]
    if (widths := to_array(pad_width)).dtype.kind != "i" and widths.size:
        raise InvalidTypeError(f"pad: the widths must be integers, not {widths.dtype}")
    if mode == "empty" or mode == "constant":
        return manipulation.pad(x, pad_width, **kwargs)
    if x.size == 0 or (mode in PAD_MODES and kwargs.get("reflect_type") != "odd"):
        return manipulation.pad(x, pad_width, mode if mode in PAD_MODES else "edge")
    require((widths >= 0).all(), f"pad: can't pad by {pad_width}")
    option = kwargs.get(_PAD_OPTIONS[mode] or "", 0 if mode == "linear_ramp" else None)
    options = np.broadcast_to(np.array(option, object), (x.ndim, 2))
    for axis, (before, after) in enumerate(np.broadcast_to(widths, (x.ndim, 2)).tolist()):
        rows = moveaxis(x, axis, 0)
        if mode in PAD_MODES:
            rows = _mirrored_oddly(rows, before, after, int(mode == "reflect"))
        else:
            front = _margin(rows, before, mode, options[axis, 0])
            back = _margin(rows[::-1], after, mode, options[axis, 1])[::-1]
            rows = manipulation.concat([front, rows, back])
        x = moveaxis(rows, 0, axis)
    return x.copy()._as_array()


def _margin(rows: Tensor, width: int, mode: str, option: Any) -> Tensor:
    """Returns the rows that go before `rows`."""
    if mode == "linear_ramp":
        return tensor(linspace(option, rows[0], width, endpoint=False, dtype=rows.dtype))
    require(option is None or option >= 0, f"pad: a stat_length can't be {option}")
    value = _STATISTICS[mode](rows[: None if option is None else round(option)], 0)
    if rows.dtype.kind in "iu" and not is_integral(value.dtype):
        value = elementwise.round(value)
    return broadcast_to(cast(value, rows.dtype), (width, *rows.shape[1:]))


def _mirrored_oddly(rows: Tensor, before: int, after: int, skipped: int) -> Tensor:
    """Mirrors the rows about each end, in value too. `skipped` is 1 to leave the end itself out."""
    period = len(rows) - skipped
    if len(rows) == 1:
        return broadcast_to(rows, (before + 1 + after, *rows.shape[1:]))
    while before or after:
        room = (len(rows) - skipped) // period * period
        ahead, behind = min(before, room), min(after, room)
        front = 2 * rows[0] - rows[skipped : skipped + ahead][::-1]
        back = 2 * rows[-1] - rows[::-1][skipped : skipped + behind]
        rows = manipulation.concat([cast(front, rows.dtype), rows, cast(back, rows.dtype)])
        before, after = before - ahead, after - behind
    return rows


concat = concatenate
row_stack = implements(name="row_stack")(vstack) if hasattr(np, "row_stack") else vstack
