"""Ops that slide a window along one axis."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from farhand_core.dtypes import Array
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.base import threads
from farhand_core.ops.base.calculus import conj
from farhand_core.ops.base.labels import WHOLE, Labels, Specs, subscripts
from farhand_core.ops.base.operands import axis_index, broadcast, check_tensor, common_dtype
from farhand_core.ops.base.promotion import accumulator, grown, require_tensors
from farhand_core.ops.base.registry import Cut, Namespace, Pullback, define
from farhand_core.ops.base.scratch import copies
from farhand_core.ops.chain import define_twin
from farhand_core.ops.gathers import scatter_into_zeros
from farhand_core.ops.products import multilinear
from farhand_core.specs import TensorSpec

_STRETCH = 1 << 15
_SHORT_ROW = 1 << 11
"""Products in a row, below which a call for each row costs more than they do."""


def _windows_infer(x: TensorSpec, *, axis: int, size: int, step: int) -> TensorSpec:
    check_tensor(x)
    shape = list(x.shape)
    length, reach = shape[axis_index(axis, x.ndim)], (operator.index(size) - 1) * step
    if size < 0 or operator.index(step) < 0 or (size == 0 and step != 1):
        raise InvalidArgumentError(f"a window can't have {size} elements that lie {step} apart")
    if length is not None and reach >= length:
        raise InvalidArgumentError(f"a window of {reach + 1} is larger than the axis of {length}")
    shape[axis] = grown(length, -reach)
    return TensorSpec((*shape, size), x.dtype)


def _windows_axes(operands: Specs, results: Specs, *, axis: int, **_: int) -> Labels:
    ndim = operands[0].ndim
    term = [WHOLE if one == axis % ndim else one for one in range(ndim)]
    return Labels([term], [[*term, WHOLE]])


def _windows(xp: Namespace, x: Array, *, axis: int, size: int, step: int) -> Any:
    shape = _windows_infer(TensorSpec(x.shape, x.dtype), axis=axis, size=size, step=step).shape
    if 0 in shape:
        return xp.empty(shape, x.dtype)
    if xp is not np:
        return xp.lib.stride_tricks.as_strided(x, shape, (*x.strides, x.strides[axis] * step))
    # `as_strided` would hide which array owns the memory.
    memory = (x.base if isinstance(x.base, np.ndarray) else x).ravel("K")
    if not np.may_share_memory(memory, x):
        memory = (x := x.copy()).ravel()
    offset, strides = x.ctypes.data - memory.ctypes.data, (*x.strides, x.strides[axis] * step)
    windows = np.ndarray(shape, x.dtype, memory.view(np.uint8), offset, strides)
    windows.flags.writeable = False
    return windows


def _windows_vjp(xp: Namespace, g: Any, out: Any, x: Any, *, axis: int, **window: int) -> Any:
    axis %= x.ndim
    origins = xp.apply_op("windows", xp.arange(x.shape[axis]), axis=0, **window)
    pattern: Any = ("all",) * axis + ("index",)
    return scatter_into_zeros(xp, x.shape, xp.moveaxis(g, -1, axis + 1), [origins], pattern)


WINDOWS = define(
    name="windows",
    infer=_windows_infer,
    axes=_windows_axes,
    kernel=_windows,
    aliases=True,
    vjp=[Pullback(_windows_vjp)],
    linear=True,
)
"""A view with a new last axis: at each place along `axis`, `size` elements `step` apart."""


def _correlate_infer(x: TensorSpec, taps: TensorSpec) -> TensorSpec:
    require_tensors(x, taps, ndim=1)
    length, count = x.shape[-1], taps.shape[-1]
    is_known = length is not None and count is not None
    if is_known and not 0 < count <= length:
        raise InvalidArgumentError(f"can't slide {count} taps along {length} samples")
    rows = broadcast(x.shape[:-1], taps.shape[:-1])
    return TensorSpec((*rows, length - count + 1 if is_known else None), common_dtype(x, taps))


def _correlate(xp: Namespace, x: Array, taps: Array) -> Any:
    spec = _correlate_infer(TensorSpec(x.shape, x.dtype), TensorSpec(taps.shape, taps.dtype))
    rows, wide = spec.shape[:-1], accumulator(spec.dtype)
    x, taps = (xp.broadcast_to(a, (*rows, a.shape[-1])) for a in (x, taps))

    def row(index: tuple[int, ...]) -> Any:
        return xp.convolve(xp.asarray(x[index], wide), xp.asarray(taps[index], wide)[::-1], "valid")

    if not rows and threads.is_large(xp, spec):
        return _in_stretches(x.astype(wide, copy=False), taps.astype(wide)[::-1], spec)
    if not rows:
        return row(()).astype(spec.dtype, copy=False)
    if spec.shape[-1] * taps.shape[-1] < _SHORT_ROW:
        windows = _windows(xp, x, axis=x.ndim - 1, size=taps.shape[-1], step=1)
        return xp.einsum("...ki,...i->...k", windows, taps, dtype=wide).astype(
            spec.dtype, copy=False
        )
    result = xp.empty(spec.shape, spec.dtype)
    for index in np.ndindex(rows):
        result[index] = row(index)
    return result


def _in_stretches(x: Array, weights: Array, spec: TensorSpec) -> Array:
    """Convolves a long signal on all threads, in stretches that the cache holds."""
    result = np.empty(spec.shape, spec.dtype)

    def convolve(part: slice) -> None:
        result[part] = np.convolve(x[part.start : part.stop + len(weights) - 1], weights, "valid")

    threads.share_out(convolve, threads.even_blocks(spec.size, spec.size // _STRETCH))
    return result


def _samples_vjp(xp: Namespace, g: Any, out: Any, x: Any, taps: Any) -> Any:
    margins = [(0, 0)] * (g.ndim - 1) + [(taps.shape[-1] - 1,) * 2]
    return xp.apply_op("chain_correlate", xp.pad(g, margins), conj(xp, taps[..., ::-1]))


def _taps_vjp(xp: Namespace, g: Any, out: Any, x: Any, taps: Any) -> Any:
    return xp.apply_op("chain_correlate", conj(xp, x), g)


CORRELATE = define(
    name="correlate",
    infer=_correlate_infer,
    axes=subscripts("..._,..._->..._"),
    kernel=_correlate,
    scratch=copies(2),
    cut=Cut(),
    vjp=[Pullback(_samples_vjp, (1,)), Pullback(_taps_vjp, (0,))],
    jvp=multilinear("chain_correlate"),
)
"""Sums `x[..., k + i] * taps[..., i]` over `i`, for each `k` at which the taps fit."""

define_twin(CORRELATE)
