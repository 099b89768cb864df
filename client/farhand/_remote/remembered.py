"""When a device lets go of the copies of operands that it keeps for their next use."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import NamedTuple

from farhand._runtime.device import TensorHandle


class _Copy(NamedTuple):
    source: weakref.ref[TensorHandle]
    nbytes: int
    used_at: int


class Remembered:
    """Forgets a copy once much else has been allocated on the device since its last use.

    The worker can't choose for itself when it is full, since queued ops may name the copy, and the
    client runs too far ahead to know how full it will be. So the copies take little more than
    `window` in all, and are gone before a large value is made.

    Args:
        ask_room: For a worker that can't spill, waits to hear how many bytes it has free.

    Attributes:
        is_in_use: Whether the copies have ever come to enough to matter.
    """

    def __init__(
        self,
        device_id: int,
        memory_limit: int,
        spill_limit: int,
        ask_room: Callable[[], int] | None = None,
    ) -> None:
        self.is_in_use = False
        self._ask_room = ask_room
        self._roomy_until = 0  # by the clock, even if nothing is freed
        self._device_id = device_id
        self._window = min(memory_limit // 2, (memory_limit + spill_limit) // 8)
        self._trifle = memory_limit // 32  # what small copies may take for good
        self._clock = 0  # in bytes allocated
        self._copied = 0
        self._copies: dict[int, _Copy] = {}  # the one used longest ago first

    def use(self, source: TensorHandle) -> None:
        """Notes that an op has been given the copy of `source`."""
        key, nbytes = id(source), source.spec.nbytes
        if known := self._copies.pop(key, None):
            reference = known.source
        else:
            # The callback runs no bytecode, in which a Ctrl-C would be swallowed.
            reference = weakref.ref(source, functools.partial(self._copies.pop, key))
            self._copied += nbytes
            self.is_in_use = self._copied > self._trifle
        self._copies[key] = _Copy(reference, nbytes, self._clock)

    def make_room(self, nbytes: int) -> None:
        """Call it before queueing what allocates that much, so that the releases go first."""
        self._clock += nbytes
        if not self.is_in_use:
            return
        oldest = self._clock - (0 if self._is_tight(nbytes) else self._window)
        if not self._has_older(oldest):
            return
        copies = self._copies.copy().items()
        small = sum(copy.nbytes for _, copy in copies if copy.nbytes <= self._trifle)
        for key, copy in sorted(copies, key=lambda item: -item[1].nbytes):
            if copy.used_at < oldest and self._copies.pop(key, None) is not None:
                if copy.nbytes <= self._trifle:
                    if small <= self._trifle:
                        self._copies[key] = copy._replace(used_at=self._clock)
                        continue
                    small -= copy.nbytes
                if (source := copy.source()) is not None and source._copies:
                    source._copies.pop(self._device_id, None)

    def _is_tight(self, nbytes: int) -> bool:
        """Tells whether copies may cost an op its room. It asks only when that is in doubt."""
        needed = self._clock + nbytes  # as much again, for temporaries
        if self._ask_room is None or needed <= self._roomy_until:
            return False
        if sum(copy.nbytes for copy in self._copies.copy().values()) <= self._trifle:
            return False
        self._roomy_until = self._clock - nbytes + self._ask_room()
        return needed > self._roomy_until

    def _has_older(self, time: int) -> bool:
        try:
            return next(iter(self._copies.values())).used_at < time
        except (StopIteration, RuntimeError):  # it is empty, or another thread is changing it
            return False
