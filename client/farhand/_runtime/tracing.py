"""How the rest of the client learns that its ops are being traced, and what it may then ask."""

from __future__ import annotations

import abc
from collections.abc import Iterable
from typing import Any, TypeAlias

from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.scope import current_scope
from farhand_core.dtypes import Array

Answer: TypeAlias = tuple[bool | None, ...]
"""Whether each of some conditions holds, or `None` where a parallel device's components differ.

It is empty if nobody could be asked.
"""


class Tunable:
    """Has numbers among its attributes, which a traced function reads anew at each call.

    Attributes:
        _form: All else that decides which ops it issues. A change of that needs a new trace.
    """

    _form: tuple[Any, ...] = ()


class Trace:  # not an `abc.ABC`, which would make `isinstance` slow
    """An interpreter that writes ops down instead of running them."""

    @abc.abstractmethod
    def can_write(self, handle: TensorHandle) -> bool:
        """Tells whether a tensor that points to `handle` is the traced code's own."""

    @abc.abstractmethod
    def upload(self, array: Array, device: Device | None) -> TensorHandle:
        """Returns a constant, which unlike a real tensor outlives any worker."""

    @abc.abstractmethod
    def draw(self, stream: Any) -> list[Operand]:
        """Returns operands that hold a stream's next draw at each call. `None` is the default."""

    @abc.abstractmethod
    def note_generator(self, generator: Any) -> None:
        """Hears that the traced code has made a generator, which each run would start afresh."""

    @abc.abstractmethod
    def setting(self, owner: Tunable, name: str) -> Operand:
        """Returns an operand that holds, at each call, the float that an attribute is then."""

    @abc.abstractmethod
    def real_device(self, device: Device | None) -> Device | None:
        """Returns the device that one in the trace stands for, if that is known yet."""

    @abc.abstractmethod
    def note_source(self, handles: Iterable[TensorHandle]) -> None:
        """Hears that a gradient is taken for a value that is, or comes from, `handles`."""

    @abc.abstractmethod
    def decide(self, conditions: TensorHandle | None) -> Answer:
        """Returns the values of a vector of bools. The trace then serves only calls with those.

        `None` is for a question that only eager code can answer.
        """

    @abc.abstractmethod
    def defer_gradient(
        self, tape: Any, targets: list[Any], sources: list[Any], seeds: list[Any]
    ) -> list[Any] | None:
        """Returns the gradients, if they involve sizes that derivative rules don't know yet."""


def current_trace() -> Trace | None:
    interpreter = current_scope().interpreter
    while interpreter is not None:
        owner = getattr(interpreter, "__self__", interpreter)
        if isinstance(owner, Trace):
            return owner
        interpreter = getattr(owner, "_below", None)
    return None
