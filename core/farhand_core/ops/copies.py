"""Ops that give the same values again: in new memory, in another dtype or on another device."""

from __future__ import annotations

from typing import Any

import numpy as np

from farhand_core.dtypes import DType
from farhand_core.errors import InvalidArgumentError
from farhand_core.memory import recycling
from farhand_core.ops.base import halves
from farhand_core.ops.base.broadcasting import Loop, blockwise
from farhand_core.ops.base.copying import LARGE, copy_into
from farhand_core.ops.base.labels import Labels, Specs, aligned, pointwise
from farhand_core.ops.base.registry import Namespace, define
from farhand_core.ops.identities import UNCHANGED, identity
from farhand_core.specs import TensorSpec


def _copy(xp: Namespace, x: Any) -> Any:
    if type(x) is np.ndarray and x.size >= LARGE // 8:
        return copy_into(recycling.empty(x.shape, x.dtype), x)
    return xp.array(x, order="C")


COPY = define(
    name="copy",
    infer=lambda x: TensorSpec(x.shape, x.dtype),
    axes=pointwise,
    kernel=_copy,
    vjp=[UNCHANGED],
    linear=True,
)


def _astype(xp: Namespace, x: TensorSpec, *, dtype: DType) -> Loop:
    # The gradient of a real operand is the real part of its complex result's.
    drops_imaginary = x.dtype.kind == "c" and dtype.kind not in "cb"

    def loop(x: Any, out: Any = None) -> Any:
        x = xp.asarray(x).real if drops_imaginary else xp.asarray(x)
        return x.astype(dtype) if out is None else halves.assign(out, x)

    return loop


ASTYPE = blockwise(
    "astype", lambda x, *, dtype: TensorSpec(x.shape, dtype), _astype, vjp=[UNCHANGED], linear=True
)


def _reinterpret_infer(x: TensorSpec, *, dtype: DType) -> TensorSpec:
    if x.dtype.itemsize == dtype.itemsize:
        return TensorSpec(x.shape, dtype)
    if not x.ndim or not x.known or x.shape[-1] * x.dtype.itemsize % dtype.itemsize:
        raise InvalidArgumentError(f"the last axis of a {x} doesn't divide into {dtype}")
    return TensorSpec((*x.shape[:-1], x.shape[-1] * x.dtype.itemsize // dtype.itemsize), dtype)


def _reinterpret_axes(operands: Specs, results: Specs, *, dtype: DType) -> Labels:
    return aligned(operands, results, [-1] * (operands[0].dtype.itemsize != dtype.itemsize))


REINTERPRET = define(
    name="reinterpret",
    infer=_reinterpret_infer,
    axes=_reinterpret_axes,
    kernel=lambda xp, x, *, dtype: _copy(xp, x).view(dtype),
)
"""The same bytes as another dtype, which is NumPy's `view`."""

# Placing this op moves its operand, which leaves nothing for the kernel to do.
TO_DEVICE = identity("to_device")

# Only a mesh has anything to do for this op: it lays the value out as `names` say.
RESHARD = define(
    name="reshard",
    infer=lambda x, *, names: TensorSpec(x.shape, x.dtype),
    axes=pointwise,
    kernel=lambda xp, x, *, names: x,
    aliases=True,
    vjp=[UNCHANGED],
    linear=True,
)
