"""NumPy's `linalg`. A function that can fail on its values waits to learn whether it has."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from farhand import linalg as standard
from farhand._array import elementwise
from farhand._array.manipulation import moveaxis
from farhand._array.searching import where
from farhand._runtime.status import is_deferred
from farhand._runtime.tracing import current_trace
from farhand._tensor.arguments import scalar_if_0d
from farhand._tensor.outputs import stored
from farhand._tensor.tensor import Tensor
from farhand.numpy._operands import floating, require, tensor, tensors
from farhand.numpy._routing import ABSENT, LeftToNumPy, implements

__all__ = [
    "LinAlgError", "cholesky", "cond", "cross", "det", "diagonal", "eig", "eigh", "eigvals",
    "eigvalsh", "inv", "lstsq", "matmul", "matrix_norm", "matrix_power", "matrix_rank",
    "matrix_transpose", "multi_dot", "norm", "outer", "pinv", "qr", "slogdet", "solve", "svd",
    "svdvals", "tensordot", "tensorinv", "tensorsolve", "trace", "vecdot", "vector_norm",
]  # fmt: skip

LinAlgError = np.linalg.LinAlgError

_numpys = implements(np.linalg)

# The standard took these from NumPy, or NumPy from the standard.
cholesky = _numpys(standard.cholesky)
cross = _numpys(standard.cross)
diagonal = _numpys(standard.diagonal)
matmul = _numpys(standard.matmul)
matrix_norm = _numpys(standard.matrix_norm)
matrix_transpose = _numpys(standard.matrix_transpose)
outer = _numpys(standard.outer)
svdvals = _numpys(standard.svdvals)
tensordot = _numpys(standard.tensordot)
trace = _numpys(standard.trace)
vecdot = _numpys(standard.vecdot)
vector_norm = _numpys(standard.vector_norm)


@_numpys
def det(a: Any) -> Tensor:
    return standard.det(tensor(a))


@_numpys
def slogdet(a: Any) -> standard.SlogdetResult:
    return standard.slogdet(tensor(a))


@_numpys
def inv(a: Any) -> Tensor:
    return standard.inv(tensor(a))


@_numpys
def solve(a: Any, b: Any) -> Tensor:
    return standard.solve(*tensors(a, b))


@_numpys
def lstsq(a: Any, b: Any, rcond: Any = None) -> standard.LstsqResult:
    x, y = tensors(a, b)
    return standard.lstsq(x, y, rcond)


@_numpys
def matrix_power(a: Any, n: int) -> Tensor:
    return standard.matrix_power(tensor(a), n)


@_numpys
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    require(np.size(axis) <= 2, f"norm: covers one axis or two, not {axis}")
    return standard.norm(tensor(x), "fro" if ord == "f" else ord, axis, keepdims)


@functools.cache
def _eig_can_be_real() -> bool:
    """It depends on NumPy's version."""
    return np.isrealobj(np.linalg.eigvals([[1.0]]))


def are_real(x: Tensor, values: Tensor) -> bool:
    """Tells whether `x` and its eigenvalues are real. Where nothing may wait, none are."""
    can_wait = not (current_trace() or is_deferred(values.device))
    return x.dtype.kind != "c" and can_wait and not values.imag.any()


@_numpys
def eig(a: Any) -> standard.EigResult:
    found = standard.eig(x := tensor(a))
    return (
        standard.EigResult(*(part.real.copy() for part in found))
        if _eig_can_be_real() and are_real(x, found[0])
        else found
    )


@_numpys
def eigvals(a: Any) -> Tensor:
    values = standard.eigvals(x := tensor(a))
    return values.real.copy() if _eig_can_be_real() and are_real(x, values) else values


def _lower(a: Any, UPLO: str) -> Tensor:
    """Returns matrices whose lower triangle says what the triangle `UPLO` of `a` does."""
    require(UPLO in ("L", "U", "l", "u"), f"UPLO is 'L' or 'U', not {UPLO!r}")
    x = tensor(a)
    return x.mT.conj() if UPLO in "Uu" and x.ndim > 1 else x


@_numpys
def eigh(a: Any, UPLO: str = "L") -> standard.EigResult:
    return standard.eigh(_lower(a, UPLO))


@_numpys
def eigvalsh(a: Any, UPLO: str = "L") -> Tensor:
    return standard.eigvalsh(_lower(a, UPLO))


