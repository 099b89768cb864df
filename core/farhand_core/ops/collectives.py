"""Collectives as ops: what each rank gets, and the derivatives.

Each comes in two forms. "all_reduce" has one operand, this rank's, and finds its group where it
runs. "all_reduce_group" has an operand and a result for every rank. The kernels here are for ranks
whose arrays are all at hand; `farhand_server.collectives` moves them between processes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from farhand_core import dtypes
from farhand_core.dtypes import Array, DType
from farhand_core.errors import FarhandError, InvalidArgumentError, InvalidTypeError
from farhand_core.hooks import Hook
from farhand_core.ops.base.calculus import conj, times
from farhand_core.ops.base.labels import Labels, Specs, aligned
from farhand_core.ops.base.operands import axis_index, on_axis
from farhand_core.ops.base.registry import Attrs, Effects, Namespace, OpDef, Pullback, register
from farhand_core.ops.cumulative import product_of_others
from farhand_core.specs import TensorSpec

UFUNCS = {"sum": "add", "mean": "add", "min": "minimum", "max": "maximum", "product": "multiply"}
"""The reductions, each with the name of the function that combines two ranks."""

_LISTED = 32


@dataclass(frozen=True, eq=False, kw_only=True)
class CollectiveOp(OpDef):
    """An op that other ranks wait for, so every call counts and none may be moved."""

    effects: Effects = Effects.COLLECTIVE


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupOp(CollectiveOp):
    """A collective over its operands. Each result lives on the device of that rank's operand.

    Its derivative rules work on all ranks at once. In place of one tensor, they take and return a
    list with a tensor for each rank.
    """

    @property
    def label(self) -> str:
        return self.name.removesuffix("_group")


@dataclass(frozen=True)
class Pattern:
    """A collective, in the terms that all five share.

    Each rank cuts its tensor into a piece for every rank along `split`, or else gives all of it to
    each. The pieces that a rank gets are joined along `join`, reduced, or all dropped but `root`'s.

    Attributes:
        size: The joined length, where the pieces are the uneven shares of one.
    """

    split: int | None = None
    join: int | None = None
    size: int | None = None
    reduction: str | None = None
    root: int | None = None

    def results(self, specs: Sequence[TensorSpec], names: Sequence[str] = ()) -> list[TensorSpec]:
        """Returns each rank's result, or raises if the ranks don't fit together."""
        count = len(specs)
        if not count or any(spec.weak for spec in specs):
            raise InvalidArgumentError("it needs a tensor for each rank, and one rank at least")
        if len({(spec.ndim, spec.dtype) for spec in specs}) > 1:
            raise disagreement(list(map(describe, specs)), names)
        if self.root is not None and not 0 <= self.root < count:
            raise InvalidArgumentError(f"the root is a rank from 0 to {count - 1}, not {self.root}")
        shapes = [self._whole_shape(spec, rank, count) for rank, spec in enumerate(specs)]
        if any(len(set(sizes) - {None}) > 1 for sizes in zip(*shapes, strict=True)):
            raise disagreement(list(map(describe, specs)), names)
        return [self.result(spec, rank, count) for rank, spec in enumerate(specs)]

    def result(self, spec: TensorSpec, rank: int, count: int | None) -> TensorSpec:
        """Returns one rank's result, given its operand. A `count` of `None` is not known yet."""
        shape = list(spec.shape)
        if self.split is not None:
            length = shape[axis_index(self.split, spec.ndim)]
            shape[self.split] = length and count and len(share(length, rank, count))
        if self.join is not None:
            length = shape[axis_index(self.join, spec.ndim)]
            shape[self.join] = length and count and length * count
            if self.size is not None:
                shape[self.join] = self.size
        return TensorSpec(shape, self._result_dtype(spec.dtype))

    def piece(self, array: Array, rank: int, count: int) -> Array:
        """Returns the part of a rank's operand that goes to `rank`."""
        return array if self.split is None else cut(array, self.split, rank, count)

    def compute(self, xp: Namespace, arrays: Sequence[Array], rank: int) -> Array:
        """Returns one rank's result. It reduces in the order of ranks, whichever rank asks."""
        if self.root is not None:
            return arrays[self.root].copy()
        pieces = [self.piece(array, rank, len(arrays)) for array in arrays]
        if self.reduction is None:
            joined: Array = xp.concatenate(pieces, axis=self.join)
            return joined
        result = pieces[0].astype(self.accumulator(pieces[0].dtype), order="C")
        combine = getattr(xp, UFUNCS[self.reduction])
        for piece in pieces[1:]:
            combine(result, piece, out=result)
        if self.reduction == "mean":
            result /= len(pieces)
        return result.astype(self._result_dtype(pieces[0].dtype), copy=False)

    def accumulator(self, dtype: DType) -> DType:
        """Returns the dtype in which operands of `dtype` are reduced."""
        return dtypes.float32 if dtypes.is_half(dtype) else self._result_dtype(dtype)

    def _result_dtype(self, dtype: DType) -> DType:
        if self.reduction is None:
            return dtype
        if self.reduction not in UFUNCS:
            raise InvalidArgumentError(f"op is one of {', '.join(UFUNCS)}, not {self.reduction!r}")
        if self.reduction in ("min", "max") and dtype.kind == "c":
            raise InvalidTypeError(f"{dtype} has no order, so no {self.reduction}")
        if self.reduction in ("sum", "product") and dtype.kind == "b":
            raise InvalidTypeError(
                f"bools have no {self.reduction}; use 'max' for any and 'min' for all, or cast them"
            )
        return dtypes.float64 if self.reduction == "mean" and dtype.kind in "biu" else dtype

    def _whole_shape(self, spec: TensorSpec, rank: int, count: int) -> list[int | None]:
        """Returns a rank's shape in a form on which all ranks must agree."""
        shape = list(spec.shape)
        if self.join is not None and self.size is not None:
            axis = axis_index(self.join, spec.ndim)
            length = len(share(self.size, rank, count))
            if self.split is not None and axis_index(self.split, spec.ndim) == axis:
                length *= count
            if self.size < 0 or shape[axis] not in (length, None):
                raise InvalidArgumentError(
                    f"for a size of {self.size} over {count} ranks, rank {rank} needs a length of "
                    f"{length} along axis {axis}, but it has {describe(spec)}"
                )
            shape[axis] = self.size
        return shape


