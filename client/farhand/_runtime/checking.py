"""The hook by which `errstate` sees each op. While it is off, no op pays for it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from farhand._runtime.device import Operand, TensorHandle
from farhand._runtime.scope import listeners
from farhand_core.ops.base.registry import OpDef


class _Bystander:
    """A listener that is in nobody's scope, which is what takes all ops off their shortcuts."""

    def _overhear(self, op: OpDef, operands: list[Operand], result: Any) -> None: ...

    def _note_update(self, result: TensorHandle) -> None: ...

    def _overhear_call(
        self, operands: Sequence[TensorHandle], results: Sequence[TensorHandle]
    ) -> None: ...

    def _tracks(self, handle: TensorHandle) -> bool:
        return False


class Checker:
    """Has `dispatch` call `check(interpreter, *its arguments)`, in the contexts that hold it."""

    def __init__(self, check: Callable[..., Any]) -> None:
        self.check = check
        bystander = _Bystander()
        weakref.finalize(self, listeners.remove, bystander).atexit = False
        listeners.append(bystander)


checker = ContextVar[Checker | None]("farhand_checker", default=None)
is_checking = checker.get
