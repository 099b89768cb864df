"""Which plan an op gets: its own algorithm, else that of its labels, else being run whole."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from farhand._sharding.builder import Argument, Builder, Piece, Sharded
from farhand._sharding.labelled import by_labels
from farhand._sharding.layouts import Layout, whole
from farhand._sharding.movement import Want, redistributed, scattered, take_all
from farhand_core.ops.base.registry import Attrs, Effects, OpDef
from farhand_core.specs import TensorSpec, spec_of

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Algorithm(NamedTuple):
    plan: Callable[..., Any]
    is_for_all: bool


_ALGORITHMS: dict[str, list[_Algorithm]] = {}


def algorithm(*ops: OpDef, always: bool = False) -> Callable[[_Function], _Function]:
    """Registers `function(plan, op, *operands, **attrs)` as the way to run `ops` on a mesh.

    It returns the op's result as a `Sharded` or a tuple of them, or else `NotImplemented` to leave
    this call to the next algorithm or the labels. Unless it is for `always`, it is spared the calls
    in which no operand is cut and no result needs to be.
    """

    def register(function: _Function) -> _Function:
        for op in ops:
            _ALGORITHMS.setdefault(op.name, []).append(_Algorithm(function, always))
        return function

    return register


def planned(plan: Builder, op: OpDef, operands: Sequence[Argument], attrs: Attrs) -> Any:
    """Adds the steps of an op to `plan`. Returns a `Sharded`, or a tuple of them."""
    results = _results(op, operands, attrs)  # which raises for the whole shapes, not a tile's
    tensors = [x for x in operands if isinstance(x, Sharded)]
    is_cut = any(x.layout.cut_axes for x in tensors) or any(
        _grows(plan, x, tensors) for x in results
    )
    for function, is_for_all in _ALGORITHMS.get(op.name, ()):
        result = function(plan, op, *operands, **attrs) if is_cut or is_for_all else NotImplemented
        if result is not NotImplemented:
            return result
    return generically(plan, op, *operands, **attrs)


def generically(plan: Builder, op: OpDef, /, *operands: Argument, **attrs: Any) -> Any:
    """Plans an op as if it had no algorithm of its own."""
    specs = list(map(spec_of, operands))
    results = _results(op, operands, attrs)
    made = None
    if all(x.known for x in results) and (labels := op.axis_labels(specs, attrs)):
        made = by_labels(plan, op, operands, attrs, results, labels)
    made = made or _whole(plan, op, operands, attrs, results)
    return tuple(made) if isinstance(op.result_specs(specs, attrs), tuple) else made[0]


def _results(op: OpDef, operands: Sequence[Argument], attrs: Attrs) -> tuple[TensorSpec, ...]:
    results = op.result_specs(list(map(spec_of, operands)), attrs)
    return results if isinstance(results, tuple) else (results,)


def _grows(plan: Builder, result: TensorSpec, tensors: Sequence[Sharded]) -> bool:
    """Tells whether a result is to be split, even if the operands are not."""
    return plan.crew.is_large(result) and all(x.spec.nbytes < result.nbytes for x in tensors)


def _whole(
    plan: Builder,
    op: OpDef,
    operands: Sequence[Argument],
    attrs: Attrs,
    results: Sequence[TensorSpec],
) -> list[Sharded]:
    """Runs an op on whole operands: on each worker that has them all, or else gathered on one."""
    tensors = [x for x in operands if isinstance(x, Sharded)]
    holders = set(plan.crew.workers)
    for x in tensors:
        holders &= set() if x.layout.cut_axes else set(x.layout.owners[0])
    # Copies may differ in their last bits, so a size that values decide is decided once.
    is_known = all(x.known for x in results)
    if not holders or not is_known or op.effects & ~Effects.RANDOM:
        loads = max(tensors, key=lambda x: x.spec.nbytes).layout.loads if tensors else {0: 0}
        holders = {max(loads, key=loads.__getitem__)}
    taken = iter(take_all([Want(x, whole(x.shape), w) for w in sorted(holders) for x in tensors]))
    made: list[Sequence[Piece]] = []
    for worker in sorted(holders):
        given = [next(taken) if isinstance(x, Sharded) else x for x in operands]
        pieces = plan.run(op, *given, on=worker, **attrs)
        made.append(pieces if isinstance(pieces, tuple) else (pieces,))
    if not is_known:
        plan.measure(*made[0])
    return [_shared_out(copies, tensors) for copies in zip(*made, strict=True)]


def _shared_out(copies: Sequence[Piece], tensors: Sequence[Sharded]) -> Sharded:
    plan, spec = copies[0].plan, copies[0].spec
    if grows := _grows(plan, spec, tensors):
        plan.gathered = max(plan.gathered, spec.nbytes)
    if len(copies) == 1:
        return scattered(copies[0])
    x = Sharded(
        Layout.uncut(spec.shape, [x.worker for x in copies]), [{x.worker: x for x in copies}]
    )
    return redistributed(x, plan.crew.layout_for(spec)) if grows else x
