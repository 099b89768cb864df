"""What surrounds an op: the `device` scope, the default device and session, and interpreters."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

from farhand._base.exits import AssuredExit
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.local import LOCAL
from farhand_core.errors import FailedPreconditionError, InvalidArgumentError
from farhand_core.names import LOCAL_JOB, DeviceName
from farhand_core.ops.base.registry import Attrs, OpDef

CopyPolicy: TypeAlias = Literal["silent", "warn", "explicit"]
DeviceLike: TypeAlias = Device | str

Interpreter: TypeAlias = Callable[[OpDef, list[Operand], Attrs, Device | None, bool], Any]
"""Stands in for `dispatch.execute`, with the same arguments, and usually ends by calling it.

One that holds on to the first operand must pass `donate` on as false.
"""


class DeviceSource(Protocol):
    """An open session, as placement sees it."""

    def _resolve(self, name: DeviceName) -> Device: ...

    def devices(self) -> list[Device]: ...


class Listener(Protocol):
    """A tape or an accumulator, as the threads and coroutines outside its block see it."""

    def _overhear(self, op: OpDef, operands: list[Operand], result: Any) -> None: ...

    def _note_update(self, result: TensorHandle) -> None: ...

    def _overhear_call(
        self, operands: Sequence[TensorHandle], results: Sequence[TensorHandle]
    ) -> None: ...

    def _tracks(self, handle: TensorHandle) -> bool: ...


class Scope:
    """The context of the ops of one thread or coroutine. Entering a `Block` makes a new one.

    Attributes:
        device: What `name` last resolved to.
        defers_errors: Whether it is within `deferred_errors`.
        listeners: Those whose blocks surround it, or `None` if its ops are no concern of any.
        block: What made it, and `outer` is the scope that was current then.
        site: What `call_site` would find for its ops, or 0. The scopes within don't inherit it.
    """

    __slots__ = (
        *("block", "defers_errors", "device", "interpreter", "listeners", "name", "outer"),
        "site",
    )

    def __init__(
        self, name: DeviceName | None, device: Device | None, interpreter: Interpreter | None
    ) -> None:
        self.name = name
        self.device = device
        self.interpreter = interpreter
        self.defers_errors = False
        self.listeners: list[Listener] | None = []
        self.block: Block | None = None
        self.outer: Scope | None = None
        self.site = 0

    def outside_listeners(self) -> list[Listener]:
        """Returns the listeners whose blocks are open in other threads and coroutines."""
        own = self.listeners
        return [] if own is None else [each for each in listeners[:] if each not in own]

    def resolve(self) -> Device | None:
        """Returns the device that this scope asks for, if any."""
        if self.device is not None:
            self.device = resolve(self.device)
        elif self.name is not None:
            self.device = _resolve_name(self.name)
        return self.device


_scope = contextvars.ContextVar("farhand_scope", default=Scope(None, None, None))  # noqa: B039
current_scope = _scope.get

listeners: list[Listener] = []
"""Those whose blocks are open, anywhere in the process."""

sessions: list[DeviceSource] = []
"""The open sessions, oldest first."""

# How fit each is to serve the threads that opened none.
_claims: weakref.WeakKeyDictionary[DeviceSource, int] = weakref.WeakKeyDictionary()

# Those that this thread or coroutine opened, or that its parent had when it began.
_own = contextvars.ContextVar[tuple[DeviceSource, ...]]("farhand_sessions", default=())

own_devices: weakref.WeakValueDictionary[DeviceName, Device] = weakref.WeakValueDictionary()
"""The devices that the program has made in this process."""

_default: Device = LOCAL
_defaults: dict[object, Device] = {}  # the last that was set in each session


class Block:
    """A `with` block with a scope of its own, which not even Ctrl-C can leave on."""

    __slots__ = ()

    def _begin(self, scope: Scope) -> None:
        """Adapts the block's scope, which starts as a copy of the one around it."""

    def _end(self) -> None:
        """Undoes what else `_begin` did. After Ctrl-C, either may have got only part of the way."""

    def __enter__(self) -> Any:
        outer = current_scope()
        scope = Scope(outer.name, outer.device, outer.interpreter)
        scope.defers_errors, scope.listeners = outer.defers_errors, outer.listeners
        scope.block, scope.outer = self, outer
        _scope.set(scope)
        self._begin(scope)

    def __exit__(self, kind: object, *details: object) -> None:
        innermost = current_scope()
        scope = self._innermost_scope()
        if scope is None:  # an outer block has been left already, or this one entered elsewhere
            self._end()
        else:
            _leave(scope)
        if scope is not innermost and kind is None:
            raise FailedPreconditionError("scopes must be left in the reverse order of entry")

    def _innermost_scope(self) -> Scope | None:
        scope: Scope | None = current_scope()
        while scope is not None and scope.block is not self:
            scope = scope.outer
        return scope

    def _abandon(self, outer: Scope, _: object) -> None:
        scope = self._innermost_scope()
        if scope is not None and scope.outer is outer:
            _leave(scope)

    if not TYPE_CHECKING:
        __exit__ = AssuredExit(
            __exit__, lambda self: functools.partial(self._abandon, current_scope())
        )


def _leave(last: Scope) -> None:
    """Ends the current scope, and those around it up to `last`."""
    while (scope := current_scope()) is not last.outer:
        assert scope.block is not None and scope.outer is not None
        scope.block._end()
        _scope.set(scope.outer)


