"""The objects from outside a trace that the traced code can reach, and a guard for each read.

A path is followed step by step, and each step gets a guard. What it ends at has *escaped*: the
code may pass it on or give it any name. Of such an object all items are guarded, and each
attribute that the code takes of a value that can't be told from its bytecode.
"""

from __future__ import annotations

import argparse
import array
import collections
import contextlib
import contextvars
import datetime
import functools
import gc
import io
import logging
import operator
import os
import pickle
import queue
import random
import sys
import time
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from functools import partial
from typing import Any

import numpy as np

from farhand._base.call_sites import is_installed
from farhand._functions.guards import ATOMS, Elements, Guard, Items, Place, is_same
from farhand._functions.paths import EVERY, Item, Path, attributes
from farhand._functions.symbols import TracedHandle
from farhand._runtime.recorder import Recorder
from farhand._runtime.tracing import Tunable
from farhand._tensor.tensor import Tensor

_MISSING: Any = object()
_LIBRARIES = frozenset({"numpy", "ml_dtypes", "grpc"})
_OWN = frozenset({"farhand", "farhand_core", "farhand_coordination", "farhand_protos"})
_CONTAINERS = (list, dict, set, collections.deque, types.MappingProxyType)
_FORM = frozenset({"shape", "ndim", "size", "dtype", "__len__"})
_CLOCKS = frozenset(
    getattr(time, name + unit)
    for name in ("time", "monotonic", "perf_counter", "process_time")
    for unit in ("", "_ns")
) | {datetime.datetime.now}
_WRAPPED = ("__wrapped__", "__self__", "__func__", "fget", "fset", "func", "args", "keywords")


@functools.cache
def is_library(module: object) -> bool:
    """Tells whether a module's code has no state that bears on a result, but for what is known."""
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names:  # unless the user has a `wave.py`, or a folder `code`
        path = getattr(sys.modules.get(package), "__file__", None) or ""
        return not path.endswith(".py") or is_installed(path)
    return package in _LIBRARIES or package in _OWN or package.startswith("namedtuple_")


