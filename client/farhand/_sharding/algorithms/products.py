"""Sums of products. Where both operands are split, one passes round the workers in panels.

Labels alone do well where the operands can stay, and only sums have to meet: a tall `x.T @ y`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from farhand._sharding.algorithms.slabs import in_turn, is_slight, summed
from farhand._sharding.builder import Argument, Builder, Piece, Sharded
from farhand._sharding.divisions import Labelled, Work
from farhand._sharding.layouts import Box, Layout, corner_of, even_edges, whole, with_span
from farhand._sharding.movement import Want, joined, reshard, take, take_all, waves
from farhand._sharding.planning import algorithm, generically
from farhand_core.ops.base.promotion import accumulator
from farhand_core.ops.base.registry import OpDef, lookup
from farhand_core.ops.contractions import read_equation
from farhand_core.ops.matrices import DIAGONAL
from farhand_core.ops.products import MATMUL_ADJOINT_LEFT, MATMUL_ADJOINT_RIGHT
from farhand_core.ops.views import PERMUTE_DIMS
from farhand_core.specs import spec_of
from farhand_core.transfer.wire import INLINE_BYTES

_SHORT = 1024  # times smaller than the matrix


def _with_twins(*names: str) -> list[OpDef]:
    return [lookup(prefix + name) for name in names for prefix in ("", "chain_")]


_PRODUCTS = (
    *_with_twins("matmul", "vecdot", "tensordot", "einsum"),
    MATMUL_ADJOINT_LEFT,
    MATMUL_ADJOINT_RIGHT,
)


@algorithm(*_with_twins("einsum"))
def einsum(plan: Builder, op: OpDef, *operands: Any, subscripts: str) -> Any:
    """Takes diagonals as views, and contracts many operands two at a time."""
    specs = list(map(spec_of, operands))
    inputs, output, _ = read_equation(subscripts, specs)
    if any(len(set(term)) < len(term) for term in inputs):
        inputs, operands = zip(*map(_without_repeats, inputs, operands), strict=True)
        return plan.apply(op, *operands, subscripts=f"{','.join(inputs)}->{output}")
    if len(operands) < 3 or not all(isinstance(x, Sharded) for x in operands):
        return NotImplemented
    stand_ins = [np.broadcast_to(0.0, spec.shape) for spec in specs]
    path = np.einsum_path(f"{','.join(inputs)}->{output}", *stand_ins, optimize=("greedy", 1 << 62))
    first, second = path[0][1][:2]
    rest = [n for n in range(len(operands)) if n not in (first, second)]
    terms = [inputs[n] for n in rest]
    both = dict.fromkeys(inputs[first] + inputs[second])
    kept = "".join([letter for letter in both if letter in "".join([*terms, output])])
    spec: Any = op.infer(*specs, subscripts=subscripts)
    pair = [operands[n].astype(accumulator(spec.dtype)) for n in (first, second)]
    partial = plan.apply(op, *pair, subscripts=f"{inputs[first]},{inputs[second]}->{kept}")
    remaining = f"{','.join([*terms, kept])}->{output}"
    others = [operands[n] for n in rest]
    return plan.apply(op, *others, partial, subscripts=remaining).astype(spec.dtype)


def _without_repeats(term: str, x: Any) -> tuple[str, Argument]:
    while repeated := [letter for letter in term if term.count(letter) > 1]:
        pair = term.index(repeated[0]), term.rindex(repeated[0])
        others = [axis for axis in range(x.ndim) if axis not in pair]
        x = x.plan.apply(DIAGONAL, x.plan.apply(PERMUTE_DIMS, x, axes=(*others, *pair)), offset=0)
        term = "".join([term[axis] for axis in others]) + repeated[0]
    return term, x


@algorithm(*_with_twins("matmul"))
def to_a_short_vector(plan: Builder, op: OpDef, *operands: Any, **attrs: Any) -> Any:
    """Gives every worker the product of a large matrix and a vector, as if it were a new tensor.

    A solver goes on to take several sums of it, each of which would otherwise be an exchange.
    """
    specs = list(map(spec_of, operands))
    spec: Any = op.result_specs(specs, attrs)
    matrix, crew = max(specs, key=lambda x: x.nbytes), plan.crew
    if spec.ndim != 1 or crew.is_large(spec) or not crew.is_large(matrix):
        return NotImplemented
    if spec.nbytes > min(INLINE_BYTES, matrix.nbytes // _SHORT):
        return NotImplemented
    result, gathered = generically(plan, op, *operands, **attrs), plan.gathered
    result, plan.gathered = reshard(result, crew.replicated(spec)), gathered
    return result


@algorithm(*_PRODUCTS)
def along_the_sum(plan: Builder, op: OpDef, *operands: Any, **attrs: Any) -> Any:
    """Cuts a small product of long operands, such as a covariance, along what is summed over.

    Their own tiles would each have to meet all of the other's.
    """
    if len(operands) != 2 or not all(isinstance(x, Sharded) and x.spec.size for x in operands):
        return NotImplemented
    specs, crew = [x.spec for x in operands], plan.crew
    spec: Any = op.result_specs(specs, attrs)
    labels: Any = op.axis_labels(specs, attrs)
    work = Work(plan, operands, [spec], labels)
    roles = list(zip(operands, work.operands, strict=True))
    shared = {*work.operands[0].axes} & {*work.operands[1].axes}
    passes = min(
        math.prod([len(x.layout.cuts[n]) - 1 for n in range(x.ndim) if role.axes[n] not in shared])
        for x, role in roles
    )
    if passes <= 2 * len(crew.workers) or 4 * spec.nbytes > crew.tile_bytes:
        return NotImplemented
    share = max([x.nbytes for x in specs]) / len(crew.workers)
    count = len(crew.workers) * max(1, math.ceil(share / crew.tile_bytes))
    long = (axis for axis in work.vanishing if axis in shared and work.shape[axis] >= 2 * count)
    if (axis := next(long, None)) is None:
        return NotImplemented
    places = [role.axes.index(axis) for role in work.operands]
    sides = list(zip(operands, places, strict=True))
    if places[0] == places[1] and plan.are_one(*operands):
        sides = sides[:1]
    spans = itertools.pairwise(even_edges(0, work.shape[axis], count))
    jobs = (
        [Want(x, with_span(whole(x.shape), place, *span), worker) for x, place in sides]
        for span, worker in zip(spans, itertools.cycle(crew.workers))
    )
    pairs = ([x.astype(accumulator(spec.dtype)) for x in pieces] for _, pieces in in_turn(jobs))
    terms = (plan.run(op, pair[0], pair[-1], **attrs) for pair in pairs)
    return summed(terms, spec)


@algorithm(*_PRODUCTS)
def in_panels(plan: Builder, op: OpDef, *operands: Any, **attrs: Any) -> Any:
    if len(operands) != 2 or not all(isinstance(x, Sharded) and x.spec.size for x in operands):
        return NotImplemented
    specs = [x.spec for x in operands]
    spec: Any = op.result_specs(specs, attrs)
    labels: Any = op.axis_labels(specs, attrs)
    movable = [n for n, x in enumerate(operands) if x.layout.cut_axes]
    if not (movable := [n for n in movable if not is_slight(operands[n], *specs, spec)]):
        return NotImplemented
    work = Work(plan, operands, [spec], labels)
    division = work.division()
    if division is None:
        return NotImplemented
    if any(len(division.borders(axis)) > 2 for axis in work.vanishing):
        return NotImplemented
    lacking = {n: work.operands[n].lacking(operands[n], division) for n in movable}
    if not lacking[moving := max(lacking, key=lacking.__getitem__)]:
        return NotImplemented

    staying, wide = 1 - moving, accumulator(spec.dtype)
    held = functools.cache(functools.partial(take, operands[staying]))
    totals: dict[tuple[Box, int], Piece] = {}
    for panel, cell in _circulated(operands[moving], work.operands[moving], division):
        pair = {moving: panel, staying: held(work.operands[staying].box(cell), panel.worker)}
        term = plan.run(op, pair[0].astype(wide), pair[1].astype(wide), **attrs)
        key = work.results[0].box(cell), panel.worker
        totals[key] = totals[key] + term if key in totals else term
    result = joined((box, total.astype(spec.dtype)) for (box, _), total in totals.items())
    return reshard(result, result.layout.coarsened(plan.crew.tile_size(spec)))


def _circulated(x: Sharded, role: Labelled, division: Layout) -> Iterator[tuple[Piece, Box]]:
    """Yields each cell with its part of `x`, which is sent while the part before it is in use.

    A worker starts with its own parts and goes round the ring, so each sends to one at a time.
    """
    for axis, cuts in zip(role.axes, x.layout.cuts, strict=True):
        division = division if axis is None else division.refined(axis, cuts)
    panels: dict[Want, list[Box]] = {}
    for cell, owners in division.tiles:
        for worker in owners:
            panels.setdefault(Want(x, role.box(cell), worker), []).append(cell)

    def distance(want: Want) -> int:
        owners = x.layout.owners_at(corner_of(want.box))
        return min([(owner - want.worker) % len(x.plan.crew.workers) for owner in owners])

    rounds = waves((want.worker, want) for want in sorted(panels, key=distance))
    sent = (list(zip(wants, take_all(wants), strict=True)) for wants in rounds)
    for arrived, _ in itertools.pairwise(itertools.chain(sent, [[]])):
        for want, panel in arrived:
            yield from ((panel, cell) for cell in panels[want])
