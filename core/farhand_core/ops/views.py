"""Ops whose result is a view of their operand, and `assign`, which writes through a chain of them.

A view op takes a tensor and then any number of Python ints. A chain of view ops is a *path*:
for each step, the op's name, its attributes as pairs, and how many of the ints it takes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeAlias

from farhand_core.dtypes import Array
from farhand_core.errors import InvalidArgumentError, InvalidTypeError, OutOfRangeError
from farhand_core.ops.registry import Namespace, OpDef, Pullback, lookup, register
from farhand_core.specs import TensorSpec

Pattern: TypeAlias = tuple[Literal["all", "index"] | tuple[int, int] | None, ...]
"""A basic index without its positions, which travel as operands so that a loop reuses one op.

"all" keeps an axis, `None` adds one, "index" takes an operand and drops an axis, and
`(count, step)` takes an operand as the start of a slice. Axes left over at the end are kept.
"""

Path: TypeAlias = tuple[tuple[str, tuple[tuple[str, Any], ...], int], ...]


def _getitem_infer(
    x: TensorSpec, *positions: TensorSpec, pattern: Pattern, copy: bool
) -> TensorSpec:
    indexed = sum(entry is not None for entry in pattern)
    if indexed > x.ndim:
        raise OutOfRangeError(f"{indexed} indices are too many for the shape {x.shape}")
    sizes = iter(x.shape)
    shape = []
    for entry in pattern:
        size = 1 if entry is None else next(sizes)
        if entry != "index":
            shape.append(entry[0] if isinstance(entry, tuple) else size)
    return TensorSpec((*shape, *sizes), x.dtype)


def _getitem(xp: Namespace, x: Array, *positions: int, pattern: Pattern, copy: bool) -> Array:
    starts = iter(positions)
    key: list[Any] = []
    for entry in pattern:
        if isinstance(entry, tuple):
            count, step = entry
            start = next(starts)
            stop = start + count * step
            key.append(slice(start, stop if stop >= 0 else None, step))
        elif entry == "index":
            key.append(next(starts))
        else:
            key.append(slice(None) if entry == "all" else None)
    view = x[(*key, ...)]
    return view.copy() if copy else view


def _getitem_vjp(
    xp: Namespace, g: Any, out: Any, x: Any, *positions: int, pattern: Pattern, copy: bool
) -> Any:
    path = (("getitem", (("pattern", pattern), ("copy", False)), len(positions)),)
    return xp.apply_op("assign", xp.zeros(x.shape, dtype=g.dtype), g, *positions, path=path)


GETITEM = register(
    OpDef(
        name="getitem",
        infer=_getitem_infer,
        kernel=_getitem,
        aliases=True,
        vjp=lambda position, count: Pullback(_getitem_vjp) if position == 0 else None,
        linear=True,
    )
)


def _permute_infer(x: TensorSpec, *, axes: tuple[int, ...]) -> TensorSpec:
    if sorted(axes) != list(range(x.ndim)):
        raise InvalidArgumentError(f"{axes} is not an order of the axes of the shape {x.shape}")
    return TensorSpec([x.shape[axis] for axis in axes], x.dtype)


def _permute_vjp(xp: Namespace, g: Any, out: Any, x: Any, *, axes: tuple[int, ...]) -> Any:
    return xp.permute_dims(g, tuple(axes.index(axis) for axis in range(len(axes))))


PERMUTE_DIMS = register(
    OpDef(
        name="permute_dims",
        infer=_permute_infer,
        kernel=lambda xp, x, *, axes: x.transpose(axes),
        aliases=True,
        vjp=[Pullback(_permute_vjp)],
        linear=True,
    )
)


def _reshape_infer(x: TensorSpec, *, shape: tuple[int, ...]) -> TensorSpec:
    given = math.prod(size for size in shape if size != -1)
    if shape.count(-1) == 1 and given > 0 and x.size % given == 0:
        return TensorSpec([x.size // given if size == -1 else size for size in shape], x.dtype)
    if -1 in shape or given != x.size:
        raise InvalidArgumentError(
            f"the {x.size} elements of {x.shape} don't make the shape {shape}"
        )
    return TensorSpec(shape, x.dtype)


# Not marked as aliasing: the array may be laid out so that NumPy has to copy it.
RESHAPE = register(
    OpDef(
        name="reshape",
        infer=_reshape_infer,
        kernel=lambda xp, x, *, shape: x.reshape(shape),
        vjp=[Pullback(lambda xp, g, out, x, *, shape: xp.reshape(g, x.shape))],
        linear=True,
    )
)


def steps(
    path: Path, positions: Sequence[Any]
) -> Iterator[tuple[OpDef, list[Any], dict[str, Any]]]:
    """Yields each op of `path` with its share of `positions` and its attributes."""
    remaining = iter(positions)
    for name, attrs, count in path:
        yield lookup(name), list(itertools.islice(remaining, count)), dict(attrs)


def _assign_infer(
    x: TensorSpec, value: TensorSpec, *positions: TensorSpec, path: Path
) -> TensorSpec:
    target: Any = x
    for op, operands, attrs in steps(path, positions):
        if op not in (GETITEM, PERMUTE_DIMS, RESHAPE):
            raise InvalidArgumentError(f"can't write through {op.name}")
        target = op.infer(target, *operands, **attrs)
    check_assignable(value, target)
    return x


def check_assignable(value: TensorSpec, target: TensorSpec) -> None:
    """Raises unless `value` can be written over all of `target`."""
    pairs = itertools.zip_longest(reversed(value.shape), reversed(target.shape), fillvalue=1)
    if any(size not in (1, wanted) for size, wanted in pairs):
        raise InvalidArgumentError(
            f"a value of shape {value.shape} doesn't broadcast to the shape {target.shape}"
        )
    if value.dtype.kind == "c" and target.dtype.kind not in "cb":
        raise InvalidTypeError(
            f"writing complex values to {target.dtype} would drop a part of them"
        )


def _assign_in_place(xp: Namespace, x: Array, value: Any, *positions: int, path: Path) -> Array:
    target = x
    for op, operands, attrs in steps(path, positions):
        target = op.kernel(xp, target, *operands, **attrs)
    target[...] = value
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
        return g

    return Pullback((kept, written)[position]) if position < 2 else None


ASSIGN = register(
    OpDef(
        name="assign",
        infer=_assign_infer,
        kernel=lambda xp, x, *rest, path: _assign_in_place(xp, x.copy(order="C"), *rest, path=path),
        in_place=_assign_in_place,
        vjp=_assign_vjp,
        linear=True,
    )
)
