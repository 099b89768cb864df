"""Waiting for tensors: to read many at once, or to learn that one has not failed."""

from __future__ import annotations

from typing import Any

from farhand._base.trees import leaves, with_leaves
from farhand._runtime.device import TensorHandle
from farhand._runtime.status import is_deferred
from farhand._tensor.tensor import Tensor


def fetch(tree: Any, /) -> Any:
    """Replaces each tensor in nested lists, tuples and dicts with a NumPy array.

    All workers are asked at once, with one round trip each. Other leaves stay as they are.
    """
    values = leaves(tree)
    by_device: dict[int, dict[int, TensorHandle]] = {}
    for position, leaf in enumerate(values):
        if isinstance(leaf, Tensor):
            handle = leaf.handle
            by_device.setdefault(id(handle.device), {})[position] = handle
    downloads = []
    for group in by_device.values():
        handles = list(group.values())
        downloads.append((group, handles[0].device._download(handles)))
    for group, wait in downloads:
        for position, array in zip(group, wait(), strict=True):
            values[position] = array
    return with_leaves(tree, values)


def confirmed(result: Tensor) -> Tensor:
    """Returns `result` once it is known not to have failed, unless errors are deferred."""
    if not is_deferred(result.device):
        result.handle.wait()
    return result
