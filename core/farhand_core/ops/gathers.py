"""Indexing with integer arrays and masks: `gather` reads and `scatter` writes.

They take the patterns of `views`, where "index" now stands for a Python int, a tensor of
integers or a mask. A mask covers as many axes as it has.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from farhand_core.dtypes import Array, is_half
from farhand_core.errors import InvalidArgumentError, OutOfRangeError
from farhand_core.ops.base.calculus import widened
from farhand_core.ops.base.labels import SUM, WHOLE, Labels, Specs, Term, from_the_end
from farhand_core.ops.base.operands import (
    axis_index,
    broadcast,
    check_assignable,
    check_integers,
    check_python_ints,
    check_tensor,
    differ,
    resized,
)
from farhand_core.ops.base.registry import Cut, Namespace, Pullback, define
from farhand_core.ops.views import (
    Path,
    Pattern,
    entry_size,
    first_only,
    numpy_key,
    path_operands,
    spec_at,
    takes_operand,
    term_at,
    view_at,
    write_labels,
)
from farhand_core.specs import TensorSpec, actual_spec


def _selected_shape(
    x: TensorSpec, pattern: Pattern, indices: Sequence[TensorSpec]
) -> tuple[int | None, ...]:
    """Returns the shape of `x[key]`. Only a mask's values can tell how much it selects."""
    check_tensor(x)
    if len(indices) != sum(map(takes_operand, pattern)):
        raise InvalidArgumentError(f"{len(indices)} indices don't fit the pattern {pattern}")
    remaining = iter(indices)
    sizes = list(x.shape)
    kept: list[int | None] = []
    index_shapes: list[tuple[int | None, ...]] = []
    place = 0
    for number, entry in enumerate(pattern):
        if entry is None:
            kept.append(1)
        elif entry == "index":
            # The indices' axes go where the indices stand, or in front if something parts them.
            if not index_shapes:
                place = len(kept)
            elif pattern[number - 1] != "index":
                place = 0
            index_shapes.append(_index_shape(next(remaining), sizes, x))
        elif entry != "gap":
            if takes_operand(entry):
                check_python_ints(next(remaining))
            kept.append(entry_size(entry, *_take_axes(sizes, 1, x)))
    try:
        selected = broadcast(*index_shapes)
    except InvalidArgumentError as error:
        raise OutOfRangeError(f"as indices, {error}") from None
    return (*kept[:place], *selected, *kept[place:], *sizes)


def _selected_term(term: Term, pattern: Pattern, indices: Specs, *, by_index: bool) -> Term:
    """Labels `x[key]`, given the term of `x`. The indices' own axes are whole unless `by_index`."""
    remaining, axes = iter(indices), list(term)
    kept: list[Any] = []
    place = ndim = 0
    for number, entry in enumerate(pattern):
        if entry is None:
            kept.append(WHOLE)
        elif entry == "index":
            if "index" not in pattern[:number]:
                place = len(kept)
            elif pattern[number - 1] != "index":
                place = 0
            index = next(remaining)
            is_mask = index.dtype.kind == "b"
            ndim = max(ndim, 1 if is_mask else index.ndim)
            del axes[: index.ndim if is_mask else 1]
        elif entry != "gap":
            if takes_operand(entry):
                next(remaining)
            label = axes.pop(0)
            kept.append(label if entry == "all" else WHOLE)
    selected = from_the_end(ndim) if by_index else [WHOLE] * ndim
    return [*kept[:place], *selected, *kept[place:], *axes]


def _take_axes(sizes: list[int], count: int, x: TensorSpec) -> tuple[int, ...]:
    if count > len(sizes):
        raise OutOfRangeError(f"there are too many indices for the shape {x.shape}")
    return tuple(sizes.pop(0) for _ in range(count))


def _index_shape(index: TensorSpec, sizes: list[int], x: TensorSpec) -> tuple[int | None, ...]:
    """Takes the axes that `index` covers off `sizes`, and returns the shape of what it selects."""
    if index.dtype.kind in "iu":
        _take_axes(sizes, 1, x)
        return index.shape
    if index.dtype.kind != "b":
        raise OutOfRangeError(f"indices must be integers or booleans, not {index.dtype}")
    covered = _take_axes(sizes, index.ndim, x)
    # NumPy lets an axis of size 0 in a mask stand for any size.
    if any(
        size != 0 and differ(size, wanted)
        for size, wanted in zip(index.shape, covered, strict=True)
    ):
        raise OutOfRangeError(f"a mask of shape {index.shape} doesn't match the sizes {covered}")
    return (0 if 0 in index.shape else None,)


