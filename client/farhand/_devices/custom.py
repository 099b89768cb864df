"""Devices that users write: they see every op placed on them, and hold values of their own."""

from __future__ import annotations

import abc
import atexit
import contextlib
import itertools
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

from farhand._runtime import scope
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.local import LOCAL
from farhand._runtime.tracing import current_trace
from farhand._tensor.operation import Operation
from farhand._tensor.tensor import Tensor
from farhand_core.dtypes import Array, DType, as_dtype
from farhand_core.errors import (
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    InvalidTypeError,
    NotFoundError,
    UnsupportedError,
)
from farhand_core.names import LOCAL_TASK, DeviceName
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.specs import TensorSpec

_numbers = itertools.count()
_registered: dict[DeviceName, CustomDevice] = {}


class CustomHandle(TensorHandle, abc.ABC):
    """A value on a custom device. Subclass it to hold whatever the device computes with.

    `farhand.Tensor(handle)` makes a tensor of it. Like every handle, it never changes.
    """

    _writer: int | None = None  # the thread whose next op on this value is an update of it

    def __init__(self, device: CustomDevice, dtype: Any) -> None:
        if current_trace() is not None:
            raise UnsupportedError(
                f"values can't be packed on {device} while a function is traced. Pack them "
                "outside, and pass the tensor in"
            )
        self.device = device
        self._copies = None
        self._is_snapshot = False
        self._dtype = as_dtype(dtype)
        self._spec: TensorSpec | None = None

    @abc.abstractmethod
    def compute_shape(self) -> Sequence[int | None] | None:
        """Returns the shape, when it is first needed. `None` is an unknown size or rank."""

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._dtype

    @property
    def spec(self) -> TensorSpec:  # type: ignore[override]
        """The dtype, and the shape that `compute_shape` gave."""
        if self._spec is None:
            self._spec = TensorSpec(self.compute_shape(), self._dtype)
        return self._spec

    def _updated(self, start: Callable[[], TensorHandle]) -> TensorHandle:
        self._writer = threading.get_ident()
        try:
            return start()
        finally:
            self._writer = None


