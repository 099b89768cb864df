"""The mutable state behind a variable."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

from farhand_core.dtypes import Array, DType
from farhand_core.errors import (
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidTypeError,
    LimitExceededError,
    NotFoundError,
)
from farhand_core.memory.ownership import is_writable
from farhand_core.mutexes import RLock
from farhand_core.ops.base.registry import Effects, OpDef
from farhand_core.ops.base.shelf import VARIABLE, Item, of_variables

SMALL_BYTES = 64 << 10
"""An array up to this size needs no reservation, and is never spilled."""

_MAX_SLOTS = 64
_ARRAY = operator.attrgetter("_array")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class StatefulOp(OpDef):
    """An op that touches a cell, so that its calls must not be merged, dropped or reordered.

    Attributes:
        makes_cell: Whether the result is a cell. The kernel then takes the device's `Ledger`
            as the keyword `ledger`.
        updates: Whether it changes the cells among its operands.
        prepare: Takes an update's operands and attributes. It does ahead of time what could run
            out of memory in the kernel, besides its `scratch`, and changes no value.
        is_awaited: Whether the caller sees to its failure, so that its targets need not show it.
    """

    effects: Effects = Effects.VARIABLE
    makes_cell: bool = False
    updates: bool = False
    prepare: Callable[..., None] | None = None
    is_awaited: bool = False

    def targets(self, count: int) -> Sequence[int]:
        """Returns the positions, among `count` operands, at which a cell may be changed."""
        return range(count if self.updates else 0)

    @functools.cached_property
    def awaited(self) -> StatefulOp:
        return dataclasses.replace(self, is_awaited=True)


class Ledger(Protocol):
    """A device's memory accounting. Its methods raise when the limit would be passed."""

    def track(self, array: Array, is_due: bool = False) -> Array:
        """Counts an array. One that `is_due` has just had its room reserved, and is not refused."""

    def reserved(
        self, nbytes: int, operands: Sequence[Any] = ()
    ) -> contextlib.AbstractContextManager[None]:
        """Holds room for what a kernel allocates, and keeps its operands in memory meanwhile."""

    def reading(
        self, nbytes: int, operands: Sequence[Any]
    ) -> contextlib.AbstractContextManager[None]:
        """Like `reserved`, for a kernel that writes to no operand but a variable."""

    def overwrite(self, run: Callable[[list[Any], bool], Any], operands: list[Any]) -> Any:
        """Runs a kernel that allocates nothing, and writes to its first operand."""

    def hold(self, array: Array) -> None:
        """Adds an operand to the innermost reservation. No other large array may be written to."""


class _Unlimited:
    def track(self, array: Array, is_due: bool = False) -> Array:
        return array

    def reserved(
        self, nbytes: int, operands: Sequence[Any] = ()
    ) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    reading = reserved

    def overwrite(self, run: Callable[[list[Any], bool], Any], operands: list[Any]) -> Any:
        return run(operands, True)

    def hold(self, array: Array) -> None:
        pass


UNLIMITED: Ledger = _Unlimited()


