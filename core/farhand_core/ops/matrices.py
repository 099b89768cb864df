"""Ops on stacks of matrices: linear systems, inverses, determinants and diagonals.

Derivative rules name these ops through `apply_op`, since the public functions wait for them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farhand_core.dtypes import Array, DType, is_half
from farhand_core.errors import InvalidArgumentError
from farhand_core.numpy_errors import LinAlgError
from farhand_core.ops.base import tall
from farhand_core.ops.base.calculus import adjoint, conj, dot, is_complex, solved, times, total
from farhand_core.ops.base.copying import cast
from farhand_core.ops.base.labels import WHOLE, AxisRule, Labels, Specs, Unlabelled, subscripts
from farhand_core.ops.base.operands import broadcast, common_dtype, differ
from farhand_core.ops.base.promotion import (
    accumulator,
    grown,
    inexact,
    real_of,
    require_real,
    smaller,
)
from farhand_core.ops.base.registry import (
    RESULT,
    Cut,
    Namespace,
    OpDef,
    Pullback,
    Specialized,
    define,
)
from farhand_core.specs import TensorSpec


def require_matrices(a: TensorSpec) -> DType:
    """Returns the dtype of what is computed from the matrices `a`."""
    if a.ndim < 2:
        raise LinAlgError(f"needs a matrix or a stack of them, but got the shape {a.shape}")
    return inexact(a.dtype)


def require_square(a: TensorSpec) -> DType:
    dtype = require_matrices(a)
    if differ(*a.shape[-2:]):
        raise LinAlgError(f"needs square matrices, but got the shape {a.shape}")
    return dtype


def require_finite(xp: Namespace, a: Array) -> Array:
    """Guards the SVD, which LAPACK may never finish if the matrix holds an infinity."""
    if not xp.isfinite(a).all():
        raise LinAlgError("the matrix holds an infinity or a NaN")
    return a


def is_skinny(xp: Namespace, a: Any) -> bool:
    """Tells whether `a`, an array or a spec, is one matrix that is tall, or whose transpose is."""
    is_one = xp is np and a.ndim == 2 and None not in a.shape
    return is_one and tall.is_tall(max(a.shape), min(a.shape))


def thin_svd(xp: Namespace, a: Array) -> Any:
    if not is_skinny(xp, require_finite(xp, a)):
        return xp.linalg.svd(a, False)
    long = np.empty(a.shape, a.dtype)
    if len(a) > a.shape[1]:
        factors = tall.TallQR(a, long)
        u, s, vh = np.linalg.svd(require_finite(xp, factors.r))
        factors.multiply(u)
        return long, s, vh
    factors = tall.TallQR(a.T, long.T)
    u, s, vh = np.linalg.svd(require_finite(xp, factors.r.T))
    factors.multiply(vh.T)
    return u, s, long


def _each_matrix(operands: Specs, results: Specs, **attrs: Any) -> Labels:
    """The axis rule of an op on one stack of matrices, with which each result begins too."""
    stack = operands[0].ndim - 2
    terms = [[*range(stack), *[WHOLE] * (x.ndim - stack)] for x in (operands[0], *results)]
    return Labels(terms[:1], terms[1:])


def workspace(long: float, square: float = 0) -> Callable[..., int]:
    """Returns the `scratch` of a kernel from `numpy.linalg`, which computes in double precision.

    It holds `long` matrices like its largest, and `square` ones with the first's shorter side.
    """

    def rule(operands: Specs, results: Specs, **attrs: Any) -> int:
        tensors = [x for x in (*operands, *results) if x.known]
        if not operands[0].known:
            return 0
        itemsize = 16 if any(x.dtype.kind == "c" for x in tensors) else 8
        narrow = sum(x.size for x in tensors if x.dtype.char not in "dD")
        halves = sum(x.size for x in tensors if is_half(x.dtype))
        stack = max(math.prod(operands[0].shape[:-2]), 1)
        largest = max(x.size for x in tensors)
        held = long * largest + square * min(operands[0].shape[-2:]) ** 2 * stack
        return int(itemsize * (narrow + halves / 2 + held))

    return rule


_ONE_COPY = workspace(1)


def lapack(
    name: str,
    infer: Callable[..., Any],
    compute: Callable[..., Any],
    axes: AxisRule | Unlabelled = _each_matrix,
    scratch: Callable[..., int] | None = _ONE_COPY,
    **derivatives: Any,
) -> OpDef:
    """Registers an op whose kernel `compute` needs operands of single precision or more."""

    def choose(xp: Namespace, *operands: TensorSpec, **attrs: Any) -> Callable[..., Any]:
        results = infer(*operands, **attrs)
        dtypes = [accumulator(inexact(x.dtype)) for x in operands]
        are_ready = all(x.dtype == y and not x.weak for x, y in zip(operands, dtypes, strict=True))

        def kernel(*arrays: Any) -> Any:
            wide = arrays if are_ready else map(functools.partial(cast, xp), arrays, dtypes)
            values = compute(xp, *wide, **attrs)
            if isinstance(results, TensorSpec):
                return _owned(xp, values, results)
            return [_owned(xp, *pair) for pair in zip(values, results, strict=True)]

        return kernel

    return define(
        name=name,
        infer=infer,
        axes=axes,
        kernel=Specialized(choose),
        scratch=scratch,
        cut=Cut(run=1, blas=True),
        **derivatives,
    )


def _owned(xp: Namespace, value: Any, spec: TensorSpec) -> Any:
    array = xp.asarray(value, spec.dtype)
    return array if array.base is None else array.copy()


def same_square(a: TensorSpec, **attrs: Any) -> TensorSpec:
    return TensorSpec(a.shape, require_square(a))


def _solve_infer(a: TensorSpec, b: TensorSpec) -> TensorSpec:
    require_square(a)
    if b.ndim == 0 or differ(b.shape[-2 if b.ndim > 1 else 0], a.shape[-1]):
        raise InvalidArgumentError(
            f"the right side of {a.shape} is a vector of size {a.shape[-1]} or matrices with that "
            f"many rows, not {b.shape}"
        )
    stack = broadcast(a.shape[:-2], b.shape[:-2])
    dtype = common_dtype(*(TensorSpec((), inexact(x.dtype)) for x in (a, b)))
    return TensorSpec((*stack, *b.shape[-2:]), dtype)


def _solve_axes(operands: Specs, results: Specs) -> Labels:
    equation = "...__,..._k->..._k" if operands[1].ndim > 1 else "...__,_->..._"
    return subscripts(equation)(operands, results)


def _solve(xp: Namespace, a: Array, b: Array) -> Any:
    if b.ndim > 1 and a.shape[:-2] != b.shape[:-2]:  # CuPy doesn't broadcast the stacks
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (xp.broadcast_to(x, stack + x.shape[-2:]) for x in (a, b))
    return xp.linalg.solve(a, b)


def _solve_by_matrix(xp: Namespace, g: Any, out: Any, a: Any, b: Any) -> Any:
    if b.ndim == 1:
        g, out = g[..., None], out[..., None]
    return -xp.apply_op("matmul_adjoint_right", solved(xp, adjoint(xp, a), g), out)


def _solve_by_right_side(xp: Namespace, g: Any, out: Any, a: Any, b: Any) -> Any:
    if b.ndim == 1 < g.ndim:
        return solved(xp, adjoint(xp, a), g[..., None])[..., 0]
    return solved(xp, adjoint(xp, a), g)


def _solve_jvp(xp: Namespace, tangents: Sequence[Any], out: Any, a: Any, b: Any) -> Any:
    da, db = tangents
    if da is None:
        return solved(xp, a, db)
    if b.ndim > 1:
        return solved(xp, a, total([db, -dot(xp, da, out)]))
    column = None if db is None else db[:, None]
    return solved(xp, a, total([column, -dot(xp, da, out[..., None])]))[..., 0]


SOLVE = lapack(
    "solve",
    _solve_infer,
    _solve,
    _solve_axes,
    workspace(1, 1),
    vjp=[Pullback(_solve_by_matrix, (0, RESULT)), Pullback(_solve_by_right_side, (0,))],
    jvp=_solve_jvp,
)


def _chain_solve(xp: Namespace, a: Array, b: Array) -> Any:
    return xp.where(b.any(axis=-2 if b.ndim > 1 else 0, keepdims=True), _solve(xp, a, b), 0)


CHAIN_SOLVE = lapack(
    "chain_solve",
    _solve_infer,
    _chain_solve,
    _solve_axes,
    workspace(2, 1),
    vjp=SOLVE.vjp,
    jvp=SOLVE.jvp,
)


def _inv_vjp(xp: Namespace, g: Any, out: Any, *operands: Any) -> Any:
    return -xp.apply_op("matmul_adjoint_right", xp.apply_op("matmul_adjoint_left", out, g), out)


INV = lapack(
    "inv",
    same_square,
    lambda xp, a: xp.linalg.inv(a),
    scratch=workspace(2),
    vjp=[Pullback(_inv_vjp, (RESULT,))],
    jvp=lambda xp, tangents, out, a: -dot(xp, out, tangents[0], out),
)


def _pinv_infer(a: TensorSpec, rtol: TensorSpec) -> TensorSpec:
    dtype = require_matrices(a)
    require_real(rtol)
    stack = broadcast(a.shape[:-2], rtol.shape)
    if len(stack) > a.ndim - 2 or any(map(differ, stack, a.shape)):
        raise InvalidArgumentError(f"rtol of shape {rtol.shape} doesn't fit the stack {a.shape}")
    return TensorSpec((*a.shape[:-2], a.shape[-1], a.shape[-2]), dtype)


def _pinv(xp: Namespace, a: Array, rtol: Any) -> Any:
    if not is_skinny(xp, a):
        return xp.linalg.pinv(require_finite(xp, a), rtol)
    u, s, vh = thin_svd(xp, a)
    inverses = np.divide(1, s, out=np.zeros_like(s), where=s > rtol * s[0])
    u *= inverses
    product = vh.T @ u.T
    return np.conjugate(product, out=product) if a.dtype.kind == "c" else product


def _pinv_vjp(xp: Namespace, g: Any, out: Any, a: Any, rtol: Any) -> Any:
    """Golub and Pereyra's formula, which holds while the rank stays the same."""
    g_h, out_h = adjoint(xp, g), adjoint(xp, out)
    left = g_h @ out @ out_h
    right = out_h @ (out @ g_h)
    return _inv_vjp(xp, g, out) + (left - a @ (out @ left)) + (right - right @ out @ a)


