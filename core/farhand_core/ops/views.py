"""Ops whose result is a view of their operand, and `assign`, which writes through a chain of them.

A view op takes a tensor and then any number of positions. A chain of view ops is a *path*: for
each step, the op's name, its attributes as pairs, and how many of the positions it takes.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from farhand_core.dtypes import Array, complex64, float32, float64
from farhand_core.errors import InvalidArgumentError, InvalidTypeError, OutOfRangeError
from farhand_core.memory import recycling
from farhand_core.ops.base.copying import LARGE, copy_into
from farhand_core.ops.base.labels import WHOLE, Labels, Specs, Term, Unlabelled, pointwise
from farhand_core.ops.base.operands import check_assignable, check_python_ints, check_tensor
from farhand_core.ops.base.registry import Namespace, OpDef, Pullback, define, lookup
from farhand_core.ops.matrices import DIAGONAL
from farhand_core.specs import SCALAR_SPECS, TensorSpec

Pattern: TypeAlias = tuple[Literal["all", "index", "gap"] | tuple[Any, ...] | None, ...]
"""A basic index without its positions, which travel as operands so that a loop reuses one op.

"all" keeps an axis, `None` adds one, "index" takes an operand and drops an axis, and
`(count, step)` takes an operand as the start of a slice. Axes left over at the end are kept.
`(start, stop, step)` takes no operand: it slices an axis whose size a trace doesn't know.
"gap" is an ellipsis that stands for no axes, which matters only between index arrays.
"""

Path: TypeAlias = tuple[tuple[str, tuple[tuple[str, Any], ...], int], ...]

_ROW: Pattern = ("index",)
TO_A_ROW: Path = (("select", (("pattern", _ROW),), 1),)  # as in each step of a traced loop

_FIXED_ENTRIES = {"all": slice(None), "gap": ..., None: None}


def takes_operand(entry: Any) -> bool:
    return entry == "index" or (isinstance(entry, tuple) and len(entry) == 2)


def entry_size(entry: Any, size: int | None) -> int | None:
    """Returns how much of an axis a pattern's "all" or slice keeps."""
    if entry == "all":
        return size
    if not takes_operand(entry):
        start, stop, step = entry
        taken = range(size or 0)[start:stop:step]
        return None if size is None else len(taken)
    count, step = map(operator.index, entry)
    if step == 0 or (count > 0 and size is not None and (count - 1) * abs(step) >= size):
        raise OutOfRangeError(f"{count} steps of {step} don't fit an axis of size {size}")
    return count


def numpy_key(pattern: Pattern, operands: Sequence[Any]) -> tuple[Any, ...]:
    """Puts a pattern and its operands back together."""
    remaining = iter(operands)
    key: list[Any] = []
    for entry in pattern:
        if entry == "index":
            key.append(next(remaining))
        elif isinstance(entry, tuple) and len(entry) == 3:
            key.append(slice(*entry))
        elif isinstance(entry, tuple):
            count, step = entry
            start = next(remaining)
            stop = start + count * step
            key.append(slice(start, stop if stop >= 0 else None, step))
        else:
            key.append(_FIXED_ENTRIES[entry])
    return tuple(key)


def _getitem_infer(
    x: TensorSpec, *positions: TensorSpec, pattern: Pattern, copy: bool
) -> TensorSpec:
    check_tensor(x)
    check_python_ints(*positions)
    if "gap" in pattern or len(positions) != sum(map(takes_operand, pattern)):
        raise InvalidArgumentError(f"{len(positions)} positions don't fit the pattern {pattern}")
    indexed = sum(entry is not None for entry in pattern)
    if indexed > x.ndim:
        raise OutOfRangeError(f"{indexed} indices are too many for the shape {x.shape}")
    sizes = iter(x.shape)
    shape: list[int | None] = []
    for entry in pattern:
        if entry is None:
            shape.append(1)
        elif entry == "index":
            next(sizes)
        else:
            shape.append(entry_size(entry, next(sizes)))
    return TensorSpec((*shape, *sizes), x.dtype)


def _getitem_axes(operands: Specs, results: Specs, *, pattern: Pattern, **attrs: Any) -> Labels:
    axes = iter(range(operands[0].ndim))
    kept: list[int | None] = []
    for entry in pattern:
        axis = WHOLE if entry is None else next(axes)
        if entry != "index":
            kept.append(axis if entry == "all" else WHOLE)
    return Labels([range(operands[0].ndim)], [[*kept, *axes]])


@functools.lru_cache(maxsize=1024)
def _view_key(pattern: Pattern, positions: tuple[int, ...]) -> tuple[Any, ...]:
    return (*numpy_key(pattern, positions), ...)


