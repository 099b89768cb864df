"""Products of matrices, vectors and tensors."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any

from farhand._array.manipulation import moveaxis, permute_dims
from farhand._base.conversion import to_int, to_ints
from farhand._tensor.arguments import TensorLike, as_tensors
from farhand._tensor.tensor import Tensor, apply, as_tensor
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.limits import MAX_RANK
from farhand_core.ops.contractions import EINSUM, TENSORDOT, read_equation
from farhand_core.ops.matrices import DIAGONAL
from farhand_core.ops.products import MATMUL, VECDOT

_LETTERS = string.ascii_uppercase + string.ascii_lowercase


def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns `x1 @ x2`. Stacks of matrices broadcast, and a vector's axis is dropped."""
    return apply(MATMUL, x1, x2)


def dot(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Sums products over the last axis of `x1` and the second-last of `x2`, or its only one."""
    a, b = as_tensors(x1, x2)
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    return a @ b if b.ndim <= 2 else tensordot(a, b, axes=(-1, -2))


def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Returns the matrix of the products of each element of `x1` with each of `x2`."""
    a, b = (x if x.ndim == 1 else x.reshape(-1) for x in as_tensors(x1, x2))
    return a[:, None] * b


def trace(x: TensorLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Returns the sum along the diagonal of two axes, `offset` places above the main one."""
    return as_tensor(x).trace(offset, axis1, axis2)


def matrix_transpose(x: TensorLike, /) -> Tensor:
    """Returns a view of `x` with its last two axes swapped."""
    x = as_tensor(x)
    if x.ndim < 2:
        raise InvalidArgumentError(
            f"matrix_transpose: needs at least 2 axes, but got the shape {x.shape}"
        )
    return permute_dims(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def vecdot(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """Returns the sum of `conj(x1) * x2` along `axis`. The other axes broadcast."""
    return apply(VECDOT, x1, x2, axis=to_int(axis, "the axis"))


def tensordot(
    x1: TensorLike, x2: TensorLike, /, axes: int | Sequence[int | Sequence[int]] = 2
) -> Tensor:
    """Sums products over pairs of axes. The result has the other axes of `x1`, then of `x2`.

    Args:
        axes: A count N, to pair the last N axes of `x1` with the first N of `x2`; or the axes of
            `x1` and those of `x2` that they pair with.
    """
    if isinstance(axes, Sequence):
        if len(axes) != 2:
            raise InvalidArgumentError(f"tensordot: axes is a count or a pair, not {axes!r}")
        left, right = (to_ints(side, "an axis") for side in axes)
    else:
        count = to_int(axes, "axes")
        if not 0 <= count <= MAX_RANK:
            raise InvalidArgumentError(f"tensordot: can't sum over {count} axes")
        left, right = tuple(range(-count, 0)), tuple(range(count))
    return apply(TENSORDOT, *as_tensors(x1, x2), left=left, right=right)._as_array()


def einsum(subscripts: str | TensorLike, /, *operands: Any, optimize: Any = True) -> Tensor:
    """Sums products of `operands` as NumPy's `einsum` does.

    With one operand and nothing to sum, as in `"ii->i"`, the result is a view.

    >>> einsum("ij,kj->ik", [[1, 2]], [[3, 4]]).shape
    (1, 1)

    The form `einsum(a, [0, 1], b, [2, 1], [0, 2])` works too. `optimize` is accepted and has no
    effect: a large product is always taken in a good order, which is planned once.
    """
    if not isinstance(subscripts, str):
        arguments = [subscripts, *operands]
        output = "->" + _spelled(arguments.pop()) if len(arguments) % 2 else ""
        subscripts = ",".join(map(_spelled, arguments[1::2])) + output
        operands = tuple(arguments[::2])
    tensors = as_tensors(*operands)
    if len(tensors) == 1:
        (labels,), result, _ = read_equation(str(subscripts), [tensors[0]._spec])
        if labels and set(labels) == set(result):
            return _rearranged(tensors[0], labels, result)
    return apply(EINSUM, *tensors, subscripts=str(subscripts))


def _rearranged(x: Tensor, labels: str, wanted: str) -> Tensor:
    """Returns a view with the axes `wanted`. Axes that share a label give their diagonal."""
    for label in wanted:
        while labels.count(label) > 1:
            first = labels.index(label)
            pair = first, labels.index(label, first + 1)
            x = moveaxis(x, pair, (-2, -1))._view(DIAGONAL, offset=0)
            labels = labels.replace(label, "", 2) + label
    return permute_dims(x, [labels.index(label) for label in wanted])


def _spelled(labels: Any) -> str:
    """Returns a list of numbered axes as subscripts."""
    if not isinstance(labels, Sequence):
        raise InvalidTypeError("einsum: give a string first, or a list of axes after each operand")
    numbers = [label if label is ... else to_int(label, "a subscript") for label in labels]
    if any(number is not ... and not 0 <= number < len(_LETTERS) for number in numbers):
        raise InvalidArgumentError(f"einsum: subscripts run from 0 to 51, unlike {labels}")
    return "".join("..." if number is ... else _LETTERS[number] for number in numbers)
