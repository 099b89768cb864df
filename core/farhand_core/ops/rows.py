"""Taking rows by number, and its transpose. Embeddings and sparse gradients are made of these."""

from __future__ import annotations

import math
from typing import Any

from farhand_core.dtypes import Array
from farhand_core.errors import InvalidArgumentError, OutOfRangeError
from farhand_core.ops.base.labels import SUM, WHOLE, Labels, Specs, from_the_end
from farhand_core.ops.base.operands import check_integers
from farhand_core.ops.base.promotion import accumulator
from farhand_core.ops.base.registry import Cut, Namespace, Pullback, define
from farhand_core.specs import TensorSpec


def rows_spec(table: TensorSpec, indices: TensorSpec) -> TensorSpec:
    """Returns the spec of `table[indices]`."""
    if table.ndim == 0:
        raise InvalidArgumentError("a tensor without axes has no rows")
    check_integers(indices, "row numbers")
    return TensorSpec(indices.shape + table.shape[1:], table.dtype)


def row_numbers(xp: Namespace, indices: Any, count: int) -> Array:
    """Returns `indices` counted from the start. CuPy would wrap bad ones, so this checks them."""
    numbers: Array = xp.asarray(indices)
    extremes = (int(numbers.min()), int(numbers.max())) if numbers.size else ()
    for extreme in extremes:
        if not -count <= extreme < count:
            raise OutOfRangeError(f"row {extreme} is out of bounds for {count} rows")
    numbers = numbers.astype("int64", copy=False)
    return numbers % count if extremes and extremes[0] < 0 else numbers


def take_rows(xp: Namespace, table: Array, indices: Any) -> Array:
    numbers = row_numbers(xp, indices, len(table))
    # `take` is quicker, but would first copy a table that has gaps.
    rows: Array = table.take(numbers, axis=0) if table.flags.c_contiguous else table[numbers]
    return rows


def summed_rows(xp: Namespace, indices: Any, rows: Array, count: int) -> tuple[Array, Array]:
    """Returns each row number once, with the sum of the rows that were given for it.

    Half-precision rows are added up in float32, and the sums stay in that.
    """
    numbers = row_numbers(xp, indices, count)
    row_shape = rows.shape[numbers.ndim :]
    width = math.prod(row_shape)
    distinct, places = xp.unique(numbers.reshape(-1), return_inverse=True)
    rows = rows.astype(accumulator(rows.dtype), copy=False)
    sums = xp.zeros((len(distinct), *row_shape), rows.dtype)
    # `add.at` is several times quicker on single elements than on whole rows.
    elements = places[:, None] * width + xp.arange(width)
    xp.add.at(sums.reshape(-1), elements.reshape(-1), rows.reshape(-1))
    return distinct, sums


def _spread_infer(rows: TensorSpec, indices: TensorSpec, *, count: int) -> TensorSpec:
    table = TensorSpec((count, *rows.shape[indices.ndim :]), rows.dtype)
    if rows_spec(table, indices).shape != rows.shape:
        raise InvalidArgumentError(f"{rows.shape} is not a row for each of {indices.shape} indices")
    return table


def _spread(xp: Namespace, rows: Any, indices: Any, *, count: int) -> Array:
    rows = xp.asarray(rows)
    numbers, sums = summed_rows(xp, indices, rows, count)
    table: Array = xp.zeros((count, *sums.shape[1:]), rows.dtype)
    table[numbers] = sums
    return table


def summing_scratch(rows: TensorSpec, indices: TensorSpec) -> int:
    """Returns the bytes that `summed_rows` holds, its results included."""
    return 64 * indices.size + rows.size * (8 + 2 * accumulator(rows.dtype).itemsize)


def rows_axes(operands: Specs, results: Specs) -> Labels:
    """The axis rule of `table[indices]`."""
    row, places = from_the_end(operands[0].ndim - 1), range(operands[1].ndim)
    return Labels([[WHOLE, *row], places], [[*places, *row]])


def _spread_axes(operands: Specs, results: Specs, *, count: int) -> Labels:
    (table, places), (rows,), _ = rows_axes([*results, operands[1]], operands[:1])
    return Labels([rows, places], [table], SUM)


def _take_vjp(
    xp: Namespace, g: Any, out: Any, table: Any, indices: Any, *, sparse: bool = False
) -> Any:
    if sparse:
        return xp.SparseGradient(indices, g, table.shape)
    return xp.apply_op("spread_rows", g, indices, count=table.shape[0])


def _spread_vjp(xp: Namespace, g: Any, out: Any, rows: Any, indices: Any, *, count: int) -> Any:
    return xp.apply_op("take_rows", g, indices)


TAKE_ROWS = define(
    name="take_rows",
    infer=lambda table, indices, *, sparse=False: rows_spec(table, indices),
    axes=lambda operands, results, *, sparse=False: rows_axes(operands, results),
    kernel=lambda xp, table, indices, *, sparse=False: take_rows(xp, table, indices),
    scratch=lambda operands, results, *, sparse=False: 16 * operands[1].size,
    cut=Cut(rereads=False),
    vjp=[Pullback(_take_vjp, reads=(1,)), None],
    linear=True,
)
"""With `sparse`, it stands for a lookup in a variable, and has the same kind of gradient."""

SPREAD_ROWS = define(
    name="spread_rows",
    infer=_spread_infer,
    axes=_spread_axes,
    kernel=_spread,
    scratch=lambda operands, results, *, count: summing_scratch(*operands),
    vjp=[Pullback(_spread_vjp, reads=(1,)), None],
    linear=True,
)