def _getitem(xp: Namespace, x: Array, *positions: int, pattern: Pattern, copy: bool) -> Array:
    view: Array = x[_view_key(pattern, positions)]
    return view.copy() if copy else view


def _into_zeros(name: str, **fixed: Any) -> Any:
    """Returns the reverse rule of a view op: it writes the gradient through that view of zeros."""

    def rule(xp: Namespace, g: Any, out: Any, x: Any, *positions: Any, **attrs: Any) -> Any:
        path = ((name, tuple((attrs | fixed).items()), len(positions)),)
        return xp.apply_op("assign", xp.zeros(x.shape, dtype=g.dtype), g, *positions, path=path)

    return rule


_GETITEM_VJP = Pullback(_into_zeros("getitem", copy=False))

GETITEM = define(
    name="getitem",
    infer=_getitem_infer,
    axes=_getitem_axes,
    kernel=_getitem,
    aliases=True,
    vjp=lambda position, count: None if position else _GETITEM_VJP,
    linear=True,
)


def _select_infer(x: TensorSpec, *positions: TensorSpec, pattern: Pattern) -> TensorSpec:
    for position in positions:
        if position.shape != () or position.dtype.kind not in "iu":
            raise InvalidTypeError(f"a position is one integer, not a {position}")
    return _getitem_infer(x, *[SCALAR_SPECS[int]] * len(positions), pattern=pattern, copy=False)


def _select(xp: Namespace, x: Array, *positions: Any, pattern: Pattern) -> Array:
    if pattern == _ROW:
        return x[int(positions[0]), ...]
    return _getitem(xp, x, *map(int, positions), pattern=pattern, copy=False)


def first_only(rule: Any) -> Any:
    """Returns the `vjp` of an op that varies with its first operand, and reads the others."""
    return lambda position, count: None if position else Pullback(rule, tuple(range(1, count)))


# Like `getitem`, but a position may be a 0-d tensor. Those stand for NumPy's scalars, such as the
# result of `argmax`, and indexing with a scalar gives a view.
SELECT = define(
    name="select",
    infer=_select_infer,
    axes=_getitem_axes,
    kernel=_select,
    aliases=True,
    vjp=first_only(_into_zeros("select")),
    linear=True,
)


def _permute_infer(x: TensorSpec, *, axes: tuple[int, ...]) -> TensorSpec:
    check_tensor(x)
    if sorted(axes) != list(range(x.ndim)):
        raise InvalidArgumentError(f"{axes} is not an order of the axes of the shape {x.shape}")
    return TensorSpec([x.shape[axis] for axis in axes], x.dtype)


def _permute_vjp(xp: Namespace, g: Any, out: Any, x: Any, *, axes: tuple[int, ...]) -> Any:
    return xp.permute_dims(g, tuple(axes.index(axis) for axis in range(len(axes))))


PERMUTE_DIMS = define(
    name="permute_dims",
    infer=_permute_infer,
    axes=lambda operands, results, *, axes: Labels([range(len(axes))], [axes]),
    kernel=lambda xp, x, *, axes: x.transpose(axes),
    aliases=True,
    vjp=[Pullback(_permute_vjp)],
    linear=True,
)


def _filled_in(shape: tuple[Any, ...], old: tuple[Any, ...]) -> tuple[Any, ...]:
    """Replaces each `None`, which `x.shape[0]` is in some traces, with that axis's old size."""
    return tuple(old[axis] if size is None else size for axis, size in enumerate(shape))


def _reshape(xp: Namespace, x: Array, *, shape: tuple[Any, ...]) -> Array:
    shape = _filled_in(shape, x.shape) if None in shape else shape
    if x.size < LARGE or xp is not np:
        return x.reshape(shape)
    try:
        return x.reshape(shape, copy=False)
    except ValueError:
        out = recycling.empty(np.broadcast_to(0, x.size).reshape(shape).shape, x.dtype)
        copy_into(out.reshape(x.shape), x)
        return out


def _reshape_unknown(x: TensorSpec, shape: tuple[Any, ...]) -> TensorSpec:
    if shape.count(-1) > 1:
        raise InvalidArgumentError(f"the shape {shape} has more than one -1")
    # If every unknown size carries over, the known ones decide what -1 stands for.
    given = math.prod(size for size in shape if size not in (None, -1))
    known = math.prod(size for size in x.shape if size is not None)
    decided = shape.count(None) == x.shape.count(None) and given > 0 and known % given == 0
    missing = known // given if decided else None
    return TensorSpec([missing if size == -1 else size for size in shape], x.dtype)


