"""Running one op for all examples: by a rule of its own, by its labels, or else one by one.

Every function here is called below the interpreter. It returns results with the examples first, or
`None` for a call that it can't make.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import operator
import string
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from farhand._array.creation import arange
from farhand._array.manipulation import broadcast_to, moveaxis, reshape, stack
from farhand._array.searching import where
from farhand._functions.symbols import NestedOp
from farhand._runtime.device import Operand, TensorHandle
from farhand._runtime.dispatch import dispatch
from farhand._runtime.examples import Batch, Keys
from farhand._tensor.tensor import Tensor, apply
from farhand._transforms import lifting
from farhand_core.errors import UnsupportedError
from farhand_core.graphs import ir
from farhand_core.graphs.inference import as_tuple, infer
from farhand_core.memory.ownership import is_exclusive
from farhand_core.ops import gathers, rows, views
from farhand_core.ops.base.labels import WHOLE
from farhand_core.ops.base.registry import OPS, Attrs, Effects, OpDef
from farhand_core.ops.keys import DERIVE_KEY
from farhand_core.specs import TensorSpec, spec_of

Results = Sequence[Tensor] | None

_INNER = operator.attrgetter("inner")


@dataclasses.dataclass
class Call:
    """An op as one example sees it.

    Attributes:
        mapped: Makes a block in which ops on `operands` are again run for all examples.
    """

    batch: Batch
    op: OpDef
    operands: list[Any]
    attrs: Attrs
    donate: bool
    mapped: Callable[[], contextlib.AbstractContextManager[Any]]

    def __post_init__(self) -> None:
        self.specs = tuple(map(spec_of, self.operands))
        self.differs = tuple(map(self.batch.owns, self.operands))
        is_nested = isinstance(self.op, NestedOp)
        self.inferred = self.op.infer() if is_nested else infer(self.op, self.specs, self.attrs)
        self.results = as_tuple(self.inferred)

    def given(self) -> list[Operand]:
        """Returns the operands, with all examples in those that differ."""
        return [x.inner if self.batch.owns(x) else x for x in self.operands]

    def run(self, operands: Sequence[Any], attrs: Attrs, donate: bool = False) -> list[Tensor]:
        made = dispatch(self.op, list(operands), attrs, None, donate)
        return list(map(Tensor, made if type(made) is tuple else [made]))


def stacked(batch: Batch, x: Any, pad: int = 0) -> Tensor:
    """Returns all examples' values, on a first axis that `pad` axes of size 1 follow."""
    whole = Tensor(x.inner) if batch.owns(x) else broadcast_to(Tensor(x), (batch.size, *x.shape))
    return reshape(whole, (batch.size, *[1] * pad, *x.shape)) if pad else whole


def run(call: Call) -> Sequence[Tensor]:
    if found := _FIRST.get(call.op.name, _nothing)(call):
        return found
    if not all(spec.known for spec in (*call.specs, *call.results)):
        raise UnsupportedError(
            f"vmap: {call.op.name} has a size that values decide, or that is not known yet, and "
            "the examples may differ in it. Keep the shape, as farhand.where does"
        )
    if Effects.RANDOM in call.op.effects:
        return _draw(call) or _one_by_one(call)
    last = _LAST.get(call.op.name, _nothing)
    return _by_new_axis(call) or last(call) or _by_first_axis(call) or _one_by_one(call)


def _nothing(call: Call) -> None:
    return None


def _by_new_axis(call: Call) -> Results:
    op, batch, attrs = call.op, call.batch, call.attrs
    if (found := lifting.find(op, call.specs, call.differs, tuple(attrs.items()))) is None:
        return None
    (pads, places), lifts_attrs = found
    if lifts_attrs and attrs:
        attrs = lifting.lifted_attrs(op, attrs, call.specs[0], call.results[0], batch.size)
    donate = call.donate and call.differs[0] and is_exclusive(_INNER, call.operands[0])
    pairs = zip(call.operands, pads, strict=True)
    operands = [x if pad is None else stacked(batch, x, pad).handle for x, pad in pairs]
    results = zip(call.run(operands, attrs, donate and not pads[0]), places, strict=True)
    return [moveaxis(y, place, 0) if place else y for y, place in results]


