"""Linear algebra, on matrices or stacks of them: the last two axes hold each matrix.

A function that can fail on its values waits for its status, so that `except LinAlgError` around
the call works as it does with NumPy. Inside `farhand.deferred_errors()` it returns at once.

Bools and integers are taken as float64 wherever the result is not a sum of products.
"""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from farhand._array import elementwise, statistics
from farhand._array.creation import eye, zeros_like
from farhand._array.data_types import finfo, result_type
from farhand._array.manipulation import broadcast_to, expand_dims, moveaxis
from farhand._array.products import matmul, matrix_transpose, tensordot, vecdot
from farhand._array.searching import where
from farhand._base.conversion import to_int
from farhand._tensor.arguments import AxesLike, TensorLike, as_tensors, to_axes, to_float
from farhand._tensor.fetch import confirmed
from farhand._tensor.tensor import Tensor, apply, apply_many, as_tensor
from farhand_core.dtypes import int32
from farhand_core.errors import InvalidArgumentError, translate
from farhand_core.numpy_errors import LinAlgError
from farhand_core.ops import decompositions, matrices, products
from farhand_core.ops.base.promotion import accumulator, axes_of, inexact
from farhand_core.ops.identities import IDENTITY
from farhand_core.ops.norms import VECTOR_NORM

