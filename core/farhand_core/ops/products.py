"""Products of matrices and of vectors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farhand_core.dtypes import bool_
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.numpy_errors import AxisError
from farhand_core.ops.base.calculus import adjoint, conj, dot, times, total
from farhand_core.ops.base.copying import cast
from farhand_core.ops.base.labels import SUM, Labels, Specs, Term, along, from_the_end, subscripts
from farhand_core.ops.base.operands import axis_index, broadcast, common_dtype, differ
from farhand_core.ops.base.promotion import accumulator, require_tensors
from farhand_core.ops.base.registry import Cut, Namespace, Pullback, Specialized, define
from farhand_core.ops.base.scratch import casts, copies
from farhand_core.ops.chain import define_twin, without_zero_terms
from farhand_core.specs import TensorSpec

IN_PARTS = Cut(blas=True)
"""Skinny products gain most: BLAS shares them out badly, and a cast costs more than they do."""

_IN_PLACES = IN_PARTS._replace(fills=True)

_KEEPS_GIL = 500
"""NumPy's `matmul` keeps the GIL for a result of up to this size, however long the sums are."""


def multilinear(name: str) -> Callable[..., Any]:
    """Returns the `jvp` of the op `name`, which is linear in each operand while the rest stay."""

    def jvp(xp: Namespace, tangents: Sequence[Any], out: Any, *operands: Any, **attrs: Any) -> Any:
        return total(
            xp.apply_op(name, *operands[:position], tangent, *operands[position + 1 :], **attrs)
            for position, tangent in enumerate(tangents)
            if tangent is not None
        )

    return jvp


def in_dtype(
    xp: Namespace, product: Callable[..., Any], operands: Sequence[TensorSpec]
) -> Callable[..., Any]:
    """Returns `product`, made to compute in the operands' common dtype, or at least float32."""
    dtype = common_dtype(*operands)
    wide = accumulator(dtype)
    if all(x.dtype == wide and not x.weak for x in operands):
        return product
    return lambda *arrays, out=None: cast(xp, product(*[cast(xp, x, wide) for x in arrays]), dtype)


def _multiply(xp: Namespace, a: TensorSpec, b: TensorSpec) -> Callable[..., Any]:
    """Returns a function that gives `a @ b` for arrays with as many axes as these."""

    # One product over all the rows reads the matrix once, not once for each of the stack.
    def over_all_rows(stack: Any, matrix: Any, out: Any = None) -> Any:
        if not stack.size or not stack.flags.c_contiguous:
            return xp.matmul(stack, matrix, out=out)
        rows = stack.reshape(-1, stack.shape[-1])
        if out is None:
            out = xp.empty((*stack.shape[:-1], matrix.shape[1]), stack.dtype)
        xp.matmul(rows, matrix, out=out.reshape(len(rows), matrix.shape[1]))
        return out

    if b.ndim == 2 < a.ndim:
        return over_all_rows
    has_long_sums = xp is np and max(a.ndim, b.ndim) <= 2 and a.size + b.size >= 1 << 16
    if has_long_sums:
        return _without_gil
    return np.ndarray.dot if xp is np and _suits_dot(a, b) else xp.matmul


def _suits_dot(a: TensorSpec, b: TensorSpec) -> bool:
    """`dot` starts sooner. But it clears its result first, and takes one element for a scalar."""
    if a.ndim == b.ndim == 1:
        return a.size > 1
    if not (a.ndim == b.ndim == 2 and a.known and b.known and common_dtype(a, b).char in "fd"):
        return False
    return bool(min(*a.shape, *b.shape) > 1 and a.shape[0] * b.shape[1] < 1 << 15)


def _without_gil(a: Any, b: Any, out: Any = None) -> Any:
    is_small = math.prod(a.shape[:-1] + b.shape[1:]) <= _KEEPS_GIL
    # `dot` would copy an operand that has gaps.
    return np.dot(a, b) if is_small and a.flags.forc and b.flags.forc else np.matmul(a, b, out)


def _matmul_infer(a: TensorSpec, b: TensorSpec) -> TensorSpec:
    require_tensors(a, b, ndim=1)
    if differ(a.shape[-1], b.shape[-2 if b.ndim > 1 else 0]):
        raise InvalidArgumentError(f"inner sizes differ, {a.shape} and {b.shape}")
    try:
        stack = broadcast(a.shape[:-2], b.shape[:-2])
    except InvalidArgumentError:
        raise InvalidArgumentError(f"the stacks {a.shape} and {b.shape} don't broadcast") from None
    columns = b.shape[-1:] if b.ndim > 1 else ()
    return TensorSpec((*stack, *a.shape[-2:-1], *columns), common_dtype(a, b))


def _matmul_axes(operands: Specs, results: Specs) -> Labels:
    rows, columns = "i" * (operands[0].ndim > 1), "j" * (operands[1].ndim > 1)
    return subscripts(f"...{rows}k,...k{columns}->...{rows}{columns}", SUM)(operands, results)


