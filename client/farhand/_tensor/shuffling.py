"""Keeps NumPy's `shuffle` from duplicating a tensor's rows.

For anything but its own arrays, NumPy runs `x[i], x[j] = x[j], x[i]`, and offers no hook. Rows are
views, so the second write would find row `i` overwritten. That is what the line means in a NumPy
program, and stays so here. But where both writes come from one call of compiled code, the second
gets the row that the first displaced.
"""

from __future__ import annotations

import dis
from types import FrameType
from typing import Any, NamedTuple

from farhand._tensor.steps import Step

_SUBSCRIPT = dis.opmap["STORE_SUBSCR"]


class Swap(NamedTuple):
    """The first half of a swap: in `call`, the row at `source` took the place of `displaced`."""

    call: tuple[int, int]
    source: Step
    target: Step
    displaced: Any


def row_to_write(x: Any, position: int, target: Step, row: Any, caller: FrameType) -> Any:
    """Returns what `x[position] = row` is to write, where `row` is a view of the same root."""
    source = row._step
    if source is None or caller.f_code.co_code[caller.f_lasti] == _SUBSCRIPT:
        return row
    call = id(caller), caller.f_lasti
    begun: Swap | None = getattr(x, "_swap", None)
    if (
        begun
        and begun.call == call
        and begun.source.repeats(target)
        and begun.target.repeats(source)
    ):
        x._swap = None
        return begun.displaced
    x._swap = Swap(call, source, target, x[position].copy())
    return row
