"""Ops that sort, and the set ops that are built on sorting."""

from __future__ import annotations

from typing import Any

from farhand_core.dtypes import Array, bool_, int64
from farhand_core.ops.base.labels import ALL, ANY, Labels, Specs, Unlabelled, along, from_the_end
from farhand_core.ops.base.operands import axis_index, check_tensor
from farhand_core.ops.base.registry import RESULT, Namespace, Pullback, define
from farhand_core.ops.searching import comparable
from farhand_core.specs import TensorSpec

_AGAINST_ALL = Unlabelled("it compares each element with all the others")


def _sort_infer(x: TensorSpec, *, axis: int, descending: bool, stable: bool) -> TensorSpec:
    axis_index(axis, x.ndim)
    return x


def _sort(xp: Namespace, x: Array, *, axis: int, descending: bool, stable: bool) -> Any:
    values = comparable(xp, x)
    # A stable sort is several times slower, and only zeros of two signs can show its effect.
    shows = values.dtype.kind == "c" or (values.dtype.kind == "f" and not values.all())
    kind = "stable" if stable and shows else None
    if descending:
        values = xp.flip(xp.sort(xp.flip(values, axis), axis=axis, kind=kind), axis)
    else:
        values = xp.sort(values, axis=axis, kind=kind)
    return xp.ascontiguousarray(values, dtype=x.dtype)


def _argsort(xp: Namespace, x: Array, *, axis: int, descending: bool, stable: bool) -> Any:
    values = comparable(xp, x)
    kind = "stable" if stable else None
    if not descending:
        return xp.argsort(values, axis=axis, kind=kind)
    # Sorting the reverse and reversing that keeps equal elements in their first order.
    order = xp.argsort(xp.flip(values, axis), axis=axis, kind=kind)
    return x.shape[axis] - 1 - xp.flip(order, axis)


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
    vjp=[Pullback(_sort_vjp, reads=(0,))],
    jvp=_sort_jvp,
)

ARGSORT = define(
    name="argsort",
    infer=lambda x, **attrs: TensorSpec(_sort_infer(x, **attrs).shape, int64),
    axes=along("axis"),
    kernel=_argsort,
    vjp=[None],
)


def _unique_infer(x: TensorSpec, *, inverse: bool, counts: bool) -> tuple[TensorSpec, ...]:
    check_tensor(x)
    per_value = TensorSpec((None,), int64)
    results = [TensorSpec((None,), x.dtype)]
    if inverse:
        results += per_value, TensorSpec(x.shape, int64)
    return (*results, per_value) if counts else tuple(results)


def _unique(xp: Namespace, x: Array, *, inverse: bool, counts: bool) -> tuple[Any, ...]:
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
    vjp=[Pullback(_unique_vjp, reads=(0, RESULT))],
    jvp=_unique_jvp,
)

FIRST_OCCURRENCES = define(
    name="first_occurrences",
    infer=lambda x, *, length: TensorSpec((length,), int64),
    axes=_AGAINST_ALL,
    kernel=lambda xp, x, *, length: _unique(xp, x, inverse=True, counts=False)[1],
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
    vjp=[None, None],
)
