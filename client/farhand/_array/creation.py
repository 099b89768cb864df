"""Functions that make tensors.

Each puts its result on `device`, else on the device of the enclosing scope, else on the default
device. Those that are given a tensor put it on `device`, else on that tensor's.
"""

from __future__ import annotations

import numbers
from typing import Any, Literal

import numpy as np

from farhand._array.manipulation import broadcast_to, reshape, stack
from farhand._base import background, dlpack
from farhand._base.conversion import Ints, check_storable, to_array, to_int, to_ints
from farhand._runtime.dispatch import dispatch
from farhand._runtime.recorder import require_constants
from farhand._runtime.scope import DeviceLike, creation_device, resolve
from farhand._runtime.tracing import current_trace
from farhand._tensor.arguments import as_given
from farhand._tensor.protocols import DLPACK_CPU
from farhand._tensor.tensor import Tensor, apply, as_operand, as_tensor, holds_tensors
from farhand_core.dtypes import BUILTIN, DType, as_dtype, float64, int64, is_bfloat16
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.net.waits import twin
from farhand_core.ops import creation as ops
from farhand_core.ops.base.operands import check_castable, common_dtype
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.copies import ASTYPE
from farhand_core.ops.matrices import ON_DIAGONAL
from farhand_core.specs import SCALAR_SPECS, spec_of


def asarray(
    obj: Any, /, dtype: Any = None, *, device: DeviceLike | None = None, copy: bool | None = None
) -> Tensor:
    """Returns `obj` as a tensor: a number, nested lists, an array, a buffer or a tensor.

    Anything but a tensor is always copied, so changing it afterwards doesn't change the result.
    A tensor that already has the dtype and device is returned itself, unless `copy` is true or it
    is a scalar, which becomes a 0-d array.
    With `copy=False`, needing a copy is a `ValueError`.
    """
    dtype = None if dtype is None else as_dtype(dtype)
    if isinstance(obj, Tensor):
        return converted(obj if copy is False else obj._as_array(), dtype, device, copy)
    if copy is False:
        raise InvalidArgumentError(
            f"asarray: a tensor can't share the memory of a {type(obj).__name__}; allow a copy"
        )
    if holds_tensors(obj):
        return converted(_stacked(obj, dtype), dtype, device, None)
    if (
        isinstance(obj, np.ndarray)
        and dtype is not None
        and (obj.dtype.name in BUILTIN or is_bfloat16(obj.dtype))
    ):
        # Casting on the device spares this process a second copy of a large array.
        check_castable(obj.dtype, dtype)
        return converted(asarray(obj, device=device), dtype, None, None)
    data = to_array(obj, dtype)
    trace, target = current_trace(), creation_device(device)
    return Tensor(trace.upload(data, target) if trace else target._upload(data))._as_array()


asarray_async = twin(asarray, background.on_thread)


def array(obj: Any, /, dtype: Any = None, *, device: DeviceLike | None = None) -> Tensor:
    """Returns `obj` as a new tensor. Unlike `asarray`, it copies a tensor too."""
    return asarray(obj, dtype, device=device, copy=True)


def _stacked(nested: Any, dtype: DType | None) -> Any:
    """Joins nested lists that hold tensors, without fetching those."""
    if holds_tensors(nested):
        return stack([_stacked(item, dtype) for item in nested])
    if isinstance(nested, Tensor):
        return converted(nested, dtype, None, None)
    return nested if dtype is None else to_array(nested, dtype)


def converted(
    x: Tensor, dtype: DType | None, device: DeviceLike | None, copy: bool | None
) -> Tensor:
    """Returns `x` with a dtype and on a device, where `None` means its own."""
    target = x.device if device is None else resolve(device)
    dtype = x.dtype if dtype is None else dtype
    if dtype == x.dtype and target is x.device:
        return x.copy() if copy else x
    if copy is False:
        raise InvalidArgumentError(
            f"making {dtype} on {target} from {x.dtype} on {x.device} needs a copy"
        )
    check_castable(x.dtype, dtype)
    # The narrower of the two dtypes is the one that travels.
    if dtype.itemsize > x.dtype.itemsize:
        x = x.to_device(target)
    if dtype != x.dtype:
        x = x._alike(Tensor(dispatch(ASTYPE, [x.handle], {"dtype": dtype}, x.device)))
    return x.to_device(target)


