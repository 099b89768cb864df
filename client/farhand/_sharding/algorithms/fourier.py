"""Fourier transforms along split axes, by transposing.

The axes that are whole go first. Then the tensor is split along another, and the rest follow.
"""

from __future__ import annotations

import math
from typing import Any

from farhand._sharding.algorithms.slabs import (
    between,
    conjugated,
    is_slight,
    slabs,
    swapped,
    tiles_in_turn,
)
from farhand._sharding.algorithms.tiling import run_of, span_on
from farhand._sharding.builder import Builder, Piece, Sharded
from farhand._sharding.layouts import Box, with_span
from farhand._sharding.movement import balanced, joined
from farhand._sharding.planning import algorithm, generically
from farhand_core.ops import fourier as ops
from farhand_core.ops.base.promotion import complex_of
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.specs import TensorSpec

# Each transform over several axes: its op for the last of them, and for the others.
_PARTS = {
    ops.FFTN: (ops.FFT, ops.FFTN),
    ops.IFFTN: (ops.IFFT, ops.IFFTN),
    ops.RFFTN: (ops.RFFT, ops.FFTN),
    ops.IRFFTN: (ops.IRFFT, ops.IFFTN),
}
_FROM_REAL, _TO_REAL = (ops.RFFT, ops.IHFFT), (ops.IRFFT, ops.HFFT)
_INVERSE = ops.IFFT, ops.IRFFT, ops.IHFFT


@algorithm(*_PARTS)
def several(plan: Builder, op: OpDef, x: Sharded, *, axes: Any, sizes: Any, norm: str) -> Any:
    lengths = dict(zip([axis % x.ndim for axis in axes], sizes, strict=True))
    split = [axis for axis in lengths if axis in x.layout.cut_axes]
    if not split or len(lengths) < len(axes) or not x.spec.size:
        return NotImplemented
    single, plural = _PARTS[op]

    def over(op: OpDef, x: Sharded, axes: list[int]) -> Any:
        return plan.apply(op, x, axes=tuple(axes), sizes=tuple(map(lengths.get, axes)), norm=norm)

    *others, last = lengths
    if not others:
        return over(single, x, [last])
    if single is ops.RFFT:
        return over(plural, over(single, x, [last]), others)
    if single is ops.IRFFT:
        return over(single, over(plural, x, others), [last])
    first = [axis for axis in lengths if axis not in split] or [last]
    return over(op, over(op, x, first), [axis for axis in lengths if axis not in first])


