"""The products of the chain rule, in which a zero outweighs an infinity or a NaN.

What a mask leaves out has a gradient of zero, and what stands still has a tangent of zero. Either
may meet a slope that is not finite, as in `where(x > 0, sqrt(x), 0)`, and the term is then zero.
But a slope in the tail of an exponential is not truly zero, so `log(exp(-1000))` gets NaN.
Each kernel here takes the ordinary product, and looks again only if that holds a NaN.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand_core.dtypes import float16, float64
from farhand_core.ops.base import halves
from farhand_core.ops.base.broadcasting import Loop, Partial, by_float32, elementwise
from farhand_core.ops.base.calculus import over, times
from farhand_core.ops.base.operands import broadcast
from farhand_core.ops.base.registry import RESULT, Namespace, OpDef, Specialized, bind, register
from farhand_core.specs import TensorSpec

_SMALL = 1 << 16


def _has_nan(xp: Namespace, x: Any) -> Any:
    if x.size <= _SMALL and x.dtype.char in "fd":
        flat = x.ravel("K")
        return math.isnan(flat.dot(flat))  # one pass, and no array of flags
    if x.size > halves.MIN_SIZE and xp is np and x.dtype == float16:
        return halves.has_nan(x)
    return xp.isnan(x.min()) if x.size > _SMALL else xp.isnan(x).any()


def zero_where(xp: Namespace, loop: Loop, is_zero: Callable[..., Any]) -> Loop:
    """Returns `loop`, made to give 0 in place of NaN wherever `is_zero(*operands)`."""

    def mended(v: Any, x: Any, out: Any = None) -> Any:
        result = loop(v, x, out=out)
        if _has_nan(xp, result):
            result = xp.asarray(result)
            xp.copyto(result, xp.zeros((), result.dtype), where=xp.isnan(result) & is_zero(v, x))
        return result

    return mended


def either_is_zero(v: Any, x: Any) -> Any:
    return (v == 0) | (x == 0)


PRODUCT_RULE = (
    Partial(lambda xp, v, out, x, y: times(xp, v, y), (1,)),
    Partial(lambda xp, v, out, x, y: times(xp, v, x), (0,)),
)
QUOTIENT_RULE = (
    Partial(lambda xp, v, out, x, y: over(xp, v, y), (1,)),
    Partial(lambda xp, v, out, x, y: over(xp, times(xp, -v, out), y), (1, RESULT)),
)


def careful_multiply(xp: Namespace, *specs: TensorSpec) -> Loop:
    loop = zero_where(xp, xp.multiply, either_is_zero)
    if xp is not np or len(specs) != 2 or not _is_outer(*specs):
        return loop

    def outer(v: Any, x: Any, out: Any = None) -> Any:
        """Looks at the factors, which are far smaller. `einsum` is quicker on short rows, too."""
        if np.isfinite(v).all() and np.isfinite(x).all():
            return np.einsum("...,...->...", v, x, out=out)
        return loop(v, x, out)

    return outer


def tail_multiply(xp: Namespace, *_: TensorSpec) -> Loop:
    return zero_where(xp, xp.multiply, lambda v, slope: v == 0)


def _is_outer(v: TensorSpec, x: TensorSpec) -> bool:
    if not (v.known and x.known and v.dtype is x.dtype and v.dtype.char in "fd"):
        return False
    return TensorSpec(broadcast(v.shape, x.shape), v.dtype).size >= max(
        4 * (v.size + x.size), _SMALL
    )


def careful_divide(xp: Namespace, *_: TensorSpec) -> Loop:
    return zero_where(xp, xp.divide, lambda v, x: (v == 0) | xp.isinf(x))


CHAIN_MULTIPLY = elementwise(
    "chain_multiply", *PRODUCT_RULE, ufunc="multiply", loop=by_float32(careful_multiply)
)
TAIL_MULTIPLY = elementwise(
    "tail_multiply", *PRODUCT_RULE, ufunc="multiply", loop=by_float32(tail_multiply)
)
CHAIN_DIVIDE = elementwise(
    "chain_divide", *QUOTIENT_RULE, ufunc="divide", loop=by_float32(careful_divide)
)


def without_zero_terms(kernel: Callable[..., Any]) -> Specialized:
    """Has the kernel of a sum of products leave out each product that has a zero factor."""

    def choose(xp: Namespace, *specs: TensorSpec, **attrs: Any) -> Callable[..., Any]:
        contract = bind(kernel, xp, specs, attrs)

        def count(masks: list[Any]) -> Any:
            return kernel(xp, *[mask.astype(float64) for mask in masks], **attrs)

        def mended(*factors: Any, out: Any = None) -> Any:
            result = contract(*factors) if out is None else contract(*factors, out=out)
            if not _has_nan(xp, result):
                return result
            arrays = list(map(xp.asarray, factors))
            finite = [xp.where(xp.isfinite(x), x, xp.zeros((), x.dtype)) for x in arrays]
            terms = count([x != 0 for x in arrays])
            is_sound = terms == count([x != 0 for x in finite])
            result = xp.where(is_sound, xp.asarray(contract(*finite), result.dtype), result)
            return xp.where(terms == 0, xp.zeros((), result.dtype), result)

        return mended

    return Specialized(choose)


def define_twin(op: OpDef) -> None:
    """Gives a sum of products its twin for derivative rules, `chain_<name>`."""
    register(dataclasses.replace(op, name=f"chain_{op.name}", kernel=without_zero_terms(op.kernel)))
