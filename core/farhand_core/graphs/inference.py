"""Shape inference where some sizes, or whole shapes, are not known.

Shape rules are written for known sizes. So a rule is tried on a number of stand-ins for what is
unknown, and the result keeps only what all the accepted tries agree on. That serves every op,
a user's own included.
"""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

from farhand_core.errors import FarhandError, InvalidArgumentError, InvalidTypeError
from farhand_core.memory.caches import Cache
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.specs import TensorSpec

# Small sizes reveal a minimum of two sizes, as in `x[:1]`.
# The large ones pass most tests of divisibility.
_STAND_INS = (840, 1680, 0, 1, 2, 3)
_MAX_RANK_TRIED = 5
_RANDOM_TRIES = 128

Results = TensorSpec | tuple[TensorSpec, ...]

_inferred: Cache[Results] = Cache()


def infer(op: OpDef, operands: Sequence[TensorSpec], attrs: Attrs) -> Results:
    """Returns what can be told of the results. Raises if no sizes at all would fit."""
    key = op, tuple(operands), tuple(attrs.items())
    if (results := _inferred.get(key)) is None:
        is_known = all(spec.known for spec in operands)
        results = _inferred.add(key, op.result_specs(operands, attrs) if is_known else _probe(*key))
    return results


def covers(general: TensorSpec, special: TensorSpec) -> bool:
    """Tells whether every tensor of the spec `special` is also one of `general`."""
    if general is special:
        return True
    if general.dtype != special.dtype or general.weak or special.weak:
        return False
    return general.shape is None or (special.shape is not None and general.admits(special.shape))


def join(first: TensorSpec, second: TensorSpec) -> TensorSpec:
    """Returns the narrowest spec that covers two of one dtype."""
    if first.shape is None or first.ndim != second.ndim:
        return TensorSpec(None, first.dtype)
    pairs = zip(first.shape, second.shape, strict=True)
    return TensorSpec([a if a == b else None for a, b in pairs], first.dtype)


def overlaps(first: TensorSpec, second: TensorSpec) -> bool:
    """Tells whether some tensor has both specs."""
    if first.dtype != second.dtype or first.weak != second.weak:
        return False
    if first.shape is None or second.shape is None:
        return True
    pairs = zip(first.shape, second.shape, strict=False)
    return first.ndim == second.ndim and all(a == b or None in (a, b) for a, b in pairs)


def as_tuple(results: Results) -> tuple[TensorSpec, ...]:
    return results if isinstance(results, tuple) else (results,)


def _probe(
    op: OpDef, operands: tuple[TensorSpec, ...], attrs: tuple[tuple[str, Any], ...]
) -> Results:
    accepted: list[Results] = []
    errors: list[FarhandError] = []
    for ranked in _with_ranks(operands):
        refused = len(errors)
        for tries in _stand_ins(ranked, attrs):
            for sizes in dict.fromkeys(tries):
                try:
                    accepted.append(op.result_specs(_filled(ranked, iter(sizes)), dict(attrs)))
                except FarhandError as error:
                    errors.append(error)
            if len(errors) == refused:  # the rule ties no unknown size to any other
                break
    if not accepted:
        # A dtype is wrong whatever the sizes, but any other message would quote the stand-ins.
        for refusal in errors:
            if isinstance(refusal, InvalidTypeError):
                raise refusal
        shapes = " and ".join(str(spec.shape) for spec in operands)
        raise InvalidArgumentError(f"{op.name}: no sizes were found with which {shapes} would fit")
    if len({len(as_tuple(results)) for results in accepted}) > 1:
        raise InvalidArgumentError(f"{op.name}: the number of results depends on an unknown size")
    columns = zip(*map(as_tuple, accepted), strict=True)
    joined = tuple(functools.reduce(join, column) for column in columns)
    return joined if isinstance(accepted[0], tuple) else joined[0]


def _with_ranks(operands: tuple[TensorSpec, ...]) -> Iterator[tuple[TensorSpec, ...]]:
    """Yields the operands with each rank in turn for those that have none."""
    if all(spec.shape is not None for spec in operands):
        yield operands
        return
    highest = max(_MAX_RANK_TRIED, *((spec.ndim or 0) + 1 for spec in operands))
    for rank in range(highest + 1):
        yield tuple(TensorSpec([None] * rank, x.dtype) if x.shape is None else x for x in operands)


def _stand_ins(
    operands: tuple[TensorSpec, ...], attrs: tuple[Any, ...]
) -> Iterator[list[tuple[int, ...]]]:
    """Yields lists of tries, each with all the unknown sizes: first all alike, then mixed."""
    count = sum(spec.shape.count(None) for spec in operands)
    # An unknown size may have to equal a known one, or be a multiple of one.
    met = sorted({size for size in _numbers([x.shape for x in operands], attrs) if size > 1})[-8:]
    unit, largest = math.lcm(*met), max(met, default=1)
    sizes = [*_STAND_INS, *met, unit, 2 * unit, 4 * largest + 1, 8 * largest + 1]
    yield [(size,) * count for size in sizes]
    if count > 1:
        choices = [*met, 1, 2, 6]
        mixed = [
            (size,) * position + (odd,) + (size,) * (count - position - 1)
            for size, odd in itertools.permutations(choices, 2)
            for position in range(min(count, _MAX_RANK_TRIED * 2))
        ]
        chance = random.Random(0)
        yield mixed + [tuple(chance.choices(choices, k=count)) for _ in range(_RANDOM_TRIES)]


def _filled(operands: tuple[TensorSpec, ...], sizes: Iterator[int]) -> list[TensorSpec]:
    return [
        x if x.known else TensorSpec([next(sizes) if n is None else n for n in x.shape], x.dtype)
        for x in operands
    ]


def _numbers(*nested: Any) -> Iterator[int]:
    for item in nested:
        if type(item) is int:
            yield item
        elif isinstance(item, tuple | list):
            yield from _numbers(*item)
