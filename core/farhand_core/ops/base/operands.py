"""What the ops which rearrange and select values have in common: axes, shapes and checks."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from farhand_core.dtypes import DType, as_dtype, float32, is_bfloat16
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.numpy_errors import AxisError
from farhand_core.specs import TensorSpec


def axis_index(axis: int, ndim: int) -> int:
    """Returns `axis` counted from the front."""
    if not -ndim <= operator.index(axis) < ndim:
        raise AxisError(f"axis {axis} is out of bounds for a tensor with {ndim} axes")
    return axis % ndim


def axis_indices(axes: Iterable[int], ndim: int) -> tuple[int, ...]:
    """Returns `axes` counted from the front. None may come twice."""
    axes = tuple(axes)
    indices = tuple(axis_index(axis, ndim) for axis in axes)
    if len(set(indices)) < len(indices):
        raise InvalidArgumentError(f"the axes {axes} name one axis twice")
    return indices


def on_axis(axis: int, entry: Any) -> tuple[Any, ...]:
    """Returns the key that applies `entry` to one axis."""
    return (*(slice(None),) * axis, entry)


def resized(shape: tuple[Any, ...], axis: int, size: int | None) -> tuple[Any, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def differ(first: int | None, second: int | None) -> bool:
    """Tells whether two sizes are known to differ."""
    return first != second and first is not None and second is not None


def agreed(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Returns all that two shapes tell of one shape, or `None` if they can't be the same."""
    if len(first) != len(second) or any(map(differ, first, second)):
        return None
    return tuple(b if a is None else a for a, b in zip(first, second, strict=True))


def broadcast(*shapes: tuple[int | None, ...]) -> tuple[int | None, ...]:
    """Returns the shape that `shapes` broadcast to, as far as their sizes are known."""
    result: list[int | None] = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        stretched = set(sizes) - {1, None}
        if len(stretched) > 1:
            listed = " and ".join(map(str, shapes))
            raise InvalidArgumentError(f"the shapes {listed} don't broadcast together")
        result.append(stretched.pop() if stretched else None if None in sizes else 1)
    return tuple(reversed(result))


def common_dtype(*operands: TensorSpec) -> DType:
    """Returns the dtype that holds all of `operands`. Python scalars adapt to tensors."""
    dtypes = {x.dtype for x in operands if not x.weak}
    scalars = [x.weak() for x in operands if x.weak]
    # NumPy knows only some of bfloat16's promotions. The others go by way of float32.
    if (bfloat16 := next(filter(is_bfloat16, dtypes), None)) is not None:
        narrow = all(dtype == bfloat16 or dtype.itemsize == 1 for dtype in dtypes)
        if narrow and not any(isinstance(scalar, complex) for scalar in scalars):
            return bfloat16
        dtypes = dtypes - {bfloat16} | {float32}
    return as_dtype(np.result_type(*dtypes, *scalars))


def check_tensor(x: TensorSpec) -> None:
    if x.weak:
        raise InvalidTypeError(f"needs a tensor, not a {x}")


def check_single_integers(*operands: TensorSpec) -> None:
    for x in operands:
        if x.shape != () or x.dtype.kind not in "iu":
            raise InvalidTypeError(f"needs an integer, not a {x}")


def check_python_ints(*operands: TensorSpec) -> None:
    for operand in operands:
        if operand.weak is not int:
            raise InvalidTypeError(f"needs a Python int, not a {operand}")


def check_integers(x: TensorSpec, role: str) -> None:
    if x.dtype.kind not in "iu":
        raise InvalidTypeError(f"{role} must be integers, not {x.dtype}")


def check_castable(source: DType, target: DType) -> None:
    if source.kind == "c" and target.kind not in "cb":
        raise InvalidTypeError(
            f"casting complex values to {target} would drop their imaginary part; "
            "take real() or abs() first"
        )


def check_assignable(value: TensorSpec, shape: tuple[int | None, ...], dtype: DType) -> None:
    """Raises unless `value` can be written over all of something of this shape and dtype."""
    pairs = itertools.zip_longest(reversed(value.shape), reversed(shape), fillvalue=1)
    if any(size != 1 and differ(size, wanted) for size, wanted in pairs):
        raise InvalidArgumentError(
            f"a value of shape {value.shape} doesn't broadcast to the shape {shape}"
        )
    check_castable(value.dtype, dtype)
