"""Scalars, attributes and small tensors, to and from the worker protocol.

Here and wherever every op or read passes, a repeated field is sliced before it is iterated over.
Protobuf ends an iteration by raising an error, which takes longer than copying a short field.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from farhand_core import dtypes
from farhand_core.dtypes import Array
from farhand_core.errors import (
    CancelledError,
    InvalidArgumentError,
    NumericOverflowError,
    WorkerLostError,
)
from farhand_core.specs import TensorSpec
from farhand_protos.v1 import worker_pb2 as pb

COMMAND = 0
"""The word that stands before a command's index in `Batch.code`, or a replacement's negated id."""

KIN = 1 << 44
"""Ids that differ by a multiple of this are of one op, such as the tiles of its result on a mesh.

A failure names such an op by the lowest, so it is one piece of news wherever it arose.
"""

MAX_KIN = (1 << 63) // KIN - 1

INLINE_BYTES = 256 << 10
"""Tensors up to this size ride in a batch or a reply. Larger ones get a call of their own."""

WIDE = -(1 << 63)
"""The word that stands before an int of several words."""

WORD = struct.Struct("<q")
DOUBLE = struct.Struct("<d")


def topic(failure: pb.Failure) -> str:
    """Returns what failures have in common if they are one piece of news to their client.

    Those inherited from one op do, as do those from one task's loss, and all cancellations.
    """
    error = failure.error
    if error.kind in (WorkerLostError.__name__, CancelledError.__name__):
        return error.kind + error.task
    return str(failure.origin)


def _int_words(value: int) -> Sequence[int]:
    if WIDE < value < -WIDE:
        return (value,)
    count = value.bit_length() // 64 + 1
    limbs = struct.unpack(f"<{count}q", value.to_bytes(8 * count, "little", signed=True))
    return (WIDE, count, *limbs)


def _read_int(words: Iterator[int]) -> int:
    word = next(words)
    return word if word != WIDE else read_wide_int(words)


def read_wide_int(words: Iterator[int]) -> int:
    """Reads what follows `WIDE`."""
    count = next(words)
    if count < 1:
        raise InvalidArgumentError(f"a wide int has 1 word or more, not {count}")
    limbs = struct.pack(f"<{count}q", *itertools.islice(words, count))
    return int.from_bytes(limbs, "little", signed=True)


def _float_words(value: float) -> tuple[int, ...]:
    return WORD.unpack(DOUBLE.pack(value))


def _read_float(words: Iterator[int]) -> float:
    value: float = DOUBLE.unpack(WORD.pack(next(words)))[0]
    return value


SCALAR_WRITERS: dict[type, Callable[[Any], Sequence[int]]] = {
    bool: lambda value: (int(value),),
    int: _int_words,
    float: _float_words,
    complex: lambda value: _float_words(value.real) + _float_words(value.imag),
}

SCALAR_READERS: dict[int, Callable[[Iterator[int]], Any]] = {
    pb.OPERAND_KIND_BOOL: lambda words: bool(next(words)),
    pb.OPERAND_KIND_INT: _read_int,
    pb.OPERAND_KIND_FLOAT: _read_float,
    pb.OPERAND_KIND_COMPLEX: lambda words: complex(_read_float(words), _read_float(words)),
}

OPERAND_KINDS: dict[type | None, pb.OperandKind.ValueType] = {
    None: pb.OPERAND_KIND_TENSOR,
    bool: pb.OPERAND_KIND_BOOL,
    int: pb.OPERAND_KIND_INT,
    float: pb.OPERAND_KIND_FLOAT,
    complex: pb.OPERAND_KIND_COMPLEX,
}
"""By `TensorSpec.weak`."""


def encode_attribute(value: Any) -> pb.Attribute:
    match value:
        case None:
            return pb.Attribute()
        case bool() | np.bool_():
            return pb.Attribute(boolean=bool(value))
        case int() | np.integer():
            if not WIDE <= value < -WIDE:
                raise NumericOverflowError(f"the attribute {value} doesn't fit in 64 bits")
            return pb.Attribute(integer=int(value))
        case float() | np.floating():
            return pb.Attribute(real=float(value))
        case str():
            return pb.Attribute(text=value)
        case tuple():
            return pb.Attribute(tuple=pb.Attribute.Tuple(items=map(encode_attribute, value)))
    return pb.Attribute(dtype=dtypes.name_of(dtypes.as_dtype(value)))


def decode_attribute(attribute: pb.Attribute) -> Any:
    match kind := attribute.WhichOneof("kind"):
        case None:
            return None
        case "dtype":
            return dtypes.from_name(attribute.dtype)
        case "tuple":
            return tuple(map(decode_attribute, attribute.tuple.items))
    return getattr(attribute, kind)


def encode_spec(like: TensorSpec | Array) -> pb.TensorData:
    return pb.TensorData(dtype=dtypes.name_of(like.dtype), shape=like.shape)


def decode_spec(tensor: pb.TensorData) -> TensorSpec:
    return TensorSpec(tensor.shape, dtypes.from_name(tensor.dtype))


def encode_array(array: Array, make: Callable[..., pb.TensorData] = pb.TensorData) -> pb.TensorData:
    """With a repeated field's `add` as `make`, the message is made in place and not copied."""
    return make(dtype=dtypes.name_of(array.dtype), shape=array.shape, data=array.tobytes())


def decode_array(tensor: pb.TensorData) -> Array:
    """Returns a writable array that owns its memory."""
    dtype, shape, data = dtypes.from_name(tensor.dtype), tuple(tensor.shape[:]), tensor.data
    try:
        array: Array = np.ndarray(shape, dtype, data)
        if array.nbytes == len(data) and array.shape == shape:
            return array.copy()
    except (TypeError, ValueError):
        pass
    raise InvalidArgumentError(f"{len(data)} bytes don't make {dtype} of shape {shape}")