def share(length: int, rank: int, count: int) -> range:
    """Returns a rank's part of `range(length)`. As in `array_split`, the first are the longer."""
    each, left = divmod(length, count)
    start = rank * each + min(rank, left)
    return range(start, start + each + (rank < left))


def cut(array: Array, axis: int, rank: int, count: int) -> Array:
    """Returns a view of a rank's share along an axis."""
    part = share(array.shape[axis], rank, count)
    piece: Array = array[on_axis(axis % array.ndim, slice(part.start, part.stop))]
    return piece


def describe(spec: TensorSpec) -> str:
    return f"{spec.dtype} of shape {spec.shape}"


def disagreement(sent: Sequence[str], names: Sequence[str] = ()) -> InvalidArgumentError:
    """Returns the error that lists what each rank sent. A long list keeps the rarest entries."""
    rarest = sorted(range(len(sent)), key=lambda rank: sent.count(sent[rank]))
    lines = [
        f"\n  {names[rank] if names else f'rank {rank}'} sent {sent[rank]}"
        for rank in sorted(rarest[:_LISTED])
    ]
    if len(sent) > _LISTED:
        lines.append(f"\n  and {len(sent) - _LISTED} more")
    return InvalidArgumentError("the ranks disagree:" + "".join(lines))


_PATTERNS: dict[str, Callable[..., Pattern]] = {
    "all_reduce": lambda op: Pattern(reduction=op),
    "all_gather": lambda axis, size: Pattern(join=axis, size=size),
    "reduce_scatter": lambda op, axis: Pattern(split=axis, reduction=op),
    "broadcast": lambda root: Pattern(root=root),
    "all_to_all": lambda split_axis, concat_axis, size: Pattern(split_axis, concat_axis, size),
}


def pattern_of(name: str, attrs: Attrs) -> Pattern:
    """Returns the pattern of a collective in either form. `group` and `key` play no part in it."""
    own = {attr: value for attr, value in attrs.items() if attr not in ("group", "key")}
    return _PATTERNS[name.removesuffix("_group")](**own)


def labelled(key: str | int | None, label: str) -> str:
    """Returns a key that also says what its tensor is, on which the ranks must then agree.

    The label rides in the key so that traces and derivative rules pass it on as they do that.
    """
    return f"{'' if key is None else key}\0{label}"