def _by_first_axis(call: Call) -> Results:
    """For an op with a fixed number of axes and a batch of its own, such as a convolution."""
    labels, size = call.op.axis_labels(call.specs, call.attrs), call.batch.size
    if labels is None or not lifting.shares_first_axis(labels, call.differs):
        return None

    def joined(x: Any) -> tuple[int, ...]:
        return (size * x.shape[0], *x.shape[1:])

    operands = [
        reshape(Tensor(x.inner), joined(x)).handle if call.batch.owns(x) else x
        for x in call.operands
    ]
    shape = {"shape": joined(call.results[0])} if "shape" in call.attrs else {}
    results = zip(call.run(operands, {**call.attrs, **shape}), call.results, strict=True)
    return [reshape(y, (size, *spec.shape)) for y, spec in results]


def _one_by_one(call: Call) -> Sequence[Tensor]:
    def example(x: Any, number: int) -> Any:
        if not call.batch.owns(x):
            return x
        if type(x) is Keys:
            return dispatch(DERIVE_KEY, [x.inner, number], {})
        return Tensor(x.inner)[number].handle

    if not call.batch.size:
        return [
            Tensor(dispatch(OPS["full"], [0], {"shape": (0, *y.shape), "dtype": y.dtype}))
            for y in call.results
        ]
    each = [
        call.run([example(x, number) for x in call.operands], call.attrs)
        for number in range(call.batch.size)
    ]
    return [stack(column) for column in zip(*each, strict=True)]


def _draw(call: Call) -> Results:
    """One larger draw gives each example numbers of its own, if all are independent."""
    (key, number, *rest), batch, (result,) = call.operands, call.batch, call.results
    if type(key) is not Keys or key.batch is not batch:
        return None
    if call.op.name == "random_uniform_like":
        return call.run([key.inner, number, stacked(batch, rest[0]).handle], call.attrs)
    is_independent = call.op.name in ("random_uniform", "random_normal", "random_integers")
    if call.op.name != "random_distributed" and (not is_independent or any(call.differs[1:])):
        return None
    rest = [
        stacked(batch, x, result.ndim - x.spec.ndim).handle if batch.owns(x) else x for x in rest
    ]
    return call.run(
        [key.inner, number, *rest], {**call.attrs, "shape": (batch.size, *result.shape)}
    )


def _reshaped(call: Call) -> Results:
    (result,) = call.results
    if not result.known:
        return None
    return call.run(call.given(), {"shape": (call.batch.size, *result.shape)})


def _filled(call: Call) -> Results:
    """The value may have more axes than the result, all of size 1."""
    (fill,), shape, size = call.operands, call.results[0].shape, call.batch.size
    padded = ((1,) * len(shape) + fill.shape)[fill.spec.ndim :]
    value = reshape(Tensor(fill.inner), (size, *padded))
    return call.run([value.handle], {**call.attrs, "shape": (size, *shape)})


def _exchanged(call: Call) -> Results:
    """Only the ranks together know these sizes, so no label can be checked beforehand."""
    attrs = lifting.lifted_attrs(
        call.op, call.attrs, call.specs[0], call.results[0], call.batch.size
    )
    results = call.run(call.given(), attrs)
    call.results = tuple([TensorSpec(y._spec.shape[1:], y.dtype) for y in results])
    return results


def _flattened(call: Call) -> Results:
    """For an op that takes its operand as one vector."""
    (x, *rest), (result,), size = call.operands, call.results, call.batch.size
    name = "axes" if "axes" in call.attrs else "axis"
    if call.attrs.get(name) is not None or any(call.differs[1:]):
        return None
    flat = reshape(Tensor(x.inner), (size, x.spec.size)).handle
    (y,) = call.run([flat, *rest], {**call.attrs, name: (1,) if name == "axes" else 1})
    return [reshape(y, (size, *result.shape))]


def _guarded(call: Call) -> Results:
    """`after` and `checked` pass on their first operand, and look at all of their second."""
    x, guard = call.operands[0], call.given()[1]
    if not isinstance(x, TensorHandle):
        return None
    return call.run([stacked(call.batch, x).handle, guard], call.attrs)


