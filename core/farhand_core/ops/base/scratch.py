"""Rules for `OpDef.scratch`: the bytes that a kernel needs besides its operands and results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from farhand_core.ops.base.labels import Specs
from farhand_core.ops.base.promotion import accumulator

ALLOWANCE = 8 << 20
"""The temporaries of one thread that go uncounted. A worker's heap keeps about as much anyway."""


def copies(count: float) -> Callable[..., int]:
    """Returns the rule of a kernel that widens halves, and holds `count` arrays besides.

    Each is as large as its largest operand or result, in the widest dtype among those.
    """

    def rule(operands: Specs, results: Specs, /, **attrs: Any) -> int:
        tensors = [x for x in (*operands, *results) if not x.weak]
        itemsize = max(accumulator(x.dtype).itemsize for x in tensors)
        return casts(operands, results) + int(count * itemsize * max(x.size for x in tensors))

    return rule


def casts(operands: Specs, results: Specs, /, **attrs: Any) -> int:
    """The rule of a kernel that computes in its result's dtype, or for a half in float32."""
    wide = accumulator(results[0].dtype)
    return sum(x.size * wide.itemsize for x in (*operands, *results) if x.dtype != wide)