def key_and_label(attrs: Attrs) -> tuple[str, str]:
    key, _, label = attrs.get("key", "").partition("\0")
    return key, label


joining: Hook[Callable[[str, Array | Exception, Attrs], Array]] = Hook()
"""In multi-client mode, does this process's part. Otherwise a single operand is a group of one."""


# Derivatives. The loss is the sum of every rank's, so a rule is itself a collective. `g`, `t` and
# `x` are all tensors, or all lists of them. `where` holds the group and the key, if any.


def _each(xp: Namespace, function: Callable[..., Any], *values: Any) -> Any:
    """Calls `function` for each rank, on that rank's device."""
    if not isinstance(values[0], list):
        return function(*values)
    results = []
    for own in zip(*values, strict=True):
        with xp.device(own[0].device):
            results.append(function(*own))
    return results


def _stacked(xp: Namespace, x: Any, where: Attrs) -> Any:
    return xp.collectives.all_gather(_each(xp, lambda x: xp.expand_dims(x, axis=0), x), **where)


def _weights(xp: Namespace, x: Any, op: str, where: Attrs) -> Any:
    """Returns each rank's part in the minimum or maximum. Ranks that tie share it equally."""
    extreme = xp.collectives.all_reduce(xp.stop_gradient(x), op, **where)
    wins = _each(xp, lambda x, extreme: xp.astype(x == extreme, x.dtype), x, extreme)
    ties = xp.collectives.all_reduce(wins, **where)
    return _each(xp, lambda wins, ties: wins / xp.maximum(ties, 1), wins, ties)


def _others(xp: Namespace, x: Any, where: Attrs) -> Any:
    """Returns, stacked, the product of all ranks but each one in turn."""
    return _each(xp, lambda stack: product_of_others(xp, stack, (0,)), _stacked(xp, x, where))


def _all_reduce_back(xp: Namespace, g: Any, x: Any, *, op: str, **where: Any) -> Any:
    if op == "product":
        terms = _each(
            xp, lambda g, others: times(xp, g, conj(xp, others)), g, _others(xp, x, where)
        )
        own = xp.collectives.reduce_scatter(terms, **where)
        return _each(xp, lambda own: xp.sum(own, axis=0), own)
    total = xp.collectives.all_reduce(g, "mean" if op == "mean" else "sum", **where)
    if op in ("min", "max"):
        return _each(xp, functools.partial(times, xp), total, _weights(xp, x, op, where))
    return total


def _all_reduce_forward(xp: Namespace, t: Any, x: Any, *, op: str, **where: Any) -> Any:
    if op == "product":
        terms = _each(
            xp, functools.partial(times, xp), _stacked(xp, t, where), _others(xp, x, where)
        )
        return _each(xp, lambda terms: xp.sum(terms, axis=0), terms)
    if op in ("min", "max"):
        t, op = _each(xp, functools.partial(times, xp), t, _weights(xp, x, op, where)), "sum"
    return xp.collectives.all_reduce(t, op, **where)


def _length(x: Any, axis: int) -> Any:
    return (x[0] if isinstance(x, list) else x).shape[axis]


def _reduce_scatter_back(xp: Namespace, g: Any, x: Any, *, op: str, axis: int, **where: Any) -> Any:
    whole = xp.collectives.all_gather(g, axis=axis, size=_length(x, axis), **where)
    if op == "sum":
        return whole
    # Every rank now has the gradient that an all-reduce would have summed from them.
    ranks = xp.collectives.all_reduce(_each(xp, lambda g: xp.ones((), dtype=g.dtype), g), **where)
    part = _each(xp, xp.divide, whole, ranks)
    return part if op == "mean" else _all_reduce_back(xp, part, x, op=op, **where)


def _reduce_scatter_forward(
    xp: Namespace, t: Any, x: Any, *, op: str, axis: int, **where: Any
) -> Any:
    if op not in ("sum", "mean"):
        t, op = _all_reduce_forward(xp, t, x, op=op, **where), "mean"
    return xp.collectives.reduce_scatter(t, op, axis=axis, **where)


def _all_gather_back(xp: Namespace, g: Any, x: Any, *, size: int | None, **attrs: Any) -> Any:
    return xp.collectives.reduce_scatter(g, **attrs)


