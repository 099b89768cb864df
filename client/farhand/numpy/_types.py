"""Scalar types that can be called on tensors, and functions that ask only of dtypes and shapes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from farhand._array import creation, data_types
from farhand._base.conversion import to_ints
from farhand._tensor.arguments import scalar_if_0d
from farhand._tensor.tensor import Tensor, holds_tensors
from farhand.numpy._creation import empty
from farhand.numpy._routing import numpys
from farhand_core.dtypes import DType, is_bfloat16
from farhand_core.ops.base.operands import axis_indices


class ScalarType(type):
    """Stands for one of NumPy's scalar types wherever a dtype or a class is asked for.

    Called on a number it gives NumPy's scalar, and on anything with axes, a tensor.
    """

    dtype: DType

    def __call__(cls, value: Any = 0, /, *imaginary: Any) -> Any:
        if isinstance(value, Tensor | list | tuple | range | np.ndarray):
            return scalar_if_0d(creation.asarray(value, cls.dtype))
        return cls.dtype.type(value, *imaginary)

    def __instancecheck__(cls, value: Any) -> bool:
        if isinstance(value, Tensor):
            return value._is_scalar and value.dtype == cls.dtype
        return isinstance(value, cls.dtype.type)

    def __subclasscheck__(cls, other: type) -> bool:
        return other is cls or issubclass(other, cls.dtype.type)

    def __eq__(cls, other: object) -> bool:
        if isinstance(other, np.dtype):
            return bool(cls.dtype == other)
        return other is cls or other is cls.dtype.type

    def __hash__(cls) -> int:
        return hash(cls.dtype.type)


class _ScalarKind(type):
    """Stands for the one of NumPy's abstract types that is its base, and has scalar tensors too."""

    def __instancecheck__(cls, value: Any) -> bool:
        is_scalar_tensor = isinstance(value, Tensor) and value._is_scalar
        return issubclass(value.dtype.type if is_scalar_tensor else type(value), cls.__bases__)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other.dtype.type if type(other) is ScalarType else other, cls.__bases__)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


class _ArrayType(type):
    def __new__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
        if not bases:
            return super().__new__(cls, name, bases, members)
        # A tensor's ops give plain tensors, so a subclass is one of NumPy's array.
        return type(name, tuple(np.ndarray if type(x) is cls else x for x in bases), members)

    def __call__(cls, shape: Any, dtype: Any = float, *buffer: Any, **layout: Any) -> Any:
        if buffer or layout:
            return np.ndarray(shape, dtype, *buffer, **layout)
        return empty(shape, dtype)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, Tensor | np.ndarray)

    def __subclasscheck__(cls, other: type) -> bool:
        return other is cls or issubclass(other, Tensor | np.ndarray)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is Tensor or other is np.ndarray

    def __hash__(cls) -> int:
        return hash(Tensor)

    def __getattr__(cls, name: str) -> Any:
        return getattr(object if name.startswith("_") else Tensor, name)

    def __getitem__(cls, parameters: Any) -> Any:
        return cls


if TYPE_CHECKING:
    ndarray = Tensor
else:

    class ndarray(metaclass=_ArrayType):
        """The class of tensors and of NumPy's arrays alike. Calling it is calling `empty`."""


def _scalar_type(name: str) -> Any:
    return ScalarType(name, (), {"dtype": np.dtype(name), "__module__": "farhand.numpy"})


def _scalar_kind(name: str) -> Any:
    return _ScalarKind(name, (getattr(np, name),), {"__module__": "farhand.numpy"})


generic = _scalar_kind("generic")
number = _scalar_kind("number")
integer = _scalar_kind("integer")
signedinteger = _scalar_kind("signedinteger")
unsignedinteger = _scalar_kind("unsignedinteger")
inexact = _scalar_kind("inexact")
floating = _scalar_kind("floating")
complexfloating = _scalar_kind("complexfloating")

bool_ = _scalar_type("bool")
int8 = byte = _scalar_type("int8")
int16 = short = _scalar_type("int16")
int32 = intc = _scalar_type("int32")
int64 = int_ = intp = long = longlong = _scalar_type("int64")
uint8 = ubyte = _scalar_type("uint8")
uint16 = ushort = _scalar_type("uint16")
uint32 = uintc = _scalar_type("uint32")
uint64 = uint = uintp = ulong = ulonglong = _scalar_type("uint64")
float16 = half = _scalar_type("float16")
float32 = single = _scalar_type("float32")
float64 = double = _scalar_type("float64")
complex64 = csingle = _scalar_type("complex64")
complex128 = cdouble = _scalar_type("complex128")


def described(x: Any) -> Any:
    """Returns for a tensor an array of its dtype and shape, which takes no memory."""
    x = creation.asarray(x) if holds_tensors(x) else x
    return np.broadcast_to(np.zeros((), x.dtype), x.shape) if isinstance(x, Tensor) else x


def _dtypes(*values: Any) -> list[Any]:
    return [x.dtype if isinstance(x, Tensor) else x for x in values]


@numpys
def shape(a: Any) -> tuple[int, ...]:
    return a.shape if isinstance(a, Tensor) else np.shape(described(a))


@numpys
def ndim(a: Any) -> int:
    return a.ndim if isinstance(a, Tensor) else len(shape(a))


@numpys
def size(a: Any, axis: Any = None) -> int:
    if axis is None:
        return a.size if isinstance(a, Tensor) else math.prod(shape(a))
    return math.prod(shape(a)[one] for one in axis_indices(to_ints(axis, "an axis"), ndim(a)))


@numpys
def result_type(*arrays_and_dtypes: Any) -> DType:
    given = _dtypes(*arrays_and_dtypes)
    if any(isinstance(x, np.dtype) and is_bfloat16(x) for x in given):
        return data_types.result_type(*given)
    return np.result_type(*given)


@numpys
def can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    return np.can_cast(_dtypes(from_)[0], to, casting)


@numpys
def common_type(*arrays: Any) -> Any:
    return np.common_type(*map(described, arrays))


@numpys
def min_scalar_type(a: Any, /) -> DType:
    return np.min_scalar_type(a.numpy() if isinstance(a, Tensor) and not a.ndim else described(a))


@numpys
def isdtype(dtype: Any, kind: Any) -> bool:
    def plain(x: Any) -> Any:
        return x.dtype if isinstance(x, ScalarType) else x

    kinds = tuple(map(plain, kind)) if isinstance(kind, tuple) else plain(kind)
    return np.isdtype(plain(dtype), kinds)


@numpys
def iscomplexobj(x: Any) -> bool:
    return x.dtype.kind == "c" if isinstance(x, Tensor) else np.iscomplexobj(described(x))


@numpys
def isrealobj(x: Any) -> bool:
    return not iscomplexobj(x)


@numpys
def isscalar(element: Any) -> bool:
    return element._is_scalar if isinstance(element, Tensor) else np.isscalar(element)


@numpys
def isfortran(a: Any) -> bool:
    return bool(a.flags.fnc)