@algorithm(ops.FFT, ops.IFFT, *_FROM_REAL, *_TO_REAL)
def one(plan: Builder, op: OpDef, x: Sharded, *, axes: Any, sizes: Any, norm: str) -> Any:
    axis, workers = axes[0] % x.ndim, len(plan.crew.workers)
    if axis not in x.layout.cut_axes or not x.spec.size:
        return NotImplemented
    spec: Any = op.infer(x.spec, axes=axes, sizes=sizes, norm=norm)
    others = [each for each in range(x.ndim) if each != axis]
    if others and x.shape[across := plan.crew.long_axis(x.spec, others)] >= workers:
        return _in_slabs(op, x, axis, across, sizes[0], norm)
    length = sizes[0] or (spec if op in _TO_REAL else x).shape[axis]
    if is_slight(x) or length < 4 * workers:
        return generically(plan, op, x, axes=axes, sizes=sizes, norm=norm)

    signal = _resized(x, axis, length // 2 + 1 if op in _TO_REAL else length)
    signal = signal.astype(complex_of(x.dtype))
    if op in _TO_REAL:
        mirrored = run_of(signal, axis, (length - 1) // 2, (length - 1) // 2, -1)
        signal = plan.xp.concat(signal, conjugated(mirrored), axis=axis)
    is_inverse = op in _INVERSE
    result = between(_long(signal, axis, is_inverse=is_inverse), axis, 0, spec.shape[axis])
    if op in _TO_REAL:
        result = plan.xp.complex_part(result, imaginary=False)
    power = 0.5 if norm == "ortho" else int((norm == "backward") == is_inverse)
    return result / length**power if power else result


def _in_slabs(op: OpDef, x: Sharded, axis: int, across: int, size: Any, norm: str) -> Sharded:
    attrs: Attrs = {"axes": (axis,), "sizes": (size,), "norm": norm}
    made = [(box, x.plan.run(op, p, **attrs)) for box, p in tiles_in_turn(x, slabs(x, across))]
    return joined((with_span(box, axis, 0, p.shape[axis]), p) for box, p in made)


def _resized(x: Sharded, axis: int, length: int) -> Any:
    if length <= x.shape[axis]:
        return between(x, axis, 0, length)
    shape = *x.shape[:axis], length - x.shape[axis], *x.shape[axis + 1 :]
    return x.plan.xp.concat(x, x.plan.xp.full(0, shape=shape, dtype=x.dtype), axis=axis)


def _long(x: Sharded, axis: int, *, is_inverse: bool) -> Any:
    """Transforms a signal, unscaled, as a matrix: its columns, and then its rows (Bailey, 1990)."""
    length, xp = x.shape[axis], x.plan.xp
    rows = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    if rows < min(len(x.plan.crew.workers), math.isqrt(length // 2)):
        return _by_convolution(x, axis, is_inverse=is_inverse)
    op, norm = (ops.IFFT, "forward") if is_inverse else (ops.FFT, "backward")

    def twiddled(box: Box, piece: Piece) -> Any:
        steps = _positions(piece, box, axis) * _positions(piece, box, axis + 1)
        return piece * _turns(steps, length, is_inverse).astype(x.dtype)

    matrix = xp.reshape(x, shape=(*x.shape[:axis], rows, length // rows, *x.shape[axis + 1 :]))
    matrix = swapped(
        _in_slabs(op, matrix, axis, axis + 1, None, norm).map(twiddled), axis, axis + 1
    )
    matrix = _in_slabs(op, matrix, axis, axis + 1, None, norm)
    return xp.reshape(joined(tiles_in_turn(matrix, slabs(matrix, axis))), shape=x.shape)


def _by_convolution(x: Sharded, axis: int, *, is_inverse: bool) -> Any:
    """Transforms a signal whose length has no useful factors, through a longer one (Bluestein)."""
    length, xp = x.shape[axis], x.plan.xp
    padded = 1 << (2 * length - 2).bit_length()

    def chirped(box: Box, piece: Piece) -> Any:
        steps = _positions(piece, box, axis)
        return piece * _turns(steps * steps, 2 * length, is_inverse).astype(x.dtype)

    def taps(box: Box, worker: int) -> Piece:
        steps = span_on(x.plan, worker, *box[0])
        steps = xp.minimum(steps, padded - steps)
        return _turns(steps * steps, 2 * length, not is_inverse).astype(x.dtype)

    layout = x.plan.crew.split(TensorSpec((padded,), x.dtype), 0)
    response = _long(Sharded.of(layout, taps), 0, is_inverse=False) / padded
    response = xp.reshape(response, shape=(padded, *[1] * (x.ndim - axis - 1)))
    spectrum = _long(_resized(x.map(chirped), axis, padded), axis, is_inverse=False)
    signal = between(_long(spectrum * response, axis, is_inverse=True), axis, 0, length)
    return balanced(signal.map(chirped))


def _positions(piece: Piece, box: Box, axis: int) -> Any:
    """Returns the places in the whole along one axis of a tile, shaped to broadcast over it."""
    shape = piece.shape[axis], *[1] * (piece.ndim - axis - 1)
    return piece.plan.xp.reshape(span_on(piece.plan, piece.worker, *box[axis]), shape=shape)


def _turns(steps: Piece, period: int, is_inverse: bool) -> Piece:
    """Returns roots of unity. Whole turns go first, while the numbers are exact."""
    xp = steps.plan.xp
    return xp.exp(xp.remainder(steps, period) * ((2j if is_inverse else -2j) * math.pi / period))  # type: ignore[no-any-return]
