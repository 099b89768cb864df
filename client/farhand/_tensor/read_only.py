"""Tensors that can't be written to, since the write could never reach what they stand for."""

from __future__ import annotations

from typing import Any, NoReturn

from farhand._runtime.dispatch import dispatch
from farhand._tensor.tensor import Tensor, as_operand
from farhand._tensor.views import fitted
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.base.registry import OpDef


class ReadOnlyTensor(Tensor):
    """A part of a variable's value, or a sparse gradient.

    In-place operators give a new tensor, as they do for a Python number.
    """

    __slots__ = ()

    def __setitem__(self, key: Any, value: Any, /) -> None:
        _refuse_write()

    def _scatter(self, *arguments: Any, **options: Any) -> None:
        _refuse_write()

    def _view(self, op: OpDef, *positions: int, **attrs: Any) -> Tensor:
        return ReadOnlyTensor(dispatch(op, [self.handle, *positions], attrs))

    def _update(self, op: OpDef, *others: Any, **attrs: Any) -> Tensor:
        result = dispatch(op, [self.handle, *map(as_operand, others)], attrs)
        return Tensor(fitted(op, result, self._spec))


def _refuse_write() -> NoReturn:
    raise InvalidArgumentError(
        "this tensor is a read-only view of a variable or a sparse gradient. Write to a .copy(), "
        "or index the variable itself in one step, as in v[i, j] = x"
    )
