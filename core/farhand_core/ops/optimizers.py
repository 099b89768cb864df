"""Optimiser steps, each one atomic update of a variable and its state.

The last operand is optional: row numbers, for a gradient that covers only those rows.
Only those rows of the variable and its state then change.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand_core.dtypes import Array, DType, int64
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops.base import threads
from farhand_core.ops.base.cells import Cell, checked, locks
from farhand_core.ops.base.labels import Labels, Specs
from farhand_core.ops.base.promotion import accumulator, is_integral, real_of
from farhand_core.ops.base.registry import Namespace, OpDef, Specialized
from farhand_core.ops.rows import rows_spec, summed_rows, summing_scratch
from farhand_core.ops.variables import check_fits, update_labels, update_op
from farhand_core.specs import TensorSpec

_BLOCK = 1 << 17  # elements


@functools.cache
def mean_dtype(dtype: DType) -> DType:
    """Returns the dtype of a running mean of gradients. Half precision would lose small ones."""
    return accumulator(dtype)


def square_dtype(dtype: DType) -> DType:
    return real_of(accumulator(dtype))


def _check_step(
    cell: TensorSpec, g: TensorSpec, indices: TensorSpec | None, *settings: TensorSpec
) -> None:
    if is_integral(cell.dtype):
        raise InvalidTypeError(f"a variable of {cell.dtype} can't be trained")
    target = cell if indices is None else rows_spec(cell, indices)
    if g.shape != target.shape:
        raise InvalidArgumentError(f"the gradient has the shape {g.shape}, not {target.shape}")
    check_fits(g, target)
    for setting in settings:
        if setting.shape != () or setting.dtype.kind == "c":
            raise InvalidArgumentError(f"a setting such as a rate is a real scalar, not {setting}")


def _check_state(state: TensorSpec, shape: tuple[int, ...], dtype: DType) -> None:
    if state is not TensorSpec(shape, dtype):
        raise InvalidArgumentError(f"the state is a {state}, not {dtype} of shape {shape}")


def _touched(xp: Namespace, cell: Cell, g: Any, indices: Any) -> tuple[Any, Array]:
    """Returns the key of the part of `cell` that changes, and that part's gradient."""
    g = xp.asarray(g, dtype=mean_dtype(checked(cell).dtype))
    return (..., g) if indices is None else summed_rows(xp, indices, g, cell.shape[0])


def _descend(xp: Namespace, array: Array, key: Any, change: Array) -> None:
    if key is ...:
        xp.subtract(array, change, out=array, casting="unsafe")
    else:
        array[key] = array[key] - change


def _check_sgd(
    cell: TensorSpec,
    g: TensorSpec,
    rate: TensorSpec,
    decay: TensorSpec,
    indices: TensorSpec | None = None,
) -> None:
    _check_step(cell, g, indices, rate, decay)


def _sgd(xp: Namespace, cell: Cell, g: Any, rate: Any, decay: Any, indices: Any = None) -> None:
    key, g = _touched(xp, cell, g, indices)
    with cell.lock:
        if decay:
            g = g + float(decay) * cell.read()[key]
        _descend(xp, cell.writable(), key, float(rate) * g)


def _choose_sgd(
    xp: Namespace, cell: TensorSpec, g: TensorSpec, *others: TensorSpec
) -> Callable[..., None]:
    """A whole gradient that needs no cast is just scaled and subtracted, unless there is decay."""
    has_indices = len(others) > 2
    if has_indices or g.weak or not g.dtype == cell.dtype == mean_dtype(cell.dtype):
        return functools.partial(_sgd, xp)
    multiply, subtract = xp.multiply, xp.subtract

    def step(cell: Cell, g: Any, rate: Any, decay: Any) -> None:
        if decay:
            _sgd(xp, cell, g, rate, decay)
            return
        change = multiply(g, float(rate))
        with checked(cell).lock:
            array = cell.writable()
            subtract(array, change, array)
            del array  # or whoever takes the lock next would find the array shared

    return step


def _check_momentum(
    cell: TensorSpec,
    velocity: TensorSpec,
    g: TensorSpec,
    rate: TensorSpec,
    decay: TensorSpec,
    momentum: TensorSpec,
    indices: TensorSpec | None = None,
    *,
    nesterov: bool,
) -> None:
    _check_step(cell, g, indices, rate, decay, momentum)
    _check_state(velocity, cell.shape, mean_dtype(cell.dtype))


def _momentum(
    xp: Namespace,
    cell: Cell,
    velocity: Cell,
    g: Any,
    rate: Any,
    decay: Any,
    momentum: Any,
    indices: Any = None,
    *,
    nesterov: bool,
) -> None:
    key, g = _touched(xp, cell, g, indices)
    first, second = locks(cell, velocity)
    with first, second:
        weights, velocities = cell.writable(), velocity.writable()
        if decay:
            g = g + float(decay) * weights[key]
        new_velocity = float(momentum) * velocities[key] + g
        direction = g + float(momentum) * new_velocity if nesterov else new_velocity
        _descend(xp, weights, key, float(rate) * direction)
        velocities[key] = new_velocity
        del weights, velocities  # or whoever takes the locks next would find them shared


