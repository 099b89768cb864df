"""The norm of a whole nest of gradients, and clipping by it."""

from __future__ import annotations

import math
from typing import Any

from farhand._array.data_types import astype
from farhand._array.elementwise import maximum
from farhand._array.manipulation import reshape, stack
from farhand._array.searching import searchsorted
from farhand._array.sorting import sort
from farhand._runtime import scope
from farhand._tensor.arguments import to_float
from farhand._tensor.sparse import SparseGradient
from farhand._tensor.tensor import Tensor, apply, as_tensor
from farhand._training.nests import tree_leaves, tree_map
from farhand.linalg import vector_norm
from farhand_core.dtypes import int64
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.base.promotion import accumulator
from farhand_core.ops.rows import SPREAD_ROWS


def global_norm(gradients: Any, /) -> Tensor:
    """Returns the Euclidean norm of all the elements in a nest, in which `None` counts as zero."""
    norms = [_norm(as_tensor(g)) for g in tree_leaves(gradients)]
    return vector_norm(stack(norms)) if norms else as_tensor(0.0)


def clip_by_global_norm(
    gradients: Any, max_norm: float, /, *, in_place: bool = False
) -> tuple[Any, Tensor]:
    """Scales a nest of gradients down together, so that their norm is at most `max_norm`.

    It returns them, and their norm from before. It waits for nothing, and keeps sparse ones sparse.

    Args:
        in_place: Whether the gradients that are given may be overwritten, so that eager code
            never holds two sets.
    """
    if not 0 < (max_norm := to_float(max_norm, "max_norm")) < math.inf:
        raise InvalidArgumentError(f"max_norm must be above 0 and finite, not {max_norm}")
    norm = global_norm(gradients)
    scale = max_norm / maximum(norm, max_norm)
    leaves = tree_leaves(gradients) if in_place else []
    own = {id(g): g for g in leaves if type(g) is Tensor and g.flags.owndata}
    # The others come first, since they may be views of those.
    clipped = tree_map(lambda g: g if id(g) in own else _scaled(as_tensor(g), scale), gradients)
    for g in own.values():
        g[...] = _scaled(g, scale)
    return clipped, norm


def _norm(g: Tensor) -> Tensor:
    with scope.device(g.device):
        if isinstance(g, SparseGradient) and g.values._spec.known and g.values.size < g.size:
            g = _merged_rows(g)
        return vector_norm(astype(g, accumulator(g.dtype), copy=False))


def _merged_rows(g: SparseGradient) -> Tensor:
    """Returns as many rows as were given, with those of one number added up in one of them."""
    numbers = astype(g.indices, int64) % g.shape[0]
    places = searchsorted(sort(reshape(numbers, (-1,))), numbers)
    return apply(SPREAD_ROWS, g.values, places, count=numbers.size)


def _scaled(g: Tensor, scale: Tensor) -> Tensor:
    if isinstance(g, SparseGradient):
        return SparseGradient(g.indices, _scaled(g.values, scale), g.shape)
    with scope.device(g.device):
        factor = astype(scale.to_device(g.device), accumulator(g.dtype), copy=False)
        return astype(g * factor, g.dtype, copy=False)
