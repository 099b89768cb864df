"""Ops on variables. Their first operand is a `Cell`, whose spec is that of its value.

An update does all that can fail before its first write, so a failure leaves the cell's array as it
was. Its result is an empty tensor, which is there to carry that failure.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand_core.dtypes import Array, DType, bool_
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.memory.blocks import owns_memory
from farhand_core.ops.base import cells
from farhand_core.ops.base.cells import Cell, Ledger, StatefulOp, checked
from farhand_core.ops.base.labels import (
    ANY,
    WHOLE,
    AxisRule,
    Labels,
    Specs,
    Term,
    Unlabelled,
    from_the_end,
    pointwise,
)
from farhand_core.ops.base.operands import check_tensor
from farhand_core.ops.base.registry import (
    Effects,
    Namespace,
    OpDef,
    Pullback,
    Specialized,
    bind,
    lookup,
    registering,
)
from farhand_core.ops.base.shelf import check_name
from farhand_core.ops.gathers import GATHER, SCATTER
from farhand_core.ops.rows import (
    row_numbers,
    rows_axes,
    rows_spec,
    summed_rows,
    summing_scratch,
    take_rows,
)
from farhand_core.ops.views import Path, Pattern, check_scalar_fits, path_operands, spec_at, view_at
from farhand_core.specs import DONE, SCALAR_SPECS, TensorSpec

_define = registering(StatefulOp)

# bfloat16 is of NumPy's kind "V".
_KIND_RANK = {"b": 0, "u": 1, "i": 1, "f": 2, "V": 2, "c": 3}

_WHOLE_CELL = Unlabelled("it makes or ends a cell, and each part needs one of its own")
_BY_INNER_OP = Unlabelled("it runs another op, whose rule applies")


def check_fits(value: TensorSpec, target: TensorSpec) -> None:
    """Raises unless `value` broadcasts to `target` and keeps its meaning in that dtype."""
    pairs = zip(reversed(value.shape), reversed(target.shape), strict=False)
    if value.ndim > target.ndim or any(size not in (1, wanted) for size, wanted in pairs):
        raise InvalidArgumentError(
            f"a value of shape {value.shape} doesn't broadcast to the shape {target.shape}"
        )
    if _KIND_RANK[value.dtype.kind] > _KIND_RANK[target.dtype.kind]:
        raise InvalidTypeError(
            f"a variable of {target.dtype} can't take values of {value.dtype}; cast them first"
        )


def _create_infer(value: TensorSpec, *, shared_name: str | None) -> TensorSpec:
    check_tensor(value)
    if shared_name is not None:
        check_name(shared_name)
    return value


def _create(xp: Namespace, value: Array, *, shared_name: str | None, ledger: Ledger) -> Cell:
    value = xp.asarray(value)
    if not owns_memory(value):  # a view would keep all of its base in memory
        with ledger.reserved(value.nbytes, [value]):
            value = value.copy(order="C")
        ledger.track(value)
    return Cell(value, ledger) if shared_name is None else cells.attach(shared_name, value, ledger)


CREATE = _define(
    name="variable",
    infer=_create_infer,
    axes=_WHOLE_CELL,
    kernel=_create,
    aliases=True,
    vjp=[None],
    makes_cell=True,
)


def _slot_infer(cell: TensorSpec, *, name: str, scalar: bool, dtype: DType) -> TensorSpec:
    check_name(name)
    return TensorSpec(() if scalar else cell.shape, dtype)


def _slot(
    xp: Namespace, cell: Cell, *, name: str, scalar: bool, dtype: DType, ledger: Ledger
) -> Cell:
    with checked(cell).lock:
        return cell.slot(xp, name, () if scalar else cell.shape, dtype)


SLOT = _define(
    name="variable_slot",
    infer=_slot_infer,
    axes=_WHOLE_CELL,
    kernel=_slot,
    aliases=True,
    vjp=[None],
    makes_cell=True,
)


def _read(cell: Cell) -> Array:
    with checked(cell).lock:
        return cell.read()


def _read_vjp(xp: Namespace, g: Any, out: Any, cell: Any, *, names: Any = None) -> Any:
    if names is None or isinstance(g, xp.SparseGradient):
        return g
    return xp.apply_op("reshard", g, names=names)


READ = _define(
    name="read_variable",
    infer=lambda cell, *, names=None: TensorSpec(cell.shape, cell.dtype),
    axes=pointwise,
    kernel=Specialized(lambda xp, cell, *, names=None: _read),
    aliases=True,
    vjp=[Pullback(_read_vjp)],
    jvp=lambda xp, tangents, out, cell, *, names=None: tangents[0],
)
"""On a mesh, `names` is the variable's layout, which its gradient takes."""


