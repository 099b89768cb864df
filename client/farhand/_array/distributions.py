"""Functions that describe how values are distributed: quantiles, histograms and covariances."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from farhand._array.creation import asarray
from farhand._array.data_types import result_type
from farhand._array.elementwise import isinf, isnan
from farhand._array.manipulation import expand_dims, moveaxis, vstack
from farhand._array.searching import where
from farhand._array.sorting import sort
from farhand._array.statistics import diff
from farhand._base.conversion import to_array
from farhand._runtime.recorder import obstruct, require_constants
from farhand._tensor.arguments import (
    AxesLike,
    TensorLike,
    as_tensors,
    scalar_if_0d,
    to_axes,
    to_float,
)
from farhand._tensor.fetch import fetch
from farhand._tensor.tensor import Tensor, apply, as_tensor
from farhand_core.dtypes import float64
from farhand_core.errors import InvalidArgumentError, InvalidTypeError, translate
from farhand_core.ops.base.promotion import accumulator, axes_of, inexact
from farhand_core.ops.histograms import BIN_EDGES, HISTOGRAM, edge_dtype


def quantile(
    x: TensorLike, /, q: TensorLike, axis: AxesLike = None, *, keepdims: bool = False
) -> Tensor:
    """Returns the value below which the share `q` of `x` lies, interpolating linearly.

    Several shares add their axes to the front of the result. Any NaN makes it NaN.
    """
    return _quantiles("quantile", as_tensor(x), q, 1, axis, keepdims)


def percentile(
    x: TensorLike, /, q: TensorLike, axis: AxesLike = None, *, keepdims: bool = False
) -> Tensor:
    """Returns `quantile` for a `q` that runs from 0 to 100."""
    return _quantiles("percentile", as_tensor(x), q, 100, axis, keepdims)


def _quantiles(name: str, x: Tensor, q: Any, whole: int, axis: AxesLike, keepdims: bool) -> Tensor:
    require_constants(name, [q])
    shares = to_array(q, float64) / whole
    if not np.all((shares >= 0) & (shares <= 1)):
        raise InvalidArgumentError(f"{name}: q must be from 0 to {whole}, not {q}")
    if x.dtype.kind in "bc":
        raise InvalidTypeError(f"{name}: needs real numbers, not {x.dtype}")
    axes = axes_of(x.shape, to_axes(axis))
    count = math.prod(x.shape[one] for one in axes)
    if count == 0:
        raise InvalidArgumentError(f"{name}: the axes {axes} of the shape {x.shape} are empty")
    dtype = inexact(x.dtype if type(q) in (int, float) else result_type(x, to_array(q)))

    rows = moveaxis(x, axes, tuple(range(len(axes))))
    rows = sort(rows.reshape(count, *rows.shape[len(axes) :]), axis=0, stable=False)
    place = np.asarray(shares * (count - 1))
    # As in NumPy, the interpolation starts from the nearer neighbour, which rounds better.
    ends = np.stack([np.floor(place), np.ceil(place)])
    ends = np.where(place % 1 < 0.5, ends, ends[::-1])
    near, far = (
        rows[np.asarray(end, np.int64)].astype(accumulator(dtype), copy=False) for end in ends
    )
    weight = np.reshape(abs(place - ends[0]), place.shape + (1,) * (rows.ndim - 1))
    between = near + (far - near) * weight.astype(near.dtype)
    between = where(isinf(near) & (near != -far), near, between)
    result = where(isnan(rows[-1]), math.nan, between).astype(dtype, copy=False)
    if keepdims:
        return expand_dims(result, [place.ndim + one for one in axes])
    return scalar_if_0d(result)


def histogram(
    x: TensorLike,
    /,
    bins: int | TensorLike = 10,
    range: tuple[float, float] | None = None,
    density: bool = False,
    weights: TensorLike | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns how many of the values fall into each bin, and the bins' edges.

    Args:
        bins: How many equal bins there are, or their ascending edges. A bin includes its lower
            edge, and the last one its upper edge too.
        range: What equal bins span. By default, from the least of `x` to the greatest.
        density: Whether to scale the counts so that the area under them is 1.
        weights: What each value counts for, in the shape of `x`.
    """
    values, *given = as_tensors(x, *(() if weights is None else (weights,)))
    if values.dtype.kind == "c":
        raise InvalidTypeError(f"histogram: needs real numbers, not {values.dtype}")
    if given and given[0].shape != values.shape:
        raise InvalidArgumentError(
            f"histogram: weights of shape {given[0].shape} don't match {values.shape}"
        )
    values = values.reshape(-1)
    limits = _bin_edges(values, bins, range)
    counts = apply(HISTOGRAM, values, limits, *(w.reshape(-1) for w in given))
    if range is None and np.ndim(bins) == 0:
        reason = "histogram: edges that span the values have no derivative; pass a range"
        obstruct(reason, values.handle, limits.handle)
    if density:
        counts = counts / diff(limits).astype(float64) / counts.sum()
    elif given:
        counts = counts.astype(given[0].dtype, copy=False)
    return counts, limits


def _bin_edges(values: Tensor, bins: Any, span: tuple[float, float] | None) -> Tensor:
    if isinstance(bins, str):
        raise InvalidTypeError(f"histogram: bins is a count or the edges, not the rule {bins!r}")
    require_constants("histogram", () if span is None else span)
    bins = to_array(bins)[()]
    if (
        span is None
        and bins.dtype.kind in "iu"
        and bins.ndim == 0 < bins
        and values._spec.shape != (0,)
    ):
        return apply(BIN_EDGES, values.min(), values.max(), bins=int(bins))
    sample = np.empty(0, edge_dtype(values.dtype))
    try:
        edges = np.histogram_bin_edges(sample, bins, None if span is None else fetch(tuple(span)))
    except (TypeError, ValueError) as error:
        raise translate(error, "histogram") from None
    return asarray(edges, device=values.device)


def cov(
    x: TensorLike,
    /,
    y: TensorLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
) -> Tensor:
    """Returns the covariance matrix of variables that are rows, or without `rowvar`, columns.

    `y` holds more variables. For N observations the divisor is `N - ddof`, where `ddof` is by
    default 1, or 0 with `bias`. The result has double precision, as NumPy's does.
    """
    parts = as_tensors(x, *(() if y is None else (y,)))
    if any(part.ndim > 2 for part in parts):
        shapes = " and ".join(str(part.shape) for part in parts)
        raise InvalidArgumentError(f"cov: needs vectors or matrices, but got {shapes}")
    rows = vstack([part if rowvar else part.T for part in parts])
    rows = rows.astype(result_type(rows, float64), copy=False)
    centred = rows - rows.mean(axis=1, keepdims=True)
    freedom = rows.shape[1] - (int(not bias) if ddof is None else to_float(ddof, "ddof"))
    adjoint = centred.T.conj() if rows.dtype.kind == "c" else centred.T
    return (centred @ adjoint / max(freedom, 0)).squeeze()
