"""Functions that make arrays. `order` has no effect, since a device chooses its own layout."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand._array import creation, elementwise
from farhand._array.data_types import astype as cast_to
from farhand._array.data_types import result_type
from farhand._array.manipulation import moveaxis, with_axes
from farhand._array.searching import where
from farhand._base.conversion import to_int, to_ints
from farhand._tensor.arguments import as_given, optional
from farhand._tensor.flat import Flat
from farhand._tensor.layouts import is_contiguous
from farhand._tensor.tensor import Tensor
from farhand.numpy._operands import cast, checked, counting, lined_up, tensor, tensors, with_scalars
from farhand.numpy._operands import require as need
from farhand.numpy._routing import LeftToNumPy, implements, numpys
from farhand_core.dtypes import BUILTIN, float64
from farhand_core.specs import SCALAR_SPECS

_converts = implements(converts=True)


def _place(device: Any, like: Any = None, order: Any = None) -> Any:
    need(order in (None, *"CFAKcfak"), f"the order is 'C', 'F', 'A' or 'K', not {order!r}")
    if device is None and isinstance(like, Tensor):
        return like.device
    return None if device == "cpu" else device


def _converted(a: Any, dtype: Any, device: Any, copy: bool | None) -> Tensor:
    if isinstance(a, Flat):
        a = a[:]
    elif hasattr(a, "dims") and isinstance(getattr(a, "data", None), Tensor):  # a `DataArray`
        a = a.data
    return creation.asarray(a, dtype, device=device, copy=copy)


@_converts
def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    ndmax: int = 0,
    like: Any = None,
) -> Tensor:
    if ndmax:
        raise LeftToNumPy
    return with_axes(_converted(object, dtype, _place(None, like, order), copy), ndmin)


@_converts
def asarray(
    a: Any,
    dtype: Any = None,
    order: Any = None,
    *,
    device: Any = None,
    copy: bool | None = None,
    like: Any = None,
) -> Tensor:
    return _converted(a, dtype, _place(device, like, order), copy)


asanyarray = implements(name="asanyarray", converts=True)(asarray)


@_converts
def ascontiguousarray(a: Any, dtype: Any = None, *, like: Any = None) -> Tensor:
    x = with_axes(_converted(a, dtype, _place(None, like), None), 1)
    return x if is_contiguous(x) else x.copy()


@_converts
def asfortranarray(a: Any, dtype: Any = None, *, like: Any = None) -> Tensor:
    return ascontiguousarray(_converted(a, dtype, _place(None, like), None).T).T


@_converts
def asarray_chkfinite(a: Any, dtype: Any = None, order: Any = None) -> Tensor:
    x = _converted(a, dtype, _place(None, None, order), None)
    checked(x, elementwise.isfinite(x), "the array must not contain infinities or NaNs")
    return x


@_converts
def require(a: Any, dtype: Any = None, requirements: Any = None, *, like: Any = None) -> Tensor:
    x = _converted(a, dtype, _place(None, like), None)
    wanted = {flag[0].upper() for flag in requirements or ()}
    need(not {"C", "F"} <= wanted, "require: can't give both C and Fortran order")
    if x._source and wanted & {"O", "W"}:
        x = x.copy()
    if x.ndim and wanted & {"C", "F"}:
        return ascontiguousarray(x) if "C" in wanted else asfortranarray(x)
    return x


@numpys
def copy(a: Any, order: Any = "K", subok: bool = False) -> Tensor:
    return creation.array(a)


@numpys
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    return cast_to(tensor(x), dtype, copy=copy, device=_place(device))


@_converts
def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    return creation.from_dlpack(x, device=_place(device), copy=copy)


def _constant(name: str) -> Callable[..., Tensor]:
    def make(
        shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None
    ) -> Tensor:
        return creation.full(
            shape,
            int(name == "ones"),
            float64 if dtype is None else dtype,
            device=_place(device, like, order),
        )

    return implements(name=name)(make)


def _constant_like(name: str) -> Callable[..., Tensor]:
    def make(
        a: Any,
        dtype: Any = None,
        order: Any = "K",
        subok: bool = True,
        shape: Any = None,
        *,
        device: Any = None,
    ) -> Tensor:
        return _like(a, int(name == "ones_like"), dtype, shape, _place(device, None, order))

    return implements(name=name)(make)


def _like(a: Any, value: Any, dtype: Any, shape: Any, device: Any) -> Tensor:
    if shape is None:
        return creation.full_like(a, value, dtype, device=device)
    a = as_given(a)
    return creation.full(
        shape, value, a.dtype if dtype is None else dtype, device=_place(device, a)
    )


empty, zeros, ones = map(_constant, ("empty", "zeros", "ones"))
empty_like, zeros_like, ones_like = map(_constant_like, ("empty_like", "zeros_like", "ones_like"))


@numpys
def full(
    shape: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "C",
    *,
    device: Any = None,
    like: Any = None,
) -> Tensor:
    return creation.full(shape, fill_value, dtype, device=_place(device, like, order))


@numpys
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Tensor:
    return _like(a, fill_value, dtype, shape, _place(device, None, order))


@numpys
def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: Any = float,
    order: Any = "C",
    *,
    device: Any = None,
    like: Any = None,
) -> Tensor:
    return creation.eye(N, M, k, dtype, device=_place(device, like, order))


@numpys
def identity(n: int, dtype: Any = None, *, like: Any = None) -> Tensor:
    return creation.eye(n, dtype=dtype, device=_place(None, like))


@numpys
def arange(
    start_or_stop: Any = None,
    /,
    stop: Any = None,
    step: Any = 1,
    dtype: Any = None,
    *,
    device: Any = None,
    like: Any = None,
    start: Any = None,
) -> Tensor:
    start = start if start_or_stop is None else start_or_stop
    bounds = [x for x in (start, stop, step) if x is not None]
    if any(isinstance(x, str | complex | np.datetime64 | np.timedelta64) for x in bounds):
        raise LeftToNumPy
    start = 0 if start is None and stop is not None else start
    return creation.arange(start, stop, step, dtype, device=_place(device, like))


@numpys
def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    device = _place(device, start if isinstance(start, Tensor) else stop)
    if np.ndim(start) or np.ndim(stop):
        points = _spaced(start, stop, num, endpoint, dtype)
        points = points if device is None else points.to_device(device)
    else:
        points = creation.linspace(start, stop, num, dtype=dtype, device=device, endpoint=endpoint)
    points = moveaxis(points, 0, axis) if axis else points
    if not retstep:
        return points
    start, stop = (x if type(x) in SCALAR_SPECS else as_given(x) for x in (start, stop))
    steps = to_int(num, "num") - bool(endpoint)
    return points, np.subtract(stop * 1.0, start * 1.0) / steps if steps > 0 else np.nan


def _spaced(start: Any, stop: Any, num: int, endpoint: bool, dtype: Any) -> Tensor:
    """Is `linspace` between bounds that have axes."""
    need(to_int(num, "num") >= 0, f"linspace: can't make {num} points")
    first, last = tensors(start, stop)
    wide = result_type(*with_scalars((start, stop), (first, last)), 1.0)
    first, last = cast(first, wide), cast(last, wide)
    step = (last - first) / max(num - bool(endpoint), 1)
    points = lined_up(cast(counting(num, step), wide), 0, step.ndim + 1) * step + first
    if endpoint and num > 1:
        points[-1] = last
    is_whole = dtype is not None and np.dtype(dtype).kind in "iu"
    return cast(elementwise.floor(points) if is_whole else points, dtype)


@numpys
def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Tensor:
    """Returns `base` to the power of each of `linspace(start, stop, num, endpoint)`."""
    if type(base) not in SCALAR_SPECS and np.ndim(base := as_given(base)):
        ends = tensors(start, stop, base)
        ndim = max(x.ndim for x in ends)
        start, stop, base = (with_axes(x, ndim) for x in ends)
    powers = elementwise.pow(base, linspace(start, stop, num, endpoint))
    return cast(moveaxis(powers, 0, axis) if axis else powers, dtype)


@numpys
def geomspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Tensor:
    first, last = tensors(start, stop)
    wide = result_type(first, last, float64, *optional(dtype))
    first, last = cast(first, wide), cast(last, wide)
    # The sequence is turned onto the positive real axis, where it has a logarithm, and back.
    turn = elementwise.sign(first)
    exponents = linspace(
        elementwise.log10(first / turn), elementwise.log10(last / turn), num, endpoint
    )
    points = 10.0**exponents * turn
    if len(points):
        points[0] = first
    if len(points) > 1 and endpoint:
        points[-1] = last
    is_valid = (as_given(start) != 0) & (as_given(stop) != 0)
    points = checked(points, is_valid, "geomspace: a geometric sequence can't include zero")
    return cast(moveaxis(points, 0, axis) if axis else points, dtype)


@numpys
def meshgrid(
    *xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Tensor, ...]:
    grids = creation.grids(tensors(*xi), indexing, sparse=sparse)
    return tuple(x.copy() if copy else x for x in grids)


@numpys
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    sizes = to_ints(tuple(dimensions), "a size")
    lines = [creation.arange(size, dtype=dtype) for size in sizes]
    grids = meshgrid(*lines, copy=False, sparse=sparse, indexing="ij")
    if sparse:
        return grids
    return creation.asarray(grids) if grids else creation.empty(0, dtype)


@numpys
def fromfunction(
    function: Any, shape: Any, *, dtype: Any = float, like: Any = None, **kwargs: Any
) -> Any:
    return function(*creation.asarray(indices(shape, dtype), device=_place(None, like)), **kwargs)


@numpys
def tri(
    N: int, M: int | None = None, k: int = 0, dtype: Any = float, *, like: Any = None
) -> Tensor:
    rows, columns = (counting(to_int(size, "a size"), like) for size in (N, N if M is None else M))
    return cast(rows[:, None] + to_int(k, "k") >= columns, dtype)


@numpys
def tril(m: Any, k: int = 0) -> Tensor:
    return creation.tril(tensor(m), k)


@numpys
def triu(m: Any, k: int = 0) -> Tensor:
    return creation.triu(tensor(m), k)


@numpys
def diag(v: Any, k: int = 0) -> Tensor:
    return creation.diag(tensor(v), k)


@numpys
def diagflat(v: Any, k: int = 0) -> Tensor:
    return creation.diag(tensor(v).reshape(-1), k)


@numpys
def vander(x: Any, N: int | None = None, increasing: bool = False) -> Tensor:
    x = tensor(x)
    need(x.ndim == 1, f"vander: needs a vector, not the shape {x.shape}")
    powers = counting(count := len(x) if N is None else to_int(N, "N"), x)
    need(count >= 0, f"vander: can't make {count} columns")
    columns = where(powers == 0, 1, cast(x, np.promote_types(x.dtype, int))[:, None]).cumprod(1)
    return columns if increasing else columns[:, ::-1].copy()


class _Archive(np.lib.npyio.NpzFile):
    """An `.npz` file whose members are uploaded as they are read."""

    def __getitem__(self, key: str) -> Any:
        return _uploaded(super().__getitem__(key))


def _uploaded(found: Any, like: Any = None) -> Any:
    if type(found) is np.lib.npyio.NpzFile:
        found.__class__ = _Archive
    is_numbers = type(found) is np.ndarray and found.dtype.name in BUILTIN
    return creation.asarray(found, device=_place(None, like)) if is_numbers else found


def _reader(name: str) -> Callable[..., Any]:
    """Returns a function that reads as NumPy's does, in this process, and makes a tensor."""

    def read(*args: Any, like: Any = None, **kwargs: Any) -> Any:
        return _uploaded(getattr(np, name)(*args, **kwargs), like)

    return implements(converts=True)(functools.wraps(getattr(np, name), ["__name__"])(read))


frombuffer, fromfile, fromiter, fromstring = map(
    _reader, ("frombuffer", "fromfile", "fromiter", "fromstring")
)
genfromtxt, load, loadtxt = map(_reader, ("genfromtxt", "load", "loadtxt"))
