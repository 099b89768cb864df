"""Ops that sort, and the set ops that are built on sorting."""

from __future__ import annotations

from typing import Any

import numpy as np

from farhand_core.dtypes import Array, bool_, int64, is_half
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.base import threads
from farhand_core.ops.base.copying import LARGE, cast, copy_into
from farhand_core.ops.base.labels import ALL, ANY, Labels, Specs, Unlabelled, along, from_the_end
from farhand_core.ops.base.operands import axis_index, check_tensor
from farhand_core.ops.base.promotion import accumulator
from farhand_core.ops.base.registry import RESULT, Cut, Namespace, Pullback, Specialized, define
from farhand_core.ops.base.scratch import copies
from farhand_core.ops.searching import comparable
from farhand_core.specs import TensorSpec

_AGAINST_ALL = Unlabelled("it compares each element with all the others")

_RANGES = 8


def _sort_infer(x: TensorSpec, *, axis: int, descending: bool, stable: bool) -> TensorSpec:
    axis_index(axis, x.ndim)
    return x


def _sort(xp: Namespace, x: Array, *, axis: int, descending: bool, stable: bool) -> Any:
    if xp is not np or x.dtype.kind == "c":
        values = comparable(xp, x)
        values = xp.sort(xp.flip(values, axis) if descending else values, axis, "stable")
        return xp.ascontiguousarray(xp.flip(values, axis) if descending else values, x.dtype)
    dtype = accumulator(x.dtype)
    values = x.astype(dtype, "C") if x.size < LARGE else copy_into(np.empty(x.shape, dtype), x)
    if x.itemsize == 1:
        values.sort(axis, "stable")  # which for bytes is by counting
    elif x.size == x.shape[axis] >= LARGE:
        _sort_line(values.reshape(-1))
    else:
        values.sort(axis)
    has_zeros = dtype.kind == "f" and _has_zeros(values, axis)
    if descending:
        values = copy_into(np.empty(x.shape, x.dtype), np.flip(values, axis))
    if has_zeros:
        _restore_zeros(values.swapaxes(axis, -1), x.swapaxes(axis, -1))
    return cast(np, values, x.dtype)


def _has_zeros(values: Array, axis: int) -> bool:
    """Takes values that are sorted along `axis`."""
    if values.size != values.shape[axis]:
        return not values.all()
    line, zero = values.reshape(-1), values.dtype.type(0)
    return bool(line.searchsorted(zero) < line.searchsorted(zero, "right"))


