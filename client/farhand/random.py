"""Seeded random tensors, made on the device that will hold them.

A seed gives the same numbers on every device. Each function takes a `seed`, which is an int for
one repeatable draw, a `Generator` for that stream's next draw, or `None` for the next draw of
the process's own stream.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from farhand._array import draw_parameters as draws
from farhand._array import sorting, streams
from farhand._array.creation import asarray
from farhand._array.data_types import finfo, iinfo
from farhand._array.elementwise import isfinite, less, log
from farhand._array.manipulation import broadcast_to, moveaxis
from farhand._array.sampling import Distributions
from farhand._array.searching import searchsorted, take_along_axis
from farhand._array.sorting import argsort
from farhand._array.statistics import cumulative_sum
from farhand._base.conversion import to_int, to_ints
from farhand._runtime import scope
from farhand._runtime.dispatch import dispatch
from farhand._runtime.scope import DeviceLike, creation_device
from farhand._tensor.arguments import TensorLike
from farhand._tensor.outputs import stored
from farhand._tensor.tensor import Tensor, apply, meeting_place
from farhand_core import dtypes
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops import random as ops
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.identities import CHECKED
from farhand_core.ops.rows import TAKE_ROWS

__all__ = [
    "Generator",
    "bernoulli",
    "categorical",
    "choice",
    "default_rng",
    "integers",
    "normal",
    "permutation",
    "seed",
    "uniform",
]

_Shape: TypeAlias = int | Sequence[int]


class Generator(streams.Stream, Distributions):
    """A stream of draws. Two streams with one seed give the same tensors, call for call.

    Its methods take the arguments of NumPy's `Generator`. The common ones also take `device`.

    Args:
        seed: A whole number that isn't negative, `None` for one from the operating system, or
            anything else that NumPy's `default_rng` takes.
    """

    def random(
        self,
        size: _Shape | None = None,
        dtype: Any = None,
        out: Any = None,
        *,
        device: DeviceLike | None = None,
    ) -> Tensor:
        """Returns numbers spread evenly from 0 up to 1."""
        shape = draws.sized(draws.sized_by(out, size))
        drawn = uniform(shape, dtype=dtype, device=device, seed=self._stream)
        return stored("random", draws.as_numpys(drawn, size), out)

    def uniform(
        self,
        low: Any = 0.0,
        high: Any = 1.0,
        size: _Shape | None = None,
        *,
        dtype: Any = None,
        device: DeviceLike | None = None,
    ) -> Tensor:
        """Returns numbers spread evenly from `low` up to `high`."""
        shape = draws.sized(size, low, high)
        drawn = uniform(shape, low=low, high=high, dtype=dtype, device=device, seed=self._stream)
        return draws.as_numpys(drawn, size)

    def standard_normal(
        self,
        size: _Shape | None = None,
        dtype: Any = None,
        out: Any = None,
        *,
        device: DeviceLike | None = None,
    ) -> Tensor:
        """Returns normal numbers with the mean 0 and the standard deviation 1."""
        shape = draws.sized(draws.sized_by(out, size))
        drawn = normal(shape, dtype=dtype, device=device, seed=self._stream)
        return stored("standard_normal", draws.as_numpys(drawn, size), out)

    def normal(
        self,
        loc: Any = 0.0,
        scale: Any = 1.0,
        size: _Shape | None = None,
        *,
        dtype: Any = None,
        device: DeviceLike | None = None,
    ) -> Tensor:
        """Returns normal numbers with the mean `loc` and the standard deviation `scale`."""
        shape = draws.sized(size, loc, scale)
        drawn = normal(shape, loc=loc, scale=scale, dtype=dtype, device=device, seed=self._stream)
        return draws.as_numpys(drawn, size)

    def integers(
        self,
        low: Any,
        high: Any = None,
        size: _Shape | None = None,
        dtype: Any = None,
        endpoint: bool = False,
        *,
        device: DeviceLike | None = None,
    ) -> Tensor:
        """Returns integers from `low` up to but without `high`, or from 0 if only one is given."""
        low, high = (0, low) if high is None else (low, high)
        dtype = dtypes.as_dtype(dtypes.int64 if dtype is None else dtype)
        if dtype.kind == "b" or np.ndim(low) or np.ndim(high):
            return self._integers(low, high, size, dtype, endpoint, device)
        low, high = (int(x) if isinstance(x, float) and x % 1 == 0 else x for x in (low, high))
        high = to_int(high, "a bound") + bool(endpoint)
        drawn = integers(
            low, high, draws.sized(size), dtype=dtype, device=device, seed=self._stream
        )
        return draws.as_numpys(drawn, size)

    def choice(
        self,
        a: int | TensorLike,
        size: _Shape | None = None,
        replace: bool = True,
        p: TensorLike | None = None,
        axis: int = 0,
        shuffle: bool = True,
        *,
        device: DeviceLike | None = None,
    ) -> Any:
        """Returns a random sample of the numbers below `a`, or else of its slices along `axis`."""
        if (items := draws.other_than_numbers(a)) is not None:
            return items.take(self.choice(items.shape[axis], size, replace, p).numpy(), axis)
        rows = moveaxis(a, axis, 0) if axis else a
        drawn = choice(
            rows, draws.sized(size), replace=replace, p=p, device=device, seed=self._stream
        )
        if axis:
            count, axis = drawn.ndim - np.ndim(a) + 1, axis % np.ndim(a)
            return moveaxis(drawn, [*range(count)], [*range(axis, axis + count)])
        return draws.as_numpys(drawn, size)

    def permutation(
        self, x: int | TensorLike, axis: int = 0, *, device: DeviceLike | None = None
    ) -> Any:
        """Returns the numbers below `x` in a random order, or else its slices along `axis`."""
        if (items := draws.other_than_numbers(x)) is not None:
            return items.take(self.permutation(items.shape[axis]).numpy(), axis)
        rows = permutation(moveaxis(x, axis, 0) if axis else x, device=device, seed=self._stream)
        return moveaxis(rows, 0, axis) if axis else rows

    def spawn(self, n_children: int) -> list[Generator]:
        """Returns new streams, which are independent of this one and of each other."""
        key, number = self._next_draw()
        return [Generator((key << 64 | number) << 64 | child) for child in range(n_children)]

    @property
    def _stream(self) -> Generator | None:
        return self

    def _position(self) -> list[Any]:
        return streams.advance(self._stream)


_Seed: TypeAlias = int | Generator | None


def default_rng(seed: Any = None) -> Generator:
    """Returns a `Generator`, as NumPy's function of this name does. The numbers are not NumPy's."""
    return seed if isinstance(seed, Generator) else Generator(seed)


def seed(seed: int | None = None, /) -> None:
    """Restarts the stream that this process draws from when a call names no seed."""
    streams.restart(seed)


def uniform(
    shape: _Shape = (),
    *,
    low: float | Tensor = 0.0,
    high: float | Tensor = 1.0,
    dtype: Any = None,
    device: DeviceLike | None = None,
    seed: _Seed = None,
) -> Tensor:
    """Returns numbers spread evenly from `low` up to but without `high`.

    The dtype is float64 by default.
    """
    unit = _draw(ops.UNIFORM, shape, dtypes.float64 if dtype is None else dtype, device, seed)
    if draws.is_number(low, 0) and draws.is_number(high, 1):
        return unit
    limit = float(finfo(unit.dtype).max)
    for bound in (low, high):
        if isinstance(bound, numbers.Real) and not abs(float(bound)) <= limit:
            raise InvalidArgumentError(f"uniform: the bound {bound} doesn't fit {unit.dtype}")
    with scope.device(unit.device):
        spread = apply(ops.BETWEEN, unit, draws.parameter(low), draws.parameter(high))
        return draws.in_shape(spread, unit)


def normal(
    shape: _Shape = (),
    *,
    loc: float | Tensor = 0.0,
    scale: float | Tensor = 1.0,
    dtype: Any = None,
    device: DeviceLike | None = None,
    seed: _Seed = None,
) -> Tensor:
    """Returns normal numbers with the mean `loc` and the standard deviation `scale`.

    The dtype is float64 by default. Gradients reach a `loc` or `scale` that is a tensor.
    """
    if isinstance(scale, int | float | np.integer | np.floating) and not scale >= 0:
        raise InvalidArgumentError(f"normal: scale can't be negative, but is {scale}")
    unit = _draw(ops.NORMAL, shape, dtypes.float64 if dtype is None else dtype, device, seed)
    with scope.device(unit.device):
        return draws.stretched(unit, draws.parameter(loc), draws.parameter(scale))


def integers(
    low: int,
    high: int | None = None,
    shape: _Shape = (),
    *,
    dtype: Any = None,
    device: DeviceLike | None = None,
    seed: _Seed = None,
) -> Tensor:
    """Returns integers from `low` up to but without `high`, or from 0 if only one is given.

    The dtype is int64 by default.
    """
    bounds = [to_int(bound, "a bound") for bound in ((0, low) if high is None else (low, high))]
    dtype = dtypes.as_dtype(dtypes.int64 if dtype is None else dtype)
    if bounds[0] >= bounds[1]:
        raise InvalidArgumentError(f"integers: none lie from {bounds[0]} up to {bounds[1]}")
    if dtype.kind in "iu":
        limits = iinfo(dtype)
        if bounds[0] < limits.min or bounds[1] > limits.max + 1:
            raise InvalidArgumentError(f"integers: {bounds[0]} to {bounds[1]} doesn't fit {dtype}")
    return _draw(ops.INTEGERS, shape, dtype, device, seed, *bounds)


def bernoulli(
    p: float | Tensor = 0.5,
    shape: _Shape | None = None,
    *,
    device: DeviceLike | None = None,
    seed: _Seed = None,
) -> Tensor:
    """Returns bools that are each true with the chance `p`. The shape is that of `p` by default."""
    if isinstance(p, int | float) and not 0 <= p <= 1:
        raise InvalidArgumentError(f"bernoulli: p must be from 0 to 1, not {p}")
    if shape is None:
        shape = draws.sized(None, p)
    unit = uniform(shape, device=device or meeting_place(p), seed=seed)
    with scope.device(unit.device):
        return draws.in_shape(less(unit, p), unit)


def categorical(
    logits: TensorLike,
    /,
    shape: _Shape | None = None,
    *,
    top_k: int | None = None,
    seed: _Seed = None,
) -> Tensor:
    """Draws a class for each row of `logits`, with the chances `softmax(logits)`. It doesn't wait.

    Args:
        logits: The classes lie along the last axis. One at `-inf` is never drawn.
        shape: That of the result, to which the rows are broadcast. By default, one draw for each.
        top_k: Leaves out all but this many of the likeliest classes.
    """
    scores = asarray(logits)
    if not scores.ndim or scores._spec.shape[-1] == 0 or scores.dtype.kind == "c":
        raise InvalidArgumentError(f"categorical: needs rows of real logits, not a {scores._spec}")
    if top_k is not None and to_int(top_k, "top_k") < 1:
        raise InvalidArgumentError(f"categorical: top_k must be at least 1, not {top_k}")
    with scope.device(meeting_place(scores)):
        if top_k is not None:
            scores, classes = sorting.top_k(scores, min(top_k, scores.shape[-1]))
        most = scores.max(axis=-1, keepdims=True)
        message = "categorical: a row of logits has NaN or inf, or nothing above -inf"
        scores = apply(
            CHECKED, scores.astype(dtypes.float64) - most, isfinite(most), message=message
        )
        if shape is not None:
            scores = broadcast_to(scores, (*to_ints(shape, "a size"), scores.shape[-1]))
        # The class with the highest logit after Gumbel noise has just the right chance.
        noise = -log(-log(streams.uniform_like(scores, dtypes.float64, seed) + math.ulp(0)))
        drawn = (scores + noise).argmax(axis=-1, keepdims=True)
        if top_k is not None:
            drawn = take_along_axis(broadcast_to(classes, scores.shape), drawn)
        return drawn[..., 0].copy()


def permutation(
    x: int | TensorLike, /, *, device: DeviceLike | None = None, seed: _Seed = None
) -> Tensor:
    """Returns the numbers below `x` in a random order, or else the rows of the tensor `x`."""
    if not isinstance(x, Tensor) and hasattr(x, "__len__"):
        x = asarray(x, device=device)
    if not isinstance(x, Tensor):
        return _draw(ops.PERMUTATION, to_int(x, "a length"), dtypes.int64, device, seed)
    if x.ndim == 0:
        raise InvalidArgumentError("permutation: a tensor without axes has no rows to shuffle")
    with scope.device(creation_device(device or meeting_place(x))):
        order = Tensor(dispatch(ops.ROW_ORDER, [*streams.position(seed), x.handle], {}))
        return apply(TAKE_ROWS, x, order)


def choice(
    x: int | TensorLike,
    /,
    shape: _Shape = (),
    *,
    replace: bool = True,
    p: TensorLike | None = None,
    device: DeviceLike | None = None,
    seed: _Seed = None,
) -> Tensor:
    """Returns a random sample of the numbers below `x`, or else of its rows.

    Args:
        replace: Whether one may be drawn more than once.
        p: The chance of each, or weights in proportion to those. If it is a tensor, the call
            waits to check it, unless errors are deferred.
    """
    if isinstance(x, range):
        places = choice(len(x), shape, replace=replace, p=p, device=device, seed=seed)
        with scope.device(places.device):
            return (places * x.step + x.start)._as_array()
    if not isinstance(x, Tensor) and hasattr(x, "__len__"):
        x = asarray(x, device=device or meeting_place(p))
    rows = x if isinstance(x, Tensor) and x.ndim else None
    count = to_int(x if rows is None else rows.shape[0], "a length")
    shape = to_ints(shape, "a size")
    if min(shape, default=0) < 0:
        raise InvalidArgumentError(f"choice: the shape {shape} has a negative size")
    needed = min(math.prod(shape), 1) if replace else math.prod(shape)
    if needed > count:
        raise InvalidArgumentError(f"choice: can't draw the shape {shape} from {count} items")
    with scope.device(creation_device(device or meeting_place(p if rows is None else rows))):
        if p is not None:
            chosen = _weighted(draws.checked_weights(p, count, needed), shape, replace, seed)
        elif replace:
            chosen = integers(max(count, 1), shape=shape, seed=seed)
        else:
            chosen = _draw(ops.SAMPLE, shape, dtypes.int64, None, seed, count)
        return (chosen if rows is None else apply(TAKE_ROWS, rows, chosen))._as_array()


def _weighted(weights: Tensor, shape: tuple[int, ...], replace: bool, seed: _Seed) -> Tensor:
    if replace:
        if weights.size:
            weights = weights / weights.max()  # or their sum might overflow
        totals = cumulative_sum(weights)
        return searchsorted(totals / totals[-1:], uniform(shape, seed=seed), "right")
    # Each item waits an exponential time at the rate of its weight, and the first to arrive win.
    # As logarithms, the waits of the smallest weights don't overflow and tie with those of zeros.
    waits = log(-log(uniform(weights.shape, seed=seed))) - log(weights)
    return argsort(waits)[: math.prod(shape)].reshape(shape, copy=True)


def _draw(
    op: OpDef, shape: _Shape, dtype: Any, device: DeviceLike | None, seed: _Seed, *bounds: int
) -> Tensor:
    attrs = {"shape": to_ints(shape, "a size"), "dtype": dtypes.as_dtype(dtype)}
    drawn = dispatch(op, [*streams.position(seed), *bounds], attrs, creation_device(device))
    return Tensor(drawn)._as_array()


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        message = f"module 'farhand.random' has no attribute {name!r}"
        if name in ("rand", "randint", "randn", "random", "shuffle", "standard_normal"):
            message += "; use default_rng(), or farhand.numpy.random"
        raise AttributeError(message)
