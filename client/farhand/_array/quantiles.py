"""Quantiles, by each of NumPy's methods."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand._array.creation import asarray, full
from farhand._array.data_types import result_type
from farhand._array.elementwise import ceil, floor, isinf, isnan, round
from farhand._array.manipulation import broadcast_to, expand_dims, moveaxis, stack
from farhand._array.searching import take_along_axis, where
from farhand._array.sorting import argsort, sort
from farhand._base.conversion import to_array
from farhand._runtime.recorder import require_constants
from farhand._tensor.arguments import AxesLike, TensorLike, scalar_if_0d, to_axes
from farhand._tensor.tensor import Tensor, as_tensor, meeting_place
from farhand_core.dtypes import DType, float64, int64
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops.base.promotion import accumulator, axes_of, inexact, is_integral

_Place = Callable[[Any, Tensor], Tensor]
"""Gives the position of the share `q` among `n` sorted values."""


def _plotting(alpha: float, beta: float) -> _Place:
    """One of the continuous rules of Hyndman and Fan."""
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


def _between(place: Tensor) -> Tensor:
    return (floor(place) + ceil(place)) / 2


# These pick one of the values.
_CHOOSING: dict[str, _Place] = {
    "closest_observation": lambda n, q: round(n * q) - 1,
    "higher": lambda n, q: ceil((n - 1) * q),
    "inverted_cdf": lambda n, q: ceil(n * q - 1),
    "lower": lambda n, q: floor((n - 1) * q),
    "nearest": lambda n, q: round((n - 1) * q),
}
_INTERPOLATING: dict[str, _Place] = {
    "averaged_inverted_cdf": lambda n, q: (ceil(n * q - 1) + floor(n * q)) / 2,
    "hazen": _plotting(0.5, 0.5),
    "interpolated_inverted_cdf": _plotting(0, 1),
    "linear": lambda n, q: (n - 1) * q,
    "median_unbiased": _plotting(1 / 3, 1 / 3),
    "midpoint": lambda n, q: _between((n - 1) * q),
    "normal_unbiased": _plotting(3 / 8, 3 / 8),
    "weibull": _plotting(0, 0),
}


def quantile(
    x: TensorLike, /, q: TensorLike, axis: AxesLike = None, *, keepdims: bool = False
) -> Tensor:
    """Returns the value below which the share `q` of `x` lies, interpolating linearly.

    Several shares add their axes to the front of the result. Any NaN makes it NaN.
    """
    return quantiles("quantile", as_tensor(x), q, axis, keepdims)


def percentile(
    x: TensorLike, /, q: TensorLike, axis: AxesLike = None, *, keepdims: bool = False
) -> Tensor:
    """Returns `quantile` for a `q` that runs from 0 to 100."""
    return quantiles("percentile", as_tensor(x), q, axis, keepdims)


def quantiles(
    name: str,
    x: Tensor,
    q: Any,
    axis: AxesLike,
    keepdims: bool,
    method: str = "linear",
    weights: Tensor | None = None,
) -> Tensor:
    """Does what NumPy's function `name` does. `weights` broadcast to `x`."""
    require_constants(name, [q])
    whole, skips = 100 if "percentile" in name else 1, name.startswith("nan")
    shares = to_array(q, float64) / whole
    if not np.all((shares >= 0) & (shares <= 1)):
        raise InvalidArgumentError(f"{name}: q must be from 0 to {whole}, not {q}")
    if method not in _CHOOSING | _INTERPOLATING:
        known = ", ".join(sorted(_CHOOSING | _INTERPOLATING))
        raise InvalidArgumentError(f"{name}: the method is one of {known}, not {method!r}")
    if x.dtype.kind == "c" or (x.dtype.kind == "b" and method not in _CHOOSING):
        raise InvalidTypeError(f"{name}: needs real numbers, not {x.dtype}")
    axes = axes_of(x.shape, to_axes(axis))
    count: Any = math.prod(x.shape[one] for one in axes)
    if count == 0 and not skips:
        raise InvalidArgumentError(f"{name}: the axes {axes} of the shape {x.shape} are empty")
    dtype = inexact(x.dtype if type(q) in (int, float) else result_type(x, to_array(q)))

    def as_rows(values: Tensor) -> Tensor:
        moved = moveaxis(broadcast_to(values, x.shape), axes, tuple(range(len(axes))))
        return moved.reshape(count, *moved.shape[len(axes) :])

    rows = as_rows(x)
    if count == 0:
        rows = full((1, *rows.shape[1:]), math.nan, inexact(x.dtype), device=meeting_place(x))
    if weights is not None and count:
        order = argsort(rows, 0)
        rows = take_along_axis(rows, order, 0)
        weights = take_along_axis(as_rows(weights), order, 0)
        places = _weighted_places(where(isnan(rows), 0, weights) if skips else weights, shares)
    else:
        rows = sort(rows, 0, stable=False)
        column = asarray(shares.reshape(-1, *(1,) * (rows.ndim - 1)), device=meeting_place(x))
        count = (~isnan(rows)).sum(0).clip(1) if skips else count
        places = (_CHOOSING | _INTERPOLATING)[method](count, column).clip(0, count - 1)
    result = _picked(rows, places) if method in _CHOOSING else _interpolated(rows, places, dtype)
    if not skips and not is_integral(x.dtype):
        result = where(isnan(rows[-1]), math.nan, result)
    result = result.reshape(shares.shape + rows.shape[1:])
    if keepdims:
        return expand_dims(result, [shares.ndim + one for one in axes])
    return scalar_if_0d(result)


def _picked(rows: Tensor, places: Tensor) -> Tensor:
    return take_along_axis(rows, places.astype(int64, copy=False), 0)


def _interpolated(rows: Tensor, places: Tensor, dtype: DType) -> Tensor:
    # As in NumPy, the interpolation starts from the nearer neighbour, which rounds better.
    below, above, is_low = floor(places), ceil(places), places % 1 < 0.5
    ends = where(is_low, below, above), where(is_low, above, below)
    near, far = (_picked(rows, end).astype(accumulator(dtype), copy=False) for end in ends)
    between = near + (far - near) * abs(places - ends[0]).astype(near.dtype, copy=False)
    return where(isinf(near) & (near != -far), near, between).astype(dtype, copy=False)


def _weighted_places(weights: Tensor, shares: Any) -> Tensor:
    """Returns the first place at which the sorted values' weights reach each share, and pass 0."""
    totals = weights.cumsum(0, float64)
    reached = totals / totals[-1]
    counts = [((reached < share) | (reached == 0)).sum(0) for share in shares.reshape(-1).tolist()]
    return stack(counts).clip(0, len(weights) - 1)