def _read_rows(xp: Namespace, cell: Cell, indices: Any) -> Array:
    with checked(cell).lock:
        return take_rows(xp, cell.read(), indices)


def _read_rows_vjp(xp: Namespace, g: Any, out: Any, cell: Any, indices: Any) -> Any:
    return xp.SparseGradient(indices, g, cell.shape)


READ_ROWS = _define(
    name="read_variable_rows",
    infer=rows_spec,
    axes=rows_axes,
    kernel=_read_rows,
    vjp=[Pullback(_read_rows_vjp, reads=(1,)), None],
    jvp=lambda xp, tangents, out, cell, indices: xp.apply_op("take_rows", tangents[0], indices),
)


@functools.cache
def _done(xp: Namespace) -> Any:
    return xp.zeros(DONE.shape, DONE.dtype)


def update_labels(operands: Specs, indices: int | None = None) -> Labels:
    """Labels an update element by element, of all rows or those that the operand `indices` names.

    Each part updates cells of its own. Their empty results are merged to carry any failure.
    """
    width = operands[0].ndim - (indices is not None)
    terms: list[Term] = [
        [axis if axis >= -width and position != indices else WHOLE for axis in from_the_end(x.ndim)]
        for position, x in enumerate(operands)
    ]
    return Labels(terms, [[WHOLE]], ANY)


def _of_all_rows(operands: Specs, results: Specs) -> Labels:
    return update_labels(operands)


def _unshare(*operands: Any, **attrs: Any) -> None:
    for x in operands:
        if type(x) is Cell:
            x.unshare()


def update_op(
    name: str,
    check: Callable[..., None],
    update: Callable[..., None],
    axes: AxisRule | Unlabelled = _of_all_rows,
    scratch: Callable[..., int] | None = None,
    prepare: Callable[..., None] | None = _unshare,
) -> OpDef:
    """Registers an op that changes cells, given a check of its operands' specs."""

    def infer(*operands: TensorSpec, **attrs: Any) -> TensorSpec:
        check(*operands, **attrs)
        return DONE

    def choose(xp: Namespace, *specs: TensorSpec, **attrs: Any) -> Callable[..., Any]:
        bound = bind(update, xp, specs, attrs)
        done = _done(xp)

        def kernel(*operands: Any) -> Any:
            bound(*operands)
            return done

        return kernel

    return _define(
        name=name,
        infer=infer,
        axes=axes,
        kernel=Specialized(choose),
        scratch=scratch,
        updates=True,
        prepare=prepare,
    )


def _cast_of_value(operands: Specs, results: Specs) -> int:
    cell, value = operands
    return 0 if value.dtype == cell.dtype else value.size * cell.dtype.itemsize


def _check_assign(cell: TensorSpec, value: TensorSpec) -> None:
    check_fits(value, cell)


def _assign(xp: Namespace, cell: Cell, value: Any) -> None:
    value = xp.asarray(value, dtype=checked(cell).dtype)
    with cell.lock:
        if value.shape == cell.shape and owns_memory(value):
            cell.replace(cell.ledger.track(value))
        else:
            cell.writable()[...] = value


def _prepare_assign(cell: Cell, value: Any) -> None:
    if np.shape(value) != cell.shape or not (np.ndim(value) and owns_memory(value)):
        cell.unshare()


def _check_add(cell: TensorSpec, value: TensorSpec) -> None:
    if cell.dtype == bool_:
        raise InvalidTypeError("a variable of bool can be assigned, but not added to")
    check_fits(value, cell)


def _accumulation(xp: Namespace, ufunc: str, dtype: DType) -> Callable[[Cell, Any], None]:
    """Returns a function that combines a value into a cell of `dtype`, in place."""
    combine, asarray = getattr(xp, ufunc), xp.asarray

    def accumulate(cell: Cell, value: Any) -> None:
        value = asarray(value, dtype)
        with checked(cell).lock:
            array = cell.writable()
            combine(array, value, array)
            del array  # or whoever takes the lock next would find the array shared

    return accumulate


def _accumulator(ufunc: str) -> Specialized:
    return Specialized(lambda xp, cell, value: _accumulation(xp, ufunc, cell.dtype))


def _check_scatter(cell: TensorSpec, indices: TensorSpec, rows: TensorSpec) -> None:
    _check_add(rows_spec(cell, indices), rows)


