"""Ops that users define."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from farhand._runtime.scope import calling_back
from farhand._tensor.operation import apply_op
from farhand._tensor.tensor import Tensor
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops.base import labels
from farhand_core.ops.base.labels import AxisRule, Labels, Specs
from farhand_core.ops.base.registry import RESULT, Effects, Namespace, OpDef, Pullback, register
from farhand_core.plugins import run_foreign
from farhand_core.specs import TensorSpec

Rule: TypeAlias = Callable[..., Any]

_COMBINES = "sum", "prod", "max", "min", "any", "all"
_TERMS = r"(\.\.\.)?[A-Za-z_]*(,(\.\.\.)?[A-Za-z_]*)*"


def register_op(
    name: str,
    shape_rule: Rule,
    kernel: Rule,
    *,
    vjp: Rule | Sequence[Rule | None] | None = None,
    jvp: Rule | None = None,
    reads: Sequence[int | Literal["result"]] | None = None,
    axes: str | None = None,
    combine: Literal["sum", "prod", "max", "min", "any", "all"] | None = None,
) -> Callable[..., Any]:
    """Defines an op, and returns a function that runs it: `op(*operands, **attributes)`.

    Its code never crosses the wire, so a worker must make the same call itself. Put it in a module,
    and name that with the worker's `--plugin` flag or a `farhand.plugins` entry point.

    Args:
        name: Unique among all ops.
        shape_rule: `shape_rule(*specs, **attributes)` returns the result's `TensorSpec`, or a
            tuple of them, and raises for operands that don't fit.
        kernel: `kernel(xp, *operands, **attributes)` returns an array or a tuple of them. `xp` is
            NumPy, or CuPy on a card. The operands are read-only.
        vjp: For each operand, `rule(xp, g, out, *operands, **attributes)`, which returns its
            gradient, or `None` if the result doesn't vary with it. `xp` is `farhand` here.
        jvp: `jvp(xp, tangents, out, *operands, **attributes)` returns the result's tangent.
            Without it, forward mode is derived from `vjp`.
        reads: The positions of the operands whose values `vjp` uses, and "result" for `out`.
            A tape keeps only these, and passes specs for the others. By default it keeps all.
        axes: Labels the axes of the operands and results as `einsum` does, with `_` for one that
            must stay whole. A `Mesh` then runs the kernel on each shard, and gathers nothing.
        combine: How the results of shards become one, where a label that the results lack is split.
    """
    if not isinstance(name, str) or not name:
        raise InvalidTypeError(
            f"register_op: the name must be a string with something in it: {name!r}"
        )
    rules = [vjp] if callable(vjp) else vjp
    if not isinstance(rules, Sequence | None):
        raise InvalidTypeError(
            "register_op: vjp is a function, or a list with one for each operand"
        )
    optional = [function for function in (jvp, *(rules or ())) if function is not None]
    for function in (shape_rule, kernel, *optional):
        if not callable(function):
            raise InvalidTypeError(f"register_op: expected a function, but got {function!r}")
    register(
        OpDef(
            name=name,
            infer=_checked_shape_rule(shape_rule, rules),
            axes=_axis_rule(name, axes, combine),
            kernel=_guarded_kernel(kernel),
            effects=Effects.CUSTOM,
            vjp=None if rules is None else _pullbacks(name, rules, reads),
            jvp=jvp and _guarded_rule(name, jvp),
        )
    )

    def run(*operands: Any, **attributes: Any) -> Any:
        return apply_op(name, *operands, **attributes)

    run.__name__ = run.__qualname__ = name
    run.__doc__ = kernel.__doc__
    return run


def _axis_rule(name: str, axes: str | None, combine: str | None) -> AxisRule | None:
    if combine not in (None, *_COMBINES) or (combine and axes is None):
        raise InvalidArgumentError(
            f"register_op: combine goes with axes, and is one of {', '.join(_COMBINES)}"
        )
    if axes is None:
        return None
    if not isinstance(axes, str) or not re.fullmatch(f"{_TERMS}->{_TERMS}", axes):
        raise InvalidArgumentError(
            f"register_op: axes has labels such as '...ij,...j->...i', not {axes!r}"
        )
    sides = [side.split(",") for side in axes.split("->")]
    rule = labels.subscripts(axes, getattr(labels, combine.upper()) if combine else None)

    def fits(term: str, x: TensorSpec) -> bool:
        return x.ndim >= len(term) - 3 if term.startswith("...") else x.ndim == len(term)

    def checked(operands: Specs, results: Specs, /, **attrs: Any) -> Labels:
        for terms, specs in zip(sides, (operands, results), strict=True):
            if len(terms) != len(specs) or not all(map(fits, terms, specs)):
                shapes = ", ".join([str(x.shape) for x in specs])
                raise InvalidArgumentError(f"{name}: the axes {axes!r} don't fit {shapes}")
        return rule(operands, results)

    return checked


def _checked_shape_rule(shape_rule: Rule, rules: Sequence[Any] | None) -> Rule:
    def plain(spec: Any) -> TensorSpec:
        if not isinstance(spec, TensorSpec):
            raise InvalidTypeError(f"the shape rule must return TensorSpecs, not {spec!r}")
        return TensorSpec(spec.shape, spec.dtype)  # it may be that of a Python scalar

    def infer(*specs: TensorSpec, **attrs: Any) -> TensorSpec | tuple[TensorSpec, ...]:
        result = shape_rule(*specs, **attrs)
        if rules is not None and len(rules) != len(specs):
            raise InvalidTypeError(f"vjp is for {len(rules)} operands, but there are {len(specs)}")
        return tuple(map(plain, result)) if isinstance(result, tuple | list) else plain(result)

    return infer


def _guarded_kernel(kernel: Rule) -> Rule:
    """Turns a write to an operand into an error, since other tensors and tapes share its memory."""

    def read_only(operand: Any) -> Any:
        if isinstance(operand, np.ndarray):
            operand = operand.view()
            operand.flags.writeable = False
        return operand

    def guarded(xp: Namespace, *operands: Any, **attrs: Any) -> Any:
        return run_foreign(kernel, xp, *map(read_only, operands), **attrs)

    return guarded


def _guarded_rule(name: str, rule: Rule) -> Rule:
    """Gives a rule tensors of its own, so that `g *= 2` there changes nobody else's."""

    def own(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(own, value))
        return Tensor(value.handle) if isinstance(value, Tensor) else value

    def guarded(xp: Namespace, *arguments: Any, **attrs: Any) -> Any:
        with calling_back():
            result = rule(xp, *own(arguments), **attrs)
        if result is None:
            raise InvalidTypeError(f"{name}: a derivative rule returned None instead of a tensor")
        return result

    return guarded


def _pullbacks(
    name: str, rules: Sequence[Rule | None], reads: Sequence[int | str] | None
) -> list[Pullback | None]:
    places = {"result": RESULT} | {position: position for position in range(len(rules))}
    if unknown := [entry for entry in reads or () if entry not in places]:
        raise InvalidArgumentError(
            f"register_op: reads lists 'result' and positions below {len(rules)}, not {unknown}"
        )
    kept = tuple(places[entry] for entry in (places if reads is None else reads))
    return [rule and Pullback(_guarded_rule(name, rule), kept) for rule in rules]
