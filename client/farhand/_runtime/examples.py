"""What the code inside `vmap` holds in place of a value that differs from example to example."""

from __future__ import annotations

from typing import Any, NoReturn

from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.local import LOCAL
from farhand_core.errors import FailedPreconditionError, InvalidTypeError
from farhand_core.names import DeviceName
from farhand_core.specs import SCALAR_SPECS, TensorSpec


class Batch:
    """The examples of one call of a mapped function.

    Attributes:
        blocks: How many interpreters are at work on them.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.blocks = 0

    def owns(self, x: Operand) -> bool:
        return isinstance(x, BatchedHandle) and x.batch is self


class BatchedHandle(TensorHandle):
    """Has one example's spec. The values of all lie along the first axis of `inner`."""

    __slots__ = ("_sum", "batch", "inner")

    def __init__(self, batch: Batch, inner: Any, spec: TensorSpec | None = None) -> None:
        self.batch = batch
        self.inner = inner
        self.spec = spec or TensorSpec(inner.shape[1:], inner.dtype)
        self._copies = None
        self._is_snapshot = False

    @property
    def device(self) -> Device:  # type: ignore[override]
        return getattr(self.inner, "device", LOCAL) if self.batch.blocks else _NOWHERE

    def summarize(self) -> str:
        return f"<one of {self.batch.size} examples, in vmap>"


def differs(handle: TensorHandle) -> bool:
    return isinstance(handle, BatchedHandle)


def check_readable(handle: TensorHandle) -> None:
    if isinstance(handle, BatchedHandle) and handle.batch.blocks:
        raise InvalidTypeError(
            "inside vmap this tensor has a value for each example, so it can't be read or used as "
            "a Python bool or number. For `if`, write farhand.cond or farhand.where. To see the "
            "values, return them or use farhand.debug_print"
        )


class Keys(BatchedHandle):
    """A random key with which each example gets numbers of its own. `inner` is the batch's key."""

    __slots__ = ()

    def __init__(self, batch: Batch, key: Operand) -> None:
        spec = key.spec if isinstance(key, TensorHandle) else SCALAR_SPECS[int]
        super().__init__(batch, key, spec)


class _Nowhere(Device):
    """The device of an example that has outlived its `vmap`."""

    _attraction = 4

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise FailedPreconditionError(
            "this tensor stood for one example inside vmap, which has ended. Return it from the "
            "mapped function, instead of keeping it in a list, an attribute or an outer tensor"
        )

    _execute = _execute_with_guests = _upload = _download = _refuse


_NOWHERE = _Nowhere(DeviceName())
