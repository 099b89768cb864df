"""Averages, medians, quantiles and correlations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from farhand._array import distributions, elementwise, statistics
from farhand._array.data_types import result_type
from farhand._array.manipulation import broadcast_to, moveaxis, vstack
from farhand._array.quantiles import quantiles
from farhand._tensor.arguments import as_given, optional, scalar_if_0d, to_axes
from farhand._tensor.fetch import confirmed
from farhand._tensor.outputs import stored
from farhand._tensor.tensor import Tensor, apply
from farhand.numpy._operands import (
    cast,
    checked,
    filled,
    floating,
    from_parts,
    require,
    tensor,
    tensors,
)
from farhand.numpy._routing import implements, numpys
from farhand_core.dtypes import float64
from farhand_core.errors import InvalidTypeError
from farhand_core.ops.base.promotion import axes_of, inexact, is_integral
from farhand_core.ops.identities import TOTAL_WEIGHT


def _weights_for(x: Tensor, weights: Tensor, axis: Any) -> Tensor:
    """Returns weights that broadcast to `x`. They come in its shape, or in that of `axis`."""
    if weights.shape == x.shape:
        return weights
    if axis is None:
        raise InvalidTypeError(f"weights of shape {weights.shape} for {x.shape} need an axis")
    axes = axes_of(x.shape, to_axes(axis))
    fits = weights.shape == tuple(x.shape[one] for one in axes)
    require(fits, f"weights of shape {weights.shape} don't match the axes {axes} of {x.shape}")
    return moveaxis(weights[..., *(None,) * (x.ndim - len(axes))], [*range(len(axes))], axes)


@numpys
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    if weights is None:
        mean = statistics.mean(x := tensor(a), axis, keepdims=keepdims)
        total = filled((), x.size / mean.size, mean) if returned else mean
    else:
        x, weights = tensors(a, weights)
        weights = cast(_weights_for(x, weights, axis), result_type(inexact(x.dtype), weights))
        total = confirmed(apply(TOTAL_WEIGHT, weights.sum(axis, keepdims=keepdims)))
        mean = (x * weights).sum(axis, keepdims=keepdims) / total
    return (mean, scalar_if_0d(broadcast_to(total, mean.shape).copy())) if returned else mean


@numpys
def median(
    a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
) -> Tensor:
    return stored("median", statistics.median(tensor(a), axis, keepdims=keepdims), out)


@numpys
def nanmedian(
    a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
) -> Tensor:
    if is_integral((x := tensor(a)).dtype):
        return median(x, axis, out, keepdims=keepdims)
    return stored("nanmedian", quantiles("nanmedian", x, 0.5, axis, keepdims), out)


def _quantile(name: str) -> Callable[..., Tensor]:
    def quantile(
        a: Any,
        q: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: Any = None,
    ) -> Tensor:
        if weights is None:
            return stored(name, quantiles(name, tensor(a), q, axis, keepdims, method), out)
        require(method == "inverted_cdf", f"{name}: only the method 'inverted_cdf' takes weights")
        x, weights = tensors(a, weights)
        weights = _weights_for(x, weights, axis)
        found = quantiles(name, x, q, axis, keepdims, method, weights)
        totals = weights.sum(axis, float64)
        are_valid = (weights >= 0).all() & ((totals > 0) & elementwise.isfinite(totals)).all()
        message = f"{name}: the weights must be finite, not negative and not all zero"
        return stored(name, checked(found, are_valid, message), out)

    return implements(name=name)(quantile)


quantile, percentile = _quantile("quantile"), _quantile("percentile")
nanquantile, nanpercentile = _quantile("nanquantile"), _quantile("nanpercentile")


@numpys
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Tensor:
    require(ddof is None or ddof == int(ddof), f"cov: ddof is an integer, not {ddof}")
    parts = tensors(m, *optional(y))
    if fweights is None and aweights is None:
        return cast(distributions.cov(parts[0], y, rowvar, bias, ddof), dtype)
    require(all(x.ndim <= 2 for x in parts), "cov: needs vectors or matrices")
    rows = vstack([x if rowvar else x.T for x in parts])
    rows = cast(rows, result_type(rows, float64))
    given = [as_given(w) for w in (fweights, aweights) if w is not None]
    if any(w.shape != rows.shape[1:] for w in given):
        raise RuntimeError(f"cov: needs a weight for each of the {rows.shape[1]} observations")
    if fweights is not None and (given[0] % 1 != 0).any():
        raise InvalidTypeError("cov: fweights are frequencies, so they must be whole numbers")
    for w in given:
        rows = checked(rows, w >= 0, "cov: the weights can't be negative")
    _, *factors = map(floating, tensors(rows, *given))
    weights = factors[0] * factors[1] if factors[1:] else factors[0]
    mean, total = average(rows, 1, weights, returned=True)
    share = 1 if aweights is None else (weights * factors[-1]).sum() / total[0].real
    freedom = total[0].real - (int(not bias) if ddof is None else ddof) * share
    centred = rows - mean[:, None]
    return cast((centred @ (centred * weights).T.conj() / freedom.clip(0)).squeeze(), dtype)


@numpys
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Tensor:
    covariance = cov(x, y, rowvar, dtype=dtype)
    if covariance.ndim == 0:
        return covariance / covariance
    deviations = elementwise.sqrt(covariance.diagonal().real)
    found = covariance / deviations[:, None] / deviations
    if found.dtype.kind == "c":
        return from_parts(found.real.clip(-1, 1), found.imag.clip(-1, 1))
    return found.clip(-1, 1)