def _key(xp: Namespace, x: Array, pattern: Pattern, indices: Sequence[Any]) -> tuple[Any, ...]:
    """Returns the key for `x`, having checked its bounds if `xp` won't: CuPy wraps around."""
    key = numpy_key(pattern, indices)
    if xp is not np:
        axis = 0
        for entry in key:
            kind = entry.dtype.kind if hasattr(entry, "dtype") else None
            if kind in ("i", "u"):
                check_bounds(entry, axis, x.shape[axis])
            if entry is not None and entry is not ... and not isinstance(entry, bool):
                axis += entry.ndim if kind == "b" else 1
    return key


def check_bounds(indices: Array, axis: int, size: int | None) -> None:
    if indices.size:
        checked_position(int(indices.min()), axis, size)
        checked_position(int(indices.max()), axis, size)


def checked_position(position: int, axis: int, size: int | None) -> int:
    """Returns `position` counted from the front, unless the axis's size is unknown."""
    if size is None:
        return position
    if not -size <= position < size:
        raise OutOfRangeError(f"index {position} is out of bounds for axis {axis} with size {size}")
    return position % size


def _gather(xp: Namespace, x: Array, *indices: Any, pattern: Pattern) -> Array:
    key = indices if xp is np and pattern == ("index",) else _key(xp, x, pattern, indices)
    is_take = xp is np and _is_take(x, pattern, indices)
    selected: Array = x.take(indices[0], pattern.index("index")) if is_take else x[key]
    return selected


def _is_take(x: Array, pattern: Pattern, indices: Sequence[Any]) -> bool:
    """Tells whether NumPy's `take` does the job. It is quicker, unless it has to copy `x`."""
    return (
        len(indices) == 1
        and type(indices[0]) is np.ndarray
        and indices[0].dtype.kind == "i"
        and x.size > 0
        and x.flags.c_contiguous
        and {*pattern} <= {"all", "index"}
    )


def _index_scratch(operands: Specs, results: Specs, **attrs: Any) -> int:
    """Indices may be cast to 64 bits, and masks become indices unless there is just the one."""
    x, *indices = operands
    if len(indices) == 1 and indices[0].dtype.kind == "b" and indices[0].ndim == x.ndim:
        return 0
    return sum(
        8 * index.size * (index.ndim if index.dtype.kind == "b" else index.dtype.itemsize < 8)
        for index in indices
    )


def _selected_bytes(xp: Namespace, x: Array, *indices: Any, pattern: Pattern) -> int:
    specs = list(map(actual_spec, (x, *indices)))
    masks = [y for y, spec in zip(indices, specs[1:], strict=True) if spec.dtype.kind == "b"]
    count = max(int(xp.count_nonzero(xp.asarray(mask))) for mask in masks)
    shape = _selected_shape(specs[0], pattern, specs[1:])
    return math.prod(count if size is None else size for size in shape) * x.itemsize


def _gather_axes(operands: Specs, results: Specs, *, pattern: Pattern) -> Labels:
    x, *indices = operands
    by_index = all(index.dtype.kind != "b" for index in indices)
    terms = [from_the_end(index.ndim) for index in indices if by_index]
    selected = _selected_term(range(x.ndim), pattern, indices, by_index=by_index)
    return Labels([range(x.ndim), *terms], [selected])


def _gather_vjp(xp: Namespace, g: Any, out: Any, x: Any, *indices: Any, pattern: Pattern) -> Any:
    return scatter_into_zeros(xp, x.shape, g, indices, pattern)


def scatter_into_zeros(
    xp: Namespace, shape: tuple[int, ...], g: Any, indices: Sequence[Any], pattern: Pattern
) -> Any:
    """Returns the gradient of a tensor of `shape`, given that of what was gathered from it."""
    g = widened(xp, g)
    zeros = xp.zeros(shape, dtype=g.dtype)
    return xp.apply_op("scatter", zeros, g, *indices, path=(), pattern=pattern, accumulate=True)


