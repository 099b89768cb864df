"""Ops that give a value a second handle, which is how derivatives tell its uses apart."""

from __future__ import annotations

from farhand_core.dtypes import Array
from farhand_core.errors import DivisionByZeroError, InvalidArgumentError
from farhand_core.ops.base.labels import aligned, pointwise
from farhand_core.ops.base.registry import Namespace, OpDef, Pullback, define
from farhand_core.specs import TensorSpec

UNCHANGED = Pullback(lambda xp, g, out, x, **attrs: g)


def identity(name: str, pullback: Pullback | None = UNCHANGED) -> OpDef:
    """Registers an op whose kernel returns its operand."""
    return define(
        name=name,
        infer=lambda x: TensorSpec(x.shape, x.dtype),
        axes=pointwise,
        kernel=lambda xp, x: x,
        aliases=True,
        vjp=[pullback],
        linear=pullback is not None,
    )


def _total_weight(xp: Namespace, total: Array) -> Array:
    if (total == 0).any():
        raise DivisionByZeroError("the weights sum to zero, so they give no average")
    return total


IDENTITY = identity("identity")
STOP_GRADIENT = identity("stop_gradient", None)

# The divisor of a weighted average. It is checked, but its tangent may well be zero.
TOTAL_WEIGHT = define(
    name="total_weight",
    infer=IDENTITY.infer,
    axes=pointwise,
    kernel=_total_weight,
    aliases=True,
    vjp=[UNCHANGED],
    jvp=lambda xp, tangents, out, total: tangents[0],
)

# `after(x, y)` is `x`, unless `y` has failed.
AFTER = define(
    name="after",
    infer=lambda x, y: TensorSpec(x.shape, x.dtype),
    axes=lambda operands, results: aligned(operands[:1], results),
    kernel=lambda xp, x, y: x,
    aliases=True,
    vjp=[Pullback(lambda xp, g, out, x, y: xp.apply_op("after", g, y), (1,)), None],
    linear=True,
)


def _checked(xp: Namespace, x: Array, holds: Array, *, message: str) -> Array:
    if not xp.asarray(holds).all():
        raise InvalidArgumentError(message)
    return x


# `checked(x, holds)` is `x`, and fails with `message` unless all of `holds` is true.
CHECKED = define(
    name="checked",
    infer=lambda x, holds, *, message: TensorSpec(x.shape, x.dtype),
    axes=lambda operands, results, *, message: aligned(operands[:1], results),
    kernel=_checked,
    aliases=True,
    vjp=[Pullback(lambda xp, g, out, x, holds, *, message: g), None],
    linear=True,
)