PINV = lapack(
    "pinv",
    _pinv_infer,
    _pinv,
    subscripts("...__,...->...__"),
    workspace(3, 6),
    vjp=[Pullback(_pinv_vjp, (0, RESULT)), None],
)


def _inner(xp: Namespace, a: Any, b: Any) -> Any:
    return xp.sum(times(xp, a, b), axis=(-2, -1))


def _det_vjp(xp: Namespace, g: Any, out: Any, a: Any) -> Any:
    return times(xp, g[..., None, None], conj(xp, xp.apply_op("cofactors", a)))


DET = lapack(
    "det",
    lambda a: TensorSpec(a.shape[:-2], require_square(a)),
    lambda xp, a: xp.linalg.det(a),
    vjp=[Pullback(_det_vjp, (0,))],
    jvp=lambda xp, tangents, out, a: _inner(xp, xp.apply_op("cofactors", a), tangents[0]),
)


def _cofactors(xp: Namespace, a: Array) -> Any:
    determinant = xp.linalg.det(a)[..., None, None]
    if (determinant != 0).all():
        return determinant * xp.linalg.inv(a).swapaxes(-1, -2)
    # A singular matrix has no inverse, but each singular value still has a product of the others.
    u, s, vh = xp.linalg.svd(require_finite(xp, a))
    others = xp.where(xp.eye(s.shape[-1], dtype=np.bool), 1, s[..., None, :]).prod(axis=-1)
    phase = (xp.linalg.det(u) * xp.linalg.det(vh))[..., None, None]
    return phase * ((u * others[..., None, :]) @ vh).conj()


