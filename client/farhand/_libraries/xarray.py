"""What xarray would hand to SciPy, pandas or bottleneck, done with ops instead."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import sys
from typing import Any

import numpy as np

from farhand._libraries.hooks import for_tensors

_MAX_SPLINE_POINTS = 4096  # since finding a spline's weights takes the square of that


def _index_as_numpy(theirs: Any, adapter: Any, *arguments: Any) -> Any:
    """xarray asks of the Array API only what all its libraries can do. A tensor can do more."""
    adapter = sys.modules[type(adapter).__module__].NdArrayLikeIndexingAdapter(adapter.array)
    return getattr(adapter, theirs.__name__)(*arguments)


_ADAPTER = "xarray.core.indexing.ArrayApiIndexingAdapter"
for_tensors(f"{_ADAPTER}._vindex_get", "self indexer", "self.array")(_index_as_numpy)
for_tensors(f"{_ADAPTER}._vindex_set", "self indexer value", "self.array")(_index_as_numpy)
for_tensors(f"{_ADAPTER}._oindex_set", "self indexer value", "self.array")(_index_as_numpy)


@for_tensors(
    "xarray.core.missing.interpolate_variable", "var indexes_coords method kwargs", "var._data"
)
def _interpolate(theirs: Any, var: Any, coordinates: Any, *, method: str, kwargs: Any) -> Any:
    """xarray interpolates stand-ins for the data, which tells what to take and how to weigh it."""
    fill = kwargs.get("fill_value", math.nan)
    extrapolates = fill == "extrapolate" if isinstance(fill, str) else fill is None
    is_simple = coordinates and (extrapolates or np.ndim(fill) == 0)
    is_simple = is_simple and all(var.sizes[dim] > 1 for dim in coordinates)
    if is_simple and len(coordinates) > 1 and method in ("linear", "nearest"):
        fill = "extrapolate" if extrapolates else fill
    elif not is_simple or len(coordinates) > 1 or fill is None:
        return theirs(var, coordinates, method=method, kwargs=kwargs)
    options = {**kwargs, "fill_value": fill if extrapolates else math.nan}

    def of(dims: Any, stand_in: Any, dim: str) -> Any:
        data = type(var)(dims, stand_in).to_base_variable()
        return theirs(data, {dim: coordinates[dim]}, method=method, kwargs=options)

    dim, (_, new) = next(iter(coordinates.items()))
    if method in ("linear", "slinear", "nearest"):
        places = {dim: of(dim, np.arange(float(var.sizes[dim])), dim) for dim in coordinates}
        result = _between(var, places, method)
        is_inside = functools.reduce(operator.and_, (x.notnull() for x in places.values()))
    elif method in ("quadratic", "cubic") and _suits_a_matrix(var, dim, new):
        weights = of(("__old__", dim), np.eye(var.sizes[dim]), dim)
        is_inside = weights.notnull().all("__old__")
        var = var.transpose(..., dim)
        data = np.tensordot(var.data, weights.transpose("__old__", ...).data, 1)
        result = type(var)((*var.dims[:-1], *is_inside.dims), data)
    else:
        return theirs(var, coordinates, method=method, kwargs=kwargs)
    if not is_inside.all():
        is_known = functools.reduce(operator.and_, (x.notnull() for _, x in coordinates.values()))
        result = result.where(is_inside, math.nan if extrapolates else fill)
        if not is_known.all():  # a point that is missing is not outside
            result = result.where(is_inside | is_known)
    result.attrs = var.attrs
    return result


def _suits_a_matrix(var: Any, dim: str, new: Any) -> bool:
    return var.sizes[dim] <= _MAX_SPLINE_POINTS and not {*new.dims} & {*var.dims} - {dim}


def _between(var: Any, places: dict[str, Any], method: str) -> Any:
    """Weighs the corners of the cell around each fractional position."""
    places = {dim: x.fillna(0) for dim, x in places.items()}
    if method == "nearest":
        nearest = var.isel({dim: x.round().astype(int) for dim, x in places.items()})
        return nearest if var.dtype.kind in "fc" else nearest.astype(float)
    sides = []
    for dim, x in places.items():
        # Which cell has a point on its edge decides where a NaN spreads. This is SciPy's choice.
        low = np.ceil(x) - 1 if len(places) == 1 and method == "linear" else np.floor(x)
        low = low.clip(0, var.sizes[dim] - 2).astype(int)
        sides.append([(low, 1 - (x - low)), (low + 1, x - low)])
    terms = (
        var.isel(dict(zip(places, [index for index, _ in corner], strict=True)))
        * math.prod(weight for _, weight in corner)
        for corner in itertools.product(*sides)
    )
    return functools.reduce(operator.add, terms)


@for_tensors("xarray.core.duck_array_ops._push", "array n axis", "array")
def _fill_forward(theirs: Any, x: Any, n: int | None = None, axis: int = -1) -> Any:
    shape = [-1 if one == axis % x.ndim else 1 for one in range(x.ndim)]
    places = np.arange(x.shape[axis], like=x).reshape(shape)
    last = np.maximum.accumulate(np.where(np.isnan(x), 0, places), axis)
    if n is not None and n < x.shape[axis]:
        last = np.where(places - last <= n, last, places)
    return np.take_along_axis(x, last, axis)


@for_tensors("xarray.core.nputils.nanfirst", "values axis keepdims", "values")
def _first_number(theirs: Any, x: Any, axis: Any, keepdims: bool = False) -> Any:
    (axis,) = np.atleast_1d(axis).tolist()
    found = np.take_along_axis(x, np.argmax(x == x, axis, keepdims=True), axis)
    return found if keepdims else found.squeeze(axis)


@for_tensors("xarray.core.nputils.nanlast", "values axis keepdims", "values")
def _last_number(theirs: Any, x: Any, axis: Any, keepdims: bool = False) -> Any:
    return _first_number(theirs, np.flip(x, axis), axis, keepdims)