def _contraction(call: Call) -> Results:
    """A sum of products is an `einsum`, in which the examples are one more letter."""
    op = call.op
    is_conjugated = "vecdot" in op.name and call.specs[0].dtype.kind == "c"
    if is_conjugated or not callable(op.axes) or not all(x.known for x in call.specs):
        return None
    labels = op.axes(call.specs, call.results, **call.attrs)
    unused = iter(string.ascii_letters[1:])
    letters: dict[Hashable, str] = collections.defaultdict(functools.partial(next, unused))

    def spelled(term: Sequence[Hashable], differs: bool) -> str:
        return "a" * differs + "".join(next(unused) if x is WHOLE else letters[x] for x in term)

    terms = ",".join(map(spelled, labels.operands, call.differs))
    einsum = OPS["chain_einsum" if op.name.startswith("chain_") else "einsum"]
    attrs = {"subscripts": f"{terms}->{spelled(labels.results[0], True)}"}
    return [Tensor(dispatch(einsum, call.given(), attrs))]


def _solved(call: Call) -> Results:
    """A vector on the right has to become a column, since a batch of vectors is a matrix."""
    a, b = map(Tensor, call.operands)
    if b.ndim != 1:
        return None
    with call.mapped():
        x = apply(call.op, a, b[:, None])[..., 0].handle
    return [stacked(call.batch, x)]


def _examples(batch: Batch, like: Any, ndim: int) -> Tensor:
    """Returns the examples' numbers, along the first of `1 + ndim` axes."""
    return reshape(arange(batch.size, device=like.device), (batch.size, *[1] * ndim))


def _rows(call: Call) -> Results:
    """Needs no sizes, since a loop's history has as many rows as values decide."""
    table, batch = call.operands[0], call.batch
    if call.op is views.SELECT and (call.specs[0].known or call.attrs["pattern"] != ("index",)):
        return None
    if not call.differs[0]:
        attrs = call.attrs if call.op is rows.TAKE_ROWS else {}
        return [Tensor(dispatch(rows.TAKE_ROWS, call.given(), attrs))]
    if call.op is views.SELECT and not call.differs[1]:
        return call.run(call.given(), {"pattern": ("all", "index")})
    keys = _examples(batch, table, call.specs[1].ndim).handle, call.given()[1]
    return [Tensor(dispatch(gathers.GATHER, [table.inner, *keys], {"pattern": ("index",) * 2}))]


def _spread_rows(call: Call) -> Results:
    (values, indices), batch, count = call.operands, call.batch, call.attrs["count"]
    if not isinstance(values, TensorHandle) or not isinstance(indices, TensorHandle):
        return None
    checked = apply(rows.TAKE_ROWS, arange(count, device=indices.device), stacked(batch, indices))
    numbers = checked + _examples(batch, checked, indices.spec.ndim) * count
    (y,) = call.run([stacked(batch, values).handle, numbers.handle], {"count": batch.size * count})
    return [reshape(y, (batch.size, *call.results[0].shape))]


def _selected(call: Call) -> Results:
    """Takes one axis at a time, where each example has positions of its own."""
    (x, *positions), batch = call.operands, call.batch
    if not all(isinstance(p, TensorHandle) or type(p) is int for p in positions):
        return None
    part = Tensor(x.inner) if call.differs[0] else Tensor(x)[None]
    remaining = iter(positions)
    for axis, entry in enumerate([e for e in call.attrs["pattern"] if e is not None], 1):
        if views.takes_operand(entry):
            count, step = (1, 1) if entry == "index" else entry
            start = next(remaining)
            start = stacked(batch, start, x.spec.ndim) if isinstance(start, TensorHandle) else start
            shape = [count if other == axis else 1 for other in range(part.ndim)]
            taken = reshape(arange(count, device=x.device) * step, shape) + _signed(start)
            part = apply(gathers.TAKE_ALONG_AXIS, part, taken, axis=axis)
        elif entry != "all":
            part = part[(*[slice(None)] * axis, slice(*entry))]
    return [reshape(part, (batch.size, *call.results[0].shape))]


def _signed(position: Any) -> Any:
    return position.astype("int64", copy=False) if isinstance(position, Tensor) else position