def from_dlpack(x: Any, /, *, device: DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    """Returns another library's array as a tensor. Anything but a tensor has to be copied."""
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"from_dlpack: a {type(x).__name__} has no __dlpack__; try asarray")
    if copy is False:
        raise BufferError(f"a tensor can't share the memory of a {type(x).__name__}; allow a copy")
    if not isinstance(x, np.ndarray):
        on_cpu = tuple(x.__dlpack_device__()) == DLPACK_CPU
        x = dlpack.imported(x) if on_cpu else dlpack.imported(x, device="cpu")
    return asarray(x, device=device)


def _create(op: OpDef, operands: list[Any], device: DeviceLike | None, **attrs: Any) -> Tensor:
    target = None if device is None else resolve(device)
    return Tensor(dispatch(op, operands, attrs, target))._as_array()


def _filled(fill: Any, shape: Ints, dtype: Any, device: DeviceLike | None) -> Tensor:
    dtype = float64 if dtype is None else as_dtype(dtype)
    return _create(ops.FULL, [fill], device, shape=to_ints(shape, "a size"), dtype=dtype)


def zeros(shape: Ints, dtype: Any = None, *, device: DeviceLike | None = None) -> Tensor:
    """Returns a tensor of zeros, of float64 by default."""
    return _filled(0, shape, dtype, device)


def ones(shape: Ints, dtype: Any = None, *, device: DeviceLike | None = None) -> Tensor:
    """Returns a tensor of ones, of float64 by default."""
    return _filled(1, shape, dtype, device)


def empty(shape: Ints, dtype: Any = None, *, device: DeviceLike | None = None) -> Tensor:
    """Returns a tensor to be filled in. It starts as zeros, since a worker's memory is shared."""
    return _filled(0, shape, dtype, device)


def full(
    shape: Ints, fill_value: Any, dtype: Any = None, *, device: DeviceLike | None = None
) -> Tensor:
    """Returns a tensor filled with `fill_value`, of that value's dtype by default."""
    dtype = None if dtype is None else as_dtype(dtype)
    if dtype is not None and type(fill_value) in SCALAR_SPECS:
        check_storable(fill_value, dtype)
        return _filled(fill_value, shape, dtype, device)
    if isinstance(fill_value, Tensor) or holds_tensors(fill_value):
        fill_value = as_tensor(fill_value)
        return _filled(
            fill_value.handle, shape, fill_value.dtype if dtype is None else dtype, device
        )
    fill = to_array(fill_value, dtype)
    if fill.ndim == 0:
        check_storable(fill_value, fill.dtype)
        return _filled(fill.item(), shape, fill.dtype, device)
    return _filled(asarray(fill, device=device).handle, shape, fill.dtype, device)


def _like(x: Any, fill_value: Any, dtype: Any, device: DeviceLike | None) -> Tensor:
    x = as_given(x)
    dtype = x.dtype if dtype is None else as_dtype(dtype)
    if isinstance(x, Tensor):
        if not x._spec.known:
            return _create(ops.FULL_LIKE, [x.handle, as_operand(fill_value)], device, dtype=dtype)
        device = x.device if device is None else device
    return full(x.shape, fill_value, dtype=dtype, device=device)


def zeros_like(x: Any, /, dtype: Any = None, *, device: DeviceLike | None = None) -> Tensor:
    """Returns zeros with the shape of `x`, and by default its dtype and device."""
    return _like(x, 0, dtype, device)


def ones_like(x: Any, /, dtype: Any = None, *, device: DeviceLike | None = None) -> Tensor:
    """Returns ones with the shape of `x`, and by default its dtype and device."""
    return _like(x, 1, dtype, device)


def empty_like(x: Any, /, dtype: Any = None, *, device: DeviceLike | None = None) -> Tensor:
    """Returns a tensor to fill in, with the shape of `x` and by default its dtype and device."""
    return _like(x, 0, dtype, device)


def full_like(
    x: Any, /, fill_value: Any, dtype: Any = None, *, device: DeviceLike | None = None
) -> Tensor:
    """Returns `fill_value` in the shape of `x`, and by default with its dtype and device."""
    return _like(x, fill_value, dtype, device)


