"""Where a random op's first two operands come from: a stream's key, and the number of its draw."""

from __future__ import annotations

import hashlib
import itertools
import secrets
import weakref
from typing import Any, NamedTuple, TypeAlias

from farhand._array.draw_parameters import checked_seed
from farhand._runtime.device import Device
from farhand._runtime.dispatch import dispatch
from farhand._runtime.recorder import recorders
from farhand._runtime.scope import current_scope
from farhand._runtime.tracing import current_trace
from farhand._tensor.tensor import Tensor
from farhand_core.dtypes import DType
from farhand_core.net import forks
from farhand_core.ops.random import UNIFORM_LIKE


class Stream:
    """The part of `Generator` that counts its draws."""

    def __init__(self, seed: Any = None) -> None:
        self._key = _key_of(None if seed is None else checked_seed(seed))
        self._numbers = itertools.count()
        self._forks = 0
        if seed is None:
            _unseeded.add(self)
        if trace := current_trace():
            trace.note_generator(self)

    @property
    def _state(self) -> tuple[int, int]:
        """The key, and the number of the next draw."""
        # Only its repr tells a counter's value without taking it.
        return self._key, int(repr(self._numbers).removeprefix("count(").removesuffix(")"))

    @_state.setter
    def _state(self, state: tuple[int, int]) -> None:
        self._key, self._numbers = state[0], itertools.count(state[1])

    def _next_draw(self) -> list[Any]:
        """Returns the first two operands of a random op."""
        return [self._key, next(self._numbers)]


class Masks(NamedTuple):
    """A stream whose draws differ on each component of a parallel device, as dropout's must.

    Attributes:
        device: Where the draw is made, or `None` for wherever a traced function is called.
    """

    stream: Stream | None
    device: Device | None


class Restart(NamedTuple):
    """Stands among a traced function's draws for a call of `seed`."""

    seed: int | None


Source: TypeAlias = Stream | Masks | Restart | None


def _key_of(seed: int | None) -> int:
    """Whatever the seed's size, a key of 63 bits fits one word of a batch, or an int64 tensor."""
    if seed is None:
        return secrets.randbits(63)
    return int.from_bytes(hashlib.sha256(hex(seed).encode()).digest()[:8]) >> 1


_unseeded: weakref.WeakSet[Stream] = weakref.WeakSet()
default = Stream()
"""The process's own stream, for which `None` stands."""


def _count_fork() -> None:
    default._forks += 1


def _part_from_parent() -> None:
    """Gives a forked child numbers of its own. After `seed`, they are the same in every run."""
    default._key = _key_of(default._forks << 64 | default._key)
    for generator in _unseeded:
        generator._key = _key_of(None)


forks.before_each_fork(_count_fork)
forks.in_each_child(_part_from_parent)


def restart(seed: int | None) -> None:
    global default
    if trace := current_trace():
        trace.draw(Restart(None if seed is None else checked_seed(seed)))
    else:
        default = Stream(seed)


def uniform_like(x: Tensor, dtype: DType, seed: int | Stream | None) -> Tensor:
    """Draws beside `x` and in its shape, even where a trace doesn't know that.

    Each component of a parallel device gets other numbers, unless `seed` is an int.
    """
    if seed is None or isinstance(seed, Stream):
        operands = advance(Masks(seed, _real(current_scope().resolve()) or _real(x.device)))
    else:
        operands = position(seed)
    return Tensor(dispatch(UNIFORM_LIKE, [*operands, x.handle], {"dtype": dtype}))


def position(seed: int | Stream | None) -> list[Any]:
    """Returns the first two operands of a random op."""
    if seed is None or isinstance(seed, Stream):
        return advance(seed)
    return _next_position(Stream(seed), None)


def advance(stream: Source, here: Device | None = None) -> list[Any]:
    """Returns the position of a stream's next draw. `here` is where a function's call is placed."""
    operands = _next_position(stream, here)
    for recorder in reversed(recorders()):
        operands[0] = recorder._vary(operands[0])
    return operands


def _next_position(stream: Source, here: Device | None) -> list[Any]:
    if isinstance(stream, Masks):
        stream = Masks(stream.stream, stream.device or _real(here))
    if trace := current_trace():
        return trace.draw(stream)
    if isinstance(stream, Restart):
        restart(stream.seed)
        return [0, 0]
    if not isinstance(stream, Masks):
        return (stream or default)._next_draw()
    key, number = _next_position(stream.stream, None)
    if stream.device is not None:
        key = stream.device._deal(map(key.__xor__, itertools.count()))
    return [key, number]


def _real(device: Device | None) -> Device | None:
    trace = current_trace()
    return trace.real_device(device) if trace else device
