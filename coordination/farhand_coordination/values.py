"""What keys and values may be. The agent checks before it sends, and the coordinator again."""

from __future__ import annotations

import numbers
import reprlib

from farhand_coordination.limits import MAX_KEY_BYTES, MAX_VALUE_BYTES
from farhand_core import errors
from farhand_protos.v1 import coordination_pb2 as pb

Value = bytes | str | int


def check_name(name: str, what: str) -> str:
    """Returns `name` if it is text of a length that a key or a barrier may have."""
    if not isinstance(name, str):
        raise errors.InvalidTypeError(f"a {what} is a string, not {reprlib.repr(name)}")
    if not name:
        raise errors.InvalidArgumentError(f"a {what} can't be empty")
    size = len(_encoded(name, what))
    if size > MAX_KEY_BYTES:
        raise errors.LimitExceededError(
            f"the {what} {reprlib.repr(name)} has {size} bytes; the limit is {MAX_KEY_BYTES}"
        )
    return name


def check_prefix(prefix: str) -> str:
    """Returns `prefix` without empty segments. The empty prefix stands for all keys."""
    return "/".join(filter(None, check_name(prefix, "key").split("/"))) if prefix != "" else ""


def check_key(key: str) -> str:
    """Returns `key` without empty segments: `//a//b/` is `a/b`."""
    if path := check_prefix(key):
        return path
    raise errors.InvalidArgumentError(f"{key!r} is not a key; write a path like 'run/step'")


def check_integer(number: int, what: str) -> int:
    if isinstance(number, bool) or not isinstance(number, numbers.Integral):
        raise errors.InvalidTypeError(f"{what} is an integer, not {reprlib.repr(number)}")
    if not -(2**63) <= int(number) < 2**63:
        raise errors.NumericOverflowError(f"{what} doesn't fit in 64 bits")
    return int(number)


def check_size(key: str, value: pb.KeyValue) -> None:
    content = from_proto(value)
    size = 0 if isinstance(content, int) else len(value.data or value.text.encode())
    if size > MAX_VALUE_BYTES:
        raise errors.LimitExceededError(
            f"the value for {key!r} has {size} bytes; the limit is {MAX_VALUE_BYTES}"
        )


def to_proto(value: Value) -> pb.KeyValue:
    if isinstance(value, bytes | bytearray | memoryview):
        return pb.KeyValue(data=bytes(value))
    if isinstance(value, str):
        _encoded(value, "value")
        return pb.KeyValue(text=value)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return pb.KeyValue(integer=check_integer(value, "the value"))
    raise errors.InvalidTypeError(
        f"a value is bytes, a string or an integer, not {type(value).__name__}"
    )


def from_proto(value: pb.KeyValue) -> Value:
    content: Value = getattr(value, value.WhichOneof("kind") or "data")
    return content


def _encoded(text: str, what: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise errors.InvalidArgumentError(
            f"the {what} {reprlib.repr(text)} is not valid Unicode: {error.reason}"
        ) from None
