"""Walking down to the devices beneath a composite, however nested. A plain one is its own leaf."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from farhand._runtime.device import Device


def leaves(device: Device) -> list[Device]:
    members = device._members()
    return [device] if device in members else [leaf for m in members for leaf in leaves(m)]


def split(tensor: Any) -> list[Any]:
    """Returns a tensor's share on each of its device's `leaves`."""
    shares = tensor.device._split(tensor)
    return [tensor] if shares[0] is tensor else [leaf for x in shares for leaf in split(x)]


def join(device: Device, shares: Iterator[Any]) -> Any:
    """Undoes `split`."""
    members = device._members()
    return next(shares) if device in members else device._join([join(m, shares) for m in members])