__all__ = [
    "LinAlgError",
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class LstsqResult(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def cholesky(x: TensorLike, /, *, upper: bool = False) -> Tensor:
    """Returns the lower triangular L with `L @ conj(L).mT == x`, or with `upper` its adjoint.

    Only that triangle of `x` is read. Raises `LinAlgError` unless `x` is positive definite.
    """
    return confirmed(apply(decompositions.CHOLESKY, x, upper=bool(upper)))


def cross(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """Returns the cross products of the vectors of size 3 along `axis`."""
    return apply(products.CROSS, x1, x2, axis=to_int(axis, "the axis"))


def det(x: TensorLike, /) -> Tensor:
    """Returns the determinant. For large matrices, `slogdet` is safe from overflow."""
    return apply(matrices.DET, x)


def diagonal(x: TensorLike, /, *, offset: int = 0) -> Tensor:
    """Returns a read-only view of the diagonal that lies `offset` places above the main one."""
    view = as_tensor(x)._view(matrices.DIAGONAL, offset=to_int(offset, "offset"))
    return view._view(IDENTITY)  # through which no write passes


def eig(x: TensorLike, /) -> EigResult:
    """Returns the eigenvalues, in no order, and unit eigenvectors as columns. Both are complex."""
    values, vectors = apply_many(decompositions.EIG, x)
    return EigResult(confirmed(values), vectors)


def eigh(x: TensorLike, /) -> EigResult:
    """Returns the ascending eigenvalues of a Hermitian matrix, and its eigenvectors as columns.

    Only the lower triangle is read.
    """
    values, vectors = apply_many(decompositions.EIGH, x)
    return EigResult(confirmed(values), vectors)


def eigvals(x: TensorLike, /) -> Tensor:
    """Returns the eigenvalues, as complex numbers in no order."""
    return confirmed(apply(decompositions.EIGVALS, x))


def eigvalsh(x: TensorLike, /) -> Tensor:
    """Returns the ascending eigenvalues of a Hermitian matrix, from its lower triangle."""
    return confirmed(apply(decompositions.EIGVALSH, x))


def inv(x: TensorLike, /) -> Tensor:
    """Returns the inverse. Raises `LinAlgError` if `x` is singular."""
    return confirmed(apply(matrices.INV, x))


def lstsq(a: TensorLike, b: TensorLike, /, rcond: float | None = None) -> LstsqResult:
    """Returns the shortest x that brings `a @ x` closest to `b`, with NumPy's other results.

    `a` is one matrix, and `b` a vector or a matrix. Singular values count as `matrix_rank` counts
    them, with `rcond` for its `rtol`. `residuals` has the sum of squared errors for each column
    of `b` if `a` is tall and of full rank, and is empty otherwise.
    """
    a, b = as_tensors(a, b)
    if a.ndim != 2 or b.ndim not in (1, 2) or a.shape[0] != b.shape[0]:
        raise LinAlgError(
            f"lstsq: needs a matrix and as many rows to fit, but got {a.shape} and {b.shape}"
        )
    dtype = result_type(inexact(a.dtype), inexact(b.dtype))
    a = a.astype(dtype, copy=False)
    targets = (b if b.ndim == 2 else b[:, None]).astype(dtype, copy=False)
    if rcond is not None and to_float(rcond, "rcond") < 0:  # as in LAPACK
        rcond = finfo(dtype).eps / 2
    u, s, vh = svd(a, full_matrices=False)
    counted = s > s[:1] * _tolerance(a, rcond)
    x = vh.conj().T @ (u.conj().T @ targets / where(counted, s, math.inf)[:, None])
    rank = counted.sum(dtype=int32)
    errors = elementwise.square(abs(a @ x - targets)).sum(axis=0)
    is_unique = (rank == a.shape[1]) & (a.shape[0] > a.shape[1])
    residuals = errors[broadcast_to(is_unique, errors.shape)]
    return LstsqResult(x if b.ndim == 2 else x[:, 0], residuals, rank, s)


def matrix_norm(
    x: TensorLike, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] = "fro"
) -> Tensor:
    """Returns a norm of each matrix.

    Args:
        ord: "fro" for the root of the sum of squares, or "nuc" for the sum of singular values.
            1, 2 and `inf` give the largest column sum of magnitudes, singular value and row sum.
            Their negatives give the smallest.
    """
    x = _matrices("matrix_norm", x)
    if ord == "fro":
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord in ("nuc", 2, -2):
        lengths = svdvals(x)
    elif ord in (1, -1, math.inf, -math.inf):
        lengths = vector_norm(x, axis=-2 if ord in (1, -1) else -1, ord=1)
    else:
        raise InvalidArgumentError(
            f"matrix_norm: ord is 'fro', 'nuc', 1, 2, inf or a negative of those, not {ord!r}"
        )
    outer_order = 1 if ord == "nuc" else math.copysign(math.inf, float(ord))
    norms = vector_norm(lengths, axis=-1, ord=outer_order)
    return norms[..., None, None] if keepdims else norms


def matrix_power(x: TensorLike, n: int, /) -> Tensor:
    """Returns `x` multiplied by itself `n` times. A negative `n` takes the inverse first."""
    x, n = _matrices("matrix_power", x, square=True), to_int(n, "the exponent")
    if n == 0:
        identity = eye(x.shape[-1], dtype=x.dtype, device=x.device)
        return zeros_like(x) + identity
    square = inv(x) if n < 0 else x
    result = square
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result
        if bit == "1":
            result = result @ square
    return result


def matrix_rank(x: TensorLike, /, *, rtol: float | Tensor | None = None) -> Tensor:
    """Counts the singular values above `rtol` times the largest.

    The default `rtol` is the longer side of the matrix times the dtype's epsilon.
    """
    x = _matrices("matrix_rank", x)
    values = svdvals(x)
    rtol = _tolerance(x, rtol)
    cutoff = values[..., :1] * (rtol if isinstance(rtol, float) else rtol[..., None])
    return statistics.sum(values > cutoff, axis=-1)


def norm(
    x: TensorLike,
    /,
    ord: float | Literal["fro", "nuc"] | None = None,
    axis: AxesLike = None,
    keepdims: bool = False,
) -> Tensor:
    """As in NumPy: `matrix_norm` over two axes if `ord` is given, and otherwise `vector_norm`."""
    if ord is None:
        return vector_norm(x, axis=axis, keepdims=keepdims)
    x = as_tensor(x)
    axes = axes_of(x._spec.shape, to_axes(axis))
    if len(axes) == 1 and not isinstance(ord, str):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise InvalidArgumentError(f"norm: no norm {ord!r} covers the axes {axes} of {x.shape}")
    norms = matrix_norm(moveaxis(x, axes, (-2, -1)), ord=ord)
    return expand_dims(norms, axes) if keepdims else norms


def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns the matrix of the products `x1[i] * x2[j]` of two vectors."""
    x1, x2 = as_tensors(x1, x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise InvalidArgumentError(f"outer: needs two vectors, but got {x1.shape} and {x2.shape}")
    return x1[:, None] * x2


def pinv(x: TensorLike, /, *, rtol: float | Tensor | None = None) -> Tensor:
    """Returns the pseudo-inverse, counting singular values as `matrix_rank` does."""
    x = _matrices("pinv", x)
    return confirmed(apply(matrices.PINV, x, _tolerance(x, rtol)))


def qr(x: TensorLike, /, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """Factors `x` into Q, with orthonormal columns, and upper triangular R.

    With "complete", Q is square. Otherwise it has no more columns than `x`.
    """
    return QRResult(*apply_many(decompositions.QR, x, mode=str(mode)))


def slogdet(x: TensorLike, /) -> SlogdetResult:
    """Returns the determinant's sign and the logarithm of its magnitude: 0 and -inf if singular."""
    return SlogdetResult(*apply_many(matrices.SLOGDET, x))


def solve(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns the y with `x1 @ y == x2`. Raises `LinAlgError` if `x1` is singular.

    `x2` is one vector if it has one axis, and otherwise a stack of matrices.
    """
    return confirmed(apply(matrices.SOLVE, x1, x2))


def svd(x: TensorLike, /, full_matrices: bool = True) -> SVDResult:
    """Factors `x` into orthonormal columns U, descending singular values S and rows Vh.

    With `full_matrices`, U and Vh are square. Raises `LinAlgError` unless `x` is finite.
    """
    u, s, vh = apply_many(decompositions.SVD, x, full_matrices=bool(full_matrices))
    return SVDResult(u, confirmed(s), vh)


def svdvals(x: TensorLike, /) -> Tensor:
    """Returns the singular values, descending. Raises `LinAlgError` unless `x` is finite."""
    return confirmed(apply(decompositions.SVDVALS, x))


def trace(x: TensorLike, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """Adds up the diagonal that lies `offset` places above the main one, as `sum` would."""
    return statistics.sum(diagonal(_matrices("trace", x), offset=offset), axis=-1, dtype=dtype)


def vector_norm(
    x: TensorLike, /, *, axis: AxesLike = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """Returns `sum(abs(x) ** ord) ** (1 / ord)` over `axis`, or over all axes.

    An `ord` of `inf` or `-inf` gives the largest or smallest magnitude, and 0 counts nonzeros.
    """
    ord = to_float(ord, "ord")
    return apply(VECTOR_NORM, x, axis=to_axes(axis), keepdims=bool(keepdims), ord=ord)


def _matrices(function: str, x: TensorLike, *, square: bool = False) -> Tensor:
    """Checks the operand of a function that takes several ops, so that an error names it."""
    x = as_tensor(x)
    try:
        (matrices.require_square if square else matrices.require_matrices)(x._spec)
    except LinAlgError as error:
        raise translate(error, function) from None
    return x


def _tolerance(x: Tensor, rtol: float | Tensor | None) -> float | Tensor:
    if rtol is None:
        return max(x.shape[-2:]) * float(np.finfo(accumulator(inexact(x.dtype))).eps)
    return float(rtol) if isinstance(rtol, int | float) else as_tensor(rtol)
