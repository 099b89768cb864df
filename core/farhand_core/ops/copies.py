"""Ops that give the same values again: in new memory, in another dtype or on another device."""

from __future__ import annotations

from farhand_core.dtypes import Array, DType
from farhand_core.ops.base.labels import pointwise
from farhand_core.ops.base.registry import Namespace, define
from farhand_core.ops.identities import UNCHANGED, identity
from farhand_core.specs import TensorSpec

COPY = define(
    name="copy",
    infer=lambda x: TensorSpec(x.shape, x.dtype),
    axes=pointwise,
    kernel=lambda xp, x: xp.array(x, order="C"),
    vjp=[UNCHANGED],
    linear=True,
)


def _astype(xp: Namespace, x: Array, *, dtype: DType) -> Array:
    x = xp.asarray(x)
    # The gradient of a real operand is the real part of its complex result's.
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        x = x.real
    cast: Array = x.astype(dtype)
    return cast


ASTYPE = define(
    name="astype",
    infer=lambda x, *, dtype: TensorSpec(x.shape, dtype),
    axes=pointwise,
    kernel=_astype,
    vjp=[UNCHANGED],
    linear=True,
)

# Placing this op moves its operand, which leaves nothing for the kernel to do.
TO_DEVICE = identity("to_device")
