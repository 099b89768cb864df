"""Integers without a value yet, as sums of others. That tells how long `x[i : i + 4]` is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from farhand._runtime.device import Operand, TensorHandle
from farhand_core.ops.base.registry import OpDef

Sum: TypeAlias = dict[TensorHandle | None, int]
"""The factor of each term. That of `None` is the constant."""

_MAX_TERMS = 8


def is_unknown(x: Operand) -> bool:
    """Tells whether `x` is traced or mapped, and so can't be read."""
    return hasattr(type(x), "_sum")


def note(op: OpDef, operands: Sequence[Operand], result: Any) -> None:
    """Hears of the op that made an unknown value."""
    if op.name not in ("add", "subtract", "multiply"):
        return
    if result.spec.shape != () or result.dtype.kind not in "iu":
        return
    left, right = map(_terms, operands)
    if op.name != "multiply":
        found = _combined(left, right, 1 if op.name == "add" else -1)
    elif left.keys() <= {None} or right.keys() <= {None}:
        number, other = (left, right) if left.keys() <= {None} else (right, left)
        found = _combined({}, other, number.get(None, 0))
    else:
        return
    if len(found) <= _MAX_TERMS:
        result._sum = found


def distance(start: Operand, stop: Operand) -> int | None:
    """Returns `stop - start`, if that is the same whatever their values."""
    difference = _combined(_terms(stop), _terms(start), -1)
    return difference.get(None, 0) if difference.keys() <= {None} else None


def _terms(x: Any) -> Sum:
    return getattr(x, "_sum", {x: 1}) if isinstance(x, TensorHandle) else {None: x}


def _combined(first: Sum, second: Sum, factor: int) -> Sum:
    terms = {x: first.get(x, 0) + factor * second.get(x, 0) for x in first | second}
    return {x: count for x, count in terms.items() if count}