def _cofactors_vjp(xp: Namespace, g: Any, out: Any, a: Any) -> Any:
    inverse = adjoint(xp, xp.apply_op("inv", a))
    weight = _inner(xp, g, conj(xp, out))[..., None, None]
    return times(xp, weight, inverse) - dot(xp, inverse, xp.matrix_transpose(g), conj(xp, out))


# The derivative of the determinant.
COFACTORS = lapack(
    "cofactors",
    same_square,
    _cofactors,
    scratch=workspace(9),
    vjp=[Pullback(_cofactors_vjp, (0, RESULT))],
)


def _slogdet_infer(a: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    dtype = require_square(a)
    return TensorSpec(a.shape[:-2], dtype), TensorSpec(a.shape[:-2], real_of(dtype))


def _slogdet_vjp(xp: Namespace, g: Any, out: Any, a: Any) -> Any:
    g_sign, weight = g
    if is_complex(a):
        weight = weight + 1j * xp.imag(times(xp, g_sign, xp.conj(out[0])))
    return times(xp, weight[..., None, None], adjoint(xp, xp.apply_op("inv", a)))


def _slogdet_jvp(xp: Namespace, tangents: Sequence[Any], out: Any, a: Any) -> Any:
    change = xp.linalg.trace(solved(xp, a, tangents[0]))
    if is_complex(a):
        return times(xp, 1j * xp.imag(change), out[0]), xp.real(change)
    return xp.zeros_like(change), change


SLOGDET = lapack(
    "slogdet",
    _slogdet_infer,
    lambda xp, a: xp.linalg.slogdet(a),
    vjp=[Pullback(_slogdet_vjp, (0, RESULT))],
    jvp=_slogdet_jvp,
)


def _diagonal_infer(a: TensorSpec, *, offset: int) -> TensorSpec:
    require_matrices(a)
    rows, columns = a.shape[-2:]
    length = smaller(grown(rows, min(offset, 0)), grown(columns, -max(offset, 0)))
    return TensorSpec((*a.shape[:-2], length), a.dtype)


def _diagonal(xp: Namespace, a: Array, *, offset: int) -> Array:
    view = a.diagonal(offset, -2, -1)
    if xp is np:
        view.flags.writeable = a.flags.writeable  # for `assign`
    return view


def _diagonal_vjp(xp: Namespace, g: Any, out: Any, a: Any, *, offset: int) -> Any:
    return xp.apply_op("on_diagonal", g, offset=offset, size=a.shape[-2:])


def _on_diagonal_infer(x: TensorSpec, *, offset: int, size: tuple[int, int]) -> TensorSpec:
    result = TensorSpec((*x.shape[:-1], *size), x.dtype)
    if _diagonal_infer(result, offset=offset).shape != x.shape:
        raise InvalidArgumentError(f"{x.shape} doesn't fit diagonal {offset} of the shape {size}")
    return result


def _on_diagonal(xp: Namespace, x: Array, *, offset: int, size: tuple[int, int]) -> Any:
    result = xp.zeros((*x.shape[:-1], *size), x.dtype)
    steps = xp.arange(x.shape[-1])
    result[..., steps - min(offset, 0), steps + max(offset, 0)] = x
    return result


def _on_diagonal_vjp(xp: Namespace, g: Any, out: Any, x: Any, *, offset: int, size: Any) -> Any:
    return xp.linalg.diagonal(g, offset=offset)


DIAGONAL = define(
    name="diagonal",
    infer=_diagonal_infer,
    axes=subscripts("...__->..._"),
    kernel=_diagonal,
    aliases=True,
    vjp=[Pullback(_diagonal_vjp)],
    linear=True,
)

# The transpose of `diagonal`: matrices of zeros, with `x` on one diagonal.
ON_DIAGONAL = define(
    name="on_diagonal",
    infer=_on_diagonal_infer,
    axes=subscripts("..._->...__"),
    kernel=_on_diagonal,
    vjp=[Pullback(_on_diagonal_vjp)],
    linear=True,
)
