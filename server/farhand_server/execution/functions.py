"""Functions on a worker: what they run within, and how a failure inside one is told."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from farhand_core.graphs import encoding
from farhand_core.graphs.ir import Node
from farhand_core.graphs.program import function_op
from farhand_core.ops.base.registry import OpDef
from farhand_server.hardware.memory import Memory
from farhand_server.values import Failed, FailedInside


def load(definition: bytes, memory: Memory, check_cancelled: Callable[[], None]) -> OpDef:
    """Returns the op for an encoded function. Raises if that is not valid."""
    return function_op(encoding.decode(definition), _Host(memory, check_cancelled))


@dataclass(frozen=True)
class _Host:
    ledger: Memory
    check_cancelled: Callable[[], None]

    def blame(self, error: Exception, node: Node) -> Exception:
        if isinstance(error, Failed | FailedInside):
            return error
        return FailedInside(error, node.op, node.site)
