"""What indexing a variable gives, and how `v[key] += value` becomes one atomic update.

Python runs that statement as a read, an in-place operator and an assignment. If the read gives a
view, the operator updates the variable, and leaves the assignment nothing to do. If it gives a
copy, the operator is noted on its result, and the assignment applies it to the variable instead.
"""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from types import CodeType
from typing import Any, NamedTuple, Protocol

from farhand._runtime.device import Operand, TensorHandle
from farhand._runtime.dispatch import dispatch
from farhand._tensor.layouts import can_reshape
from farhand._tensor.read_only import ReadOnlyTensor
from farhand._tensor.steps import Step, next_step
from farhand._tensor.tensor import Tensor
from farhand._tensor.views import check_update
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.views import RESHAPE, steps
from farhand_core.specs import TensorSpec


class _Variable(Protocol):
    @property
    def handle(self) -> TensorHandle: ...
    @property
    def _spec(self) -> TensorSpec: ...
    def _operand(self, value: Any, /) -> Operand: ...
    def _apply_at(
        self, op: OpDef, operand: Operand, path: Any, place: Any, pattern: Any
    ) -> None: ...


class Subscript(NamedTuple):
    """The expression `parent[key]`, at an instruction of the user's program."""

    parent: Tensor
    key: Any
    code: CodeType
    offset: int

    @classmethod
    def here(cls, parent: Tensor, key: Any) -> Subscript:
        """Is to be called by `__getitem__` or `__setitem__`."""
        caller = sys._getframe(2)
        return cls(parent, key, caller.f_code, caller.f_lasti)

    def repeats(self, other: Subscript | None) -> bool:
        if other is None or other.parent is not self.parent or other.code is not self.code:
            return False
        # One statement passes its key twice, except that newer Pythons make `a:b` anew.
        are_slices = type(self.key) is type(other.key) is slice
        has_same_key = self.key is other.key or (are_slices and self.key == other.key)
        return has_same_key and self._span() == other._span()

    def _span(self) -> object:
        """Returns the lines and columns, which the read and the assignment of a `+=` share."""
        return next(itertools.islice(self.code.co_positions(), self.offset // 2, None))


class _Place:
    """A view of a variable, as the source of a tensor that follows the variable."""

    def __init__(self, variable: _Variable, step: Step, value: TensorHandle) -> None:
        self.variable, self.step = variable, step
        self.spec = step.spec = value.spec
        self.device = value.device

    def read(self) -> TensorHandle:
        value = self.variable.handle
        for op, positions, attrs in steps(*self.step.path()):
            value = dispatch(op, [value, *positions], attrs, value.device)
        value._is_snapshot = True
        return value


class Part(ReadOnlyTensor):
    """A snapshot of a view of a variable.

    After an in-place operator it follows the variable, and so do its kin: the parts that it was
    taken from, and the others that were taken from those or from it.
    """

    __slots__ = ("_kin", "_place", "_subscript")

    def __init__(
        self, value: TensorHandle, variable: _Variable, step: Step, parent: Part | None = None
    ) -> None:
        super().__init__(value)
        value._is_snapshot = True
        self._place = _Place(variable, step, value)
        self._subscript: Subscript | None = None
        self._kin: dict[int, weakref.ref[Part]] = {} if parent is None else parent._kin
        self._kin[id(self)] = weakref.ref(self, functools.partial(self._kin.pop, id(self)))

    @property
    def _lineage(self) -> tuple[TensorSpec, Step]:
        return self._place.variable._spec, self._place.step

    def __getitem__(self, key: Any, /) -> Tensor:
        return noted(super().__getitem__(key), Subscript.here(self, key))

    def __setitem__(self, key: Any, value: Any, /) -> None:
        if not is_written(value, Subscript.here(self, key)):
            super().__setitem__(key, value)

    def _view(self, op: OpDef, *positions: Any, **attrs: Any) -> Tensor:
        variable, last = self._place.variable, self._place.step
        value = dispatch(op, [self.handle, *positions], attrs)
        if op is RESHAPE and not can_reshape(variable._spec, *last.path(), attrs["shape"]):
            return Tensor(value)  # NumPy's is a copy
        step = next_step(variable._spec, last, op, list(positions), attrs)
        return Part(value, variable, step, self)

    def _update(self, op: OpDef, *others: Any, **attrs: Any) -> Tensor:
        variable = self._place.variable
        (operand,) = map(variable._operand, others)
        check_update(op, self._spec, [operand], attrs)
        # This comes first, since the variable would have to move to a copy while a snapshot lives.
        for reference in self._kin.copy().values():
            if (part := reference()) is not None:
                part._source, part._handle = part._place, None
        variable._apply_at(op, operand, *self._place.step.path(), ())
        return self


class Selection(Tensor):
    """A copy of one element of a variable, or of those at integer arrays or a mask."""

    __slots__ = ("_change", "_subscript")

    def __init__(self, value: TensorHandle, subscript: Subscript) -> None:
        super().__init__(value)
        self._subscript = subscript
        self._change: tuple[TensorHandle, OpDef, Operand] | None = None

    @property
    def _is_scalar(self) -> bool:
        return self._spec.shape == ()

    def _in_place(self, op: OpDef, other: Any) -> Tensor:
        is_untouched = self._change is None and not hasattr(self, "_write_lock")
        result = super()._in_place(op, other)
        if result is NotImplemented or not is_untouched:
            return result
        changed = self if result is self else Selection(result.handle, self._subscript)
        variable: Any = self._subscript.parent
        changed._change = changed.handle, op, variable._operand(other)
        return changed


def noted(tensor: Tensor, subscript: Subscript) -> Tensor:
    """Returns what `subscript` gave, having told it so if it is a view."""
    if type(tensor) is Part:
        tensor._subscript = subscript
    return tensor


def is_written(value: Any, target: Subscript) -> bool:
    """Tells whether `value` is the view at `target`, which its operator has updated."""
    return type(value) is Part and value._handle is None and target.repeats(value._subscript)


def change_of(value: Any, target: Subscript) -> tuple[OpDef, Operand] | None:
    """Returns the operator and its operand, if `value` is what they made of `target`'s copy."""
    if type(value) is not Selection or value._change is None:
        return None
    result, op, operand = value._change
    return (op, operand) if result is value._handle and target.repeats(value._subscript) else None