def _reached(call: Call, others: Sequence[Operand]) -> Tensor | None:
    """Returns the elements that a call's path and key lead to, counted over the whole batch."""
    x, path = call.operands[0], call.attrs.get("path", ())
    has_mask = any(isinstance(i, TensorHandle) and i.dtype.kind == "b" for i in others)
    if has_mask or any(name == views.COMPLEX_PART.name for name, _, _ in path):
        return None
    places = reshape(arange(x.spec.size, device=x.device), x.shape).handle
    with call.mapped():
        for op, positions, attrs in views.steps(path, others):
            places = dispatch(op, [places, *positions], attrs)
        if "pattern" in call.attrs:
            key = others[views.path_operands(path) :]
            places = dispatch(gathers.GATHER, [places, *key], {"pattern": call.attrs["pattern"]})
    starts: Tensor = _examples(call.batch, x, places.spec.ndim) * x.spec.size
    return stacked(call.batch, places) + starts


def _flat(call: Call) -> Tensor:
    return reshape(stacked(call.batch, call.operands[0]), (call.batch.size * call.specs[0].size,))


def _gathered(call: Call) -> Results:
    places = _reached(call, call.operands[1:]) if call.differs[0] else None
    return None if places is None else [_flat(call)[places]]


def _written(call: Call) -> Results:
    (x, value, *others), batch = call.operands, call.batch
    accumulate = call.attrs.get("accumulate", False)
    if (places := _reached(call, others)) is None:
        return _masked(call)
    if batch.owns(value):
        shape = ((1,) * places.ndim + value.shape)[value.spec.ndim + 1 :]
        value = reshape(Tensor(value.inner), (batch.size, *shape)).handle
    attrs = {"path": (), "pattern": ("index",), "accumulate": accumulate}
    flat = dispatch(gathers.SCATTER, [_flat(call).handle, value, places.handle], attrs)
    return [reshape(Tensor(flat), (batch.size, *x.shape))]


def _masked(call: Call) -> Results:
    """`x[mask] = number` is a `where`."""
    x, value, *others = call.operands
    if call.attrs.get("pattern") != ("index",) or call.attrs["path"] or call.attrs["accumulate"]:
        return None
    if call.specs[1].ndim or others[0].shape != x.shape[: others[0].spec.ndim]:
        return None
    with call.mapped():
        number = Tensor(dispatch(OPS["full"], [value], {"shape": (), "dtype": x.dtype}, x.device))
        mask = reshape(Tensor(others[0]), (others[0].shape + (1,) * x.spec.ndim)[: x.spec.ndim])
        result = where(mask, number, Tensor(x)).handle
    return [stacked(call.batch, result)]


def _unscattered(call: Call) -> Results:
    shape, size = call.results[0].shape, call.batch.size
    if (places := _reached(call, call.operands[1:])) is None:
        return None
    padded = ((1,) * places.ndim + shape)[len(shape) + 1 :]
    attrs = {**call.attrs, "path": (), "pattern": ("index",), "shape": (size, *padded)}
    return [reshape(call.run([_flat(call).handle, places.handle], attrs)[0], (size, *shape))]


def _by_name(rules: dict[str, Callable[[Call], Results]]) -> Iterator[tuple[str, Any]]:
    return ((name, rule) for names, rule in rules.items() for name in names.split())


_FIRST: dict[str, Callable[[Call], Results]] = dict(
    _by_name(
        {
            "reshape": _reshaped,
            "after checked": _guarded,
            "take_rows select": _rows,
            "all_gather reduce_scatter all_to_all": _exchanged,
            ir.GRADIENT: _one_by_one,
            "read_variable_rows debug_print": lambda call: call.run(call.given(), call.attrs),
            "roll argmax argmin": _flattened,
            "solve chain_solve": _solved,
            "vecdot chain_vecdot einsum chain_einsum tensordot chain_tensordot": _contraction,
        }
    )
)
"""The rules that come before the labels, as they are quicker or the labels would mislead."""

_LAST: dict[str, Callable[[Call], Results]] = dict(
    _by_name(
        {
            "matmul chain_matmul": _contraction,
            "full": _filled,
            "select": _selected,
            "gather": _gathered,
            "assign scatter": _written,
            "unscatter": _unscattered,
            "spread_rows": _spread_rows,
        }
    )
)
"""The rules for calls that no new axis can express, such as a key that differs by example."""
