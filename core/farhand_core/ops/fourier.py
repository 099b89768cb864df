"""Discrete Fourier transforms.

Every op takes `axes`, their `sizes` and `norm`. A size is the length of the signal, to which the
operand is cut or padded; `None` takes it from the operand. Real transforms halve the last axis.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.base import threads
from farhand_core.ops.base.calculus import filled, sliced
from farhand_core.ops.base.copying import cast
from farhand_core.ops.base.labels import Specs, along
from farhand_core.ops.base.libraries import scipy_for
from farhand_core.ops.base.promotion import (
    accumulator,
    axes_of,
    complex_of,
    inexact,
    real_of,
    require_real,
)
from farhand_core.ops.base.registry import Namespace, OpDef, Pullback, Specialized, define
from farhand_core.specs import TensorSpec

Kind: TypeAlias = Literal["complex", "from real", "to real"]
Sizes: TypeAlias = tuple[int | None, ...]

_OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
"""The scaling under which the inverse transform is the adjoint of the forward one."""

_MIN_FOR_SCIPY = 1 << 14
"""Elements from which SciPy's transforms, which take several lines at once, are worth loading."""

_MAX_LINE_FOR_SCIPY = 1 << 17
"""SciPy keeps the tables of its last 16 lengths, where no memory limit would see them."""


def _suits_scipy(x: TensorSpec, lengths: list[int]) -> bool:
    return x.size >= _MIN_FOR_SCIPY and 0 < max(lengths, default=0) <= _MAX_LINE_FOR_SCIPY


def _is_smooth(length: int) -> bool:
    """Tells whether a length has only small factors. Any other is padded to over twice itself."""
    for factor in range(2, 100):
        while length % factor == 0:
            length //= factor
    return length == 1


def _lengths(kind: Kind, shape: tuple[Any, ...], axes: tuple[int, ...], sizes: Sizes) -> list[Any]:
    """Returns the signal's length along each of `axes`."""
    if len(sizes) != len(axes):
        raise InvalidArgumentError(f"the sizes {sizes} don't match the axes {axes}")
    defaults = [shape[axis] for axis in axes_of(shape, tuple(axes))]
    if kind != "complex" and not axes:
        raise InvalidArgumentError(f"needs an axis to transform, but has none of the shape {shape}")
    if kind == "to real" and defaults[-1] is not None:
        defaults[-1] = 2 * (defaults[-1] - 1)
    lengths = [own if size is None else size for own, size in zip(defaults, sizes, strict=True)]
    if any(length is not None and length < 1 for length in lengths):
        raise InvalidArgumentError(
            f"a signal has at least one point along each axis, not {tuple(lengths)}"
        )
    return lengths


def _resized(xp: Namespace, x: Any, shape: tuple[int, ...]) -> Any:
    for axis, size in enumerate(shape):
        if x.shape[axis] > size:
            x = sliced(x, axis, 0, size)
        elif x.shape[axis] < size:
            x = xp.concat([x, filled(xp, x, axis, size - x.shape[axis], 0)], axis=axis)
    return x


def _mirrored_twice(xp: Namespace, half: Any, axis: int, length: int) -> Any:
    """Doubles the frequencies that stand for their mirror images too."""
    stop = (length + 1) // 2
    parts = [
        sliced(half, axis, 0, 1),
        2 * sliced(half, axis, 1, stop),
        sliced(half, axis, stop, None),
    ]
    return xp.concat(parts, axis=axis)


