"""Lets small calls that differ only in their sizes share a plan, as those of `x[:i] @ y[:i]` do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from farhand_core.ops import slices
from farhand_core.ops.base.cells import SMALL_BYTES
from farhand_core.ops.base.plan import Plan
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.ops.base.sweeps import MIN_SIZE
from farhand_core.ops.outlines import goes_by_outline, outline

_MAX_FAMILIES = 64

Runner = TypeVar("Runner")


class _Family(NamedTuple, Generic[Runner]):
    runner: Runner
    shape: Sequence[int]  # of the result, in the outline's numbers
    itemsize: int


class Families(Generic[Runner]):
    """One template's runners, by outline. A signature has each tensor's shape and then its dtype.

    Only calls that need no room reserved belong to a family, and writes to small slices.
    """

    def __init__(self) -> None:
        self._families: dict[tuple[Any, ...], _Family[Runner]] = {}
        self._writes_slice = False

    def get(self, signature: tuple[Any, ...]) -> Runner | None:
        if not self._families:
            return None
        key, sizes = self._outline(signature)
        if (family := self._families.get(key)) is None:
            return None
        nbytes = family.itemsize * math.prod(map(sizes.__getitem__, family.shape))
        return family.runner if nbytes <= SMALL_BYTES else None

    def add(
        self, signature: tuple[Any, ...], op: OpDef, attrs: Attrs, plan: Plan, runner: Runner
    ) -> None:
        self._writes_slice = op is slices.ASSIGN_SLICE or op is slices.UPDATE_SLICE
        # The kernel of a sweep is for one shape, and narrow dtypes get one while still small.
        is_small = plan.nbytes <= SMALL_BYTES and all(x.size < MIN_SIZE for x in plan.results)
        if not self._writes_slice and not (
            goes_by_outline(op, attrs) and plan.results[0].known and is_small
        ):
            return
        key, sizes = self._outline(signature)
        if key:
            if len(self._families) >= _MAX_FAMILIES:
                self._families.clear()
            (result,) = plan.results
            shape = () if self._writes_slice else list(map(sizes.index, result.shape))
            plan.any_shape = True
            self._families[key] = _Family(runner, shape, result.dtype.itemsize)

    def _outline(self, signature: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[int]]:
        """Returns a family's key, which is empty for a call that has none, and the call's sizes."""
        shapes, dtypes = signature[::2], signature[1::2]
        if None in shapes:  # an operand has failed
            return (), []
        if self._writes_slice:  # whose kernel leaves it to NumPy to check the value's shape
            return (shapes[0], *dtypes), []
        for shape, dtype in zip(shapes, dtypes, strict=True):
            if (size := math.prod(shape)) >= MIN_SIZE or size * dtype.itemsize > SMALL_BYTES:
                return (), []
        numbers, sizes = outline(shapes)
        return (numbers, *dtypes), sizes
