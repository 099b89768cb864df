"""Running a Python function on the shards of tensors."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable
from typing import Any

import cloudpickle

from farhand._array.creation import asarray
from farhand._base.conversion import Ints, to_int, to_ints
from farhand._runtime.tracing import current_trace
from farhand._tensor.operation import apply_op
from farhand._tensor.tensor import Tensor
from farhand_core.dtypes import as_dtype
from farhand_core.errors import (
    FarhandError,
    InvalidArgumentError,
    InvalidTypeError,
    LimitExceededError,
    UnsupportedError,
)
from farhand_core.limits import MAX_ATTRIBUTE_BYTES
from farhand_core.ops import blocks

_MAX_CODE_BYTES = MAX_ATTRIBUTE_BYTES // 2


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Tensor):  # which pickling would download
            raise InvalidTypeError(
                "map_blocks: the function refers to a tensor. Pass that as an operand, "
                "or let it refer to the tensor's .numpy()"
            )
        return super().reducer_override(obj)


def map_blocks(
    f: Callable[..., Any],
    /,
    *tensors: Any,
    overlap: int = 0,
    dtype: Any = None,
    shape: Ints | None = None,
) -> Tensor:
    """Calls `f` on blocks of rows of the tensors, where those are, and joins what it returns.

    `f` takes a read-only NumPy array for each tensor, and returns an array with as many rows. It
    is sent with cloudpickle, so a worker needs `--allow-code`. Off a mesh there is one block.

    Args:
        overlap: How many more rows a block has on each side, where the tensors have them.
            Those rows of `f`'s result are dropped.
        dtype: The result's. By default, that of the first tensor.
        shape: Likewise. It has the same number of rows.
    """
    if current_trace() is not None:
        raise UnsupportedError(
            "map_blocks can't be part of a traced function, which holds no code. Call it outside"
        )
    if not callable(f) or not tensors:
        raise InvalidTypeError("map_blocks takes a function, and then one tensor or more")
    if (overlap := to_int(overlap, "overlap")) < 0:
        raise InvalidArgumentError(f"map_blocks: overlap is 0 or more, not {overlap}")
    operands = list(map(asarray, tensors))
    first = operands[0]
    sizes = first.shape if shape is None else to_ints(shape, "a size")
    if sizes[:1] != first.shape[:1]:
        raise InvalidArgumentError(f"map_blocks: {sizes} doesn't have the rows of {first.shape}")
    with blocks.own_code():
        result: Tensor = apply_op(
            blocks.MAP_BLOCKS.name,
            *operands,
            code=_pickled(f),
            python=blocks.PYTHON,
            shape=sizes,
            dtype=first.dtype if dtype is None else as_dtype(dtype),
            skip=0,
            overlap=overlap,
        )
    return result


def _pickled(f: Callable[..., Any]) -> str:
    file = io.BytesIO()
    try:
        _Pickler(file).dump(f)
    except FarhandError:
        raise
    except Exception as error:
        raise InvalidTypeError(f"map_blocks: the function can't be pickled: {error}") from error
    if file.tell() > _MAX_CODE_BYTES:
        raise LimitExceededError(
            f"map_blocks: the function and what it refers to take {file.tell():,} bytes, and may "
            f"take {_MAX_CODE_BYTES:,}. Pass large arrays as operands, or let it load them"
        )
    return base64.b64encode(file.getvalue()).decode()
