"""What defines an op, and the table of ops by name."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, ParamSpec, TypeAlias

from farhand_core.errors import AlreadyExistsError, InvalidArgumentError, NotFoundError, translate
from farhand_core.ops.base.labels import AxisRule, Labels, Unlabelled
from farhand_core.specs import TensorSpec, actual_spec

Namespace: TypeAlias = Any
"""An array module: NumPy or CuPy for a kernel, `farhand` for a derivative rule."""

Attrs: TypeAlias = Mapping[str, Any]
"""An op's static arguments: None, bools, ints, floats, strings, dtypes and tuples of those.

They are part of a cache key, where `1 == 1.0 == True`, so each attribute keeps to one type.
A number that changes from call to call belongs among the operands.
"""

_Fields = ParamSpec("_Fields")

RESULT = -1
"""In `Pullback.reads`, the op's own result."""


class Effects(enum.Flag):
    """What an op depends on or changes, besides its operands and results."""

    PURE = 0
    RANDOM = enum.auto()
    """It draws numbers. Its first two operands say from where in which stream, so a call can be
    repeated. `ops/random.py` says how a part of its result is drawn alone."""
    VARIABLE = enum.auto()
    """It makes, reads or changes a variable."""
    FILE = enum.auto()
    """It reads or writes files."""
    COLLECTIVE = enum.auto()
    """Other ranks wait for it."""
    CUSTOM = enum.auto()
    """A user's kernel may do anything, so its results may differ from one call to the next."""

    EXTERNAL = FILE | COLLECTIVE
    """Calls with any of these run even if nothing uses their results."""
    STATEFUL = VARIABLE | EXTERNAL
    """Calls with any of these keep their order, and are never merged."""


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


class Cut(NamedTuple):
    """Says that a large call is better run in parts, as the axis rule allows. See `parts.py`.

    Attributes:
        rereads: Whether each part goes through all of an operand that is not cut. A lookup doesn't.
        run: The fewest adjacent elements worth a part. A costly kernel can afford to stride.
        blas: Whether the kernel calls BLAS, which has threads of its own.
        fills: Whether the kernel takes `out`, a contiguous array that it may put its result in.
    """

    rereads: bool = True
    run: int = 64
    blas: bool = False
    fills: bool = False


@dataclass(frozen=True)
class Specialized:
    """A kernel that makes its decisions once for each signature, instead of at every call.

    Attributes:
        choose: `choose(xp, *specs, **attrs)` returns a function of the operands alone. For an
            op's `in_place`, it returns `None` if that signature can't be run in place.
    """

    choose: Callable[..., Any]

    def __call__(self, xp: Namespace, *operands: Any, **attrs: Any) -> Any:
        return self.choose(xp, *map(actual_spec, operands), **attrs)(*operands)


def bind(
    kernel: Callable[..., Any], xp: Namespace, operands: Sequence[TensorSpec], attrs: Attrs
) -> Callable[..., Any]:
    """Returns `kernel` as a function of the operands alone, for those of one signature."""
    if isinstance(kernel, Specialized):
        chosen: Callable[..., Any] = kernel.choose(xp, *operands, **attrs)
        return chosen
    return functools.partial(kernel, xp, **attrs)


@dataclass(frozen=True, eq=False, kw_only=True)
class OpDef:
    """One op: its shape rule, axis rule, kernel, effects and derivatives.

    Operands are positional, and are tensors or Python scalars. Attributes go by keyword.

    Attributes:
        infer: `infer(*specs, **attrs)` returns the result's `TensorSpec`, or a tuple of them, and
            raises for operands that don't fit. Clients and workers both cache it by signature.
        axes: Its `AxisRule`, or why it has none. Only a user's op may give neither.
        kernel: `kernel(xp, *operands, **attrs)` returns an array or a tuple of them. It never
            writes to an operand. It may be `Specialized`, and so may `in_place`.
        in_place: Like `kernel`, but may overwrite its first operand, which is C-contiguous and
            has the result's shape and dtype.
        aliases: Whether the result shares its first operand's memory and so needs none.
            Where that depends on the layout, `aliases(*operands, **attrs)` tells.
        scratch: `scratch(operands, results, **attrs)` takes specs, and returns the most bytes that
            the kernel holds besides those. An op needs it if that can be over a few MiB.
        result_bytes: `result_bytes(xp, *operands, **attrs)` measures results whose sizes depend on
            values, so that room can be made for them first.
        cut: How a large call is run in parts, if it gains by that.
        effects: What it depends on or changes, besides its operands and results.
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
    axes: AxisRule | Unlabelled | None = None
    kernel: Callable[..., Any]
    in_place: Callable[..., Any] | None = None
    aliases: bool | Callable[..., bool] = False
    scratch: Callable[..., int] | None = None
    result_bytes: Callable[..., int] | None = None
    cut: Cut | None = None
    effects: Effects = Effects.PURE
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

    def axis_labels(self, operands: Sequence[TensorSpec], attrs: Attrs) -> Labels | None:
        """Runs the axis rule, if there is one, for operands whose shapes are known."""
        if not callable(self.axes):
            return None
        results = self.result_specs(operands, attrs)
        results = (results,) if isinstance(results, TensorSpec) else results
        return self.axes(operands, results, **attrs).settled(operands, results)

    def __repr__(self) -> str:
        return f"<op {self.name}>"


OPS: dict[str, OpDef] = {}


def register(op: OpDef) -> OpDef:
    if op.axes is None and Effects.CUSTOM not in op.effects:
        raise InvalidArgumentError(
            f"the op {op.name!r} needs `axes`: a rule, or Unlabelled(reason) if labels can't tell"
        )
    if OPS.setdefault(op.name, op) is not op:
        raise AlreadyExistsError(f"an op named {op.name!r} is already registered")
    return op


def registering(kind: Callable[_Fields, OpDef]) -> Callable[_Fields, OpDef]:
    """Returns a function that makes an op of this kind from its fields, and registers it."""
    return lambda *positional, **fields: register(kind(*positional, **fields))


define = registering(OpDef)


def lookup(name: str) -> OpDef:
    if name not in OPS:
        raise NotFoundError(
            f"no op named {name!r} is registered. For a custom op, start the worker with "
            "--plugin MODULE, naming the module that calls register_op"
        )
    return OPS[name]
