"""Matrix factorisations.

Some factors involve a free choice: the phase of a complex eigenvector or singular vector, and the
basis that completes a full Q or U. Derivatives hold that choice still, so they are exact for any
function that doesn't depend on it. Those of a Hermitian matrix's factors are by Hermitian changes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.base import tall
from farhand_core.ops.base.calculus import adjoint, conj, dot, over, real, solved
from farhand_core.ops.base.labels import Specs
from farhand_core.ops.base.promotion import accumulator, complex_of, inexact, real_of, smaller
from farhand_core.ops.base.registry import RESULT, Namespace, Pullback
from farhand_core.ops.matrices import (
    is_skinny,
    lapack,
    require_finite,
    require_matrices,
    require_square,
    same_square,
    thin_svd,
    workspace,
)
from farhand_core.specs import TensorSpec


def _hermitian(xp: Namespace, a: Any) -> Any:
    return (a + adjoint(xp, a)) / 2


def _diagonal_matrix(xp: Namespace, values: Any) -> Any:
    return xp.apply_op("on_diagonal", values, offset=0, size=(values.shape[-1],) * 2)


def _over_gaps(xp: Namespace, a: Any, values: Any) -> Any:
    """Returns `a[i, j] / (values[j] - values[i])`, with zeros on the diagonal.

    0/0 is 0 here, so that a factor which has no derivative harms only those who use it.
    """
    on_diagonal = xp.eye(a.shape[-1], dtype=xp.bool, device=a.device)
    return over(xp, xp.where(on_diagonal, 0, a), values[..., None, :] - values[..., None])


def _without_completion(xp: Namespace, g: Any, basis: Any, rank: int) -> tuple[Any, Any]:
    """Returns the first `rank` columns of an orthogonal matrix, and their gradient.

    The other columns follow the first, to stay orthogonal to them.
    """
    if basis.shape[-1] == rank:
        return g, basis
    first, rest = basis[..., :rank], basis[..., rank:]
    return g[..., :rank] - dot(xp, rest, dot(xp, adjoint(xp, g[..., rank:]), first)), first


def _is_tall(xp: Namespace, a: Any) -> bool:
    """Tells whether `a`, an array or a spec, is one matrix that is better factored in blocks."""
    return xp is np and a.ndim == 2 and None not in a.shape and tall.is_tall(*a.shape)


def _unless(is_blocked: Callable[..., bool], rule: Callable[..., int]) -> Callable[..., int]:
    """Returns the scratch rule `rule`, but for matrices that are factored in blocks."""

    def scratch(operands: Specs, results: Specs, **attrs: Any) -> int:
        (a,), wide = operands, accumulator(inexact(operands[0].dtype))
        if not is_blocked(np, a) or attrs.get("full_matrices") or attrs.get("mode") == "complete":
            return rule(operands, results, **attrs)
        casts = 0 if a.dtype == wide else 2 * a.size * wide.itemsize
        itemsize = 16 if wide.kind == "c" else 8
        return casts + max(a.size, tall.scratch(max(a.shape), min(a.shape), itemsize))

    return scratch


# Cholesky


def _lower_half(xp: Namespace, a: Any) -> Any:
    """Returns the lower triangle, with its diagonal halved."""
    return (xp.tril(a) + xp.tril(a, k=-1)) / 2


def _between_inverses(xp: Namespace, factor: Any, hermitian: Any) -> Any:
    """Returns `inv(factor) @ hermitian @ adjoint(inv(factor))`."""
    return solved(xp, factor, adjoint(xp, solved(xp, factor, hermitian)))


def _cholesky_vjp(xp: Namespace, g: Any, out: Any, a: Any, *, upper: bool) -> Any:
    g, factor = (adjoint(xp, g), out) if upper else (g, adjoint(xp, out))
    return _between_inverses(xp, factor, _hermitian(xp, _lower_half(xp, dot(xp, factor, g))))


def _cholesky_jvp(xp: Namespace, tangents: Sequence[Any], out: Any, a: Any, *, upper: bool) -> Any:
    lower = adjoint(xp, out) if upper else out
    change = _lower_half(xp, _between_inverses(xp, lower, _hermitian(xp, tangents[0])))
    change = dot(xp, lower, change)
    return adjoint(xp, change) if upper else change


def _cholesky(xp: Namespace, a: Any, *, upper: bool) -> Any:
    if upper:
        return xp.linalg.cholesky(a.swapaxes(-1, -2)).swapaxes(-1, -2)
    return xp.linalg.cholesky(a)


CHOLESKY = lapack(
    "cholesky", same_square, _cholesky, vjp=[Pullback(_cholesky_vjp, (RESULT,))], jvp=_cholesky_jvp
)

# QR


def _qr_infer(a: TensorSpec, *, mode: str) -> tuple[TensorSpec, TensorSpec]:
    dtype = require_matrices(a)
    if mode not in ("reduced", "complete"):
        raise InvalidArgumentError(f"mode is 'reduced' or 'complete', not {mode!r}")
    *stack, rows, columns = a.shape
    inner = rows if mode == "complete" else smaller(rows, columns)
    return TensorSpec((*stack, rows, inner), dtype), TensorSpec((*stack, inner, columns), dtype)


def _square_qr_vjp(xp: Namespace, g_q: Any, g_r: Any, q: Any, r: Any) -> Any:
    """The gradient where `r` is square."""
    mixed = _lower_half(xp, dot(xp, r, adjoint(xp, g_r)) - dot(xp, adjoint(xp, g_q), q))
    scaled = g_q + dot(xp, q, mixed + adjoint(xp, mixed))
    return adjoint(xp, solved(xp, r, adjoint(xp, scaled)))


def _qr_vjp(xp: Namespace, g: Any, out: Any, a: Any, *, mode: str) -> Any:
    (g_q, g_r), (q, r) = g, out
    rows, columns = a.shape[-2:]
    if rows >= columns:
        g_q, q = _without_completion(xp, g_q, q, columns)
        return _square_qr_vjp(xp, g_q, g_r[..., :columns, :], q, r[..., :columns, :])
    # The square part of a wide matrix fixes Q, and the rest is only multiplied by it.
    g_rest = g_r[..., rows:]
    g_q = g_q + dot(xp, q, dot(xp, r[..., rows:], adjoint(xp, g_rest)))
    g_square = _square_qr_vjp(xp, g_q, g_r[..., :rows], q, r[..., :rows])
    return xp.concat([g_square, dot(xp, q, g_rest)], axis=-1)


def _qr(xp: Namespace, a: Any, *, mode: str) -> Any:
    return tall.qr(a) if mode == "reduced" and _is_tall(xp, a) else xp.linalg.qr(a, mode)


QR = lapack(
    "qr",
    _qr_infer,
    _qr,
    scratch=_unless(_is_tall, workspace(3)),
    vjp=[Pullback(_qr_vjp, (RESULT,))],
)

# Eigenvalues of Hermitian matrices


def _eigh_infer(a: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    dtype = require_square(a)
    return TensorSpec(a.shape[:-1], real_of(dtype)), TensorSpec(a.shape, dtype)


def _eigh_vjp(xp: Namespace, g: Any, out: Any, a: Any) -> Any:
    (g_values, g_vectors), (values, vectors) = g, out
    inverse = adjoint(xp, vectors)
    turns = inverse @ g_vectors
    inner = _over_gaps(xp, (turns - adjoint(xp, turns)) / 2, values)
    return vectors @ (inner + _diagonal_matrix(xp, g_values)) @ inverse


def _eigh_jvp(xp: Namespace, tangents: Sequence[Any], out: Any, a: Any) -> Any:
    values, vectors = out
    change = adjoint(xp, vectors) @ _hermitian(xp, tangents[0]) @ vectors
    return real(xp, xp.linalg.diagonal(change)), vectors @ _over_gaps(xp, change, values)


def _eigvalsh_vjp(xp: Namespace, g: Any, out: Any, a: Any) -> Any:
    _, vectors = xp.apply_op("eigh", a)
    return xp.apply_op("matmul_adjoint_right", vectors * g[..., None, :], vectors)


EIGH = lapack(
    "eigh",
    _eigh_infer,
    lambda xp, a: xp.linalg.eigh(a),
    scratch=workspace(3),
    vjp=[Pullback(_eigh_vjp, (RESULT,))],
    jvp=_eigh_jvp,
)
EIGVALSH = lapack(
    "eigvalsh",
    lambda a: _eigh_infer(a)[0],
    lambda xp, a: xp.linalg.eigvalsh(a),
    vjp=[Pullback(_eigvalsh_vjp, (0,))],
)

# Eigenvalues of any square matrix


def _eig_infer(a: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    dtype = complex_of(require_square(a))
    return TensorSpec(a.shape[:-1], dtype), TensorSpec(a.shape, dtype)


def _eig_vjp(xp: Namespace, g: Any, out: Any, a: Any) -> Any:
    (g_values, g_vectors), (values, vectors) = g, out
    # The vectors keep a length of 1, so the part of the gradient along each is lost.
    along = xp.real(xp.vecdot(vectors, g_vectors, axis=-2))
    left = adjoint(xp, vectors)
    turns = left @ (g_vectors - vectors * along[..., None, :])
    inner = _over_gaps(xp, turns, conj(xp, values)) + _diagonal_matrix(xp, g_values)
    return solved(xp, left, inner @ left)


def _eigvals_vjp(xp: Namespace, g: Any, out: Any, a: Any) -> Any:
    left = adjoint(xp, xp.apply_op("eig", a)[1])
    return solved(xp, left, g[..., None] * left)


EIG = lapack(
    "eig",
    _eig_infer,
    lambda xp, a: xp.linalg.eig(a),
    scratch=workspace(3),
    vjp=[Pullback(_eig_vjp, (RESULT,))],
)
EIGVALS = lapack(
    "eigvals",
    lambda a: _eig_infer(a)[0],
    # LAPACK may order the values differently without vectors, and the gradient needs one order.
    lambda xp, a: xp.linalg.eig(a)[0],
    scratch=workspace(5),
    vjp=[Pullback(_eigvals_vjp, (0,))],
)

# Singular values


def _svd_infer(a: TensorSpec, *, full_matrices: bool) -> tuple[TensorSpec, ...]:
    dtype = require_matrices(a)
    *stack, rows, columns = a.shape
    rank = smaller(rows, columns)
    return (
        TensorSpec((*stack, rows, rows if full_matrices else rank), dtype),
        TensorSpec((*stack, rank), real_of(dtype)),
        TensorSpec((*stack, columns if full_matrices else rank, columns), dtype),
    )


def _svd_vjp(xp: Namespace, g: Any, out: Any, a: Any, *, full_matrices: bool) -> Any:
    (g_u, g_s, g_vh), (u, s, vh) = g, out
    rank = s.shape[-1]
    g_u, u = _without_completion(xp, g_u, u, rank)
    g_v, v = _without_completion(xp, adjoint(xp, g_vh), adjoint(xp, vh), rank)
    within_u, within_v = adjoint(xp, u) @ g_u, adjoint(xp, v) @ g_v
    turns_u, turns_v = within_u - adjoint(xp, within_u), within_v - adjoint(xp, within_v)
    by_column = s[..., None, :]

    # The gaps between squares, as partial fractions, since the squares themselves may overflow.
    opposite = over(xp, turns_u - turns_v, by_column + s[..., None])
    inner = (_over_gaps(xp, turns_u + turns_v, s) + opposite) / 2
    left = u @ (inner + _diagonal_matrix(xp, g_s))
    # The vectors of the longer side can also leave the space that they span.
    if u.shape[-2] > rank:
        left = left + over(xp, g_u - u @ within_u, by_column)
    gradient = left @ adjoint(xp, v)
    if v.shape[-2] > rank:
        gradient = gradient + u @ adjoint(xp, over(xp, g_v - v @ within_v, by_column))
    return gradient


def _svdvals_vjp(xp: Namespace, g: Any, out: Any, a: Any) -> Any:
    u, _, vh = xp.apply_op("svd", a, full_matrices=False)
    return (u * g[..., None, :]) @ vh


def _svd(xp: Namespace, a: Any, *, full_matrices: bool) -> Any:
    return xp.linalg.svd(require_finite(xp, a), True) if full_matrices else thin_svd(xp, a)


def _svdvals(xp: Namespace, a: Any) -> Any:
    if is_skinny(xp, require_finite(xp, a)):
        a = require_finite(xp, tall.triangle(a if _is_tall(xp, a) else a.T))
    return xp.linalg.svd(a, compute_uv=False)


SVD = lapack(
    "svd",
    _svd_infer,
    _svd,
    scratch=_unless(is_skinny, workspace(2, 5)),
    vjp=[Pullback(_svd_vjp, (RESULT,))],
)
SVDVALS = lapack(
    "svdvals",
    lambda a: _svd_infer(a, full_matrices=False)[1],
    _svdvals,
    scratch=_unless(is_skinny, workspace(1)),
    vjp=[Pullback(_svdvals_vjp, (0,))],
)
