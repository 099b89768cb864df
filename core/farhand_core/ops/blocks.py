"""The one op that runs a client's code, and who may run it."""

from __future__ import annotations

import base64
import contextlib
import contextvars
import functools
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from farhand_core.dtypes import DType
from farhand_core.errors import FailedPreconditionError, InvalidArgumentError, InvalidTypeError
from farhand_core.ops.base.copying import on_host
from farhand_core.ops.base.labels import Unlabelled
from farhand_core.ops.base.operands import check_tensor
from farhand_core.ops.base.registry import Effects, Namespace, define
from farhand_core.plugins import run_foreign
from farhand_core.specs import TensorSpec

PYTHON = "{}.{}".format(*sys.version_info)

is_code_allowed = False
"""Only a worker's `--allow-code` sets this."""

_is_own = contextvars.ContextVar("farhand_own_code", default=False)


@contextlib.contextmanager
def own_code() -> Iterator[None]:
    """Lets this thread run in this process the code that it has just been given by its user."""
    token = _is_own.set(True)
    try:
        yield
    finally:
        _is_own.reset(token)


def _infer(
    *blocks: TensorSpec,
    code: str,
    python: str,
    shape: tuple[int, ...],
    dtype: DType,
    skip: int,
    overlap: int,
) -> TensorSpec:
    for block in blocks:
        check_tensor(block)
    rows = {block.shape[:1] for block in blocks}
    if len(rows) != 1 or rows == {()}:
        shapes = ", ".join([str(block.shape) for block in blocks]) or "none"
        raise InvalidArgumentError(f"it needs tensors with as many rows each, but got {shapes}")
    if not shape or not 0 <= skip <= blocks[0].shape[0] - shape[0]:
        raise InvalidArgumentError(f"the rows of {blocks[0].shape} can't give the shape {shape}")
    return TensorSpec(shape, dtype)


@functools.lru_cache(maxsize=32)  # so that Numba compiles a function once
def _function(code: str) -> Callable[..., Any]:
    function: Callable[..., Any] = pickle.loads(base64.b64decode(code))
    return function


def _kernel(
    xp: Namespace,
    *blocks: Any,
    code: str,
    python: str,
    shape: tuple[int, ...],
    dtype: DType,
    skip: int,
    overlap: int,
) -> Any:
    if not is_code_allowed and not _is_own.get():
        raise FailedPreconditionError(
            "this worker runs no code of a client's. Start it with --allow-code, "
            "or use LocalCluster(allow_code=True)"
        )
    if python != PYTHON:
        raise FailedPreconditionError(
            f"a function from Python {python} can't run on this worker, which has {PYTHON}"
        )
    arrays = [on_host(x).view() for x in blocks]
    for array in arrays:
        array.flags.writeable = False  # other tensors share its memory
    result = run_foreign(run_foreign(_function, code), *arrays)
    if result is None or isinstance(result, np.ma.MaskedArray):
        raise InvalidTypeError("the function has to return an array, without a mask")
    result, expected = np.asarray(result), (len(arrays[0]), *shape[1:])
    if result.shape != expected:
        raise InvalidArgumentError(
            f"the function returned the shape {result.shape} where the block needs {expected}. "
            "It has to keep the rows, and shape= declares other sizes for the rest"
        )
    if not np.can_cast(result.dtype, dtype):
        raise InvalidTypeError(
            f"the function returned {result.dtype}, which {dtype} can't hold. "
            f"Pass dtype={result.dtype.name!r}, or convert it in the function"
        )
    # A copy, since the function may keep what it returned.
    return xp.array(result[skip : skip + shape[0]], dtype, order="C")


MAP_BLOCKS = define(
    name="map_blocks",
    infer=_infer,
    axes=Unlabelled("a block needs rows of its neighbours"),
    kernel=_kernel,
    scratch=lambda operands, results, **_: results[0].nbytes,
    effects=Effects.CUSTOM,
)
"""Calls a pickled function, and keeps the rows of its result from `skip` on. A mesh runs it for
each tile, with `overlap` more rows on either side."""
