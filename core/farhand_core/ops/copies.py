"""Ops that give the same values again: in new memory, in another dtype or on another device."""

from __future__ import annotations

from farhand_core.ops.registry import OpDef, Pullback, register
from farhand_core.specs import TensorSpec

_UNCHANGED = [Pullback(lambda xp, g, out, x, **attrs: g)]

COPY = register(
    OpDef(
        name="copy",
        infer=lambda x: TensorSpec(x.shape, x.dtype),
        kernel=lambda xp, x: xp.array(x, order="C"),
        vjp=_UNCHANGED,
        linear=True,
    )
)

ASTYPE = register(
    OpDef(
        name="astype",
        infer=lambda x, *, dtype: TensorSpec(x.shape, dtype),
        kernel=lambda xp, x, *, dtype: xp.asarray(x).astype(dtype),
        vjp=_UNCHANGED,
        linear=True,
    )
)

# Placing this op moves its operand, which leaves nothing for the kernel to do.
TO_DEVICE = register(
    OpDef(
        name="to_device",
        infer=lambda x: TensorSpec(x.shape, x.dtype),
        kernel=lambda xp, x: x,
        aliases=True,
        vjp=_UNCHANGED,
        linear=True,
    )
)
