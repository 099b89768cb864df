"""Polynomials, as vectors of coefficients from the highest power down."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from farhand._array import creation, elementwise
from farhand._array.data_types import finfo, result_type
from farhand._array.manipulation import concat, pad, with_axes
from farhand._array.sorting import sort
from farhand._tensor.arguments import as_given, optional
from farhand._tensor.tensor import Tensor, meeting_place
from farhand.linalg import eigvals
from farhand.numpy import linalg
from farhand.numpy._creation import vander
from farhand.numpy._operands import (
    cast,
    counting,
    filled,
    floating,
    placed,
    require,
    tensor,
    tensors,
)
from farhand.numpy._routing import LeftToNumPy, numpys
from farhand.numpy._samples import convolve
from farhand.numpy._shapes import trim_zeros
from farhand_core.dtypes import float64
from farhand_core.errors import InvalidTypeError


def _coefficients(*polynomials: Any) -> list[Tensor]:
    """Given a `poly1d`, NumPy gives one back, which holds its coefficients in this process."""
    if any(isinstance(p, np.poly1d) for p in polynomials):
        raise LeftToNumPy
    return [with_axes(p, 1) for p in tensors(*polynomials)]


def _aligned(a1: Any, a2: Any) -> list[Tensor]:
    both = _coefficients(a1, a2)
    return [pad(p, (max(map(len, both)) - len(p), 0)) for p in both]


@numpys
def polyadd(a1: Any, a2: Any) -> Tensor:
    return elementwise.add(*_aligned(a1, a2))


@numpys
def polysub(a1: Any, a2: Any) -> Tensor:
    return elementwise.subtract(*_aligned(a1, a2))


@numpys
def polymul(a1: Any, a2: Any) -> Tensor:
    factors = [(p, trim_zeros(p, "f")) for p in _coefficients(a1, a2)]
    first, second = (trimmed if trimmed.size else filled(1, 0, p) for p, trimmed in factors)
    return convolve(first, second)


@numpys
def polydiv(u: Any, v: Any) -> tuple[Tensor, Tensor]:
    u, v = (p + 0.0 for p in _coefficients(u, v))
    rest = u.astype(result_type(u, v))
    quotient = filled(max(len(u) - len(v) + 1, 1), 0, rest)
    for power in range(len(u) - len(v) + 1):
        quotient[power] = factor = rest[power] * (1 / v[0])
        rest[power : power + len(v)] -= factor * v
    is_kept = ~(abs(rest) <= 1e-8) | (counting(len(rest), rest) == len(rest) - 1)
    return quotient, rest[int(is_kept.argmax()) :]


@numpys
def polyval(p: Any, x: Any) -> Tensor:
    if isinstance(x, np.poly1d):
        raise LeftToNumPy
    terms = as_given(p.coeffs if isinstance(p, np.poly1d) else p)
    x = placed(x, terms)
    value = creation.zeros_like(x)
    for term in terms:
        value = value * x + term
    return value


@numpys
def polyder(p: Any, m: int = 1) -> Tensor:
    require(m >= 0, f"polyder: the order can't be {m}; see polyint")
    (p,) = _coefficients(p)
    for _ in range(int(m)):
        p = p[:-1] * (len(p) - 1 - counting(max(len(p) - 1, 0), p))
    return p  # type: ignore[no-any-return]


@numpys
def polyint(p: Any, m: int = 1, k: Any = None) -> Tensor:
    require(m >= 0, f"polyint: the order can't be {m}; see polyder")
    (p,), (constants,) = _coefficients(p), _coefficients(0.0 if k is None else k)
    require(len(constants) == 1 or len(constants) >= m, f"polyint: needs 1 or {m} constants")
    for order in range(int(m)):
        constant = constants[order % len(constants), None].to_device(p.device)
        p = concat([p / (len(p) - counting(len(p), p)), constant])
    return p  # type: ignore[no-any-return]


@numpys
def poly(seq_of_zeros: Any) -> Any:
    zeros = with_axes(tensor(seq_of_zeros), 1)
    if zeros.ndim == 2 and zeros.shape[0] == zeros.shape[1] > 0:
        zeros = linalg.eigvals(zeros)
    require(zeros.ndim == 1, f"poly: needs roots or a square matrix, not the shape {zeros.shape}")
    if not zeros.size:
        return 1.0
    zeros = cast(zeros, np.mintypecode(zeros.dtype.char))
    p = filled(1, 1, zeros)
    for zero in zeros:
        p = pad(p, (0, 1)) - pad(p * zero, (1, 0))
    is_real = p.dtype.kind == "c" and (sort(zeros) == sort(zeros.conj())).all()
    return p.real.copy() if is_real else p


@numpys
def roots(p: Any) -> Tensor:
    (p,) = _coefficients(p.coeffs if isinstance(p, np.poly1d) else p)
    require(p.ndim == 1, f"roots: needs a vector, not the shape {p.shape}")
    p = floating(trim_zeros(p, "f"))
    core = trim_zeros(p, "b")
    if len(core) < 2:
        return filled(len(p) - len(core), 0, p, float64)
    companion = creation.eye(len(core) - 1, k=-1, dtype=p.dtype, device=meeting_place(p))
    companion[0] = -core[1:] / core[0]
    zeros = eigvals(companion)
    return pad(zeros.real if linalg.are_real(p, zeros) else zeros, (0, len(p) - len(core)))


@numpys
def polyfit(
    x: Any, y: Any, deg: int, rcond: Any = None, full: bool = False, w: Any = None, cov: Any = False
) -> Any:
    x, y, *weights = (values + 0.0 for values in tensors(x, y, *optional(w)))
    require(deg >= 0, f"polyfit: the degree can't be {deg}")
    if (
        x.ndim != 1
        or not x.size
        or y.ndim not in (1, 2)
        or len(y) != len(x)
        or any(w.shape != x.shape for w in weights)
    ):
        raise InvalidTypeError(
            f"polyfit: needs a row and a weight for each of the points {x.shape}"
        )
    rcond = len(x) * finfo(x.dtype).eps if rcond is None else rcond
    powers = vander(x, count := int(deg) + 1)
    for w in weights:
        powers, y = powers * w[:, None], (y.T * w).T
    # Columns of equal length make the system better conditioned.
    scale = elementwise.sqrt((powers * powers).sum(0))
    powers = powers / scale
    solution, residuals, rank, singular_values = linalg.lstsq(powers, y, rcond)
    p = (solution.T / scale).T
    if full:
        return p, residuals, rank, singular_values, rcond
    if rank != count:
        warnings.warn("Polyfit may be poorly conditioned", np.exceptions.RankWarning, stacklevel=4)
    if not cov:
        return p
    base = linalg.inv(powers.T @ powers) / (scale[:, None] * scale)
    require(
        cov == "unscaled" or len(x) > count, "polyfit: a covariance needs more points than terms"
    )
    factor = 1 if cov == "unscaled" else residuals / (len(x) - count)
    return p, (base if y.ndim == 1 else base[..., None]) * factor
