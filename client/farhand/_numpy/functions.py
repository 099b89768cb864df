"""NumPy's functions on tensors. Those listed here run where the tensors are."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import farhand as fh
from farhand import fft, linalg
from farhand._numpy import counterparts
from farhand._numpy.fallback import on_host
from farhand._tensor import Tensor


class Route(NamedTuple):
    """How the arguments of a NumPy function reach ours.

    Attributes:
        operands: How many leading arguments stay positional. `None` means all.
        options: Our keywords for the arguments that follow those.
    """

    function: Callable[..., Any]
    operands: int | None = None
    options: tuple[str, ...] = ()


_ONE_AXIS = ("n", "axis", "norm")
_MANY_AXES = ("s", "axes", "norm")

_ROUTES: dict[Callable[..., Any], Route] = {
    np.all: Route(Tensor.all),
    np.allclose: Route(counterparts.allclose),
    np.amax: Route(Tensor.max),
    np.amin: Route(Tensor.min),
    np.any: Route(Tensor.any),
    np.append: Route(counterparts.append),
    np.argmax: Route(Tensor.argmax),
    np.argmin: Route(Tensor.argmin),
    np.argsort: Route(Tensor.argsort),
    np.around: Route(Tensor.round),
    np.array_equal: Route(counterparts.array_equal),
    np.array_split: Route(counterparts.array_split),
    np.astype: Route(Tensor.astype),
    np.atleast_1d: Route(counterparts.atleast_1d),
    np.atleast_2d: Route(counterparts.atleast_2d),
    np.bincount: Route(fh.bincount),
    np.broadcast_arrays: Route(fh.broadcast_arrays),
    np.broadcast_to: Route(fh.broadcast_to),
    np.can_cast: Route(fh.can_cast),
    np.clip: Route(fh.clip),
    np.column_stack: Route(counterparts.column_stack),
    np.concatenate: Route(fh.concat, 1, ("axis",)),
    np.copy: Route(Tensor.copy),
    np.count_nonzero: Route(fh.count_nonzero, 1, ("axis",)),
    np.cumprod: Route(Tensor.cumprod),
    np.cumsum: Route(Tensor.cumsum),
    np.cumulative_prod: Route(fh.cumulative_prod),
    np.cumulative_sum: Route(fh.cumulative_sum),
    np.diag: Route(counterparts.diag),
    np.diagonal: Route(Tensor.diagonal),
    np.diff: Route(fh.diff, 1, ("n", "axis")),
    np.dot: Route(counterparts.dot),
    np.einsum: Route(counterparts.einsum),
    np.empty_like: Route(fh.empty_like, 1, ("dtype",)),
    np.expand_dims: Route(fh.expand_dims),
    np.flip: Route(fh.flip, 1, ("axis",)),
    np.fliplr: Route(lambda m: fh.flip(m, axis=1)),
    np.flipud: Route(lambda m: fh.flip(m, axis=0)),
    np.full_like: Route(fh.full_like, 2, ("dtype",)),
    np.hstack: Route(counterparts.hstack),
    np.imag: Route(lambda val: val.imag),
    np.isclose: Route(counterparts.isclose),
    np.iscomplexobj: Route(lambda x: x.dtype.kind == "c"),
    np.isin: Route(fh.isin),
    np.isrealobj: Route(lambda x: x.dtype.kind != "c"),
    np.matrix_transpose: Route(fh.matrix_transpose),
    np.max: Route(Tensor.max),
    np.mean: Route(Tensor.mean),
    np.median: Route(fh.median, 1, ("axis",)),
    np.meshgrid: Route(fh.meshgrid),
    np.min: Route(Tensor.min),
    np.moveaxis: Route(fh.moveaxis),
    np.ndim: Route(lambda a: a.ndim),
    np.nonzero: Route(fh.nonzero),
    np.ones_like: Route(fh.ones_like, 1, ("dtype",)),
    np.outer: Route(counterparts.outer),
    np.pad: Route(counterparts.pad),
    np.prod: Route(Tensor.prod),
    np.ravel: Route(Tensor.ravel),
    np.real: Route(lambda val: val.real),
    np.repeat: Route(fh.repeat, 2, ("axis",)),
    np.reshape: Route(fh.reshape),
    np.result_type: Route(fh.result_type),
    np.roll: Route(fh.roll, 2, ("axis",)),
    np.round: Route(Tensor.round),
    np.searchsorted: Route(fh.searchsorted, 2, ("side", "sorter")),
    np.shape: Route(lambda a: a.shape),
    np.size: Route(counterparts.size),
    np.sort: Route(counterparts.sort),
    np.split: Route(counterparts.split),
    np.squeeze: Route(fh.squeeze),
    np.stack: Route(fh.stack, 1, ("axis",)),
    np.std: Route(Tensor.std),
    np.sum: Route(Tensor.sum),
    np.swapaxes: Route(Tensor.swapaxes),
    np.take: Route(fh.take, 2, ("axis",)),
    np.take_along_axis: Route(fh.take_along_axis, 2, ("axis",)),
    np.tensordot: Route(fh.tensordot, 2, ("axes",)),
    np.tile: Route(fh.tile),
    np.trace: Route(Tensor.trace),
    np.transpose: Route(lambda a, axes=None: a.transpose(axes)),
    np.tril: Route(fh.tril, 1, ("k",)),
    np.triu: Route(fh.triu, 1, ("k",)),
    np.unique: Route(counterparts.unique),
    np.unique_all: Route(fh.unique_all),
    np.unique_counts: Route(fh.unique_counts),
    np.unique_inverse: Route(fh.unique_inverse),
    np.unique_values: Route(fh.unique_values),
    np.unstack: Route(fh.unstack),
    np.var: Route(Tensor.var),
    np.vstack: Route(counterparts.vstack),
    np.where: Route(counterparts.where),
    np.zeros_like: Route(fh.zeros_like, 1, ("dtype",)),
    np.fft.fft: Route(fft.fft, 1, _ONE_AXIS),
    np.fft.fft2: Route(fft.fft2, 1, _MANY_AXES),
    np.fft.fftn: Route(fft.fftn, 1, _MANY_AXES),
    np.fft.fftshift: Route(fft.fftshift, 1, ("axes",)),
    np.fft.ifft: Route(fft.ifft, 1, _ONE_AXIS),
    np.fft.ifft2: Route(fft.ifft2, 1, _MANY_AXES),
    np.fft.ifftn: Route(fft.ifftn, 1, _MANY_AXES),
    np.fft.ifftshift: Route(fft.ifftshift, 1, ("axes",)),
    np.fft.irfft: Route(fft.irfft, 1, _ONE_AXIS),
    np.fft.irfft2: Route(fft.irfft2, 1, _MANY_AXES),
    np.fft.irfftn: Route(fft.irfftn, 1, _MANY_AXES),
    np.fft.rfft: Route(fft.rfft, 1, _ONE_AXIS),
    np.fft.rfft2: Route(fft.rfft2, 1, _MANY_AXES),
    np.fft.rfftn: Route(fft.rfftn, 1, _MANY_AXES),
    np.linalg.cholesky: Route(linalg.cholesky, 1),
    np.linalg.det: Route(linalg.det),
    np.linalg.eigh: Route(linalg.eigh, 1),
    np.linalg.eigvalsh: Route(linalg.eigvalsh, 1),
    np.linalg.inv: Route(linalg.inv),
    np.linalg.matrix_norm: Route(linalg.matrix_norm),
    np.linalg.matrix_power: Route(linalg.matrix_power),
    np.linalg.norm: Route(linalg.norm),
    np.linalg.qr: Route(counterparts.qr),
    np.linalg.slogdet: Route(linalg.slogdet),
    np.linalg.solve: Route(linalg.solve),
    np.linalg.svd: Route(linalg.svd, 1, ("full_matrices",)),
    np.linalg.svdvals: Route(linalg.svdvals),
    np.linalg.vector_norm: Route(linalg.vector_norm),
}

_WRITE_TO_FIRST = {np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask}

_NOT_GIVEN = inspect.signature(np.sum).parameters["keepdims"].default

_signature = functools.cache(inspect.signature)


def call_function(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Implements `Tensor.__array_function__`."""
    if function in _ROUTES:
        result = _follow(_ROUTES[function], args, kwargs)
        if result is not NotImplemented:
            return result
    # Without its dispatcher, the function can't send a tensor that we missed back here.
    implementation = getattr(function, "__wrapped__", function)
    return on_host(implementation, args, kwargs, args[:1] if function in _WRITE_TO_FIRST else ())


def _follow(route: Route, args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns our function's result, or `NotImplemented` if it can't take these arguments."""
    operands, rest = args[: route.operands], args[len(args[: route.operands]) :]
    if len(rest) > len(route.options):
        return NotImplemented
    given = dict(zip(route.options, rest, strict=False), **kwargs)
    options = {name: value for name, value in given.items() if value is not _NOT_GIVEN}
    if options.get("out", ...) is None:
        del options["out"]
    try:
        _signature(route.function).bind(*operands, **options)
    except TypeError:
        return NotImplemented
    return route.function(*operands, **options)
