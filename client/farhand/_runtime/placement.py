"""The one rule for where work runs when neither its caller nor a scope names a device.

It follows its operands: to the device that attracts most, then to a tensor before a variable's
value, then to the largest.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import TypeVar

from farhand._runtime.device import Device, TensorHandle
from farhand._runtime.scope import default_device

_Handle = TypeVar("_Handle", bound=TensorHandle)


def place(operands: Sequence[TensorHandle]) -> Device:
    """Returns where an op runs. Sizes, which may take a wait, are read only to break a tie."""
    if len(operands) > 1 and len({id(x.device) for x in operands}) > 1:
        operands = strongest(operands)
        if any(x.device is not operands[0].device for x in operands):
            return leader(operands).device
    return operands[0].device if operands else default_device()


def leader(operands: Sequence[_Handle]) -> _Handle:
    """Returns the operand that the others come to."""
    rivals = strongest(operands)
    return max(rivals, key=lambda x: (not getattr(x, "_is_snapshot", False), x.spec.nbytes))


def strongest(operands: Sequence[_Handle]) -> list[_Handle]:
    most = max([x.device._attraction for x in operands])
    return [x for x in operands if x.device._attraction == most]


def place_file(loads: Iterable[tuple[Device, int]]) -> Device:
    """Returns who writes a file of these bytes: the device with most, and a worker if any."""
    totals = collections.Counter[Device]()
    for device, nbytes in loads:
        totals[device] += nbytes
    return max(totals, key=lambda d: (d._is_remote, totals[d]), default=None) or default_device()