class Cell:
    """Holds a variable's array. It sits among a device's values, where an array otherwise would.

    A read hands out the array itself, and an update copies it first if anyone else still has it.
    Sessions run on threads of their own, so both happen under `lock`.
    """

    # To memory accounting a cell is an empty array. What it holds is counted on its own.
    base = None
    nbytes = 0

    def __init__(self, array: Array, ledger: Ledger, shared_name: str | None = None) -> None:
        self.shape = array.shape
        self.dtype = array.dtype
        self.ledger = ledger
        self.shared_name = shared_name
        self.lock = RLock()
        self._array: Array | None = array
        self._is_large = array.nbytes > SMALL_BYTES
        self.slots: dict[str, Cell] = {}
        self._blocks: dict[int, Callable[[], Exception]] = {}  # by thread, and so by session

    @property
    def is_deleted(self) -> bool:
        return self._array is None

    def peek(self) -> Any:
        """Returns the array or `None`, to someone who asks only which memory it is."""
        return self._array

    def read(self) -> Array:
        if self._blocks and (failure := self._blocks.get(threading.get_ident())):
            raise failure()
        if self._array is None:
            raise self._absence()
        return self._array

    def block(self, failure: Callable[[], Exception]) -> None:
        """Has this thread's reads and updates raise `failure()`, until it calls `unblock`."""
        self._blocks[threading.get_ident()] = failure

    def unblock(self) -> None:
        del self._blocks[threading.get_ident()]

    def writable(self) -> Array:
        """Returns the array, for a caller who holds `lock` to overwrite."""
        if self._blocks:
            self.read()
        if self._array is None or not is_writable(_ARRAY, self):
            with self.ledger.reserved(self.read().nbytes):
                array = self.read().copy(order="C")
            self._array = self.ledger.track(array)
        if self._is_large:
            self.ledger.hold(self._array)  # it may be newer than the op's reservation
        return self._array

    def unshare(self) -> None:
        """Makes now any copy that `writable` would. Without one, a spilled array stays on disk."""
        with self.lock:
            if self._array is None or not is_writable(_ARRAY, self):
                with self.ledger.reserved(0, [self]):
                    self.writable()

    def replace(self, array: Array) -> None:
        """Takes an array of the same shape and dtype, which is already counted, without copying."""
        self.read()
        self._array = array

    def slot(self, xp: Any, name: str, shape: tuple[int, ...], dtype: DType) -> Cell:
        """Returns zeroed state to keep beside this cell. A shared cell shares that too.

        It takes its memory at its first update, which unlike this can fail and be tried again.
        """
        if self.is_deleted:
            raise self._absence()
        slot = self.slots.get(name)
        if slot is None or slot._array is None:
            if len(self.slots) >= _MAX_SLOTS:
                raise LimitExceededError(f"a variable has at most {_MAX_SLOTS} pieces of state")
            slot = Cell(xp.broadcast_to(xp.zeros((), dtype), shape), self.ledger)
            if self.shared_name is not None:
                self.slots[name] = slot
        slot.check_fits(shape, dtype)
        return slot

    def check_fits(self, shape: tuple[int, ...], dtype: DType) -> None:
        if (shape, dtype) != (self.shape, self.dtype):
            raise AlreadyExistsError(
                f"{self} exists as {self.dtype} of shape {self.shape}, not {dtype} of shape {shape}"
            )

    def delete(self) -> None:
        shelf = of_variables()
        with self.lock:
            if self._array is None:
                raise NotFoundError(f"{self} has been deleted already")
            if self.shared_name is not None:
                shelf.remove(self.shared_name, lambda item: item.thing is self)
            for cell in (self, *self.slots.values()):
                cell._array = None
            self.slots.clear()

    def _absence(self) -> Exception:
        return FailedPreconditionError(f"{self} has been deleted")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidTypeError("only the variable ops take a variable's handle; read it first")

    def __str__(self) -> str:
        if self.shared_name is None:
            return "the variable"
        return f"the shared variable {self.shared_name!r}"


def attach(name: str, initial: Array, ledger: Ledger) -> Cell:
    """Returns the shared cell of that name, which starts as `initial` if it is new."""
    shelf = of_variables()
    with shelf.lock:
        if any(item.version != VARIABLE for item in shelf.items(name)):
            raise AlreadyExistsError(f"{name!r} is the name of published data")
        cell: Cell = shelf.add(Item(name, VARIABLE, Cell(initial, ledger, name))).thing
    if cell.ledger is not ledger:
        raise AlreadyExistsError(f"{cell} exists on another device of this task")
    cell.check_fits(initial.shape, initial.dtype)
    return cell


def checked(operand: Any) -> Cell:
    """Returns an operand that must be a cell, whatever a client has sent."""
    if type(operand) is not Cell:
        raise InvalidTypeError("expected a variable's handle, but got a tensor's")
    return operand


def locks(*operands: Any) -> list[RLock]:
    """Returns the locks of several cells, in the one order that rules out a deadlock."""
    return [cell.lock for cell in sorted(map(checked, operands), key=id)]
