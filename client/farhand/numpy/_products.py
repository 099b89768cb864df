"""Products of vectors, matrices and tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from farhand import linalg
from farhand._array import manipulation, products
from farhand._array.data_types import result_type
from farhand._array.manipulation import moveaxis, with_axes
from farhand._tensor.arguments import scalar_if_0d
from farhand._tensor.outputs import dtype_of, stored
from farhand._tensor.tensor import Tensor
from farhand.numpy._operands import cast, check_cast, moved, require, tensor, tensors
from farhand.numpy._routing import numpys
from farhand.numpy._types import described


@numpys
def dot(a: Any, b: Any, out: Any = None) -> Tensor:
    return stored("dot", products.dot(*tensors(a, b)), out, "same_kind")


@numpys
def vdot(a: Any, b: Any, /) -> Tensor:
    x, y = tensors(a, b)
    return products.vecdot(x.reshape(-1), y.reshape(-1))


@numpys
def inner(a: Any, b: Any, /) -> Tensor:
    x, y = tensors(a, b)
    return scalar_if_0d(products.tensordot(x, y, axes=(-1, -1))) if x.ndim and y.ndim else x * y


@numpys
def outer(a: Any, b: Any, out: Any = None) -> Tensor:
    return stored("outer", products.outer(*tensors(a, b)), out, "same_kind")


@numpys
def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    x, y = tensors(a, b)
    return products.tensordot(x, y, axes)


@numpys
def einsum(
    *operands: Any,
    out: Any = None,
    optimize: Any = False,
    dtype: Any = None,
    order: Any = "K",
    casting: Any = "safe",
) -> Tensor:
    require(operands, "einsum: needs subscripts and at least one operand")
    arguments = list(operands)
    places = slice(1, None) if isinstance(operands[0], str) else slice(0, len(operands) // 2 * 2, 2)
    factors = tensors(*operands[places])
    if dtype is None and out is not None:
        dtype = result_type(*factors, dtype_of("einsum", out))
    for x in factors if dtype is not None else ():
        check_cast("einsum", x.dtype, dtype, casting)
    arguments[places] = [cast(x, dtype) for x in factors]
    return stored("einsum", products.einsum(*arguments), out, "same_kind")


@numpys
def einsum_path(*operands: Any, optimize: Any = "greedy", einsum_call: Any = False) -> Any:
    return np.einsum_path(*map(described, operands), optimize=optimize, einsum_call=einsum_call)


@numpys
def kron(a: Any, b: Any) -> Tensor:
    x, y = tensors(a, b)
    x, y = with_axes(x, y.ndim), with_axes(y, x.ndim)
    blocks = x[(slice(None), None) * x.ndim] * y[(None, slice(None)) * y.ndim]
    return blocks.reshape([m * n for m, n in zip(x.shape, y.shape, strict=True)])


@numpys
def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tensor:
    if axis is not None:
        axisa = axisb = axisc = axis
    x, y = (moveaxis(v, at, -1) for v, at in zip(tensors(a, b), (axisa, axisb), strict=True))
    sizes = {x.shape[-1], y.shape[-1]}
    require(sizes <= {2, 3}, f"cross: needs vectors of size 2 or 3, not {x.shape} and {y.shape}")
    if 2 not in sizes:
        return moved(linalg.cross(x, y), -1, axisc)
    upright = (x[..., 0] * y[..., 1] - x[..., 1] * y[..., 0])._as_array()
    if 3 not in sizes:
        return upright
    flat, height = (x, y[..., 2]) if x.shape[-1] == 2 else (y, -cast(x, upright.dtype)[..., 2])
    flat = cast(flat, upright.dtype)
    return manipulation.stack([flat[..., 1] * height, -flat[..., 0] * height, upright], axisc)


@numpys
def trace(
    a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None
) -> Tensor:
    return tensor(a).trace(offset, axis1, axis2, dtype, out)
