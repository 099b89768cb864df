"""Functions that pack bits into bytes, and unpack them."""

from __future__ import annotations

from typing import Any

import numpy as np

from farhand._array.manipulation import moveaxis, pad
from farhand._base.conversion import to_int
from farhand._tensor.tensor import Tensor
from farhand.numpy._operands import flat_or_along, moved, require, tensor
from farhand.numpy._routing import numpys
from farhand_core.dtypes import Array, uint8
from farhand_core.errors import InvalidTypeError


def _shifts(bitorder: str) -> Array:
    require(bitorder in ("big", "little"), f"the bit order is 'big' or 'little', not {bitorder!r}")
    return np.arange(8, dtype=uint8)[:: -1 if bitorder == "big" else 1]


def _lengthened(bits: Tensor, count: int) -> Tensor:
    return pad(bits, [(0, 0)] * (bits.ndim - 1) + [(0, count)]) if count > 0 else bits


@numpys
def packbits(a: Any, /, axis: int | None = None, bitorder: str = "big") -> Tensor:
    x, axis = flat_or_along(tensor(a), axis)
    if x.dtype.kind not in "biu":
        raise InvalidTypeError(f"packbits: needs bools or integers, not {x.dtype}")
    bits = _lengthened(moveaxis(x != 0, axis, -1), -x.shape[axis] % 8)
    octets = bits.reshape(*bits.shape[:-1], bits.shape[-1] // 8, 8)
    return moved((octets << _shifts(bitorder)).sum(-1, uint8), -1, axis)


@numpys
def unpackbits(
    a: Any, /, axis: int | None = None, count: int | None = None, bitorder: str = "big"
) -> Tensor:
    x, axis = flat_or_along(tensor(a), axis)
    if x.dtype != uint8:
        raise InvalidTypeError(f"unpackbits: needs uint8, not {x.dtype}")
    octets, length = moveaxis(x, axis, -1)[..., None] >> _shifts(bitorder) & 1, 8 * x.shape[axis]
    count = length if count is None else to_int(count, "count")
    require(count >= -length, f"unpackbits: can't drop {-count} of {length} bits")
    bits = _lengthened(octets.reshape(*octets.shape[:-2], length), count - length)
    return moved(bits[..., :count], -1, axis)