class Outside:
    """Collects guards. The first look at a place counts, so it must come before the code runs.

    Attributes:
        guards: By the id of an object, and the part of it.
        generators: A guard on the state of each source of random numbers. Only a trace that
            draws from one depends on it, so calls need not check these.
        iterators: The labels of those whose position no guard can read.
        recorders: The labels of tapes and accumulators.
        clocks: The labels of functions that tell the time.
    """

    def __init__(self) -> None:
        self.guards: dict[tuple[int, Any], Guard] = {}
        self.generators: dict[int, Place] = {}
        self.iterators: list[str] = []
        self.recorders: list[str] = []
        self.clocks: list[str] = []
        self.known: dict[int, Any] = {}
        self._followed: set[tuple[int, Path]] = set()
        self._loose: set[str] = set()
        self._owners: dict[str, list[tuple[Any, str]]] = {}  # escaped, by a name not yet loose
        self._closures: dict[types.CodeType, list[types.FunctionType]] = {}  # yet to run
        self._started: set[types.CodeType] = set()
        self._work: list[Callable[[], None]] = []  # in place of recursion, as chains may be long

    def follow(self, value: Any, label: str, paths: Iterable[Path] = ((),)) -> None:
        """Hears that the code can take these paths from a value."""
        for path in sorted(paths, key=repr):  # so that a message names the same value each run
            self._follow(value, label, path)
        self._settle()

    def follow_global(self, table: dict[str, Any], name: str, paths: Iterable[Path]) -> None:
        self.follow(self._read(table, name, name, partial(table.get, name, _MISSING)), name, paths)

    def loosen(self, names: Iterable[str]) -> None:
        """Hears that the code takes these attributes of who knows what."""
        self._loosen(names)
        self._settle()

    def start(self, code: types.CodeType) -> None:
        """Hears that code is about to run, and so can read its cells and default arguments."""
        self._started.add(code)
        for function in self._closures.pop(code, ()):
            self._open(function)
        self._settle()

    def _settle(self) -> None:
        while self._work:
            # An object that can't even be looked at, such as a dead proxy, can't be read either.
            with contextlib.suppress(Exception):
                self._work.pop()()

    def _later(self, value: Any, label: str, path: Path = ()) -> None:
        if not isinstance(value, ATOMS):
            self._work.append(partial(self._follow, value, label, path))

    def _loosen(self, names: Iterable[str]) -> None:
        for name in names:
            self._loose.add(name)
            for owner, label in self._owners.pop(name, ()):
                self._later(owner, label, (name,))

    def _read(self, owner: Any, part: Any, label: str, read: Callable[[], Any]) -> Any:
        if (id(owner), part) not in self.guards:
            self.guards[id(owner), part] = Place(label, read)
        return read()

    def _follow(self, value: Any, label: str, path: Path) -> None:
        if value is _MISSING or isinstance(value, ATOMS) or (id(value), path) in self._followed:
            return
        self._followed.add((id(value), path))
        self._know(value, label)
        if not path:
            self._escape(value, label)
        elif isinstance(path[0], Item):
            self._item(value, label, path[0].key, path[1:])
        else:
            self._attribute(value, label, path[0], path[1:])

    def _lose_track(self, value: Any, label: str, rest: Path) -> None:
        """Deals with a step that only running it could follow."""
        self._follow(value, label, ())
        self._loosen(attributes(rest))

    def _item(self, owner: Any, label: str, key: Any, rest: Path) -> None:
        getter = getattr(type(owner), "__getitem__", None)
        if getter is dict.__getitem__ and key in owner:
            read = partial(dict.get, owner, key, _MISSING)
        elif type(owner) in (list, tuple) and type(key) is int and -len(owner) <= key < len(owner):
            read = partial(owner.__getitem__, key)
        else:
            return self._lose_track(owner, label, rest)
        label = f"{label}[{key!r}]"
        return self._later(self._read(owner, Item(key), label, read), label, rest)

    def _attribute(self, owner: Any, label: str, name: str, rest: Path) -> None:
        kind = type(owner)
        if issubclass(kind, Tensor | np.ndarray) and name in _FORM:
            form = "_spec" if issubclass(kind, Tensor) else "shape"
            self._read(owner, "shape", f"{label}.shape", partial(getattr, owner, form))
        elif kind in _CONTAINERS and name == "__len__":
            self._read(owner, name, f"len({label})", owner.__len__)
        elif kind in _CONTAINERS and name in ("append", "extend"):
            pass  # like `print`, it tells the code nothing
        elif owner is time or owner is datetime or owner is datetime.datetime:
            self._later(getattr(owner, name, None), f"{label}.{name}", rest)
        elif issubclass(kind, types.ModuleType) and is_library(owner.__name__):
            self._library(owner, name)
        elif issubclass(kind, type) and is_library(owner.__module__):
            pass
        elif name == EVERY:
            self._every_attribute(owner, label)
            self._lose_track(owner, label, rest)
        else:
            self._named_attribute(owner, label, name, rest)

    def _named_attribute(self, owner: Any, label: str, name: str, rest: Path) -> None:
        kind, full = type(owner), f"{label}.{name}"
        own = {} if isinstance(owner, type) else _own(owner)
        home = next((base for base in _bases(owner) if name in vars(base)), None)
        inherited = vars(home)[name] if home else _MISSING
        is_computed = hasattr(type(inherited), "__get__") or (
            home is None and (hasattr(kind, "__getattr__") or "__getattr__" in own)
        )
        read = partial(getattr, owner, name, _MISSING)
        if isinstance(inherited, types.MemberDescriptorType | types.GetSetDescriptorType):
            is_computed = issubclass(kind, np.ndarray) or not is_same(read(), read())
        elif name in own and not hasattr(type(inherited), "__set__"):
            is_computed = False
        if not is_computed:
            self._later(self._read(owner, name, full, read), full, rest)
            return
        self._later(self._read(owner, name, full, partial(own.get, name, _MISSING)), full)
        if home and not is_library(home.__module__):  # its code will tell what it reads
            method = self._read(home, (name,), full, partial(vars(home).get, name))
            self._later(method, full)
            self._loosen(attributes(rest))
            if isinstance(method, property) or callable(method):
                return
        elif home and not isinstance(owner, logging.Logger) and not _is_farhands(home):
            self._every_attribute(owner, label)  # as `queue.get()` or `event.is_set()` may read
        self._lose_track(owner, label, rest)

    def _every_attribute(self, owner: Any, label: str) -> None:
        is_namespace = isinstance(owner, types.ModuleType | type)
        if own := _own(owner):
            self._read(owner, EVERY, f"vars({label})", own.__len__)
        for name in _names(owner):
            is_code = is_namespace and callable(own.get(name))
            is_private = name.startswith("_" if _is_farhands(type(owner)) else ("__", "_farhand"))
            if not is_code and not is_private and (name in own or not _is_method(owner, name)):
                self._later(owner, label, (name,))

    def _library(self, module: types.ModuleType, name: str) -> None:
        """Guards the little state that libraries keep for the whole process."""
        if module is random:
            self._later(random.random, "the state of random")
        elif "numpy.random" in (module.__name__, f"{module.__name__}.{name}"):
            self._later(np.random.random, "the state of np.random")
        elif module is os and name in ("environ", "getenv"):
            self._later(os.environ, "os.environ")

    def _know(self, value: Any, label: str) -> None:
        """Finds the functions that may run for a value, with no name in the code to show it."""
        if id(value) in self.known:
            return
        self.known[id(value)] = value
        kind = type(value)
        if kind is types.FunctionType:
            if value.__code__ in self._started or is_library(value.__globals__.get("__name__")):
                self._open(value)
            else:
                self._closures.setdefault(value.__code__, []).append(value)
        elif issubclass(kind, type):
            for base in value.__mro__:
                self._members(base)
        elif not is_library(kind.__module__):
            self._know(kind, kind.__name__)
        if issubclass(kind, Tunable):
            read = partial(getattr, value, "_form")
            self._read(value, "_form", f"a setting of {label}", read)
        elif issubclass(kind, Recorder):
            self.recorders.append(label)

    def _members(self, kind: type) -> None:
        for name, member in {} if is_library(kind.__module__) else list(vars(kind).items()):
            label = f"{kind.__name__}.{name}"
            if name.startswith("__") and callable(member):  # an operator's call doesn't name it
                self._read(kind, (name,), label, partial(vars(kind).get, name))
            if hasattr(type(member), "__get__"):
                self._later(member, label)

    def _open(self, function: types.FunctionType) -> None:
        is_opaque = is_library(function.__globals__.get("__name__"))
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            with contextlib.suppress(ValueError):  # it is empty, so the code can't read it
                value = self._read(cell, None, name, partial(getattr, cell, "cell_contents"))
                if is_opaque:
                    self._later(value, name)
                elif not isinstance(value, ATOMS):
                    self._know(value, name)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if not is_opaque and getattr(function, name):
                self._later(function, function.__name__, (name,))

    def _escape(self, value: Any, label: str) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            root = value._root
            # A variable is read at each call, and a trace sees to the writes of its own tensors.
            if root._handle is not None and not isinstance(root._handle, TracedHandle):
                self._read(root, None, label, partial(getattr, root, "_handle"))
            return
        if issubclass(kind, types.ModuleType) and is_library(value.__name__):
            for name in ("random", "environ"):
                self._offer(value, label, name)
            self._library(value, "")
            return
        if kind is types.MethodType and not is_library(getattr(value, "__module__", "builtins")):
            self._know(value.__self__, label)
            self._later(value.__func__, label)
            return
        if issubclass(kind, type) and is_library(value.__module__):
            return
        if kind is types.BuiltinFunctionType and value in _CLOCKS:
            self.clocks.append(label)
        self._contents(value, label)
        if callable(value) or hasattr(kind, "__get__"):
            for name in _WRAPPED if is_library(kind.__module__) else ():
                self._later(getattr(value, name, None), label)
        for name in _names(value):
            self._offer(value, label, name)
        is_namespace = isinstance(value, types.SimpleNamespace | argparse.Namespace)
        if is_namespace or not is_library(kind.__module__):
            self._offer(value, label, EVERY)

    def _offer(self, owner: Any, label: str, name: str) -> None:
        if name in self._loose:
            self._later(owner, label, (name,))
        else:
            self._owners.setdefault(name, []).append((owner, label))

    def _contents(self, value: Any, label: str) -> None:
        """Guards what a value holds, other than its attributes."""
        key = id(value), None
        if isinstance(value, np.ndarray):
            self.guards.setdefault(key, Elements(label, value))
            for name in _own(value):  # a mask, say
                self._later(value, label, (name,))
        elif isinstance(value, operator.attrgetter):
            self._loosen(".".join(value.__reduce__()[1]).split("."))
        elif isinstance(value, bytearray | array.array | memoryview):
            self._read(value, None, label, partial(bytes, value))
        elif isinstance(value, contextvars.ContextVar):
            self._later(self._read(value, None, label, partial(value.get, _MISSING)), label)
        elif isinstance(value, weakref.ref):
            self._later(value(), f"{label}()")
        elif isinstance(value, MappingView):
            for mapping in gc.get_referents(value):  # `.mapping` would be a new proxy of it
                self._later(mapping, label)
        elif isinstance(value, _CONTAINERS):
            self.guards.setdefault(key, Items(f"an item of {label}", value))
        elif isinstance(value, Mapping | Sequence) and not isinstance(value, tuple):
            self._every_attribute(value, label)
        elif state := _state_of(value):
            self.generators[id(value)] = Place(label, state)
        elif type(value).__module__.startswith("numpy"):  # a polynomial, say
            self._every_attribute(value, label)
        elif _is_opaque_iterator(value):
            self.iterators.append(label)
        for item in _items(value):
            self._later(item, f"{label[:80]}[...]")


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, dict | types.MappingProxyType):
        return [*value, *value.values()]
    if isinstance(value, np.ndarray):
        return value.flat if value.dtype == object else ()
    return list(value) if isinstance(value, (*_CONTAINERS, tuple, frozenset)) else ()