GATHER = define(
    name="gather",
    infer=lambda x, *indices, pattern: TensorSpec(_selected_shape(x, pattern, indices), x.dtype),
    axes=_gather_axes,
    kernel=_gather,
    result_bytes=_selected_bytes,
    scratch=_index_scratch,
    cut=Cut(rereads=False),
    vjp=first_only(_gather_vjp),
    linear=True,
)


def _scatter_infer(
    x: TensorSpec,
    value: TensorSpec,
    *operands: TensorSpec,
    path: Path,
    pattern: Pattern,
    accumulate: bool,
) -> TensorSpec:
    split = path_operands(path)
    target = spec_at(path, x, operands[:split])
    check_assignable(value, _selected_shape(target, pattern, operands[split:]), target.dtype)
    return x


def _scatter_axes(
    operands: Specs, results: Specs, *, path: Path, pattern: Pattern, accumulate: bool
) -> Labels:
    x, value, *rest = operands
    split = path_operands(path)
    target = term_at(path, x, rest[:split])
    return write_labels(x, value, _selected_term(target, pattern, rest[split:], by_index=False))


def _scatter_in_place(
    xp: Namespace,
    x: Array,
    value: Any,
    *operands: Any,
    path: Path,
    pattern: Pattern,
    accumulate: bool,
) -> Array:
    split = path_operands(path)
    target = view_at(xp, path, x, operands[:split])
    key = _key(xp, target, pattern, operands[split:])
    value = xp.asarray(value, dtype=target.dtype)
    while value.ndim and value.shape[0] == 1:
        value = value[0, ...]
    if accumulate and not _only_masks(operands[split:]):
        xp.add.at(target, key, value)
    elif accumulate:
        target[key] += value
    else:
        target[key] = value
    return x


def _scatter_scratch(operands: Specs, results: Specs, *, accumulate: bool, **attrs: Any) -> int:
    x, value, *rest = operands
    cast = 0 if value.dtype == x.dtype else value.size * x.dtype.itemsize
    selected = x.nbytes if accumulate and all(i.weak or i.dtype.kind == "b" for i in rest) else 0
    return cast + selected + _index_scratch([x, *rest], results)


def _only_masks(indices: Sequence[Any]) -> bool:
    """Tells whether `indices` are sure to select no element twice."""
    return all(isinstance(index, int) or index.dtype.kind == "b" for index in indices)


def _scatter_vjp(position: int, count: int) -> Pullback | None:
    def kept(xp: Namespace, g: Any, out: Any, x: Any, value: Any, *rest: Any, **attrs: Any) -> Any:
        return g if attrs["accumulate"] else xp.apply_op("scatter", g, 0, *rest, **attrs)

    def written(
        xp: Namespace, g: Any, out: Any, x: Any, value: Any, *rest: Any, **attrs: Any
    ) -> Any:
        return xp.apply_op("unscatter", g, *rest, shape=value.shape, **attrs)

    return Pullback((kept, written)[position], tuple(range(2, count))) if position < 2 else None


# `scatter(x, value, *positions, *indices)` writes `value` at the indices, within the part of `x`
# that `path` and its positions lead to. Where indices repeat the last write stays, unless
# `accumulate` is set, which adds each value to what is there.
SCATTER = define(
    name="scatter",
    infer=_scatter_infer,
    axes=_scatter_axes,
    kernel=lambda xp, x, *rest, **attrs: _scatter_in_place(xp, x.copy(order="C"), *rest, **attrs),
    scratch=_scatter_scratch,
    in_place=_scatter_in_place,
    vjp=_scatter_vjp,
    linear=True,
)


def _unscatter_infer(
    g: TensorSpec, *operands: TensorSpec, shape: tuple[int, ...], **attrs: Any
) -> TensorSpec:
    value = TensorSpec(shape, spec_at(attrs["path"], g, operands).dtype)
    _scatter_infer(g, value, *operands, **attrs)
    return value


