"""What traced code holds in place of handles, devices and ops with bodies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.tracing import current_trace
from farhand_core.dtypes import Array
from farhand_core.errors import FailedPreconditionError, FarhandError, InvalidTypeError
from farhand_core.graphs.ir import Graph, Node, Value
from farhand_core.names import DeviceName
from farhand_core.ops.base.registry import Attrs, OpDef


@dataclass(frozen=True, eq=False, kw_only=True)
class NestedOp(OpDef):
    """How a node with bodies passes tapes on its way to the tracer."""

    bodies: tuple[Graph, ...]


class Builder(Protocol):
    """What a traced value, or a gradient that is put off, knows of its tracer."""

    name: str
    has_ended: bool
    nodes: list[Node]
    handles: dict[Value, TracedHandle]
    captures: dict[TensorHandle, Value]
    _bits: dict[TensorHandle, int]

    def capture(self, handle: TensorHandle) -> Value: ...


class TracedHandle(TensorHandle):
    """Stands for a value that each call of a function will compute anew."""

    __slots__ = ("_node", "_origins", "_sum", "_tracer", "_value")

    device: TracedDevice

    def __init__(self, tracer: Builder, value: Value, device: TracedDevice) -> None:
        super().__init__(device, value.spec)
        self._tracer = tracer
        self._value = value
        self._node: Node | None = None  # what made it
        self._origins = 0  # see `Tracer.origins`

    def summarize(self) -> str:
        return f"<{self._value.name}, traced in {self._tracer.name}>"

    def _misuse(self) -> FarhandError:
        """Returns the error for using this handle anywhere but in its trace."""
        name = self._tracer.name
        if self._tracer.has_ended:
            return FailedPreconditionError(
                f"this tensor stood for a value while {name} was traced, and that trace has "
                f"ended. Return the tensor from {name}, or assign it to a farhand.Variable, "
                "instead of keeping it in a list, an attribute or a global"
            )
        return FailedPreconditionError(
            f"this tensor belongs to the trace of {name}, and only the thread that is tracing "
            "can use it"
        )


class TracedDevice(Device):
    """The device of a traced value. Nothing runs on it.

    It stands for `target`, or with `None`, for wherever a call is placed.
    """

    defers_errors = True

    def __init__(self, target: Device | None) -> None:
        super().__init__(target._name if target else DeviceName(), target and target._owner)
        self._target = target

    def _execute(self, op: OpDef, operands: list[Operand], attrs: Attrs, donate: bool) -> Any:
        for operand in operands:
            if isinstance(operand, TracedHandle):
                raise operand._misuse()
        raise _only_in_a_trace()

    def _upload(self, array: Array) -> TensorHandle:
        if (trace := current_trace()) is None:
            raise _only_in_a_trace()
        return trace.upload(array, self)

    def _download(self, handles: Sequence[TracedHandle]) -> Callable[[], list[Array]]:
        tracer = handles[0]._tracer
        if tracer.has_ended:
            raise handles[0]._misuse()
        raise InvalidTypeError(
            f"a tensor has no value while {tracer.name} is being traced, so it can't be read or "
            "used as a Python bool or number. For `if`, write farhand.cond or farhand.where; "
            "for `while`, farhand.while_loop; for `and`, `or` and `not`, write &, | and ~. "
            "To see a value, return it"
        )

    def _copy_in(self, handle: TensorHandle) -> TensorHandle:
        raise handle._misuse() if isinstance(handle, TracedHandle) else _only_in_a_trace()

    def __str__(self) -> str:
        return str(self._target or "the device of the call")


HERE = TracedDevice(None)


def _only_in_a_trace() -> FarhandError:
    return FailedPreconditionError("the device of a traced tensor can be used only in its trace")