def _matmul_by_left(xp: Namespace, g: Any, out: Any, a: Any, b: Any) -> Any:
    if b.ndim == 1:
        return times(xp, g[..., None], conj(xp, b))
    if a.ndim == 1 and b.ndim == 2:
        return dot(xp, g, adjoint(xp, b))
    if a.ndim == 1:
        return xp.apply_op("chain_vecdot", b, g[..., None, :], axis=-1)
    return xp.apply_op("matmul_adjoint_right", g, b)


def _matmul_by_right(xp: Namespace, g: Any, out: Any, a: Any, b: Any) -> Any:
    if a.ndim == 1:
        a, g = (a, g) if b.ndim == 1 else (a[:, None], g[..., None, :])
        return times(xp, g, conj(xp, a))
    if b.ndim == 1:
        return xp.apply_op("matmul_adjoint_left", a, g[..., None])[..., 0]
    if b.ndim == 2 < a.ndim:
        # One product over all the rows, instead of a matrix for each of the stack and their sum.
        rows = math.prod(a.shape[:-1])
        a, g = xp.reshape(a, (rows, a.shape[-1])), xp.reshape(g, (rows, g.shape[-1]))
    return xp.apply_op("matmul_adjoint_left", a, g)


MATMUL = define(
    name="matmul",
    infer=_matmul_infer,
    axes=_matmul_axes,
    kernel=Specialized(lambda xp, a, b: in_dtype(xp, _multiply(xp, a, b), (a, b))),
    scratch=casts,
    cut=_IN_PLACES,
    vjp=[Pullback(_matmul_by_left, (1,)), Pullback(_matmul_by_right, (0,))],
    jvp=multilinear("chain_matmul"),
)
define_twin(MATMUL)


def _transposed(x: TensorSpec) -> TensorSpec:
    return TensorSpec((*x.shape[:-2], x.shape[-1], x.shape[-2]), x.dtype)


def _adjoint(x: Any) -> Any:
    return (x.conj() if x.dtype.kind == "c" else x).swapaxes(-1, -2)


def _with_adjoint(position: int) -> Specialized:
    """Returns the kernel of a product that takes the adjoint of the operand at `position`."""

    def choose(xp: Namespace, *operands: TensorSpec) -> Callable[..., Any]:
        x, specs = operands[position], list(operands)
        specs[position] = _transposed(x)
        multiply = _multiply(xp, *specs)
        is_plain = x.ndim == 2 and x.dtype.kind != "c"

        def on_left(a: Any, b: Any, out: Any = None) -> Any:
            return multiply(a.T if is_plain else _adjoint(a), b, out=out)

        def on_right(a: Any, b: Any, out: Any = None) -> Any:
            return multiply(a, b.T if is_plain else _adjoint(b), out=out)

        return in_dtype(xp, on_right if position else on_left, operands)

    return without_zero_terms(Specialized(choose))


def _adjoint_scratch(operands: Specs, results: Specs) -> int:
    conjugates = sum(x.size for x in operands) if results[0].dtype.kind == "c" else 0
    return casts(operands, results) + conjugates * results[0].dtype.itemsize


def _adjoint_left_infer(a: TensorSpec, b: TensorSpec) -> TensorSpec:
    require_tensors(a, b, ndim=2)
    return _matmul_infer(_transposed(a), b)


def _adjoint_right_infer(a: TensorSpec, b: TensorSpec) -> TensorSpec:
    require_tensors(a, b, ndim=2)
    return _matmul_infer(a, _transposed(b))


# `conj(a).mT @ b` and `a @ conj(b).mT`, so that each gradient of a matmul is one op.
MATMUL_ADJOINT_LEFT = define(
    name="matmul_adjoint_left",
    infer=_adjoint_left_infer,
    axes=subscripts("...ki,...kj->...ij", SUM),
    kernel=_with_adjoint(0),
    scratch=_adjoint_scratch,
    cut=_IN_PLACES,
    vjp=[
        Pullback(lambda xp, g, out, a, b: xp.apply_op("matmul_adjoint_right", b, g), (1,)),
        Pullback(lambda xp, g, out, a, b: dot(xp, a, g), (0,)),
    ],
    jvp=multilinear("matmul_adjoint_left"),
)

MATMUL_ADJOINT_RIGHT = define(
    name="matmul_adjoint_right",
    infer=_adjoint_right_infer,
    axes=subscripts("...ik,...jk->...ij", SUM),
    kernel=_with_adjoint(1),
    scratch=_adjoint_scratch,
    cut=_IN_PLACES,
    vjp=[
        Pullback(lambda xp, g, out, a, b: dot(xp, g, b), (1,)),
        Pullback(lambda xp, g, out, a, b: xp.apply_op("matmul_adjoint_left", g, a), (0,)),
    ],
    jvp=multilinear("matmul_adjoint_right"),
)


def _from_the_end(a: Any, b: Any, axis: int) -> tuple[int, int]:
    """Returns where the vectors lie in each operand, as negative axes."""
    return axis_index(axis, a.ndim) - a.ndim, axis_index(axis, b.ndim) - b.ndim


