"""Finding one call of an op that does the work of all examples, with the op's axis rule as proof.

The operands that differ get the examples as a new first axis. That will do if the rule gives all
those axes one label, which reaches every result, and labels the other axes as it did before.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from farhand_core.errors import FarhandError
from farhand_core.graphs.inference import as_tuple
from farhand_core.ops.base.labels import WHOLE, Labels, Specs, Term
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.specs import TensorSpec

_STAND_IN = 7919  # for the number of examples, which might equal another size by chance
_MAX_TRIES = 64


class Lift(NamedTuple):
    """How to call an op on a whole batch.

    Attributes:
        pads: For each operand, how many axes of size 1 go after that of the examples. One with
            `None` stays as it is.
        places: The axis of the examples in each result.
    """

    pads: Sequence[int | None]
    places: Sequence[int]


def lifted_attrs(op: OpDef, attrs: Attrs, x: TensorSpec, result: TensorSpec, size: int) -> Attrs:
    """Returns what `attrs` say of one example, for a first operand `x`, as said of the batch."""
    ndim = result.ndim if op.name in ("stack", "spread") else x.ndim

    def lifted(name: str, value: Any) -> Any:
        match name, value:
            case "axes", _ if op.name == "permute_dims":
                return (0, *(axis + 1 for axis in value))
            case "axis" | "axes", None:
                return tuple(range(-ndim, 0))
            case "axis" | "axes", tuple():
                return tuple(lifted(name, axis) for axis in value)
            case "axis" | "split_axis" | "concat_axis", int():
                return value - ndim if value >= 0 else value
            case "axes", int():
                return lifted("axis", value)
            case "shape", tuple():
                return (size, *result.shape)
            case "pattern", tuple():
                return ("all", *value)
            case "widths", tuple():
                return ((0, 0), *value)
            case "repetitions", tuple():
                return (1, *value)
            case "path", tuple():
                return tuple(map(_lifted_step, value))
        return value

    return {name: lifted(name, value) for name, value in attrs.items()}


def _lifted_step(step: tuple[str, Any, int]) -> tuple[str, Any, int]:
    """A step that spells out a shape stays as it is, since no label passes through it anyway."""
    name, pairs, count = step
    attrs = dict(pairs)
    if "pattern" in attrs:
        attrs["pattern"] = ("all", *attrs["pattern"])
    if "axes" in attrs:
        attrs["axes"] = (0, *(axis + 1 for axis in attrs["axes"]))
    return name, tuple(attrs.items()), count


@functools.lru_cache(maxsize=4096)
def find(
    op: OpDef, specs: tuple[TensorSpec, ...], differs: tuple[bool, ...], pairs: tuple[Any, ...]
) -> tuple[Lift, bool] | None:
    """Returns a way to make the call, if any, and whether its attributes are to be lifted."""
    attrs = dict(pairs)
    if (labels := op.axis_labels(specs, attrs)) is None:
        return None
    results = as_tuple(op.result_specs(specs, attrs))
    lifted = lifted_attrs(op, attrs, specs[0], results[0], _STAND_IN)
    for pads in _paddings(specs, results, differs):
        wide = [
            x if pad is None else TensorSpec((_STAND_IN, *[1] * pad, *x.shape), x.dtype)
            for x, pad in zip(specs, pads, strict=True)
        ]
        # An index's own axes may take in the examples, and then the key stays as it is.
        for given in (lifted, attrs) if "pattern" in attrs else (lifted,):
            if (places := _places(op, wide, pads, given, labels, results)) is not None:
                return Lift(pads, places), given is lifted
    return None


def _paddings(
    specs: Specs, results: Specs, differs: Sequence[bool]
) -> Iterator[tuple[int | None, ...]]:
    """Yields the ways to try. Later ones repeat the first operand, or all, for each example."""
    ndim = max(x.ndim for x in (*specs, *results))
    for repeated in range(0), range(1), range(len(specs)):
        choices: list[Sequence[int | None]] = [
            range(ndim - x.ndim + 1) if differs[i] or (i in repeated and not x.weak) else [None]
            for i, x in enumerate(specs)
        ]
        yield from itertools.islice(itertools.product(*choices), _MAX_TRIES)


def _places(
    op: OpDef,
    operands: Specs,
    pads: Sequence[int | None],
    attrs: Attrs,
    before: Labels,
    results: Specs,
) -> list[int] | None:
    """Returns where the examples are in each result, if this call does for each what is wanted."""
    try:
        found, labels = as_tuple(op.result_specs(operands, attrs)), op.axis_labels(operands, attrs)
    except FarhandError:
        return None
    assert labels is not None
    terms = list(zip(labels.operands, pads, strict=True))
    label, *others = {term[0] for term, pad in terms if pad is not None}
    if label is WHOLE or others or not all(label in term for term in labels.results):
        return None
    places = [list(term).index(label) for term in labels.results]
    shapes = [_without(y.shape, place) for y, place in zip(found, places, strict=True)]
    if list(map(TensorSpec, shapes, [y.dtype for y in found])) != list(results):
        return None
    rest = [term if pad is None else term[1 + pad :] for term, pad in terms]
    rest += map(_without, labels.results, places)
    return places if _pattern(rest) == _pattern([*before.operands, *before.results]) else None


def _without(items: Sequence[Any], place: int) -> tuple[Any, ...]:
    return (*items[:place], *items[place + 1 :])


def _pattern(terms: Sequence[Term]) -> list[list[int]]:
    """Returns what is left of some terms once their labels' names are forgotten."""
    numbers: dict[Hashable, int] = {WHOLE: 0}
    return [[numbers.setdefault(label, len(numbers)) for label in term] for term in terms]


def shares_first_axis(labels: Labels, differs: Sequence[bool]) -> bool:
    """Tells whether the examples can join a label that leads the results and what differs."""
    label = next(iter(labels.results[0]), WHOLE)
    terms = zip(
        [*labels.operands, *labels.results], [*differs, *[True] * len(labels.results)], strict=True
    )
    return label is not WHOLE and all(
        tuple(term[:1]) == (label,) if leads else label not in term for term, leads in terms
    )
