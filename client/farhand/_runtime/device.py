"""The two things that every backend supplies: a device, and a handle to a value on it."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from farhand_core.dtypes import Array, DType, Scalar
from farhand_core.names import LOCAL_JOB, DeviceName, TaskName
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.specs import TensorSpec


class TensorHandle:
    """Names one immutable value on one device. The value is freed when its handle is.

    Attributes:
        spec: The value's shape and dtype.
        device: Where the value lives.
    """

    __slots__ = ("__weakref__", "_copies", "_is_snapshot", "_writes", "device", "spec")

    _writes: int  # unset for none, so that making a handle costs no more

    def __init__(self, device: Device, spec: TensorSpec) -> None:
        self.device = device
        self.spec = spec
        self._copies: dict[int, TensorHandle] | None = None  # by the id of their device
        self._is_snapshot = False  # a variable's value, which follows other operands

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self.spec.dtype

    def _write_count(self) -> int:
        """Returns how often a tensor that pointed here has been written to, and so moved on."""
        return getattr(self, "_writes", 0)

    def _updated(self, start: Callable[[], TensorHandle]) -> TensorHandle:
        """Returns `start()`, the result of one op that is to take this value's place.

        If the op fails later, its result is this value again once the failure has been raised.
        """
        return start()

    def wait(self) -> None:
        """Waits until the value is computed, without fetching it. Raises if computing it failed."""

    def summarize(self) -> str | None:
        """Returns what `repr` shows in place of the values, if anything."""
        return None

    def __reduce__(self) -> Any:
        raise TypeError("a TensorHandle can't be copied or pickled; fetch its tensor with .numpy()")

    def __repr__(self) -> str:
        return f"<TensorHandle shape={self.shape} dtype={self.dtype} device={self.device}>"


Operand: TypeAlias = TensorHandle | Scalar


class Device(abc.ABC):
    """A place where tensors live and ops run. `str(device)` is its full name.

    As a NumPy dtype equals its name, a device equals any name that fits it and starts with "/".

    Attributes:
        defers_errors: Whether ops here always behave as they do under `deferred_errors`.
    """

    defers_errors = False

    _is_remote = False
    _is_custom = False

    _retired = False
    """Whether the process behind this object is gone. `_successor` finds its replacement."""

    def __init__(self, name: DeviceName, owner: object = None) -> None:
        self._name = name
        self._owner = owner  # devices of two sessions differ even where their names agree

    @property
    def task(self) -> TaskName:
        """The name of the process that has this device."""
        name = self._name
        return TaskName(name.job or LOCAL_JOB, name.replica or 0, name.task or 0)

    @abc.abstractmethod
    def _execute(self, op: OpDef, operands: list[Operand], attrs: Attrs, donate: bool) -> Any:
        """Starts `op` on handles of this device. Returns a handle, or a tuple of them.

        With `donate`, the caller is the first operand's last holder and is about to drop it.
        """

    @abc.abstractmethod
    def _upload(self, array: Array) -> TensorHandle:
        """Returns a handle to a copy of `array`, which the caller is then free to change."""

    @abc.abstractmethod
    def _download(self, handles: Sequence[Any]) -> Callable[[], list[Array]]:
        """Starts reading `handles`. Returns a function that waits for new arrays of them."""

    def _copy_in(self, handle: TensorHandle) -> TensorHandle:
        """Returns a copy on this device of a value on another."""
        return handle.device._copy_out(handle, self)

    def _copy_out(self, handle: Any, target: Device) -> TensorHandle:
        """Copies a value to a device that knows no better way than through this process."""
        return target._upload(self._download([handle])()[0])

    def _is_sound(self, copy: TensorHandle) -> bool:
        """Tells whether a remembered copy on this device may be used again."""
        return True

    def _forget(self, op: OpDef) -> None:  # noqa: B027
        """Lets go of what is kept for a function that won't be called again."""

    def _successor(self) -> Device:
        return self

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str) and other.startswith("/"):
            name = DeviceName.parse(other)
            return DeviceName(type="CPU").refined(name).matches(self._name)
        if not isinstance(other, Device):
            return NotImplemented
        return self is other or (self._name == other._name and self._owner is other._owner)

    def __hash__(self) -> int:
        return hash(self._name)

    def __deepcopy__(self, memo: object) -> Device:
        return self

    def __str__(self) -> str:
        return str(self._name)

    def __repr__(self) -> str:
        return f"<Device {self._name}>"
