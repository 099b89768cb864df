"""Whether a call that can fail on its values waits to learn if it did."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TYPE_CHECKING

from farhand._device import Device

if TYPE_CHECKING:
    from farhand._tensor import Tensor

_deferred = contextvars.ContextVar("farhand_deferred_errors", default=False)


@contextlib.contextmanager
def deferred_errors() -> Iterator[None]:
    """Lets linear algebra, and writes at tensor indices, return at once in a `with` block.

    An error from a worker is then raised when the result is read, not at the call, and a write
    that fails takes its target's values with it. The setting belongs to the current thread or
    coroutine.
    """
    token = _deferred.set(True)
    try:
        yield
    finally:
        _deferred.reset(token)


def is_deferred(device: Device) -> bool:
    return _deferred.get() or device.defers_errors


def confirmed(result: Tensor) -> Tensor:
    """Returns `result` once it is known not to have failed, unless errors are deferred."""
    if not is_deferred(result.device):
        result.handle.wait()
    return result
