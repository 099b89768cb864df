"""Ops that give the same values again: in new memory, in another dtype or on another device."""

from __future__ import annotations

from typing import Any

import numpy as np

from farhand_core.dtypes import DType
from farhand_core.ops.base import sweeps
from farhand_core.ops.base.broadcasting import Loop, blockwise
from farhand_core.ops.base.copying import LARGE, copy_into
from farhand_core.ops.base.labels import pointwise
from farhand_core.ops.base.registry import Namespace, define
from farhand_core.ops.identities import UNCHANGED, identity
from farhand_core.specs import TensorSpec


def _copy(xp: Namespace, x: Any) -> Any:
    if type(x) is np.ndarray and x.size >= LARGE // 8:
        return copy_into(xp.empty(x.shape, x.dtype), x)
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
        return x.astype(dtype) if out is None else sweeps.copy(x, out)

    return loop


ASTYPE = blockwise(
    "astype", lambda x, *, dtype: TensorSpec(x.shape, dtype), _astype, vjp=[UNCHANGED], linear=True
)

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
