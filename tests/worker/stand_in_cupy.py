"""NumPy, held to what CuPy 14 refuses or computes otherwise, as read in CuPy's source."""

import os
import types

import numpy as np

from farhand_core.dtypes import is_bfloat16

ATOMIC = ("int32", "float16", "float32", "float64", "uint32", "uint64")


class CudaError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA's error {status}")
        self.status = status


class OnOtherCard(np.ndarray):
    pass


class Ufunc:
    def __init__(self, function, at=None):
        self.function, self.at = function, at

    def __call__(self, *operands, **options):
        return self.function(*operands, **options)


def without_bfloat16(x):
    """A ufunc that has no loop for it takes that for float32."""
    return x.astype(np.float32) if is_bfloat16(getattr(x, "dtype", np.dtype(bool))) else x


def where(condition, x, y):
    return np.where(condition.astype(bool), without_bfloat16(x), without_bfloat16(y))


def add_at(target, key, values):
    if target.dtype.name not in ATOMIC:
        raise TypeError(f"cupy.add.at only supports {ATOMIC} as data type")
    np.add.at(target, key, values)


def clip(x, low, high):
    if x.dtype.kind in "iuf":
        limits = (
            (-np.inf, np.inf)
            if x.dtype.kind == "f"
            else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        )
        low, high = (limits[0] if low is None else low), (limits[1] if high is None else high)
    if low is None or high is None:
        raise TypeError("Unsupported type <class 'NoneType'>")
    x, low, high = map(without_bfloat16, (x, low, high))
    x, low, high = (np.asarray(each, np.result_type(x, low, high)) for each in (x, low, high))
    return np.where(low > high, high, np.where(x < low, low, np.where(x > high, high, x)))


def arange(start, stop=None, step=1, dtype=np.int64):
    start, stop = (0, start) if stop is None else (start, stop)
    kind = np.dtype(dtype).type
    size = max(int(np.ceil((stop - start) / step)), 0)
    return (kind(start) + np.arange(size).astype(dtype) * kind(step)).astype(dtype)


def repeat(x, counts, axis=None):
    if isinstance(counts, np.ndarray):
        raise ValueError("cupy.ndaray cannot be specified as `repeats` argument.")
    return np.repeat(x, counts, axis)


def median(*arguments, **options):
    raise NotImplementedError("this stand-in has none, so that nothing relies on CuPy's")


def power(x, y, out=None):
    is_integral = np.result_type(x, y).kind in "iu"
    return np.power(
        x, np.where(y < 0, 0, y).astype(np.result_type(x, y)) if is_integral else y, out=out
    )


def floor_divide(x, y, out=None):
    if np.result_type(x, y).kind in "biu":
        return np.floor_divide(x, y, out=out)
    return np.floor(np.divide(x, y), out=out)


def remainder(x, y, out=None):
    if np.result_type(x, y).kind in "biu":
        return np.remainder(x, y, out=out)
    return np.subtract(x, floor_divide(x, y) * y, out=out)


def real_only(ufunc):
    def checked(*operands, out=None):
        if any(map(np.iscomplexobj, operands)):
            raise TypeError(f"Wrong type of arguments for cupy_{ufunc.__name__}")
        return ufunc(*operands, out=out)

    return Ufunc(checked)


def array(x, dtype=None, *, order="K"):
    if isinstance(x, OnOtherCard) and order == "K" and not x.flags.forc:
        raise NotImplementedError("CuPy cannot copy non-contiguous array between devices.")
    return np.array(x, dtype, order=order)


def module(sizes=(), version="14.2.0", status=None):
    """Returns a `cupy` with cards of those sizes, or whose runtime fails with that status."""

    def count():
        if status is not None:
            raise CudaError(status)
        return len(sizes)

    os.makedirs(os.environ.get("CUPY_CACHE_DIR", os.curdir), exist_ok=True)
    runtime = types.SimpleNamespace(
        getDeviceCount=count, getDeviceProperties=lambda index: {"totalGlobalMem": sizes[index]}
    )
    cupy = types.ModuleType("cupy")
    vars(cupy).update({name: value for name, value in vars(np).items() if name[0] != "_"})
    vars(cupy).update({f.__name__: f for f in (where, clip, arange, repeat, median, array)})
    vars(cupy).update({f.__name__: Ufunc(f) for f in (floor_divide, remainder, power)})
    logical = (np.logical_and, np.logical_or, np.logical_xor, np.logical_not)
    vars(cupy).update({ufunc.__name__: real_only(ufunc) for ufunc in logical})
    vars(cupy).update(
        __version__=version,
        cuda=types.SimpleNamespace(runtime=runtime),
        ufunc=(np.ufunc, Ufunc),
        add=Ufunc(np.add, add_at),
        tril=lambda x, k=0: np.tril(without_bfloat16(x), k),
        triu=lambda x, k=0: np.triu(without_bfloat16(x), k),
        fft=np.fft,
        linalg=np.linalg,
    )
    return cupy
