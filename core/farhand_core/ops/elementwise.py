"""Ops that map elements to elements, with broadcasting."""

from __future__ import annotations

import numpy as np

from farhand_core.ops.registry import OpDef, register
from farhand_core.specs import TensorSpec


def _ufunc(name: str) -> OpDef:
    def infer(*operands: TensorSpec) -> TensorSpec:
        kinds = [x.weak if x.weak in (int, float, complex) else x.dtype for x in operands]
        dtype = getattr(np, name).resolve_dtypes((*kinds, None))[-1]
        return TensorSpec(np.broadcast_shapes(*(x.shape for x in operands)), dtype)

    return register(
        OpDef(
            name=name,
            infer=infer,
            kernel=lambda xp, *operands: getattr(xp, name)(*operands),
            in_place=lambda xp, *operands: getattr(xp, name)(*operands, out=operands[0]),
        )
    )


ADD = _ufunc("add")
MULTIPLY = _ufunc("multiply")
