"""Ops that make random numbers.

Each is a pure function of its first two operands: a stream's key, and the number of the draw.
They may be integer tensors, so that a graph can take new ones at each call. The numbers come
from NumPy on the host even for a card, which makes them the same on every device.

A draw is made in blocks of its flattened elements, each from a generator of its own. So threads
can share it, and any box of it can be made alone: give the box's `shape`, with the attributes
`whole`, the shape of the whole draw, and `start`, the index there of the box's first element.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from farhand_core import dtypes
from farhand_core.dtypes import Array, DType, float32, float64, int64, is_bfloat16, is_half
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.memory import recycling
from farhand_core.ops.base import shuffles, threads
from farhand_core.ops.base.broadcasting import Loop, Partial, elementwise
from farhand_core.ops.base.calculus import times
from farhand_core.ops.base.copying import on_host
from farhand_core.ops.base.labels import Specs, Unlabelled
from farhand_core.ops.base.operands import agreed, broadcast, check_single_integers, common_dtype
from farhand_core.ops.base.promotion import accumulator, require_real
from farhand_core.ops.base.registry import Effects, Namespace, OpDef, define
from farhand_core.ops.base.scratch import copies
from farhand_core.specs import TensorSpec

_Index: TypeAlias = tuple[int, ...]

BLOCK = 1 << 20
"""Elements that come from one generator. The numbers of a seed depend on it."""

_MIN_RUN = 1 << 16
"""Uniform numbers that are worth a thread."""

_MAX_SHUFFLED = 1 << 20
"""Up to this many numbers, a sample is the start of the permutation with the same seed."""


def _register(**fields: Any) -> OpDef:
    axes = Unlabelled("each number depends on its position in the whole draw")
    return define(axes=axes, effects=Effects.RANDOM, **fields)


def _generator(key: Any, number: Any, block: int = 0) -> np.random.Generator:
    seed = np.random.SeedSequence([int(key), int(number)], spawn_key=(block,) if block else ())
    return np.random.Generator(np.random.PCG64(seed))


def _shape_rule(check_dtype: Callable[[DType], None], integers: int) -> Callable[..., TensorSpec]:
    def infer(*operands: TensorSpec, shape: _Index, dtype: DType) -> TensorSpec:
        if len(operands) != 2 + integers:
            raise InvalidTypeError(f"takes {2 + integers} operands, not {len(operands)}")
        check_single_integers(*operands)
        result = TensorSpec(map(operator.index, shape), dtype)
        check_dtype(result.dtype)
        return result

    return infer


def _shuffling(
    name: str, draw: Callable[..., Array], scratch: Callable[..., int], integers: int = 0
) -> OpDef:
    """Registers an op that draws distinct numbers. `part` is a run of a vector, to draw alone."""
    rule = _shape_rule(_check_integer, integers)

    def infer(*operands: TensorSpec, part: _Index | None = None, **attrs: Any) -> TensorSpec:
        result = rule(*operands, **attrs)
        if part is None:
            return result
        start, stop = part
        _check_box((stop - start,), result.shape, (start,))
        return TensorSpec((stop - start,), result.dtype)

    def kernel(
        xp: Namespace, key: Any, number: Any, *rest: Any, part: _Index | None = None, **attrs: Any
    ) -> Any:
        generator, shape = _generator(key, number), attrs["shape"]
        size = math.prod(shape)
        count = int(rest[0]) if rest else shape[0] if len(shape) == 1 else 0
        if not BLOCK < size <= count <= shuffles.MAX_COUNT:
            drawn = draw(generator, *map(int, rest), **attrs)
            return xp.asarray(drawn[slice(*part)].copy() if part else drawn)
        start, stop = part or (0, size)
        shuffles.fill_shuffled(
            generator, count, start, run := np.empty(stop - start, attrs["dtype"])
        )
        return xp.asarray(run if part else run.reshape(shape))

    return _register(name=name, infer=infer, kernel=kernel, scratch=scratch)


def _independent(
    name: str, check_dtype: Callable[[DType], None], fill: Callable[..., None], integers: int = 0
) -> OpDef:
    """Registers an op whose numbers `fill(generator, out, *integers)` draws one after another."""
    rule = _shape_rule(check_dtype, integers)

    def infer(
        *operands: TensorSpec, whole: _Index | None = None, start: _Index = (), **attrs: Any
    ) -> TensorSpec:
        result = rule(*operands, **attrs)
        _check_box(result.shape, whole, start)
        return result

    def kernel(
        xp: Namespace,
        key: Any,
        number: Any,
        *rest: Any,
        shape: _Index,
        dtype: DType,
        whole: _Index | None = None,
        start: _Index = (),
    ) -> Any:
        def fill_block(block: int, out: Array) -> None:
            fill(_generator(key, number, block), out, *map(int, rest))

        box = recycling.empty(shape, dtype)
        _fill_box(fill_block, box, whole, start)
        return xp.asarray(box)

    return _register(name=name, infer=infer, kernel=kernel)


def _check_box(shape: _Index, whole: _Index | None, start: _Index) -> None:
    if whole is None and not start:
        return
    if not (
        whole is not None
        and len(whole) == len(start) == len(shape)
        and all(
            0 <= operator.index(a) <= n - m for a, m, n in zip(start, shape, whole, strict=True)
        )
    ):
        raise InvalidArgumentError(f"a box of shape {shape} at {start} is no part of {whole}")


def _fill_box(
    fill: Callable[[int, Array], None], box: Array, whole: _Index | None, start: _Index
) -> None:
    """Fills `box` from the blocks that it meets. `fill(block, out)` gives the start of one."""
    if box.size == 0 or (whole is None and box.size <= BLOCK):
        return fill(0, box)
    whole, start = whole or box.shape, start or (0,) * box.ndim
    first = last = 0
    for length, at, size in zip(whole, start, box.shape, strict=True):
        first, last = first * length + at, last * length + at + size - 1
    is_run = last - first + 1 == box.size

    def run(block: int) -> None:
        begin, end = block * BLOCK, min((block + 1) * BLOCK, last + 1)
        if is_run and begin >= first:
            fill(block, box.reshape(-1)[begin - first : end - first])
            return
        drawn = None
        for offset, corner, shape in _boxes_of_run(whole, begin, end):
            lows = list(map(max, corner, start))
            highs = np.minimum(np.add(corner, shape), np.add(start, box.shape))
            if (highs > lows).all():
                if drawn is None:
                    fill(block, drawn := np.empty(end - begin, box.dtype))
                part = drawn[offset - begin :][: math.prod(shape)].reshape(shape)
                target, source = (
                    tuple(map(slice, np.subtract(lows, at), highs - at)) for at in (start, corner)
                )
                box[target] = part[source]

    threads.share_out(run, range(first // BLOCK, last // BLOCK + 1))


def _boxes_of_run(whole: _Index, begin: int, end: int) -> Iterator[tuple[int, _Index, _Index]]:
    """Cuts a run of flat positions into boxes: the flat position, corner and shape of each."""
    steps = [math.prod(whole[axis + 1 :]) for axis in range(len(whole))]
    while begin < end:
        corner = tuple(begin // step % length for step, length in zip(steps, whole, strict=True))
        axis = next(i for i, step in enumerate(steps) if begin % step == 0 and step <= end - begin)
        count = min((end - begin) // steps[axis], whole[axis] - corner[axis])
        yield begin, corner, (*(1,) * axis, count, *whole[axis + 1 :])
        begin += count * steps[axis]


def _check_float(dtype: DType) -> None:
    if dtype.kind != "f" and not is_bfloat16(dtype):
        raise InvalidTypeError(f"needs a real floating-point dtype, not {dtype}")


def _check_integer(dtype: DType) -> None:
    if dtype.kind not in "iu":
        raise InvalidTypeError(f"needs an integer dtype, not {dtype}")


def _uniform(generator: Any, out: Array) -> None:
    if out.dtype in (float32, float64):
        _in_runs(generator, out.reshape(-1))
    else:
        # Rounding a finer number could give 1, so these are drawn at the dtype's own precision.
        steps = 2 << dtypes.finfo(out.dtype).nmant
        out[...] = generator.integers(steps, size=out.shape, dtype="int16") / float32.type(steps)


def _in_runs(generator: Any, out: Array) -> None:
    """Each float takes its own size in random bytes, so a thread can skip ahead to its run."""
    count = min(threads.count(), out.size // _MIN_RUN)
    if count < 2:
        generator.random(dtype=out.dtype, out=out)
        return
    length = out.size // (2 * count) * 2

    def fill(index: int) -> None:
        bits = np.random.PCG64(generator.bit_generator.seed_seq)
        bits.advance(index * length * out.itemsize // 8)
        run = out[index * length :][: length if index < count - 1 else None]
        np.random.Generator(bits).random(dtype=out.dtype, out=run)

    threads.share_out(fill, range(count))


def _normal(generator: Any, out: Array) -> None:
    if out.dtype in (float32, float64):
        generator.standard_normal(dtype=out.dtype, out=out)
    else:
        out[...] = generator.standard_normal(out.shape, float32)


def _integers(generator: Any, out: Array, low: int, high: int) -> None:
    out[...] = generator.integers(low, high, out.shape, out.dtype)


def _permutation(generator: Any, *, shape: tuple[int, ...], dtype: DType) -> Any:
    if len(shape) != 1:
        raise InvalidArgumentError(f"a permutation has one axis, not the shape {shape}")
    return generator.permutation(shape[0]).astype(dtype, copy=False)


def _sample(generator: Any, count: int, *, shape: tuple[int, ...], dtype: DType) -> Any:
    """Draws distinct numbers below `count`. Of a large range, NumPy keeps only what it draws."""
    if count > _MAX_SHUFFLED:
        return generator.choice(count, shape, replace=False).astype(dtype, copy=False)
    order = _permutation(generator, shape=(count,), dtype=dtype)
    return order[: math.prod(shape)].reshape(shape).copy()


def _permutation_scratch(operands: Specs, results: Specs, *, dtype: DType, **_: Any) -> int:
    return 0 if dtype == int64 else 8 * results[0].size


UNIFORM = _independent("random_uniform", _check_float, _uniform)
NORMAL = _independent("random_normal", _check_float, _normal)
INTEGERS = _independent("random_integers", _check_integer, _integers, integers=2)
PERMUTATION = _shuffling("random_permutation", _permutation, _permutation_scratch)
SAMPLE = _shuffling("random_sample", _sample, copies(3), integers=1)


def _between_dtype(unit: TensorSpec, low: TensorSpec, high: TensorSpec) -> DType:
    _check_float(unit.dtype)
    require_real(low, high)
    return unit.dtype


def _between(xp: Namespace, unit: TensorSpec, *bounds: TensorSpec) -> Loop:
    dtype = unit.dtype
    wide = common_dtype(TensorSpec((), accumulator(dtype)), *bounds)

    def nearest_toward(bound: Any, other: Any, is_outside: Callable[..., Any]) -> Any:
        """Returns `bound` in the dtype, moved a step toward `other` if it has to be."""
        rounded, side = bound.astype(dtype), xp.sign(other - bound)
        inward = xp.nextafter(rounded, xp.asarray(side * math.inf).astype(dtype))
        must_move = (side != 0) & is_outside((rounded.astype(float64) - bound) * side, 0)
        return xp.where(must_move, inward, rounded)

    def loop(unit: Any, low: Any, high: Any, out: Any = None) -> Any:
        low, high = xp.asarray(low, float64), xp.asarray(high, float64)
        # In halves, since the width may overflow where neither bound does.
        exact = xp.asarray(unit, wide) * (high / 2 - low / 2).astype(wide) + (low / 2).astype(wide)
        exact *= 2
        values = xp.asarray(exact, dtype)
        if is_half(dtype):  # rounding ties to even would favour every other number
            lower = xp.nextafter(values, dtype.type(-math.inf))
            values = xp.where(values.astype(wide) > exact, lower, values)
        first, last = nearest_toward(low, high, xp.less), nearest_toward(high, low, xp.less_equal)
        floor, ceiling = xp.where(low <= high, first, last), xp.where(low <= high, last, first)
        return xp.minimum(xp.maximum(values, floor), ceiling, out=out)

    return loop


BETWEEN = elementwise(
    "between",
    Partial(lambda xp, v, out, unit, low, high: times(xp, v, high - low), (1, 2)),
    Partial(lambda xp, v, out, unit, low, high: times(xp, v, 1 - unit), (0,)),
    Partial(lambda xp, v, out, unit, low, high: times(xp, v, unit), (0,)),
    dtype=_between_dtype,
    loop=_between,
)
"""`low + unit * (high - low)` in the dtype of `unit`, which rounding never takes to `high`."""


def _order_infer(key: TensorSpec, number: TensorSpec, x: TensorSpec) -> TensorSpec:
    PERMUTATION.infer(key, number, shape=(0,), dtype=int64)
    if x.ndim == 0:
        raise InvalidArgumentError("a tensor without axes has no rows to shuffle")
    return TensorSpec(x.shape[:1], int64)


def _row_order(xp: Namespace, key: Any, number: Any, x: Any) -> Any:
    return PERMUTATION.kernel(xp, key, number, shape=x.shape[:1], dtype=int64)


ROW_ORDER = _register(
    name="random_row_order", infer=_order_infer, kernel=_row_order, vjp=[None] * 3
)
"""The numbers of `PERMUTATION`, for the rows of an operand whose length may not be known."""


def _like_infer(
    key: TensorSpec, number: TensorSpec, x: TensorSpec, *, dtype: DType, **box: Any
) -> TensorSpec:
    UNIFORM.infer(key, number, shape=x.shape if box else (), dtype=dtype, **box)
    return TensorSpec(x.shape, dtype)


def _uniform_like(xp: Namespace, key: Any, number: Any, x: Any, **attrs: Any) -> Any:
    return UNIFORM.kernel(xp, key, number, shape=np.shape(x), **attrs)


UNIFORM_LIKE = _register(
    name="random_uniform_like", infer=_like_infer, kernel=_uniform_like, vjp=[None] * 3
)
"""The numbers of `UNIFORM`, in the shape of an operand whose sizes a trace may not know."""


# The methods of NumPy's `Generator` that `DISTRIBUTED` runs, with the number of their parameters.
_DISTRIBUTIONS = {
    **dict.fromkeys(("standard_cauchy", "standard_exponential"), 0),
    **dict.fromkeys(("geometric", "logseries", "pareto", "poisson", "power", "zipf"), 1),
    **dict.fromkeys(("chisquare", "standard_gamma", "standard_t", "weibull"), 1),
    **dict.fromkeys(("beta", "binomial", "f", "gumbel", "integers", "laplace", "logistic"), 2),
    **dict.fromkeys(("negative_binomial", "noncentral_chisquare", "vonmises", "wald"), 2),
    **dict.fromkeys(("hypergeometric", "noncentral_f", "triangular"), 3),
}


def _distributed_infer(
    key: TensorSpec,
    number: TensorSpec,
    *parameters: TensorSpec,
    distribution: str,
    shape: _Index,
    dtype: DType,
    **box: Any,
) -> TensorSpec:
    UNIFORM.infer(key, number, shape=shape, dtype=float64, **box)
    if _DISTRIBUTIONS.get(distribution) != len(parameters):
        raise InvalidArgumentError(f"no distribution {distribution!r} takes {len(parameters)}")
    require_real(*parameters)
    is_from_a_block = len(shape) == 1 and sum(box.get("start", ())) % BLOCK == 0
    if box and any(x.ndim for x in parameters) and not is_from_a_block:
        raise InvalidArgumentError("a box needs scalar parameters, unless it is a run of blocks")
    if agreed(found := broadcast(shape, *(x.shape for x in parameters)), shape) is None:
        raise InvalidArgumentError(
            f"parameters that broadcast to {found} don't fit a draw of shape {shape}"
        )
    return TensorSpec(shape, dtype)


def _distributed(
    xp: Namespace,
    key: Any,
    number: Any,
    *parameters: Any,
    distribution: str,
    shape: _Index,
    dtype: DType,
    whole: _Index | None = None,
    start: _Index = (),
) -> Any:
    # The bounds of integers include the upper one, so that they fit the dtype.
    options = {"dtype": dtype, "endpoint": True} if distribution == "integers" else {}
    given = [x if np.isscalar(x) else on_host(x) for x in parameters]

    def fill(block: int, out: Array) -> None:
        first = block * BLOCK - sum(start)
        run = slice(first, first + out.size)
        values = [np.broadcast_to(x, shape).flat[run] if np.ndim(x) else x for x in given]
        draw = getattr(_generator(key, number, block), distribution)
        out[...] = draw(*values, size=out.size, **options).reshape(out.shape)

    box = np.empty(shape, dtype)
    _fill_box(fill, box, whole, start)
    return xp.asarray(box)


DISTRIBUTED = _register(name="random_distributed", infer=_distributed_infer, kernel=_distributed)
"""Numbers of any of NumPy's distributions, whose parameters are operands that broadcast."""
