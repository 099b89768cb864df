"""Placing a collective whose ranks are on several devices."""

from __future__ import annotations

from collections.abc import Sequence

from farhand._device import Device, TensorHandle
from farhand_core.ops.collectives import GroupOp
from farhand_core.ops.registry import Attrs


def execute_group(
    op: GroupOp, handles: Sequence[TensorHandle], attrs: Attrs
) -> tuple[TensorHandle, ...]:
    """Starts a collective, and returns each rank's result on that rank's device."""
    host = handles[0].device
    results = host._execute(op, [_on(host, handle) for handle in handles], attrs, False)
    return tuple(_on(handle.device, y) for handle, y in zip(handles, results, strict=True))


def _on(device: Device, handle: TensorHandle) -> TensorHandle:
    return handle if handle.device is device else device._copy_in(handle)
