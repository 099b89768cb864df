"""The ops that care little for sizes, which spares loops and masks some work.

A call's *outline* is its operands' shapes, with only this kept of each size: whether it is 0 or 1,
and which others it equals. `x[:i] @ y[:i]` has one outline for every `i` from 2 on.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from farhand_core.ops import reductions
from farhand_core.ops.base.broadcasting import ElementwiseOp
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.ops.copies import ASTYPE, COPY
from farhand_core.ops.gathers import GATHER, SCATTER
from farhand_core.ops.products import MATMUL
from farhand_core.ops.searching import ARGMAX, ARGMIN, COUNT_NONZERO, NONZERO, WHERE
from farhand_core.ops.views import ASSIGN, PERMUTE_DIMS

_FOLDS = reductions.SUM, reductions.PROD, reductions.MAX, reductions.MIN
_SEARCHES = reductions.ALL, reductions.ANY, ARGMAX, ARGMIN
_BY_OUTLINE = frozenset({*_FOLDS, *_SEARCHES, ASTYPE, COPY, MATMUL, PERMUTE_DIMS, WHERE})
_MOMENTS = reductions.MEAN, reductions.MEDIAN, reductions.VAR, reductions.STD
_OPEN = frozenset({*_BY_OUTLINE, *_MOMENTS, ASSIGN, COUNT_NONZERO, GATHER, NONZERO, SCATTER})


def goes_by_outline(op: OpDef, attrs: Attrs) -> bool:
    """Tells whether calls of one outline share the verdict of the shape rule, and a small kernel.

    Each size of the result is then 1 or one of the operands'.
    """
    if op is GATHER or op is SCATTER:  # unless their attributes hold sizes
        return not attrs.get("path") and tuple not in map(type, attrs.get("pattern", ()))
    return op in _BY_OUTLINE or isinstance(op, ElementwiseOp)


def leaves_sizes_open(op: OpDef) -> bool:
    """Tells whether a client may issue `op` without knowing its operands' or results' sizes."""
    return op in _OPEN or isinstance(op, ElementwiseOp)


def outline(shapes: Iterable[tuple[Any, ...]]) -> tuple[tuple[int, ...], list[Any]]:
    """Returns the outline, and the sizes that its numbers stand for. -1 ends each shape."""
    sizes: list[Any] = [0, 1]
    numbers = []
    for shape in shapes:
        for size in shape:
            if size not in sizes:
                sizes.append(size)
            numbers.append(sizes.index(size))
        numbers.append(-1)
    return tuple(numbers), sizes
