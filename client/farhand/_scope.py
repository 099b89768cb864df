"""What surrounds an op: the `device` scope, the default device and session, and interpreters."""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeAlias

from farhand._device import Device, Operand
from farhand._local import LOCAL
from farhand_core.errors import FailedPreconditionError, InvalidArgumentError
from farhand_core.names import LOCAL_JOB, DeviceName
from farhand_core.ops.registry import Attrs, OpDef

CopyPolicy: TypeAlias = Literal["silent", "warn", "explicit"]
DeviceLike: TypeAlias = Device | str

Interpreter: TypeAlias = Callable[[OpDef, list[Operand], Attrs, Device | None, bool], Any]
"""Stands in for `_dispatch.execute`, with the same arguments, and usually ends by calling it.

One that holds on to the first operand must pass `donate` on as false.
"""


class DeviceSource(Protocol):
    """An open session, as placement sees it."""

    def _resolve(self, name: DeviceName) -> Device: ...


class Scope:
    """The context of the ops of one thread or coroutine. Entering a scope makes a new one."""

    __slots__ = ("depth", "device", "interpreter", "name")

    def __init__(
        self, name: DeviceName | None, device: Device | None, interpreter: Interpreter | None
    ) -> None:
        self.name = name
        self.device = device  # what `name` last resolved to
        self.interpreter = interpreter
        self.depth = 0

    def resolve(self) -> Device | None:
        """Returns the device that this scope asks for, if any."""
        if self.device is not None:
            self.device = resolve(self.device)
        elif self.name is not None:
            self.device = _resolve_name(self.name)
        return self.device


_scope = contextvars.ContextVar("farhand_scope", default=Scope(None, None, None))  # noqa: B039
current_scope = _scope.get

sessions: list[DeviceSource] = []
"""The open sessions. The last is the default."""

custom_devices: weakref.WeakValueDictionary[DeviceName, Device] = weakref.WeakValueDictionary()

_default: Device = LOCAL


class entered:
    """Makes a scope the current one for a `with` block."""

    __slots__ = ("_outer", "_scope")

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        self._outer = current_scope()
        self._scope.depth = self._outer.depth + 1
        _scope.set(self._scope)

    def __exit__(self, kind: object, *details: object) -> None:
        innermost = current_scope()
        if innermost.depth >= self._scope.depth:  # or else an outer scope has been left already
            _scope.set(self._outer)
        if innermost is not self._scope and kind is None:
            raise FailedPreconditionError("scopes must be left in the reverse order of entry")


def device(name: DeviceLike | None, /) -> contextlib.AbstractContextManager[None]:
    """Runs the ops of a `with` block on the named device.

    A partial name takes its other fields from the scope around it. `None` lifts every outer
    scope, so that ops follow their operands again.
    """
    outer = current_scope()
    if name is None:
        return entered(Scope(None, None, outer.interpreter))
    if isinstance(name, Device):
        return entered(Scope(name._name, name, outer.interpreter))
    scope = Scope(_within(outer, name), None, outer.interpreter)
    # A name that has no job yet may get one from a scope inside it.
    if scope.name and scope.name.job is not None:
        scope.resolve()
    return entered(scope)


def set_default_device(name: DeviceLike | None, /) -> None:
    """Sets where this process makes new tensors outside any scope. `None` is the local device."""
    global _default
    if isinstance(name, Device | None):
        _default = name or LOCAL
    else:
        _default = _resolve_name(DeviceName.parse(name))


def default_device() -> Device:
    return resolve(_default)


def resolve(like: DeviceLike) -> Device:
    """Returns the live device that a `device=` argument stands for."""
    if isinstance(like, Device):
        return like._successor() if like._retired else like
    return _resolve_name(_within(current_scope(), like))


def find_device(name: DeviceLike, /) -> Device:
    """Returns the device that a whole or partial name stands for, or raises if there is none."""
    return resolve(name)


def creation_device(like: DeviceLike | None) -> Device:
    """Returns where a new tensor goes: `like`, else the scope's device, else the default."""
    return (current_scope().resolve() or default_device()) if like is None else resolve(like)


def forget(session: DeviceSource) -> None:
    """Takes a session that is closing out of the defaults."""
    if session in sessions:
        sessions.remove(session)
    clear_default_device(session)


def clear_default_device(session: DeviceSource) -> None:
    """Makes the local device the default again, if the default is one of this session's."""
    if _default._owner is session:
        set_default_device(None)


def _within(outer: Scope, text: str) -> DeviceName:
    name = DeviceName.parse(text)
    if outer.name is None or name.job == LOCAL_JOB or outer.name in custom_devices:
        return name
    return outer.name.refined(name)


def _resolve_name(name: DeviceName) -> Device:
    if name.job is None and name.task is None:
        home = _default._name
        name = DeviceName(home.job, home.replica, home.task).refined(name)
    if name.job == LOCAL_JOB:
        if name.matches(LOCAL._name):
            return LOCAL
        here = [LOCAL, *custom_devices.values()]
        for candidate in here:
            if name.matches(candidate._name):
                return candidate
        offered = ", ".join(map(str, here))
        raise InvalidArgumentError(f"there is no device {name}; this process has {offered}")
    if not sessions:
        raise InvalidArgumentError(
            f"there is no device {name}: without farhand.connect(...), the only one is {LOCAL}"
        )
    return sessions[-1]._resolve(name)
