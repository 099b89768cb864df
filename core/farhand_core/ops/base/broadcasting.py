"""The constructor of elementwise ops: their shape rule, kernels and both derivative modes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from farhand_core.dtypes import Array, DType
from farhand_core.errors import InvalidTypeError
from farhand_core.ops.base import threads
from farhand_core.ops.base.calculus import conj, total
from farhand_core.ops.base.labels import pointwise
from farhand_core.ops.base.operands import broadcast
from farhand_core.ops.base.promotion import listed, require_count
from farhand_core.ops.base.registry import Namespace, OpDef, Pullback, Specialized, register
from farhand_core.specs import TensorSpec

Loop: TypeAlias = Callable[..., Any]
"""`loop(*operands, out=None)`, as a ufunc is called."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ElementwiseOp(OpDef):
    """An op that can be run on any part of its operands. `loop(xp, *specs)` gives its `Loop`."""

    loop: Callable[..., Loop]


class Partial(NamedTuple):
    """The derivative of an elementwise op by one operand.

    Attributes:
        times: `times(xp, v, out, *operands)` returns `v` times the derivative.
        reads: What `times` uses, as in `Pullback`.
        transposed: The reverse-mode rule of a function that has no complex derivative, such as
            `abs`. For any other, that rule follows from `times`.
    """

    times: Callable[..., Any]
    reads: tuple[int, ...] = ()
    transposed: Callable[..., Any] | None = None


def elementwise(
    name: str,
    *partials: Partial | None,
    ufunc: str | None = None,
    dtype: Callable[..., DType] | None = None,
    loop: Callable[..., Loop] | None = None,
) -> OpDef:
    """Registers an elementwise op.

    Args:
        partials: One for each operand; `None` if the result doesn't vary smoothly with it.
        ufunc: The ufunc that gives the dtype and the values, if its name is not `name`.
        dtype: `dtype(*specs)` replaces the ufunc's dtype rule.
        loop: `loop(xp, *specs)` returns a `Loop` that replaces the ufunc's.
    """
    ufunc = ufunc or name

    def infer(*operands: TensorSpec) -> TensorSpec:
        require_count(len(partials), len(operands))
        shape = broadcast(*(x.shape for x in operands))
        return TensorSpec(shape, dtype(*operands) if dtype else ufunc_dtype(ufunc, *operands))

    def choose(xp: Namespace, *operands: TensorSpec) -> Loop:
        run: Loop = loop(xp, *operands) if loop else getattr(xp, ufunc)
        if all(x.weak for x in operands):
            return functools.partial(_on_scalars, xp, run, [x.dtype for x in operands])
        result = infer(*operands)
        return functools.partial(_in_blocks, run, result) if threads.is_large(xp, result) else run

    def choose_in_place(xp: Namespace, *operands: TensorSpec) -> Loop:
        run: Loop = loop(xp, *operands) if loop else getattr(xp, ufunc)
        # Any other loop may read an operand after it has begun to write, or fail halfway.
        if not isinstance(run, xp.ufunc) or operands[0].weak:
            return choose(xp, *operands)
        if threads.is_large(xp, operands[0]):
            return lambda *values: threads.map_blocks(run, values, values[0])
        return lambda *values: run(*values, out=values[0])

    def jvp(xp: Namespace, tangents: Sequence[Any], out: Any, *operands: Any) -> Any:
        return total(
            partial.times(xp, tangent, out, *operands)
            for partial, tangent in zip(partials, tangents, strict=True)
            if partial is not None and tangent is not None
        )

    return register(
        ElementwiseOp(
            name=name,
            loop=loop or (lambda xp, *operands: getattr(xp, ufunc)),
            infer=infer,
            axes=pointwise,
            kernel=Specialized(choose),
            in_place=Specialized(choose_in_place),
            vjp=[partial and _pullback(partial) for partial in partials],
            jvp=jvp if any(partials) else None,
        )
    )


def ufunc_dtype(ufunc: str, *operands: TensorSpec) -> DType:
    """Returns the dtype that NumPy's `ufunc` gives, with Python scalars weak."""
    adapts = not all(x.weak for x in operands)
    kinds = [x.weak if adapts and x.weak in (int, float, complex) else x.dtype for x in operands]
    try:
        result: DType = getattr(np, ufunc).resolve_dtypes((*kinds, None))[-1]
    except TypeError:
        given = listed(x if x.weak else x.dtype for x in operands)
        raise InvalidTypeError(f"not defined for {given}") from None
    return result


def _on_scalars(xp: Namespace, run: Loop, dtypes: list[DType], *scalars: Any) -> Any:
    return run(*map(xp.asarray, scalars, dtypes))


def _in_blocks(run: Loop, result: TensorSpec, *operands: Any) -> Array:
    # As in NumPy, the result is laid out like an operand, so that transposes are walked in order.
    for x in operands:
        if isinstance(x, np.ndarray) and x.shape == result.shape and 0 not in x.strides:
            return threads.map_blocks(run, operands, np.empty_like(x, result.dtype))
    return threads.map_blocks(run, operands, np.empty(result.shape, result.dtype))


def _pullback(partial: Partial) -> Pullback:
    times = partial.times

    def rule(xp: Namespace, g: Any, out: Any, *operands: Any) -> Any:
        if g.dtype.kind == "c":
            return conj(xp, times(xp, xp.conj(g), out, *operands))
        return times(xp, g, out, *operands)

    return Pullback(partial.transposed or rule, partial.reads)
