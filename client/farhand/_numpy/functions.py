"""NumPy's functions on tensors. Those listed here run where the tensors are."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand import fft, linalg
from farhand._array import (
    comparison,
    creation,
    data_types,
    distributions,
    manipulation,
    products,
    searching,
    sets,
    statistics,
)
from farhand._base.conversion import NotNumbersError
from farhand._numpy import counterparts, formulas
from farhand._numpy.fallback import on_host
from farhand._tensor.arguments import as_tensors
from farhand._tensor.tensor import Tensor
from farhand_core.dtypes import as_dtype


def _namesakes(theirs: Any, ours: Any, *, but: set[str]) -> dict[Any, Any]:
    return {getattr(theirs, name): getattr(ours, name) for name in set(ours.__all__) - but}


# Each of ours takes NumPy's arguments in NumPy's order, though it may lack the later ones.
_ROUTES: dict[Callable[..., Any], Callable[..., Any]] = {
    np.all: Tensor.all,
    np.allclose: comparison.allclose,
    np.amax: Tensor.max,
    np.amin: Tensor.min,
    np.angle: formulas.angle,
    np.any: Tensor.any,
    np.append: counterparts.append,
    np.argmax: Tensor.argmax,
    np.argmin: Tensor.argmin,
    np.argpartition: counterparts.argpartition,
    np.argsort: counterparts.argsort,
    np.argwhere: counterparts.argwhere,
    np.around: Tensor.round,
    np.array_equal: counterparts.array_equal,
    np.array_split: manipulation.array_split,
    np.astype: Tensor.astype,
    np.atleast_1d: counterparts.atleast_1d,
    np.atleast_2d: counterparts.atleast_2d,
    np.atleast_3d: counterparts.atleast_3d,
    np.average: formulas.average,
    np.bincount: searching.bincount,
    np.broadcast_arrays: manipulation.broadcast_arrays,
    np.broadcast_to: manipulation.broadcast_to,
    np.can_cast: data_types.can_cast,
    np.clip: counterparts.clip,
    np.column_stack: counterparts.column_stack,
    np.concatenate: manipulation.concatenate,
    np.copy: lambda a: creation.array(a),
    np.corrcoef: formulas.corrcoef,
    np.count_nonzero: searching.count_nonzero,
    np.cov: distributions.cov,
    np.cross: formulas.cross,
    np.cumprod: Tensor.cumprod,
    np.cumsum: Tensor.cumsum,
    np.cumulative_prod: statistics.cumulative_prod,
    np.cumulative_sum: statistics.cumulative_sum,
    np.diag: creation.diag,
    np.diagonal: Tensor.diagonal,
    np.diff: statistics.diff,
    np.digitize: counterparts.digitize,
    np.dot: products.dot,
    np.dsplit: counterparts.dsplit,
    np.dstack: counterparts.dstack,
    np.einsum: counterparts.einsum,
    np.empty_like: creation.empty_like,
    np.expand_dims: manipulation.expand_dims,
    np.fill_diagonal: counterparts.fill_diagonal,
    np.flatnonzero: lambda a: searching.nonzero(a.reshape(-1))[0],
    np.flip: manipulation.flip,
    np.fliplr: lambda m: manipulation.flip(m, axis=1),
    np.flipud: lambda m: manipulation.flip(m, axis=0),
    np.full_like: creation.full_like,
    np.gradient: formulas.gradient,
    np.histogram: counterparts.histogram,
    np.hsplit: counterparts.hsplit,
    np.hstack: manipulation.hstack,
    np.imag: lambda val: val.imag,
    np.inner: formulas.inner,
    np.interp: formulas.interp,
    np.isclose: comparison.isclose,
    np.iscomplexobj: lambda x: x.dtype.kind == "c",
    np.isin: sets.isin,
    np.isrealobj: lambda x: x.dtype.kind != "c",
    np.kron: formulas.kron,
    np.matrix_transpose: products.matrix_transpose,
    np.max: Tensor.max,
    np.may_share_memory: counterparts.may_share_memory,
    np.mean: Tensor.mean,
    np.median: statistics.median,
    np.meshgrid: creation.meshgrid,
    np.min: Tensor.min,
    np.moveaxis: manipulation.moveaxis,
    np.nan_to_num: counterparts.nan_to_num,
    np.nanmax: formulas.nanmax,
    np.nanmean: formulas.nanmean,
    np.nanmin: formulas.nanmin,
    np.nanstd: formulas.nanstd,
    np.nansum: formulas.nansum,
    np.nanvar: formulas.nanvar,
    np.ndim: lambda a: a.ndim,
    np.nonzero: searching.nonzero,
    np.ones_like: creation.ones_like,
    np.outer: products.outer,
    np.pad: counterparts.pad,
    np.partition: counterparts.partition,
    np.percentile: distributions.percentile,
    np.prod: Tensor.prod,
    np.ptp: formulas.ptp,
    np.quantile: distributions.quantile,
    np.ravel: Tensor.ravel,
    np.real: lambda val: val.real,
    np.repeat: manipulation.repeat,
    np.reshape: counterparts.reshape,
    np.result_type: data_types.result_type,
    np.roll: manipulation.roll,
    np.rollaxis: counterparts.rollaxis,
    np.rot90: counterparts.rot90,
    np.round: Tensor.round,
    np.searchsorted: searching.searchsorted,
    np.shape: lambda a: a.shape,
    np.shares_memory: counterparts.shares_memory,
    np.size: counterparts.size,
    np.sort: counterparts.sort,
    np.split: manipulation.split,
    np.squeeze: manipulation.squeeze,
    np.stack: manipulation.stack,
    np.std: Tensor.std,
    np.sum: Tensor.sum,
    np.swapaxes: Tensor.swapaxes,
    np.take: searching.take,
    np.take_along_axis: searching.take_along_axis,
    np.tensordot: products.tensordot,
    np.tile: manipulation.tile,
    np.trace: Tensor.trace,
    np.transpose: manipulation.transpose,
    np.trapezoid: formulas.trapezoid,
    np.tril: creation.tril,
    np.triu: creation.triu,
    np.unique: sets.unique,
    np.unique_all: sets.unique_all,
    np.unique_counts: sets.unique_counts,
    np.unique_inverse: sets.unique_inverse,
    np.unique_values: sets.unique_values,
    np.unstack: manipulation.unstack,
    np.var: Tensor.var,
    np.vdot: formulas.vdot,
    np.vsplit: counterparts.vsplit,
    np.vstack: manipulation.vstack,
    np.where: counterparts.where,
    np.zeros_like: creation.zeros_like,
    **_namesakes(np.fft, fft, but={"fftfreq", "rfftfreq"}),
    **_namesakes(np.linalg, linalg, but={"LinAlgError", "eig", "eigvals"}),
    np.linalg.matrix_rank: counterparts.matrix_rank,
    np.linalg.pinv: counterparts.pinv,
    np.linalg.qr: counterparts.qr,
    np.linalg.svd: counterparts.svd,
}

# The arguments that NumPy's functions write to, besides `out`.
_TARGETS: dict[Callable[..., Any], str] = {
    np.copyto: "dst",
    np.fill_diagonal: "a",
    np.place: "arr",
    np.put: "a",
    np.put_along_axis: "arr",
    np.putmask: "a",
}

# Before NumPy 2.4, its compiled functions don't tell their parameters.
_PARAMETERS: dict[Callable[..., Any], tuple[str, ...]] = {
    np.concatenate: ("arrays", "axis", "out"),
    np.copyto: ("dst",),
    np.dot: ("a", "b", "out"),
    np.putmask: ("a",),
}

_NOT_GIVEN = inspect.signature(np.sum).parameters["keepdims"].default


def call_function(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Implements `Tensor.__array_function__`."""
    if function in _ROUTES:
        result = follow(_ROUTES[function], args, kwargs)
        if result is not NotImplemented:
            return result
    named = dict(zip(_parameters(function), args, strict=False)) | kwargs
    written = [named.get("out"), named.get(_TARGETS.get(function, "out"))]
    if named.get("overwrite_input"):
        written.append(named["a"])
    # Without its dispatcher, the function can't send a tensor that we missed back here.
    return on_host(getattr(function, "__wrapped__", function), args, kwargs, written)


def follow(ours: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns our function's result, or `NotImplemented` if it can't take these arguments."""
    options = {name: value for name, value in kwargs.items() if value is not _NOT_GIVEN}
    if options.get("out", ...) is None:
        del options["out"]
    if not _takes(ours, len(args), tuple(options)) or not _can_hold(options.get("dtype")):
        return NotImplemented
    if getattr(Tensor, ours.__name__, None) is ours and not isinstance(args[0], Tensor):
        args = (*as_tensors(args[0]), *args[1:])  # as in `np.sum(array, out=tensor)`
    try:
        return ours(*args, **options)
    except NotNumbersError:  # as in `np.where(mask, "red", "blue")`
        return NotImplemented


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    """Returns the names of the arguments that a NumPy function takes by position."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return _PARAMETERS.get(function, ())
    return tuple(one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD)


def _can_hold(dtype: Any) -> bool:
    try:
        return dtype is None or as_dtype(dtype) is not None
    except TypeError:  # as in `np.empty_like(x, dtype=object)`
        return False


@functools.lru_cache(maxsize=1024)
def _takes(function: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
