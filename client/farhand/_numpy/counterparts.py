"""NumPy functions that the Array API lacks or defines otherwise, built from those that it has.

Each returns `NotImplemented` for a case that it leaves to NumPy.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

import farhand as fh
from farhand import linalg
from farhand._conversion import to_ints
from farhand._tensor import Tensor, as_tensor
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.manipulation import PAD_MODES
from farhand_core.ops.operands import axis_index, axis_indices


def atleast_1d(x: Any) -> Tensor:
    tensor = as_tensor(x)
    return tensor if tensor.ndim else tensor[None]


def atleast_2d(x: Any) -> Tensor:
    tensor = atleast_1d(x)
    return tensor if tensor.ndim > 1 else tensor[None]


def vstack(tup: Any) -> Tensor:
    return fh.concat([atleast_2d(x) for x in tup])


def hstack(tup: Any) -> Tensor:
    parts = [atleast_1d(x) for x in tup]
    return fh.concat(parts, axis=0 if parts[0].ndim == 1 else 1)


def column_stack(tup: Any) -> Tensor:
    parts = map(atleast_1d, tup)
    return fh.concat([x[:, None] if x.ndim == 1 else x for x in parts], axis=1)


def append(arr: Any, values: Any, axis: int | None = None) -> Tensor:
    return fh.concat([as_tensor(arr), as_tensor(values)], axis=axis)


def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    x = as_tensor(ary)
    axis = axis_index(axis, x.ndim)
    if np.ndim(indices_or_sections):
        cuts = to_ints(indices_or_sections, "an index")
    elif (count := int(indices_or_sections)) > 0:
        length, longer = divmod(x.shape[axis], count)
        cuts = tuple(part * length + min(part, longer) for part in range(1, count))
    else:
        raise InvalidArgumentError(f"split: needs at least one section, not {count}")
    before = (slice(None),) * axis
    return [x[*before, start:stop] for start, stop in itertools.pairwise((None, *cuts, None))]


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    parts = array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and parts[0].shape[axis] != parts[-1].shape[axis]:
        raise InvalidArgumentError(
            f"split: axis {axis} of the shape {np.shape(ary)} has no {len(parts)} equal sections"
        )
    return parts


def diag(v: Tensor, k: int = 0) -> Any:
    if v.ndim != 1:
        return v.diagonal(k) if v.ndim == 2 else NotImplemented
    matrix = fh.zeros((v.size + abs(k),) * 2, dtype=v.dtype, device=v.device)
    positions = fh.arange(v.size, device=v.device)
    matrix[positions + max(-k, 0), positions + max(k, 0)] = v
    return matrix


def dot(a: Any, b: Any) -> Tensor:
    return as_tensor(a).dot(b)


def outer(a: Any, b: Any) -> Tensor:
    return as_tensor(a).ravel()[:, None] * as_tensor(b).ravel()


def einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Any:
    return fh.einsum(subscripts, *operands) if isinstance(subscripts, str) else NotImplemented


def pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in PAD_MODES or isinstance(pad_width, dict):
        return NotImplemented
    return fh.pad(array, pad_width, mode, constant_values=constant_values)


def size(a: Tensor, axis: Any = None) -> int:
    if axis is None:
        return a.size
    return math.prod(a.shape[one] for one in axis_indices(to_ints(axis, "an axis"), a.ndim))


def sort(a: Tensor, axis: int | None = -1, kind: str | None = None) -> Tensor:
    return fh.sort(a, axis=axis)


def where(condition: Any, *choices: Any) -> Any:
    return fh.where(condition, *choices) if choices else fh.nonzero(condition)


def unique(
    ar: Tensor,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> Any:
    # NumPy's `unique` takes all NaNs as one value, where the Array API keeps them apart.
    if ar.dtype.kind not in "biu" and fh.any(fh.isnan(ar)):
        return NotImplemented
    wanted = True, return_index, return_inverse, return_counts
    if not any(wanted[1:]):
        return fh.unique_values(ar)
    return tuple(part for part, keep in zip(fh.unique_all(ar), wanted, strict=True) if keep)


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tensor:
    a, b = (x if type(x) in (int, float) else as_tensor(x) for x in (a, b))
    b = b * 1.0
    close: Tensor = (abs(a - b) <= atol + rtol * abs(b)) & fh.isfinite(b) | (a == b)
    return close | fh.isnan(a) & fh.isnan(b) if equal_nan else close


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> bool:
    return bool(fh.all(isclose(a, b, rtol, atol, equal_nan)))


def array_equal(a1: Any, a2: Any) -> Any:
    try:
        first, second = as_tensor(a1), as_tensor(a2)
    except (TypeError, ValueError):
        return NotImplemented
    return first.shape == second.shape and bool(fh.all(first == second))


def qr(a: Tensor, mode: Any = "reduced") -> Any:
    return linalg.qr(a, mode=mode) if mode in ("reduced", "complete") else NotImplemented
