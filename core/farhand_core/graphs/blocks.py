"""The kernel of a fused node: a chain of elementwise ops, run a cache-sized block at a time.

Op by op, each intermediate result goes out to memory and back. Here they stay in a few small
buffers, so memory sees each operand and the result just once.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from farhand_core.dtypes import Array, DType
from farhand_core.graphs.ir import Graph, Node, Value, spec_of
from farhand_core.ops.base import threads
from farhand_core.ops.base.broadcasting import ElementwiseOp, Loop
from farhand_core.ops.base.registry import Namespace, lookup

BLOCK_BYTES = 256 << 10
"""Of the widest value. Much smaller, and threads spend their time handing the GIL around."""

_BLOCKS_PER_TASK = 16


class _Step(NamedTuple):
    loop: Loop
    inputs: list[int]
    result: int
    node: Node


class BlockedKernel:
    """Numbers its registers: the operands, the result, then Python numbers and buffers."""

    def __init__(
        self, body: Graph, xp: Namespace, blame: Callable[[Exception, Node], Exception]
    ) -> None:
        (output,) = body.outputs
        self.nbytes = output.spec.nbytes
        self._xp = xp
        self._blame = blame
        self._spec = output.spec
        self._block = BLOCK_BYTES // max(value.spec.dtype.itemsize for value in body.values())
        self._extras: list[Any] = []
        self._steps: list[_Step] = []
        registers = {value: index for index, value in enumerate((*body.parameters, output))}
        first_extra = len(registers)
        last_use = {value: node for node in body.nodes for value in node.values}
        free: dict[DType, list[int]] = {}

        def add(extra: Any) -> int:
            self._extras.append(extra)
            return first_extra + len(self._extras) - 1

        for node in body.nodes:
            loop = cast(ElementwiseOp, lookup(node.op)).loop(xp, *map(spec_of, node.inputs))
            inputs = [registers[x] if isinstance(x, Value) else add(x) for x in node.inputs]
            ended = [x for x in set(node.values) if last_use[x] is node]
            ended = [x for x in ended if registers[x] >= first_extra]
            # Any loop but a ufunc may read an operand after it has begun to write.
            if isinstance(loop, np.ufunc):
                while ended:
                    free.setdefault(ended[-1].spec.dtype, []).append(registers[ended.pop()])
            (result,) = node.results
            if result is not output:
                spare = free.get(result.spec.dtype)
                registers[result] = spare.pop() if spare else add(result.spec.dtype)
            for value in ended:
                free.setdefault(value.spec.dtype, []).append(registers[value])
            self._steps.append(_Step(loop, inputs, registers[result], node))

    def run(self, operands: list[Any]) -> Array:
        xp, shape = self._xp, self._spec.shape
        result: Array = xp.empty(shape, self._spec.dtype)
        arrays = [*operands, result]
        if xp is not np or result.size <= self._block:
            self._evaluate([*arrays, *self._buffers(shape)])
            return result
        if all(np.ndim(x) == 0 or (x.shape == shape and x.flags.c_contiguous) for x in arrays):
            arrays = [x.reshape(-1) if np.ndim(x) else x for x in arrays]
        else:
            arrays[:-1] = [np.broadcast_to(x, shape) if np.ndim(x) else x for x in operands]
        keys = _blocks(arrays[-1].shape, self._block)
        tasks = [slice(i, i + _BLOCKS_PER_TASK) for i in range(0, len(keys), _BLOCKS_PER_TASK)]
        threads.share_out(lambda task: self._run_blocks(arrays, keys[task]), tasks)
        return result

    def _run_blocks(self, arrays: list[Any], keys: Sequence[tuple[Any, ...]]) -> None:
        is_cut = [np.ndim(x) > 0 for x in arrays]
        shape, buffers = None, []
        for key in keys:
            parts = [x[key] if cut else x for x, cut in zip(arrays, is_cut, strict=True)]
            if parts[-1].shape != shape:
                shape = parts[-1].shape
                buffers = self._buffers(shape)
            self._evaluate(parts + buffers)

    def _buffers(self, shape: tuple[int, ...]) -> list[Any]:
        return [self._xp.empty(shape, x) if isinstance(x, np.dtype) else x for x in self._extras]

    def _evaluate(self, registers: list[Any]) -> None:
        for loop, inputs, result, node in self._steps:
            try:
                loop(*[registers[index] for index in inputs], out=registers[result])
            except Exception as error:
                raise self._blame(error, node) from None


def _blocks(shape: tuple[int, ...], size: int) -> list[tuple[Any, ...]]:
    """Returns keys that cut a C-contiguous array into runs of at most `size` elements."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= size)
    step = size // math.prod(shape[axis + 1 :])
    cuts = [slice(start, start + step) for start in range(0, shape[axis], step)]
    return list(itertools.product(*map(range, shape[:axis]), cuts))
