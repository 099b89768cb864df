"""The gradient of a few rows of a large table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from farhand._base import late
from farhand._runtime.device import TensorHandle
from farhand._runtime.dispatch import dispatch
from farhand._runtime.scope import device
from farhand._tensor.read_only import ReadOnlyTensor
from farhand._tensor.tensor import Tensor, as_operand, as_tensor
from farhand._tensor.views import fitted
from farhand_core.dtypes import int64
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops import elementwise
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.rows import SPREAD_ROWS, rows_spec
from farhand_core.specs import TensorSpec


class SparseGradient(ReadOnlyTensor):
    """A tensor that is zero but for some rows. An embedding gives its variable one of these.

    Optimisers, `assign_add` and `assign_sub` touch only those rows. Negating it, scaling it by a
    scalar or adding another keeps it sparse. Any other op sees the dense tensor, which is then
    made on the device of `values`.

    Args:
        indices: Row numbers, in any shape. Rows that repeat add up.
        values: A row for each number.
        shape: The shape of the dense tensor.
    """

    __slots__ = ("_condition",)

    def __init__(self, indices: Any, values: Any, shape: Sequence[int]) -> None:
        indices, values = as_tensor(indices).handle, as_tensor(values).handle
        spec = TensorSpec(shape, values.dtype)
        if rows_spec(spec, indices.spec) is not values.spec:
            raise InvalidArgumentError(
                f"values of shape {values.shape} are not a row of {spec.shape} "
                f"for each of {indices.shape} indices"
            )
        super().__init__(None, _Rows(indices, values, spec))
        self._condition: Tensor | None = None  # in a trace, whether eager code would have it

    def _only_if(self, condition: Tensor | None) -> SparseGradient:
        gradient = SparseGradient(self.indices, self.values, self.shape)
        gradient._condition = condition
        return gradient

    @property
    def indices(self) -> Tensor:
        """The numbers of the rows that aren't zero."""
        return ReadOnlyTensor(self._source.indices)

    @property
    def values(self) -> Tensor:
        """The row for each of `indices`."""
        return ReadOnlyTensor(self._source.values)

    def __neg__(self) -> Tensor:
        return self._scaled(elementwise.NEGATIVE)

    def __mul__(self, other: Any, /) -> Tensor:
        if _is_scalar(other):
            return self._scaled(elementwise.MULTIPLY, other)
        return super().__mul__(other)

    def __rmul__(self, other: Any, /) -> Tensor:
        return self.__mul__(other)

    def __truediv__(self, other: Any, /) -> Tensor:
        if _is_scalar(other):
            return self._scaled(elementwise.DIVIDE, other)
        return super().__truediv__(other)

    def __add__(self, other: Any, /) -> Tensor:
        if not isinstance(other, SparseGradient) or other.shape != self.shape:
            return super().__add__(other)
        indices, values = [], []
        with device(self.device):
            for part in (self, other):
                count = part.indices.size if part.indices._spec.known else -1
                numbers = late.xp.astype(part.indices.to_device(self.device), int64)
                rows = part.values.to_device(self.device)
                indices.append(late.xp.reshape(numbers, (count,)))
                values.append(late.xp.reshape(rows, (count, *self.shape[1:])))
            return SparseGradient(late.xp.concat(indices), late.xp.concat(values), self.shape)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        # `rate * gradient` comes here if the rate is a NumPy scalar.
        is_product = ufunc is np.multiply and method == "__call__" and not options
        if is_product and isinstance(inputs[0], np.generic):
            return self * inputs[0]
        return super().__array_ufunc__(ufunc, method, *inputs, **options)

    def _update(self, op: OpDef, *others: Any, **attrs: Any) -> Tensor:
        """Has `+=`, `*=` and `/=` stay sparse wherever `+`, `*` and `/` do."""
        if op is elementwise.ADD and isinstance(others[0], SparseGradient):
            result = self + others[0]
        elif op in (elementwise.MULTIPLY, elementwise.DIVIDE) and _is_scalar(others[0]):
            result = self._scaled(op, *others)
        else:
            return super()._update(op, *others, **attrs)
        if not isinstance(result, SparseGradient):
            return Tensor(fitted(op, result.handle, self._spec))
        rows = result.values.handle
        rows = fitted(op, rows, TensorSpec(rows.shape, self.dtype))
        return SparseGradient(result.indices, Tensor(rows), self.shape)

    def _scaled(self, op: OpDef, *scalars: Any) -> SparseGradient:
        """Applies `op` where the rows are, which is where their variable will want them."""
        values = dispatch(op, [self._source.values, *map(as_operand, scalars)], {}, self.device)
        return SparseGradient(self.indices, Tensor(values), self.shape)


class _Rows:
    """The source of a sparse gradient's dense value."""

    __slots__ = ("_dense", "device", "indices", "spec", "values")

    def __init__(self, indices: TensorHandle, values: TensorHandle, spec: TensorSpec) -> None:
        self.indices = indices
        self.values = values
        self.spec = spec
        self.device = values.device
        self._dense: TensorHandle | None = None

    def read(self) -> TensorHandle:
        if self._dense is None:
            attrs = {"count": self.spec.shape[0]}
            self._dense = dispatch(SPREAD_ROWS, [self.values, self.indices], attrs, self.device)
        return self._dense


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float | complex) or getattr(value, "shape", None) == ()
