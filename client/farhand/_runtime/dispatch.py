"""The one door that every op passes, and placement."""

from __future__ import annotations

import warnings
from typing import Any

from farhand._base.call_sites import stack_level
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.scope import current_scope, default_device, listeners
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.ops.collectives import GroupOp
from farhand_core.ops.copies import TO_DEVICE
from farhand_core.ops.views import GETITEM
from farhand_core.specs import SCALAR_SPECS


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
        result = (scope.interpreter or execute)(op, operands, attrs, device, donate)
        for listener in scope.outside_listeners():
            listener._overhear(op, operands, result)
        return result
    return (scope.interpreter or execute)(op, operands, attrs, device, donate)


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
        from farhand._remote.groups import execute_group

        return execute_group(op, handles, attrs)
    customs = {handle.device for handle in handles if handle.device._is_custom}
    if len(customs) > 1:
        names = " and ".join(sorted(map(str, customs)))
        raise InvalidArgumentError(f"{op.name} has operands on several custom devices: {names}")
    device = device or (customs.pop() if customs else max(handles, key=_attraction).device)
    if op is TO_DEVICE:
        return device._copy_in(handles[0])
    if device._is_custom:  # it takes operands from wherever they are
        return device._execute(op, operands, attrs, False)
    if op is GETITEM and id(device) not in (handles[0]._copies or ()):  # only the part travels
        _apply_policy(op, handles[0], device)
        return device._copy_in(handles[0].device._execute(op, operands, attrs, False))
    # Operands that don't fit should fail before any of them has moved.
    op.result_specs(
        [x.spec if isinstance(x, TensorHandle) else SCALAR_SPECS[type(x)] for x in operands], attrs
    )
    moved = [_bring(op, x, device) if isinstance(x, TensorHandle) else x for x in operands]
    return device._execute(op, moved, attrs, donate and moved[0] is operands[0])


def _attraction(handle: TensorHandle) -> tuple[bool, bool, int]:
    return handle.device._is_remote, not handle._is_snapshot, handle.spec.nbytes


def _bring(op: OpDef, handle: TensorHandle, device: Device) -> TensorHandle:
    if handle.device is device:
        return handle
    _apply_policy(op, handle, device)
    if handle._copies is None:
        handle._copies = {}
    copies = handle._copies
    if id(device) not in copies or not device._is_sound(copies[id(device)]):
        copies[id(device)] = device._copy_in(handle)
    return copies[id(device)]


def _apply_policy(op: OpDef, handle: TensorHandle, device: Device) -> None:
    policy = getattr(device._owner or handle.device._owner, "copy_policy", "silent")
    if policy == "silent":
        return
    message = f"{op.name} runs on {device}, but an operand is on {handle.device}"
    if policy == "explicit":
        raise InvalidArgumentError(f"{message}; move it with .to_device(), or relax copy_policy")
    warnings.warn(f"{message}, so it is copied", stacklevel=stack_level())
