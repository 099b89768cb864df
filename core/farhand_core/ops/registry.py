"""What defines an op, and the table of ops by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from farhand_core.errors import AlreadyExistsError, NotFoundError, translate
from farhand_core.specs import SCALAR_SPECS, TensorSpec

Namespace: TypeAlias = Any
"""An array module: NumPy or CuPy for a kernel, `farhand` for a derivative rule."""

Attrs: TypeAlias = Mapping[str, Any]
"""An op's static arguments: None, bools, ints, floats, strings, dtypes and tuples of those.

They are part of a cache key, where `1 == 1.0 == True`, so each attribute keeps to one type.
A number that changes from call to call belongs among the operands.
"""

RESULT = -1
"""In `Pullback.reads`, the op's own result."""


class Pullback(NamedTuple):
    """The reverse-mode rule for one operand.

    Attributes:
        rule: `rule(xp, g, out, *operands, **attrs)` returns the operand's gradient, given the
            result's. With several results, `g` and `out` are tuples. The caller sums away
            broadcast axes and casts to the operand's dtype. Complex gradients are conjugated,
            so that subtracting one lowers a real loss.
        reads: The positions of the operands whose values `rule` uses, and `RESULT` if it uses
            `out`. A tape keeps only these; other tensors arrive as their `TensorSpec`.
            Python scalars always arrive as they are.
    """

    rule: Callable[..., Any]
    reads: tuple[int, ...] = ()


@dataclass(frozen=True)
class Specialized:
    """A kernel that makes its decisions once for each signature, instead of at every call.

    Attributes:
        choose: `choose(xp, *specs, **attrs)` returns a function of the operands alone.
    """

    choose: Callable[..., Callable[..., Any]]

    def __call__(self, xp: Namespace, *operands: Any, **attrs: Any) -> Any:
        specs = [SCALAR_SPECS.get(type(x)) or TensorSpec(x.shape, x.dtype) for x in operands]
        return self.choose(xp, *specs, **attrs)(*operands)


@dataclass(frozen=True, eq=False, kw_only=True)
class OpDef:
    """One op: its shape rule, kernel and derivatives.

    Operands are positional, and are tensors or Python scalars. Attributes go by keyword.

    Attributes:
        infer: `infer(*specs, **attrs)` returns the result's `TensorSpec`, or a tuple of them, and
            raises for operands that don't fit. Clients and workers both cache it by signature.
        kernel: `kernel(xp, *operands, **attrs)` returns an array or a tuple of them. It never
            writes to an operand. It may be `Specialized`, and so may `in_place`.
        in_place: Like `kernel`, but may overwrite its first operand, which is C-contiguous and
            has the result's shape and dtype.
        aliases: Whether the result shares its first operand's memory and so needs none.
            Where that depends on the layout, `aliases(*operands, **attrs)` tells.
        vjp: A `Pullback` for each operand, or `None` for one that the result doesn't vary with.
            An op with any number of operands gives a function of (position, count) instead.
            Without `vjp`, differentiating the op is an error.
        jvp: `jvp(xp, tangents, out, *operands, **attrs)` returns the result's tangent. Operands
            without one have `None`. The caller broadcasts and casts it to the result.
            With neither `jvp` nor `linear`, forward mode is derived from `vjp`.
        linear: Whether the op is jointly linear in the operands that have a pullback, which
            makes the op its own `jvp`.
        definition: For a function, which no worker has registered, its encoded graph.
    """

    name: str
    infer: Callable[..., TensorSpec | tuple[TensorSpec, ...]]
    kernel: Callable[..., Any]
    in_place: Callable[..., Any] | None = None
    aliases: bool | Callable[..., bool] = False
    vjp: Sequence[Pullback | None] | Callable[[int, int], Pullback | None] | None = None
    jvp: Callable[..., Any] | None = None
    linear: bool = False
    definition: bytes = b""

    @property
    def label(self) -> str:
        """What errors call the op: the name by which the user asked for it."""
        return self.name

    def result_specs(
        self, operands: Sequence[TensorSpec], attrs: Attrs
    ) -> TensorSpec | tuple[TensorSpec, ...]:
        """Runs the shape rule, and names this op in whatever it raises."""
        try:
            return self.infer(*operands, **attrs)
        except Exception as error:
            raise translate(error, self.label) from None

    def __repr__(self) -> str:
        return f"<op {self.name}>"


OPS: dict[str, OpDef] = {}


def register(op: OpDef) -> OpDef:
    if OPS.setdefault(op.name, op) is not op:
        raise AlreadyExistsError(f"an op named {op.name!r} is already registered")
    return op


def lookup(name: str) -> OpDef:
    if name not in OPS:
        raise NotFoundError(
            f"no op named {name!r} is registered. For a custom op, start the worker with "
            "--plugin MODULE, naming the module that calls register_op"
        )
    return OPS[name]