def _reshape_infer(x: TensorSpec, *, shape: tuple[Any, ...]) -> TensorSpec:
    check_tensor(x)
    shape = _filled_in(shape, x.shape)
    if not x.known:
        return _reshape_unknown(x, shape)
    given = math.prod(size for size in shape if size != -1)
    if shape.count(-1) == 1 and given > 0 and x.size % given == 0:
        return TensorSpec([x.size // given if size == -1 else size for size in shape], x.dtype)
    if -1 in shape or given != x.size:
        raise InvalidArgumentError(
            f"the {x.size} elements of {x.shape} don't make the shape {shape}"
        )
    return TensorSpec(shape, x.dtype)


def _reshape_axes(operands: Specs, results: Specs, *, shape: tuple[Any, ...]) -> Labels:
    """An axis carries over if it keeps its size, and as many elements come before it."""
    old, new = (
        [(math.prod(x.shape[:axis]), size) for axis, size in enumerate(x.shape)]
        for x in (operands[0], results[0])
    )
    return Labels([old], [[axis if axis in old else WHOLE for axis in new]])


RESHAPE = define(
    name="reshape",
    infer=_reshape_infer,
    axes=_reshape_axes,
    kernel=_reshape,
    aliases=lambda x, *, shape: x.flags.c_contiguous,
    vjp=[Pullback(lambda xp, g, out, x, *, shape: xp.reshape(g, x.shape))],
    linear=True,
)


def _broadcast_infer(x: TensorSpec, *, shape: tuple[int, ...]) -> TensorSpec:
    result = TensorSpec(map(operator.index, shape), x.dtype)
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or any(size not in (1, None, wanted) for size, wanted in pairs):
        raise InvalidArgumentError(f"the shape {x.shape} doesn't broadcast to {shape}")
    return result


BROADCAST_TO = define(
    name="broadcast_to",
    infer=_broadcast_infer,
    axes=pointwise,
    kernel=lambda xp, x, *, shape: xp.broadcast_to(xp.asarray(x), shape),
    aliases=True,
    vjp=[Pullback(lambda xp, g, out, x, *, shape: g)],
    linear=True,
)


def _part_infer(x: TensorSpec, *, imaginary: bool) -> TensorSpec:
    check_tensor(x)
    if x.dtype.kind != "c":
        raise InvalidTypeError(f"needs complex values, not {x.dtype}")
    return TensorSpec(x.shape, float32 if x.dtype == complex64 else float64)


def _part_vjp(xp: Namespace, g: Any, out: Any, x: Any, *, imaginary: bool) -> Any:
    path = (("complex_part", (("imaginary", imaginary),), 0),)
    return xp.apply_op("assign", xp.zeros(x.shape, dtype=x.dtype), g, path=path)


COMPLEX_PART = define(
    name="complex_part",
    infer=_part_infer,
    axes=pointwise,
    kernel=lambda xp, x, *, imaginary: x.imag if imaginary else x.real,
    aliases=True,
    vjp=[Pullback(_part_vjp)],
    linear=True,
)


def _strided_infer(
    x: TensorSpec, first: TensorSpec, *, shape: tuple[int, ...], strides: tuple[int, ...]
) -> TensorSpec:
    check_tensor(x)
    check_python_ints(first)
    if len(strides) != len(shape):
        raise InvalidArgumentError(f"the strides {strides} don't fit the shape {shape}")
    return TensorSpec(map(operator.index, shape), x.dtype)


def _strided(
    xp: Namespace, x: Array, first: int, *, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Any:
    flat = xp.ascontiguousarray(x).reshape(-1)
    if 0 in shape:
        return flat[:0].reshape(shape)
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    low, high = (first + sum(end(0, reach) for reach in reaches) for end in (min, max))
    if low < 0 or high >= flat.size:
        raise OutOfRangeError(f"the view reaches outside the {flat.size} elements of its base")
    strides = tuple(stride * x.itemsize for stride in strides)
    if xp is np:  # `as_strided` would hide which array owns the memory
        return np.ndarray(shape, x.dtype, flat.view(np.uint8), first * x.itemsize, strides)
    return xp.lib.stride_tricks.as_strided(flat[first:], shape, strides)


# What a long chain of the other views comes to. `first` and `strides` count elements in C order,
# and never reach one twice.
STRIDED = define(
    name="strided",
    infer=_strided_infer,
    axes=Unlabelled("its strides count the elements of the whole"),
    kernel=_strided,
    aliases=lambda x, first, **attrs: x.flags.c_contiguous,
    vjp=[Pullback(_into_zeros("strided")), None],
    linear=True,
)

WRITABLE = frozenset({GETITEM, SELECT, PERMUTE_DIMS, RESHAPE, COMPLEX_PART, DIAGONAL, STRIDED})
"""The view ops that a path may hold. A view made by any other op is read-only."""


def steps(
    path: Path, positions: Sequence[Any]
) -> Iterator[tuple[OpDef, list[Any], dict[str, Any]]]:
    """Yields each op of `path` with its share of `positions` and its attributes."""
    remaining = iter(positions)
    for name, attrs, count in path:
        yield lookup(name), list(itertools.islice(remaining, count)), dict(attrs)


def path_operands(path: Path) -> int:
    """Returns how many positions `path` takes."""
    return sum(count for _, _, count in path)


def spec_at(path: Path, x: TensorSpec, positions: Sequence[TensorSpec]) -> TensorSpec:
    """Returns the spec of the part of `x` that a write along `path` reaches."""
    check_tensor(x)
    target: Any = x
    for op, operands, attrs in steps(path, positions):
        if op not in WRITABLE:
            raise InvalidArgumentError("this view is read-only, as NumPy's is; write to a .copy()")
        target = op.infer(target, *operands, **attrs)
    spec: TensorSpec = target
    return spec


def term_at(path: Path, x: TensorSpec, positions: Specs) -> Term:
    """Labels the part of `x` that `path` leads to, with the axes of `x` that reach it unchanged."""
    term: Term = range(x.ndim)
    for op, operands, attrs in steps(path, positions):
        view: Any = op.infer(x, *operands, **attrs)
        # A shape that is spelled out inside a path would not fit a part.
        labels = None if "shape" in attrs else op.axis_labels([x, *operands], attrs)
        if labels is None:
            term = [WHOLE] * view.ndim
        else:
            origins = dict(zip(labels.operands[0], term, strict=True)) | {WHOLE: WHOLE}
            term = [origins[label] for label in labels.results[0]]
        x = view
    return term


def write_labels(x: TensorSpec, value: TensorSpec, target: Term) -> Labels:
    """Labels a write of `value` over the part of `x` whose term is `target`."""
    term = [axis if axis in target else WHOLE for axis in range(x.ndim)]
    padded = [*[WHOLE] * value.ndim, *target]
    return Labels([term, padded[len(target) :]], [term])


def view_at(xp: Namespace, path: Path, x: Array, positions: Sequence[int]) -> Array:
    """Returns the part of `x` that `path` leads to. It is a view if `x` is C-contiguous."""
    if path == TO_A_ROW:
        return x[int(positions[0]), ...]
    for op, operands, attrs in steps(path, positions):
        x = op.kernel(xp, x, *operands, **attrs)
    return x


def _assign_infer(
    x: TensorSpec, value: TensorSpec, *positions: TensorSpec, path: Path
) -> TensorSpec:
    target = spec_at(path, x, positions)
    check_assignable(value, target.shape, target.dtype)
    return x


def _assign_axes(operands: Specs, results: Specs, *, path: Path) -> Labels:
    x, value, *positions = operands
    return write_labels(x, value, term_at(path, x, positions))


def check_scalar_fits(value: Any, target: Array) -> None:
    """Raises for a 0-d value that signed integers can't hold, as NumPy does for its scalars."""
    if target.dtype.kind == "i" and getattr(value, "ndim", 1) == 0 and value.dtype != target.dtype:
        np.empty((), target.dtype)[()] = value.item()


def _assign_in_place(xp: Namespace, x: Array, value: Any, *positions: int, path: Path) -> Array:
    check_scalar_fits(value, x)
    view_at(xp, path, x, positions)[...] = value
    return x


def _assign_vjp(position: int, count: int) -> Pullback | None:
    def kept(
        xp: Namespace, g: Any, out: Any, x: Any, value: Any, *positions: int, path: Path
    ) -> Any:
        return xp.apply_op("assign", g, 0, *positions, path=path)

    def written(
        xp: Namespace, g: Any, out: Any, x: Any, value: Any, *positions: int, path: Path
    ) -> Any:
        for op, operands, attrs in steps(path, positions):
            g = xp.apply_op(op.name, g, *operands, **attrs)
        # Unlike broadcasting, assignment lets a value have more axes than its target.
        return g[(None,) * (value.ndim - g.ndim)] if value.ndim > g.ndim else g

    return Pullback((kept, written)[position], tuple(range(2, count))) if position < 2 else None


ASSIGN = define(
    name="assign",
    infer=_assign_infer,
    axes=_assign_axes,
    kernel=lambda xp, x, *rest, path: _assign_in_place(xp, x.copy(order="C"), *rest, path=path),
    in_place=_assign_in_place,
    vjp=_assign_vjp,
    linear=True,
)
