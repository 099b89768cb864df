"""Lets small calls that differ only in their sizes share a plan, as those of `x[:i] @ y[:i]` do."""

from __future__ import annotations

import math
from typing import Any, Generic, NamedTuple, TypeVar

from farhand_core.ops import slices
from farhand_core.ops.base.plan import Plan
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.outlines import goes_by_outline, outline

_MAX_FAMILIES = 64

Runner = TypeVar("Runner")


class _Family(NamedTuple, Generic[Runner]):
    runner: Runner
    shape: list[int]  # of the result, in the outline's numbers
    itemsize: int


class Families(Generic[Runner]):
    """One template's runners, by outline. A signature has each tensor's shape and then its dtype.

    Args:
        max_bytes: The size of the largest result that needs no room reserved.
    """

    def __init__(self, op: OpDef | None, max_bytes: int) -> None:
        self._writes_slice = op in (slices.ASSIGN_SLICE, slices.UPDATE_SLICE)
        self._goes_by_outline = op is not None and goes_by_outline(op)
        self._max_bytes = max_bytes
        self._families: dict[tuple[Any, ...], _Family[Runner]] = {}

    def get(self, signature: tuple[Any, ...]) -> Runner | None:
        key, sizes = self._outline(signature)
        if (family := self._families.get(key)) is None:
            return None
        nbytes = family.itemsize * math.prod(map(sizes.__getitem__, family.shape))
        return family.runner if nbytes <= self._max_bytes else None

    def add(self, signature: tuple[Any, ...], plan: Plan, runner: Runner) -> None:
        key, sizes = self._outline(signature)
        if not key or (self._goes_by_outline and plan.nbytes > self._max_bytes):
            return
        if len(self._families) >= _MAX_FAMILIES:
            self._families.clear()
        (result,) = plan.results
        shape = [] if self._writes_slice else list(map(sizes.index, result.shape))
        plan.any_shape = True
        self._families[key] = _Family(runner, shape, result.dtype.itemsize)

    def _outline(self, signature: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[int]]:
        """Returns a family's key, which is empty for a call that has none, and the call's sizes."""
        shapes = signature[::2]
        if None in shapes:  # an operand has failed
            return (), []
        if self._writes_slice:  # whose kernel leaves it to NumPy to check the value's shape
            return (shapes[0], *signature[1::2]), []
        if not self._goes_by_outline or max(map(math.prod, shapes), default=0) > slices.MAX_SIZE:
            return (), []
        numbers, sizes = outline(shapes)
        return (numbers, *signature[1::2]), sizes
