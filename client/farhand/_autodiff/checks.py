"""Checking derivatives against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from farhand._array.creation import asarray
from farhand._array.data_types import astype
from farhand._autodiff.functional import jvp, vjp
from farhand._autodiff.rules import DIFFERENTIABLE
from farhand._autodiff.values import as_tensor
from farhand._base.trees import is_builtin, leaves, with_leaves
from farhand._tensor.fetch import fetch
from farhand._tensor.tensor import Tensor
from farhand_core import dtypes
from farhand_core.dtypes import Array, DType
from farhand_core.errors import InvalidArgumentError, InvalidTypeError

Mode: TypeAlias = Literal["forward", "reverse"]
Flat: TypeAlias = Callable[..., list[Tensor]]
"""A function from float or complex tensors to a list of them."""

# The step and tolerance that suit the least precise result.
_SETTINGS = {
    "float64": (1e-6, 1e-5),
    "complex128": (1e-6, 1e-5),
    "float32": (2e-3, 1e-2),
    "complex64": (2e-3, 1e-2),
    "float16": (5e-2, 1e-1),
    "bfloat16": (1e-1, 3e-1),
}


def check_gradients(
    f: Callable[..., Any],
    args: Sequence[Any],
    *,
    order: int = 2,
    modes: Sequence[Mode] = ("forward", "reverse"),
    step: float | None = None,
    tolerance: float | None = None,
    seed: int = 0,
) -> None:
    """Raises `AssertionError` unless the derivatives of `f(*args)` match finite differences.

    Float and complex arguments are widened to double precision and moved in a random direction.
    Other arguments are held constant, and other results are ignored.

    Args:
        f: A function of tensors that gives the same result each time.
        args: Its arguments: tensors, arrays, numbers or nests of those.
        order: The highest order to check. Every sequence of `modes` up to that length is tried.
        modes: Which of forward and reverse mode to check.
        step: The size of the finite difference. The default suits the results' dtypes.
        tolerance: The error allowed, relative to the derivative's size or to 1 if that is more.
        seed: Chooses the directions.
    """
    if not isinstance(args, list | tuple):
        raise InvalidTypeError("check_gradients: args is a tuple, as in check_gradients(f, (x,))")
    if order < 1 or not modes or not set(modes) <= {"forward", "reverse"}:
        raise InvalidArgumentError(
            "check_gradients: order must be at least 1, and modes must be among 'forward' and "
            f"'reverse'; got order={order} and modes={modes!r}"
        )
    values = [_widened(leaf) for leaf in leaves(args, is_builtin)]
    varied = [index for index, value in enumerate(values) if _is_differentiable(value)]
    if not varied:
        raise InvalidArgumentError("check_gradients: no argument is float or complex")

    def flat(*tensors: Tensor) -> list[Tensor]:
        current = dict(enumerate(values)) | dict(zip(varied, tensors, strict=True))
        # `f` may write to its arguments.
        own = [Tensor(x.handle) if isinstance(x, Tensor) else x for x in current.values()]
        return [y for y in leaves(f(*with_leaves(args, own, is_builtin))) if _is_differentiable(y)]

    point = [values[index] for index in varied]
    results = flat(*point)
    if not results:
        raise InvalidArgumentError("check_gradients: no result is a float or complex tensor")
    default_step, default_tolerance = max(_SETTINGS[y.dtype.name] for y in results)
    checker = _Checker(modes, step or default_step, tolerance or default_tolerance, seed)
    checker.check(flat, point, order, "")


class _Checker:
    def __init__(self, modes: Sequence[Mode], step: float, tolerance: float, seed: int) -> None:
        self._modes = modes
        self._step = step
        self._tolerance = tolerance
        self._random = np.random.default_rng(seed)

    def check(self, f: Flat, point: list[Tensor], order: int, inner: str) -> None:
        direction = [self._random_like(x) for x in point]
        ahead, behind = (self._nearby(f, point, direction, sign) for sign in (1, -1))
        slopes = [(a - b) / (2 * self._step) for a, b in zip(ahead, behind, strict=True)]
        for mode in self._modes:
            label = f"{mode}-over-{inner}" if inner else mode
            check_mode = self._forward if mode == "forward" else self._reverse
            derivative, extra = check_mode(f, point, direction, slopes, label)
            if order > 1:
                self.check(derivative, point + extra, order - 1, label)

    def _forward(
        self, f: Flat, point: list[Tensor], direction: list[Tensor], slopes: list[Array], label: str
    ) -> tuple[Flat, list[Tensor]]:
        def derivative(*both: Tensor) -> list[Tensor]:
            return list(jvp(f, both[: len(point)], both[len(point) :])[1])

        for tangent, slope in zip(_values(derivative(*point, *direction)), slopes, strict=True):
            self._compare(label, tangent, slope)
        return derivative, direction

    def _reverse(
        self, f: Flat, point: list[Tensor], direction: list[Tensor], slopes: list[Array], label: str
    ) -> tuple[Flat, list[Tensor]]:
        def derivative(*both: Tensor) -> list[Tensor]:
            return list(vjp(f, *both[: len(point)])[1](both[len(point) :]))

        weights = [self._random_like(y) for y in f(*point)]
        gradients = derivative(*point, *weights)
        self._compare(
            label, _inner(_values(gradients), _values(direction)), _inner(_values(weights), slopes)
        )
        return derivative, weights

    def _nearby(
        self, f: Flat, point: list[Tensor], direction: list[Tensor], sign: int
    ) -> list[Array]:
        pairs = zip(point, direction, strict=True)
        return _values(f(*(x + dx * (sign * self._step) for x, dx in pairs)))

    def _random_like(self, x: Tensor) -> Tensor:
        values: Any = self._random.standard_normal(x.shape)
        if x.dtype.kind == "c":
            values = values + 1j * self._random.standard_normal(x.shape)
        return asarray(np.asarray(values).astype(x.dtype), device=x.device)

    def _compare(self, label: str, computed: Array, estimated: Array) -> None:
        error = np.max(np.abs(computed - estimated), initial=0)
        if not error <= self._tolerance * np.max(np.abs(estimated), initial=1):
            raise AssertionError(
                f"the {label} derivative is {error:.3g} away from finite differences\n"
                f"computed:  {computed}\nestimated: {estimated}"
            )


def _is_differentiable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in DIFFERENTIABLE


def _widened(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor | np.ndarray | np.generic | float | complex):
        return leaf
    tensor = as_tensor(leaf)
    if tensor.dtype not in DIFFERENTIABLE:
        return tensor
    return astype(tensor, _double(tensor.dtype))


def _double(dtype: DType) -> DType:
    return dtypes.complex128 if dtype.kind == "c" else dtypes.float64


def _values(tensors: list[Tensor]) -> list[Array]:
    return [array.astype(_double(array.dtype)) for array in fetch(tensors)]


def _inner(left: list[Array], right: list[Array]) -> Array:
    return np.asarray(sum(np.vdot(a, b).real for a, b in zip(left, right, strict=True)))
