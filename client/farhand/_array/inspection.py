"""The Array API's inspection namespace."""

from __future__ import annotations

from typing import Any

from farhand._array.data_types import isdtype
from farhand._runtime import scope
from farhand._runtime.device import Device
from farhand._runtime.local import LOCAL
from farhand_core.dtypes import BUILTIN, DType, complex128, float16, float64, int64
from farhand_core.limits import MAX_RANK


class NamespaceInfo:
    """What this library and its devices can do. Every device has the same dtypes."""

    def capabilities(self) -> dict[str, Any]:
        """Returns which of the standard's optional features there are."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> Device:
        """Returns where a new tensor would go: the scope's device, or else the default."""
        return scope.creation_device(None)

    def devices(self) -> tuple[Device, ...]:
        """Returns the local device, those of the default session, and any mesh that is in use."""
        session: Any = scope.default_session()
        remote = map(scope.resolve, session.devices() if session else ())
        return tuple(dict.fromkeys((LOCAL, *remote, self.default_device())))

    def default_dtypes(self, *, device: scope.DeviceLike | None = None) -> dict[str, DType]:
        """Returns the dtype that each kind of value gets when none is asked for."""
        _check(device)
        return {
            "real floating": float64,
            "complex floating": complex128,
            "integral": int64,
            "indexing": int64,
        }

    def dtypes(
        self, *, device: scope.DeviceLike | None = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, DType]:
        """Returns the standard's dtypes of a kind by name. 16-bit floats are not among them."""
        _check(device)
        return {
            name: dtype
            for name, dtype in BUILTIN.items()
            if dtype != float16 and (kind is None or isdtype(dtype, kind))
        }


def _check(device: scope.DeviceLike | None) -> None:
    if device is not None:
        scope.resolve(device)


def __array_namespace_info__() -> NamespaceInfo:
    """Returns an object that tells of Farhand's capabilities, devices and dtypes."""
    return NamespaceInfo()
