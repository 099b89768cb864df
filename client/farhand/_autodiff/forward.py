"""Forward mode."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias
from weakref import ref

from farhand._array.creation import ones_like
from farhand._array.float_errors import as_one
from farhand._autodiff import groups, rules, uneven
from farhand._autodiff.detours import Differentiator
from farhand._autodiff.tape import GradientTape, Unconnected, check_unconnected
from farhand._autodiff.values import followed_handle, matching_leaves, seed_for, tensor_leaves
from farhand._autodiff.views import follow_views, follow_writes
from farhand._base import late
from farhand._base.trees import with_leaves
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.dispatch import dispatch
from farhand._runtime.recorder import Backward, running_on
from farhand._tensor.tensor import Tensor
from farhand_core.errors import InvalidArgumentError, InvalidTypeError, UnsupportedError
from farhand_core.ops.base.cells import StatefulOp
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.ops.collectives import CollectiveOp, GroupOp
from farhand_core.ops.copies import TO_DEVICE

Tangent: TypeAlias = TensorHandle | str
"""A tangent, or the reason why there is none, such as an op without a rule.

That is an error only if someone asks, since the op may be off to the side of what is wanted.
"""


class ForwardAccumulator(Differentiator):
    """Computes a Jacobian-vector product beside each op of a `with` block.

    >>> x = farhand.asarray(3.0)
    >>> with ForwardAccumulator(x, 1.0) as accumulator:
    ...     y = x * x
    >>> float(accumulator.jvp(y))
    6.0

    Args:
        primals: A tensor or variable, or a nest of them.
        tangents: The direction in which each of them moves, in the same form.
    """

    __slots__ = ("__del__",)  # as in `GradientTape`

    def __init__(self, primals: Any, tangents: Any) -> None:
        super().__init__()
        # Each key removes its entry when its handle dies, so a tangent goes with its value.
        self._tangents: dict[ref[TensorHandle], Tangent] = {}
        self._forget = self._tangents.pop
        self.__del__ = self._tangents.clear
        tensors = tensor_leaves("ForwardAccumulator", primals)
        directions = matching_leaves("tangents", primals, tangents)
        for primal, direction in zip(tensors, directions, strict=True):
            handle = followed_handle(primal)
            if handle.dtype not in rules.DIFFERENTIABLE:
                raise InvalidTypeError(f"a primal must be float or complex, not {handle.dtype}")
            if self._follows(handle):
                raise InvalidArgumentError("a primal is given twice; add its tangents up instead")
            tangent = seed_for("tangent", direction, handle.spec, handle.device)
            follow_writes(self, primal)
            self._tangents[ref(handle, self._forget)] = tangent.handle
        for primal in tensors:
            follow_views(self, primal)

    def jvp(self, primals: Any, *, unconnected_gradients: Unconnected = "none") -> Any:
        """Returns the tangent of each tensor in `primals`, which has already been computed.

        One that doesn't depend on the accumulator's primals gets `None`, or zeros with "zero".
        """
        check_unconnected("jvp", unconnected_gradients)
        found: list[Tensor | None] = []
        for tensor in tensor_leaves("jvp", primals):
            tangent = self._tangents.get(ref(followed_handle(tensor)))
            if isinstance(tangent, str):
                raise UnsupportedError(tangent)
            if tangent is not None:
                found.append(Tensor(tangent))
            elif unconnected_gradients == "zero":
                found.append(rules.zeros(tensor._spec, tensor.device))
            else:
                found.append(None)
        return with_leaves(primals, found)

    def _follows(self, handle: TensorHandle) -> bool:
        return ref(handle) in self._tangents

    def _obstruct(
        self, reason: str, operands: Sequence[TensorHandle], results: Sequence[TensorHandle]
    ) -> None:
        self._keep("", results, [reason] * len(results))

    def _interpret(
        self, op: OpDef, operands: list[Operand], attrs: Attrs, device: Device | None, donate: bool
    ) -> Any:
        pullbacks = rules.pullbacks(op, len(operands))
        tangents = [
            self._tangents.get(ref(x)) if rule and isinstance(x, TensorHandle) else None
            for x, rule in zip(operands, pullbacks, strict=False)
        ]
        if not self._recording:
            return self._pass_on(op, operands, attrs, device, donate)
        if any(tangents):  # only a linear op's tangent can do without the first operand's value
            donate = donate and op.linear and op.jvp is None and pullbacks[0] is not None
        result = self._pass_on(op, operands, attrs, device, donate)
        if isinstance(op, StatefulOp) and (content := self._note_state(op, operands, result)):
            tangents[0] = self._tangents[ref(content)]
        if not any(tangents):
            return result
        results = result if type(result) is tuple else (result,)
        if rules.DIFFERENTIABLE.isdisjoint([part.dtype for part in results]):
            return result
        obstacle = _obstacle(tangents)
        has_rule = op.jvp or (op.linear and op.vjp)
        pairs = zip(tangents, pullbacks, strict=False)
        if not has_rule and any(tangent and rule is rules.MISSING for tangent, rule in pairs):
            obstacle = str(rules.no_rule_error(op.name))
        with running_on(results[0].device, self._below):
            push = functools.partial(_push, op, operands, attrs, result, tangents)
            name = f"the derivative of {op.name}"
            pushed = as_one(push, (operands, tangents), name) if obstacle is None else None
            self._keep(op.name, results, pushed or [obstacle] * len(results))
        return result

    def _record_call(
        self,
        name: str,
        operands: Sequence[TensorHandle],
        results: Sequence[TensorHandle],
        backward: Backward,
    ) -> None:
        tangents = [self._tangents.get(ref(operand)) for operand in operands]
        if not any(tangents) or not results:
            return
        obstacle = _obstacle(tangents)
        with running_on(results[0].device, self._below):
            pushed = _transposed(name, backward, results, tangents) if obstacle is None else None
            self._keep(name, results, pushed or [obstacle] * len(results))

    def _keep(
        self, name: str, results: Sequence[TensorHandle], tangents: Sequence[Tensor | str | None]
    ) -> None:
        for result, tangent in zip(results, tangents, strict=True):
            if tangent is not None and result.dtype in rules.DIFFERENTIABLE:
                self._tangents[ref(result, self._forget)] = (
                    tangent
                    if isinstance(tangent, str)
                    else rules.as_tangent(name, rules.moved(tangent, result.device), result.spec)
                )


def _obstacle(tangents: Sequence[Tangent | None]) -> str | None:
    return next((tangent for tangent in tangents if isinstance(tangent, str)), None)


def _push(
    op: OpDef, operands: list[Operand], attrs: Attrs, result: Any, tangents: Sequence[Any]
) -> Sequence[Tensor | None]:
    """Returns the tangent of each of an op's results."""
    several = type(result) is tuple
    results = result if several else (result,)
    device = results[0].device
    pullbacks = rules.pullbacks(op, len(operands))
    if isinstance(op, GroupOp):
        return groups.push(op, operands, attrs, tangents)
    if op is TO_DEVICE:
        return [rules.moved(Tensor(tangents[0]), device)]
    if device._is_uneven(operands, result) and not isinstance(op, CollectiveOp):
        return uneven.push(_push, op, operands, attrs, result, tangents)

    def here(x: Any) -> Any:
        return rules.moved(Tensor(x), device) if isinstance(x, TensorHandle) else x

    if op.linear and op.jvp is None:
        inputs = [
            here(tangent or (_zero_like(x) if rule else x))
            for x, rule, tangent in zip(operands, pullbacks, tangents, strict=False)
        ]
        pushed = dispatch(op, [x.handle if isinstance(x, Tensor) else x for x in inputs], attrs)
        return [Tensor(part) for part in (pushed if several else (pushed,))]

    out = tuple(map(Tensor, result)) if several else Tensor(result)
    values = [here(x) for x in operands]
    if op.jvp is not None:
        pushed = op.jvp(late.xp, tuple(map(here, tangents)), out, *values, **attrs)
        return pushed if several else [pushed]

    def backward(gradients: Sequence[Tensor], positions: Sequence[int]) -> list[Tensor | None]:
        g = tuple(gradients) if several else gradients[0]
        wanted = filter(None, (pullbacks[position] for position in positions))
        return [pullback.rule(late.xp, g, out, *values, **attrs) for pullback in wanted]

    return _transposed(op.name, backward, results, tangents)


def _zero_like(x: Operand) -> Operand:
    return rules.zeros(x.spec).handle if isinstance(x, TensorHandle) else type(x)(0)


def _transposed(
    name: str, backward: Backward, results: Sequence[TensorHandle], tangents: Sequence[Any]
) -> list[Tensor | None]:
    """Derives tangents from a reverse rule, which is linear: its own reverse is forward mode."""
    positions = [position for position, tangent in enumerate(tangents) if tangent is not None]
    stand_ins = [ones_like(Tensor(y), device=y.device) for y in results]
    targets, seeds = [], []
    with GradientTape(watch_accessed_variables=False) as tape:
        tape.watch([x for x in stand_ins if x.dtype in rules.DIFFERENTIABLE])
        for position, g in zip(positions, backward(stand_ins, positions), strict=True):
            if g is not None:
                targets.append(rules.as_gradient(name, g, tangents[position].spec))
                seeds.append(Tensor(tangents[position]))
    return tape._backward(targets, stand_ins, seeds)
