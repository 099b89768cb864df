"""float16 by way of float32. NumPy converts one element at a time; these use its vector loops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np

from farhand_core.dtypes import Array, float16, float32

MIN_SIZE = 1 << 13
"""Elements from which several quick passes beat one slow one."""

_ON_BITS = {
    np.absolute,
    np.negative,
    np.positive,
    np.conjugate,
    np.copysign,
    np.nextafter,
    np.spacing,
}
"""The ufuncs that NumPy doesn't compute in float32."""


def assign(out: Array, x: Array) -> Array:
    """Does `out[...] = x` for a block that fits the cache, and returns `out`."""
    is_worth_it = x.size >= MIN_SIZE and x.shape == out.shape
    if is_worth_it and x.dtype == float16 and out.dtype == float32:
        _widen(out, x)
    elif is_worth_it and x.dtype == float32 and out.dtype == float16:
        _narrow(out, x)
    else:
        out[...] = x
    return out


def widened(x: Any) -> Array:
    """Returns a block of float16 as float32. A Python number is rounded as if it had been one."""
    half = np.asarray(x, float16)
    return assign(np.empty_like(half, float32), half)


def has_nan(x: Array) -> bool:
    return bool(x.view(np.int16).max() > 0x7C00 or x.view(np.uint16).max() > 0xFC00)


def _widen(out: Array, x: Array) -> None:
    if x.view(np.int16).max() >= 0x7C00 or x.view(np.uint16).max() >= 0xFC00:  # not all finite
        out[...] = x
        return
    bits = out.view(np.int32)
    bits[...] = x.view(np.int16)
    bits <<= 13
    bits &= ~0x70000000  # the copies of the sign that lie above the exponent
    out *= 2.0**112  # the difference of the exponents' biases, which also suits subnormals


def _narrow(out: Array, x: Array) -> None:
    bits = x.view(np.uint32) & 0x7FFFFFFF
    if bits.max() >= 0x477FF000:  # 65520, from which a half is not finite
        out[...] = x
        return
    # Added to 2^13 times its own power of two, a number keeps just the digits of a half, rounded
    # by the processor. Subnormal halves all have the digits of the least exponent, -14.
    power = np.full_like(bits, (127 - 14) << 23)
    np.maximum(power, bits & 0x7F800000, out=power)
    power += 13 << 23
    np.add(bits.view(float32), power.view(float32), out=bits.view(float32))
    power >>= 13
    bits += power
    bits -= 126 << 10  # which leaves the half's exponent and digits in the low 15 bits
    sign = np.right_shift(x.view(np.uint32), 16, out=power)
    sign &= 0x8000
    bits += sign
    out.view(np.uint16)[...] = bits


@dataclass(frozen=True)
class InFloat32:
    """A loop from float16 to float16. It reads all of a block before it writes any."""

    loop: Callable[..., Any]

    @staticmethod
    def suits(loop: Any) -> TypeGuard[np.ufunc]:
        return isinstance(loop, np.ufunc) and loop not in _ON_BITS

    def __call__(self, *operands: Any, out: Array | None = None) -> Array:
        wide = np.asarray(self.loop(*map(widened, operands)))
        return assign(np.empty_like(wide, float16) if out is None else out, wide)
