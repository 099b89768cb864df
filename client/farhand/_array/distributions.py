"""Functions that describe how values are distributed: histograms and covariances."""

from __future__ import annotations

from typing import Any

import numpy as np

from farhand._array.creation import asarray
from farhand._array.data_types import result_type
from farhand._array.manipulation import vstack
from farhand._array.statistics import diff
from farhand._base.conversion import to_array
from farhand._runtime.recorder import obstruct, require_constants
from farhand._tensor.arguments import (
    TensorLike,
    as_tensors,
    optional,
    to_float,
)
from farhand._tensor.fetch import fetch
from farhand._tensor.tensor import Tensor, apply
from farhand_core.dtypes import float64
from farhand_core.errors import InvalidArgumentError, InvalidTypeError, translate
from farhand_core.ops.histograms import BIN_EDGES, HISTOGRAM, edge_dtype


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
    values, *given = as_tensors(x, *optional(weights))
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
    parts = as_tensors(x, *optional(y))
    if any(part.ndim > 2 for part in parts):
        shapes = " and ".join(str(part.shape) for part in parts)
        raise InvalidArgumentError(f"cov: needs vectors or matrices, but got {shapes}")
    rows = vstack([part if rowvar else part.T for part in parts])
    rows = rows.astype(result_type(rows, float64), copy=False)
    centred = rows - rows.mean(axis=1, keepdims=True)
    freedom = rows.shape[1] - (int(not bias) if ddof is None else to_float(ddof, "ddof"))
    adjoint = centred.T.conj() if rows.dtype.kind == "c" else centred.T
    return (centred @ adjoint / max(freedom, 0)).squeeze()
