"""An op as a session has defined it, and how its instructions are read and run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from farhand_core import wire
from farhand_core.dtypes import Array
from farhand_core.errors import InvalidArgumentError, LimitExceededError
from farhand_core.limits import MAX_OPERANDS
from farhand_core.ops.plan import Plan
from farhand_core.ops.registry import OpDef, lookup
from farhand_core.specs import SCALAR_SPECS, TensorSpec
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.devices import Device
from farhand_server.values import UNKNOWN, unwrap

_MAX_PLANS = 256
_RESERVE_ABOVE = 64 << 10  # a smaller result is checked against the limit once it exists


class Template:
    """The op and its attributes are looked at only when it runs, so a bad one fails as a value."""

    __slots__ = (
        "_check_cancelled",
        "_define",
        "_donate",
        "_plans",
        "_readers",
        "device",
        "name",
        "result_count",
    )

    def __init__(
        self, define: pb.Define, device: Device, check_cancelled: Callable[[], None]
    ) -> None:
        if len(define.operands) > MAX_OPERANDS or define.results > MAX_OPERANDS:
            raise LimitExceededError(f"an op has at most {MAX_OPERANDS} operands or results")
        if not set(define.operands) <= {pb.OPERAND_KIND_TENSOR, *wire.SCALAR_READERS}:
            raise InvalidArgumentError(f"template {define.id} has an unknown kind of operand")
        self.name = define.op
        self.device = device
        self.result_count = define.results
        self._define = pb.Define()
        self._define.CopyFrom(define)  # or it would keep its whole batch in memory
        self._donate = define.donate
        self._check_cancelled = check_cancelled
        self._readers = [wire.SCALAR_READERS.get(kind) for kind in define.operands]
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def read(
        self, words: Iterator[int], values: dict[int, Any]
    ) -> tuple[list[Any], tuple[Any, ...]]:
        """Takes one instruction's operands from `words`. Returns them and their signature."""
        operands = []
        signature: list[Any] = []
        for read_scalar in self._readers:
            if read_scalar is None:
                value = values.get(next(words), UNKNOWN)
                signature += (value.shape, value.dtype)
                operands.append(value)
            else:
                operands.append(read_scalar(words))
        return operands, tuple(signature)

    def run(
        self, operands: list[Any], signature: tuple[Any, ...], is_spent: Callable[[Any], bool]
    ) -> Sequence[Array]:
        """Runs the op. `is_spent` tells whether an operand is about to be released."""
        plan = self._plans.get(signature) or self._plan(operands, signature)
        if self._donate and plan.can_overwrite(operands):
            return plan.run(operands, True)
        if plan.nbytes <= _RESERVE_ABOVE:
            return plan.run(operands)
        # As in NumPy, `a * b + c` adds into the temporary that holds the product.
        if plan.can_overwrite(operands) and is_spent(operands[0]):
            return plan.run(operands, True)
        with self.device.memory.reserved(plan.needs(operands)):
            return plan.run(operands)

    def _plan(self, operands: list[Any], signature: tuple[Any, ...]) -> Plan:
        specs = [
            SCALAR_SPECS.get(type(x)) or TensorSpec(x.shape, x.dtype) for x in map(unwrap, operands)
        ]
        attrs = {name: wire.decode_attribute(value) for name, value in self._define.attrs.items()}
        plan = Plan(self._op(), specs, attrs, self.device.xp, self.device.memory)
        if len(plan.results) != self.result_count:
            raise InvalidArgumentError(
                f"the op has {len(plan.results)} results, not {self.result_count}"
            )
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        self._plans[signature] = plan
        return plan

    def _op(self) -> OpDef:
        if not self._define.function:
            return lookup(self.name)
        from farhand_server import functions  # an idle worker does without it

        return functions.load(self._define.function, self.device.memory, self._check_cancelled)