@_numpys
def qr(a: Any, mode: Any = "reduced") -> Any:
    if mode in ("raw", "economic", "full"):  # these give LAPACK's reflectors, or are deprecated
        raise LeftToNumPy
    return standard.qr(tensor(a)).R if mode == "r" else standard.qr(tensor(a), mode)


@_numpys
def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    return standard.svd(tensor(a), full_matrices) if compute_uv else standard.svdvals(tensor(a))


@_numpys
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = ABSENT) -> Tensor:
    require(rcond is None or rtol is ABSENT, "pinv: takes rcond or rtol, but not both")
    if rtol is ABSENT:
        rtol = 1e-15 if rcond is None else rcond
    return standard.pinv(tensor(a), rtol=rtol)


@_numpys
def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:
    require(tol is None or rtol is None, "matrix_rank: takes tol or rtol, but not both")
    if (x := tensor(A)).ndim < 2:
        return int(x.any())
    if tol is None:
        return standard.matrix_rank(x, rtol=rtol)
    return (standard.svdvals(x) > tensors(x, tol)[1][..., None]).sum(-1)


@_numpys
def cond(x: Any, p: Any = None) -> Tensor:
    x = floating(tensor(x))
    if x.ndim < 2 or 0 in x.shape[-2:] or (p not in (None, 2, -2) and x.shape[-1] != x.shape[-2]):
        raise standard.LinAlgError(f"cond: not defined for the shape {x.shape} and the norm {p!r}")
    if p in (None, 2, -2):
        values = standard.svdvals(x)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    else:
        # A matrix that has no inverse has an infinite condition, and must not fail the others.
        is_regular = elementwise.isfinite(standard.slogdet(x).logabsdet)
        safe = where(is_regular[..., None, None], x, np.eye(x.shape[-1], dtype=bool))
        norms = (standard.matrix_norm(one, ord=p) for one in (safe, standard.inv(safe)))
        ratio = where(is_regular, next(norms) * next(norms), math.nan)
    is_singular = elementwise.isnan(ratio) & ~elementwise.isnan(x).any((-2, -1))
    return scalar_if_0d(where(is_singular, math.inf, ratio))


@_numpys
def tensorsolve(a: Any, b: Any, axes: Any = None) -> Tensor:
    x, y = tensors(a, b)
    if axes is not None:
        x = moveaxis(x, axes, [*range(-len(axes), 0)])
    shape = x.shape[y.ndim :]
    if x.size != (count := math.prod(shape)) ** 2:
        raise standard.LinAlgError(f"tensorsolve: {x.shape} and {y.shape} make no square system")
    return standard.solve(x.reshape(count, count), y.reshape(-1)).reshape(shape)


@_numpys
def tensorinv(a: Any, ind: int = 2) -> Tensor:
    require(ind > 0, f"tensorinv: ind must be positive, not {ind}")
    x = tensor(a)
    inverse = standard.inv(x.reshape(math.prod(x.shape[ind:]), -1))
    return inverse.reshape(x.shape[ind:] + x.shape[:ind])


@_numpys
def multi_dot(arrays: Any, *, out: Any = None) -> Tensor:
    require(len(arrays) > 1, "multi_dot: needs at least two arrays")
    parts = tensors(*arrays)
    if len(parts) == 2:
        return parts[0].dot(parts[1], out)
    if any(x.ndim != 2 for x in parts[1:-1]) or not {parts[0].ndim, parts[-1].ndim} <= {1, 2}:
        raise standard.LinAlgError("multi_dot: needs matrices, but for a vector at either end")
    sizes = [math.prod(parts[0].shape[:-1]), *map(len, parts[1:]), math.prod(parts[-1].shape[1:])]
    # For each run of the parts, the least work that its product takes, and where to cut it.
    best = {(start, start + 1): (0, start) for start in range(len(parts))}
    for length in range(2, len(parts) + 1):
        for start, stop in enumerate(range(length, len(parts) + 1)):
            best[start, stop] = min(
                (
                    best[start, cut][0]
                    + best[cut, stop][0]
                    + sizes[start] * sizes[cut] * sizes[stop],
                    cut,
                )
                for cut in range(start + 1, stop)
            )
    return stored("multi_dot", _product(parts, best, 0, len(parts)), out, "same_kind")


def _product(
    parts: Sequence[Tensor], best: dict[tuple[int, int], tuple[int, int]], start: int, stop: int
) -> Tensor:
    if (cut := best[start, stop][1]) == start:
        return parts[start]
    return _product(parts, best, start, cut) @ _product(parts, best, cut, stop)
