"""How a `with` block or a whole program has ended, and having its exit status tell of a failure."""

from __future__ import annotations

import atexit
import contextlib
import enum
import os
import sys
from collections.abc import Callable
from typing import Any


class Ending(enum.Enum):
    WELL = enum.auto()
    IN_ERROR = enum.auto()
    INTERRUPTED = enum.auto()

    @classmethod
    def of_block(cls, kind: type[BaseException] | None, error: object = None) -> Ending:
        if kind is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
            return cls.WELL
        is_error = issubclass(kind, Exception | SystemExit | GeneratorExit)
        return cls.IN_ERROR if is_error else cls.INTERRUPTED

    @classmethod
    def of_program(cls) -> Ending:
        """Tells, at exit, what ended the program.

        Prompts and test runners also leave their last exception in `sys`, and then carry on.
        """
        trace = getattr(sys, "last_traceback", None)
        if trace is None or trace.tb_frame.f_back is not None or hasattr(sys, "ps1"):
            return cls.WELL
        return cls.of_block(sys.last_type)


def fail_exit_status() -> None:
    """From an exit handler, makes the process's status other than 0.

    Python ignores what such a handler raises, and `os._exit` would skip the other handlers and
    lose what open files have buffered. But it exits with 120 if its last flush of a stream fails.
    """
    sys.stderr = _FailsLastFlush(sys.stderr)


class _FailsLastFlush:
    closed = False

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._stream is not None:
            self._stream.flush()
        if is_finalizing():
            raise OSError("a failure was never read")


class ExitHandler:
    """Once armed, calls `handle` as the process ends. If that returns false, the status isn't 0."""

    _is_interrupted = False  # one Ctrl-C is enough for all of them

    def __init__(self, handle: Callable[[Ending], bool]) -> None:
        self._handle = handle
        self._finalizer: Any = None

    def arm(self) -> None:
        if _is_forked_by_multiprocessing():
            from multiprocessing.util import Finalize

            self._finalizer = Finalize(None, self._at_end_of_child, exitpriority=0)
        else:
            atexit.register(self._at_exit)
            _pending.add(self)

    def cancel(self) -> None:
        atexit.unregister(self._at_exit)
        _pending.discard(self)
        if self._finalizer is not None:
            self._finalizer.cancel()

    def _at_exit(self) -> None:
        _pending.discard(self)
        ending = Ending.INTERRUPTED if self._is_interrupted else Ending.of_program()
        is_well = False
        try:
            is_well = self._handle(ending) or ending is not Ending.WELL
        except KeyboardInterrupt:
            ExitHandler._is_interrupted = True
            raise
        finally:
            if not is_well:
                fail_exit_status()

    def _at_end_of_child(self) -> None:
        """Such a child leaves by `os._exit`, once its threads have ended."""
        ending = Ending.of_block(*sys.exc_info()[:2])
        sys.modules["threading"]._shutdown()
        if not self._handle(ending) and ending is Ending.WELL:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(AttributeError, OSError, ValueError):
                    stream.flush()
            os._exit(1)


_pending: set[ExitHandler] = set()


@atexit.register
def _run_latecomers() -> None:
    """Python skips a handler that another registers, as one does that opens a session."""
    for handler in _pending.copy():
        handler._at_exit()


def _is_forked_by_multiprocessing() -> bool:
    module = sys.modules.get("multiprocessing")
    return (
        module is not None
        and module.parent_process() is not None
        and module.get_start_method(allow_none=True) != "spawn"
    )
