"""Where a session's executor meets the calls that move its tensors."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable
from typing import Any

from farhand_core.errors import CorruptFileError
from farhand_core.transfer import chunks
from farhand_server.hardware.devices import Device
from farhand_server.values import Failed, unwrap

_SMALL_VIEW_BYTES = 16 << 20
_SMALL_VIEW_SHARE = 1 / 8


def exportable(value: Any, device: Device) -> Any:
    """Returns what a transfer should read: the value, or a copy if it is a small view.

    A view on its way would make the next write to its parent copy all of that, as in every step
    of a halo exchange.
    """
    parent: Any = getattr(value, "base", None)
    if type(parent) is type(value) and (
        value.nbytes <= min(_SMALL_VIEW_BYTES, _SMALL_VIEW_SHARE * parent.nbytes)
    ):
        with contextlib.suppress(MemoryError, CorruptFileError):
            return device.copy_in(value)
    return value


class Upload:
    """An allocated tensor, and which of its bytes have arrived."""

    def __init__(self, value: Any, on_full: Callable[[Any], object]) -> None:
        self.nbytes = 0 if isinstance(value, Failed) else value.nbytes
        self._value = value  # until it is full; to hold it longer would rule out writes in place
        self._on_full = on_full
        self._runs: dict[int, int] = {}  # the end of each run of bytes, by its start

    def target(self) -> memoryview | None:
        """Returns the memory to fill, or `None` if it is full. Raises if allocating it failed."""
        value = self._value
        return None if value is None else chunks.bytes_of(unwrap(value))

    def note(self, start: int, end: int) -> None:
        self._runs[start] = max(end, self._runs.get(start, 0))
        if self.reach(0) == self.nbytes:
            value, self._value = self._value, None
            self._on_full(value)

    def reach(self, offset: int) -> int:
        """Returns the first byte from `offset` on that has yet to arrive."""
        for start, end in sorted(self._runs.copy().items()):
            if start <= offset:
                offset = max(offset, end)
        return offset


class Rendezvous:
    """Where a session's executor leaves values for the calls that transfer them."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.is_closed = False
        self.entries: dict[Hashable, Any] = {}

    def offer(self, id: Hashable, entry: Any) -> None:
        with self.changed:
            self.entries[id] = entry
            self.changed.notify_all()

    def wait(
        self,
        id: Hashable,
        is_wanted: Callable[[], bool] = lambda: True,
        timeout: float | None = None,
    ) -> Any:
        """Returns the entry, or `None` if the session ends or the caller gives up first."""
        with self.changed:
            self.changed.wait_for(
                lambda: self._find(id) is not None or self.is_closed or not is_wanted(), timeout
            )
            return self._find(id)

    def wake(self) -> None:
        """Has every waiter ask again whether it is still wanted."""
        with self.changed:
            self.changed.notify_all()

    def close(self) -> None:
        self.is_closed = True
        self.entries.clear()
        self.wake()

    def _find(self, id: Hashable) -> Any:
        return self.entries.get(id)