def _sort_in_place(xp: Namespace, x: TensorSpec, *, descending: bool, **_: Any) -> Any:
    """A long line whose operand is spent, such as what a worker was dealt, needs no copy."""

    def sort(x: Array) -> Array:
        blocks = np.array_split(x, 8 * x.size // LARGE) if x.dtype.kind == "f" else []
        signs = [np.signbit(block[block == 0]) for block in blocks]
        _sort_line(x)
        start = x.searchsorted(x.dtype.type(0))
        for own in signs:
            x[start : start + len(own)] = np.where(own, -0.0, 0.0)
            start += len(own)
        return x

    is_plain = x.dtype.kind in "iuf" and x.dtype.itemsize > 2 and not descending
    return sort if xp is np and is_plain and x.ndim == 1 and x.size >= LARGE else None


def _sort_line(values: Array) -> None:
    """Sorts in place. A partition is quick beside a sort, and leaves halves that need no merge."""

    def halve(run: Array) -> list[Array]:
        run.partition(middle := len(run) // 2)
        return [run[:middle], run[middle:]]

    runs = [values]
    while len(runs) < threads.count() and len(runs[0]) >= LARGE:
        runs = [half for halves in threads.share_out(halve, runs) for half in halves]
    threads.share_out(np.ndarray.sort, runs)


def _restore_zeros(values: Array, x: Array) -> None:
    """Puts the zeros of each sorted row in the order that they had.

    Only their signs can show whether a sort was stable, and one that is takes ten times as long.
    """
    if values.size != values.shape[-1]:
        values[values == 0] = x[x == 0]
        return
    line, start = values.reshape(-1), int(np.argmax(values == 0))
    for block in np.array_split(x.reshape(-1), -(-x.size // LARGE)):
        zeros = block[block == 0]
        line[start : start + len(zeros)] = zeros
        start += len(zeros)


def _sort_scratch(operands: Specs, results: Specs, *, axis: int, descending: bool, **_: Any) -> int:
    (x,) = operands
    if x.dtype.kind == "c" or x.size != x.shape[axis]:
        return copies(2)(operands, results)
    return x.size * (1 + 4 * is_half(x.dtype)) + x.nbytes * (descending or x.dtype.itemsize == 1)


def _argsort_scratch(
    operands: Specs, results: Specs, *, axis: int, descending: bool, **_: Any
) -> int:
    """A line's values and positions may be copied, and merging takes half of those again."""
    (x,), (order,) = operands, results
    line = (x.shape[axis] or 0) * (x.dtype.itemsize + 20)
    return line + 4 * x.size * is_half(x.dtype) + order.nbytes * descending


def _argsort(xp: Namespace, x: Array, *, axis: int, descending: bool, stable: bool) -> Any:
    values = comparable(xp, x)
    kind = "stable" if stable else None
    argsort = (
        _argsort_line
        if xp is np and x.ndim == 1 and x.size >= LARGE and x.itemsize > 2 and x.dtype.kind != "c"
        else xp.argsort
    )
    if not descending:
        return argsort(values, axis=axis, kind=kind)
    # Sorting the reverse and reversing that keeps equal elements in their first order.
    order = argsort(xp.flip(values, axis), axis=axis, kind=kind)
    return x.shape[axis] - 1 - xp.flip(order, axis)


def _argsort_line(x: Array, axis: int, kind: Any) -> Array:
    """Sorts ranges of values apart from each other, which a sample makes about equally full."""
    sample = np.sort(x[:: len(x) // 1024])
    bounds = np.unique(sample[len(sample) // _RANGES :: len(sample) // _RANGES][: _RANGES - 1])
    bounds = bounds[bounds == bounds]  # NaN belongs to the last range
    order = np.empty(len(x), int64)

    def sort_range(index: int) -> None:
        below = x < bounds[index - 1] if index else np.zeros(len(x), bool)
        start = np.count_nonzero(below)
        below ^= x < bounds[index] if index < len(bounds) else True
        (places,) = below.nonzero()
        del below
        places.take(
            x[places].argsort(kind=kind), out=order[start : start + len(places)], mode="wrap"
        )

    threads.share_out(sort_range, range(len(bounds) + 1))
    return order


def _sort_vjp(xp: Namespace, g: Any, out: Any, x: Any, *, axis: int, **attrs: bool) -> Any:
    ranks = xp.argsort(xp.argsort(x, axis=axis, **attrs), axis=axis, stable=False)
    return xp.take_along_axis(g, ranks, axis=axis)


def _sort_jvp(xp: Namespace, tangents: Any, out: Any, x: Any, *, axis: int, **attrs: bool) -> Any:
    return xp.take_along_axis(tangents[0], xp.argsort(x, axis=axis, **attrs), axis=axis)


SORT = define(
    name="sort",
    infer=_sort_infer,
    axes=along("axis"),
    kernel=_sort,
    in_place=Specialized(_sort_in_place),
    scratch=_sort_scratch,
    cut=Cut(run=1),
    vjp=[Pullback(_sort_vjp, reads=(0,))],
    jvp=_sort_jvp,
)

ARGSORT = define(
    name="argsort",
    infer=lambda x, **attrs: TensorSpec(_sort_infer(x, **attrs).shape, int64),
    axes=along("axis"),
    kernel=_argsort,
    scratch=_argsort_scratch,
    cut=Cut(run=1),
    vjp=[None],
)


def _deal_infer(x: TensorSpec, splitters: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    if x.ndim != 1 or splitters.ndim != 1 or x.dtype != splitters.dtype:
        raise InvalidArgumentError(f"needs two vectors of one dtype, not {x} and {splitters}")
    return x, TensorSpec((2, *splitters.shape), int64)


def _deal(xp: Namespace, x: Array, splitters: Array) -> tuple[Any, Any]:
    if xp is not np or x.dtype.kind == "c" or x.itemsize <= 2:
        values = _sort(xp, x, axis=0, descending=False, stable=True)
        line, keys = comparable(xp, values), comparable(xp, splitters)
        return values, xp.stack([line.searchsorted(keys), line.searchsorted(keys, "right")])
    values = copy_into(np.empty(x.shape, x.dtype), x)
    distinct, places = np.unique(splitters, return_inverse=True)

    def split(run: Array, keys: Array, start: int) -> list[tuple[int, int]]:
        if not len(keys):
            return []
        key = keys[middle := len(keys) // 2]
        below = int(np.count_nonzero(run < key if key == key else run == run))
        through = int(np.count_nonzero(run <= key)) if key == key else len(run)
        done = 0
        for edge in below, through:
            if done < edge < len(run):
                run[done:].partition(edge - done)
                done = edge + 1
        return [
            *split(run[:below], keys[:middle], start),
            (start + below, start + through),
            *split(run[through:], keys[middle + 1 :], start + through),
        ]

    bounds = np.array(split(values, distinct, 0), int64).reshape(-1, 2)
    if x.dtype.kind == "f" and (is_zero := x == 0).any():
        values[values == 0] = x[is_zero]
    return values, bounds[places].T.copy()


DEAL = define(
    name="deal",
    infer=_deal_infer,
    axes=_AGAINST_ALL,
    kernel=_deal,
    scratch=copies(2),
    vjp=[None, None],
)
"""The first step of a sample sort: `x` partitioned at each of some sorted splitters, and where the
values that equal each one start and stop. Zeros of either sign keep their order."""


def _unique_infer(x: TensorSpec, *, inverse: bool, counts: bool) -> tuple[TensorSpec, ...]:
    check_tensor(x)
    per_value = TensorSpec((None,), int64)
    results = [TensorSpec((None,), x.dtype)]
    if inverse:
        results += per_value, TensorSpec(x.shape, int64)
    return (*results, per_value) if counts else tuple(results)


def _unique(xp: Namespace, x: Array, *, inverse: bool, counts: bool) -> tuple[Any, ...]:
    if xp is np and not inverse and x.size:
        # NumPy would hash integers, which takes many times as long as a sort on all threads.
        values = _sort(np, x.reshape(-1), axis=0, descending=False, stable=False)
        is_first = np.empty(x.size + 1, bool)
        is_first[0] = is_first[-1] = True
        np.not_equal(values[1:], values[:-1], out=is_first[1:-1])
        distinct = values[is_first[:-1]]
        return (distinct, np.diff(is_first.nonzero()[0])) if counts else (distinct,)
    found = xp.unique(
        comparable(xp, x),
        return_index=inverse,
        return_inverse=inverse,
        return_counts=counts,
        equal_nan=False,
    )
    values, *rest = found if inverse or counts else [found]
    if inverse:
        rest[1] = rest[1].reshape(x.shape)
    return values.astype(x.dtype, copy=False), *rest


def _unique_scratch(
    operands: Specs, results: Specs, *, inverse: bool = True, counts: bool = False, **_: Any
) -> int:
    """This has room for the results too, since every value may be distinct."""
    itemsize = max(operands[0].dtype.itemsize, 4 * is_half(operands[0].dtype))
    return operands[0].size * (2 + (3 * itemsize + 32 if inverse else 2 * itemsize) + 16 * counts)


def _first_occurrences(xp: Namespace, x: Any, values: Any) -> Any:
    """Returns where in the flat `x` each of its distinct `values` first occurs, without a wait."""
    return xp.apply_op("first_occurrences", x, length=values.shape[0])


def _unique_vjp(xp: Namespace, g: Any, out: Any, x: Any, **attrs: bool) -> Any:
    gradient = xp.zeros(x.size, dtype=x.dtype)
    gradient[_first_occurrences(xp, x, out[0])] = g[0]
    return xp.reshape(gradient, x.shape)


def _unique_jvp(xp: Namespace, tangents: Any, out: Any, x: Any, **attrs: bool) -> Any:
    flat = xp.reshape(tangents[0], (-1,))
    return flat[_first_occurrences(xp, x, out[0])], *[None] * (len(out) - 1)


# Gives the sorted distinct values; with `inverse`, where each first occurs and which of them each
# element is; and with `counts`, how often each occurs.
UNIQUE = define(
    name="unique",
    infer=_unique_infer,
    axes=_AGAINST_ALL,
    kernel=_unique,
    scratch=_unique_scratch,
    vjp=[Pullback(_unique_vjp, reads=(0, RESULT))],
    jvp=_unique_jvp,
)

FIRST_OCCURRENCES = define(
    name="first_occurrences",
    infer=lambda x, *, length: TensorSpec((length,), int64),
    axes=_AGAINST_ALL,
    kernel=lambda xp, x, *, length: _unique(xp, x, inverse=True, counts=False)[1],
    scratch=lambda *specs, length: _unique_scratch(*specs) + specs[0][0].size * 8,
    vjp=[None],
)


def _isin_axes(operands: Specs, results: Specs, *, invert: bool) -> Labels:
    elements, candidates = range(operands[0].ndim), from_the_end(operands[1].ndim)
    return Labels([elements, candidates], [elements], ALL if invert else ANY)


def _isin(xp: Namespace, x1: Any, x2: Any, *, invert: bool) -> Any:
    return xp.isin(comparable(xp, x1), comparable(xp, x2), invert=invert)


ISIN = define(
    name="isin",
    infer=lambda x1, x2, *, invert: TensorSpec(x1.shape, bool_),
    axes=_isin_axes,
    kernel=_isin,
    scratch=lambda operands, results, *, invert: 64 * sum(x.size for x in operands),
    cut=Cut(),
    vjp=[None, None],
)
