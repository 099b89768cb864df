"""Functions that count values in bins."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand._array import distributions, searching
from farhand._array.data_types import result_type
from farhand._array.manipulation import stack, with_axes
from farhand._array.quantiles import percentile
from farhand._base.conversion import to_int
from farhand._tensor.arguments import as_given, optional
from farhand._tensor.fetch import fetch
from farhand._tensor.tensor import Tensor, apply
from farhand.numpy._operands import (
    cast,
    checked,
    filled,
    floating,
    from_parts,
    lined_up,
    require,
    tensor,
    tensors,
)
from farhand.numpy._routing import numpys
from farhand_core.dtypes import float64
from farhand_core.errors import InvalidTypeError
from farhand_core.ops.base.promotion import is_integral, require_real
from farhand_core.ops.searching import BINCOUNT


def _freedman_diaconis(x: Tensor, spread: float, span: Any) -> float:
    low, high = percentile(x, [25, 75]).tolist()
    return float(2 * (high - low) * x.size ** (-1 / 3))


def _doane(x: Tensor, spread: float, span: Any) -> float:
    n, deviation = x.size, x.std().item()
    if n <= 2 or not deviation:
        return 0
    skew = (((x - x.mean()) / deviation) ** 3).mean().item()
    return spread / (
        1 + math.log2(n) + math.log2(1 + abs(skew) / math.sqrt(6 * (n - 2) / ((n + 1) * (n + 3))))
    )


def _stone(x: Tensor, spread: float, span: Any) -> float:
    """Tries each number of bins, for the least cross-validated error."""
    n = x.size
    if n <= 1 or not spread:
        return 0
    counts = np.arange(1, max(100, math.isqrt(n)) + 1)
    shares = (distributions.histogram(x, count, span)[0] / n for count in counts.tolist())
    errors = (2 - (n + 1) * stack(p @ p for p in shares).numpy()) / (spread / counts)
    return float(spread / counts[errors.argmin()])


def _automatic(x: Tensor, spread: float, span: Any) -> float:
    sturges, root, robust = (_WIDTHS[rule](x, spread, span) for rule in ("sturges", "sqrt", "fd"))
    return min(max(robust, root / 2), sturges)


# The width of a bin by each rule, given the values, their spread and the histogram's range.
_WIDTHS: dict[str, Callable[[Tensor, float, Any], float]] = {
    "auto": _automatic,
    "doane": _doane,
    "fd": _freedman_diaconis,
    "rice": lambda x, spread, span: spread / (2 * x.size ** (1 / 3)),
    "scott": lambda x, spread, span: (24 * math.pi**0.5 / x.size) ** (1 / 3) * x.std().item(),
    "sqrt": lambda x, spread, span: spread / math.sqrt(x.size),
    "stone": _stone,
    "sturges": lambda x, spread, span: spread / (math.log2(x.size) + 1),
}


def _outer_edges(x: Tensor, span: Any) -> tuple[float, float]:
    if span is None:
        span = (x.min(), x.max()) if x.size else (0, 1)
    low, high = map(float, fetch(tuple(span)))
    require(-math.inf < low <= high < math.inf, f"bins can't span the range from {low} to {high}")
    return (low - 0.5, high + 0.5) if low == high else (low, high)


def _bins(x: Tensor, bins: Any, span: Any, weights: Any) -> Any:
    """Returns `bins`, with the name of a rule replaced by the number that it gives."""
    if not isinstance(bins, str):
        return bins
    require(bins in _WIDTHS, f"the rule for bins is one of {', '.join(_WIDTHS)}, not {bins!r}")
    if weights is not None:
        raise InvalidTypeError("a rule for the number of bins can't take weights")
    require_real(x._spec)
    low, high = _outer_edges(x, span)
    inside = x.reshape(-1) if span is None else x[(x >= low) & (x <= high)]
    if not inside.size:
        return 1
    spread = inside.max().item() - inside.min().item()
    width = _WIDTHS[bins](floating(inside), spread, (low, high))
    width = max(width, 1) if width and is_integral(x.dtype) else width
    return math.ceil((high - low) / width) if width else 1


@numpys
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Tensor, Tensor]:
    x, *given = tensors(a, *optional(weights))
    bins = _bins(x, bins, range, weights)
    if not given or given[0].dtype.kind != "c":
        return distributions.histogram(x, bins, range, bool(density), *given)
    real, edges = distributions.histogram(x, bins, range, False, given[0].real)
    counts = from_parts(real, distributions.histogram(x, edges, None, False, given[0].imag)[0])
    if density:
        counts = counts / cast(edges[1:] - edges[:-1], float64) / counts.sum()
    return counts, edges


@numpys
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Tensor:
    x = tensor(a)
    bins = _bins(x, bins, range, weights)
    # Only the extremes decide the edges.
    return distributions.histogram(stack([x.min(), x.max()]) if x.size else x, bins, range)[1]


@numpys
def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Tensor, list[Tensor]]:
    if getattr(sample, "ndim", None) == 2:
        columns = list(tensor(sample).T)
    elif isinstance(sample, list | tuple) and np.ndim(sample[0] if sample else 0):
        columns = tensors(*sample)
        columns = [cast(x, result_type(*columns)) for x in columns]
    else:
        columns = [with_axes(tensor(sample), 1)]
    require(
        {x.shape for x in columns} == {(columns[0].size,)},
        "histogramdd: the samples differ in shape",
    )
    is_one = not isinstance(bins, list | tuple) and np.ndim(bins) == 0
    bins = [bins] * len(columns) if is_one else bins
    spans = [None] * len(columns) if range is None else range
    require(len(bins) == len(spans) == len(columns), "histogramdd: needs bins for each dimension")
    edges = list(map(_edges, columns, bins, spans))
    # The first and the last slot of each axis take what lies outside the bins, and NaN.
    slots: Any = 0
    for x, limits in zip(columns, edges, strict=True):
        slots = (
            slots * (len(limits) + 1)
            + searching.searchsorted(limits, x, "right")
            - (x == limits[-1])
        )
    shape = [len(limits) + 1 for limits in edges]
    counts = apply(BINCOUNT, slots, *optional(weights), length=math.prod(shape))
    counts = counts.reshape(shape)[(slice(1, -1),) * len(shape)].astype(float64)
    if density:
        total = counts.sum()
        for axis, limits in enumerate(edges):
            counts = counts / lined_up(limits[1:] - limits[:-1], axis, len(edges))
        counts = counts / total
    return counts, edges


def _edges(x: Tensor, bins: Any, span: Any) -> Tensor:
    if np.ndim(bins) == 0:
        x = x if span is None else filled(0, 0, x, float64)
        return histogram_bin_edges(x, to_int(bins, "the number of bins"), span)
    edges = as_given(bins)
    require(edges.ndim == 1, f"the edges of bins are a vector, not of shape {edges.shape}")
    return checked(
        tensors(x, edges)[1].copy(), edges[:-1] <= edges[1:], "the edges of bins must ascend"
    )


@numpys
def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Tensor, ...]:
    is_shared = (isinstance(bins, list | tuple) or np.ndim(bins)) and len(bins) not in (1, 2)
    counts, edges = histogramdd(
        [x, y], [bins, bins] if is_shared else bins, range, density, weights
    )
    return counts, *edges


@numpys
def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Tensor:
    return searching.bincount(x, weights, minlength)


@numpys
def digitize(x: Any, bins: Any, right: bool = False) -> Tensor:
    edges = as_given(bins)
    x, bins = tensors(x, edges)
    if "c" in (x.dtype.kind, edges.dtype.kind):
        raise InvalidTypeError("digitize: needs real numbers")
    require(edges.ndim == 1, f"digitize: the bins are a vector, not of shape {edges.shape}")
    side: Any = "left" if right else "right"
    if ((edges[1:] >= edges[:-1]) | (edges[1:] != edges[1:])).all():
        return searching.searchsorted(bins, x, side)
    require((edges[1:] <= edges[:-1]).all(), "digitize: the bins must ascend or descend")
    return len(bins) - searching.searchsorted(bins[::-1], x, side)