def _broadcast_back(xp: Namespace, g: Any, x: Any, *, root: int, **where: Any) -> Any:
    # A rank can't be told from the attributes, but the place of its own tensor in a stack can.
    stack = _stacked(xp, _each(xp, lambda g: xp.ones((), dtype=g.dtype), g), where)
    places = _each(
        xp, lambda ones: xp.astype(xp.cumulative_sum(ones != 0) == root + 1, "i1"), stack
    )
    marks = xp.collectives.reduce_scatter(places, "max", **where)
    total = xp.collectives.all_reduce(g, **where)
    return _each(xp, lambda total, mark: xp.where(xp.any(mark), total, 0), total, marks)


def _all_to_all_back(
    xp: Namespace,
    g: Any,
    x: Any,
    *,
    split_axis: int,
    concat_axis: int,
    size: int | None,
    **where: Any,
) -> Any:
    ndim = (x[0] if isinstance(x, list) else x).ndim
    undoes_another = size is not None and (split_axis - concat_axis) % ndim == 0
    size = None if undoes_another else _length(x, split_axis)
    return xp.collectives.all_to_all(
        g, split_axis=concat_axis, concat_axis=split_axis, size=size, **where
    )


def _define(
    name: str, back: Callable[..., Any], forward: Callable[..., Any] | None = None
) -> tuple[CollectiveOp, GroupOp]:
    """Registers both forms. With no `forward`, the collective is linear."""

    def infer_one(x: TensorSpec, **attrs: Any) -> TensorSpec:
        if x.weak:
            raise InvalidTypeError(f"it needs a tensor, not a {x}")
        try:
            return pattern_of(name, attrs).result(x, 0, None)
        except FarhandError:
            if joining.observer is None:
                raise
            return x  # this rank has to join all the same, and then every rank gets the error

    def axes(operands: Specs, results: Specs, **attrs: Any) -> Labels:
        pattern = pattern_of(name, attrs)
        return aligned(
            operands, results, [x for x in (pattern.split, pattern.join) if x is not None]
        )

    def run_one(xp: Namespace, x: Array, **attrs: Any) -> Array:
        if join := joining.observer:
            return join(name, x, attrs)
        if attrs.get("group") not in (None, (0,)):
            raise InvalidArgumentError("a group of other ranks needs enable_collective_ops()")
        pattern = pattern_of(name, attrs)
        pattern.results([TensorSpec(x.shape, x.dtype)])
        return pattern.compute(xp, [x], 0)

    def run_all(xp: Namespace, *arrays: Array, **attrs: Any) -> tuple[Array, ...]:
        pattern = pattern_of(name, attrs)
        if pattern.split is None:
            return (pattern.compute(xp, arrays, 0),) * len(arrays)
        return tuple(pattern.compute(xp, arrays, rank) for rank in range(len(arrays)))

    def push(xp: Namespace, t: Any, x: Any, **attrs: Any) -> Any:
        if forward is None:
            return getattr(xp.collectives, name)(t, **attrs)
        return forward(xp, t, x, **attrs)

    pullback = Pullback(
        lambda xp, g, out, x, **attrs: back(xp, g, x, **attrs), reads=(0,) if forward else ()
    )
    one = CollectiveOp(
        name=name,
        infer=infer_one,
        axes=axes,
        kernel=run_one,
        vjp=[pullback],
        jvp=lambda xp, tangents, out, x, **attrs: push(xp, tangents[0], x, **attrs),
    )
    group = GroupOp(
        name=f"{name}_group",
        infer=lambda *specs, **attrs: tuple(pattern_of(name, attrs).results(specs)),
        axes=axes,
        kernel=run_all,
        vjp=lambda position, count: pullback,
        jvp=lambda xp, tangents, out, x, **attrs: push(xp, tangents, x, **attrs),
    )
    register(one)
    register(group)
    return one, group


ALL_REDUCE = _define("all_reduce", _all_reduce_back, _all_reduce_forward)
ALL_GATHER = _define("all_gather", _all_gather_back)
REDUCE_SCATTER = _define("reduce_scatter", _reduce_scatter_back, _reduce_scatter_forward)
BROADCAST = _define("broadcast", _broadcast_back)
ALL_TO_ALL = _define("all_to_all", _all_to_all_back)
