"""Waiting for tensors: to read many at once, or to learn that one has not failed."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from farhand._base.trees import leaves, with_leaves
from farhand._runtime.device import TensorHandle
from farhand._runtime.examples import check_readable
from farhand._runtime.status import is_deferred
from farhand._tensor.tensor import Tensor
from farhand_core.net.waits import awaited, limited
from farhand_core.transfer.wire import INLINE_BYTES


def fetch(tree: Any, /, *, timeout: float | None = None) -> Any:
    """Replaces each tensor in nested lists, tuples, dicts and dataclasses with a NumPy array.

    All workers are asked at once, with one round trip each. Other leaves stay as they are.
    After `timeout` seconds it raises `DeadlineExceededError`, and the work goes on.
    """
    values = leaves(tree)
    with limited(timeout, "fetch"):
        _read(_handles(values), values)
    return with_leaves(tree, values)


async def fetch_async(tree: Any, /, *, timeout: float | None = None) -> Any:
    """Does what `fetch` does, without blocking the event loop.

    Waiting takes no thread. A large tensor, once it is finished, is copied on one of the loop's.
    """
    import asyncio  # which the caller has loaded

    values = leaves(tree)
    with limited(timeout, "fetch"):
        if large := await awaited(functools.partial(_read_small, _handles(values), values)):
            await asyncio.to_thread(_read, large, values)
    return with_leaves(tree, values)


def confirmed(result: Tensor) -> Tensor:
    """Returns `result` once it is known not to have failed, unless errors are deferred."""
    if not is_deferred(result.device):
        result.handle.wait()
    return result


def _handles(values: list[Any]) -> dict[int, TensorHandle]:
    return {place: x.handle for place, x in enumerate(values) if isinstance(x, Tensor)}


def _read(handles: Mapping[int, TensorHandle], values: list[Any]) -> None:
    """Puts each handle's array at its place in `values`."""
    by_device: dict[int, dict[int, TensorHandle]] = {}
    for place, handle in handles.items():
        check_readable(handle)
        by_device.setdefault(id(handle.device), {})[place] = handle
    downloads = []
    for group in by_device.values():
        own = list(group.values())
        downloads.append((group, own[0].device._download(own)))
    for group, wait in downloads:
        for place, array in zip(group, wait(), strict=True):
            values[place] = array


def _read_small(handles: dict[int, TensorHandle], values: list[Any]) -> dict[int, TensorHandle]:
    """Returns the other handles, once their values are finished."""
    places = [n for n, x in handles.items() if x.spec.known and x.spec.nbytes > INLINE_BYTES]
    large = {place: handles.pop(place) for place in places}
    _read(handles, values)
    for handle in large.values():
        handle.wait()
    return large
