"""Watching the user's code run, to learn what a trace takes from outside."""

from __future__ import annotations

import gc
import random
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from farhand._functions.guards import ATOMS, Guards
from farhand._functions.outside import Outside, is_library
from farhand._functions.paths import attributes, reads_of
from farhand._runtime.tracing import Tunable
from farhand._tensor.tensor import Tensor

# A debugger, a profiler or a measure of coverage may have either one.
_HOOKS: list[tuple[Any, Any]] = [(sys.gettrace, sys.settrace), (sys.getprofile, sys.setprofile)]
_ENTROPY = random.SystemRandom.getrandbits.__code__, random.SystemRandom.random.__code__
_UNSEEDED = "a generator without a seed"


class Watch:
    """Runs one function. As each Python function starts, it guards what that one can read.

    Args:
        given: What the function can reach by way of its arguments, by name.
    """

    def __init__(self, f: Callable[..., Any], given: Iterable[tuple[str, Any]] = ()) -> None:
        self.outside = Outside()
        self._f = f
        self._outer = _current()
        self._base: FrameType | None = None
        self._seen: set[tuple[int, int]] = set()
        self._imports: set[str] = set()
        self._is_blind = True
        self._is_unseeded = False
        self._takes_next = False
        self.outside.follow(f, getattr(f, "__name__", "self"))
        for name, value in given:
            self.outside.follow(value, name)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        hook = self._hear
        free = [(get, put) for get, put in _HOOKS if get() is None or _owner(get())]
        if not free:
            return self._f(*args, **kwargs)
        get, put = free[0]
        before = get()
        self._base = sys._getframe()
        try:
            put(hook)
            return self._call(args, kwargs)
        finally:
            self._base = None
            if get() is hook:
                put(before)
            else:  # as after `breakpoint()`
                self._is_blind = True
            self._follow_imports()

    def guards(self) -> Guards:
        return Guards(self.outside.guards)

    def leaves_alone(self, owner: Tunable, name: str) -> bool:
        """Tells whether a setting is from outside, and the user's code has not touched it."""
        guards = self.outside.guards
        return (id(owner), "_form") in guards and (id(owner), name) not in guards

    def change(self) -> str | None:
        """Names a value from outside that the function has changed, if there is one."""
        broken = self.guards().broken()
        if broken is None and self._takes_next:
            return next(iter(self.outside.iterators), None)
        return broken.label if broken else None

    def draw(self) -> str | None:
        """Names a source of random numbers that the function has drawn from, if there is one."""
        moved = (place.label for place in self.outside.generators.values() if not place.holds())
        return next(moved, _UNSEEDED if self._is_unseeded else None)

    def obstacle(self) -> str | None:
        """Says why running the function again might do something else, whatever guards say."""
        if self._is_blind:
            return "a debugger or a profiler keeps Farhand from seeing what it reads"
        if label := self.change():
            return f"it changes {label}"
        if label := self.draw():
            return f"it draws from {label}, where farhand.random would need no new trace"
        unguarded = [*self.outside.iterators, *self.outside.recorders, *self.outside.clocks]
        return f"it uses {unguarded[0]}, whose state can't be compared" if unguarded else None

    def _call(self, args: Any, kwargs: Any) -> Any:
        """A frame of its own, so that a hook that works is sure to hear of one."""
        return self._f(*args, **kwargs)

    def _hear(self, frame: FrameType, event: str, _: object) -> None:
        if event != "call":
            return
        if self._base is None:  # Ctrl-C has kept `run` from taking the hook away
            for get, put in _HOOKS:
                if _owner(get()) is self:
                    put(None)
            return
        self._is_blind = False
        module = frame.f_globals.get("__name__")
        if module != "random" and is_library(module):
            return
        watch: Watch | None = self
        while watch is not None:
            watch._enter(frame)
            watch = watch._outer
        # Before 3.13 the locals are written back, which must not undo another thread's assignment.
        frame.f_locals  # noqa: B018

    def _enter(self, frame: FrameType) -> None:
        code, outside, variables = frame.f_code, self.outside, frame.f_locals
        if frame.f_globals is vars(random):
            is_fresh = code is random.Random.seed.__code__ and variables["a"] is None
            self._is_unseeded |= (is_fresh or code in _ENTROPY) and not self._is_aside(frame)
            return
        if self._is_aside(frame):
            return
        reads = reads_of(code)
        if (key := (id(reads), id(frame.f_globals))) not in self._seen:
            self._seen.add(key)
            self._takes_next |= not {"next", "__next__", "send"}.isdisjoint(code.co_names)
            outside.known[id(reads)] = reads  # so that its id is not used again
            outside.start(code)
            outside.loosen(reads.loose)
            for name, paths in reads.globals.items():
                outside.follow_global(frame.f_globals, name, paths)
            self._imports |= reads.modules
            self._follow_imports()
        for name, paths in reads.locals.items():
            value = variables.get(name)
            if id(value) not in outside.known:
                if not isinstance(value, (*ATOMS, Tensor)):  # it may hold what is from outside
                    outside.loosen(step for path in paths for step in attributes(path))
            elif (key := (id(paths), id(value))) not in self._seen:
                self._seen.add(key)
                outside.follow(value, name, paths)

    def _is_aside(self, frame: FrameType | None) -> bool:
        """Tells whether a frame runs for an import or for the garbage collector."""
        collecting = [getattr(callback, "__code__", None) for callback in gc.callbacks]
        while frame is not None and frame is not self._base:
            if frame.f_code.co_name in ("_find_and_load", "__del__") or frame.f_code in collecting:
                return True
            frame = frame.f_back
        return False

    def _follow_imports(self) -> None:
        """An import may be relative, so this takes every module whose name ends as given."""
        if self._imports:
            endings = tuple(f".{name}" for name in self._imports)
            packages = {name.partition(".")[0] for name in self._imports}
            for name, module in sys.modules.copy().items():
                if name in packages or f".{name}".endswith(endings):
                    self.outside.follow(module, name)


def rely_on(guards: Guards) -> None:
    """Tells the watches around a call of the guards of its trace, whose code they won't see run."""
    watch = _current()
    while watch is not None:
        for place, guard in guards.by_place.items():
            watch.outside.guards.setdefault(place, guard)
        watch = watch._outer


def _current() -> Watch | None:
    return _owner(sys.gettrace()) or _owner(sys.getprofile())


def _owner(hook: object) -> Watch | None:
    owner = getattr(hook, "__self__", None)
    return owner if isinstance(owner, Watch) else None
