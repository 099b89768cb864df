"""Functions that take an instruction's operands from the words of a batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from farhand_core.transfer import wire
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.values import UNKNOWN

Signature: TypeAlias = tuple[Any, ...]
"""The shape and dtype of each operand that is a tensor."""

Reader: TypeAlias = Callable[[Iterator[int], dict[int, Any]], tuple[list[Any], Signature]]
"""Takes the words and the session's values. Returns the operands and their signature."""

_MAX_SPELLED = 16
_NAMES = {
    "UNKNOWN": UNKNOWN,
    "scalar": wire.SCALAR_READERS,
    "wide": wire.read_wide_int,
    "bits": wire.WORD.pack,
    "doubles": wire.DOUBLE.unpack,
}
_SPELLINGS: dict[int, str] = {
    **{kind: f"scalar[{kind}](words)" for kind in wire.SCALAR_READERS},
    pb.OPERAND_KIND_INT: f"n if (n := next(words)) != {wire.WIDE} else wide(words)",
    pb.OPERAND_KIND_FLOAT: "doubles(bits(next(words)))[0]",
    pb.OPERAND_KIND_TENSOR: "(x{} := values.get(next(words), UNKNOWN))",
}


def reader(kinds: tuple[int, ...]) -> Reader:
    return _spelled_out(kinds) if len(kinds) <= _MAX_SPELLED else _looping(kinds)


@functools.lru_cache(maxsize=1024)
def _spelled_out(kinds: tuple[int, ...]) -> Reader:
    """A loop would take longer than a small kernel. The source has only `_SPELLINGS` in it."""
    operands = ", ".join(_SPELLINGS[kind].format(at) for at, kind in enumerate(kinds))
    tensors = [at for at, kind in enumerate(kinds) if kind == pb.OPERAND_KIND_TENSOR]
    signature = "".join(f"x{at}.shape, x{at}.dtype, " for at in tensors)
    read: Reader = eval(f"lambda words, values: ([{operands}], ({signature}))", _NAMES)
    return read


def _looping(kinds: tuple[int, ...]) -> Reader:
    scalar_readers = list(map(wire.SCALAR_READERS.get, kinds))

    def read(words: Iterator[int], values: dict[int, Any]) -> tuple[list[Any], Signature]:
        operands = []
        signature: list[Any] = []
        for read_scalar in scalar_readers:
            if read_scalar is None:
                x = values.get(next(words), UNKNOWN)
                signature += (x.shape, x.dtype)
                operands.append(x)
            else:
                operands.append(read_scalar(words))
        return operands, tuple(signature)

    return read