class CustomDevice(Device):
    """A device made of hooks. It can be used as soon as it is made, as in `fh.device(mine)`.

    An op with an operand on a custom device goes there, unless a scope says otherwise. The hooks
    run outside every scope and tape, which have already seen the op once.

    Attributes:
        defers_errors: Whether linear algebra calls on this device return without waiting to
            learn if they failed.
    """

    _attraction = 3

    def __init__(self) -> None:
        kind = re.sub(r"[^A-Z]", "", type(self).__name__.upper().removesuffix("DEVICE"))
        super().__init__(LOCAL_TASK.device(kind[:32] or "CUSTOM", next(_numbers)))
        while _is_taken(self._name):
            self._name = LOCAL_TASK.device(self._name.type or "", next(_numbers))
        self._deleted = False
        scope.own_devices[self._name] = self

    @abc.abstractmethod
    def copy_to_device(self, tensor: Tensor) -> CustomHandle:
        """Takes in a tensor, for `asarray` and `to_device`."""

    @abc.abstractmethod
    def copy_from_device(self, handle: Any) -> Tensor:
        """Gives up a value, as a tensor on any other device, for `numpy` and `to_device`."""

    @abc.abstractmethod
    def execute(self, operation: Operation) -> CustomHandle | tuple[CustomHandle, ...]:
        """Runs an op, usually with `operation.execute_on`, and returns a handle for each result.

        Among `operation.inputs`, this device's values are its own handles. The rest are tensors
        on ordinary devices, and Python scalars.
        """

    def pack(self, tensors: Sequence[Any]) -> Tensor:
        """Makes one tensor on this device out of several."""
        raise UnsupportedError(f"{self} can't pack tensors")

    def gradient_from_device(self, gradient: Tensor, device: Device) -> Tensor:
        """Returns the gradient of a tensor on `device` that an op here used. A tape may be on."""
        return gradient.to_device(device)

    def delete(self) -> None:
        """Frees what the device holds, once: when it is unregistered, or can't be registered."""

    def _execute(self, op: OpDef, operands: list[Operand], attrs: Attrs, donate: bool) -> Any:
        inputs = [
            Tensor(x) if isinstance(x, TensorHandle) and x.device is not self else x
            for x in operands
        ]
        operation = Operation._of(op, inputs, attrs)
        if inputs and getattr(inputs[0], "_writer", None) == threading.get_ident():
            inputs[0]._writer, operation._is_update = None, True  # type: ignore[union-attr]
        with self._in_hook():
            result = self.execute(operation)
        for handle in result if isinstance(result, tuple) else [result]:
            self._check_own(handle, "execute")
        return result

    def _check_rivals(self, op: OpDef, rivals: Sequence[TensorHandle]) -> None:
        if len(customs := {x.device for x in rivals}) > 1:
            names = " and ".join(sorted(map(str, customs)))
            raise InvalidArgumentError(f"{op.name} has operands on several custom devices: {names}")

    def _execute_with_guests(
        self, op: OpDef, operands: list[Any], attrs: Attrs, donate: bool
    ) -> Any:
        return self._execute(op, operands, attrs, False)

    def _unwrap(self, handle: Any) -> TensorHandle:
        inner = self._copy_off(handle)
        return inner.device._unwrap(inner)

    def _storage(self) -> None:
        return None

    def _release_gradient(self, gradient: Any, target: Device) -> Any:
        with scope.calling_back():
            return self.gradient_from_device(gradient, target)

    def _upload(self, array: Array) -> TensorHandle:
        return self._copy_in(LOCAL._upload(array))

    def _download(self, handles: Sequence[CustomHandle]) -> Callable[[], list[Array]]:
        plain = [self._copy_off(handle) for handle in handles]
        waits = [handle.device._download([handle]) for handle in plain]
        return lambda: [wait()[0] for wait in waits]

    def _copy_in(self, handle: TensorHandle) -> TensorHandle:
        with self._in_hook():
            return self._check_own(self.copy_to_device(Tensor(handle)), "copy_to_device")

    def _copy_out(self, handle: CustomHandle, target: Device) -> TensorHandle:
        return target._take(self._copy_off(handle))

    def _copy_off(self, handle: CustomHandle) -> TensorHandle:
        with self._in_hook():
            tensor = self.copy_from_device(handle)
            if not isinstance(tensor, Tensor) or tensor.device is self:
                raise InvalidTypeError(
                    f"{type(self).__name__}.copy_from_device must return a tensor on another device"
                )
            return tensor.handle

    def _in_hook(self) -> contextlib.AbstractContextManager[None]:
        if self._deleted:
            raise FailedPreconditionError(f"{self} has been deleted")
        return scope.entered(scope.Scope(None, None, None))

    def _check_own(self, handle: object, hook: str) -> CustomHandle:
        if not isinstance(handle, CustomHandle) or handle.device is not self:
            raise InvalidTypeError(
                f"{type(self).__name__}.{hook} must return a CustomHandle of that device, "
                f"not a {type(handle).__name__}"
            )
        return handle

    def _delete_once(self) -> None:
        if not self._deleted:
            self._deleted = True
            del scope.own_devices[self._name]
            self.delete()

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) if isinstance(other, str) else self is other

    __hash__ = object.__hash__


def register_custom_device(device: CustomDevice, name: str) -> None:
    """Names a device, and keeps it until it is unregistered or the process ends.

    `name` is whole, such as "/job:localhost/replica:0/task:0/device:CUSTOM:0". If it is refused,
    the device is deleted.
    """
    if not isinstance(device, CustomDevice):
        raise InvalidTypeError(f"a custom device derives from CustomDevice, unlike {device!r}")
    if device._deleted or device._name in _registered:
        raise FailedPreconditionError(f"{device} has been registered before")
    try:
        parsed = DeviceName.parse(name)
        if None in (parsed.type, parsed.index) or parsed != LOCAL_TASK.device(
            parsed.type or "", parsed.index or 0
        ):
            raise InvalidArgumentError(
                f"{name!r} is not a whole name in this process, like '{LOCAL_TASK}/device:CUSTOM:0'"
            )
        if parsed != device._name and _is_taken(parsed):
            raise AlreadyExistsError(f"there is a device named {parsed} already")
    except Exception:
        device._delete_once()
        raise
    del scope.own_devices[device._name]
    device._name = parsed
    _registered[parsed] = scope.own_devices[parsed] = device


def unregister_custom_device(device: CustomDevice | str) -> None:
    """Frees a registered device's name, and deletes the device."""
    found = _registered.pop(DeviceName.parse(str(device)), None)
    if found is None:
        raise NotFoundError(f"no custom device is registered as {device}")
    found._delete_once()


def _is_taken(name: DeviceName) -> bool:
    return name == LOCAL._name or name in scope.own_devices


@atexit.register
def _unregister_all() -> None:
    for device in list(_registered.values()):
        unregister_custom_device(device)
