"""What is known of a tensor without its values."""

from __future__ import annotations

import functools
import math
import operator
import weakref
from collections.abc import Iterable
from typing import Any, TypeAlias, cast

from farhand_core.dtypes import DType, as_dtype
from farhand_core.errors import InvalidArgumentError, LimitExceededError
from farhand_core.limits import MAX_RANK

Box: TypeAlias = tuple[tuple[int, int], ...]
"""A part of a tensor: a start and a stop for each axis."""


class TensorSpec:
    """A shape and a dtype. A size of `None` is one that only running the op can tell.

    A shape of `None` leaves even the number of axes open, and `ndim` is then `None` too.

    Equal specs are the same object, so a signature made of them hashes at the speed of a pointer.

    Attributes:
        shape: The size of each axis.
        dtype: The type of the elements.
        ndim: The number of axes.
        known: Whether every size is known.
        size: The number of elements, taking unknown sizes as 0.
        nbytes: The memory that those elements take.
        weak: For the spec of a Python scalar, its type; NumPy lets those adapt to an array's dtype.
    """

    __slots__ = ("__weakref__", "dtype", "known", "nbytes", "ndim", "shape", "size", "weak")

    shape: tuple[Any, ...]
    dtype: DType
    ndim: int
    known: bool
    size: int
    nbytes: int
    weak: type | None

    def __new__(cls, shape: Iterable[int | None] | None, dtype: Any) -> TensorSpec:
        if shape is not None:
            shape = tuple([None if size is None else operator.index(size) for size in shape])
        key = shape, as_dtype(dtype)
        reference = _interned.get(key)
        if reference is None or (spec := reference()) is None:
            # No lock, which Ctrl-C can leave held in Python 3.14. In a race, the first wins.
            built, forget = _build(*key, weak=None), functools.partial(_interned.pop, key)
            if (spec := _interned.setdefault(key, weakref.ref(built, forget))()) is None:
                spec, _interned[key] = built, weakref.ref(built, forget)
        return spec

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorSpec, (self.shape, self.dtype)

    def __repr__(self) -> str:
        if self.weak:
            return f"Python {self.weak.__name__}"
        return f"TensorSpec({self.shape}, {self.dtype.name})"

    def admits(self, shape: tuple[int, ...]) -> bool:
        """Tells whether `shape` agrees with every size that is known."""
        if self.shape is None:
            return True
        return len(shape) == self.ndim and all(
            mine in (None, size) for mine, size in zip(self.shape, shape, strict=True)
        )


def _build(shape: tuple[int | None, ...] | None, dtype: DType, *, weak: type | None) -> TensorSpec:
    if shape is None:
        unranked: Any = _build((None,), dtype, weak=None)
        unranked.shape = unranked.ndim = None
        return cast(TensorSpec, unranked)
    if len(shape) > MAX_RANK:
        raise LimitExceededError(f"a tensor has at most {MAX_RANK} axes, not {len(shape)}")
    if any(size is not None and size < 0 for size in shape):
        raise InvalidArgumentError(f"the shape {shape} has a negative size")
    if math.prod(filter(None, shape)) * dtype.itemsize >= 1 << 63:
        raise LimitExceededError(f"the shape {shape} is too big for any array")
    spec = object.__new__(TensorSpec)
    spec.shape, spec.dtype, spec.weak = shape, dtype, weak
    spec.ndim = len(shape)
    spec.known = None not in shape
    spec.size = math.prod(size or 0 for size in shape)
    spec.nbytes = spec.size * dtype.itemsize
    return spec


# Not a WeakValueDictionary: its callbacks are Python code, and would swallow a Ctrl-C.
_interned: dict[Any, weakref.ref[TensorSpec]] = {}

SCALAR_SPECS: dict[type, TensorSpec] = {
    kind: _build((), as_dtype(kind), weak=kind) for kind in (bool, int, float, complex)
}


DONE = TensorSpec((0,), as_dtype(bool))
"""Of a result that says only that its op or stage has run. It passes a failure on."""


def spec_of(x: Any) -> TensorSpec:
    """Takes a Python scalar, or whatever stands for a tensor and has a `spec`."""
    return SCALAR_SPECS.get(type(x)) or x.spec


def actual_spec(x: Any) -> TensorSpec:
    """Takes an operand as a kernel gets it: a Python scalar, an array or a variable's cell."""
    return SCALAR_SPECS.get(type(x)) or TensorSpec(x.shape, x.dtype)
