"""The one door that every op passes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from farhand._runtime import placement
from farhand._runtime.checking import checker
from farhand._runtime.device import Device, Operand, TensorHandle, Update
from farhand._runtime.local import LOCAL
from farhand._runtime.scope import current_scope, default_device, listeners
from farhand_core.errors import translate
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.ops.collectives import GroupOp, pattern_of
from farhand_core.ops.copies import TO_DEVICE
from farhand_core.specs import TensorSpec


def dispatch(
    op: OpDef,
    operands: list[Operand],
    attrs: Attrs,
    device: Device | None = None,
    donate: bool = False,
) -> Any:
    """Runs `op` in the current scope. Returns a handle, or a tuple of them.

    `device` pins the op, whatever the scope says. With `donate`, the caller is the first
    operand's last holder and is about to drop it, so the op may reuse its memory.
    """
    scope = current_scope()
    if device is None and scope.name is not None:
        device = scope.device
        if device is None or device._retired:
            device = scope.resolve()
    if listeners and listeners != scope.listeners:
        run = scope.interpreter or execute
        if check := getattr(checker.get(), "check", None):
            run = functools.partial(check, run)
        result = run(op, operands, attrs, device, donate)
        for listener in scope.outside_listeners():
            listener._overhear(op, operands, result)
        return result
    return (scope.interpreter or execute)(op, operands, attrs, device, donate)


def dispatch_updates(updates: Sequence[Update]) -> None:
    """Runs each op where its variable is."""
    may_join = len(updates) > 1 and not listeners and not current_scope().interpreter
    if not (may_join and updates[0][1][0].device._execute_together(updates)):
        for op, operands, attrs in updates:
            dispatch(op, operands, attrs, operands[0].device)


def execute(
    op: OpDef, operands: list[Operand], attrs: Attrs, device: Device | None, donate: bool
) -> Any:
    """Places `op`, brings its operands there and starts it. Every interpreter ends here."""
    home = device
    for operand in operands:
        if isinstance(operand, TensorHandle) and operand.device is not home:
            if home is not None:
                return _execute_across(op, operands, attrs, device, donate)
            home = operand.device
    return (home or default_device())._execute(op, operands, attrs, donate)


def _execute_across(
    op: OpDef, operands: list[Operand], attrs: Attrs, device: Device | None, donate: bool
) -> Any:
    handles = [operand for operand in operands if isinstance(operand, TensorHandle)]
    if isinstance(op, GroupOp):
        return _execute_group(op, handles, attrs)
    rivals = placement.strongest(handles)
    rivals[0].device._check_rivals(op, rivals)
    device = device or placement.place(rivals)
    if op is TO_DEVICE:
        return device._copy_in(handles[0])
    return device._execute_with_guests(op, operands, attrs, donate)


def _execute_group(op: GroupOp, ranks: list[TensorHandle], attrs: Attrs) -> tuple[Any, ...]:
    """Starts a collective. Each rank's result is on that rank's device."""
    devices = [x.device for x in ranks]
    if all(device is devices[0] for device in devices):
        return tuple(devices[0]._execute(op, list(ranks), attrs, False))
    ranks = [x.device._unwrap(x) for x in ranks]
    specs, names = tuple([x.spec for x in ranks]), tuple([device._name for device in devices])
    results = _group_results(op, tuple(attrs.items()), specs, names)
    host = next((x.device for x in ranks if x.device._is_remote), LOCAL)
    return tuple(map(Device._take, devices, host._execute_group(op, ranks, attrs, results)))


@functools.lru_cache(maxsize=1024)
def _group_results(
    op: GroupOp, attrs: tuple[Any, ...], specs: tuple[TensorSpec, ...], devices: tuple[object, ...]
) -> list[TensorSpec]:
    try:
        names = [f"rank {rank} ({device})" for rank, device in enumerate(devices)]
        return pattern_of(op.name, dict(attrs)).results(specs, names)
    except Exception as error:
        raise translate(error, op.label) from None
