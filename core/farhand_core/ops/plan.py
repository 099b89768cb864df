"""Running an op on arrays: the part that the local device and the workers share."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

from farhand_core.dtypes import Array
from farhand_core.errors import InternalError
from farhand_core.ops.registry import Attrs, Namespace, OpDef
from farhand_core.specs import TensorSpec


class Plan:
    """An op, bound to its attributes and to operands of one signature.

    Attributes:
        results: The spec of each result.
        single: Whether the op gives one array, as opposed to a tuple.
        nbytes: The memory that the results need, as far as it is known beforehand.
    """

    __slots__ = ("_in_place", "_kernel", "_xp", "nbytes", "results", "single")

    def __init__(
        self, op: OpDef, operands: Sequence[TensorSpec], attrs: Attrs, xp: Namespace
    ) -> None:
        results = op.result_specs(operands, attrs)
        self.single = isinstance(results, TensorSpec)
        self.results = (results,) if isinstance(results, TensorSpec) else results
        self.nbytes = 0 if op.aliases else sum(spec.nbytes for spec in self.results)
        self._xp = xp
        self._kernel = functools.partial(op.kernel, xp, **attrs)
        self._in_place = None
        if op.in_place and results is operands[0]:
            self._in_place = functools.partial(op.in_place, xp, **attrs)

    def can_overwrite(self, operands: list[Any]) -> bool:
        """Tells whether `run` can reuse the first operand, whose one holder has given it up."""
        # NumPy points every view at the array that owns the memory, so views count as references.
        # The three allowed are the holder's, the list's and the argument of `getrefcount`.
        return (
            self._in_place is not None
            and sys.getrefcount(operands[0]) == 3
            and operands[0].base is None
            and operands[0].flags.c_contiguous
        )

    def run(self, operands: list[Any], overwrite: bool = False) -> Sequence[Array]:
        kernel = self._in_place if overwrite and self._in_place else self._kernel
        if self.single:
            return (self._checked(kernel(*operands), self.results[0]),)
        arrays = kernel(*operands)
        return [self._checked(*pair) for pair in zip(arrays, self.results, strict=True)]

    def _checked(self, result: Any, spec: TensorSpec) -> Array:
        array: Array = self._xp.asarray(result)
        if array.dtype != spec.dtype or (
            array.shape != spec.shape and not spec.admits(array.shape)
        ):
            raise InternalError(
                f"the kernel gave {array.dtype} of shape {array.shape}, "
                f"but the shape rule promised {spec.dtype} of shape {spec.shape}"
            )
        return array
