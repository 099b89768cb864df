"""Whether a call that can fail on its values waits to learn if it did."""

from __future__ import annotations

import contextlib

from farhand._runtime.device import Device
from farhand._runtime.scope import Block, Scope, current_scope


class _Deferring(Block):
    def _begin(self, scope: Scope) -> None:
        scope.defers_errors = True


def deferred_errors() -> contextlib.AbstractContextManager[None]:
    """Lets linear algebra return at once in a `with` block, as other ops do.

    An error from a worker is then raised when the result is read, not at the call. The setting
    belongs to the current thread or coroutine.
    """
    return _Deferring()


def is_deferred(device: Device) -> bool:
    return current_scope().defers_errors or device.defers_errors