def _state_of(value: Any) -> Callable[[], Any] | None:
    """Returns a way to read the state of a source of random numbers."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate
    if any(base.__module__.startswith("numpy.random") for base in type(value).__mro__):
        return partial(pickle.dumps, value)
    return None


def _is_opaque_iterator(value: Any) -> bool:
    if isinstance(value, io.IOBase):  # one that is only printed to tells the code nothing
        return not value.closed and value.readable()
    if isinstance(value, Iterator):
        return not isinstance(type(value).__next__, types.FunctionType)
    return isinstance(value, queue.SimpleQueue)


def _own(value: Any) -> Mapping[str, Any]:
    try:
        own: Mapping[str, Any] = vars(value)
    except TypeError:
        return {}
    return own


def _bases(value: Any) -> tuple[type, ...]:
    """Returns the classes in which an attribute of `value` is looked up."""
    return (value.__mro__ if isinstance(value, type) else ()) + type(value).__mro__


def _names(value: Any) -> set[str]:
    """Returns the attributes that a value has, but for those of a library's classes."""
    classes = [base for base in _bases(value) if not is_library(base.__module__)]
    return {name for table in (_own(value), *map(vars, classes)) for name in table}


def _is_method(value: Any, name: str) -> bool:
    return callable(getattr(value if isinstance(value, type) else type(value), name, None))


def _is_farhands(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _OWN
