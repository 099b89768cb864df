"""Ops that give a value a second handle, which is how derivatives tell its uses apart."""

from __future__ import annotations

from farhand_core.ops.registry import OpDef, Pullback, register
from farhand_core.specs import TensorSpec

IDENTITY = register(
    OpDef(
        name="identity",
        infer=lambda x: TensorSpec(x.shape, x.dtype),
        kernel=lambda xp, x: x,
        aliases=True,
        vjp=[Pullback(lambda xp, g, out, x: g)],
        linear=True,
    )
)

STOP_GRADIENT = register(
    OpDef(
        name="stop_gradient",
        infer=lambda x: TensorSpec(x.shape, x.dtype),
        kernel=lambda xp, x: x,
        aliases=True,
        vjp=[None],
    )
)