def _scatter_add(xp: Namespace, cell: Cell, indices: Any, rows: Any) -> None:
    count = checked(cell).shape[0]
    numbers = row_numbers(xp, indices, count)
    rows = xp.broadcast_to(xp.asarray(rows, dtype=cell.dtype), numbers.shape + cell.shape[1:])
    numbers, sums = summed_rows(xp, numbers, rows, count)
    with cell.lock:
        cell.writable()[numbers] += sums


def _scatter_add_scratch(operands: Specs, results: Specs) -> int:
    rows = rows_spec(*operands[:2])
    return summing_scratch(rows, operands[1]) + rows.nbytes


# These check their indices before they write, so they can work on the variable's own memory.
_WRITES = ("assign", "scatter")


def _check_apply(
    cell: TensorSpec, *operands: TensorSpec, op: str, attrs: tuple[tuple[str, Any], ...]
) -> None:
    check_fits(_new_value(op, cell, *operands, **dict(attrs)), cell)


def _new_value(op: str, /, *operands: TensorSpec, **attrs: Any) -> TensorSpec:
    inner = lookup(op)
    result = None if inner.effects & Effects.STATEFUL else inner.infer(*operands, **attrs)
    if not isinstance(result, TensorSpec):
        raise InvalidArgumentError(f"{op} doesn't compute one new value from an old one")
    return result


def _apply(
    xp: Namespace, cell: Cell, *operands: Any, op: str, attrs: tuple[tuple[str, Any], ...]
) -> None:
    inner = lookup(op)
    operands = tuple(x if type(x) in SCALAR_SPECS else xp.asarray(x) for x in operands)
    with checked(cell).lock:
        if op in _WRITES and inner.in_place:
            inner.in_place(xp, cell.writable(), *operands, **dict(attrs))
        else:
            with cell.ledger.reserved(cell.read().nbytes):
                result = inner.kernel(xp, cell.read(), *operands, **dict(attrs))
            _assign(xp, cell, result)


def _prepare_apply(cell: Cell, *operands: Any, op: str, attrs: object) -> None:
    if op in _WRITES:
        cell.unshare()
    else:
        with cell.ledger.reserved(cell.read().nbytes):
            pass


def _check_apply_at(
    cell: TensorSpec, value: TensorSpec, *place: TensorSpec, op: str, path: Path, pattern: Pattern
) -> None:
    split = path_operands(path)
    part: Any = GATHER.infer(spec_at(path, cell, place[:split]), *place[split:], pattern=pattern)
    # How much a mask selects shows only in the kernel, which can still refuse.
    result = _new_value(op, part if part.known else TensorSpec((), part.dtype), value)
    if part.known:
        SCATTER.infer(cell, result, *place, path=path, pattern=pattern, accumulate=False)


def _apply_at(
    xp: Namespace, cell: Cell, value: Any, *place: Any, op: str, path: Path, pattern: Pattern
) -> None:
    assert SCATTER.in_place
    value, *rest = (x if type(x) in SCALAR_SPECS else xp.asarray(x) for x in (value, *place))
    split = path_operands(path)
    with checked(cell).lock:
        array = cell.writable()
        part = GATHER.kernel(
            xp, view_at(xp, path, array, rest[:split]), *rest[split:], pattern=pattern
        )
        with cell.ledger.reserved(part.nbytes):
            result = lookup(op).kernel(xp, xp.asarray(part), value)
        check_scalar_fits(result, array)
        SCATTER.in_place(xp, array, result, *rest, path=path, pattern=pattern, accumulate=False)
        del array, part  # or whoever takes the lock next would find the array shared


ASSIGN = update_op(
    "assign_variable", _check_assign, _assign, scratch=_cast_of_value, prepare=_prepare_assign
)
ASSIGN_ADD = update_op("assign_add", _check_add, _accumulator("add"), scratch=_cast_of_value)
ASSIGN_SUB = update_op("assign_sub", _check_add, _accumulator("subtract"), scratch=_cast_of_value)
SCATTER_ADD = update_op(
    "scatter_add",
    _check_scatter,
    _scatter_add,
    lambda operands, results: update_labels(operands, 1),
    _scatter_add_scratch,
)
DELETE = update_op(
    "delete_variable",
    check_tensor,
    lambda xp, cell: checked(cell).delete(),
    _WHOLE_CELL,
    prepare=None,
)

APPLY = update_op("update_variable", _check_apply, _apply, _BY_INNER_OP, prepare=_prepare_apply)
"""Sets a variable to `op(variable, *operands, **attrs)` in one step, as in `v *= 2`."""

APPLY_AT = update_op("update_variable_part", _check_apply_at, _apply_at, _BY_INNER_OP)
"""The same with one operand, for the part that a `scatter` would write, as in `v[0] += 1`."""
