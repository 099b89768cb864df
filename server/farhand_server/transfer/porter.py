"""One thread that watches any number of sockets."""

from __future__ import annotations

import contextlib
import functools
import mmap
import selectors
import socket
import threading
import time
from collections.abc import Callable

from farhand_core.transfer.lane import Connection

_ROOM_BYTES = 1 << 20


class Porter:
    """Calls back when a connection is ready. Its thread starts with the first need for it.

    Callbacks run under `lock`, which whoever calls a method must hold too.

    Args:
        tick: After `remind`, is called every `period` seconds until it returns `False`.
        prepare: Runs first on the thread.
    """

    def __init__(
        self,
        lock: contextlib.AbstractContextManager[object],
        tick: Callable[[], bool],
        period: float,
        prepare: Callable[[], object] = lambda: None,
    ) -> None:
        self._lock = lock
        self._tick = tick
        self._period = period
        self._prepare = prepare
        self._selector: selectors.BaseSelector | None = None
        self._next_tick: float | None = None
        self._is_stopped = False

    @functools.cached_property
    def room(self) -> memoryview:
        """What callbacks receive into. Each call for more has to win back the GIL."""
        return memoryview(mmap.mmap(-1, _ROOM_BYTES))  # which takes memory only as it is used

    def watch(
        self, connection: Connection, on_ready: Callable[[], None], *, to_write: bool = False
    ) -> None:
        """Has `on_ready` called whenever there is something to read, or else room to write."""
        selector = self._selector or self._start()
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if to_write else 0)
        is_known = connection in selector.get_map()
        (selector.modify if is_known else selector.register)(connection, events, on_ready)

    def ignore(self, connection: Connection) -> None:
        assert self._selector is not None
        self._selector.unregister(connection)

    def remind(self) -> None:
        if self._next_tick is None and self._selector:
            self._next_tick = time.monotonic() + self._period
            self._ring()

    def stop(self) -> None:
        """Ends the thread. The caller has stopped watching everything, for good."""
        if self._selector and not self._is_stopped:
            self._is_stopped = True
            self._ring()

    def _ring(self) -> None:
        with contextlib.suppress(OSError):  # it is ringing already, or the thread is over
            self._button.send(b"\0")

    def _start(self) -> selectors.BaseSelector:
        selector = selectors.DefaultSelector()
        self._button, bell = socket.socketpair()
        self._button.setblocking(False)
        selector.register(bell, selectors.EVENT_READ, lambda: bell.recv(4096))
        threading.Thread(
            target=self._run, args=[selector, bell], name="farhand-porter", daemon=True
        ).start()
        self._selector = selector
        return selector

    def _run(self, selector: selectors.BaseSelector, bell: socket.socket) -> None:
        self._prepare()
        with selector, bell, self._button:
            while not self._is_stopped:
                due = self._next_tick
                ready = selector.select(due and max(0.0, due - time.monotonic()))
                with self._lock:
                    for key, _ in ready:
                        if selector.get_map().get(key.fd) is key:  # or it has just been ignored
                            key.data()
                    if due and (now := time.monotonic()) >= due:
                        self._next_tick = now + self._period if self._tick() else None
