"""Whether a linear algebra call waits to learn if its matrices were fit for it."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

from farhand._tensor import Tensor

_deferred = contextvars.ContextVar("farhand_deferred_errors", default=False)


@contextlib.contextmanager
def deferred_errors() -> Iterator[None]:
    """Lets linear algebra calls in a `with` block return at once, like every other op.

    A `LinAlgError` from a worker is then raised when the result is read, not at the call. The
    setting belongs to the current thread or coroutine.
    """
    token = _deferred.set(True)
    try:
        yield
    finally:
        _deferred.reset(token)


def confirmed(result: Tensor) -> Tensor:
    """Returns `result` once it is known not to have failed, unless errors are deferred."""
    if not (_deferred.get() or result.device.defers_errors):
        result.handle.wait()
    return result