def _check_adam(
    cell: TensorSpec,
    mean: TensorSpec,
    square: TensorSpec,
    steps: TensorSpec,
    g: TensorSpec,
    rate: TensorSpec,
    decay: TensorSpec,
    beta_1: TensorSpec,
    beta_2: TensorSpec,
    epsilon: TensorSpec,
    indices: TensorSpec | None = None,
) -> None:
    _check_step(cell, g, indices, rate, decay, beta_1, beta_2, epsilon)
    _check_state(mean, cell.shape, mean_dtype(cell.dtype))
    _check_state(square, cell.shape, square_dtype(cell.dtype))
    _check_state(steps, (), int64)


def _adam(
    xp: Namespace,
    cell: Cell,
    mean: Cell,
    square: Cell,
    steps: Cell,
    g: Any,
    rate: Any,
    decay: Any,
    beta_1: Any,
    beta_2: Any,
    epsilon: Any,
    indices: Any = None,
) -> None:
    key, g = _touched(xp, cell, g, indices)
    rate, beta_1, beta_2 = float(rate), float(beta_1), float(beta_2)
    shrinkage = rate * float(decay)

    def update(w: Array, m: Array, v: Array, g: Array, change: Array, spare: Array) -> None:
        xp.multiply(g, 1 - beta_1, change)
        m *= beta_1
        m += change
        spread = xp.multiply(g, xp.conj(g, spare) if g.dtype.kind == "c" else g, spare).real
        spread *= 1 - beta_2
        v *= beta_2
        v += spread
        xp.sqrt(xp.divide(v, 1 - beta_2**count, spread), spread)
        spread += float(epsilon)
        xp.multiply(m, rate / (1 - beta_1**count), change)
        change /= spread
        if shrinkage:
            change += xp.multiply(w, shrinkage, spare)
        _descend(xp, w, ..., change)

    first, second, third, fourth = locks(cell, mean, square, steps)
    with first, second, third, fourth:
        weights, means, squares, counter = (c.writable() for c in (cell, mean, square, steps))
        count = int(counter) + 1
        touched = weights[key], means[key], squares[key]  # views, or else copies of the rows
        _in_blocks(xp, update, *touched, g)
        if key is not ...:
            weights[key], means[key], squares[key] = touched
        counter[...] = count
        del weights, means, squares, counter, touched  # or the next holder would find them shared


def _in_blocks(xp: Namespace, update: Callable[..., None], *arrays: Array) -> None:
    """Runs `update(*arrays, buffer, buffer)` in the cache. It allocates before the first write."""
    g = arrays[-1]
    if xp is not np or g.size < 2 * _BLOCK:
        update(*arrays, xp.empty(g.shape, g.dtype), xp.empty(g.shape, g.dtype))
        return
    blocks = threads.even_blocks(len(g), g.size // _BLOCK)
    shape = 2, -(-len(g) // len(blocks)), *g.shape[1:]
    idle = [np.empty(shape, g.dtype) for _ in blocks[: threads.count()]]

    def run(block: slice) -> None:
        buffers = idle.pop()
        update(*[x[block] for x in arrays], *buffers[:, : block.stop - block.start])
        idle.append(buffers)

    threads.share_out(run, blocks)


def _step(
    name: str,
    check: Callable[..., None],
    update: Callable[..., None],
    *,
    gradient: int,
    count: int,
    held: int,
) -> OpDef:
    """Registers a step that takes `count` operands before any row numbers.

    It holds up to `held` arrays of the size of the operand at `gradient`.
    """

    def axes(operands: Specs, results: Specs, **attrs: Any) -> Labels:
        return update_labels(operands, count if len(operands) > count else None)

    def scratch(operands: Specs, results: Specs, **attrs: Any) -> int:
        g, dtype = operands[gradient], mean_dtype(operands[0].dtype)
        nbytes = g.size * dtype.itemsize
        own = nbytes * (held + (g.dtype != dtype))
        if len(operands) > count:  # the rows of the variable and of its state are copies
            return own + nbytes * gradient + summing_scratch(g, operands[count])
        return own

    return update_op(name, check, update, axes, scratch)


SGD_STEP = _step("sgd_step", _check_sgd, Specialized(_choose_sgd), gradient=1, count=4, held=2)
MOMENTUM_STEP = _step("momentum_step", _check_momentum, _momentum, gradient=2, count=6, held=4)
ADAM_STEP = _step("adam_step", _check_adam, _adam, gradient=4, count=10, held=3)
