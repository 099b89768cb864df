"""How a tensor answers Python, NumPy and DLPack. Most of these wait for its values."""

from __future__ import annotations

import dis
import math
import operator
import pkgutil
import sys
from collections.abc import Callable, Generator
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from farhand._base import dlpack, late
from farhand._runtime.local import LocalHandle
from farhand._runtime.recorder import is_tracked, refuse_conversion
from farhand._tensor import downloads, offsets, printing
from farhand._tensor.layouts import arranged_like
from farhand._tensor.namespaces import namespace_for
from farhand_core.dtypes import Array
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.net.waits import limited

if TYPE_CHECKING:
    from farhand._tensor.tensor import Tensor

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")

DLPACK_CPU = (1, 0)


class Public(str):
    """A function of `farhand`, which a pickle names so, whichever private module has it."""

    def __call__(self, *arguments: Any) -> Any:
        return getattr(late.xp, self)(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"farhand:{self}",)


class Protocols:
    """A part of `Tensor`."""

    __slots__ = ()

    def item(self: Any, *position: int, timeout: float | None = None) -> Any:
        """Returns the only element, or the one at a flat or full position, as a Python number."""
        if timeout is not None:
            with limited(timeout, "reading a tensor"):
                return self.item(*position)
        if position:
            self = self.reshape(-1)[position] if len(position) == 1 else self[position]
        if self._spec.known and self.size != 1:
            raise InvalidArgumentError(f"item: needs one element, not the shape {self.shape}")
        return self.numpy().item()

    def to_numpy(self: Any, *, timeout: float | None = None) -> Array:
        """Does what `numpy` does, under the name by which matplotlib reads a tensor all at once."""
        downloads.admit_to_numpy(self)
        values: Array = self.numpy(timeout=timeout)
        return values

    def tolist(self: Any, *, timeout: float | None = None) -> Any:
        """Returns the values as nested lists of Python numbers."""
        return self.numpy(timeout=timeout).tolist()

    def __await__(self) -> Generator[Any, None, Array]:
        """Gives the values as `numpy` does, without blocking the event loop."""
        return late.xp.fetch_async(self).__await__()

    def __bool__(self: Any) -> bool:
        if self._spec.known and self.size != 1:
            raise InvalidArgumentError(
                f"the truth of a tensor of shape {self.shape} is ambiguous; use .any() or .all()"
            )
        return bool(self.item())

    def __int__(self) -> int:
        return int(self._scalar("int"))

    def __float__(self) -> float:
        if is_tracked(self) and not _is_formatting(sys._getframe().f_back):
            refuse_conversion(self, "a Python float")
        return float(self._scalar("float"))

    def __complex__(self) -> complex:
        refuse_conversion(self, "a Python complex")
        return complex(self._scalar("complex"))

    def __index__(self: Any) -> int:
        if self.dtype.kind not in "iu":
            raise InvalidTypeError(f"a tensor of {self.dtype} can't be used as an integer")
        known = offsets.recall(self._handle)
        return operator.index(self._scalar("int") if known is None else known)

    __trunc__ = __int__

    def __floor__(self) -> int:
        return math.floor(self._scalar("int"))  # type: ignore[no-any-return]

    def __ceil__(self) -> int:
        return math.ceil(self._scalar("int"))  # type: ignore[no-any-return]

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self._scalar("float"), ndigits)

    def _scalar(self: Any, kind: str) -> Any:
        if self.ndim:
            raise InvalidTypeError(
                f"only a 0-d tensor converts to a Python {kind}, not one of shape {self.shape}"
            )
        return self.item()

    def __repr__(self: Any) -> str:
        return printing.describe(self)

    def _repr_html_(self: Any) -> str | None:
        from farhand._tensor import html

        return html.tensor(self)

    def __str__(self: Any) -> str:
        return printing.show_values(self)

    def __format__(self, spec: str) -> str:
        return format(self._scalar("number"), spec) if spec else str(self)

    def __copy__(self: Any) -> Tensor:
        copy: Tensor = self.copy()
        return copy

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.__copy__()

    def __reduce__(self: Any) -> tuple[Any, ...]:
        refuse_conversion(self, "a pickle")
        # A pickle outlives the session, so it holds the values and names no device.
        if self._is_scalar:
            return operator.getitem, (self._as_array(), ())
        return Public("asarray"), (self.numpy(),)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        """Returns the `farhand` module, or to xarray, `farhand.numpy`."""
        if api_version is not None and api_version not in API_VERSIONS:
            raise InvalidArgumentError(
                f"the Array API version is one of {', '.join(API_VERSIONS)}, not {api_version!r}"
            )
        return namespace_for(self, sys._getframe(1))

    def __array__(self: Any, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidArgumentError("a NumPy array can't share a tensor's memory; allow a copy")
        if dtype is None or np.dtype(dtype).kind not in "biu":
            refuse_conversion(self, "a NumPy array")
        downloads.admit([self], "numpy.asarray")
        values = np.asarray(arranged_like(self, self.numpy()), dtype=dtype)
        # Whoever asked for no copy would expect a write to reach the tensor.
        values.flags.writeable = bool(copy) or values.dtype != self.dtype
        return values

    @property
    def _typ(self: Any) -> str:
        """pandas takes a key for a mask only if it is an array of its own, or says that it is."""
        return "npy_extension" if self.dtype.kind == "b" and self.ndim else "tensor"

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return late.xp._call_ufunc(ufunc, method, inputs, options)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        for kind in types:
            if not issubclass(kind, (Protocols, np.ndarray)):
                return NotImplemented
        return late.xp._call_function(function, args, kwargs, self)

    def __dlpack__(
        self: Any,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Exports a copy of the values in this process's memory, read-only unless `copy` is true.

        With `copy=False`, a tensor on the local device lends its memory.
        """
        if dl_device is not None and tuple(dl_device) != DLPACK_CPU:
            raise BufferError(f"tensors export to the CPU, {DLPACK_CPU}, not to {dl_device}")
        if stream is not None:
            raise InvalidArgumentError(f"__dlpack__: the CPU has no streams, but got {stream!r}")
        refuse_conversion(self, "a DLPack array")
        if copy is not False:
            downloads.admit([self], "from_dlpack")
            values = self.numpy()
            # Before version 1, DLPack had no way to say that an array is read-only.
            values.flags.writeable = bool(copy) or (max_version or (0, 0)) < (1, 0)
            return dlpack.exported(values, max_version)
        handle = self.handle
        if not isinstance(handle, LocalHandle):
            raise BufferError(f"a tensor on {self.device} can't be exported without a copy")
        lent = handle.array.view()
        lent.flags.writeable = False
        return dlpack.exported(lent, max_version)

    def __dlpack_device__(self) -> tuple[int, int]:
        """Returns where `__dlpack__` puts the values, which is always this process's memory."""
        return DLPACK_CPU


def _is_formatting(caller: FrameType | None) -> bool:
    """Tells whether `caller` is at `"%f" % x`, the one way to print that goes through `float`."""
    return caller is not None and any(
        step.offset == caller.f_lasti and step.argrepr in ("%", "%=")
        for step in dis.get_instructions(caller.f_code)
    )
