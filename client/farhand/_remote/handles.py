"""Ids that a worker holds something under, for as long as an object here is alive."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from types import MethodType

from farhand._remote.ids import new_id
from farhand._remote.link import Link
from farhand._runtime.device import Device, TensorHandle
from farhand_core.dtypes import DType
from farhand_core.specs import TensorSpec
from farhand_core.transfer.wire import COMMAND

_SPEC_SLOT = vars(TensorHandle)["spec"]


class LinkedDevice(Device):
    """What handles, and the commands that move them, need of a `RemoteDevice`."""

    _link: Link
    _code: list[int]  # the link's unsealed instructions
    _enqueue: Callable[[int], None]

    @abc.abstractmethod
    def _describe(self, handles: Sequence[RemoteHandle]) -> list[TensorSpec]:
        """Waits for the values to be computed, and returns their shapes and dtypes."""


# In the two classes below, `__del__` is a slot that holds `code.append` bound to the release
# instruction. The finalizer thus takes no lock and runs no bytecode. A Ctrl-C that landed in a
# `__del__` written in Python would be swallowed, and the release with it.


class RemoteHandle(TensorHandle):
    """A value in a worker's memory, which may not have been computed yet."""

    __slots__ = ("__del__", "id")

    device: LinkedDevice

    def __init__(self, device: LinkedDevice, spec: TensorSpec) -> None:
        # This runs for every op, so it does the base class's work itself.
        self.device = device
        self.spec = spec
        self._copies = None
        self._is_snapshot = False
        self.id = id = new_id()
        self.__del__ = MethodType(device._enqueue, -id)

    @staticmethod
    def borrowed(device: LinkedDevice, spec: TensorSpec, id: int, owner: object) -> RemoteHandle:
        """Returns a handle to a value that `owner` releases. It keeps that alive."""
        handle = RemoteHandle(device, spec)
        handle.id, handle.__del__ = id, MethodType(type, owner)
        return handle

    def _updated(self, start: Callable[[], TensorHandle]) -> TensorHandle:
        new = start()
        device = self.device
        if isinstance(new, RemoteHandle) and new.device is device and new.outline is self.outline:
            device._code.extend((COMMAND, -new.id, self.id))
        return new

    def _may_be_overwritten(self) -> None:
        self.device._link.is_unsettled = True

    def _wait(self) -> None:
        self.device._describe([self])


class UnsizedHandle(RemoteHandle):
    """A value such as `x[mask]`, until someone asks for its size. Then it is a `RemoteHandle`."""

    __slots__ = ()

    _is_unsized = True

    outline = _SPEC_SLOT

    @property
    def spec(self) -> TensorSpec:  # type: ignore[override]
        (spec,) = self.device._describe([self])
        _SPEC_SLOT.__set__(self, spec)
        self.__class__ = RemoteHandle  # type: ignore[assignment]
        return spec

    @property
    def dtype(self) -> DType:
        dtype: DType = self.outline.dtype
        return dtype


class Claim:
    """The id of a template or an export."""

    __slots__ = ("__del__", "__weakref__", "id")

    def __init__(self, link: Link) -> None:
        self.id = new_id()
        self.__del__ = MethodType(link.batches.code.append, -self.id)
