"""NumPy's `fft`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from farhand import fft as standard
from farhand._tensor.outputs import stored
from farhand._tensor.tensor import Tensor
from farhand.numpy._operands import tensor
from farhand.numpy._routing import implements

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip


def _along_one(name: str) -> Callable[..., Tensor]:
    def transform(
        a: Any, n: int | None = None, axis: int = -1, norm: Any = None, out: Any = None
    ) -> Tensor:
        return stored(name, getattr(standard, name)(tensor(a), n, axis, norm), out, "same_kind")

    return implements(np.fft, name)(transform)


def _along_several(name: str) -> Callable[..., Tensor]:
    default = (-2, -1) if name.endswith("2") else None

    def transform(
        a: Any, s: Any = None, axes: Any = default, norm: Any = None, out: Any = None
    ) -> Tensor:
        return stored(name, getattr(standard, name)(tensor(a), s, axes, norm), out, "same_kind")

    return implements(np.fft, name)(transform)


def _frequencies(name: str) -> Callable[..., Tensor]:
    def frequencies(n: int, d: Any = 1.0, device: Any = None) -> Tensor:
        make: Callable[..., Tensor] = getattr(standard, name)
        device = None if device == "cpu" else device
        return make(n, device=device) / d if isinstance(d, Tensor) else make(n, d, device=device)

    return implements(np.fft, name)(frequencies)


def _shift(name: str) -> Callable[..., Tensor]:
    def shift(x: Any, axes: Any = None) -> Any:
        return getattr(standard, name)(tensor(x), axes)

    return implements(np.fft, name)(shift)


fft, ifft, rfft, irfft = map(_along_one, ("fft", "ifft", "rfft", "irfft"))
hfft, ihfft = map(_along_one, ("hfft", "ihfft"))
fft2, ifft2, rfft2, irfft2 = map(_along_several, ("fft2", "ifft2", "rfft2", "irfft2"))
fftn, ifftn, rfftn, irfftn = map(_along_several, ("fftn", "ifftn", "rfftn", "irfftn"))
fftfreq, rfftfreq = map(_frequencies, ("fftfreq", "rfftfreq"))
fftshift, ifftshift = map(_shift, ("fftshift", "ifftshift"))
