"""Keeping a file open from one op to the next, since one `farhand.io.load` is several ops."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Generator, Hashable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

Value = TypeVar("Value")

_WAIT_SECONDS = 10.0  # the next op may never come, as after Ctrl-C or for want of memory
_MAX_WAITING = 64


@dataclass
class Visit(Generic[Value]):
    """An open file. Setting `goes_on` leaves it open for the next op."""

    opener: Generator[Value]
    value: Value
    goes_on: bool = False


class Visits(Generic[Value]):
    def __init__(self) -> None:
        self._waiting: dict[Hashable, tuple[Visit[Value], threading.Timer]] = {}

    @contextlib.contextmanager
    def paying(self, name: Hashable, opener: Generator[Value]) -> Iterator[Visit[Value]]:
        """Resumes the visit of this name, or else starts one.

        Args:
            opener: Yields once, as for `contextmanager`, and sees any error of the block.
        """
        visit = self._resume(name) or Visit(opener, next(opener))
        visit.goes_on = False
        try:
            yield visit
        except BaseException as error:
            visit.opener.throw(error)
            raise
        if visit.goes_on and len(self._waiting) < _MAX_WAITING:
            timer = threading.Timer(_WAIT_SECONDS, self._abandon, [name])
            timer.name, timer.daemon = "farhand-visit", True
            self._waiting[name] = visit, timer
            timer.start()
        else:
            next(visit.opener, None)

    def _resume(self, name: Hashable) -> Visit[Value] | None:
        if (waiting := self._waiting.pop(name, None)) is None:
            return None
        visit, timer = waiting
        timer.cancel()
        return visit

    def _abandon(self, name: Hashable) -> None:
        if visit := self._resume(name):
            visit.opener.close()