def _transform(name: str, kind: Kind, *, adjoint: str) -> OpDef:
    """Registers NumPy's transform `name` as an op. The op `adjoint` runs it backward."""
    several = name.endswith("n")

    def infer(x: TensorSpec, *, axes: tuple[int, ...], sizes: Sizes, norm: str) -> TensorSpec:
        if norm not in _OPPOSITE:
            raise InvalidArgumentError(f"norm is 'backward', 'ortho' or 'forward', not {norm!r}")
        if len(axes) != 1 and not several:
            raise InvalidArgumentError(f"transforms one axis, not the axes {axes}")
        shape = list(x.shape)
        for axis, length in zip(axes, _lengths(kind, x.shape, axes, sizes), strict=True):
            shape[axis] = length
        if kind == "from real":
            require_real(x)
            length = shape[axes[-1]]
            shape[axes[-1]] = None if length is None else length // 2 + 1
        dtype = complex_of(x.dtype)
        return TensorSpec(shape, real_of(dtype) if kind == "to real" else dtype)

    def choose(
        xp: Namespace, x: TensorSpec, *, axes: tuple[int, ...], sizes: Sizes, norm: str
    ) -> Callable[[Any], Any]:
        result = infer(x, axes=axes, sizes=sizes, norm=norm)
        if x.size == 0:
            return lambda values: xp.zeros(result.shape, result.dtype)
        wide, lengths = accumulator(inexact(x.dtype)), _lengths(kind, x.shape, axes, sizes)
        where = (lengths, axes) if several else (*lengths, *axes)
        transform = getattr(xp.fft, name)
        if xp is np and _suits_scipy(x, lengths) and len({a % x.ndim for a in axes}) == len(axes):
            transform = getattr(scipy_for(xp, "fft"), name)
            transform = functools.partial(transform, workers=threads.count())
        return lambda values: xp.asarray(
            transform(cast(xp, values, wide), *where, norm), result.dtype
        )

    def scratch(
        operands: Specs, results: Specs, *, axes: tuple[int, ...], sizes: Sizes, norm: str
    ) -> int:
        (x,), (result,) = operands, results
        if not (x.size and axes):
            return 0
        lengths = _lengths(kind, x.shape, axes, sizes)
        line: int = 16 * max(n * (3 if _is_smooth(n) else 12) for n in lengths)
        wide = complex_of(x.dtype) if kind == "to real" else accumulator(inexact(x.dtype))
        cast_bytes = 0 if x.dtype == wide else x.size * wide.itemsize
        whole = max(x.size, result.size) * complex_of(x.dtype).itemsize
        if _suits_scipy(x, lengths):
            is_resized = any(n != x.shape[axis] for n, axis in zip(lengths, axes, strict=True))
            copies = (
                is_resized + (kind == "to real" and len(axes) > 1) + (name in ("hfft", "ihfft"))
            )
            return cast_bytes + copies * whole + 4 * line * threads.count()
        # NumPy goes by way of double precision, and makes a new array for each axis.
        return (
            cast_bytes
            + line
            + whole
            * (4 * (wide.char in "fF") + (wide.kind != "c") + 2 * several + (name == "hfft"))
        )

    def vjp(
        xp: Namespace, g: Any, out: Any, x: Any, *, axes: tuple[int, ...], sizes: Sizes, norm: str
    ) -> Any:
        lengths = _lengths(kind, x.shape, axes, sizes)
        gradient = xp.apply_op(adjoint, g, axes=axes, sizes=lengths, norm=_OPPOSITE[norm])
        if kind == "from real":
            gradient = xp.real(gradient)
        if kind == "to real":
            gradient = _mirrored_twice(xp, gradient, axes[-1], lengths[-1])
        return _resized(xp, gradient, x.shape)

    return define(
        name=name,
        infer=infer,
        axes=along("axes"),
        kernel=Specialized(choose),
        scratch=scratch,
        vjp=[Pullback(vjp)],
        linear=True,
    )


FFT = _transform("fft", "complex", adjoint="ifft")
IFFT = _transform("ifft", "complex", adjoint="fft")
RFFT = _transform("rfft", "from real", adjoint="ifft")
IRFFT = _transform("irfft", "to real", adjoint="rfft")
HFFT = _transform("hfft", "to real", adjoint="ihfft")
IHFFT = _transform("ihfft", "from real", adjoint="fft")
FFTN = _transform("fftn", "complex", adjoint="ifftn")
IFFTN = _transform("ifftn", "complex", adjoint="fftn")
RFFTN = _transform("rfftn", "from real", adjoint="ifftn")
IRFFTN = _transform("irfftn", "to real", adjoint="rfftn")
