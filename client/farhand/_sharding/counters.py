"""Working out a traced function's counters and flags here, so as not to wait for the workers'.

Only whole numbers are sure to come out the same in both places. `None` stands for any other value.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from farhand_core.dtypes import Array
from farhand_core.graphs import ir
from farhand_core.graphs.ir import Graph, Node, Value
from farhand_core.ops.base.cells import UNLIMITED
from farhand_core.ops.base.plan import Plan
from farhand_core.ops.base.quiet import quietly
from farhand_core.ops.base.registry import Attrs, OpDef, lookup
from farhand_core.specs import TensorSpec, actual_spec

_MAX_SIZE = 4096


def is_counter(spec: TensorSpec) -> bool:
    return spec.dtype.kind in "biu" and spec.size <= _MAX_SIZE


def worked_out(
    op: OpDef, operands: list[Any], attrs: Attrs, results: Sequence[TensorSpec]
) -> list[Array]:
    """Returns an op's results, or none."""
    if all(map(is_counter, results)) and not op.effects and all(x is not None for x in operands):
        with contextlib.suppress(Exception):  # the workers will say
            plan = Plan(op, list(map(actual_spec, operands)), attrs, np, UNLIMITED)
            return list(map(np.asarray, quietly(plan.run, operands)))
    return []


def foreseen(loop: Node, operands: list[Any]) -> Iterator[bool]:
    """Yields what a loop's condition gives each time, for as long as counters alone decide."""
    condition, step = loop.bodies
    for number in itertools.count():
        (goes_on,) = _followed(condition, [number, *operands])
        if goes_on is None:
            return
        yield bool(goes_on)
        operands[: len(step.outputs)] = _followed(step, [number, *operands])


def _followed(graph: Graph, given: list[Any]) -> list[Any]:
    known = dict(zip(graph.parameters, given, strict=True))
    for node in graph.nodes:
        arrays: Sequence[Any] = [node.constant]
        if node.op not in ir.STRUCTURAL:
            inputs = [known.get(x) if isinstance(x, Value) else x for x in node.inputs]
            arrays = worked_out(lookup(node.op), inputs, node.attrs, [x.spec for x in node.results])
        known.update(zip(node.results, arrays, strict=False))
    return list(map(known.get, graph.outputs))