def _stack_of_vectors(a: TensorSpec, b: TensorSpec, axis: int) -> tuple[Any, ...]:
    """Returns the shape that the axes other than `axis` broadcast to."""
    require_tensors(a, b, ndim=1)
    in_a, in_b = _from_the_end(a, b, axis)
    rest_of_a, rest_of_b = list(a.shape), list(b.shape)
    if differ(rest_of_a.pop(in_a), rest_of_b.pop(in_b)):
        raise InvalidArgumentError(f"the sizes along axis {axis} differ, {a.shape} and {b.shape}")
    try:
        return broadcast(tuple(rest_of_a), tuple(rest_of_b))
    except InvalidArgumentError:
        raise InvalidArgumentError(f"the shapes {a.shape} and {b.shape} don't broadcast") from None


def _vecdot_axes(operands: Specs, results: Specs, *, axis: int) -> Labels:
    def term(x: TensorSpec) -> Term:
        stack, place = from_the_end(x.ndim - 1), axis % x.ndim
        return [*stack[:place], "k", *stack[place:]]

    return Labels(list(map(term, operands)), [from_the_end(results[0].ndim)], SUM)


def _vecdot(xp: Namespace, a: TensorSpec, b: TensorSpec, *, axis: int) -> Callable[..., Any]:
    def product(a: Any, b: Any) -> Any:
        rows, columns = xp.moveaxis(a, axis, -1), xp.moveaxis(b, axis, -1)
        return (_adjoint(rows[..., None]) @ columns[..., None])[..., 0, 0]

    return in_dtype(xp, functools.partial(np.vecdot, axis=axis) if xp is np else product, (a, b))


def _scaled_vectors(xp: Namespace, scale: Any, vectors: Any, target: Any, axis: int) -> Any:
    """Returns `vectors` times `scale`, with the vectors lying where those of `target` do."""
    in_vectors, in_target = _from_the_end(vectors, target, axis)
    if in_vectors == in_target == -1:
        return times(xp, scale[..., None], vectors)
    scaled = times(xp, scale[..., None], xp.moveaxis(vectors, in_vectors, -1))
    return xp.moveaxis(scaled, -1, in_target)


def _vecdot_by_left(xp: Namespace, g: Any, out: Any, a: Any, b: Any, *, axis: int) -> Any:
    return _scaled_vectors(xp, conj(xp, g), b, a, axis)


def _vecdot_by_right(xp: Namespace, g: Any, out: Any, a: Any, b: Any, *, axis: int) -> Any:
    return _scaled_vectors(xp, g, a, b, axis)


VECDOT = define(
    name="vecdot",
    infer=lambda a, b, *, axis: TensorSpec(_stack_of_vectors(a, b, axis), common_dtype(a, b)),
    axes=_vecdot_axes,
    kernel=Specialized(_vecdot),
    scratch=casts,
    cut=IN_PARTS,
    vjp=[Pullback(_vecdot_by_left, (1,)), Pullback(_vecdot_by_right, (0,))],
    jvp=multilinear("chain_vecdot"),
)
define_twin(VECDOT)


def _cross_infer(a: TensorSpec, b: TensorSpec, *, axis: int) -> TensorSpec:
    _stack_of_vectors(a, b, axis)
    if axis >= 0 and a.ndim != b.ndim:
        raise AxisError(f"axis {axis} differs between {a.shape} and {b.shape}; count from the end")
    if differ(a.shape[axis], 3) or differ(b.shape[axis], 3):
        raise InvalidArgumentError(f"needs vectors of size 3, but got {a.shape} and {b.shape}")
    if common_dtype(a, b) == bool_:
        raise InvalidTypeError("not defined for bool")
    return TensorSpec(broadcast(a.shape, b.shape), common_dtype(a, b))


def _cross(xp: Namespace, a: TensorSpec, b: TensorSpec, *, axis: int) -> Callable[..., Any]:
    return in_dtype(xp, lambda a, b: xp.cross(a, b, axis=axis), (a, b))


def _chain_cross(xp: Namespace, a: Any, b: Any, axis: int) -> Any:
    """Spells `cross` out, so that a zero in either operand stays one."""
    ahead = times(xp, a, xp.roll(b, -1, axis=axis)) - times(xp, xp.roll(a, -1, axis=axis), b)
    return xp.roll(ahead, -1, axis=axis)


def _cross_by_left(xp: Namespace, g: Any, out: Any, a: Any, b: Any, *, axis: int) -> Any:
    return _chain_cross(xp, conj(xp, b), g, axis)


def _cross_by_right(xp: Namespace, g: Any, out: Any, a: Any, b: Any, *, axis: int) -> Any:
    return _chain_cross(xp, g, conj(xp, a), axis)


CROSS = define(
    name="cross",
    infer=_cross_infer,
    axes=along("axis"),
    kernel=Specialized(_cross),
    scratch=copies(3),
    cut=Cut(),
    vjp=[Pullback(_cross_by_left, (1,)), Pullback(_cross_by_right, (0,))],
)
