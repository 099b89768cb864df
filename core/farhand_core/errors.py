"""Every error that Farhand raises, and its form on the wire.

Each class derives from `FarhandError` and from the built-in that NumPy users already catch.
"""

from __future__ import annotations

from farhand_protos.v1 import common_pb2


class FarhandError(Exception):
    """The base of all Farhand errors.

    Attributes:
        task: The full name of the task at fault, where there is one.
    """

    def __init__(self, message: str = "", *, task: str | None = None) -> None:
        Exception.__init__(self, message)
        self.task = task

    def __str__(self) -> str:
        return Exception.__str__(self)


class FetchWarning(UserWarning):
    """A function has brought large tensors to the client, which the program didn't ask for."""


class GatherWarning(UserWarning):
    """An op on a mesh has put the whole of a large tensor on one worker."""


class InvalidArgumentError(FarhandError, ValueError):
    """A shape, name or value that the call can't take."""


class InvalidTypeError(FarhandError, TypeError):
    """A dtype or Python type that the call can't take."""


class OutOfRangeError(FarhandError, IndexError):
    """An index outside the tensor, or one that makes no sense for it."""


class NumericOverflowError(FarhandError, OverflowError):
    """A Python number that doesn't fit the dtype that it meets."""


class DivisionByZeroError(FarhandError, ZeroDivisionError):
    """Weights that sum to zero. Division itself gives `inf` or `nan`, as in NumPy."""


class OutOfMemoryError(FarhandError, MemoryError):
    """A result that would take a worker past its memory limit."""


class LimitExceededError(FarhandError, ValueError):
    """A request past one of the stated limits."""


class NotFoundError(FarhandError, LookupError):
    """An op, key or variable that doesn't exist."""


class AlreadyExistsError(FarhandError, ValueError):
    """A key or name that is taken."""


class FailedPreconditionError(FarhandError, RuntimeError):
    """A call that the object's state rules out, such as an op in a closed session."""


class UnsupportedError(FarhandError, NotImplementedError):
    """A valid request that this op or device has no implementation for."""


class DeadlineExceededError(FarhandError, TimeoutError):
    """A wait that ran out of time."""


class CancelledError(FarhandError, RuntimeError):
    """Work that was cancelled before it finished."""


class AbortedError(FarhandError, RuntimeError):
    """Work that ended because another task failed or reported an error."""


class UnavailableError(FarhandError, ConnectionError):
    """An address that can't be reached, or can't be listened on."""


class WorkerLostError(UnavailableError):
    """A task died, restarted or was removed, and the tensors that it held are gone."""


class AuthenticationError(FarhandError, PermissionError):
    """A missing or refused token, or TLS settings that don't match."""


class FileError(FarhandError, OSError):
    """A file that can't be read or written, as when the disk is full or its server is down."""


class MissingFileError(FileError, FileNotFoundError):
    """A file that isn't there."""


class CorruptFileError(FileError, ValueError):
    """A file that is cut short, damaged, or not in the format that its name tells."""


class InternalError(FarhandError, RuntimeError):
    """A kernel or daemon failed in a way that no other class describes."""


_BY_NAME = {
    name: kind
    for name, kind in list(globals().items())
    if isinstance(kind, type) and issubclass(kind, FarhandError)
}

_BY_BUILTIN: list[tuple[type[Exception], type[FarhandError]]] = [
    (MemoryError, OutOfMemoryError),
    (OverflowError, NumericOverflowError),
    (IndexError, OutOfRangeError),
    (TypeError, InvalidTypeError),
    (ValueError, InvalidArgumentError),
    (NotImplementedError, UnsupportedError),
]


def register(kind: type[FarhandError], *, standing_for: type[Exception]) -> None:
    """Adds a class from another module. It stands for an error more specific than those above."""
    _BY_NAME[kind.__name__] = kind
    _BY_BUILTIN.insert(0, (standing_for, kind))


def kinds() -> list[str]:
    """Returns the names that `to_proto` can give."""
    return sorted(_BY_NAME)


def translate(error: Exception, context: str = "") -> FarhandError:
    """Returns a new Farhand error that the same `except` clauses catch, after `context: `."""
    prefix = f"{context}: " if context else ""
    if isinstance(error, FarhandError):
        return type(error)(f"{prefix}{error}", task=error.task)
    for builtin, kind in _BY_BUILTIN:
        if isinstance(error, builtin):
            return kind(f"{prefix}{error}")
    return InternalError(f"{prefix}{type(error).__name__}: {error}")


def to_proto(error: FarhandError) -> common_pb2.Error:
    kind = next(base for base in type(error).__mro__ if base in _BY_NAME.values())
    message = str(error).encode(errors="backslashreplace").decode()
    return common_pb2.Error(kind=kind.__name__, message=message, task=error.task or "")


def from_proto(error: common_pb2.Error) -> FarhandError:
    return _BY_NAME.get(error.kind, FarhandError)(error.message, task=error.task or None)
