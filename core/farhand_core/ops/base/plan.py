"""Running an op on arrays: the part that the local device and the workers share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from farhand_core.dtypes import Array
from farhand_core.errors import InternalError
from farhand_core.memory.ownership import FIRST, is_writable
from farhand_core.ops.base import blas, parts
from farhand_core.ops.base.cells import UNLIMITED, Ledger, StatefulOp, checked
from farhand_core.ops.base.labels import pointwise
from farhand_core.ops.base.registry import Attrs, Effects, Namespace, OpDef, bind
from farhand_core.specs import TensorSpec


class Plan:
    """An op, bound to its attributes and to operands of one signature.

    Attributes:
        results: The spec of each result.
        kernel: Takes the operands. `run` checks what it gives.
        in_place: The same, but it overwrites the first operand, if the op can.
        prepare: That of an update, bound to its attributes.
        always_aliases: Whether the op only makes views, or else sees to its own memory.
        single: Whether the op gives one array, as opposed to a tuple.
        scratch: The memory of the kernel's temporaries, if they are large enough to count.
        nbytes: That, and the memory that the results need, as far as it is known beforehand.
        any_shape: Whether the result's shape goes unchecked, so that other sizes can use the plan.
    """

    __slots__ = (
        "_aliases",
        "_as_value",
        "_copied",
        "_measure",
        "always_aliases",
        "any_shape",
        "in_place",
        "kernel",
        "nbytes",
        "prepare",
        "results",
        "scratch",
        "single",
    )

    def __init__(
        self,
        op: OpDef,
        operands: Sequence[TensorSpec],
        attrs: Attrs,
        xp: Namespace,
        ledger: Ledger = UNLIMITED,
    ) -> None:
        results = op.result_specs(operands, attrs)
        self.single = isinstance(results, TensorSpec)
        self.results = (results,) if isinstance(results, TensorSpec) else results
        self.nbytes = 0 if op.aliases is True else sum(spec.nbytes for spec in self.results)
        self.always_aliases = op.aliases is True
        self.any_shape = self.always_aliases and not self.results[0].known
        self._aliases = functools.partial(op.aliases, **attrs) if callable(op.aliases) else None
        self._as_value: Callable[[Any], Any] = xp.asarray
        self.prepare = None
        if isinstance(op, StatefulOp) and op.prepare:
            self.prepare = functools.partial(op.prepare, **attrs)
        if isinstance(op, StatefulOp) and op.makes_cell:
            self._as_value = checked
            attrs = {**attrs, "ledger": ledger}
        self.kernel = bind(op.kernel, xp, operands, attrs)
        if _may_call_blas(op):
            self.kernel = blas.with_threads(self.kernel, (*operands, *self.results))
        if xp is np and op.cut:
            self.kernel, self.scratch = parts.best_kernel(
                op, operands, self.results, attrs, self.kernel
            )
        else:
            self.scratch = parts.scratch_of(op, operands, self.results, attrs)
        self.nbytes += self.scratch
        self._measure = None
        if op.result_bytes and not all(spec.known for spec in self.results):
            self._measure = functools.partial(op.result_bytes, xp, **attrs)
        self._copied = None  # for a view op that is told to copy, what gives the view
        if self.always_aliases and attrs.get("copy"):
            self._copied = bind(op.kernel, xp, operands, {**attrs, "copy": False})
        self.in_place = None
        if op.in_place and results is operands[0]:
            self.in_place = bind(op.in_place, xp, operands, attrs)

    def needs(self, operands: list[Any]) -> int:
        """Returns the memory that running on these very operands needs."""
        if self._measure:
            return self.nbytes + self._measure(*operands)
        return 0 if self._aliases and self._aliases(*operands) else self.nbytes

    def reads(self, operands: list[Any]) -> Sequence[Any]:
        """Returns the operands that must be in memory. Taking a view looks at no values."""
        if self._copied:
            return [self._copied(*operands)]
        is_view = self.always_aliases or (self._aliases and self._aliases(*operands))
        return () if is_view else operands

    def can_overwrite(self, operands: list[Any]) -> bool:
        """Tells whether `run` can reuse the first operand, whose one holder has given it up."""
        return self.in_place is not None and is_writable(FIRST, operands, holders=2)

    def run(self, operands: list[Any], overwrite: bool = False) -> Sequence[Array]:
        kernel = self.in_place if overwrite and self.in_place else self.kernel
        result = kernel(*operands)
        if not self.single:
            return [self._checked(*pair) for pair in zip(result, self.results, strict=True)]
        spec = self.results[0]
        # The common case, spelled out because a call would cost as much as a small kernel.
        if type(result) is not ndarray:  # NumPy's 0-d results are scalars
            result = self._as_value(result)
        if result.dtype is spec.dtype and (self.any_shape or result.shape == spec.shape):
            return (result,)
        return (self._checked(result, spec),)

    def _checked(self, result: Any, spec: TensorSpec) -> Array:
        array: Array = self._as_value(result)
        fits = self.any_shape or array.shape == spec.shape or spec.admits(array.shape)
        if array.dtype != spec.dtype or not fits:
            raise InternalError(
                f"the kernel gave {array.dtype} of shape {array.shape}, "
                f"but the shape rule promised {spec.dtype} of shape {spec.shape}"
            )
        return array


def _may_call_blas(op: OpDef) -> bool:
    """Turning its threads on and off takes as long as many a kernel."""
    is_plain = (
        op.axes is pointwise or op.in_place or op.effects & (Effects.VARIABLE | Effects.RANDOM)
    )
    return not op.aliases and (Effects.CUSTOM in op.effects or not is_plain)
