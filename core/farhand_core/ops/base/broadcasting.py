"""The constructor of elementwise ops: their shape rule, kernels and both derivative modes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from farhand_core.dtypes import Array, DType, float16, float32
from farhand_core.errors import InvalidTypeError
from farhand_core.ops.base import sweeps
from farhand_core.ops.base.calculus import conj, total
from farhand_core.ops.base.halves import InFloat32
from farhand_core.ops.base.labels import pointwise
from farhand_core.ops.base.operands import broadcast
from farhand_core.ops.base.promotion import accumulator, listed, require_count
from farhand_core.ops.base.registry import Namespace, OpDef, Pullback, Specialized, register
from farhand_core.ops.base.sweeps import Instruction, Sweep
from farhand_core.specs import TensorSpec

Loop = sweeps.Loop

_QUICK = {
    *(np.add, np.subtract, np.multiply, np.negative, np.positive, np.square, np.absolute),
    *(np.maximum, np.minimum, np.floor, np.ceil, np.trunc, np.rint, np.isnan, np.isinf),
    *(np.isfinite, np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal),
    *(np.logical_and, np.logical_or, np.logical_xor, np.logical_not),
    *(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class ElementwiseOp(OpDef):
    """An op that can be run on any part of its operands.

    Attributes:
        loop: `loop(xp, *specs, **attrs)` gives its `Loop`, which allocates no more than a few
            times what it is given.
    """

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
        if (
            xp is np
            and InFloat32.suits(run)
            and all(x.weak or x.dtype == float16 for x in operands)
        ):
            result = infer(*operands)
            if result.dtype == float16 and result.size >= sweeps.MIN_SIZE:
                return InFloat32(run)
        return run

    def jvp(xp: Namespace, tangents: Sequence[Any], out: Any, *operands: Any) -> Any:
        return total(
            partial.times(xp, tangent, out, *operands)
            for partial, tangent in zip(partials, tangents, strict=True)
            if partial is not None and tangent is not None
        )

    return blockwise(
        name,
        infer,
        choose,
        vjp=[partial and _pullback(partial) for partial in partials],
        jvp=jvp if any(partials) else None,
    )


def blockwise(
    name: str, infer: Callable[..., TensorSpec], loop: Callable[..., Loop], **derivatives: Any
) -> OpDef:
    """Registers an elementwise op that brings its own shape rule and derivatives."""

    def choose(xp: Namespace, *operands: TensorSpec, **attrs: Any) -> Loop:
        run, result = loop(xp, *operands, **attrs), infer(*operands, **attrs)
        if xp is not np or result.size < sweeps.MIN_SIZE:
            return run
        return functools.partial(_swept, _alone(run, operands, result), result.dtype)

    def choose_in_place(xp: Namespace, *operands: TensorSpec, **attrs: Any) -> Loop | None:
        run = loop(xp, *operands, **attrs)
        # Any other loop may read an operand after it has begun to write, or fail halfway.
        if not isinstance(run, (xp.ufunc, InFloat32)) or operands[0].weak:
            return None
        if xp is not np or operands[0].size < sweeps.MIN_SIZE:
            return lambda *values: run(*values, out=values[0])
        sweep = _alone(run, operands, operands[0])
        return lambda *values: _swept_into(sweep, values, values[0], None)

    return register(
        ElementwiseOp(
            name=name,
            loop=loop,
            infer=infer,
            axes=pointwise,
            kernel=Specialized(choose),
            in_place=Specialized(choose_in_place),
            **derivatives,
        )
    )


def with_out(function: Callable[..., Any]) -> Loop:
    """Gives `function` the `out` argument of a ufunc."""

    def loop(*operands: Any, out: Any = None) -> Any:
        return function(*operands) if out is None else sweeps.copy(function(*operands), out)

    return loop


def by_float32(choose: Callable[..., Loop]) -> Callable[..., Loop]:
    """For a `loop` that keeps the dtype of floats: has it work on much float16 as on float32."""

    def choose_wide(xp: Namespace, *operands: TensorSpec) -> Loop:
        are_halves = all(x.weak in (int, float) or x.dtype == float16 for x in operands)
        if xp is not np or not are_halves or max(x.size for x in operands) < sweeps.MIN_SIZE:
            return choose(xp, *operands)
        return InFloat32(choose(xp, *[TensorSpec(x.shape, float32) for x in operands]))

    return choose_wide


def cost_of(loop: Loop) -> int:
    """Returns roughly how many additions could be done in the time of one element."""
    return 1 if loop in _QUICK else 8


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


def _alone(run: Loop, operands: Sequence[TensorSpec], result: TensorSpec) -> Sweep:
    count, widest = (
        len(operands),
        max(accumulator(x.dtype).itemsize for x in (*operands, result) if x.ndim),
    )
    only = Instruction(run, range(count), count)
    return Sweep(result.shape, count, [only], itemsize=widest, cost=1 + cost_of(run))


def _swept(sweep: Sweep, dtype: DType, *operands: Any) -> Array:
    order = sweeps.agreed(sweeps.orders_of(operands, sweep.shape))
    return _swept_into(sweep, operands, sweeps.empty(sweep.shape, dtype, order), order)


def _swept_into(sweep: Sweep, operands: Sequence[Any], out: Array, order: sweeps.Order) -> Array:
    # One thread gains nothing from blocks, unless the loop has temporaries or an awkward operand.
    loop = sweep.instructions[0].loop
    is_plain = all(x.flags.c_contiguous for x in operands if type(x) is np.ndarray)
    if is_plain and not sweep.is_shared and type(loop) is np.ufunc:
        loop(*operands, out=out)
    else:
        sweep.run([*operands, out], order)
    return out


def _pullback(partial: Partial) -> Pullback:
    times = partial.times

    def rule(xp: Namespace, g: Any, out: Any, *operands: Any) -> Any:
        if g.dtype.kind == "c":
            return conj(xp, times(xp, xp.conj(g), out, *operands))
        return times(xp, g, out, *operands)

    return Pullback(partial.transposed or rule, partial.reads)
