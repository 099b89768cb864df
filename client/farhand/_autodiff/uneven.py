"""Derivatives on a parallel device whose components differ in shape.

A derivative rule needs sizes, which such a tensor has only one component at a time. So the rule
runs on each component, and its results are packed again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from farhand._autodiff.rules import (
    MISSING,
    as_gradient,
    as_tangent,
    moved,
    no_rule_error,
    pullbacks,
)
from farhand._base import late
from farhand._runtime import scope
from farhand._runtime.device import Operand, TensorHandle
from farhand._runtime.recorder import Backward
from farhand._tensor.tensor import Tensor
from farhand_core.ops.base.registry import RESULT, Attrs, OpDef
from farhand_core.ops.collectives import CollectiveOp


def is_uneven(operands: Sequence[Operand], results: Sequence[TensorHandle]) -> bool:
    handles = [x for x in (*operands, *results) if isinstance(x, TensorHandle)]
    is_parallel = hasattr(results[0].device, "components")
    return is_parallel and not all(handle.spec.known for handle in handles)


def backward(op: OpDef, operands: Sequence[Operand], attrs: Attrs, result: Any) -> Backward:
    """`result` is the op's handle, or its tuple of them."""
    several = type(result) is tuple
    results = result if several else (result,)
    parallel: Any = results[0].device
    rules = pullbacks(op, len(operands))

    def shares(x: Operand, is_read: bool) -> Sequence[Any]:
        """Returns what a rule gets for `x` on each component."""
        if not isinstance(x, TensorHandle):
            return [x] * len(parallel.components)
        if x.device is not parallel:
            return [moved(Tensor(x), d) if is_read else x.spec for d in parallel.components]
        packed: Any = x
        return packed.device.unpack(Tensor(x)) if is_read else [h.spec for h in packed._handles]

    def gradient(position: int, seeds: Sequence[Tensor]) -> Tensor | None:
        pullback = rules[position]
        if pullback is MISSING:
            raise no_rule_error(op.name)
        if pullback is None:
            return None
        if isinstance(op, CollectiveOp):  # its rule takes all the ranks at once
            (seed,), (x,) = seeds, operands
            ranks = [list(shares(seed.handle, True)), None, list(shares(x, 0 in pullback.reads))]
            together: Tensor = parallel.pack(pullback.rule(late.xp, *ranks, **attrs))
            return together
        columns = zip(
            parallel.components,
            shares(operands[position], False),
            zip(*(shares(seed.handle, True) for seed in seeds), strict=True),
            zip(*(shares(y, RESULT in pullback.reads) for y in results), strict=True),
            zip(*(shares(x, i in pullback.reads) for i, x in enumerate(operands)), strict=True),
            strict=True,
        )
        parts = []
        for device, spec, g, out, arguments in columns:
            with scope.device(device):
                given = (g, out) if several else (g[0], out[0])
                part = pullback.rule(late.xp, *given, *arguments, **attrs)
                if part is None:
                    return None
                parts.append(as_gradient(op.name, part, spec))
        packed: Tensor = parallel.pack(parts)
        return packed

    return lambda seeds, positions: [gradient(position, seeds) for position in positions]


def push(
    push_one: Callable[..., Sequence[Tensor | None]],
    op: OpDef,
    operands: Sequence[Operand],
    attrs: Attrs,
    result: Any,
    tangents: Sequence[TensorHandle | None],
) -> list[Tensor | None]:
    """Returns the tangent of each result. `push_one` does that for an op on one component."""
    several = type(result) is tuple
    results = result if several else (result,)
    parallel: Any = results[0].device

    def by_component(values: Sequence[Any]) -> list[tuple[Any, ...]]:
        shares = [
            [part.handle for part in parallel.unpack(Tensor(x))]
            if isinstance(x, TensorHandle) and x.device == parallel
            else [x] * len(parallel.components)
            for x in values
        ]
        return list(zip(*shares, strict=True))

    rows = []
    for device, own, out, directions in zip(
        parallel.components, *map(by_component, (operands, results, tangents)), strict=True
    ):
        with scope.device(device):
            pushed = push_one(op, list(own), attrs, out if several else out[0], directions)
            rows.append(
                [
                    None if t is None else Tensor(as_tangent(op.name, t, y.spec))
                    for t, y in zip(pushed, out, strict=True)
                ]
            )
    return [None if parts[0] is None else parallel.pack(parts) for parts in zip(*rows, strict=True)]
