"""The objects that build arrays from slices: `mgrid`, `ogrid`, `r_` and `c_`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from farhand._array import creation
from farhand._array.data_types import result_type
from farhand._array.manipulation import concat, moveaxis, with_axes
from farhand._tensor.tensor import Tensor
from farhand.numpy._client import in_client
from farhand.numpy._creation import meshgrid
from farhand.numpy._operands import cast, require, tensors, with_scalars
from farhand_core.dtypes import NotNumbersError


def _bounds(run: slice) -> tuple[Any, Any, Any]:
    """Returns the start, stop and step. An imaginary step is a count that includes the stop."""
    return 0 if run.start is None else run.start, run.stop, 1 if run.step is None else run.step


def _points(run: slice, dtype: Any = None) -> Tensor:
    start, stop, step = _bounds(run)
    if np.iscomplexobj(step):
        return creation.linspace(start, stop, int(abs(step)), dtype=dtype)
    if dtype is None:
        return creation.arange(start, stop, step)
    count = max(math.ceil((stop - start) / step), 0)
    return cast(creation.arange(count, dtype=dtype) * step + start, dtype)


class Grid:
    """Indexed with a slice for each axis, gives the coordinates of a grid."""

    def __init__(self, sparse: bool) -> None:
        self.sparse = sparse

    def __getitem__(self, key: Any) -> Any:
        runs = [key] if isinstance(key, slice) else key
        bounds = [x for run in runs for x in _bounds(run) if x is not None]
        dtype = result_type(0, *(abs(x) if np.iscomplexobj(x) else x for x in bounds))
        if isinstance(key, slice):
            return cast(_points(key), dtype)
        lines = [_points(run, dtype) for run in runs]
        grids = meshgrid(*lines, copy=False, sparse=self.sparse, indexing="ij")
        return grids if self.sparse else creation.asarray(grids)


class Joiner:
    """Indexed with arrays, numbers and slices, joins them. A string in front may say how."""

    def __init__(self, theirs: Any, axis: int, ndmin: int, place: int) -> None:
        self._theirs, self._options = theirs, (axis, ndmin, place)

    def __getitem__(self, key: Any) -> Any:
        try:
            return self._join(list(key) if isinstance(key, tuple) else [key])
        except NotNumbersError:
            return in_client(self._theirs.__getitem__, (key,), {})

    def _join(self, items: list[Any]) -> Tensor:
        axis, ndmin, place = self._options
        if items and isinstance(items[0], str) and items[0].replace("-", "")[:1].isdigit():
            given = [int(number) for number in items.pop(0).split(",")]
            axis, ndmin, place = (*given, *self._options[len(given) :])
        require(items, "there is nothing to join")
        items = [_points(x) if isinstance(x, slice) else x for x in items]
        parts = tensors(*items)
        dtype = result_type(*with_scalars(items, parts))
        for number, part in enumerate(parts):
            own, padded = part.ndim, with_axes(cast(part, dtype), ndmin)
            if 0 < own < ndmin:
                first = place + ndmin - own + 1 if place < 0 else place
                padded = moveaxis(padded, [*range(-own, 0)], [*range(first, first + own)])
            parts[number] = padded
        return concat(parts, axis)


mgrid = Grid(sparse=False)
ogrid = Grid(sparse=True)
r_ = Joiner(np.r_, 0, 1, -1)
c_ = Joiner(np.c_, -1, 2, 0)