def _unscatter_axes(operands: Specs, results: Specs, *, shape: Any, **attrs: Any) -> Labels:
    g, *rest = operands
    scatter = SCATTER.axis_labels([g, *results, *rest], attrs)
    assert scatter
    return Labels(scatter.operands[:1], scatter.operands[1:2], SUM)


def _unscatter(
    xp: Namespace,
    g: Array,
    *operands: Any,
    shape: tuple[int, ...],
    path: Path,
    pattern: Pattern,
    accumulate: bool,
) -> Array:
    split = path_operands(path)
    source = view_at(xp, path, g, operands[:split])
    key = _key(xp, source, pattern, operands[split:])
    selected = xp.asarray(source[key])
    if not accumulate and not _only_masks(operands[split:]):
        order = xp.arange(selected.size).reshape(selected.shape)
        last_writer = xp.empty(source.shape, dtype=order.dtype)
        last_writer[key] = order
        selected = xp.where(last_writer[key] == order, selected, xp.zeros((), dtype=source.dtype))
    padded = ((1,) * selected.ndim + shape)[len(shape) :]
    stretched = tuple(axis for axis, size in enumerate(padded) if size == 1)
    wide = xp.float32 if is_half(source.dtype) else source.dtype
    total: Array = xp.asarray(selected.sum(axis=stretched, dtype=wide), dtype=source.dtype)
    return total.reshape(shape)


def _unscatter_scratch(
    operands: Specs, results: Specs, *, path: Path, pattern: Pattern, accumulate: bool, **_: Any
) -> int:
    g, *rest = operands
    split = path_operands(path)
    source = spec_at(path, g, rest[:split])
    shape = _selected_shape(source, pattern, rest[split:])
    selected = source.size if None in shape else TensorSpec(shape, g.dtype).size
    writers = 0 if accumulate else 8 * source.size + 17 * selected
    return 2 * selected * g.dtype.itemsize + writers + _index_scratch(operands, results)


def _unscatter_vjp(
    xp: Namespace, g: Any, out: Any, x: Any, *operands: Any, shape: tuple[int, ...], **attrs: Any
) -> Any:
    return xp.apply_op("scatter", xp.zeros(x.shape, dtype=x.dtype), g, *operands, **attrs)


# The gradient of the value that a `scatter` wrote. A gather and a sum would do, but with a mask
# the shape between the two is unknown, and a backward pass must not wait to learn it.
UNSCATTER = define(
    name="unscatter",
    infer=_unscatter_infer,
    axes=_unscatter_axes,
    kernel=_unscatter,
    scratch=_unscatter_scratch,
    vjp=first_only(_unscatter_vjp),
    linear=True,
)


def _along_infer(x: TensorSpec, indices: TensorSpec, *, axis: int) -> TensorSpec:
    axis = axis_index(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise InvalidArgumentError(
            f"indices of shape {indices.shape} need as many axes as the shape {x.shape}"
        )
    try:
        check_integers(indices, "indices")
        shape = broadcast(resized(x.shape, axis, 1), indices.shape)
    except (TypeError, ValueError) as error:
        raise OutOfRangeError(str(error)) from None
    return TensorSpec(shape, x.dtype)


def _along_axes(operands: Specs, results: Specs, *, axis: int) -> Labels:
    term = from_the_end(results[0].ndim)
    return Labels([[WHOLE if label == term[axis] else label for label in term], term], [term])


def _take_along_axis(xp: Namespace, x: Array, indices: Array, *, axis: int) -> Any:
    if xp is not np:
        check_bounds(indices, axis, x.shape[axis])
    return xp.take_along_axis(x, indices, axis)


def _along_vjp(xp: Namespace, g: Any, out: Any, x: Any, indices: Any, *, axis: int) -> Any:
    key = [
        indices
        if other == axis % x.ndim
        else xp.reshape(xp.arange(size), (size,) + (1,) * (x.ndim - other - 1))
        for other, size in enumerate(x.shape)
    ]
    return scatter_into_zeros(xp, x.shape, g, key, ("index",) * x.ndim)


TAKE_ALONG_AXIS = define(
    name="take_along_axis",
    infer=_along_infer,
    axes=_along_axes,
    kernel=_take_along_axis,
    scratch=_index_scratch,
    cut=Cut(rereads=False),
    vjp=first_only(_along_vjp),
    linear=True,
)
