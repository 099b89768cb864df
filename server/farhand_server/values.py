"""What a session's ids name: arrays, or the failures that stand in for them."""

from __future__ import annotations

from typing import Any

from numpy import ndarray

from farhand_core.errors import (
    CancelledError,
    CorruptFileError,
    InvalidArgumentError,
    NotFoundError,
    from_proto,
    to_proto,
    translate,
)
from farhand_core.transfer.wire import KIN
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.hardware.memory import Memory

_MESSAGE_LENGTH = 10_000  # so that a reply full of failures still fits in a message


class Failed(Exception):
    """The value of a tensor that could not be computed. Raising it passes it on to dependents."""

    # With these, a failed operand needs no check of its own: it just matches no plan.
    shape = dtype = None
    nbytes = 0

    def __init__(self, failure: pb.Failure) -> None:
        self.failure = failure

    @classmethod
    def because(cls, error: Exception, **where: Any) -> Failed:
        """Returns a new failure that arose at `where`, or else the one that `error` passes on."""
        if isinstance(error, Failed):
            return cls(error.failure)
        failure = pb.Failure(error=to_proto(translate(error)), **where)
        failure.origin %= KIN
        if len(failure.error.message) > _MESSAGE_LENGTH:
            failure.error.message = failure.error.message[:_MESSAGE_LENGTH] + "..."
        return cls(failure)


class Arriving:
    """The value of a tensor that another worker sends. Like a failure, it matches no plan.

    Attributes:
        outcome: Once it `is_done`, the array or an exception.
        is_cut_off: Whether that exception arose on the way, so that what was sent is not known.
    """

    __slots__ = ("id", "is_cut_off", "is_done", "outcome", "sender", "site")

    shape = dtype = None
    nbytes = 0

    def __init__(self, id: int, site: int, sender: str) -> None:
        self.id = id
        self.site = site
        self.sender = sender
        self.is_done = self.is_cut_off = False
        self.outcome: Any = None


class FailedInside(Exception):
    """The error of one of a function's ops, which is the one to name in the failure."""

    def __init__(self, error: Exception, op: str, site: int) -> None:
        self.error = error.with_traceback(None)  # its frames hold the op's operands
        self.op = op
        self.site = site


def unwrap(value: Any) -> Any:
    """Returns a value that is not a failure, and raises one that is."""
    if value is UNKNOWN:
        raise NotFoundError("an operand's id names no tensor of this session")
    if isinstance(value, Failed):
        raise Failed(value.failure)  # a new one, so that no traceback clings to the stored one
    return value


UNKNOWN = Failed(pb.Failure())


def arrived(failure: pb.Failure) -> Exception:
    """Returns a failure from a peer as one to inherit, unless it arose between the workers."""
    if failure.origin or failure.error.kind == CancelledError.__name__:
        return Failed(detached(failure))
    return from_proto(failure.error)


def for_peers(value: Any, memory: Memory) -> Any:
    """Returns an array that is ready to read, or else the failure to tell peers of."""
    if value is UNKNOWN or not isinstance(value, ndarray | Failed):
        return Failed.because(InvalidArgumentError("its id names no tensor on the CPU"))
    try:
        memory.load(value)
    except CorruptFileError as error:
        return Failed.because(error)
    return value


def detached(failure: pb.Failure) -> pb.Failure:
    """Returns a copy that doesn't keep the message around it in memory."""
    return pb.Failure.FromString(failure.SerializeToString())