class entered(Block):
    """Takes the device and the interpreter of a `with` block from `scope`."""

    __slots__ = ("_model",)

    def __init__(self, scope: Scope) -> None:
        self._model = scope

    def _begin(self, scope: Scope) -> None:
        model = self._model
        scope.name, scope.device, scope.interpreter = model.name, model.device, model.interpreter


class calling_back(Block):
    """Is around the user's code that a backward pass calls, whose ops have lines of their own."""

    __slots__ = ()


class _Placed(entered):
    """Takes only the device, so that a tape sees the block whenever it was made."""

    __slots__ = ()

    def _begin(self, scope: Scope) -> None:
        scope.name, scope.device = self._model.name, self._model.device


def device(name: DeviceLike | None, /) -> contextlib.AbstractContextManager[None]:
    """Runs the ops of a `with` block on the named device.

    A partial name takes its other fields from the scope around it. `None` lifts every outer
    scope, so that ops follow their operands again.
    """
    if name is None:
        return _Placed(Scope(None, None, None))
    if isinstance(name, Device):
        return _Placed(Scope(name._name, name, None))
    scope = Scope(_within(current_scope(), name), None, None)
    # A name that has no job yet may get one from a scope inside it.
    if scope.name and scope.name.job is not None:
        scope.resolve()
    return _Placed(scope)


def set_default_device(name: DeviceLike | None, /) -> None:
    """Sets where this process makes new tensors outside any scope. `None` is the local device."""
    global _default
    if isinstance(name, Device | None):
        chosen = name or LOCAL
    else:
        chosen = _resolve_name(DeviceName.parse(name))
    for session in _own.get() or (default_session(),):
        _defaults.pop(session, None)
    if chosen._is_remote:
        _defaults[_own_session() or chosen._owner] = chosen
    _default = chosen


def default_device() -> Device:
    return resolve(_own_default() if _defaults else _default)


def _own_default() -> Device:
    """Keeps the default that another thread set from leading into that thread's session."""
    own, default = _own.get(), _default
    for session in reversed(own):
        if session in _defaults:
            return _defaults.get(session, default)
    if default._is_remote and default._owner not in own and (latest := _own_session()):
        with contextlib.suppress(InvalidArgumentError):  # its cluster has no such device
            return latest._resolve(default._name)
    return default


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


def default_session() -> DeviceSource | None:
    """Returns the session that device names refer to here."""
    if session := _own_session():
        return session
    return max(sessions[::-1], key=_claims.__getitem__, default=None)


def _own_session() -> DeviceSource | None:
    for session in reversed(_own.get()):
        if session in sessions:
            return session
    return None


def register(session: DeviceSource) -> None:
    """Adds a session that this thread or coroutine has just opened.

    One that was opened elsewhere than in the program's main line may be a request's, soon to close.
    """
    is_main = threading.current_thread() is threading.main_thread()
    _claims[session] = is_main + (is_main and not _is_in_coroutine())
    sessions.append(session)
    adopt(session)


def adopt(session: DeviceSource) -> None:
    """Makes a session the default of this thread or coroutine, for as long as it is open."""
    _own.set((*[own for own in _own.get() if own in sessions and own is not session], session))


@contextlib.contextmanager
def preferring(session: DeviceSource) -> Iterator[None]:
    """Like `adopt`, for a `with` block. Sessions that are opened in it stay the defaults after."""
    before = _own.get()
    try:
        adopt(session)
        yield
    finally:
        _own.set((*before, *[x for x in _own.get() if x not in before and x is not session]))


def _is_in_coroutine() -> bool:
    with contextlib.suppress(KeyError, RuntimeError):  # asyncio isn't imported, or isn't running
        return sys.modules["asyncio"].current_task() is not None
    return False


def forget(session: DeviceSource) -> None:
    """Takes a session that is closing out of the defaults."""
    with contextlib.suppress(ValueError):
        sessions.remove(session)
    _own.set(tuple([own for own in _own.get() if own in sessions]))
    clear_default_device(session)


def clear_default_device(session: DeviceSource) -> None:
    """Makes the local device the default again, if the default is one of this session's."""
    global _default
    for setter, device in _defaults.copy().items():
        if session is setter or session is device._owner:
            _defaults.pop(setter, None)
    if _default._owner is session:
        _default = LOCAL


def _within(outer: Scope, text: str) -> DeviceName:
    name = DeviceName.parse(text)
    if outer.name is None or name.job == LOCAL_JOB or outer.name in own_devices:
        return name
    return outer.name.refined(name)


def _resolve_name(name: DeviceName) -> Device:
    if name.job is None and name.task is None:
        home = _own_default()._name
        name = DeviceName(home.job, home.replica, home.task).refined(name)
    if name.job == LOCAL_JOB:
        if name.matches(LOCAL._name):
            return LOCAL
        here = [LOCAL, *own_devices.values()]
        for candidate in here:
            if name.matches(candidate._name):
                return candidate
        offered = ", ".join(map(str, here))
        raise InvalidArgumentError(f"there is no device {name}; this process has {offered}")
    if (session := default_session()) is None:
        raise InvalidArgumentError(
            f"there is no device {name}: without farhand.connect(...), the only one is {LOCAL}"
        )
    return session._resolve(name)
