"""`Variable`: mutable state that stays on one device."""

from __future__ import annotations

import weakref
from typing import Any, Self

from farhand._base import late
from farhand._base.conversion import to_array
from farhand._runtime import scope
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.dispatch import dispatch
from farhand._runtime.recorder import recorders, refuse_conversion
from farhand._runtime.scope import DeviceLike, current_scope
from farhand._tensor.indexing import are_scalars, parse
from farhand._tensor.protocols import Public
from farhand._tensor.read_only import ReadOnlyTensor
from farhand._tensor.sparse import SparseGradient
from farhand._tensor.steps import Step
from farhand._tensor.tensor import Tensor, as_operand, holds_tensors
from farhand._tensor.variable_parts import Part, Selection, Subscript, change_of, is_written, noted
from farhand_core.dtypes import DType
from farhand_core.ops import elementwise
from farhand_core.ops import variables as ops
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.ops.gathers import SCATTER
from farhand_core.ops.views import ASSIGN, GETITEM, SELECT, Path, Pattern


class Variable(Tensor):
    """A tensor's worth of mutable state on one device, usable wherever a tensor is.

    Each use reads a snapshot, which later updates don't change. Updates are atomic, run where the
    variable lives and return at once. If one fails, the next read raises its error, and the
    variable then has its last good value. Tapes watch variables without being asked.

    Args:
        value: The first value, which fixes the shape and dtype.
        shared_name: Makes the variable its worker's, so that every session that gives this name
            gets the same one, until `delete()`. If it exists already, it keeps its value.
        dtype: What to cast `value` to.
        device: Where it lives. By default that is the `device` scope, or else where `value` is.
    """

    __slots__ = ("_cell", "_layout", "_shared_name")

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(
        self,
        value: Any,
        *,
        shared_name: str | None = None,
        dtype: Any = None,
        device: DeviceLike | None = None,
    ) -> None:
        first = late.xp.asarray(value, dtype=dtype, device=device or current_scope().resolve())
        cell = dispatch(ops.CREATE, [first.handle], {"shared_name": shared_name}, first.device)
        if shared_name is not None:
            cell.wait()  # so that a clash raises here, and other sessions find it from now on
        self._hold(cell, shared_name)

    def _hold(self, cell: TensorHandle, shared_name: str | None) -> None:
        # The cell's handle gives the spec and the device. `handle` reads it.
        super().__init__(None, cell)
        self._cell = cell
        cell._is_snapshot = True
        _by_cell[id(cell)] = self
        self._shared_name = shared_name
        self._layout = {} if (names := cell._split_over()) is None else {"names": names}

    @property
    def shared_name(self) -> str | None:
        """The name under which sessions share this variable, if they do."""
        return self._shared_name

    @property
    def handle(self) -> TensorHandle:
        """A new snapshot of the value."""
        return self._snapshot(ops.READ, [self._cell])

    def read(self) -> Tensor:
        """Returns the value as it is now, on the variable's device. Nothing is copied."""
        return Tensor(self.handle)

    def to_device(self, device: DeviceLike, /, *, stream: None = None) -> Tensor:
        """Returns a snapshot on `device`. The variable stays where it is."""
        return self.read().to_device(device, stream=stream)

    def assign(self, value: Any) -> Self:
        """Sets the value. `value` must broadcast to the variable's shape."""
        return self._change(ops.ASSIGN, [self._value(value)])

    def assign_add(self, value: Any) -> Self:
        """Adds `value` in one atomic step."""
        if isinstance(value, SparseGradient) and value.shape == self.shape:
            return self.scatter_add(value.indices, value.values)
        return self._change(ops.ASSIGN_ADD, [self._value(value)])

    def assign_sub(self, value: Any) -> Self:
        """Subtracts `value` in one atomic step."""
        if isinstance(value, SparseGradient) and value.shape == self.shape:
            return self.assign_add(-value)
        return self._change(ops.ASSIGN_SUB, [self._value(value)])

    def scatter_add(self, indices: Any, updates: Any) -> Self:
        """Adds each row of `updates` to the row that `indices` names, in one atomic step.

        Rows that are named twice get both updates. No other row is touched.
        """
        return self._change(ops.SCATTER_ADD, [self._operand(indices), self._value(updates)])

    def delete(self) -> None:
        """Frees the value and any shared name, for every session, and waits until that is done."""
        dispatch(ops.DELETE, [self._cell], {}, self.device).wait()

    def __getitem__(self, key: Any, /) -> Tensor:
        pattern, operands, basic = parse(key, self._spec.shape)
        whole_rows = pattern[:1] == ("index",) and {"all", "gap"}.issuperset(pattern[1:])
        if not basic and whole_rows and operands[0].dtype.kind in "iu":
            part = self._read_rows(operands[0])
            if are_scalars(operands) and part.ndim:
                place = Step(None, SELECT, [as_operand(operands[0])], {"pattern": ("index",)})
                part = Part(part.handle, self, place)
        elif not all(map(self._can_take, operands)):
            return ReadOnlyTensor(self.read()[key].handle)
        else:
            # The part is taken where the variable lives, so that only it travels.
            with scope.device(self.device):
                part = super().__getitem__(key)
            part.handle._is_snapshot = True
        subscript = Subscript.here(self, key)
        return Selection(part.handle, subscript) if type(part) is Tensor else noted(part, subscript)

    def __setitem__(self, key: Any, value: Any, /) -> None:
        target = Subscript.here(self, key)
        if is_written(value, target):
            return
        pattern, operands, basic = parse(key, self._spec.shape)
        if change := change_of(value, target):
            self._apply_at(*change, (), list(map(self._operand, operands)), pattern)
        elif basic:
            step = Step(None, GETITEM, operands, {"pattern": pattern, "copy": False})
            path, positions = step.path()
            self._apply(ASSIGN, [self._storable(value), *positions], {"path": path})
        else:
            self._scatter(pattern, operands, value, accumulate=False)

    def __reduce__(self) -> tuple[Any, ...]:
        refuse_conversion(self, "a pickle")
        # A pickle outlives the session, so it holds the value and names no device.
        return Public("Variable"), (self.numpy(),)

    def __copy__(self) -> Variable:
        return Variable(self, device=self.device)

    def __deepcopy__(self, memo: object) -> Variable:
        return self.__copy__()

    def _view(self, op: OpDef, *positions: int, **attrs: Any) -> Tensor:
        value = dispatch(op, [self.handle, *positions], attrs)
        return Part(value, self, Step(None, op, list(positions), attrs))

    def _update(self, op: OpDef, *others: Any, **attrs: Any) -> Self:
        if op is elementwise.ADD:
            return self.assign_add(*others)
        if op is elementwise.SUBTRACT:
            return self.assign_sub(*others)
        return self._apply(op, list(map(self._operand, others)), attrs)

    def _scatter(self, pattern: Pattern, indices: list[Any], value: Any, accumulate: bool) -> None:
        operands = [self._storable(value), *map(self._operand, indices)]
        self._apply(SCATTER, operands, {"path": (), "pattern": pattern, "accumulate": accumulate})

    def _apply(self, op: OpDef, operands: list[Operand], attrs: Attrs) -> Self:
        return self._change(ops.APPLY, operands, op=op.name, attrs=tuple(attrs.items()))

    def _apply_at(
        self, op: OpDef, operand: Operand, path: Path, place: list[Operand], pattern: Pattern
    ) -> None:
        self._change(ops.APPLY_AT, [operand, *place], op=op.name, path=path, pattern=pattern)

    def _change(self, update: OpDef, operands: list[Operand], /, **attrs: Any) -> Self:
        cell = self._cell
        dispatch(update, [cell, *operands], attrs, cell.device)
        return self

    def _operand(self, value: Any) -> Operand:
        """Sends data from this process straight to the variable's device."""
        if isinstance(value, Tensor) or type(value) in (bool, int, float, complex):
            return as_operand(value)
        return late.xp.asarray(value, device=self.device).handle

    def _value(self, value: Any) -> Operand:
        """Like `_operand`, but Python ints in a list must fit the dtype, as a lone one must."""
        if isinstance(value, list | tuple) and self.dtype.kind in "iu" and not holds_tensors(value):
            array = to_array(value)
            value = to_array(value, self.dtype) if array.dtype.kind in "iu" else array
        return self._operand(value)

    def _read_rows(self, indices: Any) -> Tensor:
        if not isinstance(indices, Tensor):
            indices = late.xp.asarray(indices, device=self.device)
        if not self._can_take(indices):  # each member's rows are looked up here, and sent to it
            whole: Device = indices.device
            return whole._join(list(map(self._read_rows, whole._split(indices))))
        return Tensor(self._snapshot(ops.READ_ROWS, [self._cell, indices.handle]))

    def _can_take(self, index: Any) -> bool:
        """Tells whether an index can come to this variable's device as one value."""
        return not isinstance(index, Tensor | TensorHandle) or index.device._reaches(self.device)

    def _snapshot(self, op: OpDef, operands: list[Operand]) -> TensorHandle:
        for recorder in recorders():
            recorder._note_variable(self)
        attrs = self._layout if op is ops.READ else {}
        snapshot: TensorHandle = dispatch(op, operands, attrs, self._cell.device)
        snapshot._is_snapshot = True
        return snapshot

    def _slot(self, name: str, dtype: DType, *, scalar: bool = False) -> Variable:
        """Returns zeroed state beside this variable, which is shared if the variable is."""
        attrs = {"name": name, "scalar": scalar, "dtype": dtype}
        slot = object.__new__(Variable)
        slot._hold(dispatch(ops.SLOT, [self._cell], attrs, self.device), None)
        return slot


_by_cell: weakref.WeakValueDictionary[int, Variable] = weakref.WeakValueDictionary()


def variable_of(handle: object) -> Variable | None:
    """Returns the variable whose cell `handle` is, if it is one."""
    return _by_cell.get(id(handle))