def arange(
    start: Any,
    /,
    stop: Any = None,
    step: Any = 1,
    dtype: Any = None,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """Returns the values from `start` up to but not including `stop`, `step` apart.

    With one argument, that is `stop`. The dtype is int64 if all are integers, or else float64.
    """
    if stop is None:
        start, stop = 0, start
    require_constants("arange", (start, step))
    bounds = [_real(start), _real(stop), _real(1 if step is None else step)]
    if dtype is None:
        exact = all(type(bound) is int and bound >> 63 in (0, -1) for bound in bounds)
        dtype = int64 if exact else float64
    dtype, length = as_dtype(dtype), ops.arange_length(*bounds)
    if length:
        check_storable(bounds[0], dtype)
    return _create(ops.ARANGE, bounds, device, length=length, dtype=dtype)


def _real(value: Any) -> int | float:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise InvalidTypeError(f"arange: needs real numbers, not a {type(value).__name__}")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def linspace(
    start: Any,
    stop: Any,
    /,
    num: int = 50,
    *,
    dtype: Any = None,
    device: DeviceLike | None = None,
    endpoint: bool = True,
) -> Tensor:
    """Returns `num` evenly spaced values from `start` to `stop`, which `endpoint` includes."""
    bounds = [
        x if type(x) in SCALAR_SPECS else asarray(x, device=device).handle for x in (start, stop)
    ]
    if dtype is None:
        dtype = common_dtype(*map(spec_of, bounds), SCALAR_SPECS[float])
    attrs = {"num": to_int(num, "num"), "endpoint": bool(endpoint), "dtype": as_dtype(dtype)}
    return _create(ops.LINSPACE, bounds, device, **attrs)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: Any = None,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """Returns a matrix of zeros with ones on a diagonal, `k` places above the main one."""
    rows = to_int(n_rows, "a size")
    columns = rows if n_cols is None else to_int(n_cols, "a size")
    dtype = float64 if dtype is None else as_dtype(dtype)
    return _create(ops.EYE, [to_int(k, "k")], device, rows=rows, columns=columns, dtype=dtype)


def meshgrid(*arrays: Any, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """Returns a grid of coordinates for each vector. "xy" swaps the first two axes of "ij"."""
    return tuple(x.copy() for x in grids([as_tensor(x) for x in arrays], indexing))


def grids(vectors: list[Tensor], indexing: str, *, sparse: bool = False) -> list[Tensor]:
    """Is `meshgrid` as views. If `sparse`, they are left to broadcast."""
    if indexing not in ("xy", "ij"):
        raise InvalidArgumentError(f"meshgrid: indexing is 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    lines = [
        reshape(x, [x.size if one == axis else 1 for one in range(len(axes))])
        for x, axis in zip(vectors, axes, strict=True)
    ]
    shape = [vectors[axis].size for axis in axes]
    return lines if sparse else [broadcast_to(x, shape) for x in lines]


def diag(x: Any, /, k: int = 0) -> Tensor:
    """Returns a matrix with the vector `x` on a diagonal, or a read-only view of a matrix's."""
    x, k = as_tensor(x), to_int(k, "k")
    if x.ndim == 2:
        diagonal: Tensor = x.diagonal(k)
        return diagonal
    if x.ndim != 1:
        raise InvalidArgumentError(f"diag: needs a vector or a matrix, not the shape {x.shape}")
    return apply(ON_DIAGONAL, x, offset=k, size=(x.shape[0] + abs(k),) * 2)


def _as_matrices(x: Any) -> Tensor:
    """As in NumPy, a vector stands for the square matrix that has it in each row."""
    x = as_tensor(x)
    return broadcast_to(x, x.shape * 2) if x._spec.ndim == 1 else x


def tril(x: Any, /, k: int = 0) -> Tensor:
    """Returns each matrix with zeros above a diagonal, `k` places above the main one."""
    return apply(ops.TRIL, _as_matrices(x), to_int(k, "k"))


def triu(x: Any, /, k: int = 0) -> Tensor:
    """Returns each matrix with zeros below a diagonal, `k` places above the main one."""
    return apply(ops.TRIU, _as_matrices(x), to_int(k, "k"))
