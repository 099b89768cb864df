"""Ops that give a value a second handle, which is how derivatives tell its uses apart."""

from __future__ import annotations

from farhand_core.ops.registry import OpDef, Pullback, register
from farhand_core.specs import TensorSpec

UNCHANGED = Pullback(lambda xp, g, out, x, **attrs: g)


def identity(name: str, pullback: Pullback | None = UNCHANGED) -> OpDef:
    """Registers an op whose kernel returns its operand."""
    return register(
        OpDef(
            name=name,
            infer=lambda x: TensorSpec(x.shape, x.dtype),
            kernel=lambda xp, x: x,
            aliases=True,
            vjp=[pullback],
            linear=pullback is not None,
        )
    )


IDENTITY = identity("identity")
STOP_GRADIENT = identity("stop_gradient", None)
