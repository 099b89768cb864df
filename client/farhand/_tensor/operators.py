"""Python's operators on tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from farhand._base import late
from farhand_core.ops import elementwise, products
from farhand_core.ops.base.registry import OpDef

_Tensor: TypeAlias = "late.xp.Tensor"

_SEQUENCES = frozenset({list, tuple})


def _is_a_count(x: Any) -> bool:
    """Tells whether Python is to repeat a sequence by `x`, as it does by an integer of NumPy's."""
    return bool(x._is_scalar) and x.dtype.kind in "iu"


class Operators:
    """A part of `Tensor`, which says how an op is applied in each of four ways."""

    __slots__ = ()

    _unary: Callable[[OpDef], _Tensor]
    _operate: Callable[[OpDef, Any], _Tensor]
    _reflect: Callable[[OpDef, Any], _Tensor]
    _in_place: Callable[[OpDef, Any], _Tensor]

    def __neg__(self) -> _Tensor:
        return self._unary(elementwise.NEGATIVE)

    def __pos__(self) -> _Tensor:
        return self._unary(elementwise.POSITIVE)

    def __abs__(self) -> _Tensor:
        return self._unary(elementwise.ABS)

    def __invert__(self) -> _Tensor:
        return self._unary(elementwise.BITWISE_INVERT)

    def __eq__(self, other: Any, /) -> _Tensor:  # type: ignore[override]
        return self._operate(elementwise.EQUAL, other)

    def __ne__(self, other: Any, /) -> _Tensor:  # type: ignore[override]
        return self._operate(elementwise.NOT_EQUAL, other)

    def __lt__(self, other: Any, /) -> _Tensor:
        return self._operate(elementwise.LESS, other)

    def __le__(self, other: Any, /) -> _Tensor:
        return self._operate(elementwise.LESS_EQUAL, other)

    def __gt__(self, other: Any, /) -> _Tensor:
        return self._operate(elementwise.GREATER, other)

    def __ge__(self, other: Any, /) -> _Tensor:
        return self._operate(elementwise.GREATER_EQUAL, other)

    def __add__(self, other: Any, /) -> _Tensor:
        return self._operate(elementwise.ADD, other)

    def __radd__(self, other: Any, /) -> _Tensor:
        return self._reflect(elementwise.ADD, other)

    def __iadd__(self, other: Any, /) -> _Tensor:
        return self._in_place(elementwise.ADD, other)

    def __sub__(self, other: Any, /) -> _Tensor:
        return self._operate(elementwise.SUBTRACT, other)

    def __rsub__(self, other: Any, /) -> _Tensor:
        return self._reflect(elementwise.SUBTRACT, other)

    def __isub__(self, other: Any, /) -> _Tensor:
        return self._in_place(elementwise.SUBTRACT, other)

    def __mul__(self, other: Any, /) -> _Tensor:
        if type(other) in _SEQUENCES and _is_a_count(self):
            return NotImplemented
        return self._operate(elementwise.MULTIPLY, other)

    def __rmul__(self, other: Any, /) -> _Tensor:
        if type(other) in _SEQUENCES and _is_a_count(self):
            return NotImplemented
        return self._reflect(elementwise.MULTIPLY, other)

    def __imul__(self, other: Any, /) -> _Tensor:
        return self._in_place(elementwise.MULTIPLY, other)

    def __truediv__(self, other: Any, /) -> _Tensor:
        return self._operate(elementwise.DIVIDE, other)

    def __rtruediv__(self, other: Any, /) -> _Tensor:
        return self._reflect(elementwise.DIVIDE, other)

    def __itruediv__(self, other: Any, /) -> _Tensor:
        return self._in_place(elementwise.DIVIDE, other)

    def __floordiv__(self, other: Any, /) -> _Tensor:
        return self._operate(elementwise.FLOOR_DIVIDE, other)

    def __rfloordiv__(self, other: Any, /) -> _Tensor:
        return self._reflect(elementwise.FLOOR_DIVIDE, other)

    def __ifloordiv__(self, other: Any, /) -> _Tensor:
        return self._in_place(elementwise.FLOOR_DIVIDE, other)

    def __mod__(self, other: Any, /) -> _Tensor:
        return self._operate(elementwise.REMAINDER, other)

    def __rmod__(self, other: Any, /) -> _Tensor:
        return self._reflect(elementwise.REMAINDER, other)

    def __imod__(self, other: Any, /) -> _Tensor:
        return self._in_place(elementwise.REMAINDER, other)

    def __pow__(self, other: Any, /) -> _Tensor:
        return self._operate(elementwise.POW, other)

    def __rpow__(self, other: Any, /) -> _Tensor:
        return self._reflect(elementwise.POW, other)

    def __ipow__(self, other: Any, /) -> _Tensor:
        return self._in_place(elementwise.POW, other)

    def __matmul__(self, other: Any, /) -> _Tensor:
        return self._operate(products.MATMUL, other)

    def __rmatmul__(self, other: Any, /) -> _Tensor:
        return self._reflect(products.MATMUL, other)

    def __imatmul__(self, other: Any, /) -> _Tensor:
        return self._in_place(products.MATMUL, other)

    def __and__(self, other: Any, /) -> _Tensor:
        return self._operate(elementwise.BITWISE_AND, other)

    def __rand__(self, other: Any, /) -> _Tensor:
        return self._reflect(elementwise.BITWISE_AND, other)

    def __iand__(self, other: Any, /) -> _Tensor:
        return self._in_place(elementwise.BITWISE_AND, other)

    def __or__(self, other: Any, /) -> _Tensor:
        return self._operate(elementwise.BITWISE_OR, other)

    def __ror__(self, other: Any, /) -> _Tensor:
        return self._reflect(elementwise.BITWISE_OR, other)

    def __ior__(self, other: Any, /) -> _Tensor:
        return self._in_place(elementwise.BITWISE_OR, other)

    def __xor__(self, other: Any, /) -> _Tensor:
        return self._operate(elementwise.BITWISE_XOR, other)

    def __rxor__(self, other: Any, /) -> _Tensor:
        return self._reflect(elementwise.BITWISE_XOR, other)

    def __ixor__(self, other: Any, /) -> _Tensor:
        return self._in_place(elementwise.BITWISE_XOR, other)

    def __lshift__(self, other: Any, /) -> _Tensor:
        return self._operate(elementwise.BITWISE_LEFT_SHIFT, other)

    def __rlshift__(self, other: Any, /) -> _Tensor:
        return self._reflect(elementwise.BITWISE_LEFT_SHIFT, other)

    def __ilshift__(self, other: Any, /) -> _Tensor:
        return self._in_place(elementwise.BITWISE_LEFT_SHIFT, other)

    def __rshift__(self, other: Any, /) -> _Tensor:
        return self._operate(elementwise.BITWISE_RIGHT_SHIFT, other)

    def __rrshift__(self, other: Any, /) -> _Tensor:
        return self._reflect(elementwise.BITWISE_RIGHT_SHIFT, other)

    def __irshift__(self, other: Any, /) -> _Tensor:
        return self._in_place(elementwise.BITWISE_RIGHT_SHIFT, other)
