"""Derivatives on a composite device whose members' shares differ in shape.

A derivative rule needs sizes, which such a tensor has only one member at a time. So the rule
runs on each member, and its results are joined again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from farhand._autodiff import rules
from farhand._base import late
from farhand._runtime import scope
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.recorder import Backward
from farhand._tensor.tensor import Tensor
from farhand_core.ops.base.registry import RESULT, Attrs, OpDef
from farhand_core.ops.collectives import CollectiveOp


def backward(op: OpDef, operands: Sequence[Operand], attrs: Attrs, result: Any) -> Backward:
    """`result` is the op's handle, or its tuple of them."""
    several = type(result) is tuple
    results = result if several else (result,)
    whole: Device = results[0].device
    pullbacks = rules.pullbacks(op, len(operands))

    def shares(x: Operand, is_read: bool) -> Sequence[Any]:
        """Returns what a rule gets for `x` on each member."""
        if not isinstance(x, TensorHandle):
            return [x] * len(whole._members())
        if x.device is not whole:
            return [rules.moved(Tensor(x), d) if is_read else x.spec for d in whole._members()]
        return x.device._split(Tensor(x)) if is_read else x._member_specs()

    def gradient(position: int, seeds: Sequence[Tensor]) -> Tensor | None:
        pullback = pullbacks[position]
        if pullback is rules.MISSING:
            raise rules.no_rule_error(op.name)
        if pullback is None:
            return None
        if isinstance(op, CollectiveOp):  # its rule takes all the ranks at once
            (seed,), (x,) = seeds, operands
            ranks = [list(shares(seed.handle, True)), None, list(shares(x, 0 in pullback.reads))]
            together: Tensor = whole._join(pullback.rule(late.xp, *ranks, **attrs))
            return together
        columns = zip(
            whole._members(),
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
                parts.append(rules.as_gradient(op.name, part, spec))
        return whole._join(parts)

    return lambda seeds, positions: [gradient(position, seeds) for position in positions]


def push(
    push_one: Callable[..., Sequence[Tensor | None]],
    op: OpDef,
    operands: Sequence[Operand],
    attrs: Attrs,
    result: Any,
    tangents: Sequence[TensorHandle | None],
) -> list[Tensor | None]:
    """Returns the tangent of each result. `push_one` does that for an op on one member."""
    several = type(result) is tuple
    results = result if several else (result,)
    whole: Device = results[0].device

    def by_member(values: Sequence[Any]) -> list[tuple[Any, ...]]:
        shares = [
            [part.handle for part in whole._split(Tensor(x))]
            if isinstance(x, TensorHandle) and x.device == whole
            else [x] * len(whole._members())
            for x in values
        ]
        return list(zip(*shares, strict=True))

    rows = []
    for device, own, out, directions in zip(
        whole._members(), *map(by_member, (operands, results, tangents)), strict=True
    ):
        with scope.device(device):
            pushed = push_one(op, list(own), attrs, out if several else out[0], directions)
            rows.append(
                [
                    None if t is None else Tensor(rules.as_tangent(op.name, t, y.spec))
                    for t, y in zip(pushed, out, strict=True)
                ]
            )
    return [None if parts[0] is None else whole._join(parts) for parts in zip(*rows, strict=True)]
