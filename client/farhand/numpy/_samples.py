"""Functions on sampled signals: differences, integrals, interpolation, convolution and windows."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand._array import creation, elementwise, statistics
from farhand._array.data_types import result_type
from farhand._array.manipulation import concat, pad, with_axes
from farhand._array.searching import searchsorted, where
from farhand._array.sorting import argsort
from farhand._tensor.arguments import as_given, optional, scalar_if_0d, to_axes
from farhand._tensor.tensor import Tensor, apply
from farhand.numpy._math import i0
from farhand.numpy._operands import (
    axis_in,
    cast,
    check_cast,
    floating,
    from_parts,
    lined_up,
    require,
    tensor,
    tensors,
)
from farhand.numpy._routing import implements, numpys
from farhand_core.dtypes import float64
from farhand_core.errors import InvalidTypeError
from farhand_core.ops.base.calculus import sliced
from farhand_core.ops.base.promotion import axes_of, inexact, is_integral, require_real
from farhand_core.ops.sliding import CORRELATE

# Whether `unwrap` casts before it takes differences, which depends on NumPy's version.
_UNWRAP_CASTS_FIRST = np.unwrap(np.array([1, 0], np.uint8))[1] == 0


@numpys
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    return statistics.diff(tensor(a), n, axis, prepend=prepend, append=append)


@numpys
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Tensor:
    x = tensor(ary).reshape(-1)
    parts = [part for part in (to_begin, x[1:] - x[:-1], to_end) if part is not None]
    for part in (parts := tensors(*parts)):
        check_cast("ediff1d", part.dtype, x.dtype, "same_kind")
    return concat([cast(part, x.dtype) for part in parts], None)


@numpys
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    y = tensor(f)
    if y.dtype.kind == "b":
        raise InvalidTypeError("gradient: not defined for bool")
    y = floating(y)
    axes = axes_of(y.shape, to_axes(axis))
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and np.ndim(spacings[0]) == 0:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise InvalidTypeError(f"gradient: {len(spacings)} spacings don't fit the axes {axes}")
    require(edge_order <= 2, f"gradient: the edge_order is 1 or 2, not {edge_order}")
    slopes = [_slopes(y, *pair, edge_order) for pair in zip(axes, spacings, strict=True)]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _slopes(y: Tensor, axis: int, spacing: Any, order: int) -> Tensor:
    """Differentiates the parabola through each three samples, or at the ends perhaps a line."""
    length = y.shape[axis]
    require(length > order, f"gradient: needs {order + 1} samples, but axis {axis} has {length}")

    def part(values: Any, start: int | None, stop: int | None) -> Any:
        return sliced(values, axis - y.ndim, start, stop) if np.ndim(values) else values

    if np.shape(spacing) == (length,) and isinstance(given := as_given(spacing), np.ndarray):
        gaps = np.diff(given.astype(inexact(given.dtype)))
        spacing = gaps[0] if (gaps == gaps[0]).all() else given
    if np.ndim(spacing) == 0:
        steps = spacing
        inner = (part(y, 2, None) - part(y, None, -2)) / (2.0 * steps)
    else:
        points = floating(tensors(y, spacing)[1])
        require(points.shape == (length,), f"gradient: axis {axis} needs {length} coordinates")
        steps = lined_up(points[1:] - points[:-1], axis, y.ndim)
        chords = (part(y, 1, None) - part(y, None, -1)) / steps
        before, after = part(steps, None, -1), part(steps, 1, None)
        inner = (part(chords, None, -1) * after + part(chords, 1, None) * before) / (before + after)
        if isinstance(spacing, Tensor):  # even steps leave out the middle sample, even a NaN
            across = (part(y, 2, None) - part(y, None, -2)) / (before + after)
            inner = where((steps == steps[0]).all() & (inner != inner), across, inner)
    first = (part(y, 1, 2) - part(y, 0, 1)) / part(steps, 0, 1)
    last = (part(y, -1, None) - part(y, -2, -1)) / part(steps, -1, None)
    if order != 1:  # a chord's slope is the mean of the parabola's at its ends
        first, last = 2 * first - part(inner, 0, 1), 2 * last - part(inner, -1, None)
    return cast(concat([first, inner, last], axis), y.dtype)


@numpys
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    y, *points = tensors(y, *optional(x))
    back = axis_in(y, axis) - y.ndim
    if points and points[0].ndim == 1:
        dx = lined_up(statistics.diff(points[0]), back + y.ndim, y.ndim)
    elif points:
        dx = statistics.diff(points[0], axis=axis)
    areas = dx * (sliced(y, back, 1, None) + sliced(y, back, None, -1)) / 2.0
    return statistics.sum(areas, axis)


@numpys
def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi) -> Tensor:
    x = tensor(p)
    if _UNWRAP_CASTS_FIRST:
        x = cast(x, result_type(x, period))
    jumps = statistics.diff(x, axis=axis)
    dtype = result_type(jumps, period)
    half = period // 2 if is_integral(dtype) else period / 2
    wrapped = (jumps + half) % period - half
    if not is_integral(dtype) or period % 2 == 0:  # half a period goes the way that it came
        wrapped = where((wrapped == -half) & (jumps > 0), half, wrapped)
    corrections = where(
        abs(jumps) < (period / 2 if discont is None else discont), 0, wrapped - jumps
    )
    rest = sliced(x, axis, 1, None) + corrections.cumsum(axis)
    return concat([cast(sliced(x, axis, 0, 1), dtype), cast(rest, dtype)], axis)


@numpys
def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Tensor:
    x, xp, fp = (cast(t, result_type(t, float64)) for t in tensors(x, xp, fp))
    require_real(x._spec, xp._spec)
    require(
        xp.ndim == 1 and xp.shape == fp.shape,
        f"interp: needs two vectors of one length, not {xp.shape} and {fp.shape}",
    )
    require(xp.size or not x.size, "interp: there are no samples")
    if period is not None:
        require(period != 0, "interp: the period can't be 0")
        period, left, right = abs(period), None, None
        order = argsort(xp := xp % period)
        x, xp, fp = x % period, xp[order], fp[order]
        xp, fp = concat([xp[-1:] - period, xp, xp[:1] + period]), concat([fp[-1:], fp, fp[:1]])
    if not x.size:
        return cast(x, fp.dtype).copy()
    if len(xp) == 1:
        result = fp[0]
    elif fp.dtype.kind == "c":
        result = from_parts(_on_lines(x, xp, fp.real), _on_lines(x, xp, fp.imag))
    else:
        result = _on_lines(x, xp, fp)
    result = where(x < xp[0], fp[0] if left is None else left, result)
    return scalar_if_0d(
        cast(where(x > xp[-1], fp[-1] if right is None else right, result), fp.dtype)
    )


def _on_lines(x: Tensor, xp: Tensor, fp: Tensor) -> Tensor:
    """Works out a line for each interval, which leaves little to do for each of `x`."""
    isfinite = elementwise.isfinite
    ends, next_values = (concat([values[1:], values[-1:]]) for values in (xp, fp))
    slopes = (next_values - fp) / where(ends == xp, 1, ends - xp)
    # As in NumPy, a line that starts at an infinity is taken from its end, or else as level.
    from_start, is_level = isfinite(xp) & isfinite(fp), fp == next_values
    bases, origins = where(from_start, fp, next_values), where(from_start, xp, ends)
    slopes = where(is_level & ~isfinite(slopes), 0, slopes)
    origins = where(is_level & ~isfinite(origins), 0, origins)
    below = (searchsorted(xp, x, "right") - 1).clip(0)
    result = (x - origins[below]) * slopes[below] + bases[below]
    # At a sample, the result is that sample even beside an infinite or a repeated one.
    return where(x == xp[below], fp[below], result)


@numpys
def convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    x, taps = sorted(_signals(*(with_axes(x, 1) for x in tensors(a, v))), key=len, reverse=True)
    return _slid(x, taps[::-1], mode)


@numpys
def correlate(a: Any, v: Any, mode: str = "valid") -> Tensor:
    x, taps = _signals(*tensors(a, v))
    if len(x) >= len(taps):
        return _slid(x, taps.conj(), mode)
    return _slid(taps.conj(), x, mode)[::-1].copy()


def _signals(*signals: Tensor) -> tuple[Tensor, ...]:
    for x in signals:
        require(x.ndim == 1 and x.size, f"a signal is a vector with elements, unlike {x.shape}")
    return signals


def _slid(x: Tensor, taps: Tensor, mode: Any) -> Tensor:
    """Returns the sums of products of `taps` with each stretch of `x`, which is no shorter."""
    reach = len(taps) - 1
    margins = {"valid": (0, 0), "same": (len(taps) // 2, reach // 2), "full": (reach, reach)}
    require(mode in margins, f"the mode is 'valid', 'same' or 'full', not {mode!r}")
    return apply(CORRELATE, x if mode == "valid" else pad(x, margins[mode]), taps)


def _window(M: Any, shape: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns `shape` at `M` points from -1 to 1."""
    if M <= 1:
        return creation.ones(int(M == 1))
    return shape(creation.arange(1.0 - float(M), M, 2, float64) / (float(M) - 1))


def _cosines(name: str, constant: float, *weights: float) -> Callable[..., Tensor]:
    def shape(t: Tensor) -> Any:
        return sum(
            (w * elementwise.cos(k * math.pi * t) for k, w in enumerate(weights, 1)), constant
        )

    def window(M: Any) -> Tensor:
        return _window(M, shape)

    return implements(name=name)(window)


blackman = _cosines("blackman", 0.42, 0.5, 0.08)
hamming = _cosines("hamming", 0.54, 0.46)
hanning = _cosines("hanning", 0.5, 0.5)


@numpys
def bartlett(M: Any) -> Tensor:
    return _window(M, lambda t: 1 - abs(t))


@numpys
def kaiser(M: Any, beta: Any) -> Tensor:
    beta = beta if isinstance(beta, Tensor) else float(beta)
    return _window(M, lambda t: i0(beta * elementwise.sqrt(1 - t * t)) / i0(beta))
