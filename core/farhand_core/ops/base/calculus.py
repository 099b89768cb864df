"""Small steps that derivative rules share. Each costs no op where it has nothing to do."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import Any

from farhand_core.ops.base.promotion import accumulator
from farhand_core.ops.base.registry import Namespace


def times(xp: Namespace, v: Any, slope: Any) -> Any:
    """Returns `v * slope`, which is 0 where either is 0, whatever the other. See `chain`."""
    return v * slope if _is_harmless(slope) else xp.apply_op("chain_multiply", v, slope)


def times_tail(xp: Namespace, v: Any, slope: Any) -> Any:
    """Is `times` for a slope that only rounding makes 0, and which so outweighs nothing."""
    return xp.apply_op("tail_multiply", v, slope)


def over(xp: Namespace, v: Any, divisor: Any) -> Any:
    """Returns `times(v, 1 / divisor)`, in one step."""
    return v / divisor if _is_harmless(divisor) else xp.apply_op("chain_divide", v, divisor)


def dot(xp: Namespace, *matrices: Any) -> Any:
    """Returns the matrix product, with each term taken as `times` takes it."""
    return functools.reduce(functools.partial(xp.apply_op, "chain_matmul"), matrices)


def solved(xp: Namespace, a: Any, b: Any) -> Any:
    """Returns `solve(a, b)`, in which a column of zeros stays one whatever `a` holds."""
    return xp.apply_op("chain_solve", a, b)


def _is_harmless(factor: Any) -> bool:
    """Tells whether `factor` is a number that every dtype holds as neither zero nor infinite."""
    return type(factor) in (int, float) and 1e-7 < abs(factor) < 6e4


def widened(xp: Namespace, x: Any) -> Any:
    """Returns `x` in at least single precision."""
    wide = accumulator(x.dtype)
    return x if wide == x.dtype else xp.astype(x, wide)


def is_complex(x: Any) -> bool:
    """Tells whether a tensor, a spec or a Python scalar is complex."""
    dtype = getattr(x, "dtype", None)
    return isinstance(x, complex) if dtype is None else dtype.kind == "c"


def conj(xp: Namespace, x: Any) -> Any:
    if not is_complex(x):
        return x
    return x.conjugate() if isinstance(x, complex) else xp.conj(x)


def real(xp: Namespace, x: Any) -> Any:
    return xp.real(x) if is_complex(x) else x


def adjoint(xp: Namespace, x: Any) -> Any:
    """Returns the conjugate transpose of a stack of matrices."""
    return conj(xp, xp.matrix_transpose(x))


def reshaped(xp: Namespace, x: Any, shape: tuple[int, ...]) -> Any:
    return x if x.shape == shape else xp.reshape(x, shape)


def nonzero(xp: Namespace, divisor: Any) -> Any:
    """Returns `divisor` with ones for its zeros, for a quotient that is to be 0 where it is 0/0."""
    return xp.where(divisor == 0, 1, divisor)


def total(terms: Iterable[Any]) -> Any:
    """Returns the sum of the terms that are not `None`, or `None` if there are none."""
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


def sliced(x: Any, axis: int, start: int | None, stop: int | None) -> Any:
    return x[(slice(None),) * (axis % x.ndim) + (slice(start, stop),)]


def filled(xp: Namespace, like: Any, axis: int, length: int, value: int) -> Any:
    """Returns a constant that can be joined to `like` along `axis`."""
    shape = list(like.shape)
    shape[axis] = length
    return xp.full(tuple(shape), value, dtype=like.dtype, device=like.device)
