"""Calling the rules of a collective, which serve all of its ranks at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from farhand._autodiff.rules import moved, pullbacks, zeros
from farhand._base import late
from farhand._runtime.device import TensorHandle
from farhand._runtime.recorder import Backward
from farhand._tensor.tensor import Tensor
from farhand_core.ops.base.registry import Attrs
from farhand_core.ops.collectives import GroupOp


def backward(op: GroupOp, ranks: Sequence[TensorHandle], attrs: Attrs) -> Backward:
    pullback = pullbacks(op, 1)[0]
    assert pullback is not None
    needs_values = pullback.reads and attrs["op"] not in ("sum", "mean")
    operands = [Tensor(rank) if needs_values else rank.spec for rank in ranks]
    devices = [rank.device for rank in ranks]

    def pull(gradients: Sequence[Tensor], positions: Sequence[int]) -> list[Tensor]:
        found = pullback.rule(
            late.xp, list(map(moved, gradients, devices)), None, operands, **attrs
        )
        return [found[position] for position in positions]

    return pull


def push(op: GroupOp, ranks: Sequence[Any], attrs: Attrs, tangents: Sequence[Any]) -> list[Tensor]:
    assert op.jvp is not None
    filled = [
        zeros(rank.spec, rank.device) if tangent is None else moved(Tensor(tangent), rank.device)
        for rank, tangent in zip(ranks, tangents, strict=True)
    ]
    return list(op.jvp(late.xp, filled, None, list(map(Tensor, ranks)), **attrs))
